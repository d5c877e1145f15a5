"""Bringing a line's image to training size."""

from dataclasses import dataclass

import numpy as np
from PIL import Image

from snugbatch.core.checks import whole_number
from snugbatch.core.types import Array

_TALLEST, _WIDEST = 4096, 65_536


@dataclass(frozen=True)
class LineScale:
    height: int
    min_width: int
    max_width: int
    multiple_of: int

    @classmethod
    def checked(cls, *, height: int, min_width: int, max_width: int, multiple_of: int) -> "LineScale":
        scale = cls(
            whole_number("height", height, maximum=_TALLEST),
            whole_number("min_width", min_width, maximum=_WIDEST),
            whole_number("max_width", max_width, maximum=_WIDEST),
            whole_number("multiple_of", multiple_of, maximum=_WIDEST),
        )
        if scale.min_width > scale.max_width:
            raise ValueError(f"min_width {min_width} is above max_width {max_width}; lower the one or raise the other")
        return scale

    def width(self, image_width: int, image_height: int) -> int:
        """The width that keeps the image's ratio, cut to a whole number, rounded up, and held within the limits."""
        rounded = -(-(self.height * image_width // image_height) // self.multiple_of) * self.multiple_of
        return min(max(rounded, self.min_width), self.max_width)

    def squeezes(self, image_widths: Array, image_heights: Array) -> Array:
        return self.height * image_widths >= (self.max_width + 1) * image_heights

    def planes(self, image: Image.Image, width: int) -> Array:
        """An RGB image stretched to that width, as uint8 `[3, height, width]`, or with one plane if it is grey."""
        planes = np.asarray(image.resize((width, self.height), Image.Resampling.LANCZOS)).transpose(2, 0, 1)
        return planes[:1] if (planes == planes[0]).all() else planes
