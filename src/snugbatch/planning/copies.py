"""Keeps the copies of a sample, its twins, apart.

An epoch with repeats is divided into rounds, and a sample's copies are spaced evenly over them from a random start.
With four rounds, a sample that comes twice is in rounds 0 and 2, or in 1 and 3.
"""

from dataclasses import replace

import numpy as np

from snugbatch.core.jit import kernel
from snugbatch.core.randomness import below, draw
from snugbatch.core.types import Array
from snugbatch.planning.bins import Bins
from snugbatch.planning.ordering import Shuffler, run_offsets
from snugbatch.planning.pieces import Pieces

_MOST_ROUNDS = 64
# So small a share of the copies may be of samples that come more often than there are rounds.
_CROWDED = 0.01
# An nth round is widely needed if one piece in so many is an nth copy.
_WIDELY_NEEDED = 100
# Rounds that are sorted or packed apart waste more. Where few samples need them, each must fill so many bins.
_BINS_A_SPARE_ROUND = 100
# Each also ends in a bin that is not full, so none fills fewer than this.
_LEAST_BINS_A_ROUND = 8
# A twin may change places with a piece of so many batches after its own.
_BATCHES_AHEAD = 3


def with_rounds(pieces: Pieces, shuffler: Shuffler) -> Pieces:
    """The pieces with a round each, or with none if no sample comes twice. A sample's pieces must be neighbours."""
    if pieces.samples is None or pieces.copies is None:
        return pieces
    offsets = run_offsets(pieces.samples)
    samples_by_count = np.bincount(np.diff(offsets).clip(max=_MOST_ROUNDS))[2:]
    if not len(samples_by_count):
        return replace(pieces, rounds=None)
    copies_up_to = np.cumsum(samples_by_count * np.arange(2, len(samples_by_count) + 2))
    count = 2 + int(np.searchsorted(copies_up_to, (1 - _CROWDED) * copies_up_to[-1]))
    rounds = np.empty(len(pieces), np.uint8)
    _space_evenly(shuffler.key("rounds"), offsets, count, rounds)
    return replace(pieces, rounds=rounds)


def kept_apart(pieces: Pieces, rounds: Array, groups: Array | None, shares: Array) -> Array:
    """A key for each round of each group, given the share of a bin that each piece takes.

    In a group that is too small for so many rounds, neighbouring ones have one key.
    """
    assert pieces.copies is not None
    count, groups = int(rounds.max()) + 1, np.zeros(len(pieces), np.int32) if groups is None else groups
    needed = np.count_nonzero(np.bincount(pieces.copies.clip(max=count)) * _WIDELY_NEEDED >= len(pieces))
    bins = np.bincount(groups, shares)
    afforded = np.minimum(np.maximum(bins // _BINS_A_SPARE_ROUND, needed), bins // _LEAST_BINS_A_ROUND)
    kept = afforded.clip(1, count).astype(np.int32)
    keys: Array = (np.cumsum(kept, dtype=np.int32) - kept)[groups] + rounds * kept[groups] // count
    return keys


def parted_from_twins(batches: Bins, pieces: Pieces, groups: Array | None) -> Bins:
    """The batches, which are in order of size, with twins swapped out wherever that makes no batch's shape larger."""
    assert pieces.samples is not None
    entries, holders = batches.entries.copy(), np.full(int(pieces.samples.max()) + 1, -1, np.int32)
    batch_groups = np.zeros(len(batches), np.int32) if groups is None else groups[entries[batches.offsets[:-1]]]
    shapes = batches.longest(pieces.lengths)
    _swap_twins(entries, batches.offsets, pieces.samples, pieces.lengths, shapes, batch_groups, holders)
    return Bins(entries, batches.offsets)


@kernel
def _space_evenly(key: np.uint64, offsets: Array, count: int, rounds: Array) -> None:
    for sample in range(len(offsets) - 1):
        first, copies = offsets[sample], offsets[sample + 1] - offsets[sample]
        start = below(draw(key, sample, 0), count)
        for copy in range(copies):
            rounds[first + copy] = (start + copy * count) // copies


@kernel
def _swap_twins(
    entries: Array, offsets: Array, samples: Array, lengths: Array, shapes: Array, groups: Array, holders: Array
) -> None:
    """`holders[sample]` is the last place known to hold that sample. No later piece is tried twice for one batch."""
    for batch in range(len(offsets) - 2):
        start, stop = offsets[batch], offsets[batch + 1]
        for place in range(start, stop):
            holders[samples[entries[place]]] = place
        other, later, end = stop, batch + 1, offsets[min(batch + 1 + _BATCHES_AHEAD, len(offsets) - 1)]
        for place in range(start, stop):
            while holders[samples[entries[place]]] != place and other < end:
                later += other == offsets[later + 1]
                twin, stranger = entries[place], entries[other]
                fits = groups[later] == groups[batch] and holders[samples[stranger]] < start
                for column in range(lengths.shape[1]):
                    fits &= lengths[stranger, column] <= shapes[batch, column]
                    fits &= lengths[twin, column] <= shapes[later, column]
                if fits:
                    entries[place], entries[other], holders[samples[stranger]] = stranger, twin, place
                other += 1
