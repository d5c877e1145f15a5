"""Reading ids with their images, whose pixels are made as a batch is loaded."""

import json
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from weakref import WeakSet

import numpy as np
from PIL import Image

from snugbatch.core.problems import Problem, count, warn
from snugbatch.core.ragged import Ragged
from snugbatch.core.types import Array, Batch
from snugbatch.fields import rows
from snugbatch.fields.ids import IdsReader
from snugbatch.fields.image_reader import ImageFiles
from snugbatch.fields.readers import FieldReader, Inset, Preview
from snugbatch.inputs.images import read_image, read_resized, shrunk_size
from snugbatch.planning.batch import BatchPlan
from snugbatch.planning.strategies import Strategy
from snugbatch.storage.index import Linked
from snugbatch.storage.store import Store, StoredField
from snugbatch.storage.tables import Table
from snugbatch.vision.family import Family, KnownFamily, Shown
from snugbatch.vision.processors import stored_family

# A processor is slow to make, and each subset or window of a stream has a reader of its own.
_FAMILIES: dict[str, Family] = {}
_WARNED_OF_BLANKS: WeakSet[Store] = WeakSet()


class PlacedImage(NamedTuple):
    """`start` is the first of its tokens in the sample, and `end` is after the last."""

    start: int
    end: int
    path: str
    width: int
    height: int
    file_bytes: int
    checksum: int


class ImageIdsReader(IdsReader):
    """An image that truncation would cut is left out whole, and padding takes the place of its first tokens.

    Each sample has its `PlacedImage`s as JSON in "images", their "count", the "files" of those without a path end to
    end, and the "call" of its `Shown` as JSON.
    """

    def __init__(self, stored: StoredField, table: Table, root: Path | None, **options: Any) -> None:
        super().__init__(stored, table, **options)
        self._files, self.join_key = ImageFiles(stored, root), None

    @property
    def family(self) -> Family:
        if (digest := self._stored.options["processor"]) not in _FAMILIES:
            _FAMILIES[digest] = stored_family(self._stored.asset()["processor"])
        return _FAMILIES[digest]

    def traits(self) -> dict[str, object]:
        return {**super().traits(), "processor": self._stored.options["processor"]}

    def check_strategy(self, strategy: Strategy) -> None:
        if strategy.splits:
            raise ValueError(
                "a dialogue cannot be split, since its answers would be parted from their images; use method='fit'"
                " (--method), with overlong='truncate' or 'skip' (--overlong) if some are too long"
            )
        if not isinstance(self.family, KnownFamily) and not (strategy.pads and strategy.overlong != "truncate"):
            raise ValueError(
                "this store's processor is of no known family, so its samples can be neither packed nor truncated;"
                " use Padded (--budget), with overlong='skip' (--overlong) if some are too long"
            )

    def read(self, batch: BatchPlan) -> Ragged:
        pieces = super().read(batch)
        for entry in np.flatnonzero(batch.lengths < batch.sizes).tolist():
            if lost := self._split(batch, entry)[1]:
                pieces[entry][lost[0].start :] = ~self.pad_id
        return pieces

    def collate(
        self, ids: FieldReader, batch: BatchPlan, collate_text: Callable[[BatchPlan], Batch], *, blank: bool
    ) -> Batch:
        """`ids` is this reader, or that of a mix which has it.

        With `blank`, a batch without an image gets a blank one in its padding. Otherwise its rank would not run the
        vision tower, and in training the others would wait for it for ever.
        """
        shown = ids.per_entry(_shown, batch)
        if any(each.images for each in shown):
            if batch.row_offsets is not None:
                by_row = Ragged(np.arange(len(batch)), batch.row_offsets)
                shown = [Shown([image for entry in row for image in shown[entry].images]) for row in by_row]
            self.family.add_images(collated := collate_text(batch), shown)
            return collated
        if not blank:
            return collate_text(batch)
        batch = _with_room(batch, needed := self.family.blank_length)
        if _passes_budget(batch) and self._stored.store not in _WARNED_OF_BLANKS:
            _WARNED_OF_BLANKS.add(self._stored.store)
            warn(
                "a batch without an image gets a blank one, so that every rank runs the vision tower; with too little"
                f" padding for its {count(needed, 'token')}, a batch has grown past its limit, as later ones may. If"
                " memory or the model's length has no such room, lower the limit by that much"
            )
        padding = np.flatnonzero(rows.per_token(batch, np.zeros(len(batch)), padding=1))
        self.family.add_blank(collated := collate_text(batch), padding[-needed:])
        return collated

    def lost_images(self, ids: FieldReader, batch: BatchPlan) -> Array:
        """How many images truncation takes from each entry. `ids` is as for `collate`."""
        return ids.per_entry(_lost, batch)

    def images(self, index: int) -> list[PlacedImage]:
        with self.table.find(index)[0].reading():
            return [PlacedImage(*facts) for facts in json.loads(self.table.text(self.column("images"), index) or "[]")]

    def picture(self, index: int, number: int, max_side: int | None = None) -> Image.Image:
        """One image of a sample, upright and in RGB."""
        image = self.images(index)[number]
        with self._content(index, number) as content:
            if small := shrunk_size((image.width, image.height), max_side):
                return read_resized(content, small)
            return read_image(content, profile=False)  # Nor does transformers apply one, when the model is used.

    def described(self, index: int) -> dict[str, Any]:
        """Its "spans" have a few words in place of each image's tokens, and each of its "images" names that span."""
        [ids], spans, images, start = self.each([index]), [], [], 0
        for image in self.images(index):
            size = f"{image.width}×{image.height}, {image.end - image.start:,} tokens"
            spans += [*self.spans(ids[start : image.start]), (f"[{image.path or 'image'}, {size}]", False)]
            facts = {key: getattr(image, key) for key in ("path", "width", "height", "start", "end")}
            images.append({**facts, "span": len(spans) - 1})
            start = image.end
        spans += self.spans(ids[start:])
        return {"text": "".join(text for text, _ in spans), "spans": spans, "images": images}

    def summary(self) -> dict[str, Any]:
        return {"images": int(self.table.numbers(self.column("count"), np.int64).sum())}

    def preview(self, entry: BatchPlan) -> Preview:
        index, kept = entry.indices.item(), enumerate(self._split(entry, 0)[0])
        insets = [Inset(image.start, image.end, partial(self.picture, index, number)) for number, image in kept]
        return replace(super().preview(entry), insets=insets)

    def linked(self, samples: range) -> Linked:
        images = ((index, number, image) for index in samples for number, image in enumerate(self.images(index)))
        return {image.path: self._content(index, number) for index, number, image in images if image.path}

    def check_files(self) -> list[Problem]:
        return self._files.check(self.linked(range(len(self))))

    def stored(self, index: int) -> Any:
        contents = []
        for number in range(len(self.images(index))):
            with self._content(index, number) as content:
                contents.append(content)
        return super().stored(index), contents

    def shown(self, batch: BatchPlan) -> Iterator[Shown]:
        for entry, index in enumerate(batch.indices.tolist()):
            images = [self.picture(index, number) for number in range(len(self._split(batch, entry)[0]))]
            yield Shown(images, json.loads(self.table.text(self.column("call"), index) or "null"))

    def _split(self, batch: BatchPlan, entry: int) -> tuple[list[PlacedImage], list[PlacedImage]]:
        """The images that an entry keeps, and those that it loses. The last token before a cut may become an EOS."""
        images, length = self.images(int(batch.indices[entry])), batch.lengths.flat[entry]
        kept = sum(image.end < length or length == batch.sizes.flat[entry] for image in images)
        return images[:kept], images[kept:]

    def _content(self, index: int, number: int) -> AbstractContextManager[bytes]:
        *earlier, image = self.images(index)[: number + 1]
        start = sum(other.file_bytes for other in earlier if not other.path)
        source = image.path or self.table.values(self.column("files"), index)[start:][: image.file_bytes]
        shard, size = self.table.find(index)[0].entry, (image.width, image.height)
        return self._files.content(shard, source, size, (image.file_bytes, image.checksum))


def _lost(reader: FieldReader, entries: BatchPlan) -> Array:
    if not isinstance(reader, ImageIdsReader):
        return np.zeros(len(entries), np.int64)
    return np.array([len(reader._split(entries, entry)[1]) for entry in range(len(entries))], np.int64)


def _shown(reader: FieldReader, entries: BatchPlan) -> list[Shown]:
    """A mix may have parts that are text alone."""
    return list(reader.shown(entries)) if isinstance(reader, ImageIdsReader) else [Shown([])] * len(entries)


def _with_room(batch: BatchPlan, needed: int) -> BatchPlan:
    """With rows just so much longer that they have that much padding in all."""
    height, width = len(batch) if batch.row_offsets is None else len(batch.row_offsets) - 1, batch.shape[-1]
    step = getattr(batch.strategy, "multiple_of", 1)
    lacking = max(needed - (height * width - int(batch.lengths.sum())), 0)
    return replace(batch, shape=(*batch.shape[:-1], width - (-lacking // (max(height, 1) * step)) * step))


def _passes_budget(batch: BatchPlan) -> bool:
    strategy, width = batch.strategy, batch.shape[-1]
    if strategy.packs:
        return width > strategy.capacity
    assert strategy.pads
    longest = strategy.padded(strategy.length_limits(1))[0]
    return bool(width > longest or len(batch) * width > strategy.budgets(1)[0])
