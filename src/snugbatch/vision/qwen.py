"""Qwen2-VL and its successors: an image keeps its shape, and each of its tokens has a place in height and width."""

import math
from typing import Any, Self

import numpy as np

from snugbatch.core.problems import BadRecordError
from snugbatch.core.types import Array, Batch
from snugbatch.inputs.images import Size
from snugbatch.vision.family import KnownFamily

_MOST_ASPECT = 200


class Qwen(KnownFamily):
    processors = ("Qwen2VLProcessor", "Qwen2_5_VLProcessor", "Qwen3VLProcessor")
    keys = ("pixel_values", "image_grid_thw")

    @classmethod
    def of_config(cls, config: Any) -> Self | None:
        vision = config.vision_config
        if not (config.model_type.startswith("qwen") and hasattr(vision, "spatial_merge_size")):
            return None
        area = (vision.patch_size * vision.spatial_merge_size) ** 2
        settings = {
            "image_processor_type": "Qwen2VLImageProcessor",
            "size": {"shortest_edge": 4 * area, "longest_edge": 8 * area},
            "patch_size": vision.patch_size,
            "merge_size": vision.spatial_merge_size,
            "temporal_patch_size": vision.temporal_patch_size,
        }
        return cls("<|image_pad|>", config.image_token_id, settings)

    @classmethod
    def _run_of(cls, processor: Any) -> int:
        return 0

    @property
    def mark(self) -> str:
        return f"<|vision_start|>{self.token}<|vision_end|>"

    @property
    def blank_length(self) -> int:
        return 1

    def expansion(self, size: Size) -> tuple[str, int]:
        if max(size) / min(size) > _MOST_ASPECT:
            raise BadRecordError(
                f"it is {size[0]} x {size[1]}, but Qwen takes none beyond {_MOST_ASPECT} to 1; crop it"
            )
        side, area = self.settings["patch_size"] * self.settings["merge_size"], size[0] * size[1]
        # Where these two were set on the image processor, they override its `size`.
        least = self.settings.get("min_pixels") or self.settings["size"]["shortest_edge"]
        most = self.settings.get("max_pixels") or self.settings["size"]["longest_edge"]
        tokens = math.prod(round(length / side) for length in size)
        if tokens * side**2 > most:
            tokens = math.prod(max(math.floor(length / math.sqrt(area / most) / side), 1) for length in size)
        elif tokens * side**2 < least:
            tokens = math.prod(math.ceil(length * math.sqrt(least / area) / side) for length in size)
        return self.token, tokens

    def _blank_pixels(self, rows: int) -> Batch:
        merge, patch = self.settings["merge_size"], self.settings["patch_size"]
        pixels = np.ones((merge**2, 3 * self.settings["temporal_patch_size"] * patch**2), np.float32)
        return {"pixel_values": pixels, "image_grid_thw": np.array([[1, merge, merge]], np.int64)}

    def _add(self, collated: Batch, pixels: Batch) -> None:
        is_image = collated["input_ids"] == self.token_id
        collated.update(pixels, mm_token_type_ids=is_image.astype(np.int64))
        if "position_ids" in collated:  # Those of padded rows, the model works out.
            grids = pixels["image_grid_thw"][:, 1:] // self.settings["merge_size"]
            collated["position_ids"] = _four_planes(collated["position_ids"], is_image, grids)


def _four_planes(positions: Array, is_image: Array, grids: Array) -> Array:
    """The plain positions, by which the model tells a row's samples apart, and then time, height and width.

    Time stands still through an image, and then goes on by its longer side. `grids` are in tokens.
    """
    plain = positions.ravel()
    steps, planes = np.ones_like(plain), np.zeros((4, len(plain)), plain.dtype)
    images = np.split(np.flatnonzero(is_image), np.cumsum(grids.prod(axis=1))[:-1])
    for cells, (height, width) in zip(images, grids.tolist(), strict=True):
        steps[cells], steps[cells[-1]] = 0, max(height, width)
        planes[2:, cells] = np.divmod(np.arange(height * width), width)
    time = np.cumsum(steps) - steps
    planes[0] = plain
    planes[1:] += time - time[np.arange(len(plain)) - plain]
    return planes.reshape(4, *positions.shape)
