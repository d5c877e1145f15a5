"""Looks up, for some places in an epoch's layout, the columns of a batch plan."""

from typing import Any

import numpy as np

from snugbatch.core.types import Array
from snugbatch.planning.batch import BatchPlan
from snugbatch.planning.layout import Layout
from snugbatch.planning.ordering import gathered
from snugbatch.planning.pieces import Pieces
from snugbatch.planning.strategies import Strategy

_COLUMNS = ("indices", "copies", "filler", "truncated", "lengths", "sizes", "starts", "shared")


class Entries:
    """A method for each of `BatchPlan`'s fields that have a value an entry. Each gives a new array."""

    def __init__(self, layout: Layout, pieces: Pieces, sizes: Array, where: slice | Array, strategy: Strategy) -> None:
        self._filler = None if layout.filler is None else layout.filler[where]
        self._chosen = layout.bins.entries[where]
        self._pieces, self._sizes, self._packed = pieces, sizes, strategy.packs
        self.all_whole = pieces.starts is None and pieces.truncated is None and not strategy.resizes
        self._has_starts = strategy.packs or pieces.starts is not None  # A stream may pad the rest of a sample.

    def columns(self) -> dict[str, Any]:
        return {name: column for name in _COLUMNS if (column := getattr(self, name)()) is not None}

    def indices(self) -> Array:
        return self._chosen.astype(np.int64) if self._pieces.samples is None else self._of_pieces(self._pieces.samples)

    def copies(self) -> Array:
        return self._of_pieces(self._pieces.copies)

    def filler(self) -> Array:
        return np.zeros(len(self._chosen), bool) if self._filler is None else self._filler.copy()

    def truncated(self) -> Array:
        cut = self._pieces.truncated
        return np.zeros(len(self._chosen), bool) if cut is None else cut.take(self._chosen)

    def lengths(self) -> Array:
        return self._of_pieces(self._pieces.lengths[:, 0] if self._packed else self._pieces.lengths)

    def sizes(self) -> Array:
        sizes = self._sizes[:, 0] if self._packed else self._sizes
        return gathered(sizes, self.indices())

    def starts(self) -> Array | None:
        return self._of_pieces(self._pieces.starts) if self._has_starts else None

    def shared(self) -> Array | None:
        return None if self._pieces.shared is None else self._of_pieces(self._pieces.shared)

    def _of_pieces(self, column: Array | None) -> Array:
        """A column that is None is zero throughout."""
        return np.zeros(len(self._chosen), np.int64) if column is None else gathered(column, self._chosen)


class LazyBatchPlan(BatchPlan):
    """Looks each column up when it is first asked for. An update may have a million entries, and a count needs few."""

    __slots__ = ("_entries",)
    _entries: Entries

    @classmethod
    def of(cls, entries: Entries, other_fields: dict[str, Any]) -> BatchPlan:
        lazy = cls.__new__(cls)
        for name, value in {"_entries": entries, **other_fields}.items():
            setattr(lazy, name, value)
        return lazy

    def _partial_entries(self) -> Array:
        entries = getattr(self, "_entries", None)  # One that `take` has made has its columns, and no entries.
        return np.empty(0, np.int64) if entries and entries.all_whole else super()._partial_entries()

    def __getattr__(self, name: str) -> Any:
        if name not in _COLUMNS:
            raise AttributeError(name)
        setattr(self, name, column := getattr(self._entries, name)())
        return column
