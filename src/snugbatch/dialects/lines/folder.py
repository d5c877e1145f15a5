"""A folder of line images, each with its label in a file beside it, as tesseract and kraken keep them."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from snugbatch.core.findings import DOUBTED, Findings
from snugbatch.core.problems import DataError, Problem
from snugbatch.dialects.lines.records import line_weight
from snugbatch.dialects.pictures import IMAGE, TEXT
from snugbatch.inputs.files import InputFile, portable_name
from snugbatch.inputs.listing import Entry, ListedSource
from snugbatch.inputs.picture_folders import PictureFolder, read_note, stems
from snugbatch.inputs.sources import Inputs, Reading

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


def folder_inputs(folder: PictureFolder, reading: Reading, labelled: bool) -> Inputs:
    if reading.root is not None:
        raise ValueError("root is for an annotation file, whose paths start there; a folder is its own root")
    if not folder.images:
        raise DataError.at(folder.root, None, "this folder has no image, and no data.mdb of an LMDB; check the path")
    texts = folder.by_stem(".txt") if labelled else {}
    notes = {image: note for image in folder.images if (note := _note_of(image, texts))}
    if labelled and not notes:
        fix = "give their annotation file, or for inference pass labels=False (--no-labels)"
        raise DataError.at(folder.root, None, f"no image here has its label beside it as NAME.gt.txt; {fix}")

    def entries(found: Findings) -> Iterator[Entry]:
        for image in folder.images:
            file = folder.file(image)
            label = read_note(folder.file(notes[image]), reading.encoding) if image in notes else None
            if isinstance(label, Problem):
                found.problems.append(label)
            elif labelled and label is None:
                fault = "this image has no NAME.gt.txt beside it; write its label, or remove it"
                found.problems.error(file.name, None, fault)
            else:
                yield Entry(file, 0, {IMAGE: image, TEXT: label})
        for spare in sorted(set(folder.ending_in(".gt.txt") if labelled else ()).difference(notes.values())):
            found.tally(DOUBTED, "no image for {n label}, such as this one", folder.file(spare).name, None)

    source = ListedSource(
        InputFile(folder.root, portable_name(folder.root.name)),
        reading,
        entries,
        lambda entry: line_weight(folder.size(entry.record[IMAGE])),
        name=lambda entry: entry.file.name,
    )
    return Inputs(folder.files([*folder.images, *notes.values()]), lambda: [source], folder.root)


def _note_of(image: str, texts: Mapping[str, str]) -> str | None:
    whole, stem = stems(image)
    names = (start + end for end in (".gt", ".GT", "") for start in (whole, stem, _PROCESSED.sub("", stem)))
    return next((texts[name] for name in names if name in texts), None)
