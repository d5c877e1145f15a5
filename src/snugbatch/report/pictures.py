"""Pictures that live inside the page."""

import base64
import io
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from PIL.Image import Image

_MOST_JPEG_BYTES = 20_000


def data_url(media_type: str, content: bytes) -> str:
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"


def picture_url(image: "Image", within: tuple[int, int]) -> str:
    """A small JPEG of the image, with none of its metadata. Even pure noise stays within a fixed size."""
    image = image.copy()
    image.info.clear()
    image.thumbnail(within)
    for quality in (85, 60, 30, 10):
        file = io.BytesIO()
        image.save(file, "JPEG", quality=quality)
        if file.tell() <= _MOST_JPEG_BYTES:
            break
    return data_url("image/jpeg", file.getvalue())
