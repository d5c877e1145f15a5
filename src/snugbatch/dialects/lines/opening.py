"""From what a user gives to the records of its lines."""

import os
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from snugbatch.core.problems import DataError
from snugbatch.dialects.lines.annotations import annotation_source, table_reading
from snugbatch.dialects.lines.database import data_file, database_source
from snugbatch.dialects.lines.folder import folder_inputs, listing_in
from snugbatch.dialects.lines.records import line_weight, name_lines
from snugbatch.dialects.pictures import cut_by_images, is_packed
from snugbatch.inputs.blocks import Dialect
from snugbatch.inputs.files import InputFile, portable_name
from snugbatch.inputs.opening import find_inputs
from snugbatch.inputs.picture_folders import PictureFolder
from snugbatch.inputs.sources import Inputs, Reading


def open_lines(given: Any, reading: Reading, *, labelled: bool) -> tuple[Inputs, Dialect]:
    """Find the input of `Lines`. Unless it is `labelled`, only the images count."""
    reading = table_reading(replace(reading, media=True), labelled)
    inputs = _at(Path(given).expanduser(), reading, labelled) if isinstance(given, str | os.PathLike) else None
    return inputs or cut_by_images(find_inputs(given, reading), line_weight), partial(name_lines, labelled=labelled)


def _at(path: Path, reading: Reading, labelled: bool) -> Inputs | None:
    """An LMDB, a folder of images or an annotation file; or `None` for what any build reads."""
    if database := data_file(path):
        file = InputFile(database.absolute(), portable_name(database.name))
        return Inputs([file], lambda: [database_source(file, reading, labelled)], reading.root)
    if path.is_dir():
        if labelled and (listing := listing_in(path)):
            if reading.splits:  # So that a list which merges the folder's splits is refused.
                reading.splits.among(str(path), [listing.name])
            return _at(listing, reading, labelled)
        folder = PictureFolder(path, skip=reading.skip, splits=reading.splits)
        return None if folder.holds_records else replace(folder_inputs(folder, reading, labelled), root=path)
    if not path.is_file() or is_packed(path.name):
        return None
    root = path.parent if reading.root is None else Path(reading.root).expanduser()
    if not root.is_dir():
        raise DataError.at(root, None, "there is no such folder; give --root (root=) the one where image paths start")
    file = InputFile(path.absolute(), portable_name(path.name))
    return Inputs([file], lambda: [annotation_source(file, reading)], root)
