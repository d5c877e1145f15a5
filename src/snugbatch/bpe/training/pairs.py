"""The distinct words as linked symbols, with every pair of neighbours counted and its places listed."""

from typing import NamedTuple

import numpy as np

from snugbatch.core.jit import i64, kernel, subroutine, u64
from snugbatch.core.problems import DataError
from snugbatch.core.ragged import Ragged
from snugbatch.core.types import Array

# The columns of `nodes`: the pair that starts here, the neighbours, and the word's entry in `weights`.
PAIR, BEFORE, AFTER, WEIGHT = range(4)
# The columns of `pairs`. The key is left << 32 | right, and the last two give a stretch of `places`.
COUNT, KEY, START, LENGTH = range(4)
# The entries of `used`.
PAIRS, PLACES = range(2)
NONE = -1

_MOST_SYMBOLS = (1 << 31) - 1
_ODD = u64(0x9E3779B97F4A7C15)


class Index(NamedTuple):
    nodes: Array
    weights: Array
    pairs: Array
    places: Array  # In ascending order for each pair. A place may have lost its pair since it was listed.
    used: Array


def index_of(words: Ragged, counts: Array) -> Index:
    size = len(words.values)
    if size > _MOST_SYMBOLS:
        raise DataError(
            f"the distinct words have {size:,} symbols, over the limit of {_MOST_SYMBOLS:,};"
            " train on a sample, or with a split that makes shorter words"
        )
    weights, kinds = np.unique(counts, return_inverse=True)
    # A merge at one place lists two more at most. Pages that stay untouched cost nothing.
    nodes, places = np.empty((size, 4), np.int32), np.empty(3 * size, np.int32)
    room = 1 << 16
    while True:
        index = Index(nodes, weights, np.empty((room, 4), np.int64), places, np.zeros(2, np.int64))
        if _link(index, words.values, words.offsets, kinds, np.full(2 * room, NONE, np.int32)):
            return index
        room *= 8


@kernel
def _link(index: Index, symbols: Array, offsets: Array, kinds: Array, slots: Array) -> bool:
    """False if there is no room for all the pairs. `slots` is a hash table of their numbers."""
    nodes, weights, pairs, _, used = index
    mask = u64(len(slots) - 1)
    for word in range(len(kinds)):
        first, last = offsets[word], offsets[word + 1] - 1
        for place in range(first, last + 1):
            pair = NONE
            if place < last:
                key = i64(symbols[u64(place)]) << 32 | symbols[u64(place + 1)]
                slot = u64(key) * _ODD >> u64(33) & mask
                while slots[slot] != NONE and pairs[u64(slots[slot]), KEY] != key:
                    slot = slot + u64(1) & mask
                if slots[slot] == NONE:
                    if used[PAIRS] == len(pairs):
                        return False
                    slots[slot] = new_pair(index, key)
                pair = slots[slot]
                pairs[u64(pair), COUNT] += weights[kinds[word]]
                pairs[u64(pair), LENGTH] += 1
            node = u64(place)
            nodes[node, PAIR], nodes[node, WEIGHT] = pair, kinds[word]
            nodes[node, BEFORE] = place - 1 if place > first else NONE
            nodes[node, AFTER] = place + 1 if place < last else NONE
    reserve_places(index, i64(0))
    for place in range(len(nodes)):
        list_place(index, place)
    return True


@subroutine
def new_pair(index: Index, key: int) -> int:
    pair: int = index.used[PAIRS]
    index.used[PAIRS] += 1
    index.pairs[u64(pair), COUNT], index.pairs[u64(pair), KEY], index.pairs[u64(pair), LENGTH] = 0, key, 0
    return pair


@subroutine
def reserve_places(index: Index, first_pair: int) -> None:
    """Give each pair from `first_pair` on an empty list with room for as many places as its length says."""
    _, _, pairs, _, used = index
    for pair in range(first_pair, used[PAIRS]):
        pairs[u64(pair), START] = used[PLACES]
        used[PLACES] += pairs[u64(pair), LENGTH]
        pairs[u64(pair), LENGTH] = 0


@subroutine
def list_place(index: Index, place: int) -> None:
    nodes, _, pairs, places, _ = index
    pair = nodes[u64(place), PAIR]
    if pair != NONE:
        places[u64(pairs[u64(pair), START] + pairs[u64(pair), LENGTH])] = place
        pairs[u64(pair), LENGTH] += 1
