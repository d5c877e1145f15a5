"""Listing the photos of a folder tree, with where their captions are and how often each folder repeats."""

import errno
import os
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from snugbatch.core.problems import DataError, Problem, Problems, count, quote, warn
from snugbatch.core.types import StrPath
from snugbatch.dialects.photos.captions import CAPTION_SUFFIXES, read_note
from snugbatch.dialects.photos.metadata import METADATA_NAMES, NEXT_SOURCE, read_metadata
from snugbatch.inputs.files import InputFile, stored_name, walk
from snugbatch.inputs.text import parse_number

_IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".webp", ".jfif")
_OTHER_IMAGE_SUFFIXES = (".gif", ".tif", ".tiff", ".avif", ".heic", ".heif", ".jxl", ".jp2")
_MULTIPLY = "multiply.txt"
_MOST_REPEATS = 1_000_000  # More is a slip, and the plan would take all the memory there is.


class FolderFile(InputFile):
    location: str
    path: Path

    @property
    def folder(self) -> str:
        return self.name.rpartition("/")[0]


@dataclass(frozen=True, slots=True)
class Photo:
    image: FolderFile
    #: Where the caption may be, in order. If `caption` is known already, the metadata file that gave it.
    caption_files: tuple[FolderFile, ...]
    caption: str | None = None
    #: If fields are kept: the metadata file that lists the image, and its row there.
    row: tuple[FolderFile, Mapping[str, Any]] | None = None


class PhotoFolder:
    """The files below a folder, sorted by what they are for. Making one reads none of them."""

    def __init__(self, folder: StrPath, *, skip: StrPath, keep_rows: bool) -> None:
        self._keep_rows = keep_rows
        self.root = Path(os.path.abspath(Path(folder).expanduser()))  # noqa: PTH100 - a link keeps its own name
        if self.root.is_file():
            raise NotADirectoryError(errno.ENOTDIR, "is a file; give the folder that holds the images", str(folder))
        self._root_length = len(str(self.root).rstrip(os.sep)) + 1
        self.metadata: list[FolderFile] = []
        self.multipliers: list[FolderFile] = []
        self._images: list[FolderFile] = []
        self._other_images: list[FolderFile] = []
        self._captions: dict[tuple[str, str], FolderFile] = {}
        for path in walk(self.root, skip=skip):
            self._sort_in(path)
        if not self._images and not self.metadata:
            fix = f"check the path, or list images with other extensions in a {METADATA_NAMES[0]}"
            raise DataError.at(os.fspath(folder), None, f"this folder has no {', '.join(_IMAGE_SUFFIXES)} file; {fix}")

    def repeats(self, problems: Problems, *, encoding: str | None) -> dict[str, float]:
        """By folder, for those that have a `multiply.txt`."""
        return {file.folder: _multiplier(file.path, problems, encoding) for file in self.multipliers}

    def photos(self, problems: Problems, *, field: str | None, encoding: str | None) -> list[Photo]:
        """In order of path. An image comes once for each row of metadata that names it, and once if none does."""
        listed: dict[str, list[Photo]] = {}
        for file in sorted(self.metadata, key=lambda file: METADATA_NAMES.index(file.path.name.lower())):
            rows = self._rows_of(file, problems, field, encoding)
            if again := [name for name in rows if name in listed]:
                images = f"{count(len(again), 'image')}, such as {quote(again[0])}"
                message = f"another metadata file lists {images}, and its rows apply; remove them from one of the two"
                problems.warning(file.path, None, message)
            listed.update((name, photos) for name, photos in rows.items() if name not in listed)
        unlisted = [image for image in self._images if image.name not in listed]
        self._report_unlisted(unlisted, problems)
        self._report_passed_over([image for image in self._other_images if image.name not in listed])
        photos = [*map(self._photo, unlisted), *(photo for rows in listed.values() for photo in rows)]
        return sorted(photos, key=lambda photo: photo.image.name)

    def _sort_in(self, path: Path) -> None:
        name, suffix = path.name.lower(), path.suffix.lower()
        if suffix in _IMAGE_SUFFIXES:
            self._images.append(self._file(path))
        elif suffix in _OTHER_IMAGE_SUFFIXES:
            self._other_images.append(self._file(path))
        elif name == _MULTIPLY:
            self.multipliers.append(self._file(path))
        elif name in METADATA_NAMES:
            self.metadata.append(self._file(path))
        elif suffix in CAPTION_SUFFIXES:
            self._captions.setdefault((_without_suffix(path), suffix), self._file(path))

    def _file(self, path: Path) -> FolderFile:
        return FolderFile(path, stored_name(self.root, str(path)[self._root_length :]))

    def _photo(self, image: FolderFile) -> Photo:
        stem = _without_suffix(image.path)
        return Photo(image, tuple(filter(None, (self._captions.get((stem, suffix)) for suffix in CAPTION_SUFFIXES))))

    def _rows_of(
        self, metadata: FolderFile, problems: Problems, field: str | None, encoding: str | None
    ) -> dict[str, list[Photo]]:
        """By the image's name."""
        rows: dict[str, list[Photo]] = defaultdict(list)
        found = Problems()
        for path, caption, row in read_metadata(metadata.path, self.root, found, field=field, encoding=encoding):
            image = self._file(path)
            photo = self._photo(image) if caption is None else Photo(image, (metadata,), caption)
            rows[image.name].append(replace(photo, row=(metadata, row)) if self._keep_rows else photo)
        problems.extend(sorted(found, key=lambda problem: problem.line or 0))
        return rows

    def _report_unlisted(self, images: Iterable[FolderFile], problems: Problems) -> None:
        """Each is laid at the door of the nearest metadata file above it, if there is one."""
        by_folder = {file.folder: file for file in self.metadata}
        missed: dict[Path, list[str]] = defaultdict(list)
        for image in images if by_folder else ():
            folder = image.folder
            while folder and folder not in by_folder:
                folder = folder.rpartition("/")[0]
            if folder in by_folder:
                missed[by_folder[folder].path].append(image.name)
        for path, names in missed.items():
            message = f"has no row for {count(len(names), 'image')}, such as {quote(names[0])}; {NEXT_SOURCE}"
            problems.warning(path, None, message)

    def _report_passed_over(self, images: Collection[FolderFile]) -> None:
        if images:
            warn(
                f"{self.root}: passed over {count(len(images), 'image')} with another extension, such as"
                f" {quote(next(iter(images)).name)}; to use them, convert them or list them in a {METADATA_NAMES[0]}"
            )


def _without_suffix(path: Path) -> str:
    return unicodedata.normalize("NFC", str(path).rpartition(".")[0])


def _multiplier(path: Path, problems: Problems, encoding: str | None) -> float:
    text = read_note(path, encoding)
    try:
        if isinstance(text, Problem):
            raise ValueError(text.message)
        if (number := parse_number(text)) < 0:
            raise ValueError(f"{quote(text)} is negative; write 0 to leave the images out")
        if number > _MOST_REPEATS:
            raise ValueError(f"{quote(text)} is above the limit of {_MOST_REPEATS:,}; write a smaller number")
    except ValueError as error:
        problems.warning(path, None, f"{error}; until then it counts as 1")
        return 1.0
    return number
