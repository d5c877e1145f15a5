"""Gives samples new row-mates in each epoch.

Where lengths are mostly unlike each other, the tightest packing is the same every time. So the pieces are packed in
random lots, and only the loosest rows of all lots are then packed again together, to win back the rows that this costs.
"""

import numpy as np

from snugbatch.core.types import Array
from snugbatch.planning.bins import Bins
from snugbatch.planning.loads import row_loads
from snugbatch.planning.ordering import Shuffler
from snugbatch.planning.packing.placements import Histogram, fewest_rows
from snugbatch.planning.packing.rows import CLOSE_ENOUGH, fit_rows, tightest_packing

_LOTS = 8
_LEAST_ROWS_A_LOT = 4
# Where a token's sample shares its length with so many others on average, shuffling among those is enough.
# That takes more where rows are mere pairs, which meet again by one chance and not by two.
_COMMON, _COMMON_FOR_PAIRS = 8, 32
# If winning back every row would take packing over half of them together, one in so many may stay lost.
_ROWS_FOR_ONE_LOST = 100


def fit_new_rows(lengths: Array, capacity: int, shuffler: Shuffler, purpose: str) -> Bins:
    histogram = Histogram.of(lengths, capacity)
    tokens = int(lengths.sum(dtype=np.int64))
    lots = min(_LOTS, tokens // capacity // _LEAST_ROWS_A_LOT)
    common = _COMMON if len(lengths) * capacity > 3 * tokens else _COMMON_FOR_PAIRS
    if not shuffler.shuffle or lots < 2 or common * int(histogram.lengths.sum()) <= tokens:
        return fit_rows(lengths, capacity, shuffler, purpose)

    def packed(members: Array, lot: int) -> tuple[Bins, Array]:
        """The rows of those pieces, and the tokens in each."""
        own = lengths[members]
        rows = fit_rows(own, capacity, shuffler, f"{purpose}/{lot}")
        return Bins(members[rows.entries], rows.offsets), row_loads(rows, own[:, None])[:, 0]

    # Each few neighbours are dealt out among the lots, which reads memory in order.
    order = np.arange(len(lengths), dtype=np.int32)
    shuffler.shuffle_runs(f"{purpose}/lots", order, np.append(order[::lots], np.int32(len(order))))
    parts, used = zip(*(packed(order[lot::lots], lot) for lot in range(lots)), strict=True)
    apart, bound = Bins.joined(parts), fewest_rows(histogram)
    del order, parts
    if (len(apart) - bound) * CLOSE_ENOUGH <= bound:
        return apart

    # Twice as many rows are packed again each time, until there are as few as if all were packed together.
    loosest_first = np.argsort(np.concatenate(used), kind="stable")
    fewest, near_enough = tightest_packing(histogram).rows, []
    loose, again = 0, apart.take(loosest_first[:0])
    while (lost := len(apart) - loose + len(again) - fewest) > 0:
        if lost * _ROWS_FOR_ONE_LOST <= fewest:
            near_enough.append((loose, again))
        loose = min(2 * max(loose, lost), len(apart))
        if near_enough and 2 * loose > len(apart):
            loose, again = near_enough[0]
            break
        again, _ = packed(apart.take(loosest_first[:loose]).entries, lots)
    return Bins.joined([again, apart.take(np.sort(loosest_first[loose:]))]) if loose else apart
