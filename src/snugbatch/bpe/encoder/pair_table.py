"""A hash table from pairs of numbers to numbers: filled with NumPy, read by kernels. Also a trie made of one."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from snugbatch.core.jit import i64, subroutine, u64
from snugbatch.core.problems import DataError
from snugbatch.core.types import Array

# An entry is left, right and value in one int64, so that the table stays in the processor's cache.
_BITS = 21
ABSENT = (1 << _BITS) - 1
_FREE = -1
_ODD = u64(0x9E3779B97F4A7C15)


def new_pair_table(pairs: int) -> Array:
    """Room for that many pairs. It stays sparse, since most look-ups find nothing."""
    _check_size(pairs)
    return np.full(2 << (2 * pairs).bit_length(), _FREE, np.int64)


def insert(table: Array, lefts: ArrayLike, rights: ArrayLike, values: ArrayLike) -> Array:
    """Add pairs that differ from each other and from those present."""
    columns = np.array([lefts, rights, values], np.int64)
    _check_size(columns.max(initial=0))
    keys = columns[0] << _BITS | columns[1]
    entries, slots = keys << _BITS | columns[2], (keys.view(u64) * _ODD >> u64(36)).view(np.int64)
    while len(entries):
        slots &= len(table) - 1
        free = table[slots] == _FREE
        table[slots[free]] = entries[free]
        waiting = table[slots] != entries
        entries, slots = entries[waiting], slots[waiting] + 1
    return table


def _check_size(number: int) -> None:
    if number >= ABSENT:
        raise DataError(f"the tokenizer has more symbols, merges or bytes of added tokens than the limit of {ABSENT:,}")


@subroutine
def look_up(table: Array, left: int, right: int) -> int:
    key = i64(left) << _BITS | i64(right)
    mask = u64(len(table) - 1)
    slot = u64(key) * _ODD >> u64(36) & mask
    # Negative if the slot is free and small if it has the key: one test, which nearly always comes out the same way.
    while table[slot] ^ key << _BITS > ABSENT:
        slot = slot + u64(1) & mask
    value: int = table[slot] & ABSENT
    return value


class Trie(NamedTuple):
    children: Array  # A pair table from (node, byte) to node. The root is node 0.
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
