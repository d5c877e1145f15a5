"""The image of a text line, which a store keeps as it came and at training size."""

from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
from PIL import Image

from snugbatch.core.checks import one_of, whole_number
from snugbatch.core.limits import MAX_LINE_WIDTH
from snugbatch.core.types import Array, Batch
from snugbatch.fields.readers import FieldReader, Preview
from snugbatch.fields.transforms import Transform, checked_transform, transform_seeds, transformed
from snugbatch.inputs.colours import WHITE
from snugbatch.inputs.images import read_image
from snugbatch.planning.batch import BatchPlan
from snugbatch.planning.strategies import Strategy
from snugbatch.storage.tables import Table

_TALLEST = 4096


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
            whole_number("min_width", min_width, maximum=MAX_LINE_WIDTH),
            whole_number("max_width", max_width, maximum=MAX_LINE_WIDTH),
            whole_number("multiple_of", multiple_of, maximum=MAX_LINE_WIDTH),
        )
        if scale.min_width > scale.max_width:
            raise ValueError(f"min_width {min_width} is above max_width {max_width}; lower the one or raise the other")
        return scale

    def width(self, image_width: int, image_height: int) -> int:
        """The width that keeps the image's ratio, cut to a whole number, rounded up, and held within the limits."""
        rounded = -(-(self.height * image_width // image_height) // self.multiple_of) * self.multiple_of
        return min(max(rounded, self.min_width), self.max_width)

    def pixels(self, content: bytes) -> bytes:
        """Decode an image file to its `planes` at training size."""
        image = read_image(content)
        return self.planes(image, self.width(*image.size)).tobytes()

    def planes(self, image: Image.Image, width: int) -> Array:
        """An RGB image stretched to that width, as uint8 `[3, height, width]`, or with one plane if it is grey."""
        planes = np.asarray(image.resize((width, self.height), Image.Resampling.LANCZOS)).transpose(2, 0, 1)
        return planes[:1] if (planes == planes[0]).all() else planes


class LineReader(FieldReader):
    """Reads uint8 `[1 or 3, height, width]`."""

    size_names = ("width",)
    truncatable = False

    def __init__(
        self, name: str, table: Table, scale: LineScale, *, transform: Transform | None = None, channels: int = 3
    ) -> None:
        super().__init__(name, table)
        self._scale, self._transform = scale, checked_transform(transform)
        self._channels = one_of("channels", channels, (1, 3))
        self.join_key = None if transform else (scale, channels)

    @cached_property
    def stored_sizes(self) -> Array:
        return self.table.numbers(self.column("scaled_width"), np.int32)

    def squeezed(self) -> Array:
        """For each sample, whether it was wider than `max_width`."""
        return self.true_widths() > self.max_width

    def true_widths(self) -> Array:
        """Each sample's at training height, before rounding and limits."""
        widths, heights = (self.table.numbers(self.column(part), np.int64) for part in ("width", "height"))
        scaled: Array = self._scale.height * widths // heights
        return scaled

    @property
    def max_width(self) -> int:
        return self._scale.max_width

    def traits(self) -> dict[str, object]:
        return {"height": self._scale.height, "channels": self._channels}

    def check_strategy(self, strategy: Strategy) -> None:
        if not strategy.pads:
            raise ValueError(
                f"lines need Padded(batch_size=...) or Padded(budget) (--batch-size or --budget), not {strategy.name}"
            )
        if strategy.overlong == "truncate":
            raise ValueError(
                "lines are never truncated, as the label would no longer match the image; raise the limit, pass"
                " overlong='skip', or build with a smaller max_width"
            )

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
        return {self.name: images, "widths": batch.sizes.ravel().astype(np.int64)}

    def value(self, index: int) -> Image.Image:
        (planes,) = self._planes(np.array([index]))
        return Image.fromarray(np.broadcast_to(planes, (3, *planes.shape[1:])).transpose(1, 2, 0))

    def stored(self, index: int) -> bytes:
        """The image's file."""
        return self.table.values(self.column("file"), index).tobytes()

    def preview(self, entry: BatchPlan) -> Preview:
        return Preview(picture=lambda _: self.value(entry.indices.item()))

    def original_size(self, index: int) -> tuple[int, int]:
        return self.table.number(self.column("width"), index), self.table.number(self.column("height"), index)

    def _planes(self, indices: Array) -> list[Array]:
        cells, widths = self.table.cells(self.column("pixels"), indices), self.stored_sizes[indices]
        height = self._scale.height
        for index, pixels, width in zip(indices.tolist(), cells, widths.tolist(), strict=True):
            if min(height, width) < 1 or len(pixels) / (height * width) not in (1, 3):
                raise self.table.find(index)[0].damaged(f"sample {index} has pixels that do not fit its width")
        return [pixels.reshape(-1, height, width) for pixels, width in zip(cells, widths.tolist(), strict=True)]

    def _transformed(self, transform: Transform, index: int, seed: int) -> Array:
        with self.table.find(index)[0].reading():
            image = read_image(self.stored(index))
        return self._scale.planes(transformed(transform, image, seed, background=WHITE), int(self.stored_sizes[index]))


def _grey(planes: Array) -> Array:
    return np.asarray(Image.fromarray(planes.transpose(1, 2, 0)).convert("L"))[None]
