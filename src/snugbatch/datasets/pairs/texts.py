"""The ids of one side of a store: as they are stored, or segmented anew with BPE dropout."""

from functools import cached_property

import numpy as np

from snugbatch.core.ragged import Ragged, offsets_of, ranges
from snugbatch.core.randomness import draws, stream_key, uniforms
from snugbatch.core.types import Array
from snugbatch.datasets.pairs.sides import Side
from snugbatch.storage.store import Store

_ROWS_AT_ONCE = 1 << 13


class Texts:
    """A draw depends on the seed, the epoch and the row alone, so `sizes` and `read` come to the same one."""

    def __init__(self, store: Store, name: str, dropout: float, dropout_rate: float) -> None:
        self._store, self._table, self._name = store, store.table(), name
        self._dropout, self._dropout_rate = dropout, dropout_rate
        self.draws = bool(dropout and dropout_rate)

    @cached_property
    def side(self) -> Side:
        return Side.from_store(self._store, self._name)

    @cached_property
    def stored_lengths(self) -> Array:
        return self._table.lengths(self._name)

    def drawn_lengths(self, rows: Array, *, seed: int, epoch: int) -> Array:
        lengths: Array = self.stored_lengths[rows]
        for first in range(0, len(rows) if self.draws else 0, _ROWS_AT_ONCE):
            places, ids = self._draw(rows[first : first + _ROWS_AT_ONCE], seed, epoch)
            lengths[first + places] = ids.lengths
        return lengths

    def read(self, rows: Array, sizes: Array, lengths: Array, *, seed: int, epoch: int) -> Ragged:
        """`lengths` ids of each row, from the form that has the planned size: the drawn one, or else the stored."""
        stored_lengths = self.stored_lengths[rows]
        ids = self._whole(self._name, rows, stored_lengths)
        starts, found_sizes = ids.offsets[:-1], stored_lengths
        if self.draws:
            places, drawn = self._draw(rows, seed, epoch)
            planned = drawn.lengths == sizes[places]
            places, starts = places[planned], starts.copy()
            starts[places], found_sizes[places] = len(ids.values) + drawn.offsets[:-1][planned], sizes[places]
            ids = Ragged(np.concatenate([ids.values, drawn.values]), ids.offsets)
        refuse_unplanned(self._name, found_sizes, sizes)
        cut = lengths < sizes
        if self.draws or cut.any():
            ids = Ragged.from_lengths(ids.values[ranges(starts, lengths)], lengths)
            for place, number in enumerate(reversed(self.side.suffix), 1):
                ids.values[ids.offsets[1:][cut & (lengths >= place)] - place] = number
        return ids

    def _draw(self, rows: Array, seed: int, epoch: int) -> tuple[Array, Ragged]:
        """The places in `rows` that are segmented anew, and their ids."""
        places = np.arange(len(rows))
        if self._dropout_rate < 1:  # The other side makes the same choice.
            places = np.flatnonzero(uniforms(stream_key(seed, epoch, "dropout rate"), rows) < self._dropout_rate)
            rows = rows[places]
        text = self._whole(f"{self._name}_text", rows, self._text_lengths[rows])
        keys = draws(stream_key(seed, epoch, f"{self._name} dropout"), rows)
        spans = text.values.astype(np.uint8), text.offsets[:-1], text.offsets[1:]
        ids = self.side.segment(*spans, self._tagged[rows], self._dropout, keys)
        # The file may be segmented otherwise than the codes would, and know a word that they cannot spell.
        if (unknown := self._unknown_counts(ids)) is not None:
            stored = self._unknown_counts(self._whole(self._name, rows, self.stored_lengths[rows]))
            sound = np.flatnonzero(unknown <= (0 if stored is None else stored))
            return places[sound], ids.take(sound)
        return places, ids

    def _unknown_counts(self, ids: Ragged) -> Array | None:
        """For each row; None if there are none at all."""
        if self.side.unk_id is None or not (unknown := ids.values == self.side.unk_id).any():
            return None
        return np.diff(offsets_of(unknown)[ids.offsets])

    def _whole(self, column: str, rows: Array, lengths: Array) -> Ragged:
        return self._table.pieces(column).read(rows, np.zeros(len(rows), np.int64), lengths)

    @cached_property
    def _text_lengths(self) -> Array:
        return self._table.lengths(f"{self._name}_text")

    @cached_property
    def _tagged(self) -> Array:
        return self._table.numbers("tagged", bool) & (self._name == "source")


def refuse_unplanned(column: str, found: Array, planned: Array) -> None:
    if (wrong := found != planned).any():
        raise ValueError(
            f"this batch was planned with {planned[wrong][0]} for the {column} of a pair that has {found[wrong][0]};"
            " plan it from this dataset, with the seed and epoch that its sizes were drawn for"
        )
