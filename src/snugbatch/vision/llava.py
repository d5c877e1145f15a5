"""LLaVA: every image is brought to one size, and so to one number of tokens."""

from typing import Any, Self

from PIL import Image

from snugbatch.core.types import Batch
from snugbatch.inputs.images import Size
from snugbatch.vision.family import KnownFamily

_FLASH_BOUNDS = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")


class Llava(KnownFamily):
    processors = ("LlavaProcessor",)
    keys = ("pixel_values",)

    @classmethod
    def of_config(cls, config: Any) -> Self | None:
        vision = config.vision_config
        if config.model_type != "llava" or vision.model_type not in ("clip_vision_model", "siglip_vision_model"):
            return None
        side = vision.image_size
        settings = {"image_processor_type": "CLIPImageProcessor", "size": side, "crop_size": side}
        run = (side // vision.patch_size) ** 2 + (vision.model_type == "clip_vision_model")
        return cls(
            "<image>", config.image_token_id, settings, run - (config.vision_feature_select_strategy == "default")
        )

    @classmethod
    def _run_of(cls, processor: Any) -> int:
        [ids] = processor(text=[processor.image_token], images=[_blank()])["input_ids"]
        return list(ids).count(processor.image_token_id)

    def expansion(self, size: Size) -> tuple[str, int]:
        return self.token, self.run

    def _blank_pixels(self, rows: int) -> Batch:
        return self._processed([_blank()])

    def _add(self, collated: Batch, pixels: Batch) -> None:
        collated.update(pixels)
        for key in _FLASH_BOUNDS:  # The model hands them to its vision tower too, which would take them for its own.
            collated.pop(key, None)


def _blank() -> Image.Image:
    return Image.new("RGB", (64, 64), "white")
