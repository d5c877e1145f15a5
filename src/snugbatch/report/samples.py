"""What the report says of a sample beside its planned size: its number, its file, and the sizes that it really has."""

from typing import cast

import numpy as np

from snugbatch.core.types import Array
from snugbatch.datasets.base import BaseDataset
from snugbatch.fields.preference import PreferenceReader
from snugbatch.planning.batch import BatchPlan
from snugbatch.report.seconds import sound_rates

ANSWERS = ["chosen", "rejected"]


def number_of(data: object, sample: int) -> int:
    """In a stream, a sample has the number that its source gives it."""
    from snugbatch.loading.streaming.sources import Excerpt  # `snugbatch plan` starts sooner without it.

    return int(data.indices[sample]) if isinstance(data, Excerpt) else sample


def place_of(data: object, sample: int) -> str:
    if not isinstance(data, BaseDataset):
        return ""
    file, line = data.place(sample)
    if line is None:
        return file
    image = data[sample]["path"] if data.kind == "lines" else ""
    return f"{file}:{line} ({image})" if image else f"{file}:{line}"


def true_widths(data: object) -> tuple[Array, Array] | None:
    """For `Lines`: each one's width at training height before any squeezing, and the `max_width` of its store."""
    if not isinstance(data, BaseDataset) or data.kind != "lines" or not len(data):
        return None
    images = data._readers["images"]
    limits = images.per_sample(lambda reader: np.full(len(reader), reader.max_width))
    return images.per_sample(lambda reader: reader.true_widths()), limits


def true_width(data: object, sample: int) -> int | None:
    """That of one line, if it is squeezed."""
    lines = true_widths(data.select([sample])) if isinstance(data, BaseDataset) and data.kind == "lines" else None
    return int(lines[0][0]) if lines and lines[0] > lines[1] else None


def pair_sizes(data: object, samples: Array) -> Array | None:
    """For `Preferences`, which are planned by the longer answer: `[n, 2]`, the lengths of both rows."""
    if not isinstance(data, BaseDataset) or data.kind != "preferences":
        return None
    return np.column_stack([data._readers[side].stored_sizes[samples] for side in ANSWERS])


def packed_sides(data: object, batch: BatchPlan) -> BatchPlan:
    """A packed batch with an entry for each sequence, of which a preference has two."""
    if batch.strategy.sides == 1 or not isinstance(data, BaseDataset):
        return batch
    return cast(PreferenceReader, data._readers["input_ids"]).packed_sides(batch)


def sound_column(data: object) -> tuple[int, int] | None:
    """The first size column that is sound, with its sample rate."""
    return next(iter(sound_rates(data).items()), None)
