"""The one way to read a stored column: from a store, a subset of it, or several stores joined."""

from collections.abc import Callable, Sequence
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import DTypeLike

from snugbatch.core.arrays import frozen
from snugbatch.core.ragged import Ragged, offsets_of
from snugbatch.core.types import Array
from snugbatch.storage.pieces import PieceReader
from snugbatch.storage.shards import Shard


class Table:
    """Some rows of some shards. *Rows* are numbered through the shards, and *indices* through the `selection` of them.

    A store's table has all its rows, a subset's has a selection, and a mix's has the shards of several stores. An
    excerpt has a few of a store's shards.
    """

    def __init__(self, shards: Sequence[Shard], selection: Array | None = None) -> None:
        self.shards, self._selection = shards, selection
        self._first_rows = offsets_of([len(shard) for shard in shards])
        self._readers: dict[str, PieceReader] = {}
        self._store_rows: Array | None = None  # of an excerpt
        self._lent: WeakValueDictionary[int, Shard] = WeakValueDictionary()

    @classmethod
    def joined(cls, tables: Sequence["Table"]) -> "Table":
        shards = [shard for table in tables for shard in table.shards]
        if all(table._selection is None for table in tables):
            return cls(shards)
        firsts = offsets_of([table._first_rows[-1] for table in tables])
        rows = [first + table._shard_rows(np.arange(len(table))) for first, table in zip(firsts, tables, strict=False)]
        return cls(shards, np.concatenate(rows))

    def __len__(self) -> int:
        return int(self._first_rows[-1]) if self._selection is None else len(self._selection)

    def select(self, indices: Array | None) -> "Table":
        """These of its rows; all of them for `None`."""
        if indices is None:
            return self
        subset = Table(self.shards, self._shard_rows(indices))
        subset._readers = self._readers
        subset._store_rows = None if self._store_rows is None else self._store_rows[indices]
        return subset

    def excerpt(self, indices: Array) -> "Table":
        """As `select`, but it touches only the shards that hold these rows, and lets them go when it is dropped."""
        numbers, places = self._found(indices)
        used = np.flatnonzero(np.bincount(numbers))
        shards = [self.lend(number) for number in used.tolist()]
        firsts = np.zeros(len(self.shards), np.int64)
        firsts[used] = offsets_of([len(shard) for shard in shards])[:-1]
        excerpt = Table(shards, firsts[numbers] + places)
        excerpt._store_rows = self.store_rows(indices)
        return excerpt

    def lend(self, number: int) -> Shard:
        """That shard, open for only as long as somebody holds it."""
        shard = self._lent.get(number)
        return self._lent.setdefault(number, self.shards[number].unopened()) if shard is None else shard

    def shards_of(self, indices: Array) -> Array:
        """The number of the shard that holds each."""
        return self._first_rows.searchsorted(self._shard_rows(indices), "right") - 1

    def by_shard(self) -> tuple[Array, Array | None]:
        """The offsets of each shard's run in an order of the indices, and that order unless it is their own."""
        if self._selection is None:
            return self._first_rows, None
        numbers = self.shards_of(np.arange(len(self)))
        return offsets_of(np.bincount(numbers, minlength=len(self.shards))), np.argsort(numbers, kind="stable")

    def store_rows(self, indices: Array) -> Array:
        """Their numbers in the store, which are the same in any subset."""
        return self._shard_rows(indices) if self._store_rows is None else self._store_rows[indices]

    def has(self, name: str) -> bool:
        return any(len(shard) and shard.has(name) for shard in self.shards)

    def per_row(self, read: Callable[[Shard], Array], dtype: DTypeLike) -> Array:
        """A read-only array of the numbers that `read` gives for the rows of each shard."""
        numbers = np.empty(self._first_rows[-1], dtype)
        for shard, first in zip(self.shards, self._first_rows.tolist(), strict=False):
            if len(shard):
                with shard.reading():
                    numbers[first : first + len(shard)] = read(shard)
        return frozen(numbers if self._selection is None else numbers[self._selection])

    def numbers(self, name: str, dtype: DTypeLike) -> Array:
        """A whole column of numbers."""
        return self.per_row(lambda shard: shard.numbers(name), dtype)

    def lengths(self, name: str) -> Array:
        """The length of each row of a column of lists: int32 if that surely holds them all."""
        wide = any(len(shard) and shard.offsets(name)[-1] >= 2**31 for shard in self.shards)
        dtype = np.int64 if wide else np.int32
        if len(self) * len(self.shards) >= self._first_rows[-1]:
            return self.per_row(lambda shard: np.diff(shard.offsets(name)), dtype)
        # With fewer rows than a shard has, as in a stream's window, it is quicker to look up each.
        lengths, (numbers, rows) = np.empty(len(self), dtype), self._found(np.arange(len(self)))
        for number in np.unique(numbers).tolist():
            own, offsets = np.flatnonzero(numbers == number), self.shards[number].offsets(name)
            lengths[own] = offsets[rows[own] + 1] - offsets[rows[own]]
        return frozen(lengths)

    def pieces(self, name: str, indices: Array, starts: Array | None = None, lengths: Array | None = None) -> Ragged:
        """Many rows of a column of unsigned integers, booleans or `str` at once, as int64. Whole, without `lengths`."""
        reader, rows = self._reader(name), self._shard_rows(indices)
        if lengths is None:
            return reader.read_whole(rows)
        return reader.read(rows, np.zeros(len(rows), np.int64) if starts is None else starts, lengths)

    def byte_rows(self, name: str, indices: Array, lengths: Array, width: int) -> Array:
        """uint8 `[indices, width]`: the first `lengths` of many rows of a column of `bytes`, each followed by zeros."""
        return self._reader(name).read_bytes(self._shard_rows(indices), lengths, width)

    def find(self, index: int) -> tuple[Shard, int]:
        """The shard that holds a row, and the row's number there."""
        if not 0 <= index < len(self):
            raise IndexError(f"row {index} is out of range: there are {len(self):,}")
        row = index if self._selection is None else int(self._selection[index])
        number = int(self._first_rows.searchsorted(row, "right")) - 1
        return self.shards[number], row - int(self._first_rows[number])

    def number(self, name: str, index: int) -> int:
        """One row of a column of whole numbers."""
        shard, row = self.find(index)
        return int(shard.numbers(name)[row])

    def values(self, name: str, index: int) -> Array:
        """One row of a column of lists, `str` or `bytes`, as a read-only view."""
        shard, row = self.find(index)
        return shard.lists(name)[row]

    def cells(self, name: str, indices: Array) -> list[Array]:
        """`values` for many rows, in a fraction of the time."""
        numbers, rows = (found.tolist() for found in self._found(indices))
        lists = {number: self.shards[number].lists(name) for number in set(numbers)}
        return [
            each.values[each.offsets.item(row) : each.offsets.item(row + 1)]
            for each, row in zip(map(lists.__getitem__, numbers), rows, strict=True)
        ]

    def text(self, name: str, index: int) -> str:
        return self.values(name, index).tobytes().decode(errors="replace")

    def origin(self, index: int) -> tuple[str, int | None]:
        """The name of the input that a row came from, and its line there."""
        shard, row = self.find(index)
        line = int(shard.numbers("line")[row]) if shard.has("line") else 0
        names, lengths = shard.runs("sources")
        name = names[int(np.cumsum(lengths).searchsorted(row, "right"))]
        return name, shard.entry.line_offset + line if line else None

    def _found(self, indices: Array) -> tuple[Array, Array]:
        """As `find`, for many: the number of each one's shard, and its number there."""
        rows = self._shard_rows(indices)
        numbers = self._first_rows.searchsorted(rows, "right") - 1
        return numbers, rows - self._first_rows[numbers]

    def _reader(self, name: str) -> PieceReader:
        if name not in self._readers:
            self._readers[name] = PieceReader(self.shards, self._first_rows, name)
        return self._readers[name]

    def _shard_rows(self, indices: Array) -> Array:
        return indices if self._selection is None else self._selection[indices]
