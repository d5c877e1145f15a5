"""The work in a row or a batch. A load is two sums over its sequences: of their lengths, and of their squares."""

import numpy as np

from snugbatch.core.jit import kernel
from snugbatch.core.types import Array
from snugbatch.planning.bins import Bins
from snugbatch.planning.layout import Layout
from snugbatch.planning.strategies import Strategy

# The length at which attention costs as much as the rest of a transformer: six times its width, here of 4,096.
# Plans are levelled for this one. It hardly matters, since full batches differ in little but their squares.
USUAL_CROSSOVER = 24_576


def cost(loads: Array, crossover: float = USUAL_CROSSOVER) -> Array:
    """What each load `[..., 2]` costs, if a sequence of length s costs s + s² ÷ `crossover`."""
    costs: Array = loads[..., 0] + loads[..., 1] / crossover
    return costs


def row_loads(rows: Bins, lengths: Array) -> Array:
    """`[rows, 2]`, given the lengths `[pieces, 1]`."""
    return _summed(rows.entries, rows.offsets, lengths)


def batch_loads(layout: Layout, lengths: Array, strategy: Strategy) -> Array:
    """`[batches, 2]`. A packed piece counts at its own length, a padded sample at its batch's, an image by area."""
    if strategy.packs:
        return _summed(layout.bins.entries, layout.bins.offsets[layout.batch_rows], lengths)
    slots, shapes = layout.slots_and_shapes(strategy)
    squares = np.zeros(len(shapes))
    for column in shapes.T if strategy.pads else ():
        squares += np.square(column, dtype=np.float64)
    loads: Array = slots[:, None] * np.column_stack([strategy.areas(shapes), squares])
    return loads


def _summed(entries: Array, offsets: Array, lengths: Array) -> Array:
    loads = np.empty((len(offsets) - 1, 2))
    _sum_loads(lengths[:, 0].take(entries), offsets, loads)  # Gathered here, the cache misses overlap.
    return loads


@kernel
def _sum_loads(lengths: Array, offsets: Array, loads: Array) -> None:
    for number in range(len(loads)):
        total = squares = 0.0
        for i in range(offsets[number], offsets[number + 1]):
            total, squares = total + lengths[i], squares + float(lengths[i]) * lengths[i]
        loads[number, 0], loads[number, 1] = total, squares
