"""CSV and TSV files: finding the delimiter and the header, and streaming the rows below it."""

from collections import Counter, deque
from collections.abc import Collection, Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import islice

from snugbatch.core.problems import Problems, count, quote
from snugbatch.inputs.cells import split_rows
from snugbatch.inputs.compression import plain_suffix
from snugbatch.inputs.decoding import TextStream
from snugbatch.inputs.names import folded, list_fields
from snugbatch.inputs.text import lines_of

_DELIMITER_NAMES = {"\t": "tab", ",": "comma", ";": "semicolon", "|": "bar"}
_TITLE_ROWS = 5
_LINES_JUDGED = 60
_CHARACTERS_JUDGED = 1 << 20


@dataclass(frozen=True)
class Header:
    """`names` are trimmed, and empty for a column without one. `padded` tables have a space after each delimiter.

    A caller who names the columns of a table that has no header gives line 0.
    """

    line: int
    delimiter: str
    names: tuple[str, ...]
    padded: bool


def find_header(stream: TextStream, expected: Collection[str]) -> Header | None:
    """The row that names most of the `expected` columns or else, the first that is as wide as most rows are.

    None if the file has no row.
    """
    lines = _first_lines(stream)
    usual = "," if plain_suffix(stream.raw.path) == ".csv" else "\t"
    wanted = set(map(folded, expected))
    candidates = [_best_header(lines, delimiter, wanted) for delimiter in dict.fromkeys([usual, *_DELIMITER_NAMES])]
    return max(filter(None, candidates), key=lambda candidate: candidate[0], default=(None, None))[1]


def rows_below(
    stream: TextStream, header: Header | None, name: str, problems: Problems
) -> Iterator[tuple[int, list[str]]]:
    """Streams (line, cells), with a cell for each column. Blank rows and repeats of the header are passed over."""
    lines = lines_of(stream, name, problems)
    if header is None:
        deque(lines, maxlen=0)  # Whatever kept the lines from being read is still a problem.
        return
    for number, text in lines if header.line else ():
        if number >= header.line:
            break
        if 1 < len(header.names) <= sum(map(bool, text.split(header.delimiter))):
            problems.warning(name, number, f"{quote(text)} is above the header, and is not read; move or remove it")
    for twice in sorted({column for column, uses in Counter(header.names).items() if column and uses > 1}):
        problems.warning(name, header.line, f"two columns are called {quote(twice)}, and the first is read; rename one")
    width, names = len(header.names), list(header.names)
    for number, cells in split_rows(lines, header.delimiter, width):
        if cells is None:
            problems.error(
                name, number, 'a quote opens a cell and never closes it; close it, and write a " within as ""'
            )
            continue
        if not any(map(str.strip, cells)) or (cells == names and width > 1 and header.line):
            continue
        if len(cells) != width and not _fit(cells, header):
            problems.error(name, number, _wrong_width(cells, header))
        else:
            yield number, [cell.removeprefix(" ") for cell in cells] if header.padded else cells


def _first_lines(stream: TextStream) -> list[tuple[int, str]]:
    lines, size = [], 0
    with closing(lines_of(stream, "", Problems())) as every:
        for number, text in islice((line for line in every if line[1].strip(" \t\r,;|")), _LINES_JUDGED):
            lines.append((number, text[:_CHARACTERS_JUDGED]))
            size += len(text)
            if size > _CHARACTERS_JUDGED:
                break
    return lines


def _best_header(
    lines: list[tuple[int, str]], delimiter: str, wanted: set[str]
) -> tuple[tuple[float, ...], Header] | None:
    """The header if cells are parted by `delimiter`, and a score for how well that explains the lines."""
    rows = [(number, cells) for number, cells in split_rows(lines, delimiter, _LINES_JUDGED) if cells]
    if not rows:
        return None
    widths = Counter(len(cells) for _, cells in rows)
    width = max(widths, key=lambda width: (widths[width], width))
    full = [i for i, (_, cells) in enumerate(rows) if len(cells) == width and _looks_like_names(cells)]
    at = full[0] if full else 0
    named = [len(wanted.intersection(map(folded, cells))) for _, cells in rows]
    # Below a full row, a wanted name is more likely a cell of data, unless that row can be a title.
    reach = at if named[at] or _holds_name_again(rows[at:], wanted) else at + _TITLE_ROWS
    plausible = [i for i in range(len(rows)) if named[i] and i <= reach]
    at = max(plausible, key=lambda i: (named[i], len(rows[i][1]) == width, _looks_like_names(rows[i][1])), default=at)
    number, cells = rows[at]
    agreement = sum(len(below) == len(cells) for _, below in rows[at:]) / len(rows)
    padded = len(cells) > 1 and all(cell.startswith(" ") for cell in cells[1:])
    header = Header(number, delimiter, tuple(cell.strip() for cell in cells), padded)
    is_table = len(cells) > 1 and agreement > 0.3
    # Commas may come evenly in any text; tabs do not.
    return (named[at], is_table, is_table and delimiter == "\t", agreement), header


def _holds_name_again(rows: list[tuple[int, list[str]]], wanted: set[str]) -> bool:
    uses = Counter(name for _, cells in rows for name in wanted.intersection(map(folded, cells)))
    return any(times > 1 for times in uses.values())


def _looks_like_names(cells: list[str]) -> bool:
    """A title that a spreadsheet padded to the table's width does not. An index column may go without a name."""
    filled = sum(bool(cell.strip()) for cell in cells)
    return 2 * filled > len(cells) or (filled == len(cells) - 1 and not cells[0].strip())


def _fit(cells: list[str], header: Header) -> bool:
    """Brings a row to the header's width, where that is safe."""
    width = len(header.names)
    if len(cells) < width:
        if any(header.names[len(cells) :]):
            return False
        cells += [""] * (width - len(cells))
    elif width == 1:  # Nothing needed quotes, as far as its writer knew.
        cells[:] = [header.delimiter.join(cells)]
    elif any(map(str.strip, cells[width:])):
        return False
    del cells[width:]
    return True


def _wrong_width(cells: list[str], header: Header) -> str:
    delimiter = _DELIMITER_NAMES[header.delimiter]
    fix = (
        f"put quotes round each cell that holds a {delimiter}"
        if len(cells) > len(header.names)
        else "add what is missing"
    )
    width = len(header.names)
    rule = f"the header has {width} ({list_fields(header.names)})" if header.line else f"most rows have {width}"
    row = quote(header.delimiter.join(cells))
    return f"{row} has {count(len(cells), 'cell')}, but {rule}, parted by {delimiter}s; {fix}"
