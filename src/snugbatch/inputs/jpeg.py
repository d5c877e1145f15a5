"""What Pillow does slowly or not at all for a JPEG."""

import io
import struct
from typing import IO

from PIL import Image

_START, _SCAN, _END = b"\xff\xd8", b"\xff\xda", b"\xff\xd9"
_FRAME_MARKERS = (0xFFC0, 0xFFC1, 0xFFC2)
_SCAN_MARKER = int.from_bytes(_SCAN, "big")
# Tables, comments and application data, but not 0xFFE1, which is EXIF or XMP and may hold an orientation.
_IRRELEVANT_MARKERS = frozenset({0xFFC4, 0xFFDB, 0xFFDD, 0xFFFE, 0xFFE0, *range(0xFFE2, 0xFFF0)})


def plain_jpeg_size(file: IO[bytes]) -> tuple[int, int] | None:
    """The size of an ordinary JPEG that cannot have an orientation. For any other file, None."""
    size = None
    if file.read(2) != _START:
        return None
    while len(segment := file.read(10)) == 10:
        marker, length, bits, height, width, channels = struct.unpack(">HHBHHB", segment)
        if marker == _SCAN_MARKER:
            return size
        if marker in _FRAME_MARKERS and bits == 8 and channels in (1, 3, 4) and width and height:
            size = width, height
        elif marker not in _IRRELEVANT_MARKERS:
            break
        file.seek(length + 2 - len(segment), io.SEEK_CUR)
    return None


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
    image = Image.open(io.BytesIO(content), formats=["JPEG"])
    image.draft(None, (1, 1))
    return image.tobytes()
