"""Images, known by their content. Every size and box here is of the upright picture, as a viewer shows it.

None of Pillow's global settings is changed, and a cut-off image is refused even where other code has told Pillow to
fill it in.
"""

import io
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, TypeAlias

from PIL import ExifTags, Image, ImageFile, UnidentifiedImageError

from snugbatch.core.limits import MAX_IMAGE_PIXELS, MAX_IMAGE_SIDE
from snugbatch.inputs.colours import WHITE, Colour, resizable, to_srgb
from snugbatch.inputs.jpeg import lacks_its_end, was_filled_in

Size: TypeAlias = tuple[int, int]
Box: TypeAlias = tuple[float, float, float, float]  # Left, top, right, bottom.

# Pillow knows more, but some of them run other programs on the file.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "JPEG2000", "PPM", "AVIF")
_REDUCTIONS = (8, 4, 2)  # What the JPEG decoder offers.

# For each EXIF orientation: what sets the stored picture upright, and the same as (swap axes, mirror x, mirror y).
_TURNS = {
    1: (None, False, False, False),
    2: (Image.Transpose.FLIP_LEFT_RIGHT, False, True, False),
    3: (Image.Transpose.ROTATE_180, False, True, True),
    4: (Image.Transpose.FLIP_TOP_BOTTOM, False, False, True),
    5: (Image.Transpose.TRANSPOSE, True, False, False),
    6: (Image.Transpose.ROTATE_270, True, True, False),
    7: (Image.Transpose.TRANSVERSE, True, True, True),
    8: (Image.Transpose.ROTATE_90, True, False, True),
}


class BadImageError(ValueError):
    """Says what is wrong with an image and how to mend it. The caller adds the place."""


def read_size(file: IO[bytes]) -> Size:
    """Width and height, from the header alone."""
    with _explaining_failures():
        return _Picture(file).size


def check_image(content: bytes) -> Size:
    """Width and height, after decoding all the data. A JPEG's is decoded at the smallest scale."""
    with _explaining_failures():
        picture = _Picture(_WholeFile(content))
        picture.reduce(_REDUCTIONS[0])
        picture.decode(WHITE)
        return picture.size


def read_image(content: bytes, *, background: Colour = WHITE, profile: bool = True) -> Image.Image:
    """The first frame, upright and in RGB, with anything transparent laid over `background`.

    With `profile`, its colour profile brings it to sRGB.
    """
    with _explaining_failures():
        picture = _Picture(_WholeFile(content))
        if not profile:
            picture.image.info.pop("icc_profile", None)
        return picture.upright(to_srgb(picture.decode(background)))


def read_resized(content: bytes, size: Size, *, box: Box | None = None, background: Colour = WHITE) -> Image.Image:
    """Like a bicubic `read_image(...).resize(size, box=box)`, but a JPEG is decoded no larger than it need be."""
    with _explaining_failures():
        picture = _Picture(_WholeFile(content))
        left, top, right, bottom = picture.stored_box(box or (0, 0, *picture.size))
        width, height = size[::-1] if picture.swapped else size
        scale = picture.reduce(min((right - left) / width, (bottom - top) / height))
        scaled_box = (left * scale, top * scale, right * scale, bottom * scale)
        resized = resize_bicubic(picture.decode(background), (width, height), scaled_box)
        return picture.upright(to_srgb(resized))


def shrunk_size(size: Size, max_side: int | None) -> Size | None:
    """The size of a thumbnail with no side above `max_side`; `None` if the image will do as it is."""
    if max_side is None or (scale := max_side / max(size)) >= 1:
        return None
    return max(round(size[0] * scale), 1), max(round(size[1] * scale), 1)


def resize_bicubic(image: Image.Image, size: Size, box: Box) -> Image.Image:
    """Pillow's resize, always across first. Its releases differ in that, and the order moves pixels by 20 levels."""
    left, top, right, bottom = box
    if image.mode == "RGB":
        image = image.resize((size[0], image.height), Image.Resampling.BICUBIC, (left, 0, right, image.height))
        left, right = 0, size[0]
    return image.resize(size, Image.Resampling.BICUBIC, (left, top, right, bottom))


def open_image(file: IO[bytes]) -> ImageFile.ImageFile:
    """Read the header of an image in a safe format, and hold it to our limits."""
    image = Image.open(file, formats=_FORMATS)
    if image.width * image.height > MAX_IMAGE_PIXELS or max(image.size) > MAX_IMAGE_SIDE:
        raise Image.DecompressionBombError(f"it has {image.width:,} x {image.height:,}")
    return image


class _Picture:
    """An image of which only the header has been read."""

    def __init__(self, file: IO[bytes]) -> None:
        self.file = file
        self.image = open_image(file)
        width, height = self.image.size
        self.turn, self.swapped, self.mirror_x, self.mirror_y = _TURNS[_orientation(self.image, file)]
        self.size = (height, width) if self.swapped else (width, height)

    def stored_box(self, box: Box) -> Box:
        left, top, right, bottom = box
        if self.mirror_x:
            left, right = self.size[0] - right, self.size[0] - left
        if self.mirror_y:
            top, bottom = self.size[1] - bottom, self.size[1] - top
        return (top, left, bottom, right) if self.swapped else (left, top, right, bottom)

    def reduce(self, at_most: float) -> float:
        """Have a JPEG decoded up to so many times smaller, and give the scale that it will have."""
        width, height = self.image.size
        factor = next((factor for factor in _REDUCTIONS if factor <= min(at_most, width, height)), 1)
        return 1 / factor if self.image.draft(None, (width // factor, height // factor)) else 1.0

    def upright(self, image: Image.Image) -> Image.Image:
        return image if self.turn is None else image.transpose(self.turn)

    def decode(self, background: Colour) -> Image.Image:
        assert isinstance(self.file, _WholeFile)
        content = self.file.getvalue()
        if self.image.format == "PNG":
            _rescale_transparent_colour(self.image)
            open_image(io.BytesIO(content)).verify()
        self.file.decoding = True
        if self.image.format == "JPEG":  # Its decoder is slower near the end of each block that it is fed.
            self.image.decodermaxblock = len(content)
        self.image.load()
        if self.image.format in ("JPEG", "MPO") and (lacks_its_end(content) or was_filled_in(self.image, content)):
            raise EOFError("its data stops before the last row")
        return resizable(self.image, background)


class _WholeFile(io.BytesIO):
    """Fails when a decoder asks for more than there is, whatever `ImageFile.LOAD_TRUNCATED_IMAGES` says."""

    decoding = False

    def read(self, size: int | None = -1, /) -> bytes:
        data = super().read(size)
        if self.decoding and size and not data:
            raise OSError("the file ends too early")
        return data


@contextmanager
def _explaining_failures() -> Iterator[None]:
    try:
        yield
    except UnidentifiedImageError:
        raise BadImageError(
            "not an image, or its header is damaged; replace it with a JPEG, PNG, WebP, BMP, GIF or TIFF, or remove it"
        ) from None
    except (Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
        raise BadImageError(
            f"the image is too large ({error}); scale it down to at most {MAX_IMAGE_PIXELS:,} pixels,"
            f" and {MAX_IMAGE_SIDE:,} a side"
        ) from None
    except MemoryError:
        raise
    except Exception as error:  # On damaged data, Pillow's decoders raise nearly every class there is.
        raise BadImageError(f"the image is cut off or corrupt ({error}); get a whole copy, or remove it") from error


def _orientation(image: ImageFile.ImageFile, file: IO[bytes]) -> int:
    if image.format == "TIFF":  # Pillow turns these itself.
        return 1
    if image.format == "PNG" and "exif" not in image.info and (exif := _late_png_exif(file)):
        image.info["exif"] = exif
    try:
        # The base class's method: PNG's own decodes the whole image to look for late EXIF data.
        orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation)
    except (SyntaxError, ValueError, TypeError, OSError, struct.error):  # Broken EXIF data does the picture no harm.
        return 1
    return int(orientation) if orientation in _TURNS else 1


def _late_png_exif(file: IO[bytes]) -> bytes | None:
    """EXIF data after the pixels, found by stepping from chunk to chunk."""
    file.seek(8)
    while len(head := file.read(8)) == 8:
        length, kind = struct.unpack(">I4s", head)
        if kind == b"eXIf":
            return file.read(min(length, 1 << 20))
        if kind == b"IEND" or not kind.isalpha():
            break
        file.seek(length + 4, io.SEEK_CUR)
    return None


def _rescale_transparent_colour(png: ImageFile.ImageFile) -> None:
    """Pillow brings these pixels to 8 bits, but not the colour that stands for "transparent" among them."""
    colour, stored_mode = png.info.get("transparency"), png.tile[0][3]
    if colour is not None and stored_mode == "RGB;16B":
        png.info["transparency"] = tuple(value >> 8 for value in colour)
    elif colour is not None and stored_mode in ("1", "L;2", "L;4"):
        png.info["transparency"] = min(colour * {"1": 255, "L;2": 85, "L;4": 17}[stored_mode], 255)
