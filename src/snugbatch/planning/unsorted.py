"""Bins for `sort=False`: the pieces as they come, and a bin closes when the next one does not fit."""

import numpy as np

from snugbatch.core.jit import kernel
from snugbatch.core.types import Array
from snugbatch.planning.bins import Bins
from snugbatch.planning.ordering import sort_by_columns, sort_into_runs
from snugbatch.planning.pieces import Pieces
from snugbatch.planning.strategies import Packed, Padded


def as_they_come(pieces: Pieces, order: Array, groups: Array | None, strategy: Packed | Padded) -> Bins:
    """Under `distinct`, a piece waits for the first open bin after the last one that has its subject."""
    # As in sorted batches, only pieces of one group that are empty in the same columns go together.
    sorts = np.zeros((len(pieces), 1), np.int32) if groups is None else groups[:, None]
    if pieces.lengths.shape[1] > 1:
        sorts = np.column_stack([sorts, pieces.lengths > 0])
    by_sort, runs = sort_by_columns(sorts[order])
    order, subjects = order[by_sort], np.arange(len(pieces))
    if pieces.sequences.subjects is not None:
        subjects = np.unique(pieces.sequences.subjects[pieces.samples_of(order)], return_inverse=True)[1]
    # A packed piece takes its length of the capacity. A padded one takes one slot, and may leave its batch fewer.
    if strategy.packs:
        needs = pieces.tokens(strategy.multiple_of)[order, 0].astype(np.int64)
        needs, limits = needs + -needs % strategy.multiple_of, np.full(len(order), strategy.capacity)
    else:
        needs, limits = np.ones(len(order), np.int64), strategy.most_samples(strategy.padded(pieces.lengths[order]))
    numbers = np.empty(len(order), np.int32)
    _next_fit(needs, limits, subjects, runs, np.zeros((4, len(order) + 1), np.int64), numbers)
    by_bin, offsets = sort_into_runs(numbers)
    return Bins(order[by_bin], offsets).take(np.argsort(by_sort[by_bin[offsets[:-1]]]))


@kernel
def _next_fit(needs: Array, limits: Array, subjects: Array, runs: Array, work: Array, numbers: Array) -> None:
    """Number each piece's bin. A bin holds no more than the least limit of its pieces, and spans no two runs."""
    used, allowed, skips, earliest = work[0], work[1], work[2], work[3]
    bins = 0
    for run in range(len(runs) - 1):
        first_open = bins
        for piece in range(runs[run], runs[run + 1]):
            start = at = max(first_open, earliest[subjects[piece]])
            while at < bins and (skips[at] or used[at] + needs[piece] > min(allowed[at], limits[piece])):
                skips[at] = max(skips[at], at + 1)  # A closed bin leads to a later one.
                at = skips[at]
            if start == first_open:
                first_open = at
            elif start < at:
                skips[start] = at
            allowed[at] = min(allowed[at], limits[piece]) if at < bins else limits[piece]
            used[at] += needs[piece]
            numbers[piece], earliest[subjects[piece]], bins = at, at + 1, max(bins, at + 1)
