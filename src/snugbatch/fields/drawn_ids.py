"""Token ids that are altered anew in each epoch: by BPE dropout, or by masking the characters of a label."""

from functools import cached_property
from typing import Any

import numpy as np

from snugbatch.core.checks import fraction
from snugbatch.core.columns import with_rows
from snugbatch.core.ragged import Ragged, offsets_of, padded, ranges
from snugbatch.core.randomness import draws, stream_key, uniforms
from snugbatch.core.types import Array, Batch
from snugbatch.fields.ids import IdsReader
from snugbatch.fields.readers import refuse_unplanned
from snugbatch.planning.batch import BatchPlan
from snugbatch.storage.store import StoredField
from snugbatch.storage.tables import Table
from snugbatch.tokenizing.alphabet import FIRST_CHARACTER, MASK, PAD
from snugbatch.tokenizing.framing import close_again, framed
from snugbatch.tokenizing.marks import marked, unmarked
from snugbatch.tokenizing.pieces import segment

_ROWS_AT_ONCE = 1 << 11
# An epoch of no more stored ids than this keeps its draws from planning to collating. A larger one makes them twice.
KEPT_IDS = 1 << 22


class CharactersReader(IdsReader):
    """Of an alphabet. A batch also has `targets`: the ids before any became the mask, by a chance of `mask_prob`."""

    def __init__(self, stored: StoredField, table: Table, *, mask_prob: float = 0.0) -> None:
        super().__init__(stored, table)
        self._mask_prob = fraction("mask_prob", mask_prob)
        self.join_key, self.augments = None if mask_prob else self.closing, bool(mask_prob)

    def traits(self) -> dict[str, object]:
        return {"alphabet": self.encoder and self.encoder.definition}

    def read(self, batch: BatchPlan) -> Ragged:
        """A character that is to be masked comes marked."""
        ids = super().read(batch)
        ids = Ragged(unmarked(ids.values), ids.offsets)
        if not self._mask_prob:
            return ids
        places = ranges((batch.copies << 32) - 1, ids.lengths)
        chances = uniforms(stream_key(batch.seed, batch.epoch, "mask"), np.repeat(batch.indices, ids.lengths), places)
        return Ragged(marked(ids.values, (chances >= self._mask_prob) | (ids.values < FIRST_CHARACTER)), ids.offsets)

    def pad(self, values: Any, batch: BatchPlan) -> Batch:
        ids = padded(values, batch.shape[0], PAD)
        shown = np.where(ids < 0, MASK, ids)
        return {self.name: shown, "targets": unmarked(ids), f"{self.name}_lengths": values.lengths}


class DropoutReader(IdsReader):
    """Segments the stored text anew, in a share `dropout_rate` of the samples.

    A draw depends on the seed, the epoch and the store's row alone, so all fields of a sample are chosen together.
    """

    def __init__(self, stored: StoredField, table: Table, *, dropout: float, dropout_rate: float = 1.0) -> None:
        super().__init__(stored, table)
        self._dropout, self._dropout_rate = fraction("dropout", dropout), fraction("dropout_rate", dropout_rate)
        self.draws, self.join_key = True, None
        if not stored.options.get("keeps_text") or self.encoder is None or self.encoder.merger is None:
            raise ValueError(
                f"dropout on the {self.name} needs its text and merges, which {stored.store.path} lacks; build Pairs"
                f" with a BPE tokenizer or codes as {self.name}_tokenizer, or set that side of dropout=(source, target)"
                " to 0"
            )

    def sizes(self, seed: int, epoch: int) -> Array:
        stored = self.stored_sizes
        if not len(stored):
            return stored
        keep, lengths, kept = stored.sum(dtype=np.int64) <= KEPT_IDS, np.empty_like(stored), []
        for first in range(0, len(stored), _ROWS_AT_ONCE):
            indices = np.arange(first, min(first + _ROWS_AT_ONCE, len(stored)))
            ids = self._drawn(indices, seed, epoch)
            lengths[indices] = ids.lengths
            if keep:
                kept.append(ids.values.astype(np.int32))
        if keep:  # So is the epoch before, which may still be running while this one is planned.
            earlier = [item for item in self._kept.items() if item[0] != (seed, epoch)][-1:]
            self._kept = dict([*earlier, ((seed, epoch), Ragged.from_lengths(np.concatenate(kept), lengths))])
        return lengths

    def read(self, batch: BatchPlan) -> Ragged:
        """Each entry in the form that has its planned size: the drawn, or else the stored."""
        indices, sizes, lengths = batch.indices, batch.sizes.ravel(), batch.lengths.ravel()
        if (kept := self._kept.get((batch.seed, batch.epoch))) is not None:
            ids = kept.take(indices)
        else:
            ids = self._drawn(indices, batch.seed, batch.epoch)
        if len(undrawn := np.flatnonzero(ids.lengths != sizes)):
            stored = self.table.pieces(self._ids, indices[undrawn])
            refuse_unplanned(self.name, stored.lengths, sizes[undrawn])
            ids = with_rows(ids, undrawn, stored)
        if batch.truncated.any():
            ids = Ragged.from_lengths(ids.values[ranges(ids.offsets[:-1], lengths)], lengths)
            close_again(ids, np.flatnonzero(lengths < sizes), self.closing)
        return ids

    @cached_property
    def _kept(self) -> dict[tuple[int, int], Ragged]:
        """The draws of the latest epochs, by seed and epoch."""
        return {}

    def _drawn(self, indices: Array, seed: int, epoch: int) -> Ragged:
        if self._dropout_rate == 1:
            return self._segmented(indices, seed, epoch)
        chances = uniforms(stream_key(seed, epoch, "dropout rate"), self.table.store_rows(indices))
        chosen = np.flatnonzero(chances < self._dropout_rate)
        return with_rows(self.table.pieces(self._ids, indices), chosen, self._segmented(indices[chosen], seed, epoch))

    def _segmented(self, indices: Array, seed: int, epoch: int) -> Ragged:
        assert self.encoder is not None
        stored_text = self.table.pieces(self.column("text"), indices)
        texts = Ragged(stored_text.values.astype(np.uint8), stored_text.offsets)
        keys = draws(stream_key(seed, epoch, f"{self.name} dropout"), self.table.store_rows(indices))
        has_tags = self._stored.options["segmented"]
        ids = segment(self.encoder, texts, may_have_tags=has_tags, dropout=self._dropout, keys=keys)
        ids, unk_id = framed(ids, self.info["prefix"], self.closing), self.encoder.unk_id
        if unk_id is None or unk_id not in ids.values:
            return ids
        # A file that is segmented otherwise than its codes would do may know a word that they cannot spell.
        stored = self.table.pieces(self._ids, indices)
        worse = np.flatnonzero(_counts(ids, unk_id) > _counts(stored, unk_id))
        return with_rows(ids, worse, stored.take(worse))


def _counts(ids: Ragged, token: int) -> Array:
    return np.diff(offsets_of(ids.values == token)[ids.offsets])
