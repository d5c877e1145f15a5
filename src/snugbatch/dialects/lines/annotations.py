"""Annotation files: an image's path and its label on each line, a table that names those two columns, or JSON."""

import os
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice, takewhile
from pathlib import Path
from typing import Any, TypeAlias

from snugbatch.core.problems import DataError, Problems, quote
from snugbatch.core.types import StrPath
from snugbatch.inputs.cells import split_row
from snugbatch.inputs.decoding import TextStream
from snugbatch.inputs.files import locate
from snugbatch.inputs.jsontext import BrokenJsonError, parse_json
from snugbatch.inputs.tables import read_rows
from snugbatch.inputs.text import read_lines, read_text

# The line, the path and the label as written, and the cells with the names of those two.
_Rows: TypeAlias = Iterator[tuple[int, str, str, Mapping[str, Any], tuple[str, ...]]]

_LINES_LOOKED_AT = 20  # For the separator and a header.
_SEPARATOR_NAMES = {"\t": "tab", ",": "comma", ";": "semicolon", "|": "bar", " ": "space"}
_PATH_COLUMN = re.compile(r"(?i)(image|img|file)?[ _]?(path|name|file|image|img)s?")
_LABEL_COLUMN = re.compile(r"(?i)(label|text|transcription|ground[ _]?truth|gt|caption|word)s?")
_EXTENSION = r'(?i:\.(?:png|jpe?g|jfif|bmp|webp|tiff?|gif))"?'
_PATH_END = re.compile(rf"{_EXTENSION} *([\t;,|]| (?=\S))")
_ENDS_IN_PATH = re.compile(rf"{_EXTENSION}\s*\Z")
_MAPS_NAMES = re.compile(rf'\W*\{{\s*"[^"]*{_EXTENSION}\s*:')
_STARTS_AS_JSON = re.compile(r'\s*\[?\s*\{\s*"')
_SWAPPED = "the columns seem swapped; put the image's path first, or start the file with the header label<TAB>path"
_QUOTED = re.compile(r'"((?:[^"]|"")*+)"')
_MAYBE_QUOTED_FOR_A_COMMA = re.compile(r'[^"\t]*\t"[^",]*,[^"]*"\s*')  # As Excel does, even between tabs.


@dataclass(frozen=True, slots=True)
class Annotation:
    line: int
    name: str  # The image's path, spelt the same on every system.
    label: str
    path: Path
    #: By column, if the file has a header; and which of them are the path and the label.
    cells: Mapping[str, Any]
    columns: tuple[str, ...] = ()


def read_annotations(
    file: Path, root: Path, problems: Problems, *, labelled: bool, encoding: str | None
) -> Iterator[Annotation]:
    """Unless they are `labelled`, a line needs only a path, and its label is empty."""
    first = [text for _, text in islice(read_lines(file, Problems(), encoding=encoding), _LINES_LOOKED_AT)]
    if maps_names_to_labels(file):
        rows = _mapped_rows(file, problems, encoding)
    elif columns := _header(first, labelled):
        rows = _table_rows(file, columns, problems, encoding)
    else:
        rows = _bare_rows(file, _separator(first), problems, labelled, encoding)
    for line, written, label, cells, read in rows:
        written, label, place = written.strip(), label.strip(), line or None
        if not written:
            problems.error(file, place, f"the label {quote(label)} has no path; name its image, or remove the line")
        elif _ENDS_IN_PATH.search(label) and not _ENDS_IN_PATH.search(written) and not os.path.isfile(root / written):  # noqa: PTH113
            problems.error(file, place, f"{quote(written)} is no image, but the label {quote(label)} is: {_SWAPPED}")
        elif labelled and (fault := label_fault(written, label)):
            problems.error(file, place, fault)
        else:
            name = unicodedata.normalize("NFC", written.replace("\\", "/"))
            yield Annotation(line, name, label * labelled, locate(root, written), cells, read[: 1 + labelled])


def label_fault(image: str, label: str) -> str | None:
    if "\n" in label:
        return f"the label {quote(label)} has a line break; give each line its own image"
    return None if label else f"{quote(image)} has an empty label; write its text, or remove the line"


def maps_names_to_labels(file: StrPath) -> bool:
    """Whether it is one JSON object with a label under each image's name, as docTR's `labels.json` is."""
    path = Path(file).expanduser()
    return path.is_file() and bool(_MAPS_NAMES.match(TextStream(path, None).head()))


def _header(texts: Sequence[str], labelled: bool) -> tuple[str, ...] | None:
    """What the columns of paths and labels are called, in the last row above the first image that names them.

    JSON Lines name them in each record.
    """
    rows = [re.split(r"[\t;,|]", text) for text in takewhile(lambda text: not _PATH_END.search(text), texts)]
    if _STARTS_AS_JSON.match(start := "\n".join(texts)):
        rows = [re.findall(r'"([^"]*)"\s*:', start)]
    columns = None
    for names in ([cell.strip(' "') for cell in row] for row in rows):
        paths, labels = (list(filter(column.fullmatch, names)) for column in (_PATH_COLUMN, _LABEL_COLUMN))
        if paths and (labels or not labelled):
            columns = max(paths, key=len), *labels[:1]  # "file_name" before "name"
    return columns


def _separator(texts: Sequence[str]) -> str:
    """A tab, unless there is none and something else stands after most of the paths."""
    ends = Counter(found[1] for text in texts if (found := _PATH_END.search(text)))
    return "\t" if any("\t" in text.strip() for text in texts) else max(ends, key=ends.__getitem__, default="\t")


def _mapped_rows(file: Path, problems: Problems, encoding: str | None) -> _Rows:
    try:
        labels = parse_json(read_text(file, encoding=encoding))
    except BrokenJsonError as error:
        raise DataError.at(file, error.lines_in + 1, str(error)) from None
    return _as_text(((0, name, label, {}, ()) for name, label in labels.items()), file, problems)


def _table_rows(file: Path, columns: tuple[str, ...], problems: Problems, encoding: str | None) -> _Rows:
    path, label, *_ = *columns, ""
    rows = read_rows(file, problems, wanted=columns, encoding=encoding)
    return _as_text(((line, row.get(path, ""), row.get(label, ""), row, columns) for line, row in rows), file, problems)


def _as_text(rows: _Rows, file: Path, problems: Problems) -> _Rows:
    """JSON may hold anything."""
    for line, path, label, cells, columns in rows:
        if isinstance(path, str) and type(label) in (str, int):
            yield line, path, str(label), cells, columns
        else:
            problems.error(file, line or None, f"{quote(path)} with {quote(label)} is not a path with a text; mend it")


def _bare_rows(file: Path, separator: str, problems: Problems, labelled: bool, encoding: str | None) -> _Rows:
    name, warned = _SEPARATOR_NAMES[separator], False
    for line, text in read_lines(file, problems, encoding=encoding):
        if not text.replace(separator, "").strip() or (separator == " " and _is_header(text.split())):
            continue
        cells = _cells(text, separator) + [""] * (not labelled)
        if len(cells) < 2 or (labelled and any(map(str.strip, cells[2:]))):
            fault = f"has no {name}" if len(cells) < 2 else f"has a second {name}"
            quotes = "" if separator in "\t " else f", in quotes if it holds a {name}"
            fix = f"write the image's path, one {name}, and the label{quotes}"
            if len(cells) < 2 and _ENDS_IN_PATH.search(text) and re.search(r"\S[ ,;|]+\S", text):
                fix = f"if it starts with the label, {_SWAPPED}"
            problems.error(file, line, f"{quote(text)} {fault}; {fix}")
            continue
        if labelled and not warned and _MAYBE_QUOTED_FOR_A_COMMA.fullmatch(text):
            fix = "if a spreadsheet added them, start the file with the header path<TAB>label"
            problems.warning(file, line, f"labels such as {quote(cells[1])} keep their quotes; {fix}")
            warned = True
        yield line, cells[0], cells[1], {}, ()


def _is_header(words: Sequence[str]) -> bool:
    return len(words) == 2 and bool(_PATH_COLUMN.fullmatch(words[0]) and _LABEL_COLUMN.fullmatch(words[1]))


def _cells(text: str, separator: str) -> list[str]:
    if separator != " ":
        return _tab_cells(text) if separator == "\t" else split_row(text, separator)
    end = re.search(rf"{_EXTENSION}\s", text)  # Both the path and the label may hold spaces.
    return [text[: end.end()].strip().strip('"'), text[end.end() :]] if end else [text]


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
