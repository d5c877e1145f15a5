"""A table of pairs: whether its first row names the columns, and what its quotes mean. Each guess is accounted for."""

import re
from dataclasses import replace
from itertools import chain, islice

from snugbatch.core.problems import DataError, Problems, count
from snugbatch.dialects.parallel.columns import NAME_THEM, SIDE_NAMES, Layout, is_header
from snugbatch.fields.findings import Findings
from snugbatch.inputs.block_records import GUESSED
from snugbatch.inputs.decoding import TextStream
from snugbatch.inputs.delimited import rows_below
from snugbatch.inputs.files import InputFile
from snugbatch.inputs.headers import Header, find_header
from snugbatch.inputs.names import list_fields
from snugbatch.inputs.quotes import QuotedCells

_ROWS_JUDGED = 50


def table_header(stream: TextStream, file: InputFile, layout: Layout, found: Findings) -> tuple[Header | None, Layout]:
    """The table's header, or numbers in its place; and the layout, with the columns to take."""
    names = [field for field in layout.fields or () if not field.isdecimal()]
    if (first := find_header(stream, names or list(chain(*SIDE_NAMES)))) is None:
        return None, layout
    header, fields = _named(replace(first, quoted=layout.quotes is not False), layout, str(file.path))
    if layout.header is None and not names:
        if header.line:
            _account_for_header(header, layout, file.name, found)
        elif not layout.fields:
            _doubt_first_pair(stream, header, file.name, found)
    return header, replace(layout, fields=fields)


def account_for_quotes(quoted: QuotedCells, name: str, found: Findings) -> None:
    if quoted.are_few:
        found.tally(GUESSED, "the quotes round a cell are not its text", name, quoted.first_line, quoted.count)
    fix = "pass quotes=False (--no-quotes) to keep them as typed, or quotes=True (--quotes) if that is right"
    if message := quoted.warning(fix):
        found.problems.warning(name, quoted.first_line, message)


def _named(header: Header, layout: Layout, path: str) -> tuple[Header, tuple[str, ...] | None]:
    names, fields = header.names, layout.fields
    while len(names) > 2 and not names[-1]:  # A spreadsheet may end each row with a delimiter.
        names = names[:-1]
    if layout.header is not False and (columns := layout.columns(names, ordered=True)):
        return header, None if columns.is_instruction else tuple(filter(None, columns[:3]))
    by_number = {str(number): name for number, name in enumerate(names, 1)}
    if set(fields).issubset(by_number) if fields else len(names) == 2:
        chosen = tuple(by_number[number] for number in fields or by_number)
        if layout.header is not None or not is_header(chosen):
            line = header.line if layout.header else 0
            return replace(header, line=line, names=tuple(by_number)), fields or tuple(by_number)
        if fields:
            return header, chosen
    if len(names) == 1:
        fix = "put a tab between source and target, or give the targets as a second file"
    elif layout.header is False:
        fix = "without a header, give their numbers, as in --fields 1,2"
    else:
        fix = f"{NAME_THEM}, or if there is no header, give their numbers, as in --fields 1,2"
    wanted = list_fields(fields or SIDE_NAMES[0])
    message = f"expected the columns {wanted}, but found {count(len(names), 'column')}: {list_fields(names)}; {fix}"
    raise DataError.at(path, header.line, message)


def _account_for_header(header: Header, layout: Layout, name: str, found: Findings) -> None:
    columns = layout.columns(header.names, ordered=True)
    if columns and not columns.is_guess:
        return
    row, fix = list_fields(filter(None, header.names)), "if it is a pair, pass header=False (--no-header)"
    found.tally(GUESSED, f"line {header.line} ({row}) is the header; {fix}", name, header.line)
    if columns and header.names.index(columns.source) > header.names.index(columns.target):
        swap = f"the row {row} is taken for a header, which swaps the sides: the later column is the source"
        found.problems.warning(name, header.line, f"{swap}; {fix}, and if this is right, header=True (--header)")


def _doubt_first_pair(stream: TextStream, header: Header, name: str, found: Findings) -> None:
    """Two single words above sentences may be a header, in words that are not known here."""
    rows = list(islice(rows_below(stream, header, name, Problems()), _ROWS_JUDGED))
    are_words = [all(re.fullmatch(r"\s*[\w-]+\s*", cell) for cell in cells) for _, cells in rows]
    if len(rows) >= 4 and are_words[0] and not any(are_words[1:]):
        fix = "if it is a header, pass header=True (--header), and if not, header=False (--no-header)"
        found.problems.warning(name, rows[0][0], f"the row {list_fields(rows[0][1])} is read as a pair; {fix}")
