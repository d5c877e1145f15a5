"""An order for samples with several columns, in which neighbours are alike in all of them.

Samples are sorted by one column and cut into strips. Each strip is sorted by the next column, up and down in turn so
that its end lies beside the start of the next, and cut into strips again, until the columns run out. A strip is made
about as wide as a batch within it will be long in the later columns.
"""

import numpy as np

from snugbatch.core.jit import kernel
from snugbatch.core.types import Array
from snugbatch.planning.ordering import sort_into_runs, sorted_again

# A column's values are taken to span so many standard deviations, since the batches in its tails pad most.
_SPAN = 6.0


def snake_order(keys: Array, order: Array, strips: Array, weights: Array, limits: Array, most: int) -> Array:
    """Reorder within each of `strips`. `weights` puts the columns on one scale; `limits` and `most` bound a batch."""
    # Coarse columns come first, since a strip one value wide is not padded at all.
    means = [int(column.sum(dtype=np.int64)) / max(int(np.count_nonzero(column)), 1) for column in keys.T]
    columns = np.argsort(means, kind="stable")
    keys, weights, shares = keys.take(columns, axis=1), weights[columns], 1 / limits[columns]
    for column in range(len(columns)):
        strip_of = np.repeat(np.arange(len(strips) - 1, dtype=np.int32), np.diff(strips))
        values = keys[:, column][order]
        by_value, _ = sort_into_runs(np.where(strip_of & 1, values.max() - values, values))
        order = order[sorted_again(by_value, strip_of[by_value])]
        if column + 1 < len(columns):
            opens = np.zeros(len(order) + 1, bool)
            opens[strips] = True
            sums = np.empty((2, len(columns)))
            _open_strips(keys.take(order, axis=0), column, weights, shares, 1 / most, _SPAN, sums, opens)
            strips = np.flatnonzero(opens)
    return order


@kernel
def _open_strips(
    keys: Array, column: int, weights: Array, shares: Array, least_share: float, span: float, sums: Array, opens: Array
) -> None:
    """Mark where strips start: when one holds enough batches to tile its later columns with cubes of its width."""
    first, batches = 0, 0.0
    for i in range(len(keys)):
        if not opens[i] and keys[i, column] != keys[i - 1, column]:
            width, cubes = abs(keys[i, column] - keys[first, column]) * weights[column], 1.0
            for later in range(column + 1, keys.shape[1]):
                mean = sums[0, later] / (i - first)
                deviation = np.sqrt(max(sums[1, later] / (i - first) - mean * mean, 0.0))
                cubes *= max(1.0, span * deviation * weights[later] / width)
            opens[i] = batches >= cubes
        if opens[i]:
            first, batches = i, 0.0
            for each in range(keys.shape[1]):
                sums[0, each] = sums[1, each] = 0.0
        share = least_share
        for each in range(keys.shape[1]):
            size = float(keys[i, each])
            share = max(share, size * shares[each])
            sums[0, each] += size
            sums[1, each] += size * size
        batches += share
