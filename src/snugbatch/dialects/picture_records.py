"""Records that hold a picture and its text, under the names that Hugging Face datasets and WebDataset tars use."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from snugbatch.core.problems import quote
from snugbatch.dialects.photos.beside import is_pattern, path_beside
from snugbatch.dialects.photos.files import IMAGE_SUFFIXES
from snugbatch.dialects.photos.json_captions import is_coco_file
from snugbatch.inputs.block_records import BlockRecords
from snugbatch.inputs.compression import plain_suffix

IMAGE_KEYS = (
    "image",
    "img",
    "jpg",
    "jpeg",
    "png",
    "webp",
    "file_name",
    "filename",
    "image_path",
    "img_path",
    "path",
    "file",
)
CAPTION_KEYS = ("text", "caption", "txt", "prompt", "captions", "description")
LABEL_KEYS = ("text", "label", "txt", "gt.txt", "transcription", "ground_truth", "gt", "caption", "word")

_PACKED_SUFFIXES = (".parquet", ".pq", ".arrow", ".tar", ".tgz")
_RECORD_SUFFIXES = (*_PACKED_SUFFIXES, ".jsonl", ".ndjson", ".json")


def holds_records(given: Any) -> bool:
    """Whether this is records from Python, or files of them, and not a folder of images or an annotation file."""
    if not isinstance(given, str | os.PathLike):
        return True
    if not (path := Path(given).expanduser()).is_dir():
        return plain_suffix(path) in _RECORD_SUFFIXES and not (plain_suffix(path) == ".json" and is_coco_file(path))
    is_packed = False
    for _, _, names in os.walk(path):
        suffixes = {plain_suffix(name) for name in names[:100] if "metadata." not in name}
        if suffixes.intersection([*IMAGE_SUFFIXES, ".mdb"]):
            return False
        is_packed = is_packed or not suffixes.isdisjoint(_PACKED_SUFFIXES)
    return is_packed


def name_photos(records: BlockRecords, *, field: str | None, kept: Sequence[str]) -> None:
    """Gives "image", "caption" and each pattern among `kept`. A missing caption is empty, and is counted."""
    images = _name_images(records)
    for pattern in filter(is_pattern, kept):
        pathless = ValueError(f"the image has no path, so nothing lies beside it as {quote(pattern)}; name a field")
        records.given[pattern] = [path_beside(path, pattern) if path else pathless for path in map(_path_of, images)]
    captions = records.first_of(CAPTION_KEYS if field is None else (field,), 1)
    for number in np.flatnonzero(records.present).tolist():
        if captions[number] is None:
            records.tally("uncaptioned", "", number)
    records.given["caption"] = ["" if caption is None else _one_text(caption) for caption in captions]


def name_lines(records: BlockRecords, *, labelled: bool) -> None:
    """Gives "image", "label", and "path" for people to know the image by."""
    images = _name_images(records)
    missing = ValueError(f"the label is missing or empty; give it as one of {', '.join(LABEL_KEYS)}")
    labels = (
        missing if label in (None, "") else label
        for label in map(_one_text, records.first_of(LABEL_KEYS, 1) if labelled else ())
    )
    records.given["label"] = list(labels) if labelled else [""] * len(records)
    records.given["path"] = list(map(_path_of, images))


def _path_of(image: Any) -> str:
    path = image.get("path") if isinstance(image, Mapping) else image
    return path if isinstance(path, str) and not path.startswith("data:") else ""


def _name_images(records: BlockRecords) -> list[Any]:
    missing = ValueError(f"the record has no image; give it as one of {', '.join(IMAGE_KEYS)}")
    images = [missing if image is None else image for image in records.first_of(IMAGE_KEYS, 0)]
    records.given["image"] = images
    return images


def _one_text(value: Any) -> Any:
    if isinstance(value, list) and len(value) > 1:
        return ValueError(f"{quote(value)} holds several texts, so give the image one record for each")
    value = value[0] if isinstance(value, list) and value else value
    return value.strip() if isinstance(value, str) else value
