"""What samples count for in a mix, and which of them are due next."""

import numpy as np

from snugbatch.core.randomness import stream_key, uniforms
from snugbatch.core.types import Array
from snugbatch.datasets.base import BaseDataset
from snugbatch.planning.limits import delivered_sizes
from snugbatch.planning.ordering import Shuffler, sort_into_runs
from snugbatch.planning.plan import Plan
from snugbatch.planning.strategies import Strategy

# Steps of this size round a circle leave no gap for long, wherever they start and stop.
_GOLDEN = 0.6180339887498949


def measure(data: BaseDataset, by: str, strategy: Strategy | None = None, columns: int = 0) -> Array:
    """What each sample counts for in a mix: whole, or as a strategy for so many size `columns` delivers it."""
    if strategy is None or strategy.resizes:
        return np.ones(len(data), np.int8) if counts_samples(data, by) else _counted_columns(data, _sizes(data))
    sizes = _sizes(data)
    if columns > sizes.shape[1]:  # Pairs without frames, beside some that have them.
        sizes = np.pad(sizes, [(0, 0), (0, columns - sizes.shape[1])])
    samples, kept = delivered_sizes(sizes, strategy)
    counts = np.zeros(len(data), np.int64)
    counts[samples] = 1 if counts_samples(data, by) else _counted_columns(data, kept)
    return counts


def delivered_counts(data: BaseDataset, by: str, plan: Plan) -> tuple[Array, Array]:
    """The sample of each of a plan's pieces, and what that piece counts for."""
    pieces = plan._pieces
    samples = pieces.samples_of(np.arange(len(pieces)))
    if counts_samples(data, by):
        return samples, np.ones(len(pieces)) if pieces.starts is None else pieces.starts == 0
    return samples, _counted_columns(data, pieces.lengths)


def counted(data: BaseDataset, lengths: Array) -> Array:
    """What pieces of these lengths, `[n, k]`, count for in a mix by size."""
    return np.ones(len(lengths), np.int64) if counts_samples(data, "size") else _counted_columns(data, lengths)


def first_phases(data: BaseDataset, sources: Array, seed: int) -> Array:
    """Where on a circle of length 1 each sample starts. A pass over its source takes it once round, and gives one copy.

    A source's samples are spread evenly in order of size, so any part of a pass has its due of long and of short ones.
    """
    phases = np.empty(len(data))
    if len(data):
        sizes = _counted_columns(data, _sizes(data))
        order, ties = sort_into_runs(sources.astype(np.int64) * (int(sizes.max()) + 1) + sizes)
        Shuffler(seed, 0, shuffle=True).shuffle_runs("phases", order, ties)
        phases[order] = np.arange(len(data)) * _GOLDEN + uniforms(stream_key(seed, 0, "first phase"), 0)
    return phases


def _sizes(data: BaseDataset) -> Array:
    sizes = data._sizes(data._sized)
    return sizes[:, None] if sizes.ndim == 1 else sizes


def counts_samples(data: BaseDataset, by: str) -> bool:
    """Whatever a photo's own size, it is trained on at about the same area."""
    return by == "samples" or data._stands_for_photos or any(data._readers[name].resizable for name in data._sized)


def _counted_columns(data: BaseDataset, sizes: Array) -> Array:
    if sizes.shape[1] == 1:
        return sizes[:, 0]
    counted = [data.size_columns.index(name) for name in data.text_columns] or slice(None)
    sums: Array = sizes[:, counted].sum(axis=1, dtype=np.int64)
    return sums
