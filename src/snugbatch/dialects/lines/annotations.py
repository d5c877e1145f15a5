"""Annotation files: a table with or without a header, JSON, or lines with only a space between path and label."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice

from snugbatch.core.findings import Findings
from snugbatch.core.problems import DataError, Problems, quote
from snugbatch.dialects.lines.records import LABEL_KEYS, line_weight
from snugbatch.dialects.pictures import IMAGE, IMAGE_KEYS, TEXT, list_of_images
from snugbatch.inputs.files import InputFile
from snugbatch.inputs.jsontext import BrokenJsonError, parse_json
from snugbatch.inputs.listing import Entry, entries_of
from snugbatch.inputs.opening import open_file
from snugbatch.inputs.records import folded
from snugbatch.inputs.sources import Reading, Source
from snugbatch.inputs.text import read_lines, read_text

_LINES_LOOKED_AT = 20
_EXTENSION = r'(?i:\.(?:png|jpe?g|jfif|bmp|webp|tiff?|gif))"?'
_AFTER_PATH = re.compile(rf"{_EXTENSION} *([\t;,|]| (?=\S))")
_ENDS_IN_PATH = re.compile(rf"{_EXTENSION}\s*\Z")
_PATH_AND_REST = re.compile(rf"(.*?{_EXTENSION})\s(.*)", re.DOTALL)  # Both may hold spaces.
_STARTS_AS_JSON = re.compile(r'\s*[\[{]\s*[\[{"]')
_MAPS_NAMES = re.compile(rf'\W*\{{\s*"[^"]*{_EXTENSION}\s*:')


def table_reading(reading: Reading, labelled: bool) -> Reading:
    """How to read any table of lines."""
    name_columns = partial(_name_columns, labelled=labelled)
    return replace(reading, keys=(*IMAGE_KEYS, *LABEL_KEYS), as_table=True, name_columns=name_columns)


def annotation_source(file: InputFile, reading: Reading) -> Source:
    first = [text for _, text in islice(_lines(file, reading, Problems()), _LINES_LOOKED_AT)]
    if _MAPS_NAMES.match("".join(first)):
        entries = partial(_mapped_entries, file, reading)
    elif (delimiter := _delimiter(first)) == " ":
        entries = partial(_spaced_entries, file, reading)
    else:
        entries = partial(entries_of, open_file(file, replace(reading, delimiter=delimiter)))
    return list_of_images(file, reading, entries, line_weight)


def _name_columns(cells: Sequence[str], *, labelled: bool) -> list[str] | None:
    if _is_header(cells, labelled):
        return None
    if labelled and len(cells) > 1 and _ENDS_IN_PATH.search(cells[1]) and not _ENDS_IN_PATH.search(cells[0]):
        raise ValueError(
            f"{quote(cells[0])} is no image, but the label {quote(cells[1])} is: the columns seem swapped; put the"
            " image's path first, or start the file with the header label<TAB>path"
        )
    return [IMAGE, TEXT] if labelled else [IMAGE, *("" for _ in cells[1:])]


def _is_header(cells: Sequence[str], labelled: bool) -> bool:
    names = set(map(folded, cells))
    is_named = not names.isdisjoint(IMAGE_KEYS) and not (labelled and names.isdisjoint(LABEL_KEYS))
    return is_named and not any(map(_ENDS_IN_PATH.search, cells))


def _delimiter(texts: Sequence[str]) -> str | None:
    """A tab if there is one, or else what stands after most of the paths. JSON has none."""
    if _STARTS_AS_JSON.match("".join(texts)):
        return None
    if any("\t" in text.strip() for text in texts):
        return "\t"
    ends = Counter(after[1] for text in texts if (after := _AFTER_PATH.search(text)))
    return max(ends, key=ends.__getitem__, default=None)


def _spaced_entries(file: InputFile, reading: Reading, found: Findings) -> Iterator[Entry]:
    for line, text in _lines(file, reading, found.problems):
        if parts := _PATH_AND_REST.match(text):
            yield Entry(file, line, {IMAGE: parts[1].strip().strip('"'), TEXT: parts[2]})
        elif text.strip() and not _is_header(text.split(), labelled=True):
            yield Entry(file, line, {IMAGE: text})


def _mapped_entries(file: InputFile, reading: Reading, _: Findings) -> Iterator[Entry]:
    """One JSON object with a label under each image's name, as docTR's `labels.json` is."""
    assert file.path is not None
    try:
        labels = parse_json(read_text(file.path, encoding=reading.encoding))
    except BrokenJsonError as error:
        raise DataError.at(file.path, error.lines_in + 1, str(error)) from None
    return (Entry(file, 0, {IMAGE: path, TEXT: label}) for path, label in labels.items())


def _lines(file: InputFile, reading: Reading, problems: Problems) -> Iterator[tuple[int, str]]:
    assert file.path is not None
    return read_lines(file.path, problems, encoding=reading.encoding)
