"""The shards of one table, read as one."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import DTypeLike

from snugbatch.core.arrays import frozen
from snugbatch.core.ragged import offsets_of
from snugbatch.core.types import Array
from snugbatch.storage.pieces import PieceReader
from snugbatch.storage.shards import Shard


class Table:
    """Rows are numbered through the shards in order."""

    def __init__(self, shards: Sequence[Shard]) -> None:
        self.shards = shards
        self.first_rows = offsets_of([len(shard) for shard in shards])
        self._filled = [shard for shard in shards if len(shard)]
        self._readers: dict[str, PieceReader] = {}

    def __len__(self) -> int:
        return int(self.first_rows[-1])

    def find(self, row: int) -> tuple[Shard, int]:
        """The shard that holds a row, and the row's number there."""
        if not 0 <= row < len(self):
            raise IndexError(f"row {row} is out of range: there are {len(self):,}")
        number = int(self.first_rows.searchsorted(row, "right")) - 1
        return self.shards[number], row - int(self.first_rows[number])

    def numbers(self, name: str, dtype: DTypeLike) -> Array:
        """A read-only copy of a whole column of numbers."""
        parts = [shard.numbers(name) for shard in self._filled]
        return frozen(np.concatenate([np.empty(0, dtype), *parts], dtype=dtype, casting="unsafe"))

    def number(self, name: str, row: int) -> int:
        """One row of a column of whole numbers."""
        shard, row = self.find(row)
        return int(shard.numbers(name)[row])

    def line(self, row: int) -> int:
        """The row's line in its input file. A shard counts lines from the start of its own part."""
        shard, row = self.find(row)
        return shard.entry.line_offset + int(shard.numbers("line")[row])

    def lengths(self, name: str) -> Array:
        """The length of each row of a column of lists, read-only: int32 if that holds them all."""
        lengths = np.empty(len(self), np.int32)
        for shard, first in zip(self.shards, self.first_rows.tolist(), strict=False):
            if len(shard):
                part = np.diff(shard.offsets(name))
                if part.max() > np.iinfo(lengths.dtype).max:
                    lengths = lengths.astype(np.int64)
                lengths[first : first + len(shard)] = part
        return frozen(lengths)

    def values(self, name: str, row: int) -> Array:
        """One row of a column of lists, `str` or `bytes`, as a read-only view."""
        shard, row = self.find(row)
        lists = shard.lists(name)
        return lists.values[lists.offsets[row] : lists.offsets[row + 1]]

    def text(self, name: str, row: int) -> str:
        return self.values(name, row).tobytes().decode(errors="replace")

    def pieces(self, name: str) -> PieceReader:
        """Reads many rows at once from a column of lists of unsigned integers or booleans, or of `str`."""
        if name not in self._readers:
            self._readers[name] = PieceReader(self.shards, self.first_rows, name)
        return self._readers[name]
