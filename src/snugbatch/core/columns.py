"""One value for each of many samples, in NumPy's form and in Arrow's.

Nothing here calls `pa.array` or `to_numpy`, which import pandas if it is installed.
"""

from collections.abc import Sequence
from itertools import chain
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa

from snugbatch.core.ragged import Ragged, offsets_of
from snugbatch.core.types import Array

#: Numbers, rows of numbers, or Python's values. Text and bytes may also be Arrow's large strings and binaries.
Column: TypeAlias = Array | Ragged | list[Any] | pa.Array


def taken(column: Column, rows: Array) -> Any:
    """The values at `rows`, in the same form."""
    if isinstance(column, list):
        return [column[row] for row in rows.tolist()]
    if isinstance(column, pa.Array):
        return column.take(to_arrow(rows))
    return column.take(rows) if isinstance(column, Ragged) else column[rows]


def joined(runs: Sequence[Any]) -> Any:
    """Several runs of values of one form, end to end."""
    if len(runs) == 1:
        return runs[0]
    if isinstance(runs[0], Ragged):
        return Ragged.from_lengths(joined([run.values for run in runs]), joined([run.lengths for run in runs]))
    return list(chain.from_iterable(runs)) if isinstance(runs[0], list) else np.concatenate(runs)


def merged(runs: Sequence[Any], places: Sequence[Array]) -> Any:
    """The runs' values as one run, in the order of their `places`. Each run's places rise."""
    if len(runs) == 1:
        return runs[0]
    order = np.concatenate(places)
    return joined(runs) if (order[1:] >= order[:-1]).all() else taken(joined(runs), np.argsort(order, kind="stable"))


def spread(runs: Sequence[Any], places: Sequence[Array], length: int) -> Any:
    """As `merged`, of arrays or of `Ragged`s, but each value lands at its place, and the rest are 0 or empty."""
    is_ragged = isinstance(runs[0], Ragged)
    numbers = np.zeros(length, np.int64 if is_ragged else runs[0].dtype)
    for run, own in zip(runs, places, strict=True):
        numbers[own] = run.lengths if is_ragged else run
    return Ragged.from_lengths(merged(runs, places).values, numbers) if is_ragged else numbers


def with_rows(rows: Ragged, places: Array, others: Ragged) -> Ragged:
    """`rows` with those at `places` exchanged for `others`."""
    order = np.arange(len(rows))
    order[places] = len(rows) + np.arange(len(others))
    exchanged: Ragged = joined([rows, others]).take(order)
    return exchanged


def to_arrow(column: Column) -> pa.Array:
    """A list must hold `str` alone, or `bytes` alone. Nothing else is copied."""
    if isinstance(column, pa.Array):
        return column
    if isinstance(column, Ragged):
        return pa.LargeListArray.from_arrays(to_arrow(column.offsets), to_arrow(column.values))
    if isinstance(column, np.ndarray):
        data = np.packbits(column, bitorder="little") if column.dtype == bool else np.ascontiguousarray(column)
        return pa.Array.from_buffers(pa.from_numpy_dtype(column.dtype), len(column), [None, pa.py_buffer(data)])
    is_binary = bool(column) and isinstance(column[0], bytes)
    items = column if is_binary else list(map(str.encode, column))
    lengths = np.fromiter(map(len, items), np.int64, len(items))
    return as_strings(Ragged(np.frombuffer(b"".join(items), np.uint8), offsets_of(lengths)), binary=is_binary)


def as_strings(rows: Ragged, *, binary: bool = False) -> pa.Array:
    """Rows of bytes as Arrow's large strings, which they must be valid UTF-8 for, or as its large binaries."""
    buffers = [None, pa.py_buffer(rows.offsets), pa.py_buffer(rows.values)]
    return pa.Array.from_buffers(pa.large_binary() if binary else pa.large_string(), len(rows), buffers)


def to_numpy(array: pa.Array) -> Array:
    """Numbers as a read-only view. Booleans are copied."""
    stop = array.offset + len(array)
    if pa.types.is_boolean(array.type):
        bits = np.unpackbits(_view(array.buffers()[1], np.uint8), count=stop, bitorder="little")
        return bits.view(bool)[array.offset :]
    if pa.types.is_integer(array.type):
        kind = "u" if pa.types.is_unsigned_integer(array.type) else "i"
    elif pa.types.is_floating(array.type):
        kind = "f"
    else:
        raise ValueError(f"a column holds {array.type}, not numbers")
    return _view(array.buffers()[1], f"<{kind}{array.type.bit_width // 8}")[array.offset : stop]


def to_ragged(array: pa.Array) -> Ragged:
    """Lists of numbers, large strings or large binaries, as read-only views of numbers or of bytes."""
    offsets = row_offsets(array)
    values = to_numpy(array.values) if hasattr(array, "values") else _view(array.buffers()[2], np.uint8)
    return Ragged(values[offsets[0] : offsets[-1]], offsets - offsets[0] if offsets[0] else offsets)


def signed_rows(array: pa.Array | None) -> Ragged | None:
    """Lists of whole numbers as int32 or int64; `None` for anything else, and for uint64, which may not fit."""
    if array is None or not hasattr(array, "values") or not pa.types.is_integer(array.values.type):
        return None
    if array.values.type == pa.uint64():
        return None
    rows = to_ragged(array)
    return Ragged(rows.values.astype(np.result_type(rows.values, np.int32), copy=False), rows.offsets)


def row_offsets(array: pa.Array) -> Array:
    """Where each row starts among the array's values, and the last ends, as int64. No value is touched."""
    if not len(array):
        return np.zeros(1, np.int64)
    if pa.types.is_fixed_size_list(array.type):
        return np.arange(array.offset, array.offset + len(array) + 1) * int(array.type.list_size)
    offsets = _view(array.buffers()[1], np.int32 if pa.types.is_list(array.type) else np.int64)
    return offsets[array.offset : array.offset + len(array) + 1].astype(np.int64, copy=False)


def _view(buffer: pa.Buffer | None, dtype: Any) -> Array:
    content = memoryview(b"" if buffer is None else buffer).toreadonly()
    return np.frombuffer(content, dtype, len(content) // np.dtype(dtype).itemsize)
