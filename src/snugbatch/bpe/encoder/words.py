"""Encoding text that holds no added token: find the words, and recall or merge each."""

from typing import NamedTuple

import numpy as np

from snugbatch.bpe.encoder.cache import LONGEST_CACHED, SPARE_IDS, Cache, new_cache, recall, remember
from snugbatch.bpe.encoder.merging import SHORT_WORD, Scratch, encode_word, new_scratch
from snugbatch.bpe.encoder.seams import next_seam
from snugbatch.bpe.encoder.tables import NO_MARK, Tables
from snugbatch.bpe.lowlevel import i64, kernel, subroutine, u64
from snugbatch.bpe.splitting.automaton import Scanner
from snugbatch.bpe.splitting.scanning import find_words, room_for_cuts
from snugbatch.bpe.word_table import hash_bytes, prefetch_slots
from snugbatch.core.arrays import frozen
from snugbatch.core.problems import warn
from snugbatch.core.ragged import Ragged
from snugbatch.core.randomness import mix
from snugbatch.core.types import Array

_LONGEST_WORD = (1 << 31) - 2
NO_KEYS = frozen(np.empty(0), u64)


class Workspace(NamedTuple):
    """What one thread needs for itself."""

    cache: Cache
    scratch: Scratch
    cuts: Array


def new_workspace() -> Workspace:
    return Workspace(new_cache(), new_scratch(SHORT_WORD), room_for_cuts())


def encode_words(
    tables: Tables,
    scanner: Scanner,
    workspace: Workspace,
    data: Array,
    starts: Array,
    ends: Array,
    dropout: float = 0.0,
    keys: Array = NO_KEYS,
) -> Ragged:
    """A row of ids for each span. The arrays are `frozen`, and the spans lie within the data."""
    size = int(ends[0] - starts[0] if len(starts) == 1 else (ends - starts).sum())
    # A byte gives one id at most, and so does a word's mark. Pages that stay untouched cost nothing.
    ids = np.empty(size * (1 if tables.marking == NO_MARK else 2) + SPARE_IDS, np.int32)
    offsets = np.zeros(len(starts) + 1, np.int64)
    cursor = np.zeros(3, np.int64)
    cache, scratch, cuts = workspace
    while length := _encode(
        tables, scanner, cache, scratch, cuts, data, starts, ends, dropout, keys, ids, offsets, cursor
    ):
        if length > _LONGEST_WORD:
            raise ValueError(f"a word of {length:,} bytes is longer than the limit of 2 GiB; break it up")
        scratch = new_scratch(2 * length)._replace(left_out=scratch.left_out)
    if scratch.left_out[0]:
        scratch.left_out[0] = 0
        warn("the tokenizer has no token for some of this text, which is left out, as Hugging Face's library does")
    ids.resize(offsets[-1], refcheck=False)
    return Ragged(ids, offsets)


@kernel
def _encode(
    tables: Tables,
    scanner: Scanner,
    cache: Cache,
    scratch: Scratch,
    cuts: Array,
    data: Array,
    starts: Array,
    ends: Array,
    dropout: float,
    keys: Array,
    out: Array,
    offsets: Array,
    cursor: Array,
) -> int:
    """Go on from `cursor`: a span, the bytes done of it, and the ids written.

    Returns 0 at the end, or else the length of a piece that needs more scratch space.
    """
    done, at = cursor[1], cursor[2]
    for span in range(cursor[0], len(starts)):
        first, last = starts[span], ends[span]
        # The text is part of the key, so that different texts under one seed do not lose the same places.
        key = mix(keys[span] ^ hash_bytes(data, first, last)) if dropout else u64(0)
        start, done = first + done, 0
        while start < last:
            word, words, slot = i64(0), find_words(scanner, data, start, last, cuts), u64(0)
            if not dropout:
                prefetch_slots(cache.words, data, start, cuts, words)
            while word < words:
                if not dropout:
                    word, at, slot = recall(cache, data, start, cuts, word, words, out, at)
                    start = cuts[word - 1] if word else start
                    if word == words:
                        break
                end, word_key = cuts[u64(word)], mix(key + u64(start - first))
                stop = _encode_new(tables, cache, scratch, data, start, end, slot, dropout, word_key, out, at)
                if stop < 0:
                    cursor[0], cursor[1], cursor[2] = span, start - first, at
                    return -stop
                start, word, at = end, word + 1, stop
        offsets[span + 1] = at
    return 0


@subroutine
def _encode_new(
    tables: Tables,
    cache: Cache,
    scratch: Scratch,
    data: Array,
    start: int,
    end: int,
    slot: np.uint64,
    dropout: float,
    key: np.uint64,
    out: Array,
    first_id: int,
) -> int:
    """Encode a word that the cache lacks, piece by piece.

    Returns where its ids end, or minus the length of a piece that needs more scratch space.
    """
    position, at, seam = start, first_id, scratch.seam
    while position < end:
        seam[0] = end if dropout else next_seam(tables.seams, data, position, end)
        length, known = seam[0] - position, i64(0)
        if length < end - start:
            known, at, slot = recall(cache, data, position, seam, known, i64(1), out, at)
        if not known:
            if length >= len(scratch.symbols):
                return -i64(length)
            stop = encode_word(tables, scratch, data, position, seam[0], dropout, key, out, at)
            if not dropout and length <= LONGEST_CACHED:
                remember(cache, slot, out, at, stop - at)
            if length == end - start:
                return stop
            at = stop
        position = seam[0]
    if end - start <= LONGEST_CACHED:  # Its slot is asked for again, because a piece may have filled the cache.
        remember(cache, recall(cache, data, start, seam, i64(0), i64(1), out, at)[2], out, first_id, at - first_id)
    return at
