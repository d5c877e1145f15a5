"""The rows of a CSV or TSV file below its header."""

import math
import re
from collections import Counter, deque
from collections.abc import Iterator
from functools import partial
from typing import TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from snugbatch.core.problems import Problem, Problems, count, quote
from snugbatch.core.types import Array
from snugbatch.inputs.blocks import bytes_and_offsets
from snugbatch.inputs.cells import count_quoted, next_row, ordinary_rows, split_ordinary
from snugbatch.inputs.decoding import TextStream
from snugbatch.inputs.headers import DELIMITER_NAMES, Header
from snugbatch.inputs.names import list_fields
from snugbatch.inputs.quotes import QuotedCells
from snugbatch.inputs.text import Lines

Rows: TypeAlias = tuple[Array, pa.Table]  # The line of each row, and a column of strings for each of the header's.

CELL_OVERHEAD = 64  # Bytes that a Python string takes beyond its text.
_BATCH_BYTES = 1 << 20


def rows_below(
    stream: TextStream, header: Header | None, name: str, problems: Problems
) -> Iterator[tuple[int, tuple[str, ...]]]:
    """Streams (line, cells), with a cell for each column."""
    reader = TableReader(stream, header, name)
    for lines, table in reader.tables():
        for line, cells in zip(lines.tolist(), zip(*table.to_pydict().values(), strict=True), strict=True):
            problems += reader.problems(line)
            yield line, cells
    problems += reader.problems()
    if message := reader.quoted.warning():
        problems.warning(name, reader.quoted.first_line, message)


class TableReader:
    """Reads many rows at a time. Blank rows and repeats of the header are passed over."""

    def __init__(self, stream: TextStream, header: Header | None, name: str) -> None:
        self._header, self._name, self._found = header, name, Problems()
        self._lines = Lines.of(stream, name, self._found)
        self._met_at: deque[tuple[float, Problem]] = deque()
        self.quoted = QuotedCells()

    def tables(self) -> Iterator[Rows]:
        if (header := self._header) is None:
            deque(self._lines, maxlen=0)  # Whatever kept the lines from being read is still a problem.
        else:
            self._pass_header(header)
            pattern = ordinary_rows(header.delimiter, header.names, has_quotes=header.quoted)
            yield from iter(partial(self._next_rows, header, pattern), None)
        self._note_problems(math.inf)

    def problems(self, line: float = math.inf) -> list[Problem]:
        """Hands over the problems that were met on the way to the row at `line`."""
        due = []
        while self._met_at and self._met_at[0][0] <= line:
            due.append(self._met_at.popleft()[1])
        return due

    def _next_rows(self, header: Header, pattern: re.Pattern[bytes]) -> Rows | None:
        odd, ordinary, size = {}, {}, 0
        while size < _BATCH_BYTES:
            numbers, text = self._lines.take(pattern)
            if text:
                self._note_problems(numbers.start)
                ordinary[numbers] = text
                self.quoted.of += len(numbers) * len(header.names)
                if header.delimiter == "\t" and b'"' in text:
                    self.quoted.note(numbers.start, text)
                size += len(text)
            elif (line := next(self._lines, None)) is None:
                break
            else:
                number, first = line
                cells = self._fitted(header, number, self._odd_row(number, first, header))
                self._note_problems(number)
                if cells:
                    odd[number] = cells
                    size += sum(map(len, cells)) + CELL_OVERHEAD * len(cells)
        return _merged(odd, ordinary, header) if size else None

    def _odd_row(self, number: int, first: str, header: Header) -> list[str] | None:
        if not header.quoted:
            return first.split(header.delimiter)
        cells = next_row(first, self._lines, header.delimiter, len(header.names))
        self.quoted.of += len(header.names)
        if header.delimiter == "\t" and '"' in first and self._lines.number == number:
            self.quoted.note(number, first.encode(), count_quoted(first, header.delimiter))
        return cells

    def _note_problems(self, line: float) -> None:
        if self._found:
            self._met_at += [(line, problem) for problem in self._found]
            self._found.clear()

    def _pass_header(self, header: Header) -> None:
        for number, text in self._lines if header.line else ():
            if number >= header.line:
                break
            if 1 < len(header.names) <= sum(map(bool, text.split(header.delimiter))):
                message = f"{quote(text)} is above the header, and is not read; move or remove it"
                self._found.warning(self._name, number, message)
        for twice in sorted(column for column, uses in Counter(header.names).items() if column and uses > 1):
            message = f"two columns are called {quote(twice)}, and the first is read; rename one"
            self._found.warning(self._name, header.line, message)

    def _fitted(self, header: Header, line: int, cells: list[str] | None) -> list[str]:
        """A row at the header's width, where that is safe. No cells for a row that is passed over or is a problem."""
        width = len(header.names)
        if cells is None:
            message = 'a quote opens a cell and never closes it; close it, and write a " within as ""'
            self._found.error(self._name, line, message)
        elif not any(map(str.strip, cells)) or (tuple(cells) == header.names and width > 1 and header.line):
            pass
        elif len(cells) == width:
            return cells
        elif width == 1:  # Nothing needed quotes, as far as its writer knew.
            return [header.delimiter.join(cells)]
        elif any(header.names[len(cells) :]) or any(map(str.strip, cells[width:])):
            self._found.error(self._name, line, _wrong_width(cells, header))
        else:
            return cells[:width] + [""] * (width - len(cells))
        return []


def _merged(odd: dict[int, list[str]], ordinary: dict[range, bytes], header: Header) -> Rows:
    """One table, in the file's order, of the odd rows by their line and the runs of ordinary rows between them."""
    table = split_ordinary(ordinary.values(), header.delimiter, len(header.names))
    lines = np.concatenate([np.arange(numbers.start, numbers.stop) for numbers in [range(0), *ordinary]])
    if len(lines) > len(table):
        heights = 1 + np.sum([_line_ends(column.combine_chunks()) for column in table.columns], axis=0)
        lines = lines[np.cumsum(heights) - heights]
    if odd:
        table = pa.concat_tables([table, pa.table(list(zip(*odd.values(), strict=True)), schema=table.schema)])
        lines = np.append(lines, list(odd))
        table, lines = table.take(np.argsort(lines, kind="stable")), np.sort(lines, kind="stable")
    if header.padded:
        trimmed = [pc.replace_substring_regex(column, "^ ", "", max_replacements=1) for column in table.columns]
        table = pa.table(trimmed, schema=table.schema)
    return lines, table


def _line_ends(cells: pa.Array) -> Array:
    data, offsets = bytes_and_offsets(cells)
    return np.diff(np.searchsorted(np.flatnonzero(data == ord("\n")), offsets))


def _wrong_width(cells: list[str], header: Header) -> str:
    delimiter = DELIMITER_NAMES[header.delimiter]
    fix = (
        f"put quotes round each cell that holds a {delimiter}"
        if len(cells) > len(header.names)
        else "add what is missing"
    )
    width = len(header.names)
    rule = f"the header has {width} ({list_fields(header.names)})" if header.line else f"most rows have {width}"
    row = quote(header.delimiter.join(cells))
    return f"{row} has {count(len(cells), 'cell')}, but {rule}, parted by {delimiter}s; {fix}"
