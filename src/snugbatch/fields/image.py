"""Photos and other pictures. A file is left where it is, and bytes are copied into the store."""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any, final

import numpy as np

from snugbatch.core.findings import Findings
from snugbatch.fields.base import Columns, Field, Learnt
from snugbatch.fields.image_reader import PhotoReader
from snugbatch.fields.line_reader import LineReader, LineScale
from snugbatch.fields.readers import FieldReader
from snugbatch.storage.store import StoredField
from snugbatch.storage.tables import Table

if TYPE_CHECKING:
    from snugbatch.inputs.blocks import Block, Values

#: What a linked image weighs when the input is cut into shards, for the time that it takes to decode.
LINKED_IMAGE_BYTES = 32 << 10


@final
class Image(Field):
    """A path, bytes, a Pillow image, a data URL or Hugging Face's struct. Its sizes are its upright width and height.

    A batch has float32 `[B, 3, H, W]`, from -1 to 1: cropped and resized under `AspectBuckets`, and otherwise at its
    own size, padded with 0 on the right and at the bottom. A build decodes each image to find the bad ones, unless it
    is `quick`. With a `scale`, it is a line of text, which is copied into the store and batched as `Lines` describes.
    """

    takes_paths = True
    opening_options = ("flip", "crop", "background", "transform", "channels")
    subject_rank = 2

    def __init__(self, key: str | None = None, *, quick: bool = False, scale: LineScale | None = None) -> None:
        super().__init__(key)
        self._quick, self._scale = bool(quick), scale

    def stored_options(self) -> dict[str, Any]:
        return {"quick": self._quick, "scale": self._scale and asdict(self._scale)}

    def linked_bytes(self, value: Any) -> float:
        from snugbatch.inputs.pictures import is_path

        return LINKED_IMAGE_BYTES if is_path(value) else 0

    def encode_block(self, values: "Values", block: "Block") -> Columns:
        from snugbatch.inputs.pictures import Picture, naming, take_picture  # Opening a store does without them.

        def take(value: Any, row: int) -> tuple[Picture, bytes]:
            picture, content = take_picture(value, block, row, quick=self._quick or self._scale is not None)
            if self._scale is None:
                return picture, b""
            with naming(value):
                return picture._replace(file=content), self._scale.pixels(content)

        rows = self._each(values, block, take, (Picture("", b"", 1, 1, 0, 0, 0), b""))
        facts: dict[str, list[Any]] = {
            part: [picture[place] for picture, _ in rows] for place, part in enumerate(Picture._fields)
        }
        columns: Columns = {part: np.array(facts[part], np.uint32) for part in ("width", "height")}
        columns |= {"file": facts["file"], "key": np.array(facts["hash"], np.uint64)}
        if self._scale is None:
            sums = {part: np.array(facts[part], np.int64) for part in ("file_bytes", "checksum")}
            return {**columns, "path": facts["path"], **sums}
        widths = np.array(list(map(self._scale.width, facts["width"], facts["height"])), np.int32)
        return {**columns, "pixels": [pixels for _, pixels in rows], "scaled_width": widths}

    def seal_columns(self, columns: Columns, found: Findings) -> Columns:
        for part in self._size_parts:
            found.note_largest(f"{self._name} {part}", np.max(columns[part], initial=0))  # type: ignore[arg-type]
        return columns

    def finish_build(self, found: Findings) -> Learnt:
        return Learnt({"largest": [found.largest.get(f"{self._name} {part}", 0) for part in self._size_parts]})

    @classmethod
    def open(cls, stored: StoredField, table: Table, root: Path | None, **options: Any) -> FieldReader:
        if scale := stored.options.get("scale"):
            return LineReader(stored.name, table, LineScale(**scale), **options)
        return PhotoReader(stored, table, root, **options)

    @property
    def _size_parts(self) -> tuple[str, ...]:
        return ("scaled_width",) if self._scale else ("width", "height")
