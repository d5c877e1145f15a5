"""A folder tree as photos to train on: which files are photos, what describes them, and how often each comes."""

import errno
import os
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal, TypeAlias

from snugbatch.core.files import stamp
from snugbatch.core.problems import DataError, count, quote, warn
from snugbatch.core.types import StrPath
from snugbatch.dialects.photos.beside import is_pattern, masks_among, path_beside
from snugbatch.dialects.photos.captions import CAPTION_SUFFIXES
from snugbatch.dialects.photos.descriptions import Descriptions, Photo
from snugbatch.dialects.photos.files import IMAGE_SUFFIXES, OTHER_IMAGE_SUFFIXES, FolderFile, FolderFiles
from snugbatch.dialects.photos.json_captions import is_coco_file
from snugbatch.dialects.photos.metadata import METADATA_NAMES
from snugbatch.dialects.photos.repeats import MULTIPLY, UNREAD_NAME, doubt_kohya, kohya_folders, multiplier
from snugbatch.fields.findings import Findings
from snugbatch.inputs.block_records import GUESSED
from snugbatch.inputs.files import locate, portable_name
from snugbatch.inputs.names import find_field

Folders: TypeAlias = Literal["plain", "kohya"] | None


class PhotoFolder:
    """`given` is a folder, or COCO's file of captions. `kept` are the keys of the fields to keep, patterns included.

    `as_first_released` reads only what the first release knew of, so that its stores are still up to date.
    """

    def __init__(
        self,
        given: StrPath,
        *,
        root: StrPath | None,
        skip: StrPath,
        field: str | None,
        folders: Folders,
        kept: Collection[str],
        encoding: str | None,
        as_first_released: bool = False,
    ) -> None:
        self.files, coco = _listed(given, root, skip)
        self.root, self.found = self.files.root, Findings()
        self.patterns, self._row_keys = [*filter(is_pattern, kept)], [key for key in kept if not is_pattern(key)]
        self._described = Descriptions(self.files, self.found, field=field, kept=self._row_keys, encoding=encoding)
        self._described.whole_names = not as_first_released
        #: The inputs beside the photos and their text files, each with its stamp from before it was read.
        self.read = self._described.read
        self._masks: set[FolderFile] = set()

        photos = self._photos(given, as_first_released) if coco is None else self._described.in_coco(coco)
        self._described.rows.warn_of_rows_without()
        photos.sort(key=lambda photo: photo.image.name)
        self.multipliers = self.files.called([MULTIPLY])
        self.read |= {file: stamp(file.location) for file in self.multipliers}
        #: By folder, for those that say.
        self.repeats = {file.folder: multiplier(file.path, self.found.problems, encoding) for file in self.multipliers}
        named = self._as_kohya(photos) if folders == "kohya" else photos
        #: In order of path. An image comes once for each row that gives it a caption, and once if none does.
        self.photos = [photo for photo in named if self.repeats.get(photo.image.folder) != 0]
        if folders is None:
            doubt_kohya(self.root, _first_in_each_folder(self.photos), self.found.problems)
        if left_out := len(self._masks) + len(photos) - len(self.photos):
            self.found.info["left_out"] = left_out
        self.found.assets["repeats"] = self.repeats or None

    def has_newer_conventions(self) -> bool:
        """Whether the first release may have passed over captions here, or taken masks for photos."""
        images = self.files.ending_in(*IMAGE_SUFFIXES)
        notes = self.files.ending_in(*CAPTION_SUFFIXES)
        return bool(
            self.files.called(METADATA_NAMES[2:])
            or (self.files.ending_in(".json") and not all(photo.caption_files for photo in self.photos))
            or any(note.stem.lower().endswith(IMAGE_SUFFIXES) for note in notes)
            or masks_among(images, images, lambda _: False)
            or any(problem.message.startswith(UNREAD_NAME) for problem in self.found.problems)
        )

    def _photos(self, given: StrPath, as_first_released: bool) -> list[Photo]:
        described, images = self._described, self.files.ending_in(*IMAGE_SUFFIXES)
        metadata = self.files.called(METADATA_NAMES[:2] if as_first_released else METADATA_NAMES)
        if not images and not metadata:
            fix = f"check the path, or list images with other extensions in a {METADATA_NAMES[0]}"
            raise DataError.at(os.fspath(given), None, f"this folder has no {', '.join(IMAGE_SUFFIXES)} file; {fix}")
        listed = described.in_metadata(metadata)
        others = self.files.ending_in(*OTHER_IMAGE_SUFFIXES)
        taken = self._taken_by_fields([*images, *others], (photo for rows in listed.values() for photo in rows))
        unlisted = [image for image in images if image.name not in listed and image.location not in taken]
        if not as_first_released:
            unlisted = self._without_masks(unlisted, images)
            listed |= described.in_json(unlisted)
            unlisted = [image for image in unlisted if image.name not in listed]
        described.report_unlisted(unlisted, metadata)
        if others := [image for image in others if image.name not in listed and image.location not in taken]:
            warn(
                f"{self.root}: passed over {count(len(others), 'image')} with another extension, such as"
                f" {quote(others[0].name)}; to use them, convert them or list them in a {METADATA_NAMES[0]}"
            )
        return [*map(described.photo, unlisted), *(photo for rows in listed.values() for photo in rows)]

    def _taken_by_fields(self, images: Sequence[FolderFile], listed: Iterable[Photo]) -> set[str]:
        """The files that a kept field takes, by a pattern or from a row. They are no photos themselves."""
        paths = [path_beside(image.location, pattern) for pattern in self.patterns for image in images]
        for file, row in (photo.row for photo in listed if photo.row):
            values = (row.get(find_field(row, key) or key) for key in self._row_keys)
            paths += [os.path.normpath(file.path.parent / value) for value in values if isinstance(value, str)]
        return {str(locate("", path)) for path in paths}

    def _without_masks(self, unlisted: list[FolderFile], images: Sequence[FolderFile]) -> list[FolderFile]:
        by_pattern = masks_among(unlisted, images, lambda image: bool(self._described.photo(image).caption_files))
        for pattern, masks in by_pattern.items():
            self._masks.update(masks)
            self.read |= {mask: stamp(mask.location) for mask in masks}
            self.found.tally(GUESSED, "a mask, not a photo", masks[0].location, None, len(masks))
            message = (
                f"left out {count(len(masks), 'mask')} like this one; to have each beside its photo, pass"
                f" keep={{'mask': fields.Image({pattern!r})}} (--keep 'mask=image,key={pattern}')"
            )
            self.found.problems.warning(masks[0].location, None, message)
        return [image for image in unlisted if image not in self._masks] if self._masks else unlisted

    def _as_kohya(self, photos: list[Photo]) -> list[Photo]:
        named = kohya_folders(self.root, _first_in_each_folder(photos), self.found.problems)
        self.repeats = {folder: repeats for folder, (repeats, _) in named.items()} | self.repeats
        return [replace(photo, folder_caption=named.get(photo.image.folder, (1, None))[1]) for photo in photos]


def _listed(given: StrPath, root: StrPath | None, skip: StrPath) -> tuple[FolderFiles, FolderFile | None]:
    path = Path(given).expanduser().absolute()
    if is_coco_file(path):
        beside = path.parent.parent if path.parent.name.lower() == "annotations" else path.parent
        return FolderFiles(beside if root is None else root, skip=skip), FolderFile(path, portable_name(path.name))
    if path.is_file():
        raise NotADirectoryError(errno.ENOTDIR, "is a file; give the folder that holds the images", str(given))
    if root is not None:
        raise ValueError("root is for records or COCO's file, whose paths start there; a folder is its own root")
    return FolderFiles(given, skip=skip), None


def _first_in_each_folder(photos: Sequence[Photo]) -> list[FolderFile]:
    return sorted({photo.image.folder: photo.image for photo in reversed(photos)}.values(), key=lambda file: file.name)
