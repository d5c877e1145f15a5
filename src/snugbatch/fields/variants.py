"""An array of `[frames, width]` in several variants, such as a video's augmented features, and the draw among them.

A sample's variants lie end to end along the first axis. Its list "variants" has their numbers plus one, rising, with
0 for the plain array, and "sizes" has their lengths. The first is what evaluation reads.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from snugbatch.core.arrays import stack_padded
from snugbatch.core.checks import whole_number
from snugbatch.core.ragged import Ragged, offsets_of
from snugbatch.core.randomness import stream_key, uniforms
from snugbatch.core.types import Array, Batch
from snugbatch.fields.base import Columns, Field
from snugbatch.fields.packed import PackedReader
from snugbatch.fields.readers import Preview, refuse_unplanned
from snugbatch.planning.batch import BatchPlan
from snugbatch.storage.store import StoredField
from snugbatch.storage.tables import Table

_PLAIN = -1
# More than the number of any variant.
_SPAN = 1 << 31


def variant_columns(values: list[Any], whole_sizes: Any, sound: Array) -> Columns:
    """The two lists, and each sample's first "size". A value that is no mapping is a plain array."""
    sizes = [
        {number: len(array) for number, array in value.items()}
        if is_sound and isinstance(value, Mapping)
        else {_PLAIN: size}
        for value, size, is_sound in zip(values, whole_sizes.tolist(), sound, strict=True)
    ]
    return {
        "size": np.array([next(iter(own.values())) for own in sizes], np.int64),
        "variants": Ragged.from_rows(([number - _PLAIN for number in own] for own in sizes), np.uint32),
        "sizes": Ragged.from_rows((list(own.values()) for own in sizes), np.uint32),
    }


class VariantsReader(PackedReader):
    """`variants=True` draws one of each sample's numbered variants, and a number draws one below it, if it has that."""

    def __init__(
        self, field: Field, stored: StoredField, table: Table, dtype: np.dtype[Any], *, variants: bool | int = False
    ) -> None:
        super().__init__(field, stored, table)
        is_flag = variants is None or isinstance(variants, bool | np.bool_)
        self._variants = bool(variants) if is_flag else whole_number("variants", variants, minimum=0, maximum=10**9)
        self.dtype, self.draws, self.join_key = dtype, bool(variants), None
        self.width: int = stored.info["width"]
        self._is_uniform = len(stored.info["types"]) == 1 and self.width > 0

    def sizes(self, seed: int, epoch: int) -> Array:
        return self._drawn(np.arange(len(self)), seed, epoch)[1] if self.draws else self.stored_sizes

    def groups(self) -> None:
        return None

    def traits(self) -> dict[str, object]:
        return {f"width of {self.name}": self.width, f"type of {self.name}": self.dtype.name}

    def read(self, batch: BatchPlan) -> list[Array]:
        """Each entry in the variant that has its planned size: the drawn, or else the first."""
        planned, first = batch.sizes.ravel(), self.stored_sizes[batch.indices]
        starts, sizes = np.zeros_like(first), first
        if self.draws:
            starts, sizes = self._drawn(batch.indices, batch.seed, batch.epoch)
            starts, sizes = np.where(sizes == planned, [starts, sizes], [np.zeros_like(first), first])
        refuse_unplanned(self.name, sizes, planned)
        entries = zip(batch.indices.tolist(), starts.tolist(), batch.lengths.ravel().tolist(), strict=True)
        return [self.stored(index)[start : start + length] for index, start, length in entries]

    def pad(self, values: Any, batch: BatchPlan) -> Batch:
        nothing = np.empty((0, self.width), self.dtype)
        arrays = [nothing if value is None else value for value in values] or [nothing]
        block = stack_padded(arrays, batch.shape[0], axis=0, dtype=self.dtype)[: len(values)]
        return {self.name: block, f"{self.name}_lengths": batch.lengths.ravel().astype(np.int64)}

    def stored(self, index: int) -> Any:
        if not self._is_uniform:
            return super().stored(index)
        return self.table.values(self.column("content"), index).view(self.dtype).reshape(-1, self.width)

    def value(self, index: int) -> Array:
        first: Array = self.stored(index)[: self.stored_sizes[index]]
        return first

    def preview(self, entry: BatchPlan) -> Preview:
        return Preview()

    def _drawn(self, indices: Array, seed: int, epoch: int) -> tuple[Array, Array]:
        """Where each sample's variant starts, and its size."""
        numbers, sizes = (self.table.pieces(self.column(part), indices) for part in ("variants", "sizes"))
        firsts, samples = numbers.offsets[:-1], np.arange(len(indices)) * _SPAN
        codes = np.append(np.repeat(samples, numbers.lengths) + numbers.values, np.iinfo(np.int64).max)
        chance = uniforms(stream_key(seed, epoch, "feature variant"), self.table.store_rows(indices))
        if self._variants is True:
            low, high = codes.searchsorted(samples + 1), numbers.offsets[1:]
            chosen = np.where(high > low, low + (chance * (high - low)).astype(np.int64), firsts)
        else:
            wanted = samples + (chance * self._variants).astype(np.int64) - _PLAIN
            found = codes.searchsorted(wanted)
            chosen = np.where(codes[found] == wanted, found, firsts)
        before = offsets_of(sizes.values)
        return before[chosen] - before[firsts], sizes.values[chosen]
