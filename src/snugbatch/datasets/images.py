"""Captioned photos, batched in aspect buckets."""

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, Self, Unpack

import numpy as np
from PIL import Image

from snugbatch import fields
from snugbatch.building.options import BuildOptions, takes_build_options
from snugbatch.core.checks import position, whole_number
from snugbatch.core.findings import LEFT_OUT
from snugbatch.core.problems import quote
from snugbatch.core.types import StrPath
from snugbatch.datasets.base import BaseDataset
from snugbatch.datasets.stored import StoredDataset
from snugbatch.fields.image_reader import PhotoReader
from snugbatch.fields.registry import chosen_fields
from snugbatch.fields.string import String
from snugbatch.fields.transforms import Transform
from snugbatch.inputs.colours import WHITE
from snugbatch.planning.strategies import Strategy
from snugbatch.storage.remote import RemoteOptions
from snugbatch.storage.store import Store

if TYPE_CHECKING:
    from snugbatch.inputs.blocks import Block

_OWN_KEYS = ("path", "caption", "size", "repeats", "pixel_values", "captions", "original_sizes", "crop_offsets")


class Images(StoredDataset):
    """A store of photos and captions. A photo that is a file stays one, and is read from there batch by batch.

    `flip` is the chance of mirroring a photo (`True` is a half), and `crop` is `"center"` or `"random"`. Anything
    transparent is laid over `background`. `transform(image, seed)` gets the whole upright RGB photo, before the crop
    and the resize, and returns a Pillow image. `root` is where the folder is now, if it has moved since the build.

    `caption_dropout` is the chance that a caption comes empty. `shuffle_tags` puts the parts between a caption's commas
    in a random order, except for the first `keep_tags`.

    A batch has `pixel_values` (float32 `[B, 3, H, W]`, from -1 to 1), `captions`, `original_sizes` (width, height),
    `crop_offsets` (left, top, in the photo's own pixels after any flip), `flipped`, `indices`, `loss_weights` and the
    kept fields. A kept image gets the photo's crop and flip.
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
        if layout is not None:
            raise ValueError(f"Images has one layout, so layout must be None, not {quote(layout)}")
        super().__init__(path, root, **fetching)
        photos = {"flip": flip, "crop": crop, "background": background, "transform": transform}
        captions = {"caption_dropout": caption_dropout, "shuffle_tags": shuffle_tags, "keep_tags": keep_tags}
        self._open_fields({"pixel_values": photos, "captions": captions})
        #: The folder that the samples' paths are relative to.
        self.root = self._root

    @classmethod
    @takes_build_options
    def build(
        cls,
        folder: Any,
        out: StrPath,
        *,
        quick: bool = False,
        field: str | None = None,
        folders: Literal["plain", "kohya"] | None = None,
        **options: Any,
    ) -> Self:
        """Store captioned photos in the folder `out`.

        A caption comes from the folder's `metadata.jsonl`, `.csv` or `.parquet`, else from `NAME.txt` or
        `NAME.caption`, else from `NAME.json` or COCO's JSON, else from NAME up to its first underscore,
        unless that is a camera's. Of a list of captions, each epoch takes one. A `multiply.txt` says how often the
        photos beside it appear in an epoch. `keep` also takes a file beside each photo, as in
        `{"mask": fields.Image("{stem}-masklabel.png")}`. Images that come as bytes are copied in.

        Args:
            folder: a folder of photos, COCO's file of captions, or any records with an image and a caption.
            quick: decode no photo, so a cut-off one is found only by `snugbatch check`, or when it is loaded.
            field: the key of the captions, if it is no usual one.
            folders: with "kohya", the photos of `10_red fox` appear ten times, with "red fox" for a missing caption.
        """
        from snugbatch.dialects.photos import open_photos

        shared = BuildOptions(**options)
        kept = chosen_fields("keep", shared.keep, taken=_OWN_KEYS)
        keys = {name: (str(own.key), own.takes_paths) for name, own in kept.items()}
        inputs, dialect = open_photos(folder, shared.reading(out), field=field, folders=folders, kept=keys)
        return cls._build(
            out,
            shared,
            inputs=inputs,
            dialect=dialect,
            fields={"pixel_values": fields.Image("image", quick=quick), "captions": String("caption")},
            kept=kept,
            options={"field": field, "folders": folders},
            check=_refuse_other_ratios,
        )

    def image(self, index: int, *, max_side: int | None = None) -> Image.Image:
        """The whole photo, upright and in RGB, with no augmentation. `max_side` gives a thumbnail, quickly."""
        max_side = None if max_side is None else whole_number("max_side", max_side)
        return self._photos.value(position("sample", index, len(self)), max_side)

    def summary(self) -> dict[str, Any]:
        return {
            **super().summary(),
            "root": None if self.root is None else str(self.root),
            "samples_an_epoch": len(self) if self._repeats is None else float(self._repeats.sum()),
            "left_out": self._noted(LEFT_OUT),
        }

    @property
    def _photos(self) -> PhotoReader:
        photos: PhotoReader = self._fields["pixel_values"]
        return photos

    def _own(self, index: int) -> dict[str, Any]:
        return {
            "path": self._photos.stored_name(index),
            "caption": self._fields["captions"].value(index),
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
        photos, captions = self._photos, self._fields["captions"]
        return ({"file_name": photos.exported(i), "text": captions.exported(i)} for i in range(len(self)))

    def _fit(self, data: BaseDataset, strategy: Strategy) -> Strategy:
        if not strategy.resizes:
            raise ValueError(f"images need AspectBuckets(resolution, batch_size) (--resolution), not {strategy.name}")
        return super()._fit(data, strategy)


def _refuse_other_ratios(block: "Block", encoded: Mapping[str, Any]) -> None:
    """A kept image gets the photo's crop, which fits only if the two have one ratio."""
    photos = encoded["pixel_values"]
    for name, own in encoded.items():
        if "checksum" in own and own is not photos:
            is_alike = np.isclose(own["width"] / own["height"], photos["width"] / photos["height"], rtol=0.05)
            for row in np.flatnonzero(block.sound & ~is_alike).tolist():
                sizes = " beside ".join(f"{each['width'][row]} x {each['height'][row]}" for each in (own, photos))
                fix = "it may be turned or cropped, so save it in the photo's ratio"
                block.reject(row, f"{quote(name)} has another ratio than its photo, {sizes}; {fix}")
