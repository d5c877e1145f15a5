"""Pieces that go together: the rows of `Packed`, and the batches of the other strategies."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from snugbatch.core.jit import kernel
from snugbatch.core.types import Array
from snugbatch.planning.checks import check_entry_count
from snugbatch.planning.ordering import offsets32


@dataclass(frozen=True, eq=False)
class Bins:
    """Bin `i` is the pieces `entries[offsets[i]:offsets[i + 1]]`. Both arrays are int32."""

    entries: Array
    offsets: Array

    @classmethod
    def joined(cls, parts: Sequence["Bins"]) -> "Bins":
        entries, counts = zip(*((part.entries, part.counts) for part in parts), strict=True)
        return cls(np.concatenate(entries), offsets32(np.concatenate(counts)))

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @property
    def counts(self) -> Array:
        return np.diff(self.offsets)

    def longest(self, lengths: Array) -> Array:
        """`[bins, k]`: each column's greatest length, given the lengths of all pieces. No bin is empty."""
        longest: Array = np.maximum.reduceat(lengths.take(self.entries, axis=0), self.offsets[:-1])
        return longest

    def take(self, chosen: Array) -> "Bins":
        return self.resized(self.offsets[chosen], self.counts[chosen])

    def resized(self, starts: Array, counts: Array, wanted: Array | None = None) -> "Bins":
        """New bins of `counts` entries from each of `starts`, each going round again until it has `wanted`."""
        wanted = counts if wanted is None else wanted
        check_entry_count(int(wanted.sum(dtype=np.int64)))
        offsets = offsets32(wanted)
        entries = np.empty(offsets[-1], np.int32)
        _copy_bins(self.entries, starts, counts, offsets, entries)
        return Bins(entries, offsets)

    def split_to(self, wanted: int, *, from_the_end: bool) -> "Bins":
        """Halve bins, the last or the largest first, until there are `wanted` or each has one entry."""
        offsets = self.offsets
        while (missing := min(wanted, len(self.entries)) - (len(offsets) - 1)) > 0:
            counts = np.diff(offsets)
            if from_the_end:
                halved = np.flatnonzero(counts > 1)[-missing:].copy()  # A view would hold on to them all.
            else:
                largest = np.argsort(counts, kind="stable")[-missing:]
                halved = np.sort(largest[2 * counts[largest] > max(2, counts[largest[-1]])])
            offsets = np.insert(offsets, halved + 1, offsets[halved] + counts[halved] // 2)
        return Bins(self.entries, offsets)


def cut_runs(offsets: Array, most: Array) -> Array:
    """Offsets that cut each run into bins of its `most`, and one for what is left over."""
    lengths = np.diff(offsets)
    bins = -(-lengths // most)
    counts = np.repeat(most, bins)
    counts[np.cumsum(bins) - 1] = lengths - (bins - 1) * most
    return offsets32(counts)


@kernel
def _copy_bins(source: Array, starts: Array, counts: Array, offsets: Array, entries: Array) -> None:
    for number in range(len(starts)):
        start, taken = starts[number], 0
        for i in range(offsets[number], offsets[number + 1]):
            entries[i] = source[start + taken]
            taken = taken + 1 if taken + 1 < counts[number] else 0
