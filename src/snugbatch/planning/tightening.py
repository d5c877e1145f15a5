"""Takes padding out of the worst batches when there are several columns.

Where a strip turns, samples are sparse, and the few batches there hold much of all the padding. Each is pooled with
its nearest neighbours in turn, and the pool is cut in two again wherever that costs least.
"""

import numpy as np

from snugbatch.core.types import Array
from snugbatch.planning.bins import Bins
from snugbatch.planning.ordering import offsets32

_WORST_BATCHES = 48
_NEIGHBOURS = 4
# Among more batches than this, the worst few hardly count.
_MOST_BATCHES = 4096


def tightened(
    batches: Bins, lengths: Array, weights: Array, limits: Array, most: int, groups: Array | None = None
) -> Bins:
    """As many batches, with no more padding. `weights` prices a cell of each column; `limits` and `most` still hold."""
    if len(batches) > _MOST_BATCHES:
        return batches
    members = np.split(batches.entries, batches.offsets[1:-1])
    ordered, starts = lengths[batches.entries].astype(np.int64), batches.offsets[:-1]
    lows, highs = np.minimum.reduceat(ordered, starts), np.maximum.reduceat(ordered, starts)
    batch_groups = np.zeros(len(batches)) if groups is None else groups[batches.entries[starts]]
    waste = _priced(highs * batches.counts[:, None] - np.add.reduceat(ordered, starts), weights)

    for one in np.argsort(-waste, kind="stable")[: min(_WORST_BATCHES, -(-np.count_nonzero(waste) // 4))]:
        together = np.maximum(highs, highs[one]) - np.minimum(lows, lows[one])
        distances = _priced(2 * together - (highs - lows), weights)
        others = np.flatnonzero(((highs > 0) == (highs[one] > 0)).all(axis=1) & (batch_groups == batch_groups[one]))
        others = others[others != one]
        for other in others[np.argsort(distances[others], kind="stable")[:_NEIGHBOURS]]:
            pool = np.append(members[one], members[other])
            cost, order, cut = _best_cut(lengths[pool].astype(np.int64), weights, limits, most)
            if cost < _priced(len(members[one]) * highs[one] + len(members[other]) * highs[other], weights):
                for batch, chosen in ((one, pool[order[:cut]]), (other, pool[order[cut:]])):
                    members[batch] = chosen
                    lows[batch], highs[batch] = lengths[chosen].min(axis=0), lengths[chosen].max(axis=0)
    return Bins(np.concatenate(members), offsets32(np.array([len(batch) for batch in members])))


def _best_cut(pool: Array, weights: Array, limits: Array, most: int) -> tuple[float, Array, int]:
    """The cheapest two batches that sorting by one column and cutting gives: their cost, the order and the cut."""
    by_size = np.argsort(_priced(pool, weights), kind="stable")
    orders = by_size[np.argsort(pool[by_size].T, axis=1, kind="stable")]
    ordered = pool[orders]
    # Indexed by [side of the cut, column sorted by, cut, column].
    shapes = np.stack(
        [np.maximum.accumulate(ordered, 1)[:, :-1], np.maximum.accumulate(ordered[:, ::-1], 1)[:, -2::-1]]
    )
    before = np.arange(1, len(pool))
    counts = np.stack([before, len(pool) - before])[:, None, :, None]
    areas = np.maximum(shapes, 1) * counts
    fits = ((areas <= limits) & (counts <= most)).all(axis=(0, 3))
    costs = np.where(fits, _priced((shapes * counts).sum(axis=0), weights), np.inf)
    column, cut = divmod(int(costs.argmin()), len(before))
    return float(costs[column, cut]), orders[column], cut + 1


def _priced(cells: Array, weights: Array) -> Array:
    """`cells @ weights`, summed in one fixed order, so that every machine rounds alike."""
    total: Array = cells[..., 0] * weights[0]
    for column in range(1, len(weights)):
        total = total + cells[..., column] * weights[column]
    return total
