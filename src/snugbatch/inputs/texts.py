"""The text of any block."""

from collections.abc import Collection
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa

from snugbatch.core import limits
from snugbatch.core.problems import Problems, quote
from snugbatch.core.ragged import offsets_of
from snugbatch.core.types import Array
from snugbatch.inputs.blocks import BROKEN, ArrowBlock, Block, JsonBlock, TextBlock
from snugbatch.inputs.json_strings import field_strings
from snugbatch.inputs.json_tables import json_table, nested_arrays
from snugbatch.inputs.names import find_field, list_fields
from snugbatch.inputs.spans import as_array, invalid_utf8
from snugbatch.inputs.text import too_long

DEFAULT_FIELD = "text"


class NoTextError(Exception):
    """Why a record gives no text."""


def texts_of(block: Block, field: str | None, problems: Problems) -> TextBlock:
    """Each record that is a string, or its field `field` (by default "text"). Any other record is a problem.

    Empty strings are kept: whether they are a fault is for the caller to say.
    """
    if isinstance(block, TextBlock):
        return block
    wanted = DEFAULT_FIELD if field is None else field
    if isinstance(block, JsonBlock):
        return _texts_of_json(block, wanted, problems)
    if isinstance(block, ArrowBlock) and (texts := _column_as_it_is(block, wanted)) is not None:
        return texts
    lines, encoded = [], []
    for line, record in block.records(problems):
        try:
            encoded.append(utf8_of(_text_in(record, wanted)))
            lines.append(line)
        except NoTextError as error:
            problems.error(block.file.name, line, str(error))
    offsets = offsets_of(np.fromiter(map(len, encoded), np.int64, len(encoded)))
    data = as_array(b"".join(encoded))
    return TextBlock(block.file, np.array(lines, np.int64), block.line_count, data, offsets[:-1], offsets[1:])


def sure_texts(block: Block, field: str, *, unless: Collection[str] = ()) -> tuple[TextBlock, Array]:
    """The texts that can be had without Python objects, and their records' numbers. The rest is the caller's to read.

    Each is not empty, and its record has none of the lower-case fields `unless`.
    """
    data, starts, ends = as_array(b""), np.zeros(0, np.int64), np.zeros(0, np.int64)
    if isinstance(block, JsonBlock):
        out, starts, ends = field_strings(block.data, block.starts, block.ends, field, unless)
        data = as_array(out.data)
    elif isinstance(block, ArrowBlock) and not any(find_field(block.table.column_names, name) for name in unless):
        column = _column_as_it_is(block, field)
        data, starts, ends = (data, starts, ends) if column is None else (column.data, column.starts, column.ends)
    numbers = np.flatnonzero(ends > starts)
    return TextBlock(block.file, block.lines[numbers], block.line_count, data, starts[numbers], ends[numbers]), numbers


def string_table(block: Block) -> pa.Table | None:
    """The block's records as a table with a row for each, if that is sure to hold what `records` would give."""
    if isinstance(block, JsonBlock):
        table = json_table(block, 0, len(block))
        # A null may as well stand for a field that the record lacks.
        return None if table is None or any(array.null_count for array in nested_arrays(table)) else table
    if isinstance(block, ArrowBlock) and len(set(block.table.column_names)) == block.table.num_columns:
        with suppress(pa.ArrowInvalid):
            block.table.validate(full=True)
            return block.table
    return None


def utf8_of(text: str) -> bytes:
    try:
        encoded = text.encode()
    except UnicodeEncodeError as error:
        nearby = quote(text[max(error.start - 30, 0) : error.start + 20])
        raise NoTextError(
            f"{nearby} has the lone surrogate U+{ord(text[error.start]):04X}, which is half a character; remove it"
        ) from None
    if len(encoded) > limits.MAX_RECORD_BYTES:
        raise NoTextError(too_long("text"))
    return encoded


def _text_in(record: Any, wanted: str) -> str:
    value = record
    if isinstance(record, dict):
        name = wanted if wanted in record else find_field(record, wanted)
        if name is None:
            raise NoTextError(
                f"there is no field {quote(wanted)} (found: {list_fields(record)});"
                " name the one that holds the text with --field (field=)"
            )
        value = record[name]
    if isinstance(value, str):
        return value
    place = f"the field {quote(wanted)}" if isinstance(record, dict) else "the record"
    raise NoTextError(f"{place} is {quote(value)}, not a string; mend or remove the record")


def _texts_of_json(block: JsonBlock, wanted: str, problems: Problems) -> TextBlock:
    out, starts, ends = field_strings(block.data, block.starts, block.ends, wanted)
    for i in np.flatnonzero(ends < 0).tolist():
        if (record := block.parse(i, problems)) is BROKEN:
            continue
        try:
            text = utf8_of(_text_in(record, wanted))
        except NoTextError as error:
            problems.error(block.file.name, int(block.lines[i]), str(error))
        else:
            starts[i], ends[i] = block.starts[i], block.starts[i] + len(text)
            out[starts[i] : ends[i]] = as_array(text)
    keep = ends >= 0
    return TextBlock(block.file, block.lines[keep], block.line_count, as_array(out.data), starts[keep], ends[keep])


def _column_as_it_is(block: ArrowBlock, wanted: str) -> TextBlock | None:
    """None unless the column is all sound strings."""
    name = find_field(block.table.column_names, wanted)
    if name is None or not len(block):
        return None
    column = block.table.column(block.table.column_names.index(name))
    if column.null_count or not (pa.types.is_string(column.type) or pa.types.is_large_string(column.type)):
        return None
    column = column.cast(pa.large_string())
    strings = column.chunk(0) if column.num_chunks == 1 else pa.concat_arrays(column.chunks)
    _, offset_buffer, bytes_buffer = strings.buffers()
    offsets = np.frombuffer(offset_buffer, np.int64, len(strings) + 1, 8 * strings.offset).copy()
    data = as_array(bytes_buffer or b"")
    if np.diff(offsets).max() > limits.MAX_RECORD_BYTES or invalid_utf8(data, offsets[:-1], offsets[1:]).any():
        return None
    return TextBlock(block.file, block.lines, block.line_count, data, offsets[:-1], offsets[1:])
