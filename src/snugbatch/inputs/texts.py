"""The text of any block."""

from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa

from snugbatch.core import limits
from snugbatch.core.problems import Problems, quote
from snugbatch.core.types import Array
from snugbatch.inputs.arrow_values import record_mender
from snugbatch.inputs.blocks import ArrowBlock, Block, JsonBlock, TextBlock, bytes_and_offsets, keys_of_table
from snugbatch.inputs.json_tables import nested_arrays
from snugbatch.inputs.names import find_field, list_fields
from snugbatch.inputs.spans import invalid_utf8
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
    lines, columns = [], []
    for records, _, column in _columns(block, wanted, unless=()):
        is_whole = column is not None and not column.null_count
        found, column = (records.lines, column) if is_whole else _one_by_one(records, wanted, problems)
        lines.append(found)
        columns.append(column)
    return TextBlock(block.file, np.concatenate(lines), block.line_count, *_joined(columns))


def plain_texts(
    block: Block, field: str, *, unless: Collection[str] = (), keys: list[tuple[str, Array]] | None = None
) -> tuple[TextBlock, Array]:
    """The texts that can be had without Python objects, and their records' numbers. The rest is the caller's to read.

    Each is not empty, and its record has none of the fields `unless`. The keys that are met on the way are added to
    `keys`, each with the numbers of records that have it.
    """
    columns, first = [], 0
    for records, table, column in _columns(block, field, unless):
        columns.append(column or pa.nulls(len(records), pa.large_string()))
        if column and keys is not None:
            keys += [(key, first + rows) for key, rows in keys_of_table(table)]
        first += len(records)
    data, starts, ends = _joined(columns)
    numbers = np.flatnonzero(ends > starts)
    return TextBlock(block.file, block.lines[numbers], block.line_count, data, starts[numbers], ends[numbers]), numbers


def string_table(block: Block) -> pa.Table | None:
    """The block's records as a table with a row for each, if that is sure to hold what `records` would give."""
    if isinstance(block, JsonBlock):
        tables = [table for _, table in block.slices if table is not None]
        if len(tables) < len(block.slices) or any(table.schema != tables[0].schema for table in tables):
            return None
        table = pa.concat_tables(tables)
        # A null may as well stand for a field that the record lacks.
        return None if any(array.null_count for array in nested_arrays(table)) else table
    if not isinstance(block, ArrowBlock) or len(set(block.table.column_names)) < block.table.num_columns:
        return None
    if record_mender(block.table.schema):
        return None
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


def _columns(block: Block, field: str, unless: Collection[str]) -> Iterator[tuple[Block, Any, pa.Array | None]]:
    """The block in slices, each with its table, and its `field` if sound."""
    if isinstance(block, JsonBlock):
        for records, table in block.slices:
            yield records, table, _strings(table, field, unless) if table and field in table.column_names else None
        return
    column = _strings(block.table, field, unless) if isinstance(block, ArrowBlock) and len(block) else None
    if isinstance(block, ArrowBlock) and column is not None and not column.null_count:
        data, starts, ends = _joined([column])
        if (ends - starts).max() <= limits.MAX_RECORD_BYTES and not invalid_utf8(data, starts, ends).any():
            yield block, block.table, column
            return
    yield block, None, None


def _strings(table: pa.Table, field: str, unless: Collection[str]) -> pa.Array | None:
    names = table.column_names
    if (name := find_field(names, field)) is None or any(find_field(names, rival) for rival in unless):
        return None
    column = table.column(names.index(name))
    if not (pa.types.is_string(column.type) or pa.types.is_large_string(column.type)):
        return None
    column = column.cast(pa.large_string())
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


def _joined(columns: list[pa.Array]) -> tuple[Array, Array, Array]:
    """The bytes of all the strings, and where each starts and ends."""
    data, offsets = bytes_and_offsets(columns[0] if len(columns) == 1 else pa.concat_arrays(columns))
    return data, offsets[:-1], offsets[1:]


def _one_by_one(block: Block, wanted: str, problems: Problems) -> tuple[Array, pa.Array]:
    lines, encoded = [], []
    for line, record in block.records(problems):
        try:
            encoded.append(utf8_of(_text_in(record, wanted)))
            lines.append(line)
        except NoTextError as error:
            problems.error(block.file.name, line, str(error))
    return np.array(lines, np.int64), pa.array(encoded, pa.large_binary()).view(pa.large_string())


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
