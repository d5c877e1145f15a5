import json
import pickle
from collections import Counter
from dataclasses import replace
from itertools import islice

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


def long_and_short():
    random = np.random.default_rng(0)
    short, long = random.lognormal(6, 0.6, 3000), random.lognormal(8, 1.2, 600)
    return {"short": part("a", short.astype(int) + 1), "long": part("b", long.astype(int) + 1)}


def delivered(plan, first_of_second_part, by="size"):
    batches = list(plan.batches())
    counts = np.concatenate([batch.lengths.ravel() if by == "size" else np.ones(len(batch)) for batch in batches])
    return np.bincount(np.concatenate([batch.indices for batch in batches]) >= first_of_second_part, counts)


@pytest.mark.parametrize("by", ["size", "samples"])
@pytest.mark.parametrize("overlong", ["truncate", "skip"])
@pytest.mark.parametrize("strategy", [sb.Packed(2048), sb.Padded(8192, max_length=2048)])
def test_weights_hold_for_what_is_delivered(strategy, overlong, by):
    total = {"size": 1_000_000, "samples": 2000}[by]
    mix = sb.Mix(long_and_short(), weights={"long": 0.4, "short": 0.6}, by=by, total=total)
    assert [(share.name, share.share) for share in mix.shares] == [("short", 0.6), ("long", 0.4)]
    for seed in range(4):
        amounts = delivered(sb.plan(mix, replace(strategy, overlong=overlong), seed=seed, epoch=seed), 3000, by)
        assert amounts / total == pytest.approx([0.6, 0.4], abs=0.005)


def test_weights_hold_within_a_part_that_is_a_mix():
    mix = sb.Mix([sb.Mix(long_and_short(), [1, 1]), part("c", [100] * 5000)], [1, 1])
    plan = sb.plan(mix, sb.Packed(2048, overlong="truncate"))
    assert delivered(plan, 3000) / plan.stats.tokens == pytest.approx([0.25, 0.75], abs=0.005)
    assert delivered(plan, 3600) / plan.stats.tokens == pytest.approx([0.5, 0.5], abs=0.005)


def test_a_part_that_is_skipped_whole_is_named():
    mix = sb.Mix({"tweets": part("a", [2] * 9), "books": part("b", [99] * 3)}, [1, 1])
    with pytest.warns(
        UserWarning, match="all of books is skipped for its length, so its weight goes to the other parts"
    ):
        plan = sb.plan(mix, sb.Packed(8, overlong="skip"))
    assert (plan.skipped.tolist(), plan.stats.samples) == ([9, 10, 11], 9)
    with pytest.raises(ValueError, match=r"weights names \['tweets'\], but the parts are \['tweets', 'books'\]"):
        sb.Mix(dict(zip(mix.names, mix.parts, strict=True)), {"tweets": 1})


@pytest.mark.parametrize("nested", [False, True])
def test_after_new_weights_each_part_goes_on_with_its_unseen_samples(nested):
    parts = [part(name, np.random.default_rng(0).integers(1, 50, 1000)) for name in "abc"]
    seen, state = Counter(), None
    for weights, total in ([0.6, 0.3, 0.1], 900), ([0.3, 0.3, 0.4], 100), ([0.1, 0.5, 0.4], 600), ([1, 1, 1], 4000):
        for steps in 2, None:  # The second loader finishes the first one's epoch, under another budget.
            mix = sb.Mix(parts, weights, by="samples", total=total)
            loader = sb.Loader(sb.Mix([mix]) if nested else mix, sb.Padded(300 if steps else 400), workers=0)
            if state:
                loader.load_state_dict(json.loads(state))
            seen.update(sample for batch in islice(loader, steps) for sample in batch["samples"])
            state = json.dumps(loader.state_dict())
        for name in "abc":
            assert np.ptp([seen[name, index] for index in range(1000)]) <= 1
    assert seen.total() == pytest.approx(5600, abs=20)


@pytest.mark.parametrize("strategy", [sb.Packed(8, rows=2, multiple_of=2), sb.Padded(16)])
def test_source_ids_give_each_tokens_part(tmp_path, strategy):
    stores = [sb.Tokens.build([[part] * n for n in (3, 5, 2, 4)], tmp_path / str(part)) for part in (1, 2)]
    mix = sb.Mix([sb.Tokens(store.path, extras=["source_ids"]) for store in stores]).select(np.arange(7, 0, -1))
    batches = list(sb.Loader(mix, strategy))
    assert all((batch["source_ids"] == batch["input_ids"] - 1).all() for batch in batches)
    assert {source for batch in batches for source in batch["source_ids"].flat} == {-1, 0, 1}
