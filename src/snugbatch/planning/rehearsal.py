"""Has all of a strategy's kernels compiled at once.

Which kernels a plan needs depends on its sizes. A program that plans a few hundred new lengths at each step, as
reinforcement learning does, would otherwise stop for seconds at some later step, with all its ranks.
"""

from functools import cache

import numpy as np

from snugbatch.planning import planner
from snugbatch.planning.packing.placements import Histogram
from snugbatch.planning.packing.programme import solve_patterns
from snugbatch.planning.packing.row_search import search_rows
from snugbatch.planning.strategies import AspectBuckets, Packed, Padded, Strategy

#: Larger plans are made once an epoch, so their first call need not wait for kernels that it may never use.
MOST_SAMPLES = 8192


@cache
def rehearse(name: str) -> None:
    """Make small plans that take every way through the strategy of that name."""
    lengths = 1 + np.arange(200) ** 2 % 61
    pairs = lengths.reshape(-1, 2)
    plans: dict[str, list[tuple[np.ndarray, Strategy]]] = {
        "Packed": [(lengths, Packed(50, rows=2, overlong="split")), (lengths, Packed(50, method="concat"))],
        "Padded": [(lengths, Padded(128, tail="fill")), (pairs, Padded(128)), (lengths, Padded(128, same_size=True))],
        "AspectBuckets": [(pairs, AspectBuckets(64, 4, tail="fill"))],
    }
    for sizes, strategy in plans[name]:
        planner.plan(sizes, strategy, world_size=2, accumulation=2, repeats=np.full(len(sizes), 2)).stats.as_dict()
    if name == "Packed":
        histogram = Histogram.of(lengths, 64)
        search_rows(histogram, solve_patterns(histogram, 64, round_up=True))
