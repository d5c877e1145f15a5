"""Input that comes as a stream of Arrow tables: Hugging Face datasets, data frames, Arrow files, CSV and TSV."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from snugbatch.core.digests import digest_bytes
from snugbatch.core.problems import Problem, Problems
from snugbatch.core.types import Array
from snugbatch.inputs.blocks import ArrowBlock
from snugbatch.inputs.compression import UnreadableError
from snugbatch.inputs.decoding import TextStream
from snugbatch.inputs.delimited import CELL_OVERHEAD, Rows, TableReader
from snugbatch.inputs.files import InputFile
from snugbatch.inputs.headers import Header
from snugbatch.inputs.quotes import QuotedCells
from snugbatch.inputs.sources import Cutting, Part, Source


@dataclass(frozen=True, eq=False)
class ArrowPart(Part):
    """Carries its rows in Arrow's stream format, and the problems that were met in making them."""

    payload: bytes
    lines: Array
    line_count: int
    problems: tuple[Problem, ...] = ()
    #: Warnings that are left out of the digest, as format 1 fixed the digests of parts without them.
    notices: tuple[Problem, ...] = ()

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
        problems.extend(self.problems + self.notices)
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

    def __init__(
        self, file: InputFile, cutting: Cutting, stream: TextStream, header: Header | None, *, warns: bool = True
    ) -> None:
        super().__init__(file, cutting)
        self._stream, self._header, self._warns = stream, header, warns
        #: Complete once all parts are made. The last part then has their warning, if this source `warns`.
        self.quoted = QuotedCells()

    def parts(self) -> Iterator[ArrowPart]:
        reader = TableReader(self._stream, self._header, self.file.name)
        self.quoted = reader.quoted
        held: list[Rows] = []
        held_size = lines_before = counted = 0
        for lines, table in reader.tables():
            sizes = np.sum([pc.utf8_length(column).to_numpy() + CELL_OVERHEAD for column in table.columns], axis=0)
            while (cut := self._first_cut(held_size, sum(len(each) for each, _ in held), sizes)) < len(lines):
                part = self._part([*held, (lines[:cut], table[:cut])], reader.problems(lines[cut]), lines_before)
                yield replace(part, size=self._stream.raw.position - counted)
                lines, table, sizes = lines[cut:], table[cut:], sizes[cut:]
                held, held_size, counted = [], 0, self._stream.raw.position
                lines_before += part.line_count
            held.append((lines, table))
            held_size += sizes.sum()
        last = self._part(held, reader.problems(), lines_before)
        yield replace(last, size=(self.size or 0) - counted, notices=self._notices())

    def _notices(self) -> tuple[Problem, ...]:
        message = self._warns and self.quoted.warning()
        return (Problem(self.file.name, None, message, "warning"),) if message else ()

    def _first_cut(self, held_size: int, held_rows: int, sizes: Array) -> int:
        """How many further rows fill the part and end a group."""
        rows = int(np.searchsorted(np.cumsum(sizes) - sizes, self.cutting.part_bytes - held_size))
        return rows + -(held_rows + rows) % self.cutting.group

    def _part(self, held: list[Rows], problems: list[Problem], lines_before: int) -> ArrowPart:
        names, nothing = self._header.names if self._header else (), pa.array([], pa.large_string())
        chunks = {name: [chunk for _, table in held for chunk in table[names.index(name)].chunks] for name in names}
        # A copy, as a slice would bring its neighbours' bytes into the padding, and so into the digest.
        table = pa.table({name: pa.concat_arrays([nothing, *chunks[name]]) for name in names if name})
        part = ArrowPart.of(self.file, table)
        lines = np.concatenate([np.zeros(0, np.int64), *(lines for lines, _ in held)]) - lines_before
        shifted = tuple(problem.shifted(-lines_before) for problem in problems)
        return replace(part, lines=lines, line_count=int(lines.max(initial=0)), problems=shifted)


def _in_pieces(tables: Iterable[Any], piece_bytes: int) -> Iterator[pa.Table]:
    for each in tables:
        table = pa.Table.from_batches([each]) if isinstance(each, pa.RecordBatch) else each
        step = max(len(table) * piece_bytes // max(table.nbytes, 1), 1)
        for start in range(0, len(table), step):
            yield table.slice(start, step)
