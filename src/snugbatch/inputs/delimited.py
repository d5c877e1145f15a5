"""CSV and TSV: finding a table's delimiter and header, and reading its rows.

A cell counts as quoted only if the quotes enclose all of it. The `csv` module reads the lines that keep to that, and a
pattern those that it refuses: with a stray quote or CR, with a cell that goes on below, or with a very long cell.
"""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, islice, tee
from pathlib import Path

import numpy as np
import pyarrow as pa

from snugbatch.core import limits
from snugbatch.core.columns import to_arrow
from snugbatch.core.digests import digest_bytes, digest_json
from snugbatch.core.findings import Findings
from snugbatch.core.problems import DataError, Problem, Problems, count, quote
from snugbatch.core.types import Array
from snugbatch.inputs.arrow_rows import Columns
from snugbatch.inputs.blocks import Block
from snugbatch.inputs.records import folded, list_keys
from snugbatch.inputs.sources import Chunk, Source
from snugbatch.inputs.text import read_stretches

Line = tuple[int, str]

_DELIMITERS = {"\t": "tab", ",": "comma", ";": "semicolon", "|": "bar"}
_LINES_JUDGED, _CHARACTERS_JUDGED, _TITLE_ROWS = 60, 1 << 18, 5
# Bytes that a cell, and a line that is held, take in memory beyond their text.
_CELL_OVERHEAD, _LINE_OVERHEAD = 64, 256
# Quotes that no program would have put round a cell of TSV, as in "Yes." or "Tea?""Yes."
_TYPED_QUOTES = re.compile(r'(?:^|\t)"[^"\t]++(?:(?<=[.?!])""[^"\t]++)?"(?:\t|$)')


@dataclass(frozen=True)
class _Syntax:
    delimiter: str
    quotes: bool
    #: Whether a space follows each delimiter.
    padded: bool = False

    def rows(self, lines: Iterable[Line], width: int) -> Iterator[tuple[int, str, list[str] | None]]:
        """Give each row's line, that line's text, and the cells. They are `None` if a quote is never closed."""
        (lines,) = tee(lines, 1)
        fed: list[str] = []
        reader = csv.reader(
            iter(fed.pop, None),
            delimiter=self.delimiter,
            quoting=csv.QUOTE_MINIMAL if self.quotes else csv.QUOTE_NONE,
            skipinitialspace=self.padded,
            strict=True,
        )
        for number, text in lines:
            if '"' not in text and not self.padded:
                yield number, text, text.split(self.delimiter)
                continue
            fed.append(text)
            try:
                yield number, text, next(reader)
            except IndexError:  # The reader asks for another line.
                yield number, text, self._open_row(number, text, lines, width)
            except csv.Error:
                is_open = self.quotes and not self._cell.findall(f'{text}\n"{self.delimiter}')[-1][1]
                yield number, text, self._open_row(number, text, lines, width) if is_open else self._cells(text)

    def _open_row(self, number: int, text: str, lines: Iterator[Line], width: int) -> list[str] | None:
        """An open quote takes further `lines`, unless it proves to be stray. In TSV it is then text."""
        rest, is_tsv = _until_closed(copy(lines), width), self.delimiter == "\t"
        texts = [text, *(below for _, below in rest)]
        are_rows = is_tsv and width > 1 and all(each.count("\t") == width - 1 for each in texts)
        found = self._cell.findall("\n".join(texts) + self.delimiter)
        if not rest or are_rows or any("\n" in bare for _, bare in found):
            return self._cells(text) if is_tsv else None
        *_, (last, _) = islice(lines, len(rest))
        # A gap is an undecodable line, which has been reported, and takes its row with it.
        return _unquoted(found) if last - number == len(rest) else []

    def _cells(self, text: str) -> list[str]:
        return _unquoted(self._cell.findall(text + self.delimiter)) if self.quotes else text.split(self.delimiter)

    @cached_property
    def _cell(self) -> re.Pattern[str]:
        """Finds a cell's text within its quotes, or else its bare text."""
        start, end = " *+" if self.padded else "", re.escape(self.delimiter)
        return re.compile(rf'{start}(?:"((?:[^"]++|"")*+)" *|([^{end}]*)){end}')


def _unquoted(found: Iterable[tuple[str, str]]) -> list[str]:
    return [bare or quoted.replace('""', '"') for quoted, bare in found]


def _until_closed(lines: Iterable[Line], width: int) -> list[Line]:
    """The lines up to the one that closes an open quote and opens no other; none if no line does."""
    taken, size, reopened = [], 0, 0
    for line in lines:
        taken.append(line)
        if '"' in (text := line[1]):
            if text.count('"') % 2:
                return taken
            reopened += '"' in text.replace('""', "")
        size += len(text) + _LINE_OVERHEAD
        if size > limits.MAX_RECORD_BYTES or reopened > width:
            break
    return []


@dataclass(frozen=True)
class _Header:
    syntax: _Syntax
    #: 0 if the table has none, and the reader has named its columns.
    line: int
    names: list[str]


def _likeliest_header(lines: Sequence[Line], syntax: _Syntax, keys: set[str]) -> tuple[tuple[float, ...], _Header]:
    """Score how well a syntax explains a table's first lines, and find the header that it would give.

    That is the row that names most `keys` or else, the first full one: as wide as most, and not mostly blank.
    """
    rows = [(number, text, cells or [text]) for number, text, cells in syntax.rows(lines, _LINES_JUDGED)]
    widths = Counter(len(cells) for *_, cells in rows)
    width = max(widths, key=lambda width: (widths[width], width))
    is_full = [len(cells) == width and _is_filled(cells) for *_, cells in rows]
    named = [keys.intersection(map(folded, cells)) for *_, cells in rows]
    at = is_full.index(True) if any(is_full) else 0
    # Below a full row, a key is more likely a cell of data, unless it comes just once and that row may be a title.
    comes_again = any(uses > 1 for uses in Counter(chain(*named[at:])).values())
    reach = at if named[at] or comes_again else at + _TITLE_ROWS
    naming = [row for row, own in enumerate(named[: reach + 1]) if own]
    at = max(naming, key=lambda row: (len(named[row]), is_full[row]), default=at)
    number, text, names = rows[at]
    agreement = sum(len(cells) == len(names) for *_, cells in rows[at:]) / len(rows)
    is_table = len(names) > 1 and agreement > 0.3
    padded = len(names) > 1 and all(name.startswith(" ") for name in names[1:])
    if padded:
        syntax = replace(syntax, padded=True)
        names = next(syntax.rows([(number, text)], width))[2] or names
    # Commas may come evenly in any text; tabs do not.
    score = len(named[at]), is_table, is_table and syntax.delimiter == "\t", agreement
    return score, _Header(syntax, number, [name.strip() for name in names])


def _is_filled(cells: Sequence[str]) -> bool:
    """A title that a spreadsheet has padded is not. A data frame's index, which comes first, may have no name."""
    filled = [bool(cell.strip()) for cell in cells]
    return 2 * sum(filled) > len(cells) or filled == [False, True]


class TableSource(Source):
    """Blank rows and repeats of the header are passed over. A third column with no name of its own is "__3"."""

    def chunks(self) -> Iterator[Chunk]:
        self.found, problems = Findings(), Problems()
        header = self._find_header()
        self._delimiter = header.syntax.delimiter
        keys, size_left = self._keys(header), self.size or 0
        lines: list[int] = []
        cells: list[str] = []
        before = size = 0
        most_bytes, group, overhead = self.reading.shard_bytes, self.reading.group, _CELL_OVERHEAD * len(keys)
        for number, row, length in self._records(header, problems):
            if size + overhead * len(lines) >= most_bytes and not len(lines) % group:
                due = [problem for problem in problems if (problem.line or 0) < number]
                problems[:] = [problem for problem in problems if (problem.line or 0) >= number]
                yield self._chunk(min(size, size_left), keys, cells, lines, due, before)
                before, size_left, size, lines, cells = number - 1, max(size_left - size, 0), 0, [], []
            lines.append(number)
            cells += row
            size += length
        yield self._chunk(size_left, keys, cells, lines, problems, before)

    def _chunk(
        self, size: int, keys: list[str], cells: list[str], lines: list[int], problems: list[Problem], before: int
    ) -> Chunk:
        table = pa.Table.from_arrays([to_arrow(cells[place :: len(keys)]) for place in range(len(keys))], keys)
        columns = Columns(table, untyped=True, delimiter=self._delimiter)
        shifted = [problem.shifted(-before) for problem in problems]
        return _TableChunk(self.file, size, columns, np.array(lines, np.int64) - before, shifted, lines_before=before)

    @property
    def _path(self) -> str:
        assert self.file.location is not None
        return self.file.location

    @property
    def _is_named_csv(self) -> bool:
        return ".csv" in map(str.lower, Path(self._path).suffixes)

    def _lines(self, name: str, problems: Problems) -> Iterator[Line]:
        stretches = read_stretches(self._path, name, problems, encoding=self.reading.encoding)
        return chain.from_iterable(enumerate(text[:-1].decode().split("\n"), first) for first, text in stretches)

    def _find_header(self) -> _Header:
        problems = Problems()
        filled = (line for line in self._lines(self._path, problems) if line[1].strip(" \t\r,;|"))
        lines = [(number, text[:_CHARACTERS_JUDGED]) for number, text in islice(filled, _LINES_JUDGED)]
        usual = "," if self._is_named_csv else "\t"
        delimiters = self.reading.delimiter or dict.fromkeys([usual, *_DELIMITERS])
        syntaxes = [_Syntax(each, self.reading.quotes is not False) for each in delimiters]
        if not lines:
            return _Header(syntaxes[0], 0, [])
        keys = set(map(folded, self.reading.keys))
        _, header = max((_likeliest_header(lines, syntax, keys) for syntax in syntaxes), key=lambda scored: scored[0])
        try:
            names = self.reading.name_columns(header.names) if self.reading.name_columns else None
        except ValueError as error:
            problems.error(self._path, header.line, str(error))  # The true header may be among the undecodable lines.
            raise DataError(problems=problems) from None
        return header if names is None else replace(header, line=0, names=list(names))

    def _keys(self, header: _Header) -> list[str]:
        keys: dict[str, None] = {}
        for number, name in enumerate(header.names, 1):
            if name in keys:
                self._warn(header.line, f"two columns are called {quote(name)}, and the first is read; rename one")
            keys[name if name and name not in keys else f"__{number}"] = None
        return list(keys)

    def _records(self, header: _Header, problems: Problems) -> Iterator[tuple[int, list[str], int]]:
        """Give each sound row's line, a cell for each column, and its length."""
        width, syntax, lines = len(header.names), header.syntax, self._lines(self.file.name, problems)
        repeated = header.names if header.line and width > 1 else None
        is_tsv = syntax.delimiter == "\t" and (width > 1 or not self._is_named_csv)
        doubts_quotes = is_tsv and self.reading.quotes is None
        rows = bad_rows = typed_rows = first_typed = 0
        for number, text, cells in syntax.rows(lines, width):
            if number <= header.line:
                if number < header.line and 1 < width <= sum(map(bool, cells or ())):
                    self._warn(number, f"{quote(text)} is above the header, and is not read; move or remove it")
                continue
            joined = "".join(cells) if cells is not None else text
            if not joined or joined.isspace() or (repeated and cells == repeated):
                continue
            rows += 1
            if doubts_quotes and '"' in text and _TYPED_QUOTES.search(text):
                typed_rows, first_typed = typed_rows + 1, first_typed or number
            try:
                yield number, cells if cells and len(cells) == width else _fitted(cells, text, header), len(joined)
            except ValueError as error:
                problems.error(self.file.name, number, str(error))
                if (bad_rows := bad_rows + 1) > max(limits.MAX_BAD_ROWS, limits.MAX_BAD_ROW_SHARE * rows):
                    raise self._too_many(bad_rows, rows, problems) from None
        if 0 < 2 * typed_rows <= rows:  # Where most rows have such quotes, a program put them after all.
            taken = f"took the quotes off cells in {count(typed_rows, 'row')}, as a spreadsheet would"
            fix = 'to keep them, write "Yes" as """Yes""" or, for pairs, pass quotes=False (--no-quotes)'
            self._warn(first_typed, f"{taken}; {fix}")

    def _too_many(self, bad_rows: int, rows: int, problems: Problems) -> DataError:
        summary = (
            f"{bad_rows:,} of the first {rows:,} rows of {self._path} fail like this, so it is not the table that it"
            " seems to be, and skipping bad rows would not help. Save it again with a program that quotes its cells."
        )
        return DataError(summary, [replace(problem, file=self._path) for problem in problems])

    def _warn(self, line: int, message: str) -> None:
        self.found.problems.warning(self.file.name, line, message)


def _fitted(cells: list[str] | None, text: str, header: _Header) -> list[str]:
    """Bring a row to the header's width where that is safe. Otherwise a `ValueError` says what is wrong."""
    width, delimiter = len(header.names), _DELIMITERS[header.syntax.delimiter]
    if cells is None:
        raise ValueError('a quote opens a cell and never closes it; close it, and write a " within as ""')
    if width == 1:  # Nothing needed quotes, as far as its writer knew.
        return [header.syntax.delimiter.join(cells)]
    if not any(header.names[len(cells) :]) and not "".join(cells[width:]).strip():
        return cells[:width] + [""] * (width - len(cells))
    rule = f"the header has {width} ({list_keys(header.names)})" if header.line else f"a row should have {width}"
    fix = f"put quotes round each cell that holds a {delimiter}" if len(cells) > width else "add what is missing"
    raise ValueError(f"{quote(text)} has {count(len(cells), 'cell')}, but {rule}, parted by {delimiter}s; {fix}")


@dataclass(frozen=True, eq=False)
class _TableChunk(Chunk):
    content: Columns
    lines: Array
    problems: Sequence[Problem]

    def digest(self) -> str:
        table, faults = self.content.rows, [(problem.line, problem.message) for problem in self.problems]
        about = digest_json([table.column_names, len(self.lines), faults])
        buffers = (buffer for column in table.columns for buffer in column.chunk(0).buffers() if buffer)
        return digest_bytes((about + self.content.delimiter).encode(), self.lines, *buffers)

    def read(self) -> Block:
        return Block(self.content, self.files, self.lines, int(self.lines.max(initial=0)), self.problems)
