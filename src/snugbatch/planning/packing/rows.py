"""From lengths to as few rows as can be found."""

import numpy as np

from snugbatch.core.jit import kernel
from snugbatch.core.types import Array
from snugbatch.planning.bins import Bins
from snugbatch.planning.ordering import Shuffler, sort_into_runs
from snugbatch.planning.packing.best_fit import best_fit
from snugbatch.planning.packing.placements import Histogram, Packing, fewest_rows
from snugbatch.planning.packing.programme import affordable_grid, solve_patterns
from snugbatch.planning.packing.row_search import Guides, search_rows

# A packing within one row in so many of the lower bound is not worth improving.
CLOSE_ENOUGH = 10_000


def tightest_packing(histogram: Histogram) -> Packing:
    """The best of several packings. The dearer ones are tried only while a gap to the lower bound remains."""
    bound = fewest_rows(histogram)
    best = best_fit(histogram)

    def gap_over(one_in: int) -> bool:
        return (best.rows - bound) * one_in > bound

    def improved_by(guides: Guides) -> Packing:
        return min(best, search_rows(histogram, guides), key=lambda packing: packing.rows)

    if gap_over(CLOSE_ENOUGH):
        best = improved_by(Guides())
    if gap_over(CLOSE_ENOUGH):
        grid = affordable_grid(histogram)
        if grid == histogram.capacity:
            return improved_by(solve_patterns(histogram, grid, round_up=True))
        # Rounding itself wastes about half a unit a row, so it cannot close a smaller gap.
        if gap_over(2 * grid):
            best = improved_by(solve_patterns(histogram, grid, round_up=False))
        if gap_over(grid // 2):
            best = improved_by(solve_patterns(histogram, grid, round_up=True))
    return best


def fit_rows(lengths: Array, capacity: int, shuffler: Shuffler, purpose: str) -> Bins:
    """Pack the histogram of the lengths, then deal the samples of each length into their places at random."""
    order, bars = sort_into_runs(lengths)
    shuffler.shuffle_runs(purpose, order, bars)
    if lengths[order[0]]:
        bars = np.append(np.int32(0), bars)
    distinct = np.append(0, lengths[order[bars[1:-1]]]).astype(np.int64)
    packing = tightest_packing(Histogram(distinct, np.diff(bars).astype(np.int64), capacity))

    # Empty samples take no room, and go into the first row.
    placements = np.append(packing.placements, np.array([[0, 1, 0, bars[1]]], np.int32), axis=0)
    offsets, entries = np.zeros(max(packing.rows, 1) + 2, np.int32), np.empty(len(order), np.int32)
    _fill_places(placements, order, bars, offsets, entries)
    return Bins(entries, offsets[:-1])


@kernel
def _fill_places(placements: Array, order: Array, bars: Array, offsets: Array, entries: Array) -> None:
    """While entries are written, `offsets[row + 1]` moves from the row's start to its end, and `bars` is used up."""
    for p in range(len(placements)):
        for row in range(placements[p, 0], placements[p, 0] + placements[p, 1]):
            offsets[row + 2] += placements[p, 3]
    for row in range(2, len(offsets)):
        offsets[row] += offsets[row - 1]
    for p in range(len(placements)):
        bar, each = placements[p, 2], placements[p, 3]
        taken = np.int64(bars[bar])
        for row in range(placements[p, 0], placements[p, 0] + placements[p, 1]):
            for i in range(each):
                entries[offsets[row + 1] + i] = order[taken + i]
            offsets[row + 1] += each
            taken += each
        bars[bar] = taken
