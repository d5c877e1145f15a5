"""Idefics3 and SmolVLM: an image is cut into square tiles, which a small copy of the whole follows."""

import math
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from PIL.Image import Image

from snugbatch.core.types import Array, Batch
from snugbatch.inputs.images import Size
from snugbatch.vision.family import KnownFamily

_EDGE = "<fake_token_around_image>"
_LONGEST_SIDE = 4096


class Idefics(KnownFamily):
    processors = ("Idefics3Processor", "SmolVLMProcessor")
    keys = ("pixel_values", "pixel_attention_mask")

    @classmethod
    def of_config(cls, config: Any) -> Self | None:
        vision = config.vision_config
        if config.model_type not in ("idefics3", "smolvlm"):
            return None
        tile = {"longest_edge": vision.image_size}
        settings = {"image_processor_type": "Idefics3ImageProcessor", "size": tile, "max_image_size": tile}
        run = (vision.image_size // vision.patch_size) ** 2 // config.scale_factor**2
        return cls("<image>", config.image_token_id, settings | {"do_image_splitting": False}, run)

    @classmethod
    def _run_of(cls, processor: Any) -> int:
        return int(processor.image_seq_len)

    def expansion(self, size: Size) -> tuple[str, int]:
        across, down = self._tiles_along(size)
        whole = f"{_EDGE}<global-img>{self.token}{_EDGE}"
        if across == down == 1:
            return whole, self.run
        lines = (
            "".join(f"{_EDGE}<row_{row + 1}_col_{column + 1}>{self.token}" for column in range(across))
            for row in range(down)
        )
        return "\n".join([*lines, "", whole]), self.run

    def _tiles_along(self, size: Size) -> Size:
        """Each step rounds as the processor's does, since a pixel more can be a row of tiles more."""
        if not self.settings["do_image_splitting"]:
            return 1, 1
        is_wide, (short, long) = size[0] >= size[1], sorted(size)

        def short_beside(new_long: int) -> int:
            return int(new_long / (long / short) if is_wide else new_long * (short / long))

        if self.settings.get("do_resize", True):
            edge = self.settings["size"]["longest_edge"]
            short, long = max(short_beside(edge) + short_beside(edge) % 2, 1), edge
            if long > _LONGEST_SIDE:
                short, long = max(short_beside(_LONGEST_SIDE), 1), _LONGEST_SIDE
            if short >= long:
                is_wide, short, long = not is_wide or short == long, long, short
        along = math.ceil(long / self._side)
        beside = math.ceil(short_beside(along * self._side) / self._side)
        return (along, beside) if is_wide else (beside, along)

    def _pixels(self, rows: Sequence[Sequence[Image]]) -> Batch:
        return self._stacked([[self._processed([image])["pixel_values"][0] for image in row] for row in rows])

    def _blank_pixels(self, rows: int) -> Batch:
        return self._stacked([*[[]] * (rows - 1), [np.ones((1, 3, self._side, self._side), np.float32)]])

    def _stacked(self, rows: Sequence[Sequence[Array]]) -> Batch:
        """`[rows, tiles, 3, side, side]` from the tiles of each row's images. The model passes over tiles of zeros."""
        counts = [sum(map(len, row)) for row in rows]
        pixels = np.zeros((len(rows), max(counts), 3, self._side, self._side), np.float32)
        mask = np.zeros((len(rows), max(counts), self._side, self._side), bool)
        for number in np.flatnonzero(counts).tolist():
            np.concatenate(rows[number], out=pixels[number, : counts[number]])
            mask[number, : counts[number]] = True
        return {"pixel_values": pixels, "pixel_attention_mask": mask}

    @property
    def _side(self) -> int:
        return int(self.settings["max_image_size"]["longest_edge"])
