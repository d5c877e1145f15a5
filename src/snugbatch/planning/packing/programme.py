"""Gilmore and Gomory's linear programme for cutting stock, which says how many rows to give each pattern of lengths.

It is solved here, not by a library, because every machine must find the very same solution: the arithmetic is plain
IEEE 754 in a fixed order, and the work is bounded by counting it, not by the clock.
"""

import numpy as np

from snugbatch.core.jit import kernel
from snugbatch.core.ragged import Ragged
from snugbatch.core.types import Array
from snugbatch.planning.packing.placements import Histogram
from snugbatch.planning.packing.row_search import Guides

_TOLERANCE = 1e-9
# Solving stops when the solution is proven to be within this share of the best.
_CLOSE_ENOUGH = 1e-4

# Work is counted in multiply-adds, of which a core does a few billion a second.
_WORK_A_SAMPLE = 16_000
_LEAST_WORK, _MOST_WORK = 2 * 10**6, 10**9
_FINEST_GRID = 2**14


def affordable_grid(histogram: Histogram) -> int:
    """The most units that a row can be divided into, if the programme is to be solved in the work allowed."""
    work, grid = _work(histogram), min(histogram.capacity, _FINEST_GRID)
    while True:
        size = len(_round(histogram, grid, up=True)[1])
        # It takes some pivots a length, and each updates the inverse and solves a knapsack.
        if size * size * (12 * size + 4 * grid) <= work:
            return grid
        grid = grid * 7 // 8


def _work(histogram: Histogram) -> int:
    return min(_LEAST_WORK + _WORK_A_SAMPLE * int(histogram.counts.sum()), _MOST_WORK)


def _round(histogram: Histogram, grid: int, *, up: bool) -> tuple[Array, Array]:
    """The lengths in units, and where each count of units begins. Those that round to 0 are left to fill gaps."""
    units = -(((0 if up else histogram.capacity // 2) - histogram.lengths[1:] * grid) // histogram.capacity)
    return units, np.flatnonzero(np.diff(units, prepend=0))


def solve_patterns(histogram: Histogram, grid: int, *, round_up: bool) -> Guides:
    """Guides from the programme on lengths rounded to the grid.

    Rounding to the nearest suits lengths that vary smoothly, whose errors cancel. Rounding up suits a few fixed ones.
    """
    units, starts = _round(histogram, grid, up=round_up)
    if not len(starts):
        return Guides()
    weights, demands = units[starts], np.add.reduceat(histogram.counts[1:], starts)
    longest = np.maximum.reduceat(histogram.lengths[1:], starts)

    # The first basis has one pattern a length, with as many of it as fit. Uneven demands keep pivots from cycling.
    each = grid // weights
    patterns, inverse, prices = np.diag(each), np.diag(1 / each), 1 / each
    amounts = (demands + 1e-4 / np.arange(2, len(each) + 2)) / each
    scratch = np.empty(len(each)), np.empty(len(each), np.int64), np.empty(grid + 1), np.empty(grid + 1, np.int64)
    _simplex(weights, grid, _work(histogram), patterns, inverse, prices, amounts, *scratch)

    real = np.flatnonzero(patterns.min(axis=1) >= 0)
    slots = [np.repeat(longest, patterns[pattern])[::-1] for pattern in real]
    order = sorted(range(len(real)), key=lambda i: slots[i].tolist(), reverse=True)
    rows = np.diff(np.floor(np.cumsum(np.maximum(amounts[real[order]], 0)) + 0.5), prepend=0).astype(np.int64)
    # The last slot is left open, so that it takes up whatever the rounding has left.
    return Guides(Ragged.from_rows([slots[i][: max(1, len(slots[i]) - 1)] for i in order], np.int64), rows)


@kernel
def _simplex(
    weights: Array,
    grid: int,
    work: int,
    patterns: Array,
    inverse: Array,
    prices: Array,
    amounts: Array,
    direction: Array,
    column: Array,
    worth: Array,
    last_item: Array,
) -> None:
    """The revised simplex method, with columns made as they are needed. `inverse` is the basis's, transposed.

    Besides patterns, which cost one row, there are free columns that give a slot to the next shorter length. They
    keep prices rising with length, which saves most of the pivots.
    """
    size = len(weights)
    while work > 0:
        gain, cheaper = _TOLERANCE, -1
        for i in range(size):
            column[i] = 0
            drop = (prices[i - 1] if i else 0.0) - prices[i]
            if drop > gain:
                gain, cheaper = drop, i
        if cheaper >= 0:
            column[cheaper] = -1
            if cheaper:
                column[cheaper - 1] = 1
        else:
            # The pattern that is worth most at these prices: an unbounded knapsack.
            for room in range(grid + 1):
                worth[room], last_item[room] = 0.0, -1
            for i in range(size):
                weight, price = weights[i], prices[i]
                if price > worth[weight] + _TOLERANCE:
                    work -= 4 * (grid - weight)
                    for room in range(weight, grid + 1):
                        if worth[room - weight] + price > worth[room]:
                            worth[room], last_item[room] = worth[room - weight] + price, i
            gain, room = worth[grid] - 1, grid
            if gain < _CLOSE_ENOUGH:
                return
            while last_item[room] >= 0:
                column[last_item[room]] += 1
                room -= weights[last_item[room]]

        for j in range(size):
            direction[j] = 0.0
        gain = 0.0 if cheaper >= 0 else -1.0
        for i in range(size):
            if column[i]:
                gain += column[i] * prices[i]
                for j in range(size):
                    direction[j] += column[i] * inverse[i, j]
        leaving, step = -1, np.inf
        for j in range(size):
            if direction[j] > 1e-7 and amounts[j] < step * direction[j]:
                leaving, step = j, amounts[j] / direction[j]
        if leaving < 0:
            return

        work -= 32 * size
        for i in range(size):
            patterns[leaving, i] = column[i]
            amounts[i] = max(amounts[i] - step * direction[i], 0.0)
            factor = inverse[i, leaving] / direction[leaving]
            if abs(factor) > 1e-13:
                work -= size
                for j in range(size):
                    inverse[i, j] -= factor * direction[j]
                prices[i] -= gain * factor
            inverse[i, leaving] = factor
        amounts[leaving] = step
