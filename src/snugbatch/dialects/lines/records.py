"""The keys of a line's record, whatever listed it."""

import unicodedata

from snugbatch.core.problems import BadRecordError, quote
from snugbatch.dialects.pictures import images_of, path_of, texts_of
from snugbatch.inputs.blocks import Block, Values

LABEL_KEYS = (
    *("text", "label", "txt", "gt.txt", "transcription", "ground_truth", "groundtruth", "gt", "caption", "word"),
    *("texts", "labels", "transcriptions", "captions", "words"),
)


def name_lines(block: Block, *, labelled: bool) -> dict[str, Values]:
    """Give the images, their labels, and a path for people to know each image by."""
    block.known = ("bbox", "box", "bounding_box", "polygon", "crop")  # The line would be only a part of its image.
    images = images_of(block)
    labels = list(map(_checked, texts_of(block, LABEL_KEYS))) if labelled else [""] * len(block)
    return {"images": images, "path": [_as_stored(path_of(image)) for image in images], "labels": labels}


def line_weight(file_bytes: int) -> float:
    """A line weighs more than its file: the time to decode it, and the room for its pixels."""
    return file_bytes + (8 << 10)


def _as_stored(path: str) -> str:
    return unicodedata.normalize("NFC", path.strip().replace("\\", "/")).encode(errors="backslashreplace").decode()


def _checked(label: str | list[str] | BadRecordError | None) -> str | BadRecordError:
    if not label:
        return BadRecordError("the label is missing or empty; write it after the path, or under the key 'text'")
    if isinstance(label, list) or (isinstance(label, str) and "\n" in label):
        return BadRecordError(
            f"the label {quote(label)} has a line break or several texts; give each line its own image"
        )
    return label
