"""Splitting CSV and TSV into cells.

The `csv` module is not used, for three reasons: its limit on a cell's size is one setting for the whole process, it
ends a row at a lone CR, and it lets a stray quote swallow the rows after it, as is common in TSV that nobody quoted.
"""

from collections import deque
from collections.abc import Iterable, Iterator

from snugbatch.core import limits

_LINE_OVERHEAD = 128  # Bytes that a line takes in memory beyond its text.


class UnclosedQuoteError(Exception):
    """A cell opens a quote that its line does not close."""


def split_row(text: str, delimiter: str, *, unclosed_is_text: bool = False) -> list[str]:
    """A cell counts as quoted only if the quotes enclose all of it; other quotes are part of the text."""
    if '"' not in text:
        return text.split(delimiter)
    cells, at = [], 0
    while at <= len(text):
        end = text.find(delimiter, at)
        end = len(text) if end < 0 else end
        cell = text[at:end]
        if cell.lstrip(" ").startswith('"'):
            opening = text.index('"', at)
            closing = _closing_quote(text, opening + 1)
            if closing is None and not unclosed_is_text:
                raise UnclosedQuoteError
            if closing is not None and (after := _end_of_cell(text, closing + 1, delimiter)) is not None:
                cell, end = text[opening + 1 : closing].replace('""', '"'), after
        cells.append(cell)
        at = end + 1
    return cells


def split_rows(lines: Iterable[tuple[int, str]], delimiter: str, width: int) -> Iterator[tuple[int, list[str] | None]]:
    """Each row's first line and cells, for a table of `width` columns. None for a row whose quote never closes."""
    lookahead = _Lookahead(lines)
    for number, text in lookahead:
        try:
            yield number, split_row(text, delimiter)
        except UnclosedQuoteError:
            yield number, _row_over_lines(number, text, lookahead, delimiter, width)


class _Lookahead(Iterator[tuple[int, str]]):
    def __init__(self, lines: Iterable[tuple[int, str]]) -> None:
        self._lines = iter(lines)
        self._returned: deque[tuple[int, str]] = deque()

    def __next__(self) -> tuple[int, str]:
        return self._returned.popleft() if self._returned else next(self._lines)

    def give_back(self, lines: list[tuple[int, str]]) -> None:
        self._returned.extendleft(reversed(lines))


def _row_over_lines(
    first_number: int, first: str, lookahead: _Lookahead, delimiter: str, width: int
) -> list[str] | None:
    """Takes the further lines of a row whose first line leaves a quote open, unless that quote proves to be stray."""
    taken, size, closed, cells = [], len(first), 0, None
    for number, text in lookahead:
        taken.append((number, text))
        size += len(text) + _LINE_OVERHEAD
        if size > limits.MAX_RECORD_BYTES:
            break
        closing = _closing_quote(text, 0)
        if closing is None:
            continue
        end = _end_of_cell(text, closing + 1, delimiter)
        closed += 1
        if end is None or closed > width:
            break
        try:
            split_row(text[end:], delimiter)
        except UnclosedQuoteError:
            continue
        cells = split_row("\n".join([first, *(text for _, text in taken)]), delimiter, unclosed_is_text=True)
        break
    is_tsv = delimiter == "\t"
    each_is_a_row = is_tsv and width > 1 and all(text.count("\t") == width - 1 for _, text in [(0, first), *taken])
    if cells is not None and not each_is_a_row:
        # A gap is an unreadable line, which has been reported, and which takes its row with it.
        return cells if taken[-1][0] - first_number == len(taken) else []
    lookahead.give_back(taken)
    return split_row(first, delimiter, unclosed_is_text=True) if is_tsv else None


def _closing_quote(text: str, start: int) -> int | None:
    at = text.find('"', start)
    while at >= 0 and text.startswith('"', at + 1):
        at = text.find('"', at + 2)
    return at if at >= 0 else None


def _end_of_cell(text: str, at: int, delimiter: str) -> int | None:
    """Where the cell ends, if only spaces follow its closing quote."""
    while text.startswith((" ", "\r"), at):
        at += 1
    return at if at == len(text) or text[at] == delimiter else None
