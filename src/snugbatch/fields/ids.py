"""Stored token ids with their loss flags, which every field of text writes and reads alike."""

import numbers
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from snugbatch.core.arrays import narrowest
from snugbatch.core.problems import BadRecordError, quote
from snugbatch.core.ragged import Ragged, padded
from snugbatch.core.types import Array, Batch
from snugbatch.fields.findings import Findings
from snugbatch.fields.framing import close_again
from snugbatch.fields.marks import IGNORED, count_targets, unmarked
from snugbatch.fields.readers import FieldReader, Preview
from snugbatch.planning.batch import BatchPlan
from snugbatch.planning.ordering import gathered
from snugbatch.storage.shards import Shard
from snugbatch.storage.store import Store
from snugbatch.storage.tables import Table

if TYPE_CHECKING:
    from snugbatch.fields.tokenizing.encoders import Encoder
    from snugbatch.inputs.block_records import BlockRecords

_MOST_PREVIEWED = 1 << 22
_ROWS_AT_A_TIME = 256
_LARGEST_ID = 2**63 - 1


def store_ids(columns: dict[str, Any], prefix: str, dtype: str | None = None) -> int:
    """Part a shard's marked ids into ids and, if some token has no loss, flags. Gives the highest id."""
    ids = columns[f"{prefix}tokens"]
    masked = ids.values.min(initial=0) < 0
    tokens = unmarked(ids.values) if masked else ids.values
    max_id = int(tokens.max(initial=0))
    stored_type = np.min_scalar_type(max_id) if dtype is None else f"u{np.dtype(dtype).itemsize}"
    columns[f"{prefix}tokens"] = Ragged(tokens.astype(stored_type), ids.offsets)
    if masked:
        columns[f"{prefix}loss"] = flags = Ragged(ids.values >= 0, ids.offsets)
        columns[f"{prefix}targets"] = narrowest(count_targets(flags))
    return max_id


def tally_unknown(
    records: "BlockRecords", name: str, ids: Ragged, unk_id: int | None, text_of: Callable[[int], Any]
) -> None:
    """`ids` has a row for each record."""
    if unk_id is not None and len(found := np.flatnonzero(ids.values == unk_id)):
        first = int(ids.offsets.searchsorted(found[0], "right")) - 1
        records.tally("unknown", name, first, len(found), quote(text_of(first)))


def warn_of_unknown(found: Findings, name: str, file: str | None = None) -> int:
    """One warning for all of a field's unknown tokens, at the first of them. Gives their number."""
    if (tally := found.tallies("unknown").get(name)) is None:
        return 0
    tokens = f"{tally.count:,} unknown {name} token{'s' * (tally.count != 1)}"
    message = f"{tokens} became <unk>, the first in {tally.text}; extend the vocabulary if that is too many"
    found.problems.warning(file or tally.file, tally.line, message)
    return tally.count


def first_with_id_from(reader: FieldReader, limit: int) -> int | None:
    found = np.flatnonzero(reader.per_sample(lambda own: own.highest_ids(limit)) >= limit)
    return int(found[0]) if len(found) else None


class IdsReader(FieldReader):
    """Reads marked ids. A truncated sample that ended in the last of `closing` still ends in those."""

    def __init__(
        self,
        name: str,
        store: Store,
        table: Table,
        *,
        prefix: str,
        closing: Sequence[int],
        pad_id: int,
        tokenizer: str | None,
        asset: Sequence[str],
    ) -> None:
        """`prefix` starts the names of its columns. `tokenizer` is a hash, and `asset` the keys that lead to it."""
        super().__init__(name, table)
        self.size_names = (name,)
        self.closing, self.pad_id = tuple(closing), pad_id
        self.join_key = self.closing
        self._store, self._prefix, self._tokenizer, self._asset = store, prefix, tokenizer, asset
        self._ids = f"{prefix}tokens"

    @cached_property
    def encoder(self) -> "Encoder | None":
        from snugbatch.fields.tokenizing.encoders import stored_encoder

        stored = self._store.asset(self._asset[0])
        for key in self._asset[1:] if stored else ():
            stored = stored.get(key)
        return stored_encoder(stored) if stored else None

    @cached_property
    def stored_sizes(self) -> Array:
        return self.table.lengths(self._ids)

    @cached_property
    def masked(self) -> bool:
        """Whether some token carries no loss."""
        return self.table.has(f"{self._prefix}loss")

    def traits(self) -> dict[str, object]:
        return {f"tokenizer of {self.name}" if self._prefix else "tokenizer": self._tokenizer}

    def read(self, batch: BatchPlan) -> Ragged:
        pieces = self._marked(batch.indices, batch.starts, batch.lengths.ravel())
        if self.closing and batch.truncated.any():
            cut = np.flatnonzero(batch.truncated & (batch.lengths < batch.sizes).ravel())
            last = self.table.pieces(self._ids, batch.indices[cut], batch.sizes.ravel()[cut] - 1, np.ones_like(cut))
            close_again(pieces, cut[last.values == self.closing[-1]], self.closing)
        return pieces

    def pad(self, values: Any, batch: BatchPlan) -> Batch:
        is_labels = self.name == "labels"
        ids = padded(values, batch.shape[0], IGNORED if is_labels else self.pad_id)
        if is_labels:
            ids[(ids < 0) | batch.filler[:, None]] = IGNORED
        return {self.name: ids, f"{self.name}_lengths": values.lengths}

    def each(self, indices: ArrayLike) -> Iterator[Array]:
        """The marked ids of whole samples."""
        indices = np.asarray(indices, np.int64)
        for start in range(0, len(indices), _ROWS_AT_A_TIME):
            some = indices[start : start + _ROWS_AT_A_TIME]
            yield from self._marked(some, None, self.stored_sizes[some])

    def value(self, index: int) -> Array:
        [ids] = self.each([index])
        return np.where(ids < 0, IGNORED, ids)

    def targets(self, batch: BatchPlan) -> Array:
        """How many targets each entry has. Only pieces that are less than their sample are read."""
        if not self.masked:
            targets: Array = np.maximum(batch.lengths.ravel(), 1)
            targets -= 1
        else:
            targets = gathered(self._whole_targets, batch.indices)
            if (cut := batch._partial_entries()).size:
                starts, lengths = None if batch.starts is None else batch.starts[cut], batch.lengths.ravel()[cut]
                flags = self.table.pieces(f"{self._prefix}loss", batch.indices[cut], starts, lengths)
                targets[cut] = count_targets(flags)
        targets[batch.filler] = 0
        return targets

    def highest_ids(self, limit: int) -> Array:
        """For each sample its highest id, or 0 where a whole shard stays below `limit`."""

        def of_shard(shard: Shard) -> Any:
            if shard.info.get("max_id", limit) < limit:
                return 0
            tokens = shard.lists(self._ids)
            highest, filled = np.zeros(len(tokens), np.uint64), tokens.lengths > 0
            highest[filled] = np.maximum.reduceat(tokens.values, tokens.offsets[:-1][filled])
            return highest

        return self.table.per_row(of_shard, np.uint64)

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

    def preview(self, entry: BatchPlan) -> Preview:
        if entry.lengths.item() <= _MOST_PREVIEWED:
            ids = self.read(entry)
        else:
            ids = self._marked(entry.indices, entry.starts, np.array([_MOST_PREVIEWED]))
        return Preview(ids=ids.values, spell=self.spell)

    def _marked(self, indices: Array, starts: Array | None, lengths: Array) -> Ragged:
        pieces = self.table.pieces(self._ids, indices, starts, lengths)
        if self.masked:
            flags = self.table.pieces(f"{self._prefix}loss", indices, starts, lengths).values
            flags -= 1
            np.bitwise_xor(pieces.values, flags, out=pieces.values)
        return pieces

    @cached_property
    def _whole_targets(self) -> Array:
        def of_shard(shard: Shard) -> Array:
            if shard.has(f"{self._prefix}loss"):
                return shard.numbers(f"{self._prefix}targets")
            return (np.diff(shard.offsets(self._ids)) - 1).clip(0)

        return self.table.per_row(of_shard, self.stored_sizes.dtype)


def whole_numbers(value: Any, name: str, wanted: str) -> Array:
    if hasattr(value, "__array__") or isinstance(value, range):  # NumPy's, PyTorch's and the like
        array = np.asarray(value)
        if array.ndim == 1 and array.size and array.dtype.kind in "iu" and array.dtype.itemsize < 8:
            return array.astype(np.int64)
        value = array.tolist()
    if not isinstance(value, list | tuple):
        raise BadRecordError(f"{name} is {quote(value)}; it must be {wanted}")
    if not value:
        raise BadRecordError(f"{name} is empty; remove the record")
    if set(map(type, value)) != {int}:
        for place, item in enumerate(value):
            if isinstance(item, bool) or not isinstance(item, numbers.Integral):
                raise BadRecordError(f"entry {place} of {name} is {quote(item)}; token ids must be integers")
    if max(value) > _LARGEST_ID or min(value) < -_LARGEST_ID:
        raise BadRecordError(f"the id {quote(max(value, key=abs))} in {name} does not fit 64 bits; check the input")
    return np.array(value, np.int64)
