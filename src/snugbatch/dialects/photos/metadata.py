"""Captions from the `metadata.jsonl` or `metadata.csv` of a Hugging Face image folder."""

import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from snugbatch.core.problems import Problems, count, quote
from snugbatch.inputs.files import locate
from snugbatch.inputs.names import find_field, list_fields
from snugbatch.inputs.tables import read_rows

METADATA_NAMES = ("metadata.jsonl", "metadata.csv")
NEXT_SOURCE = "the next source of a caption applies"

_FILE_FIELDS = ("file_name", "image_file_name")
_CAPTION_FIELDS = ("text", "caption", "prompt", "captions", "description")
_SURROGATE = re.compile("[\ud800-\udfff]")


def read_metadata(
    path: Path, root: Path, problems: Problems, *, field: str | None, encoding: str | None
) -> Iterator[tuple[Path, str | None, Mapping[str, Any]]]:
    """Each row's image, its caption if it has one, and the row."""
    uncaptioned, first_line, first_fields = 0, None, ""
    for line, row in read_rows(path, problems, wanted=_FILE_FIELDS, encoding=encoding):
        try:
            image = _image(row, path.parent, root)
        except ValueError as error:
            problems.error(path, line, str(error))
            continue
        caption = None
        if (name := _caption_field(row, field)) is None:
            if not uncaptioned:
                first_line, first_fields = line, list_fields(row)
            uncaptioned += 1
        else:
            try:
                caption = _caption(row[name])
            except ValueError as error:
                problems.warning(path, line, f"{error}; {NEXT_SOURCE}")
        yield image, caption, row
    if uncaptioned:
        message = f"no {quote(field or _CAPTION_FIELDS[0])} in {count(uncaptioned, 'row')} (found: {first_fields})"
        problems.warning(path, first_line, f"{message}; name the captions with --field (field=), or else {NEXT_SOURCE}")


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


def _caption_field(row: Mapping[str, Any], field: str | None) -> str | None:
    """The one asked for. Otherwise one with a usual name, or else the row's only text."""
    if field is not None:
        return find_field(row, field)
    texts = [name for name, value in row.items() if isinstance(value, str) and name not in _FILE_FIELDS]
    usual = filter(None, (find_field(row, name) for name in _CAPTION_FIELDS))
    return next(usual, texts[0] if len(texts) == 1 else None)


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
