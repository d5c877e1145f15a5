"""Input that comes as a stream of Arrow tables: Hugging Face datasets, data frames, Arrow files, CSV and TSV."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from snugbatch.core.digests import digest_bytes
from snugbatch.core.problems import Problem, Problems
from snugbatch.core.types import Array
from snugbatch.inputs.blocks import ArrowBlock
from snugbatch.inputs.compression import UnreadableError
from snugbatch.inputs.decoding import TextStream
from snugbatch.inputs.delimited import Header, rows_below
from snugbatch.inputs.files import InputFile
from snugbatch.inputs.sources import Cutting, Part, Source

_CELL_OVERHEAD = 64  # Bytes that a Python string takes beyond its text.


@dataclass(frozen=True, eq=False)
class ArrowPart(Part):
    """Carries its rows in Arrow's stream format, and the problems that were met in making them."""

    payload: bytes
    lines: Array
    line_count: int
    problems: tuple[Problem, ...] = ()

    @classmethod
    def of(cls, file: InputFile, table: pa.Table, fault: str | None = None) -> "ArrowPart":
        table = table.replace_schema_metadata().combine_chunks()
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, table.schema) as writer:
            writer.write_table(table)
        payload, rows = sink.getvalue().to_pybytes(), len(table)
        problems = () if fault is None else (Problem(file.name, rows + 1, fault),)
        return cls(file, len(payload), payload, np.arange(1, rows + 1), rows, problems)

    def digest(self) -> str:
        notes = (self.line_count, [(problem.line, problem.message) for problem in self.problems])
        return digest_bytes(b"arrow", repr(notes).encode(), self.lines, self.payload)

    def read(self, problems: Problems) -> ArrowBlock:
        problems.extend(self.problems)
        return ArrowBlock(self.file, self.lines, self.line_count, pa.ipc.open_stream(self.payload).read_all())


def parts_of_tables(file: InputFile, tables: Iterable[Any], cutting: Cutting) -> Iterator[ArrowPart]:
    """Cuts tables or record batches of any size anew. They may end in an `UnreadableError`."""
    held: list[pa.Table] = []
    held_bytes, is_first, fault = 0, True, None
    try:
        for piece in _in_pieces(tables, max(cutting.part_bytes // 8, 1)):
            held.append(piece)
            held_bytes += piece.nbytes
            if held_bytes >= cutting.part_bytes and (rows := sum(map(len, held)) // cutting.group * cutting.group):
                table = pa.concat_tables(held)
                yield ArrowPart.of(file, table[:rows])
                held, held_bytes, is_first = [table[rows:]], table[rows:].nbytes, False
    except UnreadableError as error:
        fault = str(error)
    if any(map(len, held)) or fault or is_first:
        yield ArrowPart.of(file, pa.concat_tables(held) if held else pa.table({}), fault)


def sized_as_shares(parts: Iterable[ArrowPart], rows: int, size: int) -> Iterator[ArrowPart]:
    """Gives each part of a file of `rows` rows its share of the file's `size`."""
    done = counted = 0
    for part in parts:
        done += part.line_count
        reached = size if part.problems or done >= rows else size * done // rows
        yield replace(part, size=reached - counted)
        counted = reached


class TablesSource(Source):
    def __init__(self, file: InputFile, cutting: Cutting, tables: Iterable[Any]) -> None:
        super().__init__(file, cutting)
        self._tables = tables

    def parts(self) -> Iterator[ArrowPart]:
        return parts_of_tables(self.file, self._tables, self.cutting)


class DelimitedSource(Source):
    """CSV or TSV. `header` is None for a file without a row."""

    def __init__(self, file: InputFile, cutting: Cutting, stream: TextStream, header: Header | None) -> None:
        super().__init__(file, cutting)
        self._stream = stream
        self._header = header

    def parts(self) -> Iterator[ArrowPart]:
        rows: list[tuple[int, list[str]]] = []
        problems = Problems()
        held = lines_before = counted = 0
        for line, cells in rows_below(self._stream, self._header, self.file.name, problems):
            if held >= self.cutting.part_bytes and len(rows) % self.cutting.group == 0:
                yield self._part(rows, problems, lines_before, self._stream.raw.position - counted)
                held, lines_before, counted = 0, rows[-1][0], self._stream.raw.position
                rows.clear()
                problems.clear()
            rows.append((line, cells))
            held += sum(map(len, cells)) + _CELL_OVERHEAD * len(cells)
        yield self._part(rows, problems, lines_before, (self.size or 0) - counted)

    def _part(self, rows: list[tuple[int, list[str]]], problems: Problems, lines_before: int, size: int) -> ArrowPart:
        names = self._header.names if self._header else ()
        places = {name: names.index(name) for name in names if name}
        table = pa.table(
            {name: pa.array([cells[i] for _, cells in rows], pa.large_string()) for name, i in places.items()}
        )
        lines = np.array([line for line, _ in rows], np.int64) - lines_before
        return replace(
            ArrowPart.of(self.file, table),
            size=size,
            lines=lines,
            line_count=int(lines.max(initial=0)),
            problems=tuple(problem.shifted(-lines_before) for problem in problems),
        )


def _in_pieces(tables: Iterable[Any], piece_bytes: int) -> Iterator[pa.Table]:
    for each in tables:
        table = pa.Table.from_batches([each]) if isinstance(each, pa.RecordBatch) else each
        step = max(len(table) * piece_bytes // max(table.nbytes, 1), 1)
        for start in range(0, len(table), step):
            yield table.slice(start, step)
