"""JSON records as an Arrow table, which makes no Python object of any of them."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise, starmap

import numpy as np
import pyarrow as pa
import pyarrow.json

from snugbatch.core.types import Array
from snugbatch.inputs.blocks import JsonBlock
from snugbatch.inputs.jsontext import parse_json

_SLICE_BYTES = 1 << 20
_RECORDS_SAMPLED = 16
_LARGEST_EXACT_FLOAT = 2.0**53


def json_slices(block: JsonBlock) -> Iterator[JsonBlock]:
    """The block in at least one slice, each of about a mebibyte."""
    firsts = np.flatnonzero(np.diff(block.starts // _SLICE_BYTES)) + 1
    for some in starmap(slice, pairwise([0, *firsts, len(block)])):
        yield replace(block, lines=block.lines[some], starts=block.starts[some], ends=block.ends[some])


def json_table(block: JsonBlock) -> pa.Table | None:
    """The records, with null for a field that one lacks. None unless `parse_json` would agree.

    The types come from a sample and the rest must fit them, so no string turns into a date and nothing is nested
    too deep. A whole number among fractions becomes a float.
    """
    starts, ends = block.starts, block.ends
    # Between braces no record can run on into the next, so if the count is right, each row is one record.
    if not len(block) or (block.data[starts] != ord("{")).any() or (block.data[ends - 1] != ord("}")).any():
        return None
    try:
        sample = [parse_json(block.text(i)) for i in range(0, len(block), -(-len(block) // _RECORDS_SAMPLED))]
        schema = pa.schema(list(pa.infer_type(sample)))
        text = _with_blank_gaps(block.data, starts, ends)
        table = pyarrow.json.read_json(
            pa.BufferReader(pa.py_buffer(text)),
            pyarrow.json.ReadOptions(use_threads=False, block_size=len(text)),
            pyarrow.json.ParseOptions(explicit_schema=schema, unexpected_field_behavior="error"),
        )
        table.validate(full=True)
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
