"""Images of text lines with their labels, batched by width."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, Self, Unpack

import numpy as np
from PIL import Image

from snugbatch import fields
from snugbatch.building.options import BuildOptions, takes_build_options
from snugbatch.core import utf8
from snugbatch.core.checks import fraction, one_of, position
from snugbatch.core.findings import UNKNOWN
from snugbatch.core.limits import MAX_LINE_WIDTH
from snugbatch.core.problems import quote
from snugbatch.core.types import Array, Batch, StrPath
from snugbatch.datasets.base import BaseDataset, Cost, kept_keys
from snugbatch.datasets.stored import StoredDataset, rows_as_text
from snugbatch.dialects import trocr, vietocr
from snugbatch.fields.ids import IdsReader
from snugbatch.fields.image_reader import data_url
from snugbatch.fields.line_reader import LineReader, LineScale
from snugbatch.fields.readers import FieldReader
from snugbatch.fields.registry import chosen_fields
from snugbatch.fields.string import Origin
from snugbatch.fields.transforms import Transform
from snugbatch.planning.batch import BatchPlan
from snugbatch.planning.plan import Plan
from snugbatch.storage.manifest import MANIFEST
from snugbatch.storage.remote import RemoteOptions
from snugbatch.storage.store import Store
from snugbatch.tokenizing import ctc, sides
from snugbatch.tokenizing.alphabet import NORMALIZATIONS, Alphabet, Normalization, read_alphabet, tidy_alphabet
from snugbatch.tokenizing.encoders import PythonEncoder

_VIETOCR_WIDTH = 512
_OWN_KEYS = ("path", "label", "ids", "width", "images", "widths", "labels", "targets", "label_lengths", "filenames")


class Lines(StoredDataset):
    """A store of line images at training size. A sample's size is its width, and batches are planned with `Padded`.

    `mask_prob` is the chance that a character of a label becomes the mask id. `transform(image, seed)` gets the
    original image in RGB, before the resize, and returns a Pillow image.

    A batch has `images` (float32 `[B, 3, H, W]`, from 0 to 1, padded white on the right), `widths`, `labels` (int64
    `[B, T]`: start, characters, end, then 0), `label_lengths` (start and end included), `indices`, `loss_weights`
    and the kept fields. With masking on, `targets` is `labels` unmasked. `channels=1` gives grey images.

    A tokenizer's `labels` are padded with -100. `layout="vietocr"` or `"transformers"` gives that tool's keys.
    """

    kind = "lines"
    _sized = ("images",)
    size_columns = text_columns = ("width",)
    export_formats = ("vietocr", "jsonl")

    def __init__(
        self,
        path: StrPath | Store,
        *,
        mask_prob: float = 0.0,
        transform: Transform | None = None,
        channels: Literal[1, 3] = 3,
        layout: Literal["vietocr", "transformers"] | None = None,
        **fetching: Unpack[RemoteOptions],
    ) -> None:
        self._layout = one_of("layout", layout, (None, "vietocr", "transformers"))
        self._mask_prob = fraction("mask_prob", mask_prob)
        super().__init__(path, **fetching)
        self._labelled = self._store.manifest.options.get("labels", True)
        self._tokenized = self._store.fields[1].info["runner"] != Alphabet.runner
        if (mask_prob or layout == "vietocr") and (self._tokenized or not self._labelled):
            lack = "a tokenizer's ids" if self._tokenized else "no labels"
            raise ValueError(f'mask_prob and layout="vietocr" need labels in an alphabet, and {self.path} has {lack}')
        folder = (self._store.sources.root or "") if layout == "vietocr" else ""
        images = {"transform": transform, "channels": channels}
        self._open_fields({"images": images, "labels": {"mask_prob": mask_prob}, "path": {"folder": folder}})

    @classmethod
    @takes_build_options
    def build(
        cls,
        annotations_or_lmdb: Any,
        out: StrPath,
        *,
        alphabet: "str | os.PathLike[str] | Lines | None" = None,
        tokenizer: Any = None,
        labels: bool = True,
        normalize: Normalization = "NFC",
        height: int = 32,
        min_width: int = 32,
        max_width: int | None = None,
        multiple_of: int = 10,
        **options: Any,
    ) -> Self:
        """Store images of text lines with their labels in the folder `out`.

        Args:
            annotations_or_lmdb: a file of `image path<TAB>label` lines, a folder with `NAME.gt.txt` files, VietOCR's
                LMDB, or any records with an image and a label.
            alphabet: the characters in the order of their ids, another `Lines`, or the `Path` of a store or of a file
                that lists them. Without one it is learnt, so give a validation set that of the training set.
            tokenizer: in place of an alphabet, as for `Tokens.build`.
            labels: whether there are any; without, the images are stored alone, for inference.
            normalize: the Unicode form that labels are brought into.
            height: what each image is stretched to, with a width that keeps its ratio.
            min_width: narrower lines are stretched.
            max_width: wider lines are squeezed. By default none is, except that an LMDB has VietOCR's 512.
            multiple_of: what a width is rounded up to.
        """
        from snugbatch.dialects.lines import open_lines
        from snugbatch.dialects.lines.database import data_file

        if alphabet is not None and tokenizer is not None:
            raise ValueError("give an alphabet or a tokenizer, not both")
        shared, form = BuildOptions(**options), one_of("normalize", normalize or None, NORMALIZATIONS)
        kept = chosen_fields("keep", shared.keep, taken=_OWN_KEYS)
        if max_width is None:
            given = annotations_or_lmdb
            is_lmdb = isinstance(given, str | os.PathLike) and data_file(Path(given).expanduser())
            max_width = _VIETOCR_WIDTH if is_lmdb else MAX_LINE_WIDTH
        scale = LineScale.checked(height=height, min_width=min_width, max_width=max_width, multiple_of=multiple_of)
        if tokenizer is None:
            side = sides.by_alphabet(None if alphabet is None else tidy_alphabet(_characters(alphabet), form))
        else:
            side = sides.by_tokenizer(tokenizer, as_target=True)
        text = fields.Text("label", tokenizer=replace(side, normalize=form))
        inputs, dialect = open_lines(annotations_or_lmdb, shared.reading(out), labelled=bool(labels))
        own = {"images": fields.Image("image", scale=scale), "labels": text, "path": Origin()}
        return cls._build(
            out, shared, inputs=inputs, dialect=dialect, fields=own, kept=kept, options={"labels": bool(labels)}
        )

    @property
    def alphabet(self) -> str:
        """Character `i` has id `i + 4`. Ids 0 to 3 are pad, start, end and mask. It is empty under a tokenizer."""
        return getattr(self._labels.encoder, "characters", "")

    @property
    def vocab_size(self) -> int:
        return self._labels.vocab_size

    @property
    def squeezed(self) -> Array:
        """The samples that were wider than `max_width`."""
        return np.flatnonzero(self._images.squeezed())

    def encode(self, text: str) -> Array:
        """Start, one id a character, end; or the tokenizer's ids. The text is normalised as the labels were."""
        encoder, stored = self._labels.encoder, self._store.fields[1]
        if encoder is None or isinstance(encoder, PythonEncoder):
            raise ValueError(f"{self.path} cannot keep the code of its tokenizer; encode with that itself")
        side = sides.side(encoder, stored.info["prefix"], self._labels.closing, 0)
        side = replace(side, normalize=stored.options["normalize"])
        ids, texts = side.encode(side.prepare(utf8.from_strings([text])))
        for _, fault in encoder.faults(texts, ids):
            raise ValueError(fault)
        return side.frame_texts(ids).values.astype(np.int64)

    def decode(self, ids: Any) -> Any:
        """The text of a row of ids, up to its first end id; for `[B, T]` ids, a list of texts."""

        def text_of(given: Iterable[int]) -> str:
            row = list(given)
            starts_from_eos = self._tokenized and len(row) > 1 and row[0] in self._labels.closing  # As TrOCR's do.
            return self._labels.text_of(row[1:] if starts_from_eos else row)

        return rows_as_text(ids, text_of)

    def decode_ctc(self, ids: Any, lengths: Any = None, *, blank: int = 0) -> Any:
        """The text of a CTC model's likeliest id at each frame, `[T]` or `[B, T]`: repeats merged, blanks dropped.

        `lengths` are how many frames of each row belong to its line, and not to the padding.
        """
        return self.decode(ctc.best_paths(ids, lengths, blank))

    def image(self, index: int) -> Image.Image:
        """The line at training size, in RGB, with no augmentation."""
        return self._images.value(position("sample", index, len(self)))

    def summary(self) -> dict[str, Any]:
        own = {"alphabet": self.alphabet, "vocab_size": self.vocab_size, "squeezed": len(self.squeezed)}
        return {
            **super().summary(),
            **own,
            **({"unknown_tokens": self._noted(UNKNOWN, "labels")} if self._tokenized else {}),
        }

    @property
    def _images(self) -> LineReader:
        images: LineReader = self._fields["images"]
        return images

    @property
    def _labels(self) -> IdsReader:
        labels: IdsReader = self._fields["labels"]
        return labels

    @cached_property
    def _readers(self) -> dict[str, FieldReader]:
        unused = {"labels": not self._labelled, "path": self._layout != "vietocr"}
        return {name: reader for name, reader in self._fields.items() if not unused.get(name)}

    def _own(self, index: int) -> dict[str, Any]:
        own = {"path": self._fields["path"].value(index)}
        if self._labelled:
            own |= {"label": self._labels.stored_text(index), "ids": self._labels.value(index)}
        return own | {"width": int(self._images.stored_sizes[index])}

    def _sample(self, index: int) -> dict[str, Any]:
        return self._own(index) | super()._sample(index)

    def _described(self, index: int) -> dict[str, Any]:
        own = {key: value.tolist() if key == "ids" else value for key, value in self._own(index).items()}
        return {**own, "image_size": list(self._images.original_size(index))}

    def _exported(self) -> Iterator[dict[str, Any]]:
        for index in range(len(self)):
            path = self._fields["path"].value(index) or data_url(self._images.stored(index))
            yield {"path": path, "label": self._labels.stored_text(index)}

    def _export_as(self, format: str, out: Path, *, overwrite: bool) -> None:
        images, paths = self._images, self._fields["path"]
        samples = (
            (images.stored(i), self._labels.stored_text(i), paths.value(i), images.original_size(i))
            for i in range(len(self))
        )
        columns = ("images.file", "labels.text", "path.value")
        content_bytes = sum(int(self._table.lengths(name).sum(dtype=np.int64)) for name in columns)
        vietocr.write_database(out, samples, count=len(self), content_bytes=content_bytes, overwrite=overwrite)

    def _traits(self) -> dict[str, object]:
        return {
            "layout": self._layout,
            "use of masking": self._mask_prob > 0 and self._layout is None,
            **super()._traits(),
        }

    def _collate(self, data: BaseDataset, batch: BatchPlan) -> Batch:
        self._fit(data, batch.strategy)
        names = {"labels_lengths": "label_lengths", "path": "filenames"}
        plain = {names.get(key, key): value for key, value in super()._collate(data, batch).items()}
        if self._layout == "vietocr":
            return vietocr.as_batch(plain, batch) | kept_keys(plain, self._kept)
        if self._layout == "transformers":
            return trocr.as_batch(plain, batch)
        return {key: value for key, value in plain.items() if key != "targets" or self._mask_prob}

    def _costs(self, data: BaseDataset, plan: Plan) -> list[Cost]:
        return [Cost("squeezed", int(data._readers["images"].per_sample(LineReader.squeezed).sum()))]


def _characters(alphabet: object) -> str:
    if isinstance(alphabet, str):
        if _names_a_file(alphabet):
            raise ValueError(
                f"alphabet {quote(alphabet)} is a path, but a string is taken as the characters themselves;"
                " pass it as a pathlib.Path (--alphabet-from)"
            )
        return alphabet
    if isinstance(alphabet, Lines):
        return alphabet.alphabet
    if isinstance(alphabet, os.PathLike):
        return Lines(alphabet).alphabet if Path(alphabet).is_dir() else read_alphabet(Path(alphabet))
    if isinstance(alphabet, list | tuple) and all(isinstance(item, str) and len(item) == 1 for item in alphabet):
        return "".join(alphabet)
    raise TypeError(f"alphabet must be a string of characters, a Lines or a Path, not {quote(alphabet)}")


def _names_a_file(text: str) -> bool:
    """Or a store. A plain word is never taken for one, whatever lies in the current folder."""
    return not text.isalnum() and any(map(os.path.isfile, (text, f"{text}/{MANIFEST}")))
