"""Rows of unequal length in two flat arrays."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from snugbatch.core.checks import position
from snugbatch.core.types import Array


@dataclass(frozen=True, eq=False)
class Ragged:
    """Row `i` is `values[offsets[i]:offsets[i + 1]]`. Offsets are int64 and run from 0 to `len(values)`."""

    values: Array
    offsets: Array

    @classmethod
    def from_lengths(cls, values: Array, lengths: ArrayLike) -> "Ragged":
        return cls(values, offsets_of(lengths))

    @classmethod
    def from_rows(cls, rows: Iterable[ArrayLike], dtype: DTypeLike) -> "Ragged":
        arrays = [np.asarray(row, dtype) for row in rows]
        values = np.concatenate(arrays) if arrays else np.empty(0, dtype)
        return cls.from_lengths(values, [len(array) for array in arrays])

    @property
    def lengths(self) -> Array:
        lengths: Array = self.offsets[1:] - self.offsets[:-1]
        return lengths

    def take(self, rows: ArrayLike) -> "Ragged":
        """A copy of the given rows, in the given order."""
        rows = np.asarray(rows, np.int64)
        starts = self.offsets[:-1][rows]
        lengths = self.offsets[1:][rows] - starts
        return Ragged.from_lengths(self.values[ranges(starts, lengths)], lengths)

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, row: int) -> Array:
        row = position("row", row, len(self))
        return self.values[self.offsets[row] : self.offsets[row + 1]]

    def __iter__(self) -> Iterator[Array]:
        bounds = self.offsets.tolist()
        return map(self.values.__getitem__, map(slice, bounds, bounds[1:]))


def offsets_of(lengths: ArrayLike) -> Array:
    """`[2, 0, 3]` gives `[0, 2, 2, 5]`, in 64 bits whatever the type of the lengths."""
    lengths = np.asarray(lengths)
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, dtype=np.int64, out=offsets[1:])
    return offsets


def ranges(starts: Array, lengths: Array) -> Array:
    """Ranges end to end: starts `[7, 2]` and lengths `[2, 3]` give `[7, 8, 2, 3, 4]`."""
    offsets = offsets_of(lengths)
    numbers: Array = np.repeat(starts - offsets[:-1], lengths) + np.arange(offsets[-1])
    return numbers


def padded(rows: Ragged, width: int, pad: int) -> Array:
    """int64 `[rows, width]`, filled up on the right."""
    block = np.full((len(rows), width), pad, np.int64)
    block[length_mask(rows.lengths, width)] = rows.values
    return block


def length_mask(lengths: Array, width: int) -> Array:
    """bool `[rows, width]`: true for the first `lengths[i]` cells of each row."""
    return np.arange(width) < lengths[:, None]
