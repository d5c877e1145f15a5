"""Captions in JSON of any name: one file beside each photo, COCO's annotations, or a mapping from the photos' names."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any

from snugbatch.core.problems import DataError, Problem, Problems
from snugbatch.dialects.photos.captions import read_note
from snugbatch.dialects.photos.files import FolderFile
from snugbatch.inputs.files import portable_name
from snugbatch.inputs.jsontext import BrokenJsonError, parse_json
from snugbatch.inputs.text import read_text

_COCO_START = re.compile(rb'\W*"(info|images|licenses|annotations|categories|type)"')
_NAME_FIELDS = ("file_name", "filename", "image")


def read_json(path: Path, problems: Problems, encoding: str | None) -> Any:
    """`None`, with a warning, if it cannot be read."""
    text = read_note(path, encoding, limit=None)
    try:
        return parse_json(text) if isinstance(text, str) else _passed_over(text, problems)
    except BrokenJsonError as error:
        return _passed_over(Problem(str(path), error.lines_in + 1, str(error)), problems)


def is_coco_file(path: Path) -> bool:
    with suppress(OSError, DataError, BrokenJsonError), path.open("rb") as file:
        starts_so = _COCO_START.match(file.read(256).replace(b"\0", b""))
        return bool(starts_so) and _is_coco(parse_json(read_text(path)))
    return False


def listed_rows(document: Any) -> Iterator[dict[str, Any]]:
    """What a JSON document says of the photos that it names, as rows of metadata, each with a `file_name`."""
    if _is_coco(document):
        yield from _coco_rows(document)
    elif isinstance(document, dict):
        for name, value in document.items():
            for own in value if isinstance(value, list) else [value]:
                if isinstance(own, dict | str):
                    yield (own if isinstance(own, dict) else {"caption": own}) | {"file_name": name}
    elif isinstance(document, list):
        for row in _objects(document):
            if key := next((key for key in _NAME_FIELDS if key in row), None):
                yield {"file_name" if name == key else name: value for name, value in row.items()}


class ImageFinder:
    """COCO names a photo without its folder, and kohya's metadata often without its extension."""

    def __init__(self, images: Sequence[FolderFile]) -> None:
        self._images = images

    def find(self, written: object, listing: FolderFile) -> list[FolderFile]:
        """Those that fit best, so one unless the name is ambiguous. `captions_val2017.json` prefers `val2017/`."""
        parts = PurePosixPath(portable_name(str(written).strip().replace("\\", "/")).casefold()).parts

        def fit(image: FolderFile) -> tuple[int, bool, bool]:
            folders = image.name.casefold().split("/")[-2::-1]
            shared = sum(own == other for own, other in zip(folders, parts[-2::-1], strict=False))
            return shared, image.folder == listing.folder, bool(folders) and folders[0] in listing.name.casefold()

        fits = {image: fit(image) for image in self._by_name.get(parts[-1] if parts else "", ())}
        best = max(fits.values(), default=None)
        return [image for image, own in fits.items() if own == best]

    @cached_property
    def _by_name(self) -> Mapping[str, list[FolderFile]]:
        by_name = defaultdict(list)
        for image in self._images:
            name = portable_name(image.base_name).casefold()
            by_name[name].append(image)
            by_name[name.rpartition(".")[0]].append(image)
        return by_name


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


def _passed_over(problem: Problem, problems: Problems) -> None:
    problems.warning(problem.file, problem.line, f"{problem.message}; until then no caption is taken from it")
