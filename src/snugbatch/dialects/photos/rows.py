"""Rows that describe a folder's photos: Hugging Face's metadata, and JSON such as COCO's or kohya's."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from snugbatch.core.findings import Findings
from snugbatch.core.problems import BadRecordError, DataError, Problem, count, quote
from snugbatch.dialects.photos.records import FILE_KEYS
from snugbatch.inputs.files import InputFile, portable_name
from snugbatch.inputs.jsontext import BrokenJsonError, parse_json
from snugbatch.inputs.listing import Entry, entries_of
from snugbatch.inputs.opening import open_file
from snugbatch.inputs.picture_folders import PictureFolder, read_note
from snugbatch.inputs.records import Record
from snugbatch.inputs.sources import Reading
from snugbatch.inputs.text import read_text

#: Where two list the same photo, the earlier applies.
METADATA_NAMES = ("metadata.jsonl", "metadata.csv", "metadata.parquet", "metadata.tsv")

_COCO_START = re.compile(rb'\W*"(info|images|licenses|annotations|categories|type)"')


class Row(NamedTuple):
    """What some file says of one photo."""

    entry: Entry
    #: The folder where its paths start.
    start: str = ""
    #: Whether a text file beside the photo comes before its caption.
    gives_way: bool = False


def metadata_rows(
    folder: PictureFolder, paths: Sequence[str], reading: Reading, found: Findings
) -> dict[str, list[Row]]:
    """Read these metadata files, and give their rows by the photo that they name."""
    listed: dict[str, list[Row]] = {}
    for path in paths:
        file, start = folder.file(path), posixpath.dirname(path)
        rows = defaultdict(list)
        for entry in entries_of(open_file(file, replace(reading, keys=FILE_KEYS)), found):
            written = Record(reading.edits.preview(entry.record)).take(*FILE_KEYS)
            if isinstance(entry.record, BadRecordError):
                found.problems.error(file.name, entry.line + entry.record.lines_in, str(entry.record))
            elif isinstance(written, str) and written.strip():
                rows[folder.find(written.strip(), start)].append(Row(entry, start))
            else:
                fault = f"the row {quote(entry.record)} names no image; give its path under file_name"
                found.problems.error(file.name, entry.line, fault)
        if again := [image for image in rows if image in listed]:
            images = f"{count(len(again), 'image')}, such as {quote(again[0])}"
            message = f"another metadata file lists {images}, and its rows apply; remove them from one of the two"
            found.problems.warning(file.name, None, message)
        listed = dict(rows) | listed
    return listed


def read_json(file: InputFile, encoding: str | None, found: Findings) -> Any:
    """Parse a file that may hold captions. If that fails, warn and give `None`."""
    text = read_note(file, encoding, limit=None)
    if isinstance(text, str):
        try:
            return parse_json(text)
        except BrokenJsonError as error:
            text = Problem(file.name, error.lines_in + 1, str(error))
    found.problems.warning(text.file, text.line, f"{text.message}; until then no caption is taken from it")
    return None


def is_coco_file(path: Path) -> bool:
    if path.suffix.lower() != ".json":
        return False
    with suppress(OSError, DataError, BrokenJsonError), path.open("rb") as file:
        starts_so = _COCO_START.match(file.read(256).replace(b"\0", b""))
        return bool(starts_so) and _is_coco(parse_json(read_text(path)))
    return False


def rows_in(document: Any) -> Iterator[dict[str, Any]]:
    """Give what a JSON document says of the photos that it names as rows, each with a `file_name`."""
    if _is_coco(document):
        yield from _coco_rows(document)
    elif isinstance(document, dict):
        for name, value in document.items():
            for own in value if isinstance(value, list) else [value]:
                if isinstance(own, dict | str):
                    yield as_row(own) | {"file_name": name}
    elif isinstance(document, list):
        for row in _objects(document):
            if key := next((key for key in ("file_name", "filename", "image") if key in row), None):
                yield {"file_name" if name == key else name: value for name, value in row.items()}


def as_row(value: dict[str, Any] | str) -> dict[str, Any]:
    return value if isinstance(value, dict) else {"caption": value}


class ImageFinder:
    """COCO names a photo without its folder, and kohya's metadata often without its extension."""

    def __init__(self, images: Sequence[str]) -> None:
        self._by_name = defaultdict(list)
        for image in images:
            name = _folded_parts(image)[0]
            self._by_name[name].append(image)
            self._by_name[name.rpartition(".")[0]].append(image)

    def find(self, written: object, listing: str) -> list[str]:
        """Those that fit best, so one unless the name is ambiguous. `captions_val2017.json` prefers `val2017/`."""
        name, *parents = _folded_parts(str(written).strip().replace("\\", "/"))

        def fit(image: str) -> tuple[int, bool, bool]:
            folders = _folded_parts(image)[1:]
            shared = sum(own == other for own, other in zip(folders, parents, strict=False))
            is_beside = posixpath.dirname(image) == posixpath.dirname(listing)
            return shared, is_beside, bool(folders) and folders[0] in listing.casefold()

        fits = {image: fit(image) for image in self._by_name.get(name, ())}
        best = max(fits.values(), default=None)
        return [image for image, own in fits.items() if own == best]


def _folded_parts(path: str) -> list[str]:
    """From the file's name upwards."""
    return portable_name(posixpath.normpath(path)).casefold().split("/")[::-1]


def _coco_rows(document: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """None for a file of boxes or keypoints. Otherwise every caption has a row, and so has every image."""
    images = {str(image.get("id")): image for image in _objects(document["images"])}
    notes = [(str(note.get("image_id")), note) for note in _objects(document["annotations"]) if "caption" in note]
    yield from (images.get(key, {"file_name": f"image_id {key}"}) | note for key, note in notes)
    captioned = {key for key, _ in notes}
    yield from (image for key, image in images.items() if captioned and key not in captioned)


def _is_coco(document: Any) -> bool:
    return isinstance(document, dict) and all(isinstance(document.get(key), list) for key in ("images", "annotations"))


def _objects(values: list[Any]) -> Iterator[dict[str, Any]]:
    return (value for value in values if isinstance(value, dict))
