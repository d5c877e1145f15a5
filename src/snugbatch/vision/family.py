"""What a family of vision-language models wants: the tokens that stand for an image, and a batch's keys."""

import json
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from PIL.Image import Image

from snugbatch.core.caches import DropsCaches
from snugbatch.core.extras import require
from snugbatch.core.types import Array, Batch
from snugbatch.inputs.images import Size

# transformers imports a class when it is first named, and may fail if two threads do so at once.
_IMPORTING = threading.Lock()


class Shown(NamedTuple):
    """The images of one row of a batch. `call` is the rest of what the processor is given, if it must see the text."""

    images: list[Image]
    call: dict[str, Any] | None = None


@dataclass(frozen=True)
class Family(DropsCaches, ABC):
    """Its fields are plain JSON, which a store keeps. So a build's workers need not import transformers."""

    #: What a chat template writes for an image.
    token: str

    @property
    def mark(self) -> str:
        """The token with whatever a template puts around it."""
        return self.token

    @property
    @abstractmethod
    def blank_length(self) -> int:
        """How many tokens `add_blank` needs."""

    @abstractmethod
    def add_images(self, collated: Batch, rows: Sequence[Shown]) -> None:
        """Complete a batch of text, some of whose rows have images."""

    @abstractmethod
    def add_blank(self, collated: Batch, cells: Array) -> None:
        """Complete a batch without images by a blank one, in those cells of its flattened padding."""


@dataclass(frozen=True)
class KnownFamily(Family):
    """One whose tokens follow from an image's size, and whose rows can be packed."""

    #: The names of its processors' classes, and the keys that they give beside ids and masks.
    processors: ClassVar[tuple[str, ...]]
    keys: ClassVar[tuple[str, ...]]

    token_id: int
    #: The image processor's.
    settings: dict[str, Any]
    #: An image's tokens come in runs of so many; 0 if that varies.
    run: int = 0

    @classmethod
    def of_processor(cls, processor: Any) -> Self:
        settings = json.loads(processor.image_processor.to_json_string())
        return cls(processor.image_token, processor.image_token_id, settings, cls._run_of(processor))

    @classmethod
    @abstractmethod
    def of_config(cls, config: Any) -> Self | None:
        """With settings that give a model of that config small images, or `None` if it is of another family."""

    @classmethod
    @abstractmethod
    def _run_of(cls, processor: Any) -> int: ...

    @abstractmethod
    def expansion(self, size: Size) -> tuple[str, int]:
        """The text that takes the token's place, with the token once for each run, and the length of the runs."""

    @property
    def blank_length(self) -> int:
        return self.run

    def add_images(self, collated: Batch, rows: Sequence[Shown]) -> None:
        self._add(collated, self._pixels([row.images for row in rows]))

    def add_blank(self, collated: Batch, cells: Array) -> None:
        collated["input_ids"].flat[cells] = self.token_id
        self._add(collated, self._blank_pixels(len(collated["input_ids"])))

    def _add(self, collated: Batch, pixels: Batch) -> None:
        collated.update(pixels)

    def _pixels(self, rows: Sequence[Sequence[Image]]) -> Batch:
        return self._processed([image for row in rows for image in row])

    @abstractmethod
    def _blank_pixels(self, rows: int) -> Batch: ...

    def _processed(self, images: list[Image]) -> Batch:
        processed = self._image_processor(images, return_tensors="np")
        return {key: np.asarray(processed[key]) for key in self.keys if key in processed}

    @cached_property
    def _image_processor(self) -> Any:
        """The one that runs on Pillow, where there are two: it gives the same pixels on every machine."""
        name = self.settings["image_processor_type"].removesuffix("Fast")
        return imported_class("ImageProcessingMixin", f"{name}Pil", name).from_dict(self.settings)


def imported_class(base: str, *names: str) -> Any:
    """The first of these subclasses that transformers has, or that is imported: a store never makes code run."""
    transformers = require("transformers", extra="hf", purpose="A dialogue with images")
    for name in names:
        with _IMPORTING:
            base_class, own = getattr(transformers, base), getattr(transformers, name, None)
        for found in (own, *_subclasses(base_class)):
            if isinstance(found, type) and found.__name__ == name and issubclass(found, base_class):
                return found
    raise ValueError(f"this store's images need the class {names[-1]}; import it, or install what it needs")


def _subclasses(cls: Any) -> Iterator[type]:
    for subclass in cls.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)
