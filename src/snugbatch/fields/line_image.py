"""The image of a text line: kept as it came, and at training size."""

import os
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image

from snugbatch.core import limits
from snugbatch.core.checks import whole_number
from snugbatch.core.ragged import Values
from snugbatch.core.types import Array, Batch
from snugbatch.fields.base import Field
from snugbatch.fields.image import image_source
from snugbatch.fields.readers import FieldReader, Preview
from snugbatch.fields.transforms import Transform, transform_seeds, transformed
from snugbatch.inputs.colours import WHITE
from snugbatch.inputs.images import read_image
from snugbatch.planning.batch import BatchPlan
from snugbatch.storage.tables import Table

if TYPE_CHECKING:
    from snugbatch.inputs.block_records import BlockRecords

_TALLEST, WIDEST = 4096, 65_536


@dataclass(frozen=True)
class LineScale:
    height: int
    min_width: int
    max_width: int
    multiple_of: int

    @classmethod
    def checked(cls, *, height: int, min_width: int, max_width: int, multiple_of: int) -> "LineScale":
        scale = cls(
            whole_number("height", height, maximum=_TALLEST),
            whole_number("min_width", min_width, maximum=WIDEST),
            whole_number("max_width", max_width, maximum=WIDEST),
            whole_number("multiple_of", multiple_of, maximum=WIDEST),
        )
        if scale.min_width > scale.max_width:
            raise ValueError(f"min_width {min_width} is above max_width {max_width}; lower the one or raise the other")
        return scale

    def width(self, image_width: int, image_height: int) -> int:
        """The width that keeps the image's ratio, cut to a whole number, rounded up, and held within the limits."""
        rounded = -(-(self.height * image_width // image_height) // self.multiple_of) * self.multiple_of
        return min(max(rounded, self.min_width), self.max_width)

    def squeezes(self, image_widths: Array, image_heights: Array) -> Array:
        return self.height * image_widths >= (self.max_width + 1) * image_heights

    def planes(self, image: Image.Image, width: int) -> Array:
        """An RGB image stretched to that width, as uint8 `[3, height, width]`, or with one plane if it is grey."""
        planes = np.asarray(image.resize((width, self.height), Image.Resampling.LANCZOS)).transpose(2, 0, 1)
        return planes[:1] if (planes == planes[0]).all() else planes


class LineImage(Field):
    def __init__(self, scale: LineScale) -> None:
        super().__init__("image")
        self._scale = scale

    def _take(self, records: "BlockRecords") -> dict[str, Values]:
        def row(value: Any) -> tuple[Any, ...]:
            source = image_source(value)
            content = source if isinstance(source, bytes) else file_content(str(records.linked_file(source).path))
            image = read_image(content)
            width = self._scale.width(*image.size)
            return content, self._scale.planes(image, width).tobytes(), width, *image.size

        rows = records.each("image", row, (b"", b"", 0, 0, 0))
        numbers = np.array([row[2:] for row in rows], np.int32).reshape(-1, 3).T
        sizes = dict(zip(("width", "image_width", "image_height"), numbers, strict=True))
        return {
            "path": records.given["path"],
            "file": [row[0] for row in rows],
            "pixels": [row[1] for row in rows],
            **sizes,
        }


class LineImageReader(FieldReader):
    """Reads uint8 `[1 or 3, height, width]`."""

    size_names = ("width",)
    truncatable = False

    def __init__(self, table: Table, scale: LineScale, transform: Transform | None, channels: int) -> None:
        super().__init__("images", table)
        self._scale, self._transform, self._channels = scale, transform, channels
        self.join_key = None if transform else (scale, channels)

    @cached_property
    def stored_sizes(self) -> Array:
        return self.table.numbers("width", np.int32)

    def squeezed(self) -> Array:
        """For each sample, whether it was wider than `max_width`."""
        return self._scale.squeezes(*(self.table.numbers(name, np.int64) for name in ("image_width", "image_height")))

    def true_widths(self) -> Array:
        """Each sample's at training height, before rounding and limits."""
        widths, heights = (self.table.numbers(name, np.int64) for name in ("image_width", "image_height"))
        scaled: Array = self._scale.height * widths // heights
        return scaled

    @property
    def max_width(self) -> int:
        return self._scale.max_width

    def traits(self) -> dict[str, object]:
        return {"height": self._scale.height, "channels": self._channels}

    def read(self, batch: BatchPlan) -> list[Array]:
        if self._transform is None:
            return self._planes(batch.indices)
        return list(map(partial(self._transformed, self._transform), batch.indices.tolist(), transform_seeds(batch)))

    def pad(self, values: Any, batch: BatchPlan) -> Batch:
        images = np.empty((len(values), self._channels, self._scale.height, batch.shape[0]), np.float32)
        for row, stored in zip(images, values, strict=True):  # A line at a time, which stays in the cache.
            planes = _grey(stored) if len(stored) > self._channels else stored
            own, width = row[: len(planes)], planes.shape[2]
            own[:, :, :width], own[:, :, width:] = planes, 255
            own /= np.float32(255)
            row[len(planes) :] = own[0]
        return {"images": images, "widths": batch.sizes.ravel().astype(np.int64)}

    def value(self, index: int) -> Image.Image:
        (planes,) = self._planes(np.array([index]))
        return Image.fromarray(np.broadcast_to(planes, (3, *planes.shape[1:])).transpose(1, 2, 0))

    def preview(self, entry: BatchPlan) -> Preview:
        return Preview(picture=lambda _: self.value(entry.indices.item()))

    def original_size(self, index: int) -> tuple[int, int]:
        return self.table.number("image_width", index), self.table.number("image_height", index)

    def _planes(self, indices: Array) -> list[Array]:
        height, cells, widths = self._scale.height, self.table.cells("pixels", indices), self.stored_sizes[indices]
        for index, pixels, width in zip(indices.tolist(), cells, widths.tolist(), strict=True):
            if min(height, width) < 1 or len(pixels) / (height * width) not in (1, 3):
                raise self.table.find(index)[0].damaged(f"sample {index} has pixels that do not fit its width")
        return [pixels.reshape(-1, height, width) for pixels, width in zip(cells, widths.tolist(), strict=True)]

    def _transformed(self, transform: Transform, index: int, seed: int) -> Array:
        with self.table.find(index)[0].reading():
            image = read_image(self.table.values("file", index).tobytes())
        return self._scale.planes(transformed(transform, image, seed, background=WHITE), int(self.stored_sizes[index]))


def _grey(planes: Array) -> Array:
    return np.asarray(Image.fromarray(planes.transpose(1, 2, 0)).convert("L"))[None]


def file_content(path: str) -> bytes:
    try:
        with open(path, "rb") as file:  # noqa: PTH123
            if os.fstat(file.fileno()).st_size <= limits.MAX_RECORD_BYTES:
                return file.read()
    except OSError as error:
        raise ValueError(f"cannot be read ({error.strerror}); mend it, or remove the line") from None
    raise ValueError(f"the file is larger than the limit of {limits.mebibytes(limits.MAX_RECORD_BYTES)}; scale it down")
