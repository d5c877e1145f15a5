"""One side of a pair: stored as ids and as text, so that BPE dropout can segment it anew."""

from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np

from snugbatch.core import utf8
from snugbatch.core.digests import digest_json
from snugbatch.core.ragged import Ragged, Values, offsets_of, padded, ranges, with_rows
from snugbatch.core.randomness import draws, stream_key, uniforms
from snugbatch.core.types import Array, Batch
from snugbatch.fields.base import Field
from snugbatch.fields.findings import Findings
from snugbatch.fields.framing import close_again
from snugbatch.fields.ids import tally_unknown, warn_of_unknown
from snugbatch.fields.readers import FieldReader, Preview
from snugbatch.fields.sides import Side, has_tag
from snugbatch.planning.batch import BatchPlan
from snugbatch.storage.store import Store
from snugbatch.storage.tables import Table

if TYPE_CHECKING:
    from snugbatch.inputs.block_records import BlockRecords

_ROWS_AT_ONCE = 1 << 11
# An epoch of no more stored ids than this keeps its draws from planning to collating. A larger one makes them twice.
KEPT_IDS = 1 << 22


class PairText(Field):
    """`file` names the input of this side. `segmented` texts come in pieces, as SLTUNET's do, and may have its tag."""

    def __init__(self, name: str, side: Side, file: str, *, segmented: bool) -> None:
        super().__init__(name)
        self._name, self._side, self._file, self._segmented = name, side, file, segmented

    def _take(self, records: "BlockRecords") -> dict[str, Values]:
        texts = records.given[self._name]
        if not records.sound.all():  # Their unknown tokens must not count.
            texts = Ragged.from_lengths(
                texts.values[np.repeat(records.sound, texts.lengths)], texts.lengths * records.sound
            )
        tagged = np.zeros(len(texts), bool)
        if self._segmented and self._name == "source":
            tagged[:] = list(map(has_tag, utf8.as_strings(texts)))
        ids, whole = self._side.encode(texts, tagged, segmented=self._segmented)
        tally_unknown(records, self._name, ids, self._side.unk_id, partial(utf8.text_at, texts))
        columns: dict[str, Values] = {f"{self._name}_text": whole, self._name: ids}
        return {"tagged": tagged, **columns} if self._name == "source" else columns

    def _store(self, columns: dict[str, Any], info: dict[str, Any]) -> None:
        ids = columns[self._name]
        columns[self._name] = Ragged(ids.values.astype(np.min_scalar_type(self._side.vocab_size - 1)), ids.offsets)
        columns[f"{self._name}_text"] = utf8.as_arrow(columns[f"{self._name}_text"])
        info.setdefault("tokens", {})[self._name] = len(ids.values)
        info.setdefault("unknown", {})

    def _finish(self, found: Findings) -> None:
        found.assets[self._name] = self._side.as_json()
        found.info[self._name] = {
            "file": self._file,
            "digest": digest_json(self._side.digests),
            "vocab_size": self._side.vocab_size,
            "has_merges": self._side.has_merges,
            "tokens": sum(shard.info["tokens"][self._name] for shard in found.shards),
            "unknown": warn_of_unknown(found, self._name, self._file),
        }


class PairTextReader(FieldReader):
    """A draw depends on the seed, the epoch and the store's row alone."""

    def __init__(self, name: str, store: Store, table: Table, dropout: float, dropout_rate: float) -> None:
        super().__init__(name, table)
        self._store, self._dropout, self._dropout_rate = store, dropout, dropout_rate
        self.size_names, self.draws = (name,), bool(dropout and dropout_rate)
        self.join_key = None if self.draws else name

    @cached_property
    def side(self) -> Side:
        return Side.from_store(self._store, self.name)

    @property
    def stored_sizes(self) -> Array:
        """Read anew each time: the plan has its own copy, and another would grow with the store."""
        return self.table.lengths(self.name)

    def sizes(self, seed: int, epoch: int) -> Array:
        stored = self.stored_sizes
        if not (self.draws and len(stored)):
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

    def traits(self) -> dict[str, object]:
        return {f"{self.name} tokenizer or vocabulary": self._store.manifest.info[self.name]["digest"]}

    def read(self, batch: BatchPlan) -> Ragged:
        """Each entry in the form that has its planned size: the drawn, or else the stored."""
        indices, sizes, lengths = batch.indices, batch.sizes.ravel(), batch.lengths.ravel()
        if (kept := self._kept.get((batch.seed, batch.epoch))) is not None:
            ids = kept.take(indices)
        else:
            ids = self._drawn(indices, batch.seed, batch.epoch) if self.draws else self.table.pieces(self.name, indices)
        if len(undrawn := np.flatnonzero(ids.lengths != sizes)):
            stored = self.table.pieces(self.name, indices[undrawn])
            refuse_unplanned(self.name, stored.lengths, sizes[undrawn])
            ids = with_rows(ids, undrawn, stored)
        if batch.truncated.any():
            ids = Ragged.from_lengths(ids.values[ranges(ids.offsets[:-1], lengths)], lengths)
            close_again(ids, np.flatnonzero(lengths < sizes), self.side.suffix)
        return ids

    def pad(self, values: Any, batch: BatchPlan) -> Batch:
        return {self.name: padded(values, batch.shape[0], self.side.pad_id), f"{self.name}_lengths": values.lengths}

    def value(self, index: int) -> Array:
        return self.table.values(self.name, index).astype(np.int64)

    def preview(self, entry: BatchPlan) -> Preview:
        return Preview(text=self.table.text(f"{self.name}_text", entry.indices.item()))

    @cached_property
    def _kept(self) -> dict[tuple[int, int], Ragged]:
        """The draws of the latest epochs, by seed and epoch."""
        return {}

    def _drawn(self, indices: Array, seed: int, epoch: int) -> Ragged:
        if self._dropout_rate == 1:
            return self._segmented(indices, seed, epoch)
        # The other side makes the same choice.
        chances = uniforms(stream_key(seed, epoch, "dropout rate"), self.table.store_rows(indices))
        chosen = np.flatnonzero(chances < self._dropout_rate)
        return with_rows(self.table.pieces(self.name, indices), chosen, self._segmented(indices[chosen], seed, epoch))

    def _segmented(self, indices: Array, seed: int, epoch: int) -> Ragged:
        text = self.table.pieces(f"{self.name}_text", indices)
        spans = text.values.astype(np.uint8), text.offsets[:-1], text.offsets[1:]
        keys = draws(stream_key(seed, epoch, f"{self.name} dropout"), self.table.store_rows(indices))
        ids = self.side.segment(*spans, self._tagged[indices], self._dropout, keys)
        if self.side.unk_id is None or self.side.unk_id not in ids.values:
            return ids
        # A file that is segmented otherwise than its codes would do may know a word that they cannot spell.
        stored = self.table.pieces(self.name, indices)
        worse = np.flatnonzero(self._unknown_counts(ids) > self._unknown_counts(stored))
        return with_rows(ids, worse, stored.take(worse))

    def _unknown_counts(self, ids: Ragged) -> Array:
        return np.diff(offsets_of(ids.values == self.side.unk_id)[ids.offsets])

    @cached_property
    def _tagged(self) -> Array:
        return self.table.numbers("tagged", bool) & (self.name == "source")


def refuse_unplanned(column: str, found: Array, planned: Array) -> None:
    if (wrong := found != planned).any():
        raise ValueError(
            f"this batch was planned with a size of {planned[wrong][0]} for the {column} of a pair that has"
            f" {found[wrong][0]}; plan it from this dataset, with the seed and epoch that its sizes were drawn for"
        )
