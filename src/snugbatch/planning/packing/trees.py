"""Rows in which samples that start alike hold their common start once.

The pieces are sorted by the hashes of their starts, which lists the leaves of their prefix trees depth first. A row is
a subsequence of that order, so each piece costs what it does not have in common with the one before it in its row.
"""

import numpy as np

from snugbatch.core.intrinsics import address_of, prefetch
from snugbatch.core.jit import i64, kernel, subroutine
from snugbatch.core.randomness import mix
from snugbatch.core.types import Array
from snugbatch.planning.bins import Bins
from snugbatch.planning.ordering import Shuffler, sort_into_runs
from snugbatch.planning.pieces import Pieces

# To end a row well, a few pieces are tried, each with any one more of those that come up next.
_TRIED, _LOOKED_AT = 8, 64
# A row with one token in so many to spare is full. Looking further would tear more trees apart.
_FULL_ENOUGH = 200
# The sort deals into so many buckets at most, which stay in the processor's cache.
_BUCKETS = 1024
_AHEAD = 12


def shared_rows(pieces: Pieces, apart: Array | None, capacity: int, shuffler: Shuffler) -> tuple[Bins, Array]:
    """The rows, and the tokens that each piece shares with the one before it. Only equal keys of `apart` share."""
    order, common = depth_first(pieces, apart, shuffler)
    places, shared = np.empty(len(order), np.int32), np.empty(len(order), np.int64)
    offsets, taken = np.empty(len(order) + 1, np.int32), np.zeros(len(order), bool)
    rows = _fill_rows(pieces.tree_sizes()[order], common, capacity, taken, places, shared, offsets)
    entries, of_pieces = order[places], np.empty_like(shared)
    of_pieces[entries] = shared
    return Bins(entries, offsets[: rows + 1].copy()), of_pieces


def depth_first(pieces: Pieces, apart: Array | None, shuffler: Shuffler) -> tuple[Array, Array]:
    """The pieces in order, with each node's children shuffled, and what each has in common with the one before."""
    assert pieces.prefixes is not None
    count, prefixes = len(pieces), pieces.prefixes
    order, runs = (np.arange(count, dtype=np.int32), np.array([0, count])) if apart is None else sort_into_runs(apart)
    bounds = prefixes.bounds.take(pieces.samples_of(np.arange(count)), axis=0)
    # Each run that waits has two pieces or more, except those that are given.
    stack, common = np.zeros((count // 2 + len(runs), 3), np.int64), np.zeros(count, np.int64)
    stack[: len(runs) - 1, :2] = np.column_stack([runs[:-1], runs[1:]])
    salt = shuffler.key("trees") if shuffler.shuffle else np.uint64(0)
    keyed, ends = np.empty((2, count, 2), np.uint64), np.empty(_BUCKETS + 1, np.int64)
    keyed[0, :, 1] = order
    _sort_by_hashes(prefixes.hashes, prefixes.depths, bounds, salt, keyed, ends, stack, len(runs) - 1, common)

    order = keyed[0, :, 1].astype(np.int32)
    most = pieces.shareable()[order]
    np.minimum(common[1:], np.minimum(most[1:], most[:-1]), out=common[1:])
    return order, common


@kernel
def _sort_by_hashes(
    hashes: Array,
    depths: Array,
    bounds: Array,
    salt: np.uint64,
    keyed: Array,
    ends: Array,
    stack: Array,
    waiting: int,
    common: Array,
) -> None:
    """A radix sort of the (key, piece) in `keyed[0]`, from the first hash to the last. `bounds` is used up.

    The stack has (start, stop, depth): a run of pieces that agree in `depth` tokens, with keys of their next hashes.
    """
    for run in range(waiting):
        _next_keys(hashes, bounds, salt, keyed, stack[run, 0], stack[run, 1])
    while waiting:
        waiting -= 1
        start, stop, depth = stack[waiting, 0], stack[waiting, 1], stack[waiting, 2]
        alike = start + 1
        while alike < stop and keyed[0, alike, 0] == keyed[0, start, 0]:
            alike += 1
        if alike < stop:
            first = start
            for bucket in range(_deal_by_keys(keyed, start, stop, ends)):
                if first < ends[bucket] < stop:
                    common[ends[bucket]] = depth
                if ends[bucket] - first > 1:
                    stack[waiting, 0], stack[waiting, 1], stack[waiting, 2] = first, ends[bucket], depth
                    waiting += 1
                first = ends[bucket]
        elif stop - start > 1 and bounds[keyed[0, start, 1], 0] <= bounds[keyed[0, start, 1], 1]:
            stack[waiting, 2] = depths[bounds[keyed[0, start, 1], 0] - 1]
            waiting += 1
            _next_keys(hashes, bounds, salt, keyed, start, stop)


@subroutine
def _next_keys(hashes: Array, bounds: Array, salt: np.uint64, keyed: Array, start: int, stop: int) -> None:
    """Move each piece on by one hash. One that has no more gets a key of its own."""
    for i in range(start, stop):
        piece = keyed[0, i, 1]
        keyed[0, i, 0] = mix((hashes[bounds[piece, 0]] if bounds[piece, 0] < bounds[piece, 1] else piece) ^ salt)
        bounds[piece, 0] += 1
        if i >= 2 * _AHEAD:  # Runs are taken from the end, and their pieces lie far apart in memory.
            prefetch(address_of(bounds, 2 * i64(keyed[0, i - 2 * _AHEAD, 1])))
            prefetch(address_of(hashes, bounds[keyed[0, i - _AHEAD, 1], 0]))


@subroutine
def _deal_by_keys(keyed: Array, start: int, stop: int, ends: Array) -> int:
    """A counting sort into buckets, whose number it returns. Keys are mixed anew, to fall otherwise the next time."""
    buckets = 4
    while buckets < min(stop - start, _BUCKETS):
        buckets *= 2
    mask = np.uint64(buckets - 1)
    ends[: buckets + 1] = 0
    for i in range(start, stop):
        keyed[1, i, 0], keyed[1, i, 1] = mix(keyed[0, i, 0] + np.uint64(1)), keyed[0, i, 1]
        ends[(keyed[1, i, 0] & mask) + np.uint64(1)] += 1
    ends[0] = start
    for bucket in range(buckets):
        ends[bucket + 1] += ends[bucket]
    for i in range(start, stop):
        place = ends[keyed[1, i, 0] & mask]
        keyed[0, place, 0], keyed[0, place, 1] = keyed[1, i, 0], keyed[1, i, 1]
        ends[keyed[1, i, 0] & mask] += 1
    return buckets


@kernel
def _fill_rows(
    sizes: Array, common: Array, capacity: int, taken: Array, places: Array, shared: Array, offsets: Array
) -> int:
    """Next fit with a look ahead. Each row starts with the first piece that is left. Returns the number of rows."""
    rows = made = 0
    for first in range(len(sizes)):
        if taken[first]:
            continue
        offsets[rows], rows = made, rows + 1
        place, depth, room = first, 0, capacity
        while place < len(sizes):
            taken[place], places[made], shared[made] = True, place, depth
            made, room = made + 1, room - (sizes[place] - depth)
            place, depth = _best_to_follow(sizes, common, taken, place, room, capacity // _FULL_ENOUGH)
    offsets[rows] = made
    return rows


@subroutine
def _best_to_follow(sizes: Array, common: Array, taken: Array, last: int, room: int, spare: int) -> tuple[int, int]:
    """The place of a row's next piece, or the end if none fits, and what it shares with the `last`.

    That is the very next while two more fit. Otherwise it is the one that, with one more, leaves the least room.
    """
    end = len(sizes)
    best, best_depth, least = end, 0, room + 1
    place, depth, tried = last, sizes[last], 0
    for _ in range(_LOOKED_AT):
        place, depth = _next_left(common, taken, place, depth)
        if place == end or tried == _TRIED or (tried and least <= spare):
            break
        gap = left = room - (sizes[place] - depth)
        if left < 0:
            continue
        other, other_depth = place, sizes[place]
        for further in range(_LOOKED_AT):
            other, other_depth = _next_left(common, taken, other, other_depth)
            if other == end or gap <= spare:
                break
            cost = sizes[other] - other_depth
            if cost <= left:
                if not tried and not further:
                    return place, depth
                gap = min(gap, left - cost)
        if gap < least:
            best, best_depth, least = place, depth, gap
        tried += 1
    return best, best_depth


@subroutine
def _next_left(common: Array, taken: Array, place: int, depth: int) -> tuple[int, int]:
    """The next place that is not taken, and how much of `depth` all up to it have in common."""
    for following in range(place + 1, len(taken)):
        depth = min(depth, common[following])
        if not taken[following]:
            return following, depth
    return len(taken), 0
