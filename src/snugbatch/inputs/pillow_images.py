"""A Pillow image among records from Python, as the bytes of an image file."""

import io
from contextlib import suppress
from pathlib import Path

from PIL import Image, ImageFile

from snugbatch.core.problems import BadRecordError
from snugbatch.inputs.images import open_image

_PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA", "I;16", "I;16B")
_TIFF_MODES = ("CMYK", "F", "I", "I;16L")


def file_bytes(image: Image.Image) -> bytes:
    """The image's own file if it still shows the same, and otherwise a lossless one."""
    with suppress(OSError, ValueError, Image.DecompressionBombError):
        if isinstance(image, ImageFile.ImageFile) and (content := _own_file(image)):
            return content
    saved = io.BytesIO()
    try:
        if image.mode in _TIFF_MODES:
            image.save(saved, "TIFF", compression="raw", exif=image.getexif())
        else:
            plain = image if image.mode in _PNG_MODES else image.convert("RGBA")
            plain.save(saved, "PNG", compress_level=1, exif=image.getexif())
    except (OSError, ValueError, AssertionError) as error:
        raise BadRecordError(f"an image cannot be read ({error}); give its path, or load it before closing") from None
    return saved.getvalue()


def _own_file(image: ImageFile.ImageFile) -> bytes | None:
    content = image.fp.getvalue() if isinstance(image.fp, io.BytesIO) else Path(str(image.filename)).read_bytes()
    fresh = open_image(io.BytesIO(content))
    if (image.mode, image.size, image.tell()) != (fresh.mode, fresh.size, 0):
        return None
    if image.tile:  # Not decoded yet, so nothing can have been drawn on it.
        return content
    looks = [(each.tobytes(), each.getpalette(), each.getexif()) for each in (image, fresh)]
    return content if looks[0] == looks[1] else None
