"""Pillow's bicubic resize, in the same whole-number arithmetic, arranged so that the compiler can use SIMD.

Once a JPEG is decoded at reduced scale, Pillow's own resize would take half of the time that is left.
"""

import math
from typing import TypeAlias

import numpy as np
from PIL import Image

from snugbatch.core.jit import kernel
from snugbatch.core.types import Array

Size: TypeAlias = tuple[int, int]
Box: TypeAlias = tuple[float, float, float, float]  # Left, top, right, bottom.

_FRACTION_BITS = 22
_STRIP_ROWS = 128  # Few enough to stay in the processor's cache.


def resize_bicubic(image: Image.Image, size: Size, box: Box) -> Image.Image:
    if image.mode != "RGB":
        return image.resize(size, Image.Resampling.BICUBIC, box)
    width, height = size
    columns, column_weights = _taps(box[0], box[2], image.width, width)
    rows, row_weights = _taps(box[1], box[3], image.height, height)
    top, bottom = int(rows[0]), int(rows[-1]) + row_weights.shape[1]

    # Only whole rows blend quickly, so the columns of each strip are first turned into rows. A pixel is one uint32.
    narrowed = np.empty((bottom - top, width), np.uint32)
    for start in range(top, bottom, _STRIP_ROWS):
        stop = min(start + _STRIP_ROWS, bottom)
        strip = image.crop((0, start, image.width, stop)).transpose(Image.Transpose.TRANSPOSE)
        turned = np.frombuffer(strip.tobytes("raw", "RGBX"), np.uint32).reshape(image.width, -1)
        narrowed[start - top : stop - top] = _blended(turned, columns, column_weights).T
    # Unlike `frombytes`, this way releases the GIL while it copies.
    resized = Image.frombuffer("RGBX", size, _blended(narrowed, rows - top, row_weights), "raw", "RGBX", 0, 1)
    resized = resized.convert("RGB")
    resized.info = dict(image.info)
    return resized


def _taps(start: float, stop: float, length: int, new_length: int) -> tuple[Array, Array]:
    """For each new pixel, the first old one that it draws on, and the weights of those from there on."""
    first_edge, last_edge = np.float32(start), np.float32(stop)
    step = float(last_edge - first_edge) / new_length
    stretch = max(step, 1.0)
    count = min(math.ceil(4 * stretch), length)
    centres = float(first_edge) + (np.arange(new_length) + 0.5) * step
    firsts = np.floor(centres - 2 * stretch + 0.5).astype(np.int64).clip(0, length - count)
    x = np.abs((firsts[:, None] + np.arange(count) - centres[:, None] + 0.5) / stretch)
    weights = np.where(x < 1, (1.5 * x - 2.5) * x * x + 1, np.where(x < 2, (((x - 5) * x + 8) * x - 4) * -0.5, 0))
    weights /= weights.cumsum(axis=1)[:, -1:]  # Unlike `sum`, in the same order on every machine.
    return firsts, np.rint(weights * (1 << _FRACTION_BITS)).astype(np.int32)


def _blended(pixels: Array, firsts: Array, weights: Array) -> Array:
    if firsts.min() < 0 or firsts.max() + weights.shape[1] > len(pixels):
        raise ValueError("the box must lie inside the image, with its left before its right and top before bottom")
    levels = pixels.view(np.uint8)
    levels.flags.writeable = False
    out = np.empty((len(firsts), levels.shape[1]), np.uint8)
    _blend_rows(levels, firsts, weights, np.empty(levels.shape[1], np.int32), out)
    return out.view(np.uint32)


@kernel
def _blend_rows(levels: Array, firsts: Array, weights: Array, sums: Array, out: Array) -> None:
    for row in range(len(out)):
        for i in range(len(sums)):
            sums[i] = 1 << (_FRACTION_BITS - 1)
        for tap in range(weights.shape[1]):
            source, weight = levels[firsts[row] + tap], weights[row, tap]
            for i in range(len(sums)):
                sums[i] += source[i] * weight
        for i in range(len(sums)):
            out[row, i] = min(max(sums[i] >> _FRACTION_BITS, 0), 255)
