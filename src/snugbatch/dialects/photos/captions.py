"""The caption of a photo that no row gives one: from a text file beside it, from its folder, or from its name."""

import posixpath
import re
from collections.abc import Collection, Sequence

from snugbatch.core.findings import GUESSED, READ, Findings
from snugbatch.core.problems import count, quote
from snugbatch.dialects.photos.repeats import MULTIPLY
from snugbatch.inputs.files import portable_name
from snugbatch.inputs.picture_folders import PACKED_SUFFIXES, PictureFolder, read_note, stems

NEXT_SOURCE = "the next source of a caption applies"

_SHOWN_NAMES = 3
_MAY_HOLD_CAPTIONS = (".txt", ".caption", ".captions", ".tags", ".csv", ".tsv", ".json", ".jsonl", ".yaml")
_ABOUT_THE_FOLDER = re.compile(rf"(?i)(readme|licen[cs]e).*|{re.escape(MULTIPLY)}")
# What cameras and scrapers call files: one usual word at most, and then no other word, or a hash.
_NO_DESCRIPTION = re.compile(
    r"(?i)(img|image|dsc[nf]?|pxl|dji|gopr|photo|pic|picture|frame|coco|ilsvrc|screen ?shot|untitled|download)?"
    r"([\W\d]*|.*\d.*\d.*\d.*\d.*|(?=.*\d)[0-9a-f-]{8,})"
)


def notes_beside(folder: PictureFolder) -> dict[str, list[str]]:
    """For each image that has any, the text files that may hold its caption. The first that can be read applies."""
    kinds = list(filter(None, map(folder.by_stem, (".txt", ".caption"))))
    notes = (
        (image, [kind[stem] for kind in kinds for stem in stems(image) if stem in kind]) for image in folder.images
    )
    return {image: own for image, own in notes if own}


def caption_in_notes(folder: PictureFolder, notes: Sequence[str], encoding: str | None, found: Findings) -> str | None:
    for file in map(folder.file, notes):
        text = read_note(file, encoding)
        if isinstance(text, str):
            found.tally(READ, f"*.{file.name.rpartition('.')[2].lower()}", file.name, None)
            return text
        found.problems.warning(text.file, text.line, f"{text.message}; until then {NEXT_SOURCE}")
    return None


def caption_in_name(photo: str) -> str:
    """`cats/a red fox_001.png` gives "a red fox"."""
    name = photo.rpartition("/")[2]
    return portable_name(name.rpartition(".")[0] or name).partition("_")[0].strip()


def report_named(
    folder: PictureFolder, named: Sequence[str], total: int, used: Collection[str], found: Findings
) -> None:
    """Count the photos whose caption is their name. Warn too, unless all `total` are so, and their names describe.

    `used` are the files that some caption came from.
    """
    first = folder.file(named[0]).name
    found.tally(GUESSED, "a caption from the file's name", first, None, len(named))
    others = folder.ending_in(*_MAY_HOLD_CAPTIONS, *PACKED_SUFFIXES)
    unread = [path for path in others if path not in used and not _ABOUT_THE_FOLDER.fullmatch(posixpath.basename(path))]
    if len(named) == total and not unread and not any(map(_NO_DESCRIPTION.fullmatch, map(caption_in_name, named))):
        return
    shown = ", ".join(f"{quote(photo)} gets {quote(caption_in_name(photo))}" for photo in named[:_SHOWN_NAMES])
    message = (
        f"no caption for {count(len(named), 'photo')} of {total:,}, so the file's name is taken: {shown};"
        " write each into NAME.txt, or all into a metadata.csv with the columns file_name and text"
    )
    if unread:
        message += f". No caption was taken from {count(len(unread), 'other file')}, such as {quote(unread[0])}"
    found.problems.warning(first, None, message)
