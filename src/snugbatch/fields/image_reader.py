"""Loading photos: from the store or from their own files, cropped, resized and flipped as each entry's draws say."""

import base64
import io
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from snugbatch.core.arrays import frozen
from snugbatch.core.problems import DataError, Problem
from snugbatch.core.randomness import stream_key, uniforms
from snugbatch.core.types import Array, Batch
from snugbatch.engines.progress import Progress
from snugbatch.fields.readers import FieldReader, Preview
from snugbatch.fields.transforms import Transform, transform_seeds, transformed
from snugbatch.inputs.colours import WHITE, Colour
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
from snugbatch.storage.manifest import REBUILD
from snugbatch.storage.store import Store
from snugbatch.storage.tables import Table

HEADER_BYTES = 4096
_MOVED = "if the folder has moved, open the store with root= (--root)"


@dataclass(frozen=True)
class Augmentation:
    flip: float = 0.0
    random_crop: bool = False
    background: Colour = WHITE
    transform: Transform | None = None


class LoadedPhoto(NamedTuple):
    image: Image.Image
    original_size: Size
    crop_offset: tuple[int, int]


class PhotoReader(FieldReader):
    """`root` is the folder that stored paths start at, or `None` if the store no longer says where."""

    resizable = True
    augmentation = Augmentation()
    _leader: "PhotoReader | None" = None

    def __init__(self, name: str, store: Store, table: Table, root: Path | None, *, prefix: str) -> None:
        super().__init__(name, table)
        self.prefix, self._store, self._root = prefix, store, root
        self.size_names = (f"{name}_width", f"{name}_height") if prefix else ("width", "height")
        self._quick = not prefix and bool(store.manifest.options.get("quick"))

    def follow(self, leader: "PhotoReader") -> None:
        """Get the crop and the flip of another image of the same samples, as a mask must."""
        self._leader, self.augmentation = leader, replace(leader.augmentation, transform=None)

    @cached_property
    def stored_sizes(self) -> Array:
        return frozen(
            np.column_stack([self.table.numbers(self.prefix + side, np.int32) for side in ("width", "height")])
        )

    def read(self, batch: BatchPlan) -> list[LoadedPhoto]:
        """The draws depend on the entry alone, so every image of a sample gets the same ones."""
        indices, options = batch.indices.tolist(), self.augmentation
        if not batch.strategy.resizes:
            kept = zip(indices, batch.lengths.tolist(), strict=True)
            return [LoadedPhoto(self.value(i).crop((0, 0, w, h)), self.size(i), (0, 0)) for i, (w, h) in kept]

        def chances(purpose: str) -> Array:
            return uniforms(stream_key(batch.seed, batch.epoch, purpose), batch.indices, batch.copies)

        flips = (chances("flip") < options.flip).tolist() if options.flip else [False] * len(batch)
        positions = chances("crop").tolist() if options.random_crop else [0.5] * len(batch)
        seeds = transform_seeds(batch) if options.transform else [0] * len(batch)
        return list(map(partial(self._load, (batch.shape[0], batch.shape[1])), indices, flips, positions, seeds))

    def pad(self, values: Any, batch: BatchPlan) -> Batch:
        width, height = batch.shape
        pixels = (np.empty if batch.strategy.resizes else np.zeros)((len(values), 3, height, width), np.float32)
        for planes, photo in zip(pixels, values, strict=True):
            own = planes[:, : photo.image.height, : photo.image.width]
            for plane, band in zip(own, photo.image.split(), strict=True):
                np.divide(np.asarray(band), np.float32(127.5), out=plane)
                plane -= 1
        return {self.name: pixels} | ({} if batch.strategy.resizes else {f"{self.name}_lengths": batch.lengths.copy()})

    def value(self, index: int, max_side: int | None = None) -> Image.Image:
        small, background = shrunk_size(self.size(index), max_side), self.augmentation.background
        with self._content(index) as content:
            if small is None:
                return read_image(content, background=background)
            return read_resized(content, small, background=background)

    def exported(self, index: int) -> str:
        if name := self.stored_name(index):
            return name
        with self._content(index) as content:
            return data_url(content)

    def described(self, index: int) -> dict[str, Any]:
        return {self.name: self.stored_name(index) or "in the store", f"{self.name}_size": list(self.size(index))}

    def preview(self, entry: BatchPlan) -> Preview:
        return Preview(picture=partial(self.value, entry.indices.item()))

    def check_files(self) -> list[Problem]:
        outside = np.flatnonzero(self.table.lengths(f"{self.prefix}path")).tolist()
        if outside and (self._root is None or not self._root.is_dir()):
            return [Problem(str(self._root or self._store.path), None, f"the folder of photos is not there; {_MOVED}")]
        problems = []
        with Progress("checking photos", len(outside), unit="photos") as progress:
            for index in outside:
                try:
                    with self._content(index) as content:
                        if self._quick:  # The build did not decode it.
                            check_image(content)
                except DataError as error:
                    problems.extend(error.problems)
                progress.advance()
        return problems

    def size(self, index: int) -> Size:
        width, height = self.stored_sizes[index].tolist()
        return width, height

    def stored_name(self, index: int) -> str:
        """Its path below the root; empty if the store holds the photo itself."""
        return self.table.text(f"{self.prefix}path", index)

    def path(self, index: int) -> Path:
        name = self.stored_name(index)
        return Path(name) if self._root is None else stored_path(self._root, name)

    def _load(self, shape: Size, index: int, flip: bool, position: float, seed: int) -> LoadedPhoto:
        size, background, transform = self.size(index), self.augmentation.background, self.augmentation.transform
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
        return LoadedPhoto(image, self.size(index), (round(left), round(top)))

    def _box(self, index: int, shape: Size, position: float) -> Box:
        own = self.size(index)
        if self._leader is None:
            return crop_box(own, shape, position)
        width, height = (self.table.number(self._leader.prefix + side, index) for side in ("width", "height"))
        left, top, right, bottom = crop_box((width, height), shape, position)
        return left / width * own[0], top / height * own[1], right / width * own[0], bottom / height * own[1]

    @contextmanager
    def _content(self, index: int) -> Iterator[bytes]:
        """The photo's bytes, if they are still those of the build. What fails to decode in the block is named too."""
        path: Path | str
        if name := self.stored_name(index):
            built = tuple(self.table.number(self.prefix + fact, index) for fact in ("file_bytes", "checksum"))
            path, content = file_as_built(self._store, self._root, name, built, quick=self._quick)
        else:
            path, content = self._store.path, self.table.values(f"{self.prefix}file", index).tobytes()
        with guarded(path, content, self.size(index) if self._quick else None):
            yield content


def file_as_built(
    store: Store, root: Path | None, name: str, built: tuple[int, ...], *, quick: bool
) -> tuple[Path, bytes]:
    """The path and content of a photo that a store left outside, if it still has the `built` length and checksum."""
    if root is None:
        raise DataError.at(store.path, None, f"the store has lost track of its photos; {_MOVED}")
    path = stored_path(root, name)
    try:
        with path.open("rb") as file:
            content = file.read(built[0] + 1)
    except OSError as error:
        raise DataError.at(path, None, f"cannot be read ({error.strerror}); {_MOVED}, or else {REBUILD}") from None
    if (len(content), checksum(content, quick=quick)) != built:
        raise _changed(path)
    return path, content


@contextmanager
def guarded(path: Path | str, content: bytes, size: Size | None) -> Iterator[None]:
    """Names the photo if it fails to decode in the block, or no longer has the `size` that a quick build found."""
    try:
        if size is not None and read_size(io.BytesIO(content)) != size:
            raise _changed(path)
        yield
    except BadImageError as error:
        raise DataError.at(path, None, f"{error}, and {REBUILD}") from error


def crop_box(size: Size, shape: Size, position: float = 0.5) -> Box:
    """The largest box of the shape's ratio, at `position` along the side that is too long: 0 is left or top."""
    width, height = size
    kept_width, kept_height = min(width, height * shape[0] / shape[1]), min(height, width * shape[1] / shape[0])
    left, top = (width - kept_width) * position, (height - kept_height) * position
    return left, top, min(left + kept_width, width), min(top + kept_height, height)


def data_url(content: bytes) -> str:
    """An image file as text that JSON can hold."""
    return f"data:{open_image(io.BytesIO(content)).get_format_mimetype()};base64,{base64.b64encode(content).decode()}"


def checksum(content: bytes, *, quick: bool) -> int:
    """Checked each time a photo is loaded, so it is a CRC: a cryptographic hash would add a tenth to that time."""
    return zlib.crc32(content[:HEADER_BYTES] if quick else content)


def _changed(path: Path | str) -> DataError:
    return DataError.at(path, None, f"this image changed since the store was built; restore it, or {REBUILD}")
