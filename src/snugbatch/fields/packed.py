"""Values of any sort as bytes, and reading them back through a field's own `decode`, `cut` and `collate`."""

import json
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np

from snugbatch.core import limits
from snugbatch.core.problems import quote
from snugbatch.core.types import Array, Batch
from snugbatch.fields.readers import FieldReader, Preview
from snugbatch.planning.batch import BatchPlan
from snugbatch.storage.store import StoredField
from snugbatch.storage.tables import Table

if TYPE_CHECKING:
    from snugbatch.fields.base import Field

_SHOWN_VALUES = 24


class PackedReader(FieldReader):
    """Of the columns "content", "form", "size" and "group"."""

    def __init__(self, field: "Field", stored: StoredField, table: Table, *, is_sized: bool = True) -> None:
        super().__init__(stored.name, table)
        self.field, self._options = field, stored.options
        self.size_names = (self.name,) if is_sized else ()
        self.join_key = json.dumps([stored.type, stored.options, is_sized], sort_keys=True)

    @cached_property
    def stored_sizes(self) -> Array:
        return self.table.numbers(self.column("size"), np.int64) if self.size_names else np.empty((len(self), 0), int)

    def groups(self) -> Array | None:
        return self._groups

    def traits(self) -> dict[str, object]:
        return {f"options of {self.name}": self._options}

    def read(self, batch: BatchPlan) -> list[Any]:
        values = list(map(self.value, batch.indices.tolist()))
        if self.size_names and batch.truncated.any():
            for entry in np.flatnonzero(batch.lengths < batch.sizes).tolist():
                values[entry] = self.field.cut(values[entry], batch.lengths[entry].item())
        return values

    def pad(self, values: Any, batch: BatchPlan) -> Batch:
        if not self.size_names:
            return {self.name: self.field.collate(values, None)}
        lengths = batch.lengths.ravel().astype(np.int64)
        return {self.name: self.field.collate(values, batch.shape[0]), f"{self.name}_lengths": lengths}

    def stored(self, index: int) -> Any:
        shard, row = self.table.find(index)
        with shard.reading():
            form = shard.lists(self.column("form"))[row].tobytes().decode()
            return unpacked(shard.lists(self.column("content"))[row], form)

    def value(self, index: int) -> Any:
        return self.field.decode(self.stored(index))

    def exported(self, index: int) -> Any:
        stored = self.stored(index)
        return stored.tolist() if isinstance(stored, np.ndarray) else list(stored) if type(stored) is bytes else stored

    def described(self, index: int) -> dict[str, Any]:
        stored = self.stored(index)
        if isinstance(stored, np.ndarray) and stored.size > _SHOWN_VALUES:
            return {self.name: f"{stored.dtype.name} {list(stored.shape)}"}
        return {self.name: f"{len(stored):,} bytes" if isinstance(stored, bytes) else self.exported(index)}

    def preview(self, entry: BatchPlan) -> Preview:
        return Preview(text=f"{self.name}: {self.described(entry.indices.item())[self.name]}")

    @cached_property
    def _groups(self) -> Array:
        return self.table.numbers(self.column("group"), np.uint32)


def packed(stored: Any) -> tuple[bytes, str]:
    """A value's bytes, and their form: "bytes", "json", or an array's type and shape."""
    if isinstance(stored, np.ndarray) and stored.dtype.kind in "biufc":
        content, form = stored.tobytes(), array_form(stored.dtype, stored.shape)
    elif isinstance(stored, bytes):
        content, form = stored, "bytes"
    else:
        try:
            content, form = json.dumps(stored.item() if isinstance(stored, np.generic) else stored).encode(), "json"
        except TypeError:
            raise TypeError(f"encode must give a NumPy array of numbers, bytes or JSON, not {quote(stored)}") from None
    if len(content) > limits.MAX_RECORD_BYTES:
        raise ValueError(f"it is larger than the limit of {limits.mebibytes(limits.MAX_RECORD_BYTES)}; split it")
    return content, form


def array_form(dtype: np.dtype[Any], shape: tuple[int, ...]) -> str:
    return " ".join([dtype.str, *map(str, shape)])


def unpacked(content: Array, form: str) -> Any:
    if form in ("bytes", "json"):
        return content.tobytes() if form == "bytes" else json.loads(content.tobytes())
    dtype, shape = parse_array_form(form)
    return content.view(dtype).reshape(shape)


@lru_cache(maxsize=4096)
def parse_array_form(form: str) -> tuple[np.dtype[Any], tuple[int, ...]]:
    dtype, *shape = form.split()
    return np.dtype(dtype), tuple(map(int, shape))
