"""Arrays of numbers: features, embeddings, latents."""

import json
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
from numpy.typing import DTypeLike

from snugbatch.core import limits
from snugbatch.core.arrays import stack_padded
from snugbatch.core.checks import whole_number
from snugbatch.core.columns import as_strings, row_offsets, taken, to_arrow, to_numpy
from snugbatch.core.findings import Findings
from snugbatch.core.problems import quote
from snugbatch.core.ragged import Ragged
from snugbatch.core.types import Array as NumPyArray
from snugbatch.core.types import Batch
from snugbatch.fields.base import Columns, Field, Learnt, group_of
from snugbatch.fields.packed import PackedReader, array_form, parse_array_form
from snugbatch.fields.readers import FieldReader
from snugbatch.fields.variants import VariantsReader, variant_columns
from snugbatch.planning.batch import BatchPlan
from snugbatch.storage.store import StoredField
from snugbatch.storage.tables import Table
from snugbatch.tokenizing.marks import IGNORED

if TYPE_CHECKING:
    from snugbatch.inputs.blocks import Block, Values


class Array(Field):
    """An array, nested lists, or the path of a `.npy` file. It is copied into the store, as `dtype` or in its own type.

    Its size is its length along `axis`, along which a batch is padded with zeros. With `axis=None` its size is its
    number of elements, and it is never padded. Only samples that agree in the other axes share a batch. Ids in
    a field named `labels` have -100 on padding and on fillers, as those of `Text` do.

    A value may also be several variants of one array, by their numbers, of which each epoch can draw one.
    """

    takes_paths = True
    opening_options = ("variants",)

    def __init__(self, key: str | None = None, *, dtype: DTypeLike | None = None, axis: int | None = 0) -> None:
        super().__init__(key)
        if dtype is not None and np.dtype(dtype).kind not in "biuf":
            raise ValueError(f"dtype must be a type of numbers such as 'float32', not {quote(dtype)}")
        self.dtype = None if dtype is None else np.dtype(dtype).name
        self.axis = None if axis is None else whole_number("axis", axis, minimum=None)

    def encode(self, value: Any) -> NumPyArray:
        if isinstance(value, Mapping) and value and self.axis == 0 and set(map(type, value)) == {int}:
            return np.concatenate([self._variant(number, own) for number, own in value.items()])
        value = _loaded(value) if isinstance(value, str | Path) else value
        try:
            given = np.asarray(value)
        except ValueError:
            raise ValueError(f"{quote(value)} has rows of unequal length; make them equal") from None
        if given.dtype.kind not in "biuf":
            raise ValueError(f"{quote(value)} is not an array of numbers; mend or remove the record")
        if self.axis is not None and not -given.ndim <= self.axis < given.ndim:
            raise ValueError(f"the shape {given.shape} has no axis {self.axis}; for one number, use fields.Value")
        array, unfit = self._cast(given)
        if unfit.any():
            at = np.unravel_index(unfit.argmax(), unfit.shape)
            fix = f", which {array.dtype} cannot hold; choose another dtype" if np.isfinite(given[at]) else "; mend it"
            raise ValueError(f"the value at {list(map(int, at))} is {given[at]}{fix}")
        return array

    def size(self, stored: Any) -> int:
        return int(stored.size if self.axis is None else stored.shape[self.axis])

    def cut(self, value: Any, size: int) -> Any:
        return value.take(range(size), axis=self.axis)

    def collate(self, values: Sequence[Any], size: int | None) -> Any:
        return np.stack(values) if self.axis is None else stack_padded(values, size or 0, axis=self.axis)

    def values_in(self, block: "Block", *, is_alone: bool) -> "Values":
        values = super().values_in(block, is_alone=is_alone)
        return block.typed(str(self.key), values) if isinstance(values, list) else values

    def linked_bytes(self, value: Any) -> float:
        return 0 if _is_json(value) else super().linked_bytes(value)

    def encode_block(self, values: "Values", block: "Block") -> Columns:
        if isinstance(values, pa.Array) and (columns := self._whole_column(values)):
            return columns

        def encode(value: Any, row: int) -> NumPyArray:
            return self.encode(block.file(row, value) if isinstance(value, str) and not _is_json(value) else value)

        columns = self._packed_columns(values, block, encode)
        if isinstance(values, list) and any(isinstance(value, Mapping) for value in values):
            columns |= variant_columns(values, columns["size"], block.sound)
        return columns

    def seal_columns(self, columns: Columns, found: Findings) -> Columns:
        forms: Any = columns["form"]
        for form in forms.unique().to_pylist():
            found.tally(f".{self._name} types", form.partition(" ")[0], "", None)
            if "variants" in columns:
                found.note_largest(f"{self._name} width", int(form.rpartition(" ")[2]))
        return super().seal_columns(columns, found)

    def finish_build(self, found: Findings) -> Learnt:
        info = {**super().finish_build(found).info, "types": sorted(found.counts(f".{self._name} types"))}
        width = found.largest.get(f"{self._name} width")
        return Learnt(info if width is None else {**info, "variants": True, "width": width})

    @classmethod
    def open(cls, stored: StoredField, table: Table, root: Path | None, **options: Any) -> FieldReader:
        field = cls(key=stored.key, **stored.options)
        types = stored.info.get("types", [])
        dtype = np.result_type(*types or [field.dtype or "float32"])
        if stored.info.get("variants"):
            return VariantsReader(field, stored, table, dtype, **options)
        return _ArrayReader(field, stored, table, dtype, is_uniform=len(types) == 1)

    def _shared_shape(self, stored: Any) -> tuple[int, ...]:
        return tuple(stored.shape if self.axis is None else np.delete(stored.shape, self.axis).tolist())

    def _variant(self, number: int, value: Any) -> NumPyArray:
        try:
            return self.encode(value)
        except ValueError as error:
            raise ValueError(f"variant {number}: {error}" if number >= 0 else str(error)) from None

    def _cast(self, given: NumPyArray) -> tuple[NumPyArray, NumPyArray]:
        """The numbers in the stored type, and which of them it does not hold."""
        with np.errstate(over="ignore", invalid="ignore"):
            array = given.astype(self.dtype or given.dtype.newbyteorder("="), copy=False)
        return array, ~np.isfinite(array) if array.dtype.kind == "f" else array != given

    def _whole_column(self, values: pa.Array) -> Columns | None:
        """Encode Arrow's lists at once, if only their first axis varies and all is sound."""
        if not hasattr(values, "values"):
            return None
        lengths, inner = np.diff(row_offsets(values)), values.flatten()
        rest: list[int] = []
        while hasattr(inner, "values"):
            widths = np.diff(row_offsets(inner))
            if not len(widths) or (widths != widths[0]).any():
                return None
            inner, rest = inner.flatten(), [*rest, int(widths[0])]
        numbers, unfit = self._cast(to_numpy(inner))
        row_bytes = lengths * math.prod(rest) * numbers.itemsize
        has_axis = self.axis is None or -len(rest) - 1 <= self.axis <= len(rest)
        if unfit.any() or not has_axis or not row_bytes.all() or row_bytes.max(initial=0) > limits.MAX_RECORD_BYTES:
            return None
        distinct, places = np.unique(lengths, return_inverse=True)
        models = [np.broadcast_to(numbers[0], (length, *rest)) for length in distinct.tolist()]
        content = as_strings(Ragged.from_lengths(numbers.view(np.uint8), row_bytes), binary=True)
        return self._columns(content, models, places)

    def _columns(self, content: pa.Array, models: Sequence[NumPyArray], places: NumPyArray) -> Columns:
        """For rows of bytes, each with the type and the shape of the model at its place."""
        return {
            "content": content,
            "form": taken(to_arrow([array_form(model.dtype, model.shape) for model in models]), places),
            "size": np.array(list(map(self.size, models)), np.int64)[places],
            "group": np.array([group_of(self._shared_shape(model)) for model in models], np.uint32)[places],
        }


class PackedArray(Array):
    """Builds from arrays that are already checked and packed, as the results of `compute` are."""

    takes_paths = False

    @staticmethod
    def values_of(contents: Ragged, forms: Ragged) -> pa.Array:
        texts = as_strings(Ragged(forms.values.astype(np.uint8), forms.offsets))
        return pa.StructArray.from_arrays([as_strings(contents, binary=True), texts], ["content", "form"])

    def encode_block(self, values: Any, block: "Block") -> Columns:
        forms = values.field("form").dictionary_encode()
        parsed = map(parse_array_form, forms.dictionary.to_pylist())
        models = [np.broadcast_to(np.zeros((), dtype), shape) for dtype, shape in parsed]
        return self._columns(values.field("content"), models, to_numpy(forms.indices))


class _ArrayReader(PackedReader):
    """Gives every sample in the one type that holds them all, so that no batch's type depends on who is in it."""

    def __init__(self, field: Array, stored: StoredField, table: Table, dtype: np.dtype[Any], is_uniform: bool) -> None:
        super().__init__(field, stored, table)
        self._dtype, self.truncatable = dtype, field.axis is not None
        self._known_shapes: dict[int, tuple[int, ...]] = {}
        # Then a batch is its samples' bytes, each followed by zeros.
        self._copies_bytes = field.axis in (None, 0) and is_uniform
        self.join_key = self.join_key, dtype, is_uniform

    def traits(self) -> dict[str, object]:
        return {f"type of {self.name}": self._dtype.name, f"axis of {self.name}": self._options["axis"]}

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
        block = self.table.byte_rows(self.column("content"), batch.indices, batch.lengths.ravel() * unit, width)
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


def _is_json(value: Any) -> bool:
    """As in a cell of a table."""
    return isinstance(value, str) and value.lstrip().startswith("[")


def _loaded(value: str | Path) -> Any:
    if isinstance(value, str):
        try:
            return json.loads(value)
        except (ValueError, RecursionError):
            raise ValueError(f"{quote(value)} is not a JSON list; write it as [1, 2.5]") from None
    try:
        array = np.lib.format.open_memmap(str(value), mode="r")  # It never unpickles.
    except Exception:  # noqa: BLE001 - NumPy's header parser raises all sorts.
        raise ValueError(f"{quote(value.name)} is not a whole .npy file of numbers; write it with np.save") from None
    if array.nbytes > limits.MAX_RECORD_BYTES:
        raise ValueError(
            f"{quote(value.name)} passes the limit of {limits.mebibytes(limits.MAX_RECORD_BYTES)}; split it"
        )
    return array
