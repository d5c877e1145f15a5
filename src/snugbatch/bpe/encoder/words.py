"""Encoding text that holds no added token: find the words, and recall or merge each."""

from typing import NamedTuple

import numpy as np

from snugbatch.bpe.encoder.cache import LONGEST_CACHED, SPARE_IDS, Cache, new_cache, recall, remember
from snugbatch.bpe.encoder.merging import SHORT_WORD, Scratch, encode_word, new_scratch
from snugbatch.bpe.encoder.pair_table import longest_prefix
from snugbatch.bpe.encoder.seams import next_seam
from snugbatch.bpe.encoder.short_words import LONGEST_SHORT, merge_short, new_links
from snugbatch.bpe.encoder.spelling import spell
from snugbatch.bpe.encoder.tables import NO_MARK, Tables
from snugbatch.bpe.splitting.automaton import Scanner
from snugbatch.bpe.splitting.scanning import find_words, room_for_cuts
from snugbatch.bpe.word_table import hash_bytes, prefetch_slots
from snugbatch.core.arrays import frozen
from snugbatch.core.jit import i64, kernel, subroutine, u64
from snugbatch.core.problems import warn
from snugbatch.core.ragged import Ragged
from snugbatch.core.randomness import mix
from snugbatch.core.types import Array

_LONGEST_WORD = (1 << 31) - 2
NO_KEYS = frozen(np.empty(0), u64)


class Workspace(NamedTuple):
    """What one thread needs for itself."""

    cache: Cache
    cuts: Array
    symbols: Array
    links: Array
    seam: Array  # One number: where the piece at hand ends.
    left_out: Array  # One number: the characters or bytes that had no token.


def new_workspace() -> Workspace:
    symbols = np.empty(LONGEST_SHORT + 2, np.int32)
    return Workspace(new_cache(), room_for_cuts(), symbols, new_links(), *np.zeros((2, 1), np.int64))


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
    is_plain = not dropout and tables.marking == NO_MARK and not len(tables.stand_ins)
    scratch = None if is_plain else new_scratch(SHORT_WORD)
    while length := _encode(
        tables, scanner, workspace, scratch, data, starts, ends, dropout, keys, ids, offsets, cursor
    ):
        if length > _LONGEST_WORD:
            raise ValueError(f"a word of {length:,} bytes is longer than the limit of 2 GiB; break it up")
        scratch = new_scratch(2 * length)
    if workspace.left_out[0]:
        workspace.left_out[0] = 0
        warn("the tokenizer has no token for some of this text, which is left out, as Hugging Face's library does")
    ids.resize(offsets[-1], refcheck=False)
    return Ragged(ids, offsets)


@kernel
def _encode(
    tables: Tables,
    scanner: Scanner,
    workspace: Workspace,
    scratch: Scratch | None,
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

    Returns 0 at the end, or else the length of a piece that needs more scratch space. With none at all, only
    `merge_short` is compiled in.
    """
    cache, cuts, done, at = workspace.cache, workspace.cuts, cursor[1], cursor[2]
    for span in range(cursor[0], len(starts)):
        first, last = starts[span], ends[span]
        key = u64(0)
        if scratch is not None and dropout:
            # The text is part of the key, so that different texts under one seed do not lose the same places.
            key = mix(keys[span] ^ hash_bytes(data, first, last))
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
                stop = _encode_new(tables, workspace, scratch, data, start, end, slot, dropout, word_key, out, at)
                if stop < 0:
                    cursor[0], cursor[1], cursor[2] = span, start - first, at
                    return -stop
                start, word, at = end, word + 1, stop
        offsets[span + 1] = at
    return 0


@subroutine
def _encode_new(
    tables: Tables,
    workspace: Workspace,
    scratch: Scratch | None,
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
    cache, _, symbols, links, seam, left_out = workspace
    position, at = start, first_id
    while position < end:
        seam[0] = end if dropout else next_seam(tables.seams, data, position, end)
        length, known = seam[0] - position, i64(0)
        if length < end - start:
            known, at, slot = recall(cache, data, position, seam, known, i64(1), out, at)
        if not known:
            token, stop = i64(0), position
            if len(tables.whole_words.values) > 1 and not dropout:
                token, stop = longest_prefix(tables.whole_words, data, position, seam[0])
            if stop == seam[0]:
                out[at], stop = token, at + 1
            elif scratch is None:
                if length > LONGEST_SHORT:
                    return -i64(length)
                count = spell(tables.spelling, data, position, seam[0], symbols, i64(1), left_out) - 1
                stop = merge_short(tables.ranks, tables.results, tables.first_result, symbols, links, count, out, at)
            else:
                if length >= len(scratch.symbols):
                    return -i64(length)
                stop = encode_word(tables, scratch, left_out, data, position, seam[0], dropout, key, out, at)
            if not dropout and length <= LONGEST_CACHED:
                remember(cache, slot, out, at, stop - at)
            if length == end - start:
                return stop
            at = stop
        position = seam[0]
    if end - start <= LONGEST_CACHED:  # Its slot is asked for again, because a piece may have filled the cache.
        remember(cache, recall(cache, data, start, seam, i64(0), i64(1), out, at)[2], out, first_id, at - first_id)
    return at
