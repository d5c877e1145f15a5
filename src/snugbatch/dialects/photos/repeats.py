"""How often a folder's photos come in an epoch: by its `multiply.txt`, or by a name such as kohya's `10_red fox`."""

import re
from collections.abc import Sequence
from pathlib import Path

from snugbatch.core.problems import Problem, Problems, count, quote
from snugbatch.dialects.photos.captions import read_note
from snugbatch.dialects.photos.files import FolderFile
from snugbatch.inputs.files import portable_name
from snugbatch.inputs.text import parse_number

MULTIPLY = "multiply.txt"
UNREAD_NAME = "the folder's name"

_MOST_REPEATS = 1_000_000  # More is a slip, and the plan would take all the memory there is.
_KOHYA_NAME = re.compile(r"([0-9]+)_(.*)", re.DOTALL)
# A number that is not a year, a date or the 01 of a sorted list, and then a word.
_LIKELY_KOHYA = re.compile(r"(?!19\d\d|20\d\d)[1-9]\d{0,3}_.*[^\W\d_]")


def multiplier(path: Path, problems: Problems, encoding: str | None) -> float:
    return _repeats(read_note(path, encoding), path, problems)


def kohya_folders(root: Path, images: Sequence[FolderFile], problems: Problems) -> dict[str, tuple[float, str]]:
    """Given an image of each folder: the repeats and the caption of those that are named that way, or lie in one."""
    names = [(image, _kohya_name(root, image.folder)) for image in images]
    if unnamed := [image for image, name in names if not name]:
        which = f"the photos of {count(len(unnamed), 'folder')}, such as this one, come once an epoch"
        problems.warning(unnamed[0].location, None, f"{which}; for repeats, give it a name such as '10_red fox'")
    return {image.folder: (_repeats(name[1], image.path, problems), name[2].strip()) for image, name in names if name}


def doubt_kohya(root: Path, images: Sequence[FolderFile], problems: Problems) -> None:
    """Given an image of each folder: warn of those whose names would mean something to kohya's trainers."""
    names = ((image, name) for image in images if (name := _kohya_name(root, image.folder)))
    if likely := [(image, name) for image, name in names if _LIKELY_KOHYA.match(name[0])]:
        (image, name), others = likely[0], len({name[0] for _, name in likely}) - 1
        message = (
            f"{UNREAD_NAME} {quote(name[0])}{f', like {others:,} more,' * bool(others)} is not read. Pass"
            f' folders="kohya" (--folders kohya) to have its photos {count(int(name[1]), "time")} an epoch, with'
            f' {quote(name[2].strip())} for a missing caption; or folders="plain" if the name means nothing'
        )
        problems.warning(image.location, None, message)


def _kohya_name(root: Path, folder: str) -> re.Match[str] | None:
    """The outermost below the root, as kohya looks no deeper; or else the root's own."""
    return next(filter(None, map(_KOHYA_NAME.fullmatch, [*folder.split("/"), portable_name(root.name)])), None)


def _repeats(text: str | Problem, path: Path, problems: Problems) -> float:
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
