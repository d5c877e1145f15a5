"""Merging the most frequent pair, again and again, touching only the places where it occurs.

Among equally frequent pairs the one with the lowest ids wins, as in Hugging Face's trainer.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from snugbatch.bpe.spans import spans_of
from snugbatch.bpe.training.pairs import (
    AFTER,
    BEFORE,
    COUNT,
    KEY,
    LENGTH,
    NONE,
    PAIR,
    PAIRS,
    START,
    WEIGHT,
    Index,
    list_place,
    new_pair,
    reserve_places,
)
from snugbatch.core.intrinsics import address_of, prefetch
from snugbatch.core.jit import i64, kernel, subroutine, u64
from snugbatch.core.ragged import ranges
from snugbatch.core.types import Array
from snugbatch.engines.progress import Progress

# Pairs below a floor stay out of the heap. Most never reach it: the floor is lowered only when the heap runs empty.
_FLOOR_STEP = 4
# Between calls of the kernel, progress is shown and Ctrl-C is heard.
_PLACES_A_CALL = 4_000_000
_PREFETCH_DISTANCE = 12
_RIGHT = (1 << 32) - 1
_BASE = 0x9E3779B97F4A7C15

# The columns of the heap are COUNT (perhaps since lowered), KEY and this.
_NUMBER = 2
# The entries of `sizes`.
_SYMBOLS, _HEAP = range(2)


class Symbols(NamedTuple):
    """What is known of each symbol, old or new."""

    lengths: Array
    # A polynomial hash of the text, and the base to the power of its bytes: enough to hash two texts joined.
    hashes: Array
    powers: Array
    parts: Array  # The key of the pair that made it.
    # During a merge: its pairs with the new symbol after it and before it. Older numbers are leftovers.
    before_new: Array
    after_new: Array


def learn(
    index: Index,
    texts: Sequence[bytes],
    lengths: Array,
    taken: Sequence[bytes],
    *,
    vocab_size: int,
    min_frequency: int,
    max_length: int,
) -> Array:
    """Rows of (left, right, result). `texts` and `lengths` describe the first symbols, and no merge spells `taken`."""
    first = len(texts)
    most = min(vocab_size, first + len(index.nodes))
    symbols = Symbols(*(np.zeros(most, dtype) for dtype in (np.int64, u64, u64, np.int64)), *np.full((2, most), NONE))
    symbols.lengths[:first] = lengths
    symbols.hashes[:first], symbols.powers[:first] = _hashes(texts)
    forbidden = np.sort(_hashes(taken)[0])
    changed = np.empty(len(index.nodes), np.int32)
    heap = np.empty((len(index.pairs), 3), np.int64)
    sizes = np.array([first, 0], np.int64)
    floor = 0
    with Progress("Learning merges", most - first, "merges") as progress:
        while (before := int(sizes[_SYMBOLS])) < most:
            if not sizes[_HEAP]:
                floor, sizes[_HEAP] = _fill(heap, index.pairs[: index.used[PAIRS]], min_frequency)
                if not sizes[_HEAP]:
                    break
            if _merge_some(index, symbols, heap, sizes, changed, forbidden, floor, max_length):
                index = index._replace(pairs=_enlarged(index.pairs, index.used[PAIRS]))
                heap = _enlarged(heap, sizes[_HEAP])
            progress.advance(int(sizes[_SYMBOLS]) - before)
    keys = symbols.parts[first : sizes[_SYMBOLS]]
    return np.stack([keys >> 32, keys & _RIGHT, first + np.arange(len(keys))], axis=1).astype(np.int32)


def _hashes(texts: Sequence[bytes]) -> tuple[Array, Array]:
    data, starts, ends = spans_of(texts)
    lengths = ends - starts
    powers = np.cumprod(np.r_[u64(1), np.full(lengths.max(initial=0), _BASE, u64)])
    terms = (data + np.ones(1, u64)) * powers[-ranges(1 - lengths, lengths)]
    sums = np.r_[u64(0), np.cumsum(terms)]
    return sums[ends] - sums[starts], powers[lengths]


def _fill(heap: Array, pairs: Array, min_frequency: int) -> tuple[int, int]:
    """Put the most frequent pairs in, sorted, which is one form of a heap. Returns the floor and their number."""
    floor = max(int(pairs[:, COUNT].max(initial=0)) // _FLOOR_STEP, min_frequency)
    numbers = np.flatnonzero(pairs[:, COUNT] >= floor)
    counts, keys = pairs[numbers, COUNT], pairs[numbers, KEY]
    heap[: len(numbers)] = np.stack([counts, keys, numbers], axis=1)[np.lexsort([keys, -counts])]
    return floor, len(numbers)


def _enlarged(rows: Array, used: int) -> Array:
    larger = np.empty((4 * len(rows), rows.shape[1]), rows.dtype)
    larger[:used] = rows[:used]
    return larger


@kernel
def _merge_some(
    index: Index,
    symbols: Symbols,
    heap: Array,
    sizes: Array,
    changed: Array,
    forbidden: Array,
    floor: int,
    longest: int,
) -> bool:
    """Merge until done, until the heap is empty, or for a while. True if it stopped for want of room for pairs."""
    pairs, used = index.pairs, index.used
    lengths, hashes, powers, parts, _, _ = symbols
    work = 0
    while sizes[_HEAP] and sizes[_SYMBOLS] < len(lengths) and work < _PLACES_A_CALL:
        pair, key, new = heap[0, _NUMBER], heap[0, KEY], sizes[_SYMBOLS]
        if heap[0, COUNT] == pairs[pair, COUNT]:
            if used[PAIRS] + 2 * min(pairs[pair, LENGTH], new + 1) > len(pairs):
                return True
            left, right = key >> 32, key & _RIGHT
            lengths[new], parts[new] = lengths[left] + lengths[right], key
            hashes[new], powers[new] = hashes[left] * powers[right] + hashes[right], powers[left] * powers[right]
            if lengths[new] <= longest and not _is_among(forbidden, hashes[new]):
                first_new = used[PAIRS]
                _merge_everywhere(index, symbols, changed, pair, new)
                for made in range(first_new, used[PAIRS]):
                    if pairs[made, COUNT] >= floor:
                        _push(heap, sizes[_HEAP], pairs[made, COUNT], pairs[made, KEY], made)
                        sizes[_HEAP] += 1
                sizes[_SYMBOLS] += 1
                work += pairs[pair, LENGTH]
            pairs[pair, COUNT] = 0
        else:
            count = pairs[pair, COUNT]
            if count < floor:
                last = sizes[_HEAP] = sizes[_HEAP] - 1
                count, key, pair = heap[last, COUNT], heap[last, KEY], heap[last, _NUMBER]
            _replace_top(heap, sizes[_HEAP], count, key, pair)
    return False


@subroutine
def _merge_everywhere(index: Index, symbols: Symbols, changed: Array, pair: int, new: int) -> None:
    """All pairs that this makes hold the new symbol, so an array by the other symbol finds them, with no hashing."""
    nodes, weights, pairs, places, used = index
    first_new, changes = used[PAIRS], 0
    end = pairs[pair, START] + pairs[pair, LENGTH]
    for entry in range(pairs[pair, START], end):
        if entry + _PREFETCH_DISTANCE < end:
            prefetch(address_of(nodes, 4 * i64(places[u64(entry + _PREFETCH_DISTANCE)])))
        place = u64(places[u64(entry)])
        if nodes[place, PAIR] != pair:
            continue
        weight, gone = weights[u64(nodes[place, WEIGHT])], u64(nodes[place, AFTER])
        left, right = nodes[place, BEFORE], nodes[gone, AFTER]
        if left != NONE:
            lost = u64(nodes[u64(left), PAIR])
            pairs[lost, COUNT] -= weight
            other = pairs[lost, KEY] >> 32
            nodes[u64(left), PAIR] = _add(index, symbols.before_new, other, other << 32 | new, first_new, weight)
            if not changes or changed[u64(changes - 1)] != left:
                changed[u64(changes)] = left
                changes += 1
        nodes[place, PAIR], nodes[place, AFTER] = NONE, right
        if right != NONE:
            lost = u64(nodes[gone, PAIR])
            pairs[lost, COUNT] -= weight
            other = pairs[lost, KEY] & _RIGHT
            nodes[place, PAIR] = _add(index, symbols.after_new, other, new << 32 | other, first_new, weight)
            nodes[u64(right), BEFORE] = changed[u64(changes)] = place
            changes += 1
        nodes[gone, PAIR] = NONE
    reserve_places(index, first_new)
    for change in range(changes):
        list_place(index, i64(changed[u64(change)]))


@subroutine
def _add(index: Index, known: Array, other: int, key: int, first_new: int, weight: int) -> int:
    if known[u64(other)] < first_new:
        known[u64(other)] = new_pair(index, key)
    pair: int = known[u64(other)]
    index.pairs[u64(pair), COUNT] += weight
    index.pairs[u64(pair), LENGTH] += 1
    return pair


@subroutine
def _is_among(ascending: Array, value: np.uint64) -> bool:
    low, high = 0, len(ascending)
    while low < high:
        middle = (low + high) // 2
        if ascending[middle] == value:
            return True
        low, high = (middle + 1, high) if ascending[middle] < value else (low, middle)
    return False


@subroutine
def _beats(heap: Array, row: int, count: int, key: int) -> bool:
    ahead: bool = 2 * heap[u64(row), COUNT] + (heap[u64(row), KEY] < key) > 2 * count
    return ahead


@subroutine
def _put(heap: Array, row: int, count: int, key: int, pair: int) -> None:
    heap[u64(row), COUNT], heap[u64(row), KEY], heap[u64(row), _NUMBER] = count, key, pair


@subroutine
def _push(heap: Array, row: int, count: int, key: int, pair: int) -> None:
    while row and not _beats(heap, (row - 1) >> 1, count, key):
        parent = (row - 1) >> 1
        _put(heap, row, heap[u64(parent), COUNT], heap[u64(parent), KEY], heap[u64(parent), _NUMBER])
        row = parent
    _put(heap, row, count, key, pair)


@subroutine
def _replace_top(heap: Array, size: int, count: int, key: int, pair: int) -> None:
    row, child = i64(0), i64(1)
    while child < size:
        if child + 1 < size:
            child += _beats(heap, child + 1, heap[u64(child), COUNT], heap[u64(child), KEY])
        if not _beats(heap, child, count, key):
            break
        _put(heap, row, heap[u64(child), COUNT], heap[u64(child), KEY], heap[u64(child), _NUMBER])
        row, child = child, 2 * child + 1
    _put(heap, row, count, key, pair)
