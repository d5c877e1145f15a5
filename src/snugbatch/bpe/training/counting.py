"""Counting words. Memory follows the distinct words, not the text."""

from typing import NamedTuple

import numpy as np

from snugbatch.bpe.splitting.automaton import Scanner, scanner_for
from snugbatch.bpe.splitting.patterns import UNSPLIT
from snugbatch.bpe.splitting.scanning import find_words, room_for_cuts
from snugbatch.bpe.word_table import BYTES, SLOT, WORDS, WordTable, contents, new_word_table, prefetch_slots, slot_of
from snugbatch.core.arrays import frozen
from snugbatch.core.jit import kernel, u64
from snugbatch.core.ragged import Ragged
from snugbatch.core.types import Array

_COUNT = 2  # Where in a slot.
_FIRST_SLOTS = 1 << 16


class Words(NamedTuple):
    """Distinct words as UTF-8, in no order, and how often each occurs."""

    texts: Ragged
    counts: Array

    @property
    def spans(self) -> tuple[Array, Array, Array]:
        offsets = frozen(self.texts.offsets, np.int64)
        return frozen(self.texts.values, np.uint8), offsets[:-1], offsets[1:]


class Counter:
    def __init__(self) -> None:
        self._table = new_word_table(_FIRST_SLOTS, 0)

    def add_text(self, pattern: str, data: Array, starts: Array, ends: Array) -> None:
        spans = frozen(data, np.uint8), frozen(starts, np.int64), frozen(ends, np.int64)
        self._add(pattern, *spans, np.ones(len(starts), np.int64))

    def add_words(self, words: Words) -> None:
        # They come in the order of their hashes, and would pile up in a table that is too small for them.
        self._make_room(len(words.counts))
        self._add(UNSPLIT, *words.spans, words.counts)

    def words(self) -> Words:
        texts, slots = contents(self._table)
        return Words(texts, slots[:, _COUNT].astype(np.int64))

    def _add(self, pattern: str, data: Array, starts: Array, ends: Array, weights: Array) -> None:
        cursor = np.zeros(2, np.int64)
        scanner, cuts, weights = scanner_for(pattern), room_for_cuts(), frozen(weights, np.int64)
        while length := _count(scanner, self._table, cuts, data, starts, ends, weights, cursor):
            _, text, used = self._table
            if used[BYTES] + length > len(text):
                larger = np.empty(4 * (used[BYTES] + length) + (1 << 20), np.uint8)
                larger[: used[BYTES]] = text[: used[BYTES]]
                self._table = self._table._replace(text=larger)
            self._make_room(1)

    def _make_room(self, more_words: int) -> None:
        needed = 2 * int(self._table.used[WORDS] + more_words)
        if needed * SLOT > len(self._table.slots):
            words = self.words()
            self._table = new_word_table(2 << needed.bit_length(), len(self._table.text))
            self._add(UNSPLIT, *words.spans, words.counts)


@kernel
def _count(
    scanner: Scanner,
    table: WordTable,
    cuts: Array,
    data: Array,
    starts: Array,
    ends: Array,
    weights: Array,
    cursor: Array,
) -> int:
    """Go on from `cursor`: a span and the bytes done of it. Returns 0, or the length of a word that found no room."""
    most_words = len(table.slots) // SLOT // 2
    done = cursor[1]
    for span in range(cursor[0], len(starts)):
        weight, last = u64(weights[span]), ends[span]
        end, done = starts[span] + done, 0
        while end < last:
            words = find_words(scanner, data, end, last, cuts)
            prefetch_slots(table, data, end, cuts, words)
            for word in range(words):
                start, end = end, cuts[u64(word)]
                if table.used[WORDS] >= most_words or table.used[BYTES] + end - start > len(table.text):
                    cursor[0], cursor[1] = span, start - starts[span]
                    return int(end - start)
                table.slots[slot_of(table, data, start, end) + u64(_COUNT)] += weight
    return 0
