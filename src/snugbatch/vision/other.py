"""Any other processor. It is run on each sample for its tokens, and again on each batch for all the rest."""

import base64
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any, Self

import numpy as np
from PIL import Image

from snugbatch.core.problems import BadRecordError
from snugbatch.core.ragged import ranges
from snugbatch.core.types import Array, Batch
from snugbatch.tokenizing.marks import marked, unmarked
from snugbatch.vision.family import Family, Shown, imported_class


@dataclass(frozen=True)
class OtherFamily(Family):
    """`files` are what the processor, of the class `name`, saves of itself, in base64."""

    name: str
    files: dict[str, str]

    @classmethod
    def of_processor(cls, processor: Any) -> Self:
        with tempfile.TemporaryDirectory() as folder:
            processor.save_pretrained(folder)
            saved = sorted(filter(Path.is_file, Path(folder).iterdir()))
            files = {path.name: base64.b64encode(path.read_bytes()).decode() for path in saved}
        return cls(str(getattr(processor, "image_token", None) or "<image>"), type(processor).__name__, files)

    def expanded(self, ids: Array, places: Array, shown: Shown) -> tuple[Array, list[tuple[int, int]]]:
        """The marked ids that the processor makes of a text's own, and what becomes of the tokens at `places`."""
        try:
            made = self._run([shown])["input_ids"][0]
        except Exception as error:  # noqa: BLE001 - A processor fails as it likes.
            raise BadRecordError(f"{self.name} refuses this record ({str(error)[:300]!r}); mend it") from None
        own, trained = unmarked(ids), np.zeros(len(made), bool)
        stretches: list[tuple[int, int]] = []
        own[places] = -1
        matcher = SequenceMatcher(None, own.tolist(), made.tolist(), autojunk=False)
        for change, own_start, own_end, start, end in matcher.get_opcodes():
            if change == "equal":
                trained[start:end] = ids[own_start:own_end] >= 0
            else:  # Images that follow each other share a stretch.
                edges = np.linspace(start, end, (own[own_start:own_end] < 0).sum() + 1).astype(int)
                stretches += pairwise(edges.tolist())
        if trained.sum() != (ids >= 0).sum():
            raise BadRecordError(f"{self.name} rewrites an answer, so the tokens to train on cannot be found; mend it")
        return marked(made, trained), stretches

    @cached_property
    def blank_length(self) -> int:
        return len(self._run_blank()["input_ids"][0])

    def add_images(self, collated: Batch, rows: Sequence[Shown]) -> None:
        numbers = np.flatnonzero([bool(row.images) for row in rows])
        made = self._run([rows[number] for number in numbers.tolist()])
        is_real, ids = made["attention_mask"] == 1, collated["input_ids"]
        cells = ranges(numbers * ids.shape[1], is_real.sum(axis=1))
        if is_real.shape[1] > ids.shape[1] or not np.array_equal(ids.flat[cells], made["input_ids"][is_real]):
            raise ValueError(f"{self.name} no longer gives the tokens that this store holds; build the store again")
        self._add(collated, made, cells)

    def add_blank(self, collated: Batch, cells: Array) -> None:
        made = self._run_blank()
        collated["input_ids"].flat[cells] = made["input_ids"][0]
        self._add(collated, made, cells)

    def _add(self, collated: Batch, made: Batch, cells: Array) -> None:
        """What the processor gives for each token goes to that token's cell."""
        is_real, shape = made["attention_mask"] == 1, collated["input_ids"].shape
        for key in sorted(made.keys() - collated.keys()):
            collated[key] = values = made[key]
            if values.shape[:2] == is_real.shape and key not in self._processor.image_processor.model_input_names:
                collated[key] = np.zeros((*shape, *values.shape[2:]), values.dtype)
                collated[key][np.divmod(cells, shape[1])] = values[is_real]

    def _run(self, rows: Sequence[Shown]) -> Batch:
        return _called(self._processor, rows)

    def _run_blank(self) -> Batch:
        return self._run([self._blank()])

    def _blank(self) -> Shown:
        return Shown([Image.new("RGB", (64, 64), "white")], {"text": self.token, "add_special_tokens": False})

    @cached_property
    def _processor(self) -> Any:
        with tempfile.TemporaryDirectory() as folder:
            for name, content in self.files.items():
                Path(folder, Path(name).name).write_bytes(base64.b64decode(content))
            processor = load_without_video(imported_class("ProcessorMixin", self.name), folder)
        _called(processor, [self._blank()])  # The first call sets its tokenizer's padding, which threads must not.
        return processor


def load_without_video(cls: Any, name: str) -> Any:
    """A processor without its part for videos, which alone needs torchvision."""
    parts = [part for part in cls.get_attributes() if part != "video_processor"]
    if parts == cls.get_attributes():
        return cls.from_pretrained(name, trust_remote_code=False)
    cls = type(cls.__name__, (cls,), {"get_attributes": classmethod(lambda _: parts), "video_processor": None})
    return cls.from_pretrained(name, trust_remote_code=False, video_processor=None)


def _called(processor: Any, rows: Sequence[Shown]) -> Batch:
    calls: list[Any] = [row.call for row in rows]
    arguments = {**calls[0], "text": [call["text"] for call in calls], "images": [row.images for row in rows]}
    return {key: np.asarray(value) for key, value in processor(**arguments, padding=True, return_tensors="pt").items()}
