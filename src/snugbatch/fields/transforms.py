"""A user's `transform(image, seed)`, for the kinds that hold images. Sound shares its check and its seeds."""

from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

import numpy as np
from PIL import Image

from snugbatch.core.problems import quote
from snugbatch.core.randomness import draws, stream_key
from snugbatch.inputs.colours import Colour, resizable, to_srgb
from snugbatch.planning.batch import BatchPlan

Transform: TypeAlias = Callable[[Image.Image, int], Image.Image]
T = TypeVar("T", bound=Callable[[Any, int], Any])


def checked_transform(transform: T | None) -> T | None:
    if transform is not None and not callable(transform):
        raise TypeError(f"transform must be a function of (image, seed) or (samples, seed), not {quote(transform)}")
    return transform


def transform_seeds(batch: BatchPlan) -> list[int]:
    """One for each entry, in 32 bits, which every library's generator accepts."""
    bits = draws(stream_key(batch.seed, batch.epoch, "transform"), batch.indices, batch.copies)
    seeds: list[int] = (bits >> np.uint64(32)).tolist()
    return seeds


def transformed(transform: Transform, image: Image.Image, seed: int, *, background: Colour) -> Image.Image:
    """The transform's result, in RGB again."""
    result = transform(image, seed)
    if not isinstance(result, Image.Image):
        raise TypeError(
            f"transform must return a Pillow image, not {type(result).__name__};"
            " for an array, return Image.fromarray(array)"
        )
    if 0 in result.size:
        raise ValueError(f"transform returned an empty image, of size {result.size}")
    return to_srgb(resizable(result, background))
