"""Saved loader states replay plans, so plans are a stored format.

If one of these digests changes, raise PLANNER_VERSION, and keep a way to finish the states of the old one.
"""

import hashlib
import json
from dataclasses import replace

import numpy as np
import pytest

from snugbatch.core.randomness import draws
from snugbatch.planning.planner import PLANNER_VERSION, plan, plan_rest
from snugbatch.planning.strategies import AspectBuckets, Packed, Padded
from tests.planning.promises import contents


def sizes(low, high, *shape):
    """From our own hash, since NumPy's generators may change."""
    return low + (draws(np.uint64(1), np.arange(np.prod(shape))) % np.uint64(high - low)).astype(int).reshape(shape)


CASES = {
    "best fit": (sizes(0, 700, 1000), Packed(512, rows=3, overlong="split")),
    "search": (sizes(150, 400, 1000), Packed(2048, overlong="split")),
    "programme": (sizes(20, 100, 3000), Packed(150, rows=8)),
    "rounded programme": (sizes(20_000, 45_000, 3000), Packed(100_000, rows=8)),
    "concat": (sizes(0, 700, 500), Packed(512, rows=2, method="concat", max_length=200, tail="fill")),
    "padded": (sizes(0, 700, 2000), Padded(4096, max_length=600, multiple_of=8, overlong="truncate")),
    "columns": (sizes(0, 40, 2000, 3), Padded((512, 400, None), batch_size=24)),
    "same size": (sizes(1, 30, 500), Padded(batch_size=8, same_size=True, tail="fill")),
    "buckets": (sizes(200, 900, 500, 2), AspectBuckets(512, 8)),
}

DIGESTS = {
    1: {
        "best fit": "794669071d6a41f5",
        "search": "5aecd4bc59eb7f23",
        "programme": "eca31d7fd4803247",
        "rounded programme": "a74612fd8476f3b7",
        "concat": "853258c36026fb94",
        "padded": "e3a79b53a8688b52",
        "columns": "e816658d0cf8435e",
        "same size": "4312ce915c9eb1ef",
        "buckets": "54aed0f1470b026f",
    },
    2: {
        "best fit": "3bc2abe6ecaf0c87",
        "search": "078e28175c84290f",
        "programme": "90d117d71267a3fa",
        "rounded programme": "6d3082cf72e0f9fd",
        "concat": "c38962a63d655a6b",
        "padded": "3e4b438769939300",
        "columns": "04b117fad76bda36",
        "same size": "6225df24b4c9f5ac",
        "buckets": "1252378dcdac5dea",
    },
}


def digest(name, version):
    lengths, strategy = CASES[name]
    repeats = sizes(5, 15, len(lengths)) / 10
    shuffled = plan(lengths, strategy, world_size=3, accumulation=2, seed=7, epoch=2, repeats=repeats, version=version)
    plans = (
        shuffled,
        plan_rest(shuffled, 4, strategy, world_size=2),
        plan(lengths, strategy, shuffle=False, version=version),
    )
    if version > 1 and strategy.packs:
        plans += (plan(lengths, replace(strategy, multiple_of=2), version=version),)
    if version > 1 and not strategy.resizes:
        plans += (plan(lengths, replace(strategy, balance=True), world_size=2, version=version),)
    return hashlib.sha256(json.dumps([contents(each) for each in plans]).encode()).hexdigest()[:16]


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("version", range(1, PLANNER_VERSION + 1))
def test_plans_are_what_their_version_has_always_made(name, version):
    assert digest(name, version) == DIGESTS[version][name]
