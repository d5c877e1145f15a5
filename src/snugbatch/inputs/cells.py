"""Splitting CSV and TSV into cells: ordinary rows by Arrow, and the odd ones here.

Arrow and the `csv` module both drop the quotes of `"Hello" he said`, end a row at a lone CR, and let a stray quote
swallow the rows after it. All three are common in TSV that nobody quoted.
"""

import re
from collections.abc import Iterable, Sequence
from functools import cache
from operator import itemgetter

import pyarrow as pa
import pyarrow.csv

from snugbatch.core import limits
from snugbatch.inputs.text import Lines

_LINE_OVERHEAD = 128  # Bytes that a line takes in memory beyond its text.
_QUOTED = r'[^"]*+(?>(?:""[^"]*+)*)'
_is_unclosed = itemgetter(0)


def ordinary_rows(delimiter: str, names: Sequence[str], *, has_quotes: bool = True) -> re.Pattern[bytes]:
    """Matches any number of rows that Arrow splits as `next_row` does, are not blank, and do not repeat `names`.

    It is for text without NUL, which makes older releases of Arrow overlook quotes.
    """
    between = re.escape(delimiter)
    quoted = _QUOTED.replace('[^"]', r'[^"\t]') if delimiter == "\t" else _QUOTED
    cell = rf'(?>"{quoted}"|(?! *")[^{between}\r\n]*+)' if has_quotes else rf'[^"{between}\r\n]*+'
    blank = rf'[{between}"\s\x1c-\x1f\x80-\xc2\xe1-\xe3]*?'  # Whatever might be whitespace in UTF-8.
    header = between.join('"?' + re.escape(name).replace('"', '"+') + '"?' for name in names)
    row = rf"(?!{blank}\n|{header}\n){cell}(?:{between}{cell}){{{len(names) - 1}}}\n"
    return re.compile(f"(?>{row})*".encode())


def split_ordinary(runs: Iterable[bytes], delimiter: str, width: int) -> pa.Table:
    """What `ordinary_rows` matched, as columns of strings called "0", "1" and so on."""
    names = list(map(str, range(width)))
    text = b"".join([b"\n", *runs])  # Arrow would drop a U+FEFF at the very start.
    return pyarrow.csv.read_csv(
        pa.BufferReader(text),
        pyarrow.csv.ReadOptions(use_threads=False, block_size=len(text) + 1, column_names=names),
        pyarrow.csv.ParseOptions(delimiter=delimiter, newlines_in_values=b'"' in text),
        pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.large_string()), check_utf8=False),
    )


def split_row(text: str, delimiter: str) -> list[str]:
    """A cell counts as quoted only if the quotes enclose all of it; other quotes are part of the text."""
    return _texts(_cells(text, delimiter))


def count_quoted(text: str, delimiter: str) -> int:
    """How many cells of a line lose their quotes."""
    return sum(bool(quoted) for _, quoted, _ in _cells(text, delimiter)) if '"' in text else 0


def next_row(first: str, lines: Lines, delimiter: str, width: int) -> list[str] | None:
    """The cells of the row that starts with the line `first`, just taken from `lines`, in a table of `width` columns.

    A quote that stays open takes further lines, unless it proves to be stray. It is then text in TSV; CSV gives None.
    """
    if '"' not in first:
        return first.split(delimiter)
    if not any(map(_is_unclosed, found := _cells(first, delimiter))):
        return _texts(found)
    texts, first_number = [first, *_rest_of_row(lines, delimiter, width)], lines.number
    is_tsv = delimiter == "\t"
    if len(texts) == 1 or (is_tsv and width > 1 and all(text.count("\t") == width - 1 for text in texts)):
        return _texts(found) if is_tsv else None
    for _ in texts[1:]:
        next(lines)
    # A gap is an unreadable line, which has been reported, and which takes its row with it.
    return split_row("\n".join(texts), delimiter) if lines.number - first_number < len(texts) else []


def _rest_of_row(lines: Lines, delimiter: str, width: int) -> list[str]:
    """The next lines, up to the one that closes an open quote and ends the row; none if no line does."""
    texts, size, closed = [], 0, 0
    for text in lines.ahead():
        texts.append(text)
        if (size := size + len(text) + _LINE_OVERHEAD) > limits.MAX_RECORD_BYTES:
            break
        if '"' not in text:
            continue
        (stays_open, _, is_stray), *others = _cells(f'"{text}', delimiter)
        if stays_open:
            continue
        if is_stray or (closed := closed + 1) > width:
            break
        if not any(map(_is_unclosed, others)):
            return texts
    return []


def _cells(text: str, delimiter: str) -> list[tuple[str, str, str]]:
    """For each cell: a quote if it opens one that never closes; its text if it is quoted; and its text if it is not."""
    return _cell_pattern(delimiter).findall(text + delimiter)


def _texts(cells: list[tuple[str, str, str]]) -> list[str]:
    return [bare or quoted.replace('""', '"') for _, quoted, bare in cells]


@cache
def _cell_pattern(delimiter: str) -> re.Pattern[str]:
    end = re.escape(delimiter)
    return re.compile(rf'(?= *("){_QUOTED}\Z)?(?: *"({_QUOTED})"[ \r]*|([^{end}]*)){end}')
