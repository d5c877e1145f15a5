"""Annotation files: one `image path<TAB>label` a line."""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path

from snugbatch.core.problems import Problems, quote
from snugbatch.reading.inputs import locate
from snugbatch.reading.text import read_lines

_LINES_LOOKED_AT = 20  # For the separator and a header.
_HEADER = re.compile(
    r"""(?ix) \W* (image|img|file)? [ _]? (path|name|file|image|img)s? [ "]* [\t;,] [ "]*
        (label|text|transcription|ground[ _]?truth|gt)s? \W*"""
)
_PATH_END = re.compile(r'(?i)\.(?:png|jpe?g|jfif|bmp|webp|tiff?|gif)"? *([\t;,])')
_QUOTED = re.compile(r'"((?:[^"]|"")*+)"')


@dataclass(frozen=True, slots=True)
class Annotation:
    line: int
    name: str  # The image's path, spelt the same on every system.
    label: str
    path: Path


def read_annotations(file: Path, root: Path, problems: Problems, *, encoding: str | None) -> Iterator[Annotation]:
    lines = read_lines(file, problems, encoding=encoding)
    first = _below_header(list(islice(lines, _LINES_LOOKED_AT)))
    separator = _separator([text for _, text in first])
    for line, text in chain(first, lines):
        if not text.replace(separator, "").strip():
            continue
        try:
            written, label = _cells(text, separator)
        except ValueError as error:
            problems.error(file, line, f"{quote(text)} {error}; write the image's path, one tab, and the label")
        else:
            name = unicodedata.normalize("NFC", written.replace("\\", "/"))
            yield Annotation(line, name, label, locate(root, written))


def _below_header(lines: Sequence[tuple[int, str]]) -> Sequence[tuple[int, str]]:
    """Without the row that names the columns, if there is one, nor any title above it."""
    for position, (_, text) in enumerate(lines):
        if _PATH_END.search(text):
            break
        if _HEADER.fullmatch(text):
            return lines[position + 1 :]
    return lines


def _separator(texts: Sequence[str]) -> str:
    """A tab, unless there is none and a spreadsheet has put a comma or a semicolon after the paths."""
    ends = (found[1] for text in texts if (found := _PATH_END.search(text)))
    return "\t" if any("\t" in text for text in texts) else next(ends, "\t")


def _cells(text: str, separator: str) -> tuple[str, str]:
    if separator not in text:
        raise ValueError("has no tab")
    path, _, label = text.rstrip().partition(separator)
    if "\t" in label:
        raise ValueError("has a second tab")
    path, label = path.strip(), label.strip()
    if quoted_path := _QUOTED.fullmatch(path):
        path = quoted_path[1]
    if not path:
        raise ValueError("has no path")
    # A label may be in quotes by right. They are a spreadsheet's if there is any other sign of one.
    if (quoted := _QUOTED.fullmatch(label)) and (quoted_path or separator != "\t" or '""' in quoted[1]):
        label = quoted[1].replace('""', '"').strip()
    if not label:
        raise ValueError("has an empty label")
    return path, label
