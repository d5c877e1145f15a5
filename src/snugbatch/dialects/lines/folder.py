"""A folder of line images, each with its label in a file beside it, as tesseract and kraken keep them."""

import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from snugbatch.core.problems import DataError, Problem, Problems, count, quote
from snugbatch.core.types import StrPath
from snugbatch.dialects.lines.annotations import Annotation, label_fault
from snugbatch.dialects.photos.captions import read_note
from snugbatch.dialects.photos.files import IMAGE_SUFFIXES, OTHER_IMAGE_SUFFIXES, FolderFile, FolderFiles, whole_stem
from snugbatch.inputs.files import portable_name

_LISTING_NAME = re.compile(r"(?i)(metadata|labels?|gt|annotations?)\.(txt|tsv|csv|jsonl?|parquet)")
_PROCESSED = re.compile(r"\.(bin|nrm|raw)\Z")  # OCRopus has 0001.bin.png with 0001.gt.txt.


def listing_in(folder: Path) -> Path | None:
    """The one file that labels a folder's images, such as `metadata.jsonl` or `labels.txt`, unless each has its own."""
    if any(folder.glob("*.gt.txt")):
        return None
    found = sorted(path for path in folder.iterdir() if _LISTING_NAME.fullmatch(path.name))
    if len(found) > 1:
        raise DataError.at(folder, None, f"both {found[0].name} and {found[1].name} may hold the labels; give one")
    return next(iter(found), None)


class LineFolder:
    """Unless it is `labelled`, only the images count."""

    def __init__(self, folder: Path, *, skip: StrPath, labelled: bool, encoding: str | None) -> None:
        files = FolderFiles(folder, skip=skip)
        self.root, self.name = files.root, portable_name(files.root.name)
        self._labelled, self._encoding = labelled, encoding
        self._notes = files.by_stem(".txt") if labelled else {}
        self._labels = {
            image: self._label_of(image) for image in files.ending_in(*IMAGE_SUFFIXES, *OTHER_IMAGE_SUFFIXES)
        }
        if not self._labels:
            raise DataError.at(folder, None, "this folder has no image, and no data.mdb of an LMDB; check the path")
        if labelled and not any(self._labels.values()):
            fix = "give their annotation file, or for inference pass labels=False (--no-labels)"
            raise DataError.at(folder, None, f"no image here has its label beside it as NAME.gt.txt; {fix}")

    def paths(self) -> Iterator[Path]:
        return (file.path for pair in self._labels.items() for file in pair if file)

    def annotations(self, problems: Problems) -> Iterator[Annotation]:
        for image, note in self._labels.items():
            label = read_note(note.location, self._encoding) if note else ""
            place = f"{self.name}/{(note or image).name}"
            if isinstance(label, Problem):
                problems.append(replace(label, file=place))
            elif self._labelled and note is None:
                problems.error(place, None, "this image has no NAME.gt.txt beside it; write its label, or remove it")
            elif self._labelled and (fault := label_fault(image.name, label)):
                problems.error(place, None, fault)
            else:
                yield Annotation(0, image.name, label, image.path, {})
        used = set(self._labels.values())
        if spare := [note.name for stem, note in self._notes.items() if stem.endswith(".gt") and note not in used]:
            problems.warning(self.name, None, f"no image for {count(len(spare), 'label')}, such as {quote(spare[0])}")

    def _label_of(self, image: FolderFile) -> FolderFile | None:
        stems = whole_stem(image), image.stem, _PROCESSED.sub("", image.stem)
        return next(filter(None, (self._notes.get(stem + end) for end in (".gt", ".GT", "") for stem in stems)), None)
