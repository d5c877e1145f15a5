"""Packing works on the histogram of the lengths, so its cost hardly grows with the number of samples."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from snugbatch.core.jit import subroutine
from snugbatch.core.types import Array


@dataclass(frozen=True, eq=False)
class Histogram:
    """`counts[i]` samples have `lengths[i]`. Lengths rise from `lengths[0]`, which is 0 and which no packer places."""

    lengths: Array
    counts: Array
    capacity: int

    @classmethod
    def of(cls, lengths: Array, capacity: int) -> "Histogram":
        if lengths.max() > len(lengths):
            distinct, counts = np.unique(lengths[lengths > 0], return_counts=True)
        else:
            bars = np.zeros(lengths.max() + 1, np.int64)
            np.add.at(bars, lengths, 1)  # np.bincount would copy the lengths into 64 bits.
            distinct = np.flatnonzero(bars[1:]) + 1
            counts = bars[distinct]
        return cls(np.append(0, distinct), np.append(len(lengths) - counts.sum(), counts), capacity)


@dataclass(frozen=True, eq=False)
class Packing:
    """Each placement (first row, rows, bar, each) gives so many rows `each` samples from that bar of the histogram."""

    rows: int
    placements: Array


def collect(histogram: Histogram, pack: Callable[[Array], tuple[int, int]]) -> Packing:
    """Run a packer that fills a table of placements and returns its counts of rows and placements."""
    room = min(int(histogram.counts.sum()), 16 * len(histogram.lengths))
    while True:
        placements = np.empty((room, 4), np.int32)
        rows, made = pack(placements)
        if made <= room:
            return Packing(rows, placements[:made])
        room = made


@subroutine
def place(placements: Array, made: int, first_row: int, rows: int, bar: int, each: int) -> int:
    """Add a placement, or only count it if the table is full."""
    if made < len(placements):
        placements[made, 0] = first_row
        placements[made, 1] = rows
        placements[made, 2] = bar
        placements[made, 3] = each
    return made + 1


def fewest_rows(histogram: Histogram) -> int:
    """A count of rows that no packing can beat: Martello and Toth's bound L2."""
    lengths, counts, capacity = histogram.lengths, histogram.counts, histogram.capacity
    tokens_from = np.append(np.cumsum((lengths * counts)[::-1])[::-1], 0)
    samples_from = np.append(np.cumsum(counts[::-1])[::-1], 0)
    # Beside samples longer than capacity - t, none of t or more fits.
    small = np.flatnonzero(2 * lengths <= capacity)
    alone = np.searchsorted(lengths, capacity - lengths[small], side="right")
    bounds = samples_from[alone] - (tokens_from[alone] - tokens_from[small]) // capacity
    return int(max(bounds.max(), samples_from[len(small)]))
