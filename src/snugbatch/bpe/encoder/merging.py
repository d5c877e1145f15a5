"""From one word's bytes to its ids, for any word and with every option.

The best place to merge comes from a tournament tree: each place is a leaf that holds its rank and position, and each
other node the lesser of its children. An update takes no branch, and logarithmic time, which suits a word of millions
of characters.
"""

from typing import NamedTuple

import numpy as np

from snugbatch.bpe.encoder.pair_table import ABSENT, PairTable, look_up
from snugbatch.bpe.encoder.spelling import spell
from snugbatch.bpe.encoder.tables import ATTACHED_MARK, NO_MARK, SEPARATE_MARK, Tables
from snugbatch.core.jit import i64, subroutine, u64
from snugbatch.core.randomness import mix, uniform
from snugbatch.core.types import Array

_PLACE = (1 << 32) - 1
_NO_MERGE = i64(ABSENT << 32)
_MERGED = -1
_STRIDE = u64(0x9E3779B97F4A7C15)
# Up to here a tree is made complete, so that every update takes the same number of steps.
SHORT_WORD = 1024


class Scratch(NamedTuple):
    symbols: Array
    before: Array
    after: Array
    tree: Array
    drawn: Array  # A round's places: from the front those to merge, from the back those dropped.


def new_scratch(size: int) -> Scratch:
    symbols, before, after = np.empty((3, size), np.int32)
    tree, drawn = np.empty(2 * size, np.int64), np.empty(size, np.int64)
    return Scratch(symbols, before, after, tree, drawn)


@subroutine
def encode_word(
    tables: Tables,
    scratch: Scratch,
    left_out: Array,
    data: Array,
    start: int,
    end: int,
    dropout: float,
    key: np.uint64,
    out: Array,
    at: int,
) -> int:
    """Write the word's ids from `out[at]` on, and return where they end."""
    while True:
        count = _spell_marked(tables, scratch.symbols, left_out, data, start, end)
        _merge(tables, scratch, count, dropout, key)
        stop, unknown = _write(tables, scratch, count, dropout > 0, out, at)
        if not (unknown and dropout):
            return stop
        dropout = 0.0  # Dropout must not add an unknown token.


@subroutine
def _spell_marked(tables: Tables, symbols: Array, left_out: Array, data: Array, position: int, end: int) -> int:
    while tables.marking != NO_MARK and end > position:
        last = data[end - 1]
        if last != 32 and last != 10 and last != 13:
            break
        end -= 1
    count = spell(tables.spelling, data, position, end, symbols, i64(0), left_out)
    if not count or tables.marking == NO_MARK:
        return count
    if tables.marking == ATTACHED_MARK and tables.marked[symbols[count - 1]] >= 0:
        symbols[count - 1] = tables.marked[symbols[count - 1]]
        return count
    symbols[count] = tables.mark
    return count + 1


@subroutine
def _merge(tables: Tables, scratch: Scratch, count: int, dropout: float, key: np.uint64) -> None:
    """Merge in place; the symbols that remain are linked by `after`.

    Each round drops every place with probability `dropout`, and merges the best pair that is left at all its places
    that are left. Draws are made only for the places whose fate matters, best first.
    """
    symbols, before, after, tree, drawn = scratch
    if not len(tables.results):  # As when training starts. The tree would be most of the memory.
        for place in range(count):
            before[u64(place)], after[u64(place)] = place - 1, place + 1
        return
    leaves = 2 if count <= SHORT_WORD else count
    while leaves < count:
        leaves *= 2
    for place in range(leaves):
        before[u64(place)], after[u64(place)] = place - 1, place + 1
        tree[u64(leaves + place)] = _entry(tables.ranks, symbols, place, place + 1, count)
    for node in range(leaves - 1, 0, -1):
        tree[u64(node)] = _lesser(tree[u64(2 * node)], tree[u64(2 * node + 1)])

    # Hugging Face and tiktoken take one place a round. It matters only where merges are out of order.
    all_places = dropout > 0 or tables.marking != NO_MARK
    best = tree[1]
    while best < _NO_MERGE:
        kept, dropped, worst = 0, count, _NO_MERGE - 1
        if not all_places:
            drawn[0], kept = best, 1
        while all_places and best <= worst:
            key += _STRIDE
            if dropout and uniform(mix(key)) < dropout:
                dropped -= 1
                drawn[u64(dropped)] = best
            else:
                drawn[u64(kept)], worst = best, best | _PLACE
                kept += 1
            best = _set(tree, leaves + (best & _PLACE), _NO_MERGE)
        if not kept:
            return
        for i in range(dropped, count):
            _set(tree, leaves + (drawn[u64(i)] & _PLACE), drawn[u64(i)])
        for i in range(kept):
            place = drawn[u64(i)] & _PLACE
            if symbols[u64(place)] == _MERGED:
                continue
            left, gone = i64(before[u64(place)]), i64(after[u64(place)])
            right = i64(after[u64(gone)])
            symbols[u64(place)], symbols[u64(gone)] = tables.results[u64(drawn[u64(i)] >> 32)], _MERGED
            after[u64(place)] = right
            if right < count:
                before[u64(right)] = place
            _set(tree, leaves + gone, _NO_MERGE)
            if left >= 0:
                _set(tree, leaves + left, _entry(tables.ranks, symbols, left, place, count))
            best = _set(tree, leaves + place, _entry(tables.ranks, symbols, place, right, count))


@subroutine
def _entry(ranks: PairTable, symbols: Array, place: int, right: int, count: int) -> int:
    if right >= count:
        return _NO_MERGE
    return look_up(ranks, i64(symbols[u64(place)]), i64(symbols[u64(right)])) << 32 | place


@subroutine
def _set(tree: Array, node: int, entry: int) -> int:
    """Change a leaf, and return the best entry of the whole tree."""
    tree[u64(node)] = entry
    while node > 1:
        entry = _lesser(entry, tree[u64(node ^ 1)])
        node >>= 1
        tree[u64(node)] = entry
    return entry


@subroutine
def _lesser(one: int, other: int) -> int:
    # As arithmetic, because the compiler turns a comparison in a loop into a branch, which is often mispredicted.
    difference = one - other
    return other + (difference & difference >> 63)


@subroutine
def _write(tables: Tables, scratch: Scratch, count: int, with_dropout: bool, out: Array, at: int) -> tuple[int, bool]:
    """Where the ids end, and whether the unknown id is among them."""
    symbols, after = scratch.symbols, scratch.after
    if count and tables.marking == SEPARATE_MARK and symbols[count - 1] == tables.mark:
        last = scratch.before[count - 1]
        if tables.marked[symbols[last]] >= 0:
            symbols[last] = tables.marked[symbols[last]]
            count -= 1
    place, unknown = 0, False
    while place < count:
        symbol = symbols[u64(place)]
        if symbol < tables.vocab_size:
            out[u64(at)] = symbol
            unknown |= symbol == tables.spelling.unknown_id
            at += 1
        else:
            row = 2 * (symbol - tables.vocab_size) + with_dropout
            for i in range(tables.stand_in_offsets[row], tables.stand_in_offsets[row + 1]):
                out[u64(at)] = tables.stand_ins[u64(i)]
                unknown |= tables.stand_ins[u64(i)] == tables.spelling.unknown_id
                at += 1
        place = after[u64(place)]
    return at, unknown
