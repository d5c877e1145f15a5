"""What photos and lines share: the keys of a record's image, the one text that goes with it, and lists of paths."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from numbers import Integral
from pathlib import Path
from typing import Any

from snugbatch.core.files import file_size
from snugbatch.core.findings import Findings
from snugbatch.core.problems import BadRecordError, quote
from snugbatch.inputs.blocks import Block, as_objects
from snugbatch.inputs.compression import plain_suffix
from snugbatch.inputs.files import InputFile
from snugbatch.inputs.listing import Entry, ListedSource, entries_of
from snugbatch.inputs.picture_folders import PACKED_SUFFIXES
from snugbatch.inputs.records import Record
from snugbatch.inputs.sources import Inputs, Reading, Source

#: A convention that has no keys of its own lists a record's image and its text under these.
IMAGE, TEXT = "__image", "__text"
IMAGE_KEYS = (
    *("image", "img", "jpg", "jpeg", "png", "webp"),
    *("file_name", "filename", "image_path", "img_path", "file_path", "filepath", "imagepath"),
    *("image_name", "img_name", "image_file", "img_file", "image_file_name", "path", "file"),
    *("images", "filenames", "paths", "files", "name"),
)

_NO_IMAGE = "the record has no image; give its path, or the image itself, under the key 'image' or 'file_name'"


def images_of(block: Block) -> list[Any]:
    images = as_objects(block.column(IMAGE, *IMAGE_KEYS, position=0))
    return [BadRecordError(_NO_IMAGE) if image is None or _is_blank(image) else image for image in images]


def texts_of(block: Block, keys: Sequence[str]) -> list[str | list[str] | BadRecordError | None]:
    """Each record's trimmed text, or several texts, under the first of these keys that it has."""
    return list(map(_texts, as_objects(block.column(TEXT, *keys, position=1))))


def path_of(image: Any) -> str:
    """The path that an image is given by, or comes with. It is empty if there is none."""
    path = image.get("path") if isinstance(image, Mapping) else image
    return path if isinstance(path, str) and not path.startswith("data:") else ""


def is_packed(name: str) -> bool:
    """Whether a file of this name usually holds its images itself."""
    return plain_suffix(name) in PACKED_SUFFIXES and not name.lower().endswith("metadata.parquet")


def cut_by_images(inputs: Inputs, weigh: Callable[[int], float]) -> Inputs:
    """Have the files that only name their images cut by what those weigh. `weigh` is given an image's bytes."""

    def recut(source: Source) -> Source:
        if source.file.path is None or is_packed(source.file.name):
            return source
        return list_of_images(source.file, source.reading, partial(entries_of, source), weigh)

    return replace(inputs, open=lambda: list(map(recut, inputs.open())))


def list_of_images(
    file: InputFile, reading: Reading, entries: Callable[[Findings], Iterable[Entry]], weigh: Callable[[int], float]
) -> Source:
    """A source of one file's records, whose images' paths decide where it is cut."""
    assert file.path is not None
    start = file.path.parent if reading.root is None else Path(reading.root).expanduser()

    def image(entry: Entry) -> str:
        return str(Record(entry.record).take(IMAGE, *IMAGE_KEYS) or entry.record)

    def weight(entry: Entry) -> float:
        written = image(entry)
        return len(written) + weigh(file_size(f"{start}/{written}") or file_size(written))

    return ListedSource(file, reading, entries, weight, name=image)


def _is_blank(value: Any) -> bool:
    return isinstance(value, str) and not value.strip()


def _texts(value: Any) -> str | list[str] | BadRecordError | None:
    if value is None:
        return None
    given = value if isinstance(value, list) else [value]
    if not all(isinstance(text, str | Integral) and not isinstance(text, bool) for text in given):
        return BadRecordError(f"{quote(value)} is not text; write it as a string")
    texts = [str(text).strip() for text in given]
    return texts if len(texts) > 1 else "".join(texts)
