"""JSON records as an Arrow table, which makes no Python object of any of them."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.json

from snugbatch.core.types import Array
from snugbatch.inputs.jsontext import parse_json

_RECORDS_SAMPLED = 16
_BYTES_SAMPLED = 32 << 10
_LARGEST_EXACT_FLOAT = 2.0**53


def json_table(data: Array, starts: Array, ends: Array) -> pa.Table | None:
    """The records `data[starts[i]:ends[i]]`, with null for a field that one lacks, if `parse_json` is sure to agree.

    The types come from a sample and the rest must fit them, so no string turns into a date and nothing is nested
    too deep. A whole number among fractions becomes a float.
    """
    # Between braces no record can run on into the next, so if the count is right, each row is one record.
    if not len(starts) or (data[starts] != ord("{")).any() or (data[ends - 1] != ord("}")).any():
        return None
    step = max(len(starts) // _RECORDS_SAMPLED, (ends[-1] - starts[0]) // _BYTES_SAMPLED, 1)
    try:
        sample = [parse_json(str(data[starts[i] : ends[i]].data, "utf-8")) for i in range(0, len(starts), step)]
        schema = pa.schema(list(pa.infer_type(sample)))
        text = _with_blank_gaps(data, starts, ends)
        table = pyarrow.json.read_json(
            pa.BufferReader(pa.py_buffer(text)),
            pyarrow.json.ReadOptions(use_threads=False, block_size=len(text)),
            pyarrow.json.ParseOptions(explicit_schema=schema, unexpected_field_behavior="error"),
        )
        # Only an escape can make invalid UTF-8 of valid, and checking takes as long as parsing.
        table.validate(full=bool((text[np.flatnonzero(text == ord("\\")) + 1] == ord("u")).any()))
    except (ValueError, TypeError, OverflowError, pa.ArrowException):
        return None
    # Arrow takes more words for infinity than JSON's writers do, and rounds long whole numbers.
    floats = (array.drop_null().to_numpy() for array in nested_arrays(table) if pa.types.is_floating(array.type))
    is_exact = all((np.abs(values) < _LARGEST_EXACT_FLOAT).all() for values in floats)
    return table if is_exact and len(table) == len(starts) else None


def nested_arrays(table: pa.Table) -> Iterator[pa.Array]:
    """The columns, and all the arrays within their structs and lists."""
    arrays = [chunk for column in table.columns for chunk in column.chunks]
    while arrays:
        yield (array := arrays.pop())
        if pa.types.is_struct(array.type):
            arrays += array.flatten()
        elif pa.types.is_list(array.type):
            arrays.append(array.flatten())


def _with_blank_gaps(data: Array, starts: Array, ends: Array) -> Array:
    """A copy of the records, with line ends for all that lies between them, such as commas, and after the last."""
    text = np.append(data[starts[0] : ends[-1]], np.uint8(ord("\n")))
    gaps = starts[1:] - ends[:-1]
    text[np.repeat(starts[1:] - starts[0] - gaps.cumsum(), gaps) + np.arange(gaps.sum())] = ord("\n")
    return text
