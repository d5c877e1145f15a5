"""A hash table of words, for counting them and for remembering their tokens.

A slot is four 64-bit numbers, half a cache line: two of key, and two for the table's user, which are zero in a new
slot. The key of a word of up to 15 bytes is the word itself and its length. That of a longer word is its hash, its
length and the place of its bytes in `text`.
"""

from typing import NamedTuple

import numpy as np

from snugbatch.core.intrinsics import address_of, keep_apart, load_eight, prefetch
from snugbatch.core.jit import i64, subroutine, tight_loop, u64
from snugbatch.core.ragged import Ragged
from snugbatch.core.types import Array

SLOT = 4
LONGEST_IN_KEY = 15
# The entries of `WordTable.used`.
WORDS, BYTES = 0, 1

_LONG = u64(0xFF << 56)
_ODD = u64(0x9E3779B97F4A7C15)
_OTHER_ODD = u64(0xD1B54A32D192ED03)
_FIRST_MASKS = np.array([(1 << 8 * min(length, 8)) - 1 for length in range(16)], u64)
_SECOND_MASKS = np.array([(1 << 8 * max(length - 8, 0)) - 1 for length in range(16)], u64)


class WordTable(NamedTuple):
    slots: Array
    text: Array
    used: Array


def new_word_table(slots: int, text_bytes: int) -> WordTable:
    """`slots` is a power of two. The user sees to it that a free slot, and room for the next word, remain."""
    memory = np.zeros(slots * SLOT + 8, u64)
    aligned = memory[-memory.ctypes.data % 64 // 8 :][: slots * SLOT]
    return WordTable(aligned, np.empty(text_bytes, np.uint8), np.zeros(2, np.int64))


def contents(table: WordTable) -> tuple[Ragged, Array]:
    """The words, and a row with the slot of each."""
    slots = table.slots.reshape(-1, SLOT)
    slots = slots.take(np.flatnonzero(slots[:, 1]), axis=0)
    is_long = slots[:, 1] >= _LONG
    short, long = slots[~is_long], slots[is_long]
    long = long[np.argsort(long[:, 1])]
    keys = short.view(np.uint8)[:, : LONGEST_IN_KEY + 1]
    text = np.concatenate([keys[np.arange(LONGEST_IN_KEY + 1) < keys[:, -1:]], table.text[: table.used[BYTES]]])
    lengths = np.concatenate([keys[:, -1], long[:, 0].astype(np.uint32)])
    return Ragged.from_lengths(text, lengths), np.concatenate([short, long])


@subroutine
def hash_bytes(data: Array, start: int, end: int) -> np.uint64:
    bits = u64(end - start)
    if end - start < 8:
        for position in range(start, end):
            bits = bits << u64(8) | u64(data[u64(position)])
        return bits * _ODD
    while start < end - 8:
        bits = (bits ^ load_eight(data, start)) * _ODD
        bits ^= bits >> u64(32)
        start += 8
    return (bits ^ load_eight(data, end - 8)) * _ODD


@tight_loop
def prefetch_slots(table: WordTable, data: Array, start: int, cuts: Array, words: int) -> None:
    """Ask memory for the slots of the next short words all at once, rather than wait for each in its turn."""
    keep_apart()
    if cuts[words - 1] + 16 <= len(data):
        for word in range(words):
            end = cuts[u64(word)]
            first, second = _short_key(data, start, min(end - start, LONGEST_IN_KEY))
            prefetch(address_of(table.slots, i64(_home(table, first, second))))
            start = end


@subroutine
def slot_of(table: WordTable, data: Array, start: int, end: int) -> np.uint64:
    """Where the word's slot starts in `table.slots`. A new word is given one."""
    length = end - start
    if length > LONGEST_IN_KEY:
        return _slot_of_long(table, data, start, end)
    if start + 16 <= len(data):
        first, second = _short_key(data, start, length)
    else:
        first = second = u64(0)
        for position in range(end - 1, start - 1, -1):
            second = second << u64(8) | first >> u64(56)
            first = first << u64(8) | u64(data[u64(position)])
        second |= u64(length) << u64(56)
    slots = table.slots
    mask = u64(len(slots) - SLOT)
    slot = _home(table, first, second)
    while (slots[slot] ^ first) | (slots[slot + u64(1)] ^ second):
        if not slots[slot + u64(1)]:
            slots[slot], slots[slot + u64(1)] = first, second
            table.used[WORDS] += 1
            break
        slot = slot + u64(SLOT) & mask
    return slot


@subroutine
def _slot_of_long(table: WordTable, data: Array, start: int, end: int) -> np.uint64:
    slots, text, used = table
    first = hash_bytes(data, start, end) >> u64(32) << u64(32) | u64(end - start)
    mask = u64(len(slots) - SLOT)
    slot = _home(table, first, _LONG)
    while slots[slot + u64(1)]:
        if slots[slot] == first and slots[slot + u64(1)] >= _LONG:
            shift = i64(slots[slot + u64(1)] ^ _LONG) - start
            difference = load_eight(data, end - 8) ^ load_eight(text, end - 8 + shift)
            position = start
            while position < end - 8:
                difference |= load_eight(data, position) ^ load_eight(text, position + shift)
                position += 8
            if not difference:
                return slot
        slot = slot + u64(SLOT) & mask
    place = used[BYTES]
    slots[slot], slots[slot + u64(1)] = first, _LONG | u64(place)
    for i in range(end - start):
        text[u64(place + i)] = data[u64(start + i)]
    used[WORDS] += 1
    used[BYTES] += end - start
    return slot


@subroutine
def _short_key(data: Array, start: int, length: int) -> tuple[np.uint64, np.uint64]:
    """Reads 16 bytes, whatever the length."""
    first = load_eight(data, start) & _FIRST_MASKS[u64(length)]
    return first, load_eight(data, start + 8) & _SECOND_MASKS[u64(length)] | u64(length) << u64(56)


@subroutine
def _home(table: WordTable, first: np.uint64, second: np.uint64) -> np.uint64:
    bits = first * _OTHER_ODD + second
    return (bits ^ bits >> u64(32)) * _ODD >> u64(30) & u64(len(table.slots) - SLOT)
