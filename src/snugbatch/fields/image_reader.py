"""Loading photos: from the store or from their own files, cropped, resized and flipped as each entry's draws say."""

import base64
import copy
import io
import zlib
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from snugbatch.core.arrays import frozen
from snugbatch.core.checks import fraction, one_of
from snugbatch.core.hashing import hash_content, short_hash
from snugbatch.core.problems import DataError, Problem
from snugbatch.core.randomness import stream_key, uniforms
from snugbatch.core.types import Array, Batch
from snugbatch.engines.progress import Progress
from snugbatch.fields.readers import FieldReader, Preview
from snugbatch.fields.transforms import Transform, checked_transform, transform_seeds, transformed
from snugbatch.inputs.colours import WHITE, parse_colour
from snugbatch.inputs.files import stored_path
from snugbatch.inputs.images import (
    BadImageError,
    Box,
    Size,
    check_image,
    open_image,
    read_image,
    read_resized,
    read_size,
    resize_bicubic,
    shrunk_size,
)
from snugbatch.planning.batch import BatchPlan
from snugbatch.planning.strategies import Strategy
from snugbatch.storage.index import Linked
from snugbatch.storage.manifest import REBUILD, ShardEntry
from snugbatch.storage.store import StoredField
from snugbatch.storage.tables import Table

_MOVED = "if the folder has moved, open the store with root= (--root)"


@dataclass(frozen=True)
class ImageFiles:
    """The images of one field, which lie in the store or are linked: below `root`, or else uploaded with it."""

    stored: StoredField
    root: Path | None

    @contextmanager
    def content(self, shard: ShardEntry, source: str | Array, size: Size, sums: tuple[int, int]) -> Iterator[bytes]:
        """Give an image's bytes, if they are still the build's. A failure to decode them is named too.

        `source` is those bytes, or the name of a linked file whose length and checksum are `sums`.
        """
        own = self.stored.store.path
        place, content = self._linked(shard, source, *sums) if isinstance(source, str) else (own, source.tobytes())
        try:
            if "checksum_bytes" in self.stored.info and read_size(io.BytesIO(content)) != size:
                raise _changed(place)
            yield content
        except BadImageError as error:
            raise DataError.at(place, None, f"{error}, and {REBUILD}") from error

    def check(self, images: Linked) -> list[Problem]:
        """Name each linked image that has changed, or that a quick build let through though it is bad."""
        if images and self.root is not None and not self.root.is_dir():
            return [Problem(str(self.root), None, f"the folder of photos is not there; {_MOVED}")]
        problems: dict[Problem, None] = {}
        with Progress("checking images", len(images), unit="images") as progress:
            for opened in images.values():
                try:
                    with opened as content:
                        if self.stored.options.get("quick"):
                            check_image(content)
                except DataError as error:
                    problems |= dict.fromkeys(error.problems)
                progress.advance()
        return list(problems)

    def _checksum(self, content: bytes) -> int:
        if self.stored.store.manifest.version == 1:
            return zlib.crc32(content[: self.stored.info.get("checksum_bytes")])
        return short_hash(hash_content(content))

    def _linked(self, shard: ShardEntry, name: str, file_bytes: int, checksum: int) -> tuple[Path | str, bytes]:
        if self.root is None:
            if (content := self.stored.store.carried_image(shard, name)) is None:
                raise DataError.at(self.stored.store.path, None, f"the store has lost track of its photos; {_MOVED}")
            return f"{self.stored.store.path} ({name})", content
        path = stored_path(self.root, name)
        try:
            with path.open("rb") as file:
                content = file.read(file_bytes + 1)
        except OSError as error:
            raise DataError.at(path, None, f"cannot be read ({error.strerror}); {_MOVED}, or else {REBUILD}") from None
        if (len(content), self._checksum(content)) != (file_bytes, checksum):
            raise _changed(path)
        return path, content


class LoadedPhoto(NamedTuple):
    image: Image.Image
    original_size: Size
    crop_offset: tuple[int, int]
    flipped: bool = False


class PhotoReader(FieldReader):
    """Takes the options that `Images` describes. With a `leader`, it gets that image's crop, as a mask must."""

    resizable = True
    leader: "PhotoReader | None" = None

    def __init__(
        self,
        stored: StoredField,
        table: Table,
        root: Path | None,
        *,
        flip: float = 0.0,
        crop: str = "center",
        background: str | Sequence[int] = WHITE,
        transform: Transform | None = None,
    ) -> None:
        super().__init__(stored.name, table)
        self._files, self.size_names = ImageFiles(stored, root), (f"{self.name}_width", f"{self.name}_height")
        self._flip = 0.5 * flip if isinstance(flip, bool) else fraction("flip", flip)
        self._is_crop_random = one_of("crop", crop, ("center", "random")) == "random"
        self._background, self._transform = parse_colour("background", background), checked_transform(transform)
        self.augments = bool(self._flip or self._is_crop_random)

    def following(self, leader: "PhotoReader") -> "PhotoReader":
        """This image with another's crop, flip and background, but not its transform."""
        follower = copy.copy(self)
        vars(follower).update({name: vars(leader)[name] for name in ("_flip", "_is_crop_random", "_background")})
        follower.leader, follower._transform = leader, None
        return follower

    @cached_property
    def stored_sizes(self) -> Array:
        sides = [self.table.numbers(self.column(side), np.int32) for side in ("width", "height")]
        return frozen(np.column_stack(sides))

    def check_strategy(self, strategy: Strategy) -> None:
        if not strategy.resizes and (self.augments or self._transform):
            raise ValueError(f"flip, crop and transform need AspectBuckets (--resolution), not {strategy.name}")

    def read(self, batch: BatchPlan) -> list[LoadedPhoto]:
        """The draws depend on the entry alone, so every image of a sample gets the same ones."""
        indices = batch.indices.tolist()
        if not batch.strategy.resizes:
            kept = zip(indices, batch.lengths.tolist(), strict=True)
            return [LoadedPhoto(self.value(i).crop((0, 0, w, h)), self.size(i), (0, 0)) for i, (w, h) in kept]

        def chances(purpose: str) -> Array:
            return uniforms(stream_key(batch.seed, batch.epoch, purpose), batch.indices, batch.copies)

        flips = (chances("flip") < self._flip).tolist() if self._flip else [False] * len(batch)
        positions = chances("crop").tolist() if self._is_crop_random else [0.5] * len(batch)
        seeds = transform_seeds(batch) if self._transform else [0] * len(batch)
        return list(map(partial(self._load, (batch.shape[0], batch.shape[1])), indices, flips, positions, seeds))

    def pad(self, values: Any, batch: BatchPlan) -> Batch:
        width, height = batch.shape
        pixels = (np.empty if batch.strategy.resizes else np.zeros)((len(values), 3, height, width), np.float32)
        for planes, photo in zip(pixels, values, strict=True):
            own = planes[:, : photo.image.height, : photo.image.width]
            for plane, band in zip(own, photo.image.split(), strict=True):
                np.divide(np.asarray(band), np.float32(127.5), out=plane)
                plane -= 1
        if not batch.strategy.resizes:
            return {self.name: pixels, f"{self.name}_lengths": batch.lengths.copy()}
        if self.leader is not None:
            return {self.name: pixels}
        return {
            self.name: pixels,
            "original_sizes": np.array([photo.original_size for photo in values], np.int64).reshape(-1, 2),
            "crop_offsets": np.array([photo.crop_offset for photo in values], np.int64).reshape(-1, 2),
            "flipped": np.array([photo.flipped for photo in values], bool),
        }

    def value(self, index: int, max_side: int | None = None) -> Image.Image:
        with self._content(index) as content:
            if (small := shrunk_size(self.size(index), max_side)) is None:
                return read_image(content, background=self._background)
            return read_resized(content, small, background=self._background)

    def stored(self, index: int) -> tuple[str, bytes]:
        with self._content(index) as content:
            return self.stored_name(index), content

    def exported(self, index: int) -> str:
        return self.stored_name(index) or data_url(self.stored(index)[1])

    def described(self, index: int) -> dict[str, Any]:
        return {self.name: self.stored_name(index) or "in the store", f"{self.name}_size": list(self.size(index))}

    def preview(self, entry: BatchPlan) -> Preview:
        return Preview(picture=partial(self.value, entry.indices.item()))

    def linked(self, samples: range) -> Linked:
        return {name: self._content(index) for index in samples if (name := self.stored_name(index))}

    def check_files(self) -> list[Problem]:
        return self._files.check(self.linked(range(len(self))))

    def size(self, index: int) -> Size:
        width, height = self.stored_sizes[index].tolist()
        return width, height

    def stored_name(self, index: int) -> str:
        """Its path below the root; empty if the store holds the photo itself."""
        return self.table.text(self.column("path"), index)

    def path(self, index: int) -> Path:
        name = self.stored_name(index)
        return Path(name) if self._files.root is None else stored_path(self._files.root, name)

    def _load(self, shape: Size, index: int, flip: bool, position: float, seed: int) -> LoadedPhoto:
        size, background, transform = self.size(index), self._background, self._transform
        with self._content(index) as content:
            if transform is None:
                box = self._box(index, shape, position)
                image = read_resized(content, shape, box=box, background=background)
            else:
                image = transformed(transform, read_image(content, background=background), seed, background=background)
                size, box = image.size, crop_box(image.size, shape, position)
                image = resize_bicubic(image, shape, box)
        left, top, right, _ = box
        if flip:
            image, left = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT), size[0] - right
        return LoadedPhoto(image, self.size(index), (round(left), round(top)), flip)

    def _box(self, index: int, shape: Size, position: float) -> Box:
        own = self.size(index)
        if self.leader is None:
            return crop_box(own, shape, position)
        width, height = (self.table.number(self.leader.column(side), index) for side in ("width", "height"))
        left, top, right, bottom = crop_box((width, height), shape, position)
        return left / width * own[0], top / height * own[1], right / width * own[0], bottom / height * own[1]

    def _content(self, index: int) -> AbstractContextManager[bytes]:
        source = self.stored_name(index) or self.table.values(self.column("file"), index)
        file_bytes, checksum = (self.table.number(self.column(part), index) for part in ("file_bytes", "checksum"))
        return self._files.content(self.table.find(index)[0].entry, source, self.size(index), (file_bytes, checksum))


def crop_box(size: Size, shape: Size, position: float = 0.5) -> Box:
    """The largest box of the shape's ratio, at `position` along the side that is too long: 0 is left or top."""
    width, height = size
    kept_width, kept_height = min(width, height * shape[0] / shape[1]), min(height, width * shape[1] / shape[0])
    left, top = (width - kept_width) * position, (height - kept_height) * position
    return left, top, min(left + kept_width, width), min(top + kept_height, height)


def data_url(content: bytes) -> str:
    """An image file as text that JSON can hold."""
    return f"data:{open_image(io.BytesIO(content)).get_format_mimetype()};base64,{base64.b64encode(content).decode()}"


def _changed(path: Path | str) -> DataError:
    return DataError.at(path, None, f"this image changed since the store was built; restore it, or {REBUILD}")
