import json
import pickle

import numpy as np
import pytest

from snugbatch.core.problems import DataError
from snugbatch.planning.planner import plan, plan_rest
from snugbatch.planning.strategies import (
    AspectBuckets,
    Packed,
    Padded,
    strategy_from_json,
    strategy_to_json,
)


def refusal(kind, call):
    with pytest.raises(kind) as caught:
        call()
    return str(caught.value)


@pytest.mark.parametrize(
    ("sizes", "strategy", "kind", "message"),
    [
        ([3, -1, -2], Packed(8), ValueError, "not negative, but sample 1 has -1 (and 1 more such value)"),
        ([[3, 1], [2, -1]], Padded(8), ValueError, "sample 1 has [2, -1]"),
        ([3, 2.5], Packed(8), ValueError, "whole numbers, but sample 1 has 2.5"),
        ([np.nan], Padded(8), ValueError, "whole numbers, but sample 0 has nan"),
        ([np.inf], Padded(8), ValueError, "whole numbers, but sample 0 has inf"),
        (np.array([2**63], np.uint64), Padded(8), ValueError, "at most 1,099,511,627,776"),
        ([10**400], Padded(8), ValueError, "at most 1,099,511,627,776"),
        ([[3, 1]], Packed(8), ValueError, "shape [n] for Packed, one length a sample, not [1, 2]"),
        (5, Packed(8), ValueError, "shape [n] for Packed, one length a sample, not []"),
        (np.ones((2, 0)), Padded(8), ValueError, "shape [n] or [n, columns], not [2, 0]"),
        ([3, 4], AspectBuckets(64, 1), ValueError, "shape [n, 2] for AspectBuckets"),
        ([[3, 0]], AspectBuckets(64, 1), ValueError, "positive, but sample 0 has [3, 0]"),
        ([[1, 2], [3]], Padded(8), ValueError, "the same number of columns in every row"),
        (["3"], Packed(8), TypeError, "an array or list of numbers, not ['3']"),
        ([True], Packed(8), TypeError, "an array or list of numbers"),
        ([1, None], Packed(8), TypeError, "an array or list of numbers"),
        ([[1, 2]], Padded((8, 8, 8)), ValueError, "one entry a column, and the sizes have 2"),
        ([1], Padded({"source": 8}), ValueError, "names columns, but these sizes have no names"),
        ([2**40], Packed(1, overlong="split"), ValueError, "a plan holds at most 2,147,483,646"),
        ([1], Padded(2**40, tail="fill"), ValueError, "a plan holds at most 2,147,483,646"),
        ([1], 2048, TypeError, "strategy must be a Packed(...), Padded(...) or AspectBuckets(...), not 2048"),
    ],
)
def test_bad_sizes_are_refused(sizes, strategy, kind, message):
    assert message in refusal(kind, lambda: plan(sizes, strategy))


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"repeats": [1, -0.5]}, ValueError, "repeats must be finite and not negative, but sample 1 has -0.5"),
        ({"repeats": [np.nan, 1]}, ValueError, "sample 0 has nan"),
        ({"repeats": [1], "shuffle": False}, ValueError, "repeats must have shape [2], one number a sample, not [1]"),
        ({"repeats": [1e300, 1]}, ValueError, "a plan holds at most"),
        ({"world_size": 0}, ValueError, "world_size must be at least 1"),
        ({"world_size": 10**9}, ValueError, "world_size must be at most"),
        ({"accumulation": 1.5}, TypeError, "accumulation must be a whole number"),
        ({"epoch": -1}, ValueError, "epoch must be at least 0"),
        ({"seed": None}, TypeError, "seed must be a whole number"),
        ({"shuffle": "no"}, ValueError, "shuffle must be one of True, False"),
    ],
)
def test_bad_options_are_refused(options, kind, message):
    assert message in refusal(kind, lambda: plan([1, 2], Packed(8), **options))


@pytest.mark.parametrize(
    ("make", "kind", "message"),
    [
        (lambda: Packed(0), ValueError, "capacity must be at least 1, not 0"),
        (lambda: Packed(8.0), TypeError, "capacity must be a whole number"),
        (lambda: Packed(8, method="ffd"), ValueError, "method must be one of 'fit', 'concat', not 'ffd'"),
        (lambda: Packed(8, tail="drop"), ValueError, "tail must be one of 'short', 'fill', not 'drop'"),
        (lambda: Padded((None, None)), ValueError, "Padded needs a budget, a batch_size, or both"),
        (lambda: Padded((8, 0)), ValueError, "budget[1] must be at least 1"),
        (lambda: Padded(8, overlong="split"), ValueError, "overlong='split' needs Packed"),
        (lambda: Padded(8, slack=5), ValueError, "slack must be from 0 to 1"),
        (lambda: Padded(8, multiple_of=16), ValueError, "a budget of 8 holds no sample padded to multiple_of=16"),
        (lambda: AspectBuckets(32, 4), ValueError, "raise resolution or lower multiple_of"),
        (lambda: AspectBuckets(512, 4, shapes=[]), ValueError, "shapes is empty"),
        (lambda: AspectBuckets(512, 4, shapes=[512, 512]), TypeError, "shapes must be a list of (width, height)"),
        (lambda: strategy_from_json([]), ValueError, "not a saved strategy"),
        (lambda: strategy_from_json({"type": "Sorted"}), ValueError, "type must be one of"),
        (lambda: strategy_from_json({"type": "Packed", "size": 8}), ValueError, "not a saved Packed"),
    ],
)
def test_bad_strategies_are_refused(make, kind, message):
    assert message in refusal(kind, make)


def test_steps_and_ranks_that_do_not_exist_are_refused():
    planned = plan([4, 4], Packed(4), world_size=2)
    assert refusal(IndexError, lambda: planned.batch(1)) == "step 1 is out of range: there are 1"
    assert refusal(ValueError, lambda: planned.batch(0, rank=2)) == "rank must be from 0 to 1, not 2"
    assert "at most 1" in refusal(ValueError, lambda: plan_rest(planned, 2, Packed(4)))
    assert "need Padded" in refusal(ValueError, lambda: plan_rest(planned, 0, Packed(4), sizes=[4, 4]))
    assert "begun with Packed" in refusal(ValueError, lambda: plan_rest(planned, 0, Padded(4)))


@pytest.mark.parametrize(
    ("sizes", "strategy", "problem"),
    [
        ([3, 65], Packed(64), "65 tokens, but a row holds 64"),
        ([3, 65], Packed(128, max_length=64), "65 tokens, but max_length is 64"),
        ([3, 65], Padded(64), "length 65, but the budget is 64"),
        ([3, 65], Padded(70, multiple_of=8), "length 65, but the budget is 70, which holds 64 with multiple_of=8"),
        ([[3, 3], [3, 65]], Padded(99, max_length=(None, 64)), "length 65 in column 1, but max_length is 64"),
    ],
)
def test_an_overlong_sample_is_named_with_its_limit_and_the_ways_out(sizes, strategy, problem):
    first, summary = refusal(DataError, lambda: plan(sizes, strategy)).splitlines()
    assert first == f"sample 1: {problem}"
    assert "'truncate'" in summary
    assert "'skip'" in summary
    assert ("'split'" in summary) == isinstance(strategy, Packed)
    assert strategy.overlong_cells(np.array(sizes)).tolist() == (np.array(sizes) == 65).tolist()


def test_every_overlong_sample_is_named_and_can_be_given_its_place():
    with pytest.raises(DataError, match="30 samples are too long") as caught:
        plan([1, 9] * 30, Packed(8))
    error = pickle.loads(pickle.dumps(caught.value))
    assert str(error) == str(caught.value)
    error.reword(lambda sample: ("train.jsonl", sample + 1))
    assert error.samples.tolist() == list(range(1, 60, 2))
    assert str(error.problems[-1]) == "train.jsonl:60: sample 59 has 9 tokens, but a row holds 8"


def test_an_overlong_sample_is_refused_before_the_epoch_that_would_draw_it():
    assert "sample 1" in refusal(DataError, lambda: plan([1, 9], Packed(8), repeats=[1, 1e-9]))
    assert len(plan([1, 9], Packed(8), repeats=[1, 0])) == 1


@pytest.mark.parametrize(
    "strategy",
    [
        Packed(np.int32(8), overlong="split"),
        Padded([8, None], max_length=np.array([4, 4])),
        Padded({"source": 8}),
        AspectBuckets(512, 4, shapes=np.array([[512, 256]])),
    ],
)
def test_strategies_survive_json_and_can_be_keys(strategy):
    assert {strategy: 1}[strategy_from_json(json.loads(json.dumps(strategy_to_json(strategy))))] == 1


def test_caps_are_spread_over_named_columns():
    names, text = ("source", "target", "frames"), ("source", "target")
    spread = Padded(64, max_length={"frames": 9}).for_columns(names, text)
    assert (spread.budget, spread.max_length) == ((64, 64, None), (None, None, 9))
    assert "'frames', not 'frame'" in refusal(ValueError, lambda: Padded({"frame": 9}).for_columns(names, text))
    assert "source, target, frames" in refusal(ValueError, lambda: Padded((9, 9)).for_columns(names, text))
