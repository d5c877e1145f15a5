"""Images of text lines with their labels, batched by width."""

import os
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
from PIL import Image

from snugbatch.core.checks import fraction, one_of
from snugbatch.core.problems import quote
from snugbatch.core.types import Array, Batch, StrPath
from snugbatch.datasets.base import BaseDataset
from snugbatch.datasets.exporting import write_json_lines
from snugbatch.datasets.lines.alphabet import (
    NORMALIZATIONS,
    Alphabet,
    Normalization,
    normalized,
    read_alphabet,
    tidy_alphabet,
)
from snugbatch.datasets.lines.batches import LoadedLine, draw_masks, in_vietocr_layout, line_batch
from snugbatch.datasets.lines.scaling import LineScale
from snugbatch.datasets.lines.vietocr import write_database
from snugbatch.datasets.mix import Mix
from snugbatch.datasets.stored import StoredDataset
from snugbatch.datasets.transforms import Transform, checked_transform, transform_seeds, transformed
from snugbatch.inputs.colours import WHITE
from snugbatch.inputs.decoding import checked_encoding
from snugbatch.inputs.images import read_image
from snugbatch.planning.batch import BatchPlan
from snugbatch.planning.plan import Plan
from snugbatch.planning.strategies import Padded, Strategy
from snugbatch.storage.manifest import MANIFEST
from snugbatch.storage.store import Store


class Lines(StoredDataset):
    """A store of line images at training size. A sample's size is its width, and batches are planned with `Padded`.

    `mask_prob` is the chance that a character of a label becomes the mask id. `transform(image, seed)` gets the
    original image in RGB, before the resize, and returns a Pillow image.

    A batch has `images` (float32 `[B, 3, H, W]`, from 0 to 1, padded white on the right), `widths`, `labels` (int64
    `[B, T]`: start, characters, end, then 0), `label_lengths` (start and end included), `indices` and `loss_weights`.
    With masking on, `targets` is `labels` unmasked. `layout="vietocr"` gives that tool's keys instead.
    """

    kind = "lines"
    _truncatable = False
    size_columns = text_columns = ("width",)
    export_formats = ("vietocr", "jsonl")

    def __init__(
        self,
        path: StrPath | Store,
        *,
        mask_prob: float = 0.0,
        transform: Transform | None = None,
        layout: Literal["vietocr"] | None = None,
    ) -> None:
        self._mask_prob = fraction("mask_prob", mask_prob)
        self._transform = checked_transform(transform)
        self._layout = one_of("layout", layout, (None, "vietocr"))
        super().__init__(path)
        options, info = self._store.manifest.options, self._store.manifest.info
        self._scale = LineScale(options["height"], options["min_width"], options["max_width"], options["multiple_of"])
        self._alphabet = Alphabet(info["alphabet"], options["normalize"])
        self._root = self._store.sources.root or ""

    @classmethod
    def build(
        cls,
        annotations_or_lmdb: StrPath,
        out: StrPath,
        *,
        root: StrPath | None = None,
        alphabet: "str | os.PathLike[str] | Lines | None" = None,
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
        """Write a store from a file of `image path<TAB>label` lines, or from a VietOCR LMDB, and open it.

        Paths start at `root`, by default the annotation file's folder. Each image is stretched to `height` and to a
        width that keeps its ratio, rounded up to a `multiple_of` and held between `min_width` and `max_width`.

        `alphabet` is a string of characters in the order of their ids, another `Lines`, or the `Path` of a store or
        of a file that lists them. Without one it is learnt: give a validation set `alphabet=train.alphabet`.
        """
        from snugbatch.datasets.lines.build import build_lines
        from snugbatch.datasets.lines.jobs import Recipe

        form = one_of("normalize", normalize or None, NORMALIZATIONS)
        scale = LineScale.checked(height=height, min_width=min_width, max_width=max_width, multiple_of=multiple_of)
        given = None if alphabet is None else Alphabet(tidy_alphabet(_characters(alphabet), form), form)
        common: dict[str, Any] = {"skip_bad": skip_bad, "overwrite": overwrite, "jobs": jobs, "engine": engine}
        recipe, encoding = Recipe(scale, form, given), checked_encoding(encoding)
        return cls._from_build(build_lines(annotations_or_lmdb, out, recipe, root=root, encoding=encoding, **common))

    @property
    def alphabet(self) -> str:
        """Character `i` has id `i + 4`. Ids 0 to 3 are pad, start, end and mask."""
        return self._alphabet.characters

    @property
    def vocab_size(self) -> int:
        return len(self._alphabet)

    @property
    def squeezed(self) -> Array:
        """The samples that were wider than `max_width`."""
        image_sizes = (self._store.table().numbers(name, np.int64) for name in ("image_width", "image_height"))
        return np.flatnonzero(self._selected(self._scale.squeezes(*image_sizes)))

    def encode(self, text: str) -> Array:
        """Start, one id a character, end. The text is normalised as the labels were."""
        ids: Array = self._alphabet.encode([normalized(text, self._alphabet.form)])[0][0]
        return ids

    def decode(self, ids: Any) -> Any:
        """The text of a row of ids, up to its first end id; for `[B, T]` ids, a list of texts."""
        values = ids.tolist() if hasattr(ids, "tolist") else list(ids)
        if values and np.ndim(values[0]):
            return [self.decode(row) for row in values]
        return self._alphabet.decode(map(int, values))

    def sizes(self, *, seed: int = 0, epoch: int = 0) -> Array:
        """Each line's width at training size."""
        return self._selected(self._widths)

    def image(self, index: int) -> Image.Image:
        """The line at training size, in RGB, with no augmentation."""
        planes = self._planes(self._row(index))
        return Image.fromarray(np.broadcast_to(planes, (3, *planes.shape[1:])).transpose(1, 2, 0))

    def summary(self) -> dict[str, Any]:
        own = {"alphabet": self.alphabet, "vocab_size": self.vocab_size, "squeezed": len(self.squeezed)}
        return {**super().summary(), **own}

    @cached_property
    def _widths(self) -> Array:
        return self._store.table().numbers("width", np.int32)

    def _planes(self, row: int) -> Array:
        table = self._store.table()
        pixels, plane = table.values("pixels", row), (self._scale.height, int(self._widths[row]))
        if min(plane) < 1 or len(pixels) / (plane[0] * plane[1]) not in (1, 3):
            raise table.find(row)[0].damaged(f"sample {row} has pixels that do not fit its width")
        return pixels.reshape(-1, *plane)

    def _image_size(self, row: int) -> tuple[int, int]:
        return self._store.table().number("image_width", row), self._store.table().number("image_height", row)

    def _sample(self, row: int) -> dict[str, Any]:
        table = self._store.table()
        label = table.text("label", row)
        return {
            "path": table.text("path", row),
            "label": label,
            "ids": self.encode(label),
            "width": int(self._widths[row]),
        }

    def _describe(self, row: int) -> dict[str, Any]:
        sample = self._sample(row)
        return {**sample, "ids": sample["ids"].tolist(), "image_size": list(self._image_size(row))}

    def _place(self, row: int) -> tuple[str, int | None]:
        table = self._store.table()
        source = self._input_path(self._store.manifest.info["source"])
        if table.number("line", row):
            return source, table.line(row)
        return f"{source} ({table.text('path', row)})", None

    def _check_strategy(self, strategy: Strategy) -> None:
        if not isinstance(strategy, Padded):
            raise ValueError(
                "lines need Padded(batch_size=...) or Padded(budget) (--batch-size or --budget),"
                f" not {type(strategy).__name__}"
            )
        if strategy.overlong == "truncate":
            raise ValueError(
                "lines are never truncated, as the label would no longer match the image; raise the limit, pass"
                " overlong='skip', or build with a smaller max_width"
            )

    def _plan_figures(self, plan: Plan, source: BaseDataset | None = None) -> dict[str, int]:
        if isinstance(source, Mix):
            return {"squeezed": sum(part._plan_figures(plan)["squeezed"] for part in source.parts)}
        return {"squeezed": len(self.squeezed)}

    def _gather(self, batch: BatchPlan) -> list[LoadedLine]:
        self._check_strategy(batch.strategy)
        table, rows = self._store.table(), self._rows(batch.indices).tolist()
        labels = [table.text("label", row) for row in rows]
        filenames = list(map(self._filename, rows)) if self._layout == "vietocr" else [""] * len(rows)
        if self._transform is None:
            planes = list(map(self._planes, rows))
        else:
            planes = [self._transformed(row, seed) for row, seed in zip(rows, transform_seeds(batch), strict=True)]
        return list(map(LoadedLine, planes, labels, draw_masks(batch, labels, self._mask_prob), filenames))

    def _filename(self, row: int) -> str:
        return os.path.join(self._root, self._store.table().text("path", row))  # noqa: PTH118

    def _transformed(self, row: int, seed: int) -> Array:
        assert self._transform is not None
        table = self._store.table()
        with table.find(row)[0].reading():
            image = read_image(table.values("file", row).tobytes())
        image = transformed(self._transform, image, seed, background=WHITE)
        return self._scale.planes(image, int(self._widths[row]))

    def _assemble(self, batch: BatchPlan, samples: Sequence[LoadedLine]) -> Batch:
        plain = line_batch(batch, samples, self._alphabet, self._scale.height)
        if self._layout == "vietocr":
            return in_vietocr_layout(plain, samples)
        if not self._mask_prob:
            del plain["targets"]
        return plain

    def _likeness(self) -> dict[str, object]:
        keys = {"layout": self._layout, "use of masking": self._mask_prob > 0 and self._layout is None}
        return {"alphabet": self.alphabet, "height": self._scale.height, **keys}

    def _export(self, out: Path, format: str, *, overwrite: bool) -> None:
        if format == "jsonl":
            write_json_lines(
                out, ({"path": line["path"], "label": line["label"]} for line in self), overwrite=overwrite
            )
            return
        table, rows = self._store.table(), self._rows(np.arange(len(self)))
        samples = (
            (
                table.values("file", row).tobytes(),
                table.text("label", row),
                table.text("path", row),
                self._image_size(row),
            )
            for row in rows.tolist()
        )
        content_bytes = sum(int(table.lengths(name)[rows].sum(dtype=np.int64)) for name in ("file", "label", "path"))
        write_database(out, samples, count=len(self), content_bytes=content_bytes, overwrite=overwrite)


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
