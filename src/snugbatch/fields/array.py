"""Arrays of numbers: features, embeddings, latents."""

import json
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import DTypeLike

from snugbatch.core import limits
from snugbatch.core.arrays import stack_padded
from snugbatch.core.checks import whole_number
from snugbatch.core.problems import quote
from snugbatch.core.types import Array as NumPyArray
from snugbatch.core.types import Batch
from snugbatch.fields.base import Field, StoredField, ValuesReader
from snugbatch.fields.marks import IGNORED
from snugbatch.inputs.names import value_in
from snugbatch.planning.batch import BatchPlan

if TYPE_CHECKING:
    from snugbatch.inputs.block_records import BlockRecords

_USUAL_FILE_BYTES = 64 << 10


class Array(Field):
    """An array, nested lists, or the path of a `.npy` file. It is copied into the store, as `dtype` or in its own type.

    Its size is its length along `axis`, along which a batch is padded with zeros. With `axis=None` its size is its
    number of elements, and it is never padded. Only samples that agree in the other axes share a batch. Ids in
    a field named `labels` have -100 on padding and on fillers, as those of `Text` do.
    """

    _links_files = _copies_files = True

    def __init__(self, key: str | None = None, *, dtype: DTypeLike | None = None, axis: int | None = 0) -> None:
        super().__init__(key)
        if dtype is not None and np.dtype(dtype).kind not in "biuf":
            raise ValueError(f"dtype must be a type of numbers such as 'float32', not {quote(dtype)}")
        self.dtype = None if dtype is None else np.dtype(dtype).name
        self.axis = None if axis is None else whole_number("axis", axis, minimum=None)

    def encode(self, value: Any) -> NumPyArray:
        try:
            given = np.asarray(value)
        except ValueError:
            raise ValueError(f"{quote(value)} has rows of unequal length; make them equal") from None
        if given.dtype.kind not in "biuf":
            raise ValueError(f"{quote(value)} is not an array of numbers; mend or remove the record")
        if self.axis is not None and not -given.ndim <= self.axis < given.ndim:
            raise ValueError(f"the shape {given.shape} has no axis {self.axis}; for one number, use fields.Value")
        with np.errstate(over="ignore", invalid="ignore"):
            array = given.astype(self.dtype or given.dtype.newbyteorder("="), copy=False)
        unfit = ~np.isfinite(array) if array.dtype.kind == "f" else array != given
        if unfit.any():
            at = np.unravel_index(unfit.argmax(), unfit.shape)
            fix = f"which {array.dtype.name} cannot hold; choose another dtype" if np.isfinite(given[at]) else "mend it"
            raise ValueError(f"the value at {list(map(int, at))} is {given[at]}, {fix}")
        return array

    def size(self, stored: Any) -> int:
        return int(stored.size if self.axis is None else stored.shape[self.axis])

    def cut(self, value: Any, size: int) -> Any:
        return value.take(range(size), axis=self.axis)

    def collate(self, values: Sequence[Any], size: int | None) -> Any:
        return np.stack(values) if self.axis is None else stack_padded(values, size or 0, axis=self.axis)

    def _resolved(self, value: Any, records: "BlockRecords") -> Any:
        if isinstance(value, list) and (dtype := records.number_type(self._key)):
            typed = np.asarray(value)
            return typed.astype(dtype) if typed.dtype.kind in "iuf" else value
        if not isinstance(value, str):
            return value
        if value.lstrip().startswith("["):  # as in a cell of a CSV file
            try:
                return json.loads(value)
            except (ValueError, RecursionError):
                raise ValueError(f"{quote(value)} is not a JSON list; write it as [1, 2.5]") from None
        file = records.linked_file(value)
        try:
            array = np.lib.format.open_memmap(str(file.path), mode="r")  # It never unpickles.
        except Exception:  # noqa: BLE001 - NumPy's header parser raises all sorts.
            raise ValueError(f"{quote(value)} is not a whole .npy file of numbers; write it with np.save") from None
        if array.nbytes > limits.MAX_RECORD_BYTES:
            raise ValueError(
                f"{quote(value)} passes the limit of {limits.mebibytes(limits.MAX_RECORD_BYTES)}; split it"
            )
        return array

    def _weight(self, record: Any) -> float:
        value = value_in(record, [self._key])
        return _USUAL_FILE_BYTES * (isinstance(value, str) and not value.lstrip().startswith("["))

    def _group(self, stored: Any) -> object:
        return stored.shape if self.axis is None else tuple(np.delete(stored.shape, self.axis).tolist())

    @classmethod
    def _open(cls, stored: StoredField) -> "_ArrayReader":
        return _ArrayReader(cls(key=stored.key, **stored.options), stored)


class _ArrayReader(ValuesReader):
    """Gives every sample in the one type that holds them all, so that no batch's type depends on who is in it."""

    def __init__(self, field: Array, stored: StoredField) -> None:
        super().__init__(field, stored)
        self._dtype = np.result_type(*stored.info.get("types", [field.dtype or "float32"]))
        self.truncatable = field.axis is not None
        self._known_shapes: dict[int, tuple[int, ...]] = {}
        # Then a batch is its samples' bytes, each followed by zeros.
        self._copies_bytes = field.axis in (None, 0) and len(stored.info.get("types", ())) == 1

    def traits(self) -> dict[str, object]:
        return {f"type of {self.name}": self._dtype.name, f"axis of {self.name}": self.field._options()["axis"]}

    def stored(self, index: int) -> Any:
        return super().stored(index).astype(self._dtype, copy=False)

    def read(self, batch: BatchPlan) -> Any:
        """Already padded, since copying is all the time that it takes."""
        length = batch.shape[0] if self.truncatable else None
        if not (self._copies_bytes and len(batch)):
            return self.field.collate(super().read(batch), length)
        shape = self._shape(batch.indices) if length is None else (length, *self._shape(batch.indices)[1:])
        unit = self._dtype.itemsize * (1 if length is None else math.prod(shape[1:]))
        width = self._dtype.itemsize * math.prod(shape)
        block = self.table.byte_rows(f"{self.name}.content", batch.indices, batch.lengths.ravel() * unit, width)
        return block.view(self._dtype).reshape(len(batch), *shape)

    def pad(self, values: Any, batch: BatchPlan) -> Batch:
        if self.name == "labels" and self.truncatable and values.ndim == 2 and values.dtype.kind == "i":
            values[(np.arange(values.shape[1]) >= batch.lengths.reshape(-1, 1)) | batch.filler[:, None]] = IGNORED
        lengths = {f"{self.name}_lengths": batch.lengths.ravel().astype(np.int64)} if self.truncatable else {}
        return {self.name: values, **lengths}

    def _shape(self, indices: NumPyArray) -> tuple[int, ...]:
        """The first sample's shape, with which the others must agree."""
        group, *others = set(self._groups.take(indices).tolist())
        if others:
            raise ValueError(f"{self.name} has unlike shapes in one batch; plan with the data itself, not its sizes")
        if (shape := self._known_shapes.get(group)) is None:
            shape = self._known_shapes[group] = self.stored(indices.item(0)).shape
        return shape
