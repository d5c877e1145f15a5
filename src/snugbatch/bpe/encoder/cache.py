"""The ids of recent words. The cache has a fixed size, and starts afresh when it is full.

A slot holds up to six ids of 20 bits, and their number plus one in its top byte. For others, that byte is `_ELSEWHERE`,
and the slot says where in `ids` they start and how many they are.
"""

from typing import NamedTuple

import numpy as np

from snugbatch.bpe.word_table import BYTES, SLOT, WORDS, WordTable, new_word_table, slot_of
from snugbatch.core.intrinsics import keep_apart, load_eight, store_eight, unpack_six
from snugbatch.core.jit import i64, subroutine, tight_loop, u64
from snugbatch.core.types import Array

LONGEST_CACHED = 240
# Ids are written up to eight at a time, so an array of them needs this many to spare.
SPARE_IDS = 8
_SLOTS = 1 << 18
_TEXT_BYTES = 8 << 20
_IDS = 2 << 20
_IN_SLOT = 6
_ELSEWHERE = u64(0xFF << 56)


class Cache(NamedTuple):
    words: WordTable
    ids: Array
    ids_used: Array


def new_cache() -> Cache:
    return Cache(new_word_table(_SLOTS, _TEXT_BYTES), np.empty(_IDS, np.int32), np.zeros(1, np.int64))


@tight_loop
def recall(
    cache: Cache, data: Array, start: int, cuts: Array, word: int, words: int, out: Array, at: int
) -> tuple[int, int, np.uint64]:
    """Write the ids of known words from `out[at]` on, beginning with `word`, which ends at `cuts[word]`.

    Returns the first word that is not known, where the ids end, and the new slot of that word if it is short enough.
    """
    keep_apart()
    slots, slot = cache.words.slots, u64(0)
    while word < words:
        end = cuts[u64(word)]
        if end - start > LONGEST_CACHED:
            break
        slot = slot_of(cache.words, data, start, end)
        count = i64(slots[slot + u64(3)] >> u64(56)) - 1
        if u64(count) <= u64(_IN_SLOT):
            unpack_six(slots, i64(slot) + 2, out, at)
        elif count > 0:
            count = i64(slots[slot + u64(3)] ^ _ELSEWHERE)
            _copy(cache.ids, i64(slots[slot + u64(2)]), out, at, count)
        else:
            break
        start, word, at = end, word + 1, at + count
    return word, at, slot


@subroutine
def remember(cache: Cache, slot: np.uint64, out: Array, at: int, count: int) -> None:
    slots, text, used = cache.words
    first = second = all_bits = u64(0)
    for i in range(count):
        id_ = u64(out[u64(at + count - 1 - i)])
        first, second, all_bits = first << u64(20) | id_, second << u64(20) | first >> u64(44), all_bits | id_
    second |= u64(count + 1) << u64(56)
    if count > _IN_SLOT or all_bits >> u64(20):
        first, second = u64(cache.ids_used[0]), u64(count) | _ELSEWHERE
        _copy(out, at, cache.ids, cache.ids_used[0], count)
        cache.ids_used[0] += count
    slots[slot + u64(2)], slots[slot + u64(3)] = first, second
    if (
        used[WORDS] * SLOT * 8 > len(slots) * 5
        or used[BYTES] + 2 * LONGEST_CACHED > len(text)  # The next word, and a piece of it.
        or cache.ids_used[0] + LONGEST_CACHED + 2 * SPARE_IDS > len(cache.ids)
    ):
        for i in range(len(slots)):
            slots[i] = 0
        used[WORDS] = used[BYTES] = cache.ids_used[0] = 0


@subroutine
def _copy(source: Array, start: int, out: Array, at: int, count: int) -> None:
    done = 0
    while done < count:
        store_eight(out, at + done, load_eight(source, start + done))
        store_eight(out, at + done + 2, load_eight(source, start + done + 2))
        done += 4
