"""The ids of one side of a store: as they are stored, or segmented anew with BPE dropout."""

from functools import cached_property

import numpy as np

from snugbatch.core.ragged import Ragged, offsets_of, ranges
from snugbatch.core.randomness import draws, stream_key, uniforms
from snugbatch.core.types import Array
from snugbatch.datasets.pairs.sides import Side
from snugbatch.planning.batch import BatchPlan
from snugbatch.storage.store import Store

_ROWS_AT_ONCE = 1 << 11
# An epoch of no more stored ids than this keeps its draws from planning to collating. A larger one makes them twice.
KEPT_IDS = 1 << 22


class Texts:
    """`selection` holds the dataset's rows, if it has not all. A draw depends on the seed, epoch and row alone."""

    def __init__(self, store: Store, name: str, selection: Array | None, dropout: float, dropout_rate: float) -> None:
        self._store, self._table, self._name, self._selection = store, store.table(), name, selection
        self._dropout, self._dropout_rate = dropout, dropout_rate
        self.draws = bool(dropout and dropout_rate)
        self._kept: dict[tuple[int, int], Ragged] = {}

    @cached_property
    def side(self) -> Side:
        return Side.from_store(self._store, self._name)

    def stored_lengths(self) -> Array:
        """Read anew each time: the plan has its own copy, and another would grow with the store."""
        lengths = self._table.lengths(self._name)
        return lengths if self._selection is None else lengths[self._selection]

    def drawn_lengths(self, seed: int, epoch: int) -> Array:
        stored = self.stored_lengths()
        if not (self.draws and len(stored)):
            return stored
        keep, lengths, kept = stored.sum(dtype=np.int64) <= KEPT_IDS, np.empty_like(stored), []
        for first in range(0, len(stored), _ROWS_AT_ONCE):
            indices = np.arange(first, min(first + _ROWS_AT_ONCE, len(stored)))
            ids = self._drawn(self._rows(indices), seed, epoch)
            lengths[indices] = ids.lengths
            if keep:
                kept.append(ids.values.astype(np.int32))
        if keep:  # So is the epoch before, which may still be running while this one is planned.
            earlier = [item for item in self._kept.items() if item[0] != (seed, epoch)][-1:]
            self._kept = dict([*earlier, ((seed, epoch), Ragged.from_lengths(np.concatenate(kept), lengths))])
        return lengths

    def read(self, batch: BatchPlan, column: int) -> Ragged:
        """Each entry in the form that has its planned size, the drawn or else the stored, and cut as planned."""
        rows, sizes, lengths = self._rows(batch.indices), batch.sizes[:, column], batch.lengths[:, column]
        if (kept := self._kept.get((batch.seed, batch.epoch))) is not None:
            ids = kept.take(batch.indices)
        else:
            ids = self._drawn(rows, batch.seed, batch.epoch) if self.draws else self._stored(rows)
        if len(undrawn := np.flatnonzero(ids.lengths != sizes)):
            stored = self._stored(rows[undrawn])
            refuse_unplanned(self._name, stored.lengths, sizes[undrawn])
            ids = _replaced(ids, undrawn, stored)
        if batch.truncated.any():
            ids = Ragged.from_lengths(ids.values[ranges(ids.offsets[:-1], lengths)], lengths)
            for place, number in enumerate(reversed(self.side.suffix), 1):
                ids.values[ids.offsets[1:][lengths >= place] - place] = number
        return ids

    def _rows(self, indices: Array) -> Array:
        return indices if self._selection is None else self._selection[indices]

    def _stored(self, rows: Array) -> Ragged:
        return self._table.pieces(self._name).read_whole(rows)

    def _drawn(self, rows: Array, seed: int, epoch: int) -> Ragged:
        if self._dropout_rate == 1:
            return self._segmented(rows, seed, epoch)
        # The other side makes the same choice.
        chosen = np.flatnonzero(uniforms(stream_key(seed, epoch, "dropout rate"), rows) < self._dropout_rate)
        return _replaced(self._stored(rows), chosen, self._segmented(rows[chosen], seed, epoch))

    def _segmented(self, rows: Array, seed: int, epoch: int) -> Ragged:
        text = self._table.pieces(f"{self._name}_text").read_whole(rows)
        spans = text.values.astype(np.uint8), text.offsets[:-1], text.offsets[1:]
        keys = draws(stream_key(seed, epoch, f"{self._name} dropout"), rows)
        ids = self.side.segment(*spans, self._tagged[rows], self._dropout, keys)
        if self.side.unk_id is None or self.side.unk_id not in ids.values:
            return ids
        # A file that is segmented otherwise than its codes would do may know a word that they cannot spell.
        worse = np.flatnonzero(self._unknown_counts(ids) > self._unknown_counts(stored := self._stored(rows)))
        return _replaced(ids, worse, stored.take(worse))

    def _unknown_counts(self, ids: Ragged) -> Array:
        return np.diff(offsets_of(ids.values == self.side.unk_id)[ids.offsets])

    @cached_property
    def _tagged(self) -> Array:
        return self._table.numbers("tagged", bool) & (self._name == "source")


def refuse_unplanned(column: str, found: Array, planned: Array) -> None:
    if (wrong := found != planned).any():
        raise ValueError(
            f"this batch was planned with a size of {planned[wrong][0]} for the {column} of a pair that has"
            f" {found[wrong][0]}; plan it from this dataset, with the seed and epoch that its sizes were drawn for"
        )


def _replaced(ids: Ragged, places: Array, others: Ragged) -> Ragged:
    """With the rows at `places` exchanged for `others`."""
    starts, lengths = ids.offsets[:-1].copy(), ids.lengths
    starts[places], lengths[places] = len(ids.values) + others.offsets[:-1], others.lengths
    return Ragged.from_lengths(np.concatenate([ids.values, others.values])[ranges(starts, lengths)], lengths)
