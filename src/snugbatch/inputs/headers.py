"""Finding a table's delimiter and header."""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from itertools import islice

from snugbatch.core.problems import Problems
from snugbatch.inputs.cells import next_row
from snugbatch.inputs.compression import plain_suffix
from snugbatch.inputs.decoding import TextStream
from snugbatch.inputs.names import folded
from snugbatch.inputs.text import Lines

DELIMITER_NAMES = {"\t": "tab", ",": "comma", ";": "semicolon", "|": "bar"}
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
    #: Otherwise every quote is text.
    quoted: bool = True


def find_header(stream: TextStream, expected: Collection[str]) -> Header | None:
    """The row that names most of the `expected` columns or else, the first that is as wide as most rows are.

    None if the file has no row.
    """
    lines = _first_lines(stream)
    usual = "," if plain_suffix(stream.raw.path) == ".csv" else "\t"
    wanted = set(map(folded, expected))
    candidates = [_best_header(Lines(lines), each, wanted) for each in dict.fromkeys([usual, *DELIMITER_NAMES])]
    return max(filter(None, candidates), key=lambda candidate: candidate[0], default=(None, None))[1]


def _first_lines(stream: TextStream) -> list[tuple[int, bytes]]:
    lines, size = [], 0
    filled = (line for line in Lines.of(stream, "", Problems()) if line[1].strip(" \t\r,;|"))
    for number, text in islice(filled, _LINES_JUDGED):
        lines.append((number, f"{text[:_CHARACTERS_JUDGED]}\n".encode()))
        if (size := size + len(text)) > _CHARACTERS_JUDGED:
            break
    return lines


def _best_header(lines: Lines, delimiter: str, wanted: set[str]) -> tuple[tuple[float, ...], Header] | None:
    """The header if cells are parted by `delimiter`, and a score for how well that explains the lines."""
    rows = [(number, cells) for number, text in lines if (cells := next_row(text, lines, delimiter, _LINES_JUDGED))]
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
