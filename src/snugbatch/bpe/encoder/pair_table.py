"""A hash table from pairs of numbers to numbers: filled with NumPy, read by kernels. Also a trie made of one."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from snugbatch.core.jit import i64, subroutine, u64
from snugbatch.core.problems import DataError
from snugbatch.core.types import Array

# An entry is left, right and value in one int64, which keeps the table small.
_BITS = 21
ABSENT = (1 << _BITS) - 1
_FREE = -1
_ODD = u64(0x9E3779B97F4A7C15)


class PairTable(NamedTuple):
    entries: Array
    # A byte for each two entries, in which each pair that belongs there sets two bits. Most look-ups find nothing,
    # and learn so from this, which is small enough to stay in the processor's cache.
    filter: Array


def new_pair_table(pairs: int) -> PairTable:
    """Room for that many pairs."""
    _check_size(pairs)
    size = 1 << pairs.bit_length()
    return PairTable(np.full(2 * size, _FREE, np.int64), np.zeros(size, np.uint8))


def insert(pairs: PairTable, lefts: ArrayLike, rights: ArrayLike, values: ArrayLike) -> PairTable:
    """Add pairs that differ from each other and from those present."""
    table, columns = pairs.entries, np.array([lefts, rights, values], np.int64)
    _check_size(columns.max(initial=0))
    keys = columns[0] << _BITS | columns[1]
    hashes = (keys.view(u64) * _ODD >> u64(30)).view(np.int64)
    entries, slots = keys << _BITS | columns[2], hashes >> 6 & len(table) - 1
    np.bitwise_or.at(pairs.filter, slots >> 1, (1 << (hashes & 7) | 1 << (hashes >> 3 & 7)).astype(np.uint8))
    while len(entries):
        slots &= len(table) - 1
        free = table[slots] == _FREE
        table[slots[free]] = entries[free]
        waiting = table[slots] != entries
        entries, slots = entries[waiting], slots[waiting] + 1
    return pairs


def _check_size(number: int) -> None:
    if number >= ABSENT:
        raise DataError(f"the tokenizer has more symbols, merges or bytes of added tokens than the limit of {ABSENT:,}")


@subroutine
def look_up(pairs: PairTable, left: int, right: int) -> int:
    table, bits = pairs
    key = i64(left) << _BITS | i64(right)
    mask, hashed = u64(len(table) - 1), u64(key) * _ODD >> u64(30)
    slot = hashed >> u64(6) & mask
    byte = u64(bits[slot >> u64(1)])
    if not byte >> (hashed & u64(7)) & byte >> (hashed >> u64(3) & u64(7)) & u64(1):
        return ABSENT
    # Negative if the slot is free and small if it has the key, so one test does for both.
    while table[slot] ^ key << _BITS > ABSENT:
        slot = slot + u64(1) & mask
    value: int = table[slot] & ABSENT
    return value


class Trie(NamedTuple):
    children: PairTable  # From (node, byte) to node. The root is node 0.
    values: Array  # For each node; -1 if no string ends there.


def trie_of(strings: Mapping[bytes, int]) -> Trie:
    _check_size(sum(map(len, strings)))
    children: dict[tuple[int, int], int] = {}
    ends = []
    for string in strings:
        node = 0
        for byte in string:
            node = children.setdefault((node, byte), len(children) + 1)
        ends.append(node)
    values = np.full(len(children) + 1, -1, np.int64)
    values[ends] = list(strings.values())
    parents, labels = np.array(list(children), np.int64).reshape(-1, 2).T
    return Trie(insert(new_pair_table(len(children)), parents, labels, list(children.values())), values)


@subroutine
def longest_prefix(trie: Trie, data: Array, position: int, end: int) -> tuple[int, int]:
    """The value and the end of the longest string that starts at `position`; the value is -1 if there is none."""
    value, stop, node = -1, position, 0
    while position < end:
        node = look_up(trie.children, i64(node), i64(data[u64(position)]))
        if node == ABSENT:
            break
        position += 1
        if trie.values[node] >= 0:
            value, stop = trie.values[node], position
    return value, stop
