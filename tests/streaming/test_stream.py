import copy
import json
import pickle
import re
import threading
import warnings
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import snugbatch as sb
from snugbatch.loading.streaming import stream as stream_module
from tests.storage.buckets import numbered
from tests.streaming.tokens import SPAN, contents, ids_in, opened, run

FIXTURES = Path(__file__).parent.parent / "fixtures"
PACKED = sb.Packed(32, rows=2, overlong="split")
BOTH = [sb.Phase(60, PACKED, weights={"web": 1, "books": 1})]


def test_a_half_delivered_document_is_finished_under_any_later_strategy(tmp_path):
    books = {"books": sb.Tokens(numbered(tmp_path / "books", [100]).path, pad_id=999_999)}
    later = [
        sb.Packed(8, overlong="truncate"),
        sb.Padded(16, overlong="truncate"),
        sb.Packed(4, rows=11, overlong="split"),
    ]
    updates, _ = run(books, [sb.Phase(1, sb.Packed(32, overlong="split")), *(sb.Phase(1, one) for one in later)])
    assert sorted(ids_in(updates)) == list(range(100))


def test_a_source_that_is_taken_away_goes_on_when_it_returns_even_under_another_name(stores):
    web, books = opened(stores, "web", "books").values()
    first, state = run({"web": web, "books": books}, BOTH, 20)
    second, state = run({"web": web}, [sb.Phase(40, PACKED)], state=state)
    third, _ = run({"novels": books}, [sb.Phase(90, PACKED)], state=state)
    ids = ids_in(first + second + third)
    assert (len(set(ids)), set(ids_in(second) // SPAN), set(ids_in(third) // SPAN)) == (len(ids), {0}, {1})


def test_a_new_seed_applies_from_the_next_pass(stores):
    web, one_by_one = opened(stores, "web"), [sb.Phase(24, sb.Padded(batch_size=50))]
    _, state = run(web, one_by_one, 3, shuffle_shards=2)
    same, other = (run(web, one_by_one, state=state, shuffle_shards=2, seed=seed)[0] for seed in (0, 1))
    assert sorted(ids_in(same[:4])) == sorted(ids_in(other[:4]))
    assert sorted(ids_in(same[9:13])) != sorted(ids_in(other[9:13]))


def test_samples_are_mixed_over_so_many_shards_at_a_time(stores):
    data = stores["web"]
    for most in (2, 100):
        stream = sb.Stream({"web": data}, [sb.Phase(9, sb.Padded(batch_size=10))], shuffle_shards=most)
        shards = set(data._table.shards_of(np.array([piece.sample for piece in stream.samples_at(0)])))
        assert len(shards) <= 2 if most == 2 else len(shards) > 4


def test_subsets_and_the_numbers_in_a_batch(stores):
    options = {"extras": ["indices", "source_ids"]}
    web, code = (sb.Tokens(stores[name].path, **options) for name in ("web", "code"))
    sources = {"code": code, "web": web.select(range(599, 0, -3))}
    phases = [sb.Phase(10, sb.Padded(batch_size=20), weights={"web": 1})]
    batches, whole = list(sb.Stream(sources, phases)), sb.Mix(sources)
    assert sorted(np.concatenate([batch["indices"] for batch in batches])) == list(range(300, 500))
    for batch in batches:
        assert set(batch["source_ids"][:, 0]) == {1}
        assert batch["input_ids"][:, 0].tolist() == [whole[index]["tokens"][0] for index in batch["indices"].tolist()]


@pytest.mark.filterwarnings("ignore::snugbatch.DataWarning")
@pytest.mark.parametrize(("kind", "options"), [("pairs", {"dropout": 0.5}), ("lines", {})])
def test_other_kinds_give_what_a_loader_does(tmp_path, kind, options):
    if kind == "pairs":
        texts = [f"{'abab ' * (n % 5 + 1)}{n}" for n in range(30)]
        tokenizer = sb.Tokenizer.train(texts, vocab_size=270)
        records = [{"source": text, "target": text[::-1]} for text in texts]
        (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, records)))
        sides = {"source_tokenizer": tokenizer, "target_tokenizer": tokenizer}
        data = sb.Pairs(sb.Pairs.build(tmp_path / "in.jsonl", None, tmp_path / "store", **sides).path, **options)
    else:
        data = sb.open_store(FIXTURES / "stores/format-1" / kind)
    halves, strategy = {"a": data.select([0]), "b": data.select(range(1, len(data)))}, sb.Padded(batch_size=2)
    stream = sb.Stream(halves, [sb.Phase(len(data), strategy, weights={"a": 1, "b": len(data)})])
    batches = list(stream)
    assert {tuple(batch) for batch in batches} == {tuple(next(iter(sb.Loader(data, strategy))))}
    assert {index for batch in batches for index in batch["indices"].tolist()} == set(range(len(data)))


def test_stats_count_what_is_cut_and_skipped(stores):
    data, strategy = stores["books"], sb.Padded(batch_size=1, max_length=150, min_length=20, overlong="truncate")
    kept = int((data.sizes() >= 20).sum())
    stream = sb.Stream({"books": data}, [sb.Phase(kept, strategy)])
    list(stream)
    stats = stream.stats["books"]
    assert (stats.truncated, stats.tokens) == (
        (data.sizes() > 150).sum(),
        (data.sizes().clip(max=150)[data.sizes() >= 20].sum(),),
    )
    assert stats.skipped == round(stats.passes * 60) - kept > 0


def test_an_overlong_sample_is_named_before_the_first_batch(stores, monkeypatch, tmp_path):
    for name in ("_SAMPLES_SEARCHED", "_SAMPLES_SURVEYED"):
        monkeypatch.setattr(stream_module, name, 1)
    first = int(np.argmax(stores["books"].sizes() > 190))
    sources, phases = opened(stores, "web", "books"), [*BOTH, sb.Phase(1, sb.Packed(190), weights={"books": 1})]
    with pytest.raises(
        sb.DataError, match=rf"books\.jsonl:{first + 1}: sample {first} has \d+ tokens, but a row holds"
    ):
        sb.Stream(sources, phases)
    with warnings.catch_warnings(action="error"):
        sb.Stream({"books": sources["books"]}, [sb.Phase(1, sb.Packed(200))])

    # A token file does not give its largest size.
    np.array([1, 0] * 9000 + [1, 1, 1, 0], np.uint8).tofile(tmp_path / "a.bin")
    bare = sb.Tokens.from_bin(tmp_path / "a.bin", dtype="uint8", eos=0)
    with pytest.warns(sb.DataWarning, match="'bare': too large to be searched for overlong samples"):
        stream = sb.Stream({"bare": bare}, [sb.Phase(1, sb.Packed(2))])
    with pytest.raises(sb.DataError, match="too long"):
        _ = stream.stats


@pytest.mark.parametrize("strategy", [PACKED, sb.Padded(batch_size=4)])
def test_a_source_that_would_repeat_is_named_at_the_start(stores, strategy):
    phases = [sb.Phase(20, strategy, weights={"web": 1}), sb.Phase(30, strategy, weights={"web": 1, "tiny": 1})]
    with pytest.warns(sb.DataWarning, match="tiny would repeat") as warned:
        stream = sb.Stream(opened(stores, "web", "tiny"), phases, rank=0, world_size=2)
    [passes] = [float(re.search(r"about (\S+) times", str(one.message))[1]) for one in warned]
    assert passes == pytest.approx(stream.stats["tiny"].passes, rel=0.01)


def test_unequal_repeats_are_refused_with_advice_that_works(tmp_path):
    for name in ("5_cat/a.png", "1_dog/b.png"):
        (tmp_path / "photos" / name).parent.mkdir(parents=True)
        Image.new("RGB", (64, 64)).save(tmp_path / "photos" / name)
    photos = sb.Images.build(tmp_path / "photos", tmp_path / "store", folders="kohya")
    loader = sb.Loader(photos, sb.AspectBuckets(64, 1))
    data = sb.Records.compute(
        loader, tmp_path / "cache", lambda batch: {"z": batch["pixel_values"][:, 0, 0]}, version="1"
    )
    with pytest.raises(ValueError, match=r"'a' has repeats from 1 to 5.* with a weight of n times its tokens"):
        sb.Stream({"a": data}, [sb.Phase(60, sb.Padded(batch_size=1))])
    parts = {str(n): data.select(np.flatnonzero(data.repeats() == n)) for n in (1, 5)}
    stream = sb.Stream(parts, [sb.Phase(60, sb.Padded(batch_size=1), weights={"1": 1, "5": 5})])
    assert np.bincount([batch["indices"].item() for batch in stream]).tolist() == [10, 50]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda s: sb.Stream([s["web"]], BOTH), "sources must be stores by name"),
        (lambda s: sb.Stream({"web": sb.Mix([s["web"]])}, BOTH), "must be an opened store, or a subset"),
        (lambda s: sb.Stream(s, BOTH[0]), "phases must be a list"),
        (lambda s: sb.Stream(s, [sb.Phase(1, PACKED)]), "phase 0 needs weights"),
        (lambda s: sb.Stream({"web": s["web"]}, BOTH), "has a weight for 'books', but the sources are"),
        (lambda s: sb.Stream(s | {"web": s["web"].select([])}, BOTH), "source 'web' is empty"),
        (lambda s: sb.Stream(s | {"web": sb.Tokens(s["web"].path, extras="indices")}, BOTH), "same extras, but 'web'"),
        (lambda s: sb.Stream(s, BOTH, shuffle_shards=0), "shuffle_shards must be at least 1"),
        (lambda s: sb.Phase(0, PACKED), "updates must be at least 1"),
        (lambda s: sb.Phase(1, sb.AspectBuckets(512, 1)), "must be a Packed"),
        (lambda s: sb.Phase(1, PACKED, weights=[1, 2]), "weights must be by name"),
        (lambda s: sb.Phase(1, PACKED, weights={"web": -1}), "the weight of 'web' must be at least 0"),
        (lambda s: sb.Phase(1, PACKED, weights={"web": 0}), "at least one weight"),
        (
            lambda s: sb.Stream({"web": s["web"]}, [sb.Phase(1, PACKED), sb.Phase(1, sb.Packed(99, min_length=50))]),
            "source 'web' has nothing to deliver",
        ),
    ],
)
def test_mistakes_are_named(stores, make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make(stores)


def test_a_state_that_cannot_be_followed_is_refused_and_changes_nothing(stores):
    sources = opened(stores, "web", "books")
    saver = sb.Stream(sources, BOTH, accumulation=2)
    list(islice(saver, 21))
    state = saver.state_dict()
    flipped = state["position"][:40] + ("A" if state["position"][40] != "A" else "B") + state["position"][41:]
    cases = [
        (sources | {"web": sources["web"].select(range(599))}, BOTH, 2, state, "'web' has changed.* as a new source"),
        (sources, BOTH, 1, state, "in the middle of an update, after 1 of its 2"),
        (sources, [sb.Phase(60, PACKED, weights={"web": 1})], 2, state, "in the middle of an update"),
        (sources, [sb.Phase(5, PACKED, weights={"web": 1})], 2, state, "after 10 updates, but the phases have only 5"),
        (sources, BOTH, 2, state | {"position": flipped}, "is damaged"),
        (sources, BOTH, 2, state | {"position": state["position"][:-8]}, "is damaged"),
        (sources, BOTH, 2, state | {"update": 11}, "is damaged"),
        (sources, BOTH, 2, state | {"format_version": 2}, "upgrade snugbatch"),
        (sources, BOTH, 2, sb.Loader(sources["web"], PACKED).state_dict(), "not a stream's state"),
    ]
    for given, phases, accumulation, saved, message in cases:
        stream, untouched = sb.Stream(given, phases, accumulation=accumulation), copy.deepcopy(saved)
        before = stream.state_dict()
        with pytest.raises(ValueError, match=message):
            stream.load_state_dict(saved)
        assert (stream.state_dict(), saved) == (before, untouched)


def test_a_state_of_version_1_goes_on_with_what_it_had_left(tmp_path):
    saved = json.loads((FIXTURES / "stream_states/format-1.json").read_text())
    documents = [ids for first in range(1, 2000, 50) for ids in (range(first, first + first % 41 + 1), [0])]
    np.concatenate(documents).astype(np.uint16).tofile(tmp_path / "a.bin")
    data = sb.Tokens.from_bin(tmp_path / "a.bin", dtype="uint16", eos=0)
    stream = sb.Stream({"a": data}, [sb.Phase(20 + len(saved["left"]), sb.Packed(1, overlong="split"))], workers=0)
    stream.load_state_dict(saved["state"])
    assert sorted(batch["input_ids"].item() for batch in stream) == saved["left"]


def test_what_was_delivered_under_other_settings_is_not_made_up(stores):
    sources = opened(stores, "web", "books")
    stream = sb.Stream(sources, [sb.Phase(60, PACKED, weights={"web": 1})])
    stream.load_state_dict(run(sources, BOTH, 20)[1])
    with pytest.raises(ValueError, match=r"before a resume, under other settings; .* update 20 or later"):
        stream.samples_at(3)
    assert {piece.source for piece in stream.samples_at(20)} == {"web"}


def test_iterations_copies_and_threads(stores):
    sources, before = opened(stores, "web", "books"), threading.active_count()
    stream = sb.Stream(sources, BOTH, workers=3)
    first, stale = list(islice(stream, 7)), iter(stream)
    first.append(next(stale))
    copied = pickle.loads(pickle.dumps(stream))
    rest = list(islice(stream, 52))
    with pytest.raises(RuntimeError, match=r"moved during this iteration, by .* another iteration"):
        next(stale)
    assert contents([first + rest]) == contents([first + list(copied)]) == contents([list(sb.Stream(sources, BOTH))])
    assert (list(stream), threading.active_count()) == ([], before)
    assert "60 updates of web 50.0%, books 50.0%" in repr(stream)


def test_accelerate_saves_and_loads_it(stores, tmp_path):
    from accelerate import Accelerator

    streams = [sb.Stream(opened(stores, "web", "books"), BOTH, tensors="torch") for _ in range(2)]
    accelerators = [Accelerator(cpu=True) for _ in streams]
    for accelerator, stream in zip(accelerators, streams, strict=True):
        accelerator.register_for_checkpointing(accelerator.prepare(stream))
    list(islice(streams[0], 25))
    accelerators[0].save_state(tmp_path)
    accelerators[1].load_state(tmp_path)
    assert contents([list(streams[1])]) == contents([list(streams[0])]) != [[]]


def test_plan_shows_the_passes_and_warns_of_a_source_that_would_repeat(stores, cli, monkeypatch):
    monkeypatch.chdir(stores["web"].path.parent)  # A source's order depends on its name, which is its path here.
    paths = ["web", "books"]
    command = ["plan", *paths, "--pack", 256, "--updates", 20, "--world-size", 2]
    ran = cli(*command, "--weights", "1,3", "--json")
    named = {str(path): data for path, data in zip(paths, opened(stores, "web", "books").values(), strict=True)}
    updates, _ = run(named, [sb.Phase(20, sb.Packed(256), weights=dict(zip(named, [1, 3], strict=True)))], world_size=2)
    passes = np.bincount(ids_in(updates) // SPAN) / [data.sizes().sum() for data in named.values()]
    assert [source["passes"] for source in ran.json["sources"]] == pytest.approx(passes, rel=0.03)
    assert (ran.status, f"{paths[1]} would repeat" in ran.err, str(paths[0]) in ran.err) == (0, True, False)
    assert (cli(*command).err, "passes" in cli(*command).out) == ("", True)
    assert "--updates must be at least 1" in cli("plan", paths[0], "--updates", 0).err
