"""Captioned photos, batched in aspect buckets."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

import numpy as np
from PIL import Image

from snugbatch.core.checks import fraction, one_of, whole_number
from snugbatch.core.problems import Problem, quote
from snugbatch.core.randomness import stream_key, uniforms
from snugbatch.core.types import Array, Batch, StrPath
from snugbatch.datasets.exporting import write_json_lines
from snugbatch.datasets.images.cropping import crop_box
from snugbatch.datasets.images.files import PhotoFiles
from snugbatch.datasets.stored import StoredDataset
from snugbatch.datasets.transforms import Transform, checked_transform, transform_seeds, transformed
from snugbatch.inputs.colours import WHITE, parse_colour
from snugbatch.inputs.decoding import checked_encoding
from snugbatch.inputs.images import read_image, read_resized
from snugbatch.inputs.resampling import Size, resize_bicubic
from snugbatch.planning.batch import BatchPlan
from snugbatch.planning.strategies import AspectBuckets, Strategy
from snugbatch.storage.store import Store


class _Loaded(NamedTuple):
    image: Image.Image
    caption: str
    original_size: Size
    crop_offset: tuple[int, int]


class Images(StoredDataset):
    """A store of paths and captions. The pixels are read from the photos' own files, batch by batch.

    `flip` is the chance of mirroring a photo (`True` is a half), and `crop` is `"center"` or `"random"`. Anything
    transparent is laid over `background`. `transform(image, seed)` gets the whole upright RGB photo, before the crop
    and the resize, and returns a Pillow image. `root` is where the folder is now, if it has moved since the build.

    A batch has `pixel_values` (float32 `[B, 3, H, W]`, from -1 to 1), `captions`, `original_sizes` (width, height),
    `crop_offsets` (left, top, in the photo's own pixels after any flip), `indices` and `loss_weights`.
    """

    kind = "images"
    size_columns = ("width", "height")

    def __init__(
        self,
        path: StrPath | Store,
        *,
        flip: float = 0.0,
        crop: Literal["center", "random"] = "center",
        background: str | Sequence[int] = WHITE,
        transform: Transform | None = None,
        root: StrPath | None = None,
        layout: None = None,
    ) -> None:
        self._flip = 0.5 * flip if isinstance(flip, bool) else fraction("flip", flip)
        self._crop = one_of("crop", crop, ("center", "random"))
        self._background = parse_colour("background", background)
        self._transform = checked_transform(transform)
        if layout is not None:
            raise ValueError(f"Images has one layout, so layout must be None, not {quote(layout)}")
        super().__init__(path)
        root = self._store.sources.root if root is None else root
        #: The folder that the samples' paths are relative to.
        self.root = None if root is None else Path(root).expanduser().absolute()
        self._files = PhotoFiles(self._store, self.root)

    @classmethod
    def build(
        cls,
        folder: StrPath,
        out: StrPath,
        *,
        quick: bool = False,
        field: str | None = None,
        encoding: str | None = None,
        skip_bad: bool = False,
        overwrite: bool = False,
        jobs: int | None = None,
        engine: str = "local",
    ) -> Self:
        """Write a store of every photo below `folder`, and open it.

        A caption comes from the folder's `metadata.jsonl` or `metadata.csv` (`field` names the column), else from
        `NAME.txt`, else `NAME.caption`, else from NAME up to its first underscore. A `multiply.txt` says how often the
        photos beside it appear in an epoch.

        Every photo is decoded, to find the bad ones. `quick` reads headers only, and knows a file by its size and
        header; a cut-off photo is then found by `snugbatch check`, or else when it is loaded.
        """
        from snugbatch.datasets.images.build import build_images

        if not isinstance(field, str | None):
            raise TypeError(f"field must be the name of a column, not {quote(field)}")
        options: dict[str, Any] = {"quick": bool(quick), "field": field, "encoding": checked_encoding(encoding)}
        return cls._from_build(
            build_images(folder, out, **options, skip_bad=skip_bad, overwrite=overwrite, jobs=jobs, engine=engine)
        )

    def sizes(self, *, seed: int = 0, epoch: int = 0) -> Array:
        """`[n, 2]`: each photo's upright width and height."""
        return self._selected(self._sizes)

    def repeats(self) -> Array | None:
        return None if self._repeats is None else self._selected(self._repeats)

    def image(self, index: int, *, max_side: int | None = None) -> Image.Image:
        """The whole photo, upright and in RGB, with no augmentation. `max_side` gives a thumbnail, quickly."""
        row = self._row(index)
        width, height = self._size(row)
        scale = 1.0 if max_side is None else whole_number("max_side", max_side) / max(width, height)
        with self._files.content(row) as content:
            if scale >= 1:
                return read_image(content, background=self._background)
            size = max(round(width * scale), 1), max(round(height * scale), 1)
            return read_resized(content, size, background=self._background)

    def summary(self) -> dict[str, Any]:
        repeats = self.repeats()
        return {
            **super().summary(),
            "root": None if self.root is None else str(self.root),
            "samples_an_epoch": len(self) if repeats is None else float(repeats.sum()),
            "left_out": self._store.manifest.info.get("left_out", 0),
        }

    @cached_property
    def _sizes(self) -> Array:
        sizes = np.column_stack([self._store.table().numbers(name, np.int32) for name in self.size_columns])
        sizes.flags.writeable = False
        return sizes

    @cached_property
    def _repeats(self) -> Array | None:
        by_folder = self._store.asset("repeats")
        if not by_folder:
            return None
        repeats = [np.empty(0)]
        for shard in self._store.table().shards:
            with shard.reading():
                runs = shard.info["folders"]
                if sum(length for _, length in runs) != len(shard):
                    raise ValueError("its folders do not add up")
                repeats.extend(np.full(length, by_folder.get(folder, 1.0)) for folder, length in runs)
        joined = np.concatenate(repeats)
        joined.flags.writeable = False
        return joined

    def _size(self, row: int) -> Size:
        width, height = self._sizes[row].tolist()
        return width, height

    def _sample(self, row: int) -> dict[str, Any]:
        table = self._store.table()
        return {
            "path": table.text("path", row),
            "caption": table.text("caption", row),
            "size": self._size(row),
            "repeats": 1.0 if self._repeats is None else float(self._repeats[row]),
        }

    def _describe(self, row: int) -> dict[str, Any]:
        return {**self._sample(row), "size": list(self._size(row))}

    def _place(self, row: int) -> tuple[str, int | None]:
        return str(self._files.path(row)), None

    def _check_inputs(self) -> list[Problem]:
        return self._files.check(self._rows(np.arange(len(self))))

    def _check_strategy(self, strategy: Strategy) -> None:
        if not isinstance(strategy, AspectBuckets):
            raise ValueError(
                f"images need AspectBuckets(resolution, batch_size) (--resolution), not {type(strategy).__name__}"
            )

    def _gather(self, batch: BatchPlan) -> list[_Loaded]:
        self._check_strategy(batch.strategy)

        def chances(purpose: str) -> Array:
            return uniforms(stream_key(batch.seed, batch.epoch, purpose), batch.indices, batch.copies)

        flips = (chances("flip") < self._flip).tolist() if self._flip else [False] * len(batch)
        positions = chances("crop").tolist() if self._crop == "random" else [0.5] * len(batch)
        seeds = transform_seeds(batch) if self._transform else [0] * len(batch)
        width, height = batch.shape
        entries = zip(self._rows(batch.indices).tolist(), flips, positions, seeds, strict=True)
        return [self._load(row, (width, height), flip, position, seed) for row, flip, position, seed in entries]

    def _load(self, row: int, shape: Size, flip: bool, position: float, seed: int) -> _Loaded:
        with self._files.content(row) as content:
            if self._transform is None:
                size = self._size(row)
                box = crop_box(size, shape, position)
                image = read_resized(content, shape, box=box, background=self._background)
            else:
                image = read_image(content, background=self._background)
                image = transformed(self._transform, image, seed, background=self._background)
                size = image.size
                box = crop_box(size, shape, position)
                image = resize_bicubic(image, shape, box)
        left, top, right, _ = box
        if flip:
            image, left = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT), size[0] - right
        return _Loaded(image, self._store.table().text("caption", row), self._size(row), (round(left), round(top)))

    def _assemble(self, batch: BatchPlan, samples: Sequence[_Loaded]) -> Batch:
        width, height = batch.shape
        pixels = np.empty((len(samples), 3, height, width), np.float32)
        for planes, sample in zip(pixels, samples, strict=True):
            for plane, band in zip(planes, sample.image.split(), strict=True):
                np.divide(np.asarray(band), np.float32(127.5), out=plane)
                plane -= 1
        return {
            "pixel_values": pixels,
            "captions": [sample.caption for sample in samples],
            "original_sizes": np.array([sample.original_size for sample in samples], np.int64).reshape(-1, 2),
            "crop_offsets": np.array([sample.crop_offset for sample in samples], np.int64).reshape(-1, 2),
            "indices": batch.indices.astype(np.int64),
            "loss_weights": (~batch.filler).astype(np.float32),
        }

    def _likeness(self) -> dict[str, object]:
        return {}

    def _mix_sizes(self) -> Array:
        """Whatever a photo's own size, it is trained on at about the same area."""
        return np.ones(len(self), np.int64)

    def _export(self, out: Path, format: str, *, overwrite: bool) -> None:
        write_json_lines(
            out, ({"file_name": sample["path"], "text": sample["caption"]} for sample in self), overwrite=overwrite
        )
