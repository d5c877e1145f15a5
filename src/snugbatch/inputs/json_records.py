"""JSON records, parsed one by one or, where Arrow is sure to agree, all at once."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.json

from snugbatch.core.columns import row_offsets, to_arrow, to_numpy
from snugbatch.core.ragged import Ragged, offsets_of
from snugbatch.core.types import Array
from snugbatch.inputs.arrow_rows import opaque
from snugbatch.inputs.blocks import BARE, Content
from snugbatch.inputs.jsontext import BrokenJsonError, parse_json
from snugbatch.inputs.spans import gathered
from snugbatch.inputs.token_scanner import PLACEHOLDER_BYTES, lift_arrays

_SLICE_BYTES = 1 << 20
_RECORDS_SAMPLED = 16
# With at least one id to so many bytes, the token scanner pays.
_BYTES_AN_ID = 32
_SCALAR_TYPES = {str: pa.string(), bool: pa.bool_(), int: pa.int64(), float: pa.float64()}


@dataclass(frozen=True, eq=False)
class JsonRecords(Content):
    """Record `i` is `data[starts[i]:ends[i]]`: valid UTF-8, but not yet known to be JSON."""

    data: Array
    starts: Array
    ends: Array

    def values(self) -> Iterator[Any]:
        text = self.data.data
        for start, end in zip(self.starts.tolist(), self.ends.tolist(), strict=True):
            try:
                yield parse_json(str(text[start:end], "utf-8"))
            except BrokenJsonError as error:
                yield error.with_traceback(None)

    def table(self) -> pa.Table | None:
        if not len(self.starts):
            return None
        try:
            return self._scanned_table() if self._is_rich_in_ids() else self._parsed_table()
        except (ValueError, pa.ArrowException):
            return None

    def _is_rich_in_ids(self) -> bool:
        probe = self._part(slice(None, None, max(len(self.starts) // 3, 1)))
        values = [each for own in probe.values() for each in (own.values() if isinstance(own, dict) else [own])]
        ids = sum(len(each) for each in values if isinstance(each, list) and each and type(each[0]) is int)
        return bool(ids * _BYTES_AN_ID >= (probe.ends - probe.starts).sum())

    def _scanned_table(self) -> pa.Table:
        skeletons, arrays = lift_arrays(self.data, self.starts, self.ends)
        if len(arrays) == len(skeletons) and (skeletons.lengths == PLACEHOLDER_BYTES).all():
            return pa.Table.from_arrays([to_arrow(arrays)], [BARE])
        table = JsonRecords(skeletons.values, skeletons.offsets[:-1], skeletons.offsets[1:])._parsed_table()
        return pa.Table.from_arrays([_restored(column, arrays) for column in table.columns], table.column_names)

    def _parsed_table(self) -> pa.Table:
        # Between braces no record can run on into the next, so if the count is right, each row is one record.
        if (self.data[self.starts] != ord("{")).any() or (self.data[self.ends - 1] != ord("}")).any():
            raise ValueError("not all records are objects")
        firsts = np.flatnonzero(np.diff(self.starts // _SLICE_BYTES)) + 1
        tables = [self._part(slice(*rows))._parsed_slice() for rows in pairwise([0, *firsts, len(self.starts)])]
        names = list(dict.fromkeys(name for table in tables for name in table.column_names))
        if BARE in names or not names:
            raise ValueError("the keys make no table")
        return pa.Table.from_arrays([_joined_column(tables, name) for name in names], names)

    def _parsed_slice(self) -> pa.Table:
        """The types come from Python's parser, so that no string turns into a date and nothing is nested too deep."""
        sample = self._part(slice(None, None, max(len(self.starts) // _RECORDS_SAMPLED, 1)))
        text = gathered(self.data, self.starts, self.ends, as_lines=True).values
        try:
            table = _read_json(text, sample._schema())
        except pa.ArrowInvalid:  # The sample may have missed a rare key.
            table = _read_json(text, self._schema())
        # Only an escape can make invalid UTF-8 of valid, and checking takes as long as parsing.
        table.validate(full=bool((text[np.flatnonzero(text == ord("\\")) + 1] == ord("u")).any()))
        # Arrow takes more words for infinity than Python does.
        is_finite = all(np.isfinite(floats).all() for column in table.columns for floats in _floats_in(column.chunks))
        if len(table) != len(self.starts) or not is_finite:
            raise ValueError("Arrow has read other records")
        return table

    def _schema(self) -> pa.Schema:
        schema = pa.schema(list(_type_of(list(self.values()))))
        if any(pa.types.is_list(kind) and pa.types.is_struct(kind.value_type) for kind in schema.types):
            raise ValueError("dialogues are read record by record anyway")
        return schema

    def _part(self, rows: slice) -> "JsonRecords":
        return JsonRecords(self.data, np.array(self.starts[rows]), np.array(self.ends[rows]))


def _type_of(values: list[Any]) -> pa.DataType:
    """As `pa.infer_type`, which imports pandas if it is installed."""
    values = [value for value in values if value is not None]
    kinds = set(map(type, values))
    if kinds == {dict}:
        members = defaultdict(list)
        for key, member in chain.from_iterable(value.items() for value in values):
            members[key].append(member)
        return pa.struct({key: _type_of(own) for key, own in members.items()})
    if kinds == {list}:
        return pa.list_(_type_of(list(chain.from_iterable(values))))
    if kinds == {int, float}:
        return pa.float64()
    if len(kinds) > 1 or not kinds <= _SCALAR_TYPES.keys():
        raise ValueError("the values are broken, or of several types")
    return _SCALAR_TYPES[kinds.pop()] if kinds else pa.null()


def _read_json(text: Array, schema: pa.Schema) -> pa.Table:
    return pyarrow.json.read_json(
        pa.BufferReader(pa.py_buffer(text)),
        pyarrow.json.ReadOptions(use_threads=False, block_size=len(text)),
        pyarrow.json.ParseOptions(explicit_schema=schema, unexpected_field_behavior="error"),
    )


def _joined_column(tables: list[pa.Table], name: str) -> pa.ChunkedArray:
    """Opaque where the slices differ in type, or where a float may have been written as a whole number."""
    columns = [own[name] if name in own.column_names else pa.chunked_array([pa.nulls(len(own))]) for own in tables]
    arrays = [array for column in columns for array in column.chunks]
    if len({array.type for array in arrays}) > 1 or any((floats % 1 == 0).any() for floats in _floats_in(arrays)):
        arrays = list(map(opaque, columns))
    return pa.chunked_array(arrays)


def _floats_in(arrays: list[pa.Array]) -> Iterator[Array]:
    for array in arrays:
        if pa.types.is_floating(array.type):
            yield to_numpy(array.drop_null() if array.null_count else array)
        elif pa.types.is_struct(array.type):
            yield from _floats_in(array.flatten())
        elif pa.types.is_list(array.type):
            yield from _floats_in([array.values])


def _restored(column: pa.ChunkedArray, arrays: Ragged) -> Any:
    """A column of the skeletons, with the lifted arrays in place of their numbers."""
    if column.type != pa.list_(pa.int64()):
        return column
    lists = column.combine_chunks()
    numbers, counts = to_numpy(lists.values), np.diff(row_offsets(lists))
    # An array that the scanner has left is empty, or has a null or a number too long for it.
    if lists.null_count or lists.values.null_count or (counts > 1).any():
        return opaque(column)
    if ((numbers < 0) | (numbers >= len(arrays))).any():
        return opaque(column)
    values, size = arrays.values, arrays.values.itemsize
    if len(numbers) < len(arrays):
        starts, ends = size * arrays.offsets[numbers], size * arrays.offsets[numbers + 1]
        values = gathered(values.view(np.uint8), starts, ends).values.view(values.dtype)
    counts[counts > 0] = arrays.lengths[numbers]
    return to_arrow(Ragged(values, offsets_of(counts)))
