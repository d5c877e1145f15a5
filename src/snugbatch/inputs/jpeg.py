"""Telling a JPEG that was cut off from a whole one, where Pillow's decoder is silent."""

import io

from PIL import Image, JpegImagePlugin

_START, _SCAN, _END = b"\xff\xd8", b"\xff\xda", b"\xff\xd9"


def lacks_its_end(content: bytes) -> bool:
    """As a download does that stopped in a file of zeros. The decoder may well take those for the remaining rows."""
    at = len(_START)  # An end marker before the first scan is a thumbnail's.
    while content.startswith(b"\xff", at) and not content.startswith(_SCAN, at):
        at += 2 + int.from_bytes(content[at + 2 : at + 4], "big")
    return content.startswith(_SCAN, at) and content.rfind(_END, at) < 0


def was_filled_in(decoded: Image.Image, content: bytes) -> bool:
    """Whether a JPEG was cut off and then closed with an end marker. The decoder makes the rest grey, and is silent.

    A picture may also end in grey by right. But then its decoder has all it needs, and ignores data added at the end.
    """
    corner = decoded.crop((decoded.width - 1, decoded.height - 1, decoded.width, decoded.height))
    if any(abs(level - 128) > 1 for level in corner.tobytes()):
        return False
    end = content.rfind(_END)
    return _coarse_pixels(content) != _coarse_pixels(content[:end] + bytes(range(1, 128)) + content[end:])


def _coarse_pixels(content: bytes) -> bytes:
    image = JpegImagePlugin.JpegImageFile(io.BytesIO(content))
    image.draft(None, (1, 1))
    return image.tobytes()
