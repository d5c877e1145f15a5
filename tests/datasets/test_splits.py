"""Held-out data stays held out."""

import json
import warnings

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import snugbatch as sb
from snugbatch import fields
from snugbatch.core.randomness import stream_key
from snugbatch.datasets import splitting
from tests.images.pictures import encoded, scene, write_files

TEMPLATE = "{% for turn in messages %}<{{ turn.role }}>{{ turn.content }}\n{% endfor %}"
TEMPLATE += "{% if add_generation_prompt %}<assistant>{% endif %}"

pytestmark = pytest.mark.filterwarnings("ignore::snugbatch.DataWarning")


def answers(out, prompts, each=1, **options):
    records = [
        {"prompt": f"question {prompt}?", "completion": f"answer {n}", "id": prompt, "speaker": f"s{prompt % 40}"}
        for prompt in prompts
        for n in range(each)
    ]
    return sb.Tokens.build(records, out, tokenizer="bytes", eos=0, keep=["id", "speaker"], jobs=1, **options)


def ids(data):
    return set(data.column("id").tolist())


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return answers(tmp_path_factory.mktemp("whole"), range(400), each=4)


@settings(max_examples=20)
@given(st.lists(st.permutations(range(400)).map(lambda order: order[:250]), min_size=1, max_size=3), st.integers(0, 9))
def test_no_subject_changes_sides_whatever_is_added_removed_mixed_or_rebuilt(whole, tmp_path_factory, chosen, seed):
    held = ids(whole.split(0.2, seed=seed)[1])
    stores = [answers(tmp_path_factory.mktemp("part"), own, each=1 + n) for n, own in enumerate(chosen)]
    for data in (*stores, sb.Mix([*stores, whole.select(range(0, 1600, 7))]).select(range(5, 240))):
        train, held_out = data.split(0.2, seed=seed)
        assert (ids(held_out), ids(train)) == (ids(data) & held, ids(data) - held)
        assert len(train) + len(held_out) == len(data)
        assert not len(held_out.overlap(train))


def test_the_share_is_met_on_average_and_follows_the_seed(whole):
    parts = [whole.split(0.25, seed=seed)[1] for seed in range(30)]
    assert np.mean(list(map(len, parts))) == pytest.approx(400, rel=0.05)
    assert len({part.fingerprint for part in parts}) == 30
    assert [list(map(len, whole.split(share))) for share in (0.0, 1.0, 0)] == [[1600, 0], [0, 1600], [1600, 0]]


def test_a_further_split_divides_the_range(whole):
    train, held_out = whole.split(0.5)
    validation, test = held_out.select(range(len(held_out))).split(0.5)
    assert ids(test) == ids(whole.split(0.25)[1])
    assert ids(validation) == ids(held_out) - ids(test)
    assert ids(sb.Mix([train]).split(0.5)[1]) == ids(whole.split(0.75)[1]) - ids(held_out)


def test_parts_of_unlike_splits_share_no_subject_across_the_sides(whole):
    train, held_out = sb.Mix([whole.split(0.2)[0], whole]).split(0.1)
    assert not ids(train) & ids(held_out)
    assert ids(held_out) > ids(whole.split(0.1)[1])


def test_a_number_takes_whole_subjects_until_it_is_reached(whole):
    assert [len(whole.split(number)[1]) for number in (1, 4, 5, 1599)] == [4, 4, 8, 1596]
    assert ids(whole.split(40)[1]) < ids(whole.split(80)[1])


def test_by_gives_other_subjects(whole):
    train, held_out = whole.split(0.3, by="speaker")
    assert not set(train.column("speaker")) & set(held_out.column("speaker"))
    assert ids(whole.split(0.3, by=whole.column("speaker").tolist())[1]) == ids(held_out)
    assert ids(whole.split(0.3, by="id")[1]) == ids(whole.split(0.3, by=whole.column("id").astype(str))[1])
    assert 0.3 < len(held_out.split(0.5, by=held_out.column("id"))[1]) / len(held_out) < 0.7
    with pytest.raises(ValueError, match=r"no kept Value called 'voice'; build a store with keep=\['voice'\]"):
        whole.split(0.3, by="voice")
    with pytest.raises(ValueError, match="one value for each of 1,600"):
        whole.split(0.3, by=[1, 2])


def test_no_side_is_empty_and_one_subject_is_refused(whole):
    for share, side in [(1e-9, 1), (1 - 1e-9, 0)]:
        with pytest.warns(sb.DataWarning, match="would be empty, so it gets the subject of <records>:"):
            assert len(whole.split(share)[side]) == 4
    with pytest.raises(ValueError, match=r"all samples have the subject of <records>:1 .* pass by="):
        whole.select(range(4)).split(0.5)
    assert list(map(len, whole.select(range(4)).split(2, by=range(4)))) == [2, 2]


def test_a_large_subject_is_named(whole):
    with warnings.catch_warnings(action="error"):
        whole.split(0.05)
    with pytest.warns(sb.DataWarning, match=r"since 5,004 have the subject of <records>:1 .* pass by="):
        whole.select([*range(1600), *[0] * 5000]).split(0.05)


def test_data_without_subjects_is_split_by_position_also_in_a_mix(tmp_path):
    np.array([[n + 1, 0] for n in range(100)], np.uint16).tofile(tmp_path / "ids.bin")
    bare = sb.Tokens.from_bin(tmp_path / "ids.bin", dtype="uint16", eos=0)
    keyed = sb.Tokens.build([[n + 200, 0] for n in range(100)], tmp_path / "store")

    def firsts(*parts):
        return [sample["tokens"][0] for part in parts for sample in part]

    train, held_out = sb.Mix([bare, keyed]).split(0.2)
    assert firsts(held_out) == firsts(bare.split(0.2)[1], keyed.split(0.2)[1])
    assert sum(first < 200 for first in firsts(train.split(0.25)[1])) == 20
    assert bare.summary()["duplicates"] is None
    with pytest.raises(ValueError, match="samples without subjects"):
        keyed.overlap(bare)


def test_a_prompt_is_one_subject_in_every_kind(tmp_path):
    user = [{"role": "user", "content": "Why?"}]
    system, answer = [{"role": "system", "content": "Be brief."}], [{"role": "assistant", "content": "So."}]
    chats = [{"messages": [{"role": "user", "content": "How?"}, *answer]}, {"messages": system + user + answer}]
    options = {"tokenizer": "bytes", "chat_template": TEMPLATE}
    dialogues = sb.Tokens.build(chats, tmp_path / "chats", **options)
    pair = {"prompt": "Why?", "chosen": "Because.", "rejected": "No."}
    for other in (
        sb.Preferences.build([pair], tmp_path / "pairs", tokenizer="bytes"),
        sb.Tokens.build([{"instruction": "Why?", "output": "Hm."}], tmp_path / "alpaca", **options),
        sb.Tokens.build([{"prompt": "Why?", "completion": "Hm."}], tmp_path / "plain", tokenizer="bytes"),
    ):
        assert dialogues.overlap(other).tolist() == [1]


def test_a_photo_stays_together_and_the_held_out_part_is_not_augmented(tmp_path):
    rows = [{"file_name": f"{n}.png", "text": f"photo {n}, view {view}"} for n in range(20) for view in range(5)]
    files = {f"{n}.png": encoded(scene(32 + n, 32)) for n in range(20)}
    folder = write_files(tmp_path / "photos", files | {"metadata.jsonl": "\n".join(map(json.dumps, rows))})
    plain = sb.Images.build(folder, tmp_path / "store")
    chance = {"flip": 1.0, "crop": "random", "caption_dropout": 1.0, "transform": lambda image, _: image.rotate(9)}
    data = sb.Images(plain.path, **chance)
    train, held_out = data.split(0.3)
    assert not {sample["path"] for sample in train} & {sample["path"] for sample in held_out}

    def batch(part):
        return sb.Loader(part, sb.AspectBuckets(64, 5, shapes=[(64, 64)]), shuffle=False)[0]

    expected = batch(plain.split(0.3)[1])
    for part in (held_out, sb.Mix([data]).split(0.3)[1]):
        assert batch(part)["captions"] == expected["captions"]
        assert np.array_equal(batch(part)["pixel_values"], expected["pixel_values"])
    assert batch(train)["captions"] == batch(data.split(0.3, augment=True)[1])["captions"] == [""] * 5


def test_duplicates_are_counted_and_shared_subjects_are_named(tmp_path, cli):
    for name, texts in [("train", "a b a c a"), ("test", "d c")]:
        (tmp_path / f"{name}.txt").write_text(texts.replace(" ", "\n"))
        sb.Records.build(tmp_path / f"{name}.txt", tmp_path / name, fields={"ids": fields.Text(tokenizer="bytes")})
    assert cli("show", tmp_path / "train", "--json").json["duplicates"] == 2
    ran = cli("check", tmp_path / "train", "--held-out", tmp_path / "test")
    assert ran.status == 1
    assert f"test.txt:2: this held-out sample has the subject of {tmp_path}/train.txt:4" in ran.err
    (tmp_path / "test.txt").write_text("d")
    sb.Tokens.build(tmp_path / "test.txt", tmp_path / "mended", tokenizer="bytes")
    assert cli("check", tmp_path / "train", "--held-out", tmp_path / "mended").status == 0


hashes = st.lists(st.integers(0, 2**64 - 1) | st.integers(0, 5)).map(lambda values: np.array(values, np.uint64))


@given(hashes, hashes)
def test_shared_subjects_are_those_of_a_set(ours, theirs):
    assert splitting.shared(ours, theirs).tolist() == [n for n, own in enumerate(ours) if own in set(theirs)]


@given(hashes.filter(lambda own: len(set(own)) > 1), st.integers())
def test_a_subject_has_the_place_that_splitmix_gives(subjects, seed):
    def place(bits):
        bits ^= int(stream_key(seed, 0, "split"))
        for shift, factor in [(30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)]:
            bits = (bits ^ bits >> shift) * factor % 2**64
        return bits ^ bits >> 31

    places = list(map(place, subjects.tolist()))
    sides = splitting.by_subject(subjects, 1, seed, splitting.ALL_PLACES, str)
    assert sides.is_held_out.tolist() == [own == min(places) for own in places]
