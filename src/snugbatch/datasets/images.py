"""Captioned photos, batched in aspect buckets."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, Literal, Self, Unpack

import numpy as np
from PIL import Image

from snugbatch.core.checks import fraction, one_of, position, whole_number
from snugbatch.core.digests import digest_json
from snugbatch.core.problems import count, quote, warn
from snugbatch.core.types import Array, Batch, StrPath
from snugbatch.datasets.base import BaseDataset, bookkeeping
from snugbatch.datasets.stored import StoredDataset
from snugbatch.fields.base import Field
from snugbatch.fields.captions import CaptionReader
from snugbatch.fields.chosen import named_fields
from snugbatch.fields.image_reader import Augmentation, PhotoReader
from snugbatch.fields.readers import FieldReader
from snugbatch.fields.strings import String
from snugbatch.fields.transforms import Transform, checked_transform
from snugbatch.inputs.colours import WHITE, parse_colour
from snugbatch.inputs.decoding import checked_encoding
from snugbatch.planning.batch import BatchPlan
from snugbatch.planning.strategies import Strategy
from snugbatch.storage.remote import RemoteOptions
from snugbatch.storage.shards import Shard
from snugbatch.storage.store import Store

if TYPE_CHECKING:
    from snugbatch.building.build import Build
    from snugbatch.dialects.photos.folder import PhotoFolder

_OWN_KEYS = ("path", "caption", "size", "repeats", "pixel_values", "captions", "original_sizes", "crop_offsets")


class Images(StoredDataset):
    """A store of photos and captions. A photo that is a file stays one, and is read from there batch by batch.

    `flip` is the chance of mirroring a photo (`True` is a half), and `crop` is `"center"` or `"random"`. Anything
    transparent is laid over `background`. `transform(image, seed)` gets the whole upright RGB photo, before the crop
    and the resize, and returns a Pillow image. `root` is where the folder is now, if it has moved since the build.

    `caption_dropout` is the chance that a caption comes empty. `shuffle_tags` puts the parts between a caption's commas
    in a random order, except for the first `keep_tags`.

    A batch has `pixel_values` (float32 `[B, 3, H, W]`, from -1 to 1), `captions`, `original_sizes` (width, height),
    `crop_offsets` (left, top, in the photo's own pixels after any flip), `indices`, `loss_weights` and the kept fields.
    A kept image gets the photo's crop and flip.
    """

    kind = "images"
    size_columns = ("width", "height")
    _sized = ("pixel_values",)

    def __init__(
        self,
        path: StrPath | Store,
        *,
        flip: float = 0.0,
        crop: Literal["center", "random"] = "center",
        background: str | Sequence[int] = WHITE,
        transform: Transform | None = None,
        caption_dropout: float = 0.0,
        shuffle_tags: bool = False,
        keep_tags: int = 0,
        root: StrPath | None = None,
        layout: None = None,
        **fetching: Unpack[RemoteOptions],
    ) -> None:
        self._augmentation = Augmentation(
            0.5 * flip if isinstance(flip, bool) else fraction("flip", flip),
            one_of("crop", crop, ("center", "random")) == "random",
            parse_colour("background", background),
            checked_transform(transform),
        )
        self._caption_options: dict[str, Any] = {
            "dropout": fraction("caption_dropout", caption_dropout),
            "shuffle_tags": bool(shuffle_tags),
            "keep_tags": whole_number("keep_tags", keep_tags, minimum=0),
        }
        if layout is not None:
            raise ValueError(f"Images has one layout, so layout must be None, not {quote(layout)}")
        super().__init__(path, root, **fetching)
        #: The folder that the samples' paths are relative to.
        self.root = self._root
        if transform is not None and (beside := [name for name, reader in self._kept.items() if reader.resizable]):
            warn(f"transform is not applied to {', '.join(beside)}, so it must not move the photo's pixels")

    @classmethod
    def build(
        cls,
        folder: Any,
        out: StrPath,
        *,
        quick: bool = False,
        field: str | None = None,
        folders: Literal["plain", "kohya"] | None = None,
        root: StrPath | None = None,
        keep: Mapping[str, Field] | Iterable[str] | None = None,
        encoding: str | None = None,
        skip_bad: bool = False,
        overwrite: bool = False,
        jobs: int | None = None,
        engine: str = "local",
    ) -> Self:
        """Write a store of every photo below `folder`, and open it.

        A caption comes from the folder's `metadata.jsonl`, `.csv` or `.parquet` (`field` names the column), else from
        `NAME.txt` or `NAME.caption`, else from `NAME.json` or COCO's JSON, else from NAME up to its first underscore.
        A `multiply.txt` says how often the photos beside it appear in an epoch. With `folders="kohya"`, the photos of
        `10_red fox` appear ten times, and "red fox" is the caption of those without one.

        `keep` stores other columns of the metadata, as for `Tokens.build`, or a file beside each photo, as in
        `{"mask": fields.Image("{stem}-masklabel.png")}`.

        In place of a folder, give COCO's file of captions, or records with an image and a caption: Parquet files,
        WebDataset tars, JSON Lines, a Hugging Face dataset or an iterable. Their paths start at `root`. Images that
        come as bytes are copied into the store.

        Every photo is decoded, to find the bad ones. `quick` reads a file's header only, and knows it by its size and
        header; a cut-off photo is then found by `snugbatch check`, or else when it is loaded.
        """
        from snugbatch.building.build import Build
        from snugbatch.building.released import keeps_released_store
        from snugbatch.dialects.photos.folder import PhotoFolder
        from snugbatch.dialects.picture_records import holds_records
        from snugbatch.fields.image import PhotoField

        if not isinstance(field, str | None):
            raise TypeError(f"field must be the name of a column, not {quote(field)}")
        kept = named_fields("keep", keep, taken=_OWN_KEYS)
        fields = [PhotoField(quick=bool(quick)), String("caption")]
        reading: dict[str, Any] = {"field": field, "encoding": checked_encoding(encoding)}
        options = {"quick": bool(quick), **reading}
        if one_of("folders", folders, (None, "plain", "kohya")):
            options["folders"] = folders
        start = partial(
            Build, out, cls.kind, options, keep=kept, skip_bad=skip_bad, overwrite=overwrite, jobs=jobs, engine=engine
        )
        reading |= {"root": root, "skip": out, "kept": [each._key for each in kept]}
        if holds_records(folder):
            if folders == "kohya":
                raise ValueError('folders="kohya" is for a folder of photos, and these are records; leave it out')
            return cls._from_build(_from_records(folder, start, fields, **reading))
        listing = PhotoFolder(
            folder, folders=folders, as_first_released=keeps_released_store(out, overwrite), **reading
        )
        return cls._from_build(_from_folder(listing, start, fields, quick=bool(quick), encoding=options["encoding"]))

    def repeats(self) -> Array | None:
        return self._repeats

    def image(self, index: int, *, max_side: int | None = None) -> Image.Image:
        """The whole photo, upright and in RGB, with no augmentation. `max_side` gives a thumbnail, quickly."""
        max_side = None if max_side is None else whole_number("max_side", max_side)
        return self._photos.value(position("sample", index, len(self)), max_side)

    def summary(self) -> dict[str, Any]:
        return {
            **super().summary(),
            "root": None if self.root is None else str(self.root),
            "samples_an_epoch": len(self) if self._repeats is None else float(self._repeats.sum()),
            "left_out": self._info.get("left_out", 0),
        }

    @cached_property
    def _photos(self) -> PhotoReader:
        photos = PhotoReader("pixel_values", self._store, self._table, self.root, prefix="")
        photos.augmentation = self._augmentation
        photos.augments = bool(self._augmentation.flip or self._augmentation.random_crop)
        return photos

    @cached_property
    def _readers(self) -> dict[str, FieldReader]:
        for reader in self._kept.values():
            if isinstance(reader, PhotoReader):
                reader.follow(self._photos)
        return {
            "pixel_values": self._photos,
            "captions": CaptionReader(self._table, **self._caption_options),
            **self._kept,
        }

    @cached_property
    def _repeats(self) -> Array | None:
        def of_shard(shard: Shard) -> Array:
            folders, lengths = shard.runs("folders")
            return np.repeat([by_folder.get(folder, 1.0) for folder in folders], lengths)

        by_folder = self._store.asset("repeats")
        return self._table.per_row(of_shard, np.float64) if by_folder else None

    def _own(self, index: int) -> dict[str, Any]:
        return {
            "path": self._photos.stored_name(index),
            "caption": self._table.text("caption", index),
            "size": self._photos.size(index),
            "repeats": 1.0 if self._repeats is None else float(self._repeats[index]),
        }

    def _sample(self, index: int) -> dict[str, Any]:
        return self._own(index) | super()._sample(index)

    def _described(self, index: int) -> dict[str, Any]:
        return self._own(index) | {"size": list(self._photos.size(index))}

    def _place(self, index: int) -> tuple[str, int | None]:
        return (str(self._photos.path(index)), None) if self._photos.stored_name(index) else super()._place(index)

    def _exported(self) -> Iterator[dict[str, Any]]:
        return (
            {"file_name": self._photos.exported(i), "text": self._table.text("caption", i)} for i in range(len(self))
        )

    def _fit(self, data: BaseDataset, strategy: Strategy) -> Strategy:
        if not strategy.resizes:
            raise ValueError(f"images need AspectBuckets(resolution, batch_size) (--resolution), not {strategy.name}")
        return strategy

    def _collate(self, data: BaseDataset, batch: BatchPlan) -> Batch:
        self._fit(data, batch.strategy)
        photos = data._readers["pixel_values"].read(batch)
        return {
            **self._photos.pad(photos, batch),
            **data._padded(batch, ["captions"]),
            "original_sizes": np.array([photo.original_size for photo in photos], np.int64).reshape(-1, 2),
            "crop_offsets": np.array([photo.crop_offset for photo in photos], np.int64).reshape(-1, 2),
            **bookkeeping(batch),
            **data._padded(batch, self._kept),
        }


def _from_folder(
    listing: "PhotoFolder", start: "partial[Build]", fields: list[Field], *, quick: bool, encoding: str | None
) -> "Build":
    from snugbatch.building.build import refuse_changed_since
    from snugbatch.dialects.photos.account import account_for_captions
    from snugbatch.dialects.photos.jobs import files_of, photo_jobs

    files = [*listing.read, *files_of(listing.photos)]
    build = start(files, root=listing.root, may_change=lambda _: listing.has_newer_conventions())
    refuse_changed_since({file.location: stamp for file, stamp in listing.read.items()})
    with build:
        if not build.up_to_date:
            build.found.absorb(listing.found)
            for file in listing.multipliers:
                build.note_input(file.name, digest_json(listing.repeats[file.folder]))
            jobs = photo_jobs(listing, quick=quick, encoding=encoding)
            build.run(jobs, fields, total_bytes=sum(job.size for job in jobs))
            account_for_captions(listing, build.found)
            build.publish()
    return build


def _from_records(
    records: Any,
    start: "partial[Build]",
    fields: list[Field],
    *,
    root: StrPath | None,
    field: str | None,
    kept: list[str],
    **reading: Any,
) -> "Build":
    from snugbatch.dialects.picture_records import name_photos
    from snugbatch.inputs.opening import find_sources

    found = find_sources(records, **reading, media=True)
    with start(found.files, root=root, links_files=True) as build:
        if not build.up_to_date:
            build.run_sources(found, fields, partial(name_photos, field=field, kept=kept))
            for bare in build.found.tallies("uncaptioned").values():
                lack = f"no caption in {count(bare.count, 'record')}, so it is empty"
                build.found.warn(bare, f"{lack}; name the captions with --field (field=)")
            build.publish()
    return build
