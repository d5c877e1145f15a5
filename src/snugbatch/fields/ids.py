"""Reading token ids with their loss flags, which every field of text stores alike."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, pairwise
from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import ArrayLike

from snugbatch.core.checks import whole_number
from snugbatch.core.ragged import Ragged, padded
from snugbatch.core.types import Array, Batch
from snugbatch.fields.readers import FieldReader, Preview
from snugbatch.planning.batch import BatchPlan
from snugbatch.planning.ordering import gathered
from snugbatch.storage.shards import Shard
from snugbatch.storage.store import StoredField
from snugbatch.storage.tables import Table
from snugbatch.tokenizing.framing import close_again
from snugbatch.tokenizing.marks import IGNORED, count_targets, unmarked

if TYPE_CHECKING:
    from snugbatch.tokenizing.encoders import Encoder

_MOST_PREVIEWED = 1 << 22
_ROWS_AT_A_TIME = 256
# An encoder is slow to make, and each subset or window of a stream has a reader of its own.
_ENCODERS: "WeakValueDictionary[str, Encoder]" = WeakValueDictionary()


@dataclass(frozen=True, eq=False)
class EncoderIdentity:
    """Equal for encoders that give the same ids. Only if their stored hashes differ are they loaded to find out."""

    reader: "IdsReader"

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, EncoderIdentity):
            return False
        if repr(self) == repr(other):
            return True
        from snugbatch.tokenizing.stored import present_digest

        ours, theirs = self.reader.encoder, other.reader.encoder
        return ours is not None and theirs is not None and present_digest(ours) == present_digest(theirs)

    def __repr__(self) -> str:
        return repr(self.reader.info["encoder"])


def first_with_id_from(reader: FieldReader, limit: int) -> int | None:
    found = np.flatnonzero(reader.per_sample(lambda own: own.highest_ids()) >= limit)
    return int(found[0]) if len(found) else None


class IdsReader(FieldReader):
    """Reads marked ids. A truncated sample that ended in the last of `closing` still ends in those, with no loss."""

    def __init__(self, stored: StoredField, table: Table, *, pad_id: int | None = None) -> None:
        super().__init__(stored.name, table)
        self._stored, self.info = stored, stored.info
        self.size_names = (self.name,)
        self.closing: tuple[int, ...] = tuple(self.info["closing"])
        self.join_key = self.closing
        self.pad_id: int = self.info["pad_id"] if pad_id is None else whole_number("pad_id", pad_id, minimum=0)
        self._ids = self.column("tokens")

    @cached_property
    def encoder(self) -> "Encoder | None":
        if self.info["encoder"] is None:
            return None
        from snugbatch.tokenizing.stored import stored_encoder  # Batches do without it.

        encoder = _ENCODERS.get(self.info["encoder"]) or stored_encoder(self._stored.asset())
        return _ENCODERS.setdefault(self.info["encoder"], encoder)

    @cached_property
    def stored_sizes(self) -> Array:
        return self.table.lengths(self._ids)

    @cached_property
    def masked(self) -> bool:
        """Whether some token carries no loss."""
        return self.table.has(self.column("loss"))

    def traits(self) -> dict[str, object]:
        return {f"tokenizer of {self.name}": EncoderIdentity(self)}

    def read(self, batch: BatchPlan) -> Ragged:
        pieces = self._marked(batch.indices, batch.starts, batch.lengths.ravel())
        if batch.truncated.any():
            close_again(pieces, np.flatnonzero(self.closing_lengths(batch)), self.closing)
        return pieces

    def closing_lengths(self, batch: BatchPlan) -> Array:
        """For each entry, how many of its last tokens are closing ones that truncation has put there."""
        lengths = np.zeros(len(batch), np.int64)
        if self.closing and len(cut := np.flatnonzero(batch.truncated & (batch.lengths < batch.sizes).ravel())):
            last = self.table.pieces(self._ids, batch.indices[cut], batch.sizes.ravel()[cut] - 1, np.ones_like(cut))
            lengths[cut[last.values == self.closing[-1]]] = len(self.closing)
        return np.minimum(lengths, batch.lengths.ravel())

    def pad(self, values: Any, batch: BatchPlan) -> Batch:
        is_labels = self.name == "labels"
        ids = padded(values, batch.shape[0], IGNORED if is_labels else self.pad_id)
        if is_labels:
            ids[(ids < 0) | batch.filler[:, None]] = IGNORED
        return {self.name: ids if is_labels else unmarked(ids), f"{self.name}_lengths": values.lengths}

    def complete(self, collated: Batch, ids: FieldReader, batch: BatchPlan) -> None:
        """Add what the field has for each token beside its id. `ids` is this reader, or that of a mix which has it."""

    def each(self, indices: ArrayLike) -> Iterator[Array]:
        """The marked ids of whole samples."""
        return chain.from_iterable(self.runs(indices))

    def runs(self, indices: ArrayLike) -> Iterator[Ragged]:
        """As `each`, many samples at a time."""
        indices = np.asarray(indices, np.int64)
        for start in range(0, len(indices), _ROWS_AT_A_TIME):
            some = indices[start : start + _ROWS_AT_A_TIME]
            yield self._marked(some, None, self.stored_sizes[some])

    def value(self, index: int) -> Array:
        [ids] = self.each([index])
        return np.where(ids < 0, IGNORED, ids)

    def stored(self, index: int) -> Any:
        return next(self.each([index]))

    def targets(self, batch: BatchPlan) -> Array:
        """How many targets each entry has. Only pieces that are less than their sample are read."""
        lengths = batch.lengths.ravel()
        if batch.truncated.any():
            lengths = lengths - self.closing_lengths(batch)
        if not self.masked:
            targets: Array = np.maximum(lengths, 1)
            targets -= 1
        else:
            targets = gathered(self._whole_targets, batch.indices)
            if (cut := batch._partial_entries()).size:
                starts = None if batch.starts is None else batch.starts[cut]
                flags = self.table.pieces(self.column("loss"), batch.indices[cut], starts, lengths[cut])
                targets[cut] = count_targets(flags)
        targets[batch.filler] = 0
        return targets

    def highest_ids(self) -> Array:
        """Each sample's."""

        def of_shard(shard: Shard) -> Any:
            tokens = shard.lists(self._ids)
            highest, filled = np.zeros(len(tokens), np.uint64), tokens.lengths > 0
            highest[filled] = np.maximum.reduceat(tokens.values, tokens.offsets[:-1][filled])
            return highest

        return self.table.per_row(of_shard, np.uint64)

    def text_of(self, ids: Iterable[int]) -> str:
        """Decode a row as a model writes it: up to its first EOS, without padding or the labels that carry no loss."""
        from snugbatch.tokenizing.pieces import decoded

        assert self.encoder is not None
        row, prefix = [number for number in ids if number >= 0], self.info["prefix"]
        if row[: len(prefix)] == prefix:
            del row[: len(prefix)]
        if self.closing and self.closing[0] in row:
            del row[row.index(self.closing[0]) :]
        # A tokenizer without special tokens pads with id 0, which may well be "!".
        padding = self.encoder.decode(np.array([self.pad_id]))
        while row and row[-1] == self.pad_id and not (len(padding) == 1 and padding.isprintable()):
            row.pop()
        if max(row, default=0) >= self.vocab_size:
            raise ValueError(
                f"the id {max(row)} is unknown: the ids of {self.name} run from 0 to {self.vocab_size - 1}"
            )
        return decoded(self.encoder, np.array(row, np.int64), segmented=bool(self._stored.options.get("segmented")))

    @cached_property
    def vocab_size(self) -> int:
        return int(self.info.get("vocab_size") or (self.encoder.vocab_size if self.encoder else 0))

    def spell(self, ids: Array) -> str:
        """Ids as text or, without a tokenizer, as numbers."""
        return self.encoder.decode(ids) if self.encoder else "".join(f"{token} " for token in ids.tolist())

    def spans(self, marked_ids: Array) -> list[tuple[str, bool]]:
        """The text in runs, each with whether it is trained on."""
        ids, trained = unmarked(marked_ids), marked_ids >= 0
        edges = [0, *(np.flatnonzero(np.diff(trained)) + 1).tolist(), len(ids)]
        return [(self.spell(ids[start:end]), bool(trained[start])) for start, end in pairwise(edges) if end > start]

    def described(self, index: int) -> dict[str, Any]:
        ids = self.value(index)
        text = {f"{self.name}_text": self.spell(ids[ids >= 0])} if self.encoder else {}
        return {self.name: ids.tolist(), **text}

    def stored_text(self, index: int) -> str:
        """For a field that keeps its text."""
        return self.table.text(self.column("text"), index)

    def preview(self, entry: BatchPlan) -> Preview:
        if self._stored.options.get("keeps_text"):
            return Preview(text=self.stored_text(entry.indices.item()))
        if entry.lengths.item() <= _MOST_PREVIEWED:
            ids = self.read(entry)
        else:
            ids = self._marked(entry.indices, entry.starts, np.array([_MOST_PREVIEWED]))
        return Preview(ids=ids.values, spell=self.spell)

    def _marked(self, indices: Array, starts: Array | None, lengths: Array) -> Ragged:
        pieces = self.table.pieces(self._ids, indices, starts, lengths)
        if self.masked:
            flags = self.table.pieces(self.column("loss"), indices, starts, lengths).values
            flags -= 1
            np.bitwise_xor(pieces.values, flags, out=pieces.values)
        return pieces

    @cached_property
    def _whole_targets(self) -> Array:
        def of_shard(shard: Shard) -> Array:
            if shard.has(self.column("loss")):
                return shard.numbers(self.column("targets"))
            return (np.diff(shard.offsets(self._ids)) - 1).clip(0)

        return self.table.per_row(of_shard, self.stored_sizes.dtype)
