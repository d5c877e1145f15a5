"""Rows that describe photos, as in the `metadata.jsonl` of a Hugging Face image folder, and the captions in them."""

import os
import re
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from snugbatch.core.problems import Problems, count, quote
from snugbatch.fields.findings import Findings
from snugbatch.inputs.block_records import READ, UNREAD
from snugbatch.inputs.files import locate
from snugbatch.inputs.names import find_field, list_fields
from snugbatch.inputs.tables import read_rows

METADATA_NAMES = ("metadata.jsonl", "metadata.csv", "metadata.parquet", "metadata.tsv")
NEXT_SOURCE = "the next source of a caption applies"

_FILE_FIELDS = ("file_name", "image_file_name")
_CAPTION_FIELDS = ("text", "caption", "prompt", "captions", "description")
_SURROGATE = re.compile("[\ud800-\udfff]")


def read_metadata(
    path: Path, root: Path, problems: Problems, *, encoding: str | None
) -> Iterator[tuple[Path, int, Mapping[str, Any]]]:
    """Each row's image, its line, and the row."""
    for line, row in read_rows(path, problems, wanted=_FILE_FIELDS, encoding=encoding):
        try:
            yield _image(row, path.parent, root), line, row
        except ValueError as error:
            problems.error(path, line, str(error))


class RowCaptions:
    """Takes the caption out of each row, and accounts for its other fields, of which those in `kept` are read too."""

    def __init__(self, found: Findings, field: str | None, kept: Collection[str]) -> None:
        self._found, self._field, self._kept = found, field, kept
        self._warned: set[str] = set()

    def take(self, row: Mapping[str, Any], file: str, line: int | None, *, by_name: bool = False) -> str | None:
        """`by_name` is for a file that need not be about captions at all: its only text is not taken for one."""
        name = self._caption_field(row, by_name)
        self.account(row, file, line, name)
        if name is None:
            self._found.tally("no caption", "" if by_name else file, file, line, text=list_fields(row))
            return None
        try:
            return _caption(row[name])
        except ValueError as error:
            self._found.problems.warning(file, line, f"{error}; {NEXT_SOURCE}")
            return None

    def account(self, row: Mapping[str, Any], file: str, line: int | None, caption_field: str | None = None) -> None:
        read = {caption_field, *_FILE_FIELDS, *(find_field(row, key) for key in self._kept)}
        for name in (name for name, value in row.items() if value is not None):
            self._found.tally(READ if name in read else UNREAD, name, file, line)

    def warn_of_rows_without(self) -> None:
        """Of those that were met since the last call."""
        for name, rows in self._found.tallies("no caption").items():
            if name in self._warned:
                continue
            self._warned.add(name)
            lack = f"no {quote(self._field or _CAPTION_FIELDS[0])} in {count(rows.count, 'row')} (found: {rows.text})"
            self._found.warn(rows, f"{lack}; name the captions with --field (field=), or else {NEXT_SOURCE}")

    def _caption_field(self, row: Mapping[str, Any], by_name: bool) -> str | None:
        """The one asked for. Otherwise one with a usual name, or else the row's only text."""
        if self._field is not None:
            return find_field(row, self._field)
        if usual := [name for wanted in _CAPTION_FIELDS if (name := find_field(row, wanted))]:
            return next((name for name in usual if row[name] is not None), usual[0])
        texts = [name for name, value in row.items() if isinstance(value, str) and name not in _FILE_FIELDS]
        return texts[0] if len(texts) == 1 and not by_name and texts[0] not in self._kept else None


def _image(row: Mapping[str, Any], folder: Path, root: Path) -> Path:
    written = next((row[name] for name in _FILE_FIELDS if name in row), None)
    if not isinstance(written, str) or not written.strip():
        raise ValueError(f"the row {quote(row)} names no image; give its path under file_name")
    image = Path(os.path.normpath(locate(folder, written.strip())))
    if not image.is_relative_to(root):
        raise ValueError(f"{quote(written)} lies outside the folder; move it in, or link to it")
    if not os.path.isfile(image):  # noqa: PTH113 - survives a name that is too long
        raise ValueError(f"the image {quote(written)} is missing; correct the path, or remove the row")
    return image


def _caption(value: Any) -> str:
    if isinstance(value, list):
        if len(value) > 1:
            raise ValueError(f"{quote(value)} holds several captions, so give the image one row for each")
        value = next(iter(value), None)
    if not isinstance(value, str | int | float):
        raise ValueError(f"the caption {quote(value)} is not text")
    caption = str(value).strip()
    if _SURROGATE.search(caption):
        raise ValueError(
            f"the caption {quote(caption)} has half of a surrogate pair, so complete or remove that escape"
        )
    return caption
