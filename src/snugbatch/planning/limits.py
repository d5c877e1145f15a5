"""Applies `min_length` and `overlong`, so that a strategy sees only pieces that it can place."""

from dataclasses import replace

import numpy as np

from snugbatch.core.types import Array
from snugbatch.planning.errors import OverlongError
from snugbatch.planning.ordering import any_column
from snugbatch.planning.pieces import Pieces
from snugbatch.planning.strategies import Packed, Padded


def within_limits(pieces: Pieces, sizes: Array, strategy: Packed | Padded) -> tuple[Pieces, Array]:
    """The pieces that stay, truncated where the strategy says so, and the samples that are skipped.

    Pieces that are to be split stay whole; packing cuts them.
    """
    limits = strategy.length_limits(sizes.shape[1])
    sample_sizes = sizes if pieces.samples is None else sizes[pieces.samples]
    left_out = any_column(sample_sizes >= np.int64(strategy.min_length))
    np.logical_not(left_out, out=left_out)

    overlong = any_column(pieces.lengths > limits) & ~left_out
    if overlong.any() and not strategy.splits:
        if strategy.overlong == "error":
            samples = np.unique(pieces.samples_of(np.flatnonzero(overlong)))
            raise OverlongError(samples, sizes[samples], strategy)
        if strategy.overlong == "skip":
            left_out |= overlong
        else:
            dtype = pieces.lengths.dtype
            lengths = np.minimum(pieces.lengths, np.minimum(limits, np.iinfo(dtype).max).astype(dtype))
            truncated = overlong if pieces.truncated is None else overlong | pieces.truncated
            pieces = replace(pieces, lengths=lengths, truncated=truncated)
    skipped = pieces.samples_of(np.flatnonzero(left_out))
    return pieces.where(~left_out), skipped.astype(np.int64)


def delivered_sizes(sizes: Array, strategy: Packed | Padded) -> tuple[Array, Array]:
    """Which samples are not skipped, and what is kept of those, `[m, k]`. One that would be refused counts as cut."""
    lenient = replace(strategy, overlong="truncate") if strategy.overlong == "error" else strategy
    pieces, _ = within_limits(Pieces(sizes), sizes, lenient)
    return pieces.samples_of(np.arange(len(pieces))), pieces.lengths
