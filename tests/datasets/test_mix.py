import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import snugbatch as sb


def listed(samples, batch):
    return {"samples": [sample for sample, filler in zip(samples, batch.filler, strict=True) if not filler]}


def part(name, lengths, **options):
    return sb.wrap([(name, i) for i in range(len(lengths))], lengths, listed, **options)


lengths = st.lists(st.integers(1, 9), min_size=1, max_size=8)


@given(lengths, lengths, st.floats(0.05, 0.95), st.sampled_from(["size", "samples"]), st.none() | st.integers(5, 60))
def test_shares_are_exact_over_epochs(a, b, weight, by, total):
    mix = sb.Mix([part("a", a), part("b", b)], weights=[weight * 3, (1 - weight) * 3], by=by, total=total)
    measure = np.array(a + b) if by == "size" else np.ones(len(a + b))
    repeats = mix.repeats()
    assert repeats @ measure == pytest.approx(total or measure.sum())
    assert repeats[: len(a)] @ measure[: len(a)] / (repeats @ measure) == pytest.approx(weight)

    seen = np.zeros(len(mix))
    for epoch in range(5):
        plan = sb.plan(mix, sb.Padded(32), epoch=epoch)
        for name, index in (sample for step in range(len(plan)) for sample in mix.collate(plan.batch(step))["samples"]):
            seen[index + len(a) * (name == "b")] += 1
        assert np.abs(seen - repeats * (epoch + 1)).max() <= 1


def test_samples_are_numbered_through_the_parts_and_keep_their_own_repeats():
    inner = sb.Mix([part("a", [1, 1], repeats=[1, 3]), part("b", [4])])
    mix = pickle.loads(pickle.dumps(sb.Mix([inner, part("c", [8])], weights=[1, 1])))
    assert list(mix) == [("a", 0), ("a", 1), ("b", 0), ("c", 0)]
    assert mix.repeats().tolist() == [1, 3, 1, 1]
    assert sorted(sb.Loader(mix.select([3, 2]), sb.Padded(99))[0]["samples"]) == [("b", 0), ("c", 0)]


def test_new_weights_are_the_same_data():
    parts = [part("a", [1]), part("b", [2])]
    assert sb.Mix(parts, [1, 1]).fingerprint == sb.Mix(parts, [1, 0]).fingerprint != sb.Mix(parts[::-1]).fingerprint


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"weights": [1, -1]}, "weight of part 1 must be at least 0"),
        ({"weights": [1, float("nan")]}, "weight of part 1"),
        ({"weights": [1]}, "1 weights for 2 parts"),
        ({"weights": [0, 0]}, "above 0"),
        ({"by": "tokens"}, "'size', 'samples'"),
        ({"total": 0}, "above 0"),
    ],
)
def test_bad_options(options, words):
    with pytest.raises(ValueError, match=words):
        sb.Mix([part("a", [1]), part("b", [2])], **options)


def test_unlike_parts_are_refused(tmp_path):
    text = sb.Tokens.build([{"text": "hi"}], tmp_path / "text", tokenizer="bytes")
    others = {
        "tokenizer": sb.Tokens.build([[1, 2]], tmp_path / "ids"),
        "layout": sb.Tokens(text.path, layout="internlm"),
        "kind": part("a", [1]),
    }
    for difference, other in others.items():
        with pytest.raises(ValueError, match=f"must have the same {difference}"):
            sb.Mix([text, other])
    with pytest.raises(ValueError, match="part 1 is empty"):
        sb.Mix([text, text.select([])], weights=[1, 1])


def test_each_part_has_draws_of_its_own(tmp_path):
    Image.new("L", (40, 32)).save(tmp_path / "a.png")
    (tmp_path / "labels.txt").write_text("a.png\t" + "abcdefgh" * 8)
    lines = sb.Lines(sb.Lines.build(tmp_path / "labels.txt", tmp_path / "store").path, mask_prob=0.5)
    first, second = sb.Loader(sb.Mix([lines, lines]), sb.Padded(batch_size=2))[0]["labels"].tolist()
    assert first != second
    with pytest.raises(sb.DataError, match=r"labels\.txt:1: sample 1 has length 40.*\n.*\(--overlong\) to 'skip'"):
        sb.plan(sb.Mix([lines, lines]), sb.Padded(32))
