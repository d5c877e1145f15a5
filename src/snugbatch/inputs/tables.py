"""Rows with named fields, from CSV, TSV, JSON Lines, a JSON array or Parquet, as Python dicts."""

from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from snugbatch.core.problems import Problems, quote
from snugbatch.core.types import StrPath
from snugbatch.inputs.decoding import TextStream
from snugbatch.inputs.delimited import rows_below
from snugbatch.inputs.files import InputFile
from snugbatch.inputs.formats import is_delimited
from snugbatch.inputs.headers import find_header
from snugbatch.inputs.names import find_field, list_fields
from snugbatch.inputs.text import Lines

_PART_BYTES = 1 << 20


def read_rows(
    path: StrPath, problems: Problems, *, wanted: Collection[str], encoding: str | None = None
) -> Iterator[tuple[int, dict[str, Any]]]:
    """Stream (line, row). A row that cannot be read is a problem instead.

    `wanted` are the fields that the caller can use. They mark the header where a title stands above it, and a row has
    them in this spelling whatever the file's case. A header with none of them is a problem; which of them a row must
    have is for the caller to say.
    """
    stream = TextStream(Path(path), encoding)
    if is_delimited(stream):
        return _table_rows(stream, str(path), wanted, problems)
    return _record_rows(InputFile(Path(path), str(path)), encoding, wanted, problems)


def _table_rows(
    stream: TextStream, name: str, wanted: Collection[str], problems: Problems
) -> Iterator[tuple[int, dict[str, Any]]]:
    header = find_header(stream, wanted)
    names = _respelled(header.names, wanted) if header else []
    if header and wanted and not set(names).intersection(wanted):
        # The true header may be a line above that could not be decoded.
        next(number for number, _ in Lines.of(stream, name, problems) if number >= header.line)
        message = f"no column is called {' or '.join(map(quote, wanted))} (found: {list_fields(header.names)})"
        problems.error(name, header.line, f"{message}; start the file with a row that names the columns")
        return
    columns = {column: names.index(column) for column in names if column}
    for line, cells in rows_below(stream, header, name, problems):
        yield line, {column: cells[i] for column, i in columns.items()}


def _record_rows(
    file: InputFile, encoding: str | None, wanted: Collection[str], problems: Problems
) -> Iterator[tuple[int, dict[str, Any]]]:
    from snugbatch.inputs.opening import open_file  # Loads Arrow and Numba, which a table does without.
    from snugbatch.inputs.sources import Cutting

    lines_before = 0
    for part in open_file(file, Cutting(_PART_BYTES, group=1), encoding=encoding).parts():
        found = Problems()
        block = part.read(found)
        for line, record in block.records(found):
            if isinstance(record, dict):
                yield lines_before + line, dict(zip(_respelled(record, wanted), record.values(), strict=True))
            else:
                found.error(file.name, line, f'{quote(record)} has no fields; write it as {{"name": value, ...}}')
        problems.extend(problem.shifted(lines_before) for problem in sorted(found, key=lambda each: each.line or 0))
        lines_before += block.line_count


def _respelled(names: Collection[str], wanted: Collection[str]) -> list[str]:
    spellings = {find_field(names, field): field for field in wanted if field not in names}
    return [name if name in wanted else spellings.get(name, name) for name in names]
