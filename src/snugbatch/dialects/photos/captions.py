"""Where each photo of a folder gets its caption, and what to tell the user of it."""

import posixpath
import re
from collections import Counter
from collections.abc import Iterable, Sequence

from snugbatch.core.findings import GUESSED, READ, Findings
from snugbatch.core.problems import count, quote
from snugbatch.dialects.photos.repeats import MULTIPLY
from snugbatch.inputs.files import InputFile, portable_name
from snugbatch.inputs.picture_folders import PACKED_SUFFIXES, PictureFolder, read_note, stems

NEXT_SOURCE = "the next source of a caption applies"

_SHOWN_NAMES = 3
_MAY_HOLD_CAPTIONS = (".txt", ".caption", ".captions", ".tags", ".csv", ".tsv", ".json", ".jsonl", ".yaml")
_ABOUT_THE_FOLDER = re.compile(rf"(?i)(readme|licen[cs]e).*|{re.escape(MULTIPLY)}")
# What cameras and scrapers call files: one usual word at most, and then no other word, a number, a date or a hash.
_NO_DESCRIPTION = re.compile(
    r"(?i)(img|image|dsc[nf]?|pxl|dji|gopr|photo|pic|picture|frame|coco|ilsvrc|screen ?shot|untitled|download)?"
    r"([\W\d]*|([^\s\d]*\d){4}\S*|(\D*\d){8}.*|(?=.*\d)[0-9a-f-]{8,})"
)


def notes_beside(folder: PictureFolder) -> dict[str, list[str]]:
    """For each image that has any, the text files that may hold its caption. The first that can be read applies."""
    kinds = list(filter(None, map(folder.by_stem, (".txt", ".caption"))))
    notes = (
        (image, [kind[stem] for kind in kinds for stem in stems(image) if stem in kind]) for image in folder.images
    )
    return {image: own for image, own in notes if own}


class Captions:
    """Gives the captions of a folder's photos one by one, and then reports where they came from."""

    def __init__(self, folder: PictureFolder, encoding: str | None, found: Findings) -> None:
        self._folder, self._encoding, self._found = folder, encoding, found
        self._sources: Counter[str] = Counter()
        self._files_read: set[str] = set()
        self._named: list[str] = []
        self._from_rows = 0

    def count_row(self, file: InputFile) -> None:
        """Note that a row of this file gave a caption."""
        self._from_rows += 1
        self._files_read.add(file.name)

    def of(self, photo: str, notes: Sequence[str], from_folder: str) -> str:
        """Take it from the first of the `notes` that can be read, or else from the folder, or else from the name."""
        for file in map(self._folder.file, notes):
            text = read_note(file, self._encoding)
            if isinstance(text, str):
                self._sources[f"*.{file.name.rpartition('.')[2].lower()}"] += 1
                return text
            self._found.problems.warning(text.file, text.line, f"{text.message}; until then {NEXT_SOURCE}")
        if from_folder:
            self._sources["the folder's name"] += 1
            return from_folder
        self._named.append(photo)
        return _caption_in_name(photo)

    def report(self, notes: Iterable[str]) -> None:
        """A caption from a name is a guess. It is a warning too, unless all are so and the names describe something."""
        for source, times in self._sources.items():
            self._found.tally(READ, source, "", None, times)
        if not (named := self._named):
            return
        first, total = self._folder.file(named[0]).name, len(named) + self._from_rows + self._sources.total()
        self._found.tally(GUESSED, "a caption from the file's name", first, None, len(named))
        unread = self._unread_files(self._files_read.union(notes))
        if len(named) == total and not unread and all(map(_caption_in_name, named)):
            return
        shown = ", ".join(f"{quote(photo)} gets {quote(_caption_in_name(photo))}" for photo in named[:_SHOWN_NAMES])
        message = (
            f"no caption for {count(len(named), 'photo')} of {total:,}, so the file's name is taken, if it has words:"
            f" {shown}; write each into NAME.txt, or all into a metadata.csv with the columns file_name and text"
        )
        if unread:
            message += f". No caption was taken from {count(len(unread), 'other file')}, such as {quote(unread[0])}"
        self._found.problems.warning(first, None, message)

    def _unread_files(self, known: set[str]) -> list[str]:
        paths = (path for path in self._folder.ending_in(*_MAY_HOLD_CAPTIONS, *PACKED_SUFFIXES) if path not in known)
        return [path for path in paths if not _ABOUT_THE_FOLDER.fullmatch(posixpath.basename(path))]


def _caption_in_name(photo: str) -> str:
    """`cats/a red fox_001.png` gives "a red fox", and `IMG_2041.png` nothing."""
    name = photo.rpartition("/")[2]
    caption = portable_name(name.rpartition(".")[0] or name).partition("_")[0].strip()
    return "" if _NO_DESCRIPTION.fullmatch(caption) else caption
