"""How often a folder's photos come in an epoch: by its `multiply.txt`, or by a name such as kohya's `10_red fox`."""

import posixpath
import re
from typing import Literal, NamedTuple, TypeAlias

from snugbatch.core.findings import DOUBTED, Findings
from snugbatch.core.problems import Problem, count, quote
from snugbatch.inputs.files import portable_name
from snugbatch.inputs.picture_folders import PictureFolder, read_note

Folders: TypeAlias = Literal["plain", "kohya"] | None
MULTIPLY = "multiply.txt"

_MOST_REPEATS = 1_000_000  # More is a slip, and the plan would take all the memory there is.
_NUMBER = re.compile(r"\+?(\d+([.,]\d*)?|[.,]\d+)([eE][+-]?\d+)?")
_THOUSANDS_OR_DECIMALS = re.compile(r"\+?[1-9]\d{0,2},\d{3}")
_KOHYA_NAME = re.compile(r"([0-9]+)_(.*)", re.DOTALL)
# A number that is not a year, a date or the 01 of a sorted list, and then a word.
_LIKELY_KOHYA = re.compile(r"(?!19\d\d|20\d\d)[1-9]\d{0,3}_.*[^\W\d_]")


class FolderRule(NamedTuple):
    """What applies to the photos directly in one folder."""

    times: float
    #: For those without a caption of their own.
    caption: str = ""


class Repeats:
    def __init__(self, folder: PictureFolder, folders: Folders, encoding: str | None) -> None:
        self._folder, self._folders, self._encoding = folder, folders, encoding
        #: By the folder that each lies in.
        self.multipliers = {posixpath.dirname(path): path for path in folder.called(MULTIPLY)}
        self.are_given = bool(self.multipliers) or folders == "kohya"

    def rule_for(self, photo: str, found: Findings) -> FolderRule:
        """Call it with one photo of each folder."""
        parent = posixpath.dirname(photo)
        rule = self._by_name(parent, self._folder.file(photo).name, found)
        if parent not in self.multipliers:
            return rule
        file = self._folder.file(self.multipliers[parent])
        return rule._replace(times=_times(read_note(file, self._encoding), file.name, found))

    def _by_name(self, parent: str, place: str, found: Findings) -> FolderRule:
        # The outermost name below the root counts, as kohya looks no deeper; or else the root's own.
        names = map(portable_name, [*parent.split("/"), self._folder.root.name])
        name = next(filter(None, map(_KOHYA_NAME.fullmatch, names)), None)
        if self._folders == "kohya":
            if name:
                return FolderRule(_times(name[1], place, found), name[2].strip())
            message = "the photos of {n folder}, such as this one, come once an epoch; for repeats, give it a name"
            found.tally(DOUBTED, f"{message} such as '10_red fox'", place, None)
        elif self._folders is None and name and _LIKELY_KOHYA.match(name[0]):
            example = (
                f'{quote(name[0])} is not read. Pass folders="kohya" (--folders kohya) to have its photos'
                f" {count(int(name[1]), 'time')} an epoch, with {quote(name[2].strip())} for a missing caption"
            )
            message = 'the folder\'s name {first}; or folders="plain" if such names mean nothing ({n folder} in all)'
            found.tally(DOUBTED, message, place, None, example=example)
        return FolderRule(1.0)


def _times(text: str | Problem, place: str, found: Findings) -> float:
    """A number with a decimal point or a decimal comma. Anything else is a warning, and counts as 1."""
    if isinstance(text, Problem):
        fault = text.message
    elif not _NUMBER.fullmatch(written := text.strip("\"' ")):
        fault = f"{quote(text)} is not a number of times; write one such as 2 or 0.5, or 0 to leave the photos out"
    elif _THOUSANDS_OR_DECIMALS.fullmatch(written):
        fault = (
            f"{quote(text)} could mean {written.replace(',', '')} or {written.replace(',', '.')}; write one of those"
        )
    elif (times := float(written.replace(",", "."))) > _MOST_REPEATS:
        fault = f"{quote(text)} is above the limit of {_MOST_REPEATS:,}; write a smaller number"
    else:
        return times
    found.problems.warning(place, None, f"{fault}; until then it counts as 1")
    return 1.0
