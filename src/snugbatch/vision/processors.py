"""From whatever was given as `processor=` to its family, and from a store back to that."""

import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image

from snugbatch.core.extras import require
from snugbatch.core.problems import DataError, quote
from snugbatch.vision.family import Family, KnownFamily, imported_class
from snugbatch.vision.idefics import Idefics
from snugbatch.vision.llava import Llava
from snugbatch.vision.other import OtherFamily, load_without_video
from snugbatch.vision.qwen import Qwen

KNOWN_FAMILIES: tuple[type[KnownFamily], ...] = (Idefics, Llava, Qwen)

# One is wide and one tall. Both are slender, and so make few tiles.
_TRIAL_SIZES = ((190, 43), (30, 131))


class StoredProcessor(NamedTuple):
    """The processor of another store. Its tokenizer has the chat template."""

    tokenizer: Any
    family: Family
    chat_template: None = None


def open_processor(given: Any) -> Any:
    """A processor of transformers, or a model's folder or name."""
    if isinstance(given, StoredProcessor):
        return given
    processor = _from_name(str(Path(given).expanduser())) if isinstance(given, str | os.PathLike) else given
    if not (hasattr(processor, "image_processor") and hasattr(processor, "tokenizer")):
        raise TypeError(
            f"processor must be a vision-language model's processor, folder or name, not {quote(given)}; for text"
            " alone, pass tokenizer= (--tokenizer)"
        )
    return processor


def family_of(processor: Any) -> Family:
    """A known one only if it gives what the processor does: settings and releases differ."""
    if isinstance(processor, StoredProcessor):
        return processor.family
    names = {cls.__name__ for cls in type(processor).__mro__}
    for known in KNOWN_FAMILIES:
        with suppress(AttributeError, LookupError, TypeError, ValueError):
            if names.intersection(known.processors) and _agrees(family := known.of_processor(processor), processor):
                return family
    return OtherFamily.of_processor(processor)


def family_to_json(family: Family) -> dict[str, Any]:
    return {"family": type(family).__name__, **asdict(family)}


def stored_family(stored: Mapping[str, Any]) -> Family:
    classes: dict[str, Any] = {cls.__name__: cls for cls in KNOWN_FAMILIES} | {OtherFamily.__name__: OtherFamily}
    if stored["family"] not in classes:
        raise ValueError(f"this store is for models of the family {quote(stored['family'])}; upgrade snugbatch")
    family: Family = classes[stored["family"]](**{name: value for name, value in stored.items() if name != "family"})
    return family


def _agrees(family: KnownFamily, processor: Any) -> bool:
    images = [Image.new("RGB", size, "white") for size in _TRIAL_SIZES]
    made = processor(text=[f"{family.mark}and{family.mark}"], images=[images], add_special_tokens=False)
    own = (
        family.mark.replace(family.token, text.replace(family.token, family.token * run))
        for text, run in map(family.expansion, _TRIAL_SIZES)
    )
    keys = made.keys() - {"input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids"}
    ids = processor.tokenizer.encode("and".join(own), add_special_tokens=False)
    return keys == set(family.keys) and list(made["input_ids"][0]) == list(ids)


def _from_name(name: str) -> Any:
    transformers = require("transformers", extra="hf", purpose=f"The processor {quote(name)}")
    try:
        try:
            return transformers.AutoProcessor.from_pretrained(name, trust_remote_code=False)
        except (ImportError, OSError, ValueError):  # As for want of torchvision.
            settings = transformers.ProcessorMixin.get_processor_dict(name)[0]
            if "processor_class" not in settings:
                settings = transformers.ImageProcessingMixin.get_image_processor_dict(name)[0]
            if "processor_class" not in settings:
                raise
            return load_without_video(imported_class("ProcessorMixin", settings["processor_class"]), name)
    except Exception as error:  # noqa: BLE001 - The library raises plain `Exception`s too.
        cause = str(error).strip().partition("\n")[0]
        raise DataError.at(name, None, f"transformers cannot load a processor from it ({cause})") from None
