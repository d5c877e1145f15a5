"""Where a folder's captions came from, once its photos have been read."""

import re
from collections import Counter

from snugbatch.core.problems import count, quote
from snugbatch.dialects.photos.captions import caption_in_name
from snugbatch.dialects.photos.files import FolderFile
from snugbatch.dialects.photos.folder import PhotoFolder
from snugbatch.dialects.photos.repeats import MULTIPLY
from snugbatch.fields.findings import Findings
from snugbatch.inputs.block_records import GUESSED, READ

_SHOWN_NAMES = 3
_TEXT_SUFFIXES = (".txt", ".caption", ".captions", ".tags", ".csv", ".tsv", ".json", ".jsonl", ".parquet", ".yaml")
_ABOUT_THE_FOLDER = re.compile(rf"(?i)(readme|licen[cs]e).*|{re.escape(MULTIPLY)}")
# What cameras and scrapers call files: one usual word at most, and then no other word, or a hash.
_NO_DESCRIPTION = re.compile(
    r"(?i)(img|image|dsc[nf]?|pxl|dji|gopr|photo|pic|picture|frame|coco|ilsvrc|screen ?shot|untitled|download)?"
    r"([\W\d]*|.*\d.*\d.*\d.*\d.*|(?=.*\d)[0-9a-f-]{8,})"
)


def account_for_captions(folder: PhotoFolder, found: Findings) -> None:
    """Captions from file names are a guess. It is a warning too, unless all of them are, and they read like words."""
    bad, faulty = {problem.file for problem in found.problems.errors}, {problem.file for problem in found.problems}
    photos = [photo for photo in folder.photos if photo.image.location not in bad]
    sources: Counter[str] = Counter()
    named: list[FolderFile] = []
    for photo in photos:
        if photo.caption is not None:
            continue
        if note := next((file for file in photo.caption_files if file.location not in faulty), None):
            sources[f"*.{note.name.rpartition('.')[2].lower()}"] += 1
        elif photo.folder_caption:
            sources["the folder's name"] += 1
        else:
            named.append(photo.image)
    for source, times in sources.items():
        found.tally(READ, source, "", None, times)
    if not named:
        return
    found.tally(GUESSED, "a caption from the file's name", named[0].location, None, len(named))
    unread = _unread_texts(folder)
    if len(named) < len(photos) or unread or any(_NO_DESCRIPTION.fullmatch(caption_in_name(image)) for image in named):
        first = ", ".join(f"{quote(image.name)} gets {quote(caption_in_name(image))}" for image in named[:_SHOWN_NAMES])
        message = (
            f"no caption for {count(len(named), 'photo')} of {len(photos):,}, so the file's name is taken: {first};"
            " write each into NAME.txt, or all into a metadata.csv with the columns file_name and text"
        )
        if unread:
            message += f". No caption was taken from {count(len(unread), 'other file')}, such as {quote(unread[0])}"
        found.problems.warning(named[0].location, None, message)


def _unread_texts(folder: PhotoFolder) -> list[str]:
    used = {file for photo in folder.photos for file in photo.caption_files}
    files = (file for file in folder.files.ending_in(*_TEXT_SUFFIXES) if file not in used)
    return [file.name for file in files if not _ABOUT_THE_FOLDER.fullmatch(file.base_name)]
