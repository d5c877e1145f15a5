"""Reading a store of tokens, by row."""

from functools import cached_property

import numpy as np

from snugbatch.core.ragged import Ragged, offsets_of
from snugbatch.core.types import Array
from snugbatch.fields.marks import count_targets
from snugbatch.storage.store import Store


class TokenColumns:
    """All that `Tokens` derives from its store. Subsets share one; a pickle leaves the caches behind."""

    def __init__(self, store: Store) -> None:
        self._store, self._table = store, store.table()
        self._masked = bool(store.manifest.info["masked"])

    def __reduce__(self) -> tuple[type, tuple[Store]]:
        return type(self), (self._store,)

    @cached_property
    def lengths(self) -> Array:
        return self._table.lengths("tokens")

    def read(self, rows: Array, starts: Array, lengths: Array) -> Ragged:
        """Pieces of rows, as marked ids."""
        pieces = self._table.pieces("tokens").read(rows, starts, lengths)
        if self._masked:
            flags = self._table.pieces("loss").read(rows, starts, lengths).values
            flags -= 1
            np.bitwise_xor(pieces.values, flags, out=pieces.values)
        return pieces

    def whole(self, rows: Array) -> Ragged:
        return self.read(rows, np.zeros(len(rows), np.int64), self.lengths[rows])

    def targets(self, rows: Array, starts: Array, lengths: Array) -> Array:
        """How many targets each piece has. Only those that are less than their sample are read."""
        if not self._masked:
            return _all_but_first(lengths)
        targets: Array = self._whole_targets[rows].astype(np.int64)
        if (cut := np.flatnonzero(lengths != self.lengths[rows])).size:
            targets[cut] = count_targets(self._table.pieces("loss").read(rows[cut], starts[cut], lengths[cut]))
        return targets

    def highest_ids(self, limit: int) -> Array:
        """For each row its highest id, or 0 where a whole shard stays below `limit`."""
        highest = np.zeros(len(self._table), np.uint64)
        for shard, first in zip(self._table.shards, self._table.first_rows.tolist(), strict=False):
            with shard.reading():
                if len(shard) and shard.info["max_id"] >= limit:
                    tokens = shard.lists("tokens")
                    highest[first : first + len(shard)] = np.maximum.reduceat(tokens.values, tokens.offsets[:-1])
        return highest

    def place(self, row: int) -> tuple[str, int]:
        """The name of the row's input, and its line there."""
        names, first_rows = self.sources
        return names[int(first_rows.searchsorted(row, "right")) - 1], self._table.line(row)

    @cached_property
    def sources(self) -> tuple[list[str], Array]:
        """Runs of rows from one input: their names, which may repeat, and their first rows with the end."""
        names, counts = [], []
        for shard in self._table.shards:
            with shard.reading():
                runs = [(str(name), int(rows)) for name, rows in shard.info["sources"]]
                if sum(rows for _, rows in runs) != len(shard) or any(rows < 0 for _, rows in runs):
                    raise ValueError("its inputs do not add up to its rows")
            names += [name for name, _ in runs]
            counts += [rows for _, rows in runs]
        return names, offsets_of(counts)

    @cached_property
    def _whole_targets(self) -> Array:
        targets = _all_but_first(self.lengths)
        for shard, first in zip(self._table.shards, self._table.first_rows.tolist(), strict=False):
            if len(shard) and shard.has("loss"):
                targets[first : first + len(shard)] = shard.numbers("targets")
        return targets


def _all_but_first(lengths: Array) -> Array:
    counts: Array = np.maximum(lengths - 1, 0)
    return counts
