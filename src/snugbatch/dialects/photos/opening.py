"""From what a user gives to the records of its photos."""

import errno
import os
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from snugbatch.core.checks import one_of
from snugbatch.core.problems import DataError, quote
from snugbatch.dialects.photos.folder import PhotoFolder
from snugbatch.dialects.photos.records import caption_keys, is_pattern, name_photos, photo_weight
from snugbatch.dialects.photos.repeats import Folders
from snugbatch.dialects.photos.rows import METADATA_NAMES, is_coco_file
from snugbatch.dialects.pictures import IMAGE_KEYS, cut_by_images
from snugbatch.inputs.blocks import Dialect
from snugbatch.inputs.files import InputFile, portable_name
from snugbatch.inputs.opening import find_inputs
from snugbatch.inputs.picture_folders import IMAGE_SUFFIXES, PHOTO_SUFFIXES, PictureFolder
from snugbatch.inputs.sources import Inputs, Reading


def open_photos(
    given: Any, reading: Reading, *, field: str | None, folders: Folders, kept: Mapping[str, tuple[str, bool]]
) -> tuple[Inputs, Dialect]:
    """Find the input of `Images`. `kept` gives each kept field's key, and whether the field takes paths."""
    if not isinstance(field, str | None):
        raise TypeError(f"field must be the name of a column, not {quote(field)}")
    one_of("folders", folders, (None, "plain", "kohya"))
    reading = replace(reading, media=True)
    patterns = {name: key for name, (key, _) in kept.items() if is_pattern(key)}
    dialect = partial(name_photos, field=field, patterns=patterns)

    folder, coco = _folder_of(given, reading) if isinstance(given, str | os.PathLike) else (None, None)
    if folder is not None:
        photos = PhotoFolder(folder, coco, reading, field=field, folders=folders, kept=dict(kept.values()))
        return photos.inputs(), partial(dialect, repeated=photos.repeats.are_given)
    if folders == "kohya":
        raise ValueError('folders="kohya" is for a folder of photos, and these are records; leave it out')
    inputs = find_inputs(given, replace(reading, keys=(*IMAGE_KEYS, *caption_keys(field))))
    return cut_by_images(inputs, photo_weight), dialect


def _folder_of(given: str | os.PathLike[str], reading: Reading) -> tuple[PictureFolder | None, InputFile | None]:
    """The folder of the photos, and COCO's file if that was given. Records have neither."""
    path = Path(given).expanduser().absolute()
    if is_coco_file(path):
        beside = path.parent.parent if path.parent.name.lower() == "annotations" else path.parent
        folder = PictureFolder(beside if reading.root is None else reading.root, skip=reading.skip)
        return folder, InputFile(path, portable_name(path.name))
    if path.suffix.lower() in IMAGE_SUFFIXES and not path.is_dir():
        raise NotADirectoryError(errno.ENOTDIR, "is no folder; give the one that holds the images", os.fspath(given))
    if not path.is_dir() or (folder := PictureFolder(path, skip=reading.skip, splits=reading.splits)).holds_records:
        return None, None
    if reading.root is not None:
        raise ValueError("root is for records or COCO's file, whose paths start there; a folder is its own root")
    if not folder.ending_in(*PHOTO_SUFFIXES) and not folder.called(*METADATA_NAMES):
        fix = f"check the path, or list images with other extensions in a {METADATA_NAMES[0]}"
        raise DataError.at(os.fspath(given), None, f"this folder has no {', '.join(PHOTO_SUFFIXES)} file; {fix}")
    return folder, None
