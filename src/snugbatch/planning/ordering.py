"""Shuffling and sorting, in time and memory that grow only with the count."""

from dataclasses import dataclass

import numpy as np

from snugbatch.core.arrays import frozen
from snugbatch.core.jit import kernel
from snugbatch.core.randomness import below, draw, stream_key
from snugbatch.core.types import Array

# Fewer values are gathered before a kernel has been called.
_FEW = 8192


@dataclass(frozen=True)
class Shuffler:
    """The randomness of one plan. `stretch` counts the resumes under new settings that came before it this epoch."""

    seed: int
    epoch: int
    shuffle: bool
    stretch: int = 0

    def key(self, purpose: str) -> np.uint64:
        return stream_key(self.seed, self.epoch, f"plan/{self.stretch}/{purpose}")

    def permutation(self, purpose: str, length: int) -> Array:
        """The numbers below `length`, in random order if the plan shuffles."""
        order = np.arange(length, dtype=np.int32)
        self.shuffle_runs(purpose, order, np.array([0, length], np.int32))
        return order

    def shuffle_runs(self, purpose: str, items: Array, offsets: Array) -> None:
        """Shuffle each `items[offsets[i]:offsets[i + 1]]` in place, if the plan shuffles."""
        if self.shuffle:
            _shuffle_runs(self.key(purpose), items, offsets)


def sort_into_runs(keys: Array) -> tuple[Array, Array]:
    """The stable order of some keys (at least one, none negative), and the offsets of the runs of equal keys in it."""
    largest = int(keys.max())
    if largest > len(keys) + 4096:
        order = np.argsort(keys, kind="stable").astype(np.int32)
        return order, run_offsets(keys[order])
    cursors = np.zeros(largest + 2, np.int32)
    order = np.empty(len(keys), np.int32)
    _counting_sort(keys.astype(np.int32, copy=False), cursors, order)
    ends = cursors[:-1]
    return order, np.append(np.int32(0), ends[np.diff(ends, prepend=0) > 0])


def sort_by_columns(keys: Array) -> tuple[Array, Array]:
    """`sort_into_runs` for keys `[n, k]`, the first column counting most."""
    order, offsets = sort_into_runs(np.ascontiguousarray(keys[:, -1]))
    if keys.shape[1] == 1:
        return order, offsets
    for column in reversed(range(keys.shape[1] - 1)):
        order = sorted_again(order, keys[:, column][order])
    return order, run_offsets(keys.take(order, axis=0))


def sorted_again(order: Array, keys: Array) -> Array:
    """`order` sorted stably by keys that are given in that order."""
    again: Array = order[sort_into_runs(keys)[0]]
    return again


def gathered(column: Array, chosen: Array) -> Array:
    """`column[chosen]` as int64. Twice as fast as NumPy where the column is too large for the processor's cache."""
    if len(chosen) > _FEW and column.size == len(column) and column.dtype == np.int32:
        values = np.empty((len(chosen), *column.shape[1:]), np.int64)
        if _gather(frozen(column).reshape(-1), chosen, values.reshape(-1)):
            return values
    return column.take(chosen, axis=0).astype(np.int64)


def in_units(lengths: Array, unit: int) -> Array:
    """How many units each length takes up, in its own type."""
    return lengths if unit == 1 else -(-lengths // min(unit, np.iinfo(lengths.dtype).max))


def any_column(cells: Array) -> Array:
    """`cells.any(axis=1)`, which NumPy does slowly for few columns."""
    rows = cells[:, 0]
    for column in range(1, cells.shape[1]):
        rows = rows | cells[:, column]
    return rows


def run_offsets(values: Array) -> Array:
    """`[7, 7, 2, 7]` gives `[0, 2, 3, 4]`. Values may be rows."""
    changes = values[1:] != values[:-1]
    if changes.ndim == 2:
        changes = any_column(changes)
    return np.flatnonzero(np.concatenate([[True], changes, [True]])).astype(np.int32)


def offsets32(counts: Array) -> Array:
    """`[2, 0, 3]` gives `[0, 2, 2, 5]`. The caller knows that the sum fits in 32 bits."""
    offsets = np.zeros(len(counts) + 1, np.int32)
    np.cumsum(counts, dtype=np.int32, out=offsets[1:])
    return offsets


@kernel
def _shuffle_runs(key: np.uint64, items: Array, offsets: Array) -> None:
    for run in range(len(offsets) - 1):
        start = offsets[run]
        for i in range(start + 1, offsets[run + 1]):
            j = start + below(draw(key, i, 0), i - start + 1)
            items[i], items[j] = items[j], items[i]


@kernel
def _counting_sort(keys: Array, cursors: Array, order: Array) -> None:
    """Leaves in `cursors[key]` the end of that key's run."""
    for i in range(len(keys)):
        cursors[keys[i] + 1] += 1
    for key in range(1, len(cursors)):
        cursors[key] += cursors[key - 1]
    for i in range(len(keys)):
        order[cursors[keys[i]]] = i
        cursors[keys[i]] += 1


@kernel
def _gather(column: Array, chosen: Array, values: Array) -> bool:
    """Gives up at a place that is out of range."""
    for i in range(len(chosen)):
        place = np.uint64(chosen[i])
        if place >= np.uint64(len(column)):
            return False
        values[i] = column[place]
    return True
