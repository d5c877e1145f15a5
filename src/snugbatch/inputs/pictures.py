"""A record's image, however it is given, checked and described for a store."""

import base64
import io
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from snugbatch.core.hashing import hash_content, short_hash
from snugbatch.core.problems import quote
from snugbatch.inputs.blocks import Block
from snugbatch.inputs.images import check_image, read_size


class Picture(NamedTuple):
    """What a store keeps of an image: its path, or else its file."""

    path: str
    file: bytes
    width: int
    height: int
    file_bytes: int
    #: The low half of the hash, which is checked whenever a linked file is loaded.
    checksum: int
    hash: int


def take_picture(value: Any, block: Block, row: int, *, quick: bool) -> tuple[Picture, bytes]:
    """Check an image by decoding it or, if `quick`, by its header. Also gives its file's content."""
    source = image_source(value)
    if isinstance(source, bytes):
        with naming(value):
            size = read_size(io.BytesIO(source)) if quick else check_image(source)
        return Picture("", source, *size, len(source), 0, hash_content(source)), source
    link = block.link(row, source)
    with naming(source):
        content = _large_file(link.path) if link.content is None else link.content
        size = read_size(io.BytesIO(content)) if quick else check_image(content)
    content_hash = link.hash or 0
    return Picture(link.name, b"", *size, len(content), short_hash(content_hash), content_hash), content


@contextmanager
def naming(value: Any) -> Iterator[None]:
    """Put an image's path, if it has one, before what is found wrong with it."""
    try:
        yield
    except ValueError as error:
        path = value.get("path") if isinstance(value, Mapping) else value
        raise ValueError(f"{quote(path)}: {error}" if is_path(path) and path else str(error)) from None


def image_source(value: Any) -> bytes | str:
    """An image file's bytes, or its path as the record gives it."""
    if isinstance(value, Mapping):
        value = value.get("bytes") or value.get("path") or value
    if isinstance(value, np.ndarray) and value.dtype == np.uint8 and value.ndim in (2, 3):
        return _as_png(value)
    if isinstance(value, str) and value.startswith("data:"):
        try:
            return base64.b64decode(value.partition("base64,")[2], validate=True)
        except ValueError:
            raise ValueError(f"{quote(value)} is not a data URL in base64; encode the file anew") from None
    if not isinstance(value, bytes | str) or not value:
        raise ValueError(f"{quote(value)} is not an image; give a path, an image file's bytes or a Pillow image")
    return value


def is_path(value: Any) -> bool:
    """Whether an image or a sound is given as the path of a file."""
    if isinstance(value, Mapping):
        return not value.get("bytes") and value.get("array") is None and bool(value.get("path"))
    return isinstance(value, str) and not value.startswith("data:")


def _large_file(path: str) -> bytes:
    with open(path, "rb") as file:
        read_size(file)  # A huge file that is no image is never held whole.
        file.seek(0)
        return file.read()


def _as_png(levels: Any) -> bytes:
    if levels.ndim == 3 and levels.shape[2] not in (3, 4):
        raise ValueError(
            f"an array of the shape {levels.shape} is no image; give [height, width] or [height, width, 3]"
        )
    Image.fromarray(levels).save(saved := io.BytesIO(), "PNG", compress_level=1)
    return saved.getvalue()
