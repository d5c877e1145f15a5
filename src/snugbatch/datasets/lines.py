"""Images of text lines with their labels, batched by width."""

import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self, Unpack

import numpy as np
from PIL import Image

from snugbatch.core.checks import fraction, one_of, position
from snugbatch.core.problems import DataError, quote
from snugbatch.core.types import Array, Batch, StrPath
from snugbatch.datasets.base import BaseDataset, Cost, kept_keys
from snugbatch.datasets.stored import StoredDataset
from snugbatch.dialects import trocr, vietocr
from snugbatch.fields import ctc
from snugbatch.fields.alphabet import (
    NORMALIZATIONS,
    Alphabet,
    Normalization,
    normalized,
    read_alphabet,
    tidy_alphabet,
)
from snugbatch.fields.base import Field
from snugbatch.fields.chosen import named_fields
from snugbatch.fields.image_reader import data_url
from snugbatch.fields.label import Label, LabelReader
from snugbatch.fields.label_tokens import LabelTokens, LabelTokensReader
from snugbatch.fields.line_image import LineImage, LineImageReader, LineScale
from snugbatch.fields.readers import FieldReader
from snugbatch.fields.sides import tokenizer_side
from snugbatch.fields.strings import StringReader
from snugbatch.fields.transforms import Transform, checked_transform
from snugbatch.inputs.decoding import checked_encoding
from snugbatch.planning.batch import BatchPlan
from snugbatch.planning.plan import Plan
from snugbatch.planning.strategies import Strategy
from snugbatch.storage.manifest import MANIFEST
from snugbatch.storage.remote import RemoteOptions
from snugbatch.storage.store import Store

if TYPE_CHECKING:
    from snugbatch.building.build import Build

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
        self._mask_prob = fraction("mask_prob", mask_prob)
        self._transform = checked_transform(transform)
        self._channels = one_of("channels", channels, (1, 3))
        self._layout = one_of("layout", layout, (None, "vietocr", "transformers"))
        super().__init__(path, **fetching)
        self._scale = LineScale(*(self._options[name] for name in ("height", "min_width", "max_width", "multiple_of")))
        self._alphabet = Alphabet(self._info["alphabet"], self._options["normalize"])
        self._labelled, self._tokenized = self._options.get("labels", True), "tokenizer" in self._options
        if (self._mask_prob or layout == "vietocr") and (self._tokenized or not self._labelled):
            lack = "a tokenizer's ids" if self._tokenized else "no labels"
            raise ValueError(f'mask_prob and layout="vietocr" need labels in an alphabet, and {self.path} has {lack}')

    @classmethod
    def build(
        cls,
        annotations_or_lmdb: Any,
        out: StrPath,
        *,
        root: StrPath | None = None,
        alphabet: "str | os.PathLike[str] | Lines | None" = None,
        tokenizer: Any = None,
        labels: bool = True,
        keep: Mapping[str, Field] | Iterable[str] | None = None,
        normalize: Normalization = "NFC",
        height: int = 32,
        min_width: int = 32,
        max_width: int = 512,
        multiple_of: int = 10,
        encoding: str | None = None,
        skip_bad: bool = False,
        overwrite: bool = False,
        jobs: int | None = None,
        engine: str = "local",
    ) -> Self:
        """Write a store from a file of `image path<TAB>label` lines, a folder with `NAME.gt.txt` files, or an LMDB.

        Paths start at `root`, by default the annotation file's folder. Each image is stretched to `height` and to a
        width that keeps its ratio, rounded up to a `multiple_of` and held between `min_width` and `max_width`.

        `alphabet` is a string of characters in the order of their ids, another `Lines`, or the `Path` of a store or
        of a file that lists them. Without one it is learnt: give a validation set `alphabet=train.alphabet`. A
        `tokenizer`, as for `Tokens.build`, takes its place. `labels=False` stores images alone, for inference.

        Records with an image and a label work too, from wherever `Images.build` takes them. `keep` stores their other
        fields, or other columns of an annotation file with a header, as for `Tokens.build`.
        """
        from snugbatch.building.build import Build
        from snugbatch.dialects.lines.opening import is_records, labels_in

        if alphabet is not None and tokenizer is not None:
            raise ValueError("give an alphabet or a tokenizer, not both")
        form = one_of("normalize", normalize or None, NORMALIZATIONS)
        scale = LineScale.checked(height=height, min_width=min_width, max_width=max_width, multiple_of=multiple_of)
        given = None if alphabet is None else Alphabet(tidy_alphabet(_characters(alphabet), form), form)
        kept, encoding = named_fields("keep", keep, taken=_OWN_KEYS), checked_encoding(encoding)
        options = {
            **asdict(scale),
            "alphabet": None if given is None else given.characters,
            "normalize": form,
            "encoding": encoding,
            **({} if labels else {"labels": False}),
        }
        label = Label(given, form)
        if tokenizer is not None:
            side = tokenizer_side(tokenizer, as_target=True)
            label, options["tokenizer"] = LabelTokens(side, form), side.digests["tokenizer"]
        start = partial(
            Build, out, cls.kind, options, keep=kept, skip_bad=skip_bad, overwrite=overwrite, jobs=jobs, engine=engine
        )
        source, fields = labels_in(annotations_or_lmdb, labelled=bool(labels)), [label, LineImage(scale)]
        reading: dict[str, Any] = {"root": root, "skip": out, "labelled": bool(labels), "encoding": encoding}
        if is_records(source):
            return cls._from_build(_from_records(source, start, fields, **reading))
        return cls._from_build(_from_file(source, start, fields, kept=[each._key for each in kept], **reading))

    @property
    def alphabet(self) -> str:
        """Character `i` has id `i + 4`. Ids 0 to 3 are pad, start, end and mask."""
        return self._alphabet.characters

    @property
    def vocab_size(self) -> int:
        return self._tokens.side.vocab_size if self._tokenized else len(self._alphabet)

    @property
    def squeezed(self) -> Array:
        """The samples that were wider than `max_width`."""
        return np.flatnonzero(self._images.squeezed())

    def encode(self, text: str) -> Array:
        """Start, one id a character, end; or the tokenizer's ids. The text is normalised as the labels were."""
        text = normalized(text, self._alphabet.form)
        return self._tokens.encode(text) if self._tokenized else self._alphabet.encode([text]).values

    def decode(self, ids: Any) -> Any:
        """The text of a row of ids, up to its first end id; for `[B, T]` ids, a list of texts."""
        values = ids.tolist() if hasattr(ids, "tolist") else list(ids)
        if values and np.ndim(values[0]):
            return [self.decode(row) for row in values]
        return self._tokens.decode(map(int, values)) if self._tokenized else self._alphabet.decode(map(int, values))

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
        return {**super().summary(), **own, **({"unknown_tokens": self._info["unknown"]} if self._tokenized else {})}

    @cached_property
    def _images(self) -> LineImageReader:
        return LineImageReader(self._table, self._scale, self._transform, self._channels)

    @cached_property
    def _tokens(self) -> LabelTokensReader:
        return LabelTokensReader(self._store, self._table)

    @cached_property
    def _readers(self) -> dict[str, FieldReader]:
        own: list[FieldReader] = [self._images]
        if self._labelled:
            own.append(self._tokens if self._tokenized else LabelReader(self._table, self._alphabet, self._mask_prob))
        if self._layout == "vietocr":
            own.append(StringReader("filenames", self._table, "path", folder=self._store.sources.root or ""))
        return {reader.name: reader for reader in own} | self._kept

    def _own(self, index: int) -> dict[str, Any]:
        path, label = (self._table.text(name, index) for name in ("path", "label"))
        ids = self._table.values("label_ids", index).astype(np.int64) if self._tokenized else self.encode(label)
        labelled = {"label": label, "ids": ids} if self._labelled else {}
        return {"path": path, **labelled, "width": self._table.number("width", index)}

    def _sample(self, index: int) -> dict[str, Any]:
        return self._own(index) | super()._sample(index)

    def _described(self, index: int) -> dict[str, Any]:
        own = {key: value.tolist() if key == "ids" else value for key, value in self._own(index).items()}
        return {**own, "image_size": list(self._images.original_size(index))}

    def _only_input(self) -> str:
        return str(self._info["source"])

    def _place(self, index: int) -> tuple[str, int | None]:
        file, line = super()._place(index)
        return file if line else f"{file} ({self._table.text('path', index)})", line

    def _exported(self) -> Iterator[dict[str, Any]]:
        for index in range(len(self)):
            path = self._table.text("path", index) or data_url(self._table.values("file", index).tobytes())
            yield {"path": path, "label": self._table.text("label", index)}

    def _export_as(self, format: str, out: Path, *, overwrite: bool) -> None:
        table = self._table
        samples = (
            (
                table.values("file", i).tobytes(),
                table.text("label", i),
                table.text("path", i),
                self._images.original_size(i),
            )
            for i in range(len(self))
        )
        content_bytes = sum(int(table.lengths(name).sum(dtype=np.int64)) for name in ("file", "label", "path"))
        vietocr.write_database(out, samples, count=len(self), content_bytes=content_bytes, overwrite=overwrite)

    def _traits(self) -> dict[str, object]:
        return {
            "layout": self._layout,
            "use of masking": self._mask_prob > 0 and self._layout is None,
            **super()._traits(),
        }

    def _fit(self, data: BaseDataset, strategy: Strategy) -> Strategy:
        if not strategy.pads:
            raise ValueError(
                f"lines need Padded(batch_size=...) or Padded(budget) (--batch-size or --budget), not {strategy.name}"
            )
        if strategy.overlong == "truncate":
            raise ValueError(
                "lines are never truncated, as the label would no longer match the image; raise the limit, pass"
                " overlong='skip', or build with a smaller max_width"
            )
        return strategy

    def _collate(self, data: BaseDataset, batch: BatchPlan) -> Batch:
        self._fit(data, batch.strategy)
        plain = super()._collate(data, batch)
        if self._layout == "vietocr":
            return vietocr.as_batch(plain) | kept_keys(plain, self._kept)
        if self._layout == "transformers":
            return trocr.as_batch(plain)
        if not self._mask_prob:
            plain.pop("targets", None)
        return plain

    def _costs(self, data: BaseDataset, plan: Plan) -> list[Cost]:
        return [Cost("squeezed", int(data._readers["images"].per_sample(LineImageReader.squeezed).sum()))]


def _from_file(given: StrPath, start: "partial[Build]", fields: list[Field], **reading: Any) -> "Build":
    from snugbatch.dialects.lines.opening import LineSource

    source = LineSource(given, **reading)
    with start(source.files, listed=source.images, root=source.root) as build:
        if not build.up_to_date:
            jobs, total_bytes = source.jobs(build.found)
            build.run(jobs, fields, total_bytes=total_bytes)
            if not build.found.shards and not build.found.problems:
                raise DataError.at(os.fspath(given), None, "there is no labelled image in it; check the path")
            build.found.problems.sort(key=lambda problem: problem.line or 0)
            build.found.info["source"] = source.file.name
            build.publish()
    return build


def _from_records(
    records: Any, start: "partial[Build]", fields: list[Field], *, root: StrPath | None, labelled: bool, **reading: Any
) -> "Build":
    from snugbatch.dialects.picture_records import name_lines
    from snugbatch.inputs.opening import find_sources

    found = find_sources(records, **reading, media=True)
    with start(found.files, root=root, links_files=True) as build:
        if not build.up_to_date:
            build.run_sources(found, fields, partial(name_lines, labelled=labelled))
            build.publish()
    return build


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
