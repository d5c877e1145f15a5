"""Annotation files: one `image path<TAB>label` a line, or a table whose header names those two columns."""

import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice, takewhile
from pathlib import Path
from typing import Any, TypeAlias

from snugbatch.core.problems import Problems, quote
from snugbatch.inputs.cells import split_row
from snugbatch.inputs.files import locate
from snugbatch.inputs.tables import read_rows
from snugbatch.inputs.text import read_lines

_Rows: TypeAlias = Iterator[tuple[int, str, str, Mapping[str, Any]]]  # Line, path and label as written, and all cells.

_LINES_LOOKED_AT = 20  # For the separator and a header.
_SEPARATOR_NAMES = {"\t": "tab", ",": "comma", ";": "semicolon"}
_PATH_COLUMN = re.compile(r"(?i)(image|img|file)?[ _]?(path|name|file|image|img)s?")
_LABEL_COLUMN = re.compile(r"(?i)(label|text|transcription|ground[ _]?truth|gt|caption|word)s?")
_PATH_END = re.compile(r'(?i)\.(?:png|jpe?g|jfif|bmp|webp|tiff?|gif)"? *([\t;,])')
_QUOTED = re.compile(r'"((?:[^"]|"")*+)"')
_MAYBE_QUOTED_FOR_A_COMMA = re.compile(r'[^"\t]*\t"[^",]*,[^"]*"\s*')  # As Excel does, even between tabs.


@dataclass(frozen=True, slots=True)
class Annotation:
    line: int
    name: str  # The image's path, spelt the same on every system.
    label: str
    path: Path
    cells: Mapping[str, Any]  # By column, if the file has a header.


def read_annotations(file: Path, root: Path, problems: Problems, *, encoding: str | None) -> Iterator[Annotation]:
    first = [text for _, text in islice(read_lines(file, Problems(), encoding=encoding), _LINES_LOOKED_AT)]
    if columns := _header(first):
        rows = _table_rows(file, columns, problems, encoding)
    else:
        rows = _bare_rows(file, _separator(first), problems, encoding)
    for line, written, label, cells in rows:
        written, label = written.strip(), label.strip()
        if not written:
            problems.error(file, line, f"the label {quote(label)} has no path; name its image, or remove the line")
        elif not label:
            problems.error(file, line, f"{quote(written)} has an empty label; write its text, or remove the line")
        elif "\n" in label:
            problems.error(file, line, f"the label {quote(label)} has a line break; give each line its own image")
        else:
            name = unicodedata.normalize("NFC", written.replace("\\", "/"))
            yield Annotation(line, name, label, locate(root, written), cells)


def _header(texts: Sequence[str]) -> tuple[str, str] | None:
    """What the columns of paths and labels are called, in the last row above the first image that names both."""
    columns = None
    for text in takewhile(lambda text: not _PATH_END.search(text), texts):
        names = [cell.strip(' "') for cell in re.split(r"[\t;,]", text)]
        paths, labels = (list(filter(column.fullmatch, names)) for column in (_PATH_COLUMN, _LABEL_COLUMN))
        if paths and labels:
            columns = max(paths, key=len), labels[0]  # "file_name" before "name"
    return columns


def _separator(texts: Sequence[str]) -> str:
    """A tab, unless there is none and a spreadsheet has put a comma or a semicolon after the paths."""
    ends = (found[1] for text in texts if (found := _PATH_END.search(text)))
    return "\t" if any("\t" in text for text in texts) else next(ends, "\t")


def _table_rows(file: Path, columns: tuple[str, str], problems: Problems, encoding: str | None) -> _Rows:
    path, label = columns
    for line, row in read_rows(file, problems, wanted=columns, encoding=encoding):
        yield line, row.get(path, ""), row.get(label, ""), row


def _bare_rows(file: Path, separator: str, problems: Problems, encoding: str | None) -> _Rows:
    name, warned = _SEPARATOR_NAMES[separator], False
    for line, text in read_lines(file, problems, encoding=encoding):
        if not text.replace(separator, "").strip():
            continue
        cells = _tab_cells(text) if separator == "\t" else split_row(text, separator)
        if len(cells) < 2 or any(map(str.strip, cells[2:])):
            fault = f"has no {name}" if len(cells) < 2 else f"has a second {name}"
            fix = f"write the image's path, one {name}, and the label"
            quotes = "" if separator == "\t" else f", in quotes if it holds a {name}"
            problems.error(file, line, f"{quote(text)} {fault}; {fix}{quotes}")
            continue
        if not warned and _MAYBE_QUOTED_FOR_A_COMMA.fullmatch(text):
            fix = "if a spreadsheet added them, start the file with the header path<TAB>label"
            problems.warning(file, line, f"labels such as {quote(cells[1])} keep their quotes; {fix}")
            warned = True
        yield line, cells[0], cells[1], {}


def _tab_cells(text: str) -> list[str]:
    """A label may be in quotes by right. They are a spreadsheet's if the path has them too, or some are doubled."""
    cells = [cell.strip() for cell in text.split("\t")]
    if '"' not in text or len(cells) < 2:
        return cells
    path, label = _QUOTED.fullmatch(cells[0]), _QUOTED.fullmatch(cells[1])
    if path:
        cells[0] = path[1]
    if label and (path or '""' in label[1]):
        cells[1] = label[1].replace('""', '"')
    return cells
