"""Annotation files: one `image path<TAB>label` a line."""

import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from snugbatch.core.problems import Problems, quote
from snugbatch.reading.inputs import locate
from snugbatch.reading.text import read_lines

_HEADER = re.compile(
    r"(?i)(image|img|file)?[ _]?(path|name|file|image|img)s? *\t *(label|text|transcription|ground[ _]?truth|gt)s?"
)
_QUOTED = re.compile(r'"((?:[^"]|"")*)"')


@dataclass(frozen=True, slots=True)
class Annotation:
    line: int
    name: str  # The image's path, spelt the same on every system.
    label: str
    path: Path


def read_annotations(file: Path, root: Path, problems: Problems, *, encoding: str | None) -> Iterator[Annotation]:
    for line, text in read_lines(file, problems, encoding=encoding):
        if not text.strip() or _HEADER.fullmatch(text.strip()):
            continue
        try:
            written, label = _cells(text)
        except ValueError as error:
            problems.error(file, line, f"{quote(text)} {error}; write the image's path, one tab, and the label")
        else:
            name = unicodedata.normalize("NFC", written.replace("\\", "/"))
            yield Annotation(line, name, label, locate(root, written))


def _cells(text: str) -> tuple[str, str]:
    cells = text.strip().split("\t")
    if len(cells) > 2:
        raise ValueError(f"has {len(cells) - 1} tabs")
    if len(cells) == 1:
        raise ValueError(
            "has no tab" if "\t" not in text else "has no path" if text[0] == "\t" else "has an empty label"
        )
    path, label = cells[0].strip(), cells[1]
    # A label may be in quotes by right. They are a spreadsheet's if the path has them too, or some inside are doubled.
    quoted_path, quoted_label = _QUOTED.fullmatch(path), _QUOTED.fullmatch(label)
    if quoted_label and (quoted_path or '""' in quoted_label[1]):
        label = quoted_label[1].replace('""', '"')
    if not label:
        raise ValueError("has an empty label")
    return quoted_path[1] if quoted_path else path, label
