"""Turning pixels of any depth, colour space and transparency into 8-bit sRGB."""

import io
from functools import lru_cache
from typing import Any, TypeAlias

import numpy as np
from PIL import Image, ImageCms, ImageColor

from snugbatch.core.checks import whole_number
from snugbatch.core.problems import quote

Colour: TypeAlias = tuple[int, int, int]
WHITE: Colour = (255, 255, 255)

_GREY_MODES = ("1", "L", "LA", "La")


def parse_colour(name: str, value: Any) -> Colour:
    """A colour given by name, as "#rrggbb", or as red, green and blue from 0 to 255."""
    forms = f'{name} must be a colour such as "white", "#808080" or (128, 128, 128), not {quote(value)}'
    try:
        parts: Any = ImageColor.getrgb(value) if isinstance(value, str) else value
        red, green, blue = parts
    except (TypeError, ValueError) as error:
        raise type(error)(forms) from None
    for part in (red, green, blue):
        whole_number(f"each part of {name}", part, minimum=0, maximum=255)
    return int(red), int(green), int(blue)


def resizable(image: Image.Image, background: Colour) -> Image.Image:
    """The image as opaque 8-bit grey, RGB or CMYK. `to_srgb` does the rest, which is cheaper after a resize."""
    if image.mode.startswith(("I", "F")):
        image = _eight_bit_grey(image)
    opaque_mode = "CMYK" if image.mode == "CMYK" else "L" if image.mode in _GREY_MODES else "RGB"
    if not image.has_transparency_data:
        return image if image.mode == opaque_mode else image.convert(opaque_mode)
    layer = image.convert("RGBA")
    flat = Image.new("RGB", image.size, background)
    flat.paste(to_srgb(layer.convert(opaque_mode)), mask=layer)
    return flat


def to_srgb(image: Image.Image) -> Image.Image:
    """A `resizable` image in RGB, with its colour profile applied and no metadata left to be applied twice."""
    profile = image.info.get("icc_profile")
    transform = _profile_transform(profile, image.mode) if isinstance(profile, bytes) else None
    if transform is not None:
        image = transform.apply(image)
    elif image.mode != "RGB":
        image = image.convert("RGB")
    image.info = {}
    return image


def _eight_bit_grey(image: Image.Image) -> Image.Image:
    """Pillow's own conversion would clip at 255, and so turn nearly all of a 16-bit image white."""
    values = np.asarray(image)
    if image.mode == "F":
        values = np.nan_to_num(values)
        white = 1 if values.max() <= 1 else 255
    else:
        white = 65535
    levels = np.rint(values.clip(0, white) * np.float32(255 / white))
    grey = Image.fromarray(levels.astype(np.uint8))
    if "transparency" in image.info:
        grey.putalpha(Image.fromarray(values != image.info["transparency"]))
    grey.info["icc_profile"] = image.info.get("icc_profile")
    return grey


@lru_cache(maxsize=32)
def _profile_transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """None if the profile is sRGB in effect, as most are, or unusable, in which case viewers ignore it too."""
    try:
        transform = ImageCms.buildTransform(io.BytesIO(profile), ImageCms.createProfile("sRGB"), mode, "RGB")
    except ImageCms.PyCMSError:
        return None
    channels = Image.getmodebands(mode)
    grid = np.indices([9] * channels).reshape(channels, -1).T * 255 // 8
    probe = Image.frombytes(mode, (len(grid), 1), grid.astype(np.uint8).tobytes())
    change = np.asarray(transform.apply(probe), np.int16) - np.asarray(probe.convert("RGB"))
    return transform if np.abs(change).max() > 1 else None
