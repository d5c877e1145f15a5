"""Records that come as Arrow tables, and cutting a stream of tables into chunks."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from snugbatch.core import limits
from snugbatch.core.digests import digest_bytes
from snugbatch.core.problems import BadRecordError, Problem
from snugbatch.inputs.arrow_values import needs_mending, record_mender
from snugbatch.inputs.blocks import BARE, Block, Content
from snugbatch.inputs.compression import UnreadableError
from snugbatch.inputs.files import InputFile
from snugbatch.inputs.sources import Chunk, Reading, Source
from snugbatch.inputs.text import too_long

NO_ROWS = pa.Table.from_arrays([], [])

_ROWS_AT_A_TIME = 256
_PIECES_A_CHUNK = 8


@dataclass(frozen=True)
class Columns(Content):
    """A table that is known to be sound."""

    rows: pa.Table
    untyped: bool = False
    delimiter: str = ""

    def table(self) -> pa.Table | None:
        return self.rows

    def values(self) -> Iterable[Any]:
        values: list[Any] = (self.rows[BARE] if self.rows.column_names == [BARE] else self.rows).to_pylist()
        return values


class ArrowRows(Columns):
    """A table from outside, which may be invalid, too large or in need of mending."""

    def table(self) -> pa.Table | None:
        names = self.rows.column_names
        try:
            self.rows.validate(full=True)
            table = pa.Table.from_arrays(list(map(_readable, self.rows.schema, self.rows.columns)), names)
        except pa.ArrowException:
            return None
        return table if len(set(names)) == len(names) and _is_within_limit(table) else None

    def values(self) -> Iterator[Any]:
        for start in range(0, len(self.rows), _ROWS_AT_A_TIME):
            yield from _mended(self.rows[start : start + _ROWS_AT_A_TIME])


def opaque(column: pa.ChunkedArray) -> pa.Array:
    """Only the column's nulls, so that whoever wants its values must ask for the records."""
    validity = column.is_valid().combine_chunks().buffers()[1] if column.null_count else None
    return pa.Array.from_buffers(pa.struct([]), len(column), [validity], children=[])


def block_of_rows(file: InputFile, table: pa.Table, line_count: int, fault: str | None) -> Block:
    """`fault` says why no row follows the table's last."""
    problems = [Problem(file.name, len(table) + 1, fault)] if fault else []
    return Block(ArrowRows(table), [file], np.arange(1, len(table) + 1), line_count, problems)


@dataclass(frozen=True, eq=False)
class ArrowChunk(Chunk):
    #: Its rows in Arrow's stream format. A pickled slice would take its whole table along.
    payload: pa.Buffer
    rows: int
    fault: str | None

    @classmethod
    def of(cls, file: InputFile, table: pa.Table, fault: str | None = None) -> "ArrowChunk":
        table = table.replace_schema_metadata().combine_chunks()
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, table.schema) as writer:
            writer.write_table(table)
        payload = sink.getvalue()
        return cls(file, payload.size, payload, len(table), fault)

    def digest(self) -> str:
        return digest_bytes(f"arrow {self.fault}".encode(), self.payload)

    def read(self) -> Block:
        return block_of_rows(self.file, pa.ipc.open_stream(self.payload).read_all(), self.rows, self.fault)


def cut_tables(file: InputFile, tables: Iterable[Any], reading: Reading) -> Iterator[ArrowChunk]:
    """Cut tables or record batches of any size anew. They may end in an `UnreadableError`."""
    held: list[pa.Table] = []
    held_bytes, is_first, fault = 0, True, None
    try:
        for piece in _in_pieces(tables, max(reading.shard_bytes // _PIECES_A_CHUNK, 1)):
            held.append(piece)
            held_bytes += piece.nbytes
            if held_bytes >= reading.shard_bytes and (rows := sum(map(len, held)) // reading.group * reading.group):
                table = pa.concat_tables(held)
                yield ArrowChunk.of(file, table[:rows])
                held, held_bytes, is_first = [table[rows:]], table[rows:].nbytes, False
    except UnreadableError as error:
        fault = str(error)
    if any(map(len, held)) or fault or is_first:
        yield ArrowChunk.of(file, pa.concat_tables(held) if held else NO_ROWS, fault)


def sized_as_shares(chunks: Iterable[ArrowChunk], rows: int, size: int) -> Iterator[ArrowChunk]:
    """Give each chunk of a file of `rows` rows its share of the file's `size`."""
    done = counted = 0
    for chunk in chunks:
        done += chunk.rows
        reached = size if chunk.fault or done >= rows else size * done // rows
        yield replace(chunk, size=reached - counted)
        counted = reached


class TablesSource(Source):
    """Tables or record batches from Python."""

    def __init__(self, file: InputFile, reading: Reading, tables: Iterable[Any]) -> None:
        super().__init__(file, reading)
        self._tables = tables
        self.repeatable = not isinstance(tables, pa.RecordBatchReader)

    def chunks(self) -> Iterator[Chunk]:
        return cut_tables(self.file, self._tables, self.reading)


def _readable(field: pa.Field, column: pa.ChunkedArray) -> Any:
    if needs_mending(field) or isinstance(field.type, pa.BaseExtensionType):
        return opaque(column)
    if pa.types.is_dictionary(field.type):
        return column.cast(field.type.value_type)
    return column


def _is_within_limit(table: pa.Table) -> bool:
    """Whether each row is."""
    if table.get_total_buffer_size() <= limits.MAX_RECORD_BYTES or table.nbytes <= limits.MAX_RECORD_BYTES:
        return True
    half = len(table) // 2
    return half > 0 and _is_within_limit(table[:half]) and _is_within_limit(table[half:])


def _mended(table: pa.Table) -> list[Any]:
    fault = too_long("row")
    try:
        if _is_within_limit(table):
            rows = table.to_pylist()
            if mend := record_mender(table.schema):
                rows = map(mend, rows)
            return [row[BARE] for row in rows] if table.column_names == [BARE] else list(rows)
    except (ValueError, OverflowError) as error:
        fault = f"a cell cannot be read ({error}); mend the row"
    if len(table) == 1:
        return [BadRecordError(fault)]
    return [row for start in range(len(table)) for row in _mended(table[start : start + 1])]


def _in_pieces(tables: Iterable[Any], piece_bytes: int) -> Iterator[pa.Table]:
    for each in tables:
        table = pa.Table.from_batches([each]) if isinstance(each, pa.RecordBatch) else each
        step = max(len(table) * piece_bytes // max(table.nbytes, 1), 1)
        for start in range(0, len(table), step):
            yield table.slice(start, step)
