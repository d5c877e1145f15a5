"""Mid-epoch loader states as this code saves them, each with the batches that must follow it.

`python -m tests.loading.released_states` writes those of the present versions. A released file is never written again:
a change to the state or to the order of batches takes a new version, and so a new file beside the old ones.
"""

import json
from itertools import islice
from pathlib import Path

import numpy as np

import snugbatch as sb
from snugbatch.loading.state import FORMAT_VERSION
from snugbatch.planning.planner import PLANNER_VERSION

FOLDER = Path(__file__).parents[1] / "fixtures" / "loader_states"
CURRENT = FOLDER / f"format-{FORMAT_VERSION}-planner-{PLANNER_VERSION}.json"

_NUMBERS = np.arange(60)
_LENGTHS = 1 + _NUMBERS**2 % 41
_TWO_COLUMNS = np.stack([_LENGTHS, 1 + _NUMBERS * 7 % 19], axis=1)

# Sizes, then the strategy of the epoch's first stretch and that of its second.
CASES = {
    "fit": (_LENGTHS, sb.Packed(32, overlong="split"), sb.Packed(50, rows=2, overlong="split")),
    "concat": (_LENGTHS, sb.Packed(32, method="concat"), sb.Packed(50, rows=2, method="concat")),
    "padded": (_LENGTHS, sb.Padded(64), sb.Padded(100, multiple_of=4, tail="fill")),
    "two columns": (_TWO_COLUMNS, sb.Padded((64, 48)), sb.Padded((100, 64), slack=0)),
    "buckets": (100 + 10 * _TWO_COLUMNS, sb.AspectBuckets(256, 3), sb.AspectBuckets(256, 5)),
    "mix": (_LENGTHS, sb.Padded(64, max_length=20, overlong="truncate"), sb.Padded(100)),
}


def _entries(samples, plan):
    starts = np.zeros(len(plan), int) if plan.starts is None else plan.starts
    entries = np.column_stack([plan.indices, plan.copies, plan.filler, starts, plan.lengths])
    return {"shape": list(map(int, plan.shape)), "entries": entries.tolist()}


def loader_of(case, strategy, **options):
    sizes = CASES[case][0]
    data = sb.wrap(_NUMBERS, sizes, _entries, repeats=0.5 + _NUMBERS % 3 / 2)
    if case == "mix":
        data = sb.Mix([data.select(sizes < 15), data.select(sizes >= 15)], weights=[0.4, 0.6])
    return sb.Loader(data, strategy, seed=7, workers=0, **options)


def second_stretch(case, state, rank):
    loader = loader_of(case, CASES[case][2], rank=rank, world_size=2, accumulation=2)
    loader.load_state_dict(state)
    return loader


def state_of(case):
    """In epoch 1, after four batches on one rank, and then after half an update on two."""
    first = loader_of(case, CASES[case][1], rank=0, world_size=1)
    first.set_epoch(1)
    list(islice(first, 4))
    second = second_stretch(case, first.state_dict(), rank=0)
    next(iter(second))
    return second.state_dict()


def batches_after(case, state):
    """The rest of the epoch, for each rank. An entry is its sample, copy, filler flag, start and lengths."""
    return [list(second_stretch(case, state, rank)) for rank in range(2)]


if __name__ == "__main__":
    states = {case: state_of(case) for case in CASES}
    lines = (
        f"{json.dumps(case)}: {json.dumps({'state': state, 'batches': batches_after(case, state)})}"
        for case, state in states.items()
    )
    FOLDER.mkdir(parents=True, exist_ok=True)
    CURRENT.write_text("{\n" + ",\n".join(lines) + "\n}\n", "utf-8")
