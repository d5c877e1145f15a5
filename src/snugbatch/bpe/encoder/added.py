"""Finding added tokens in text, by the rules of Hugging Face's library."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from snugbatch.bpe.encoder.pair_table import Trie, longest_prefix, trie_of
from snugbatch.bpe.model import AddedToken
from snugbatch.bpe.splitting import charsets
from snugbatch.bpe.splitting.scanning import character_at
from snugbatch.core.arrays import frozen
from snugbatch.core.jit import kernel, u64
from snugbatch.core.types import Array

_ID, _SPECIAL, _SPACE_BEFORE, _SPACE_AFTER = range(4)


class Finder(NamedTuple):
    trie: Trie  # Its values are rows of `tokens`.
    first_bytes: Array
    tokens: Array
    whitespace: Array


def finder_of(tokens: Sequence[AddedToken]) -> Finder:
    first_bytes = np.zeros(256, np.bool_)
    first_bytes[[token.text.encode()[0] for token in tokens]] = True
    rows = [(token.id, token.special, token.takes_space_before, token.takes_space_after) for token in tokens]
    whitespace = np.concatenate([np.arange(*edges) for edges in charsets.whitespace().reshape(-1, 2)])
    trie = trie_of({token.text.encode(): row for row, token in enumerate(tokens)})
    return Finder(trie, first_bytes, np.array(rows, np.int64), np.bincount(whitespace) > 0)


def cut_out(
    finder: Finder, data: Array, starts: Array, ends: Array, allow_special: bool
) -> tuple[Array, Array, Array, Array]:
    """Cut the spans at their added tokens: the pieces' starts and ends, and each token's span and id.

    A span with k tokens gives k + 1 pieces, some perhaps empty.
    """
    found = np.empty((len(starts) + 64, 4), np.int64)
    while (count := _find(finder, data, starts, ends, allow_special, found)) > len(found):
        found = np.empty((count, 4), np.int64)
    spans, token_starts, token_ends, ids = found[:count].T
    piece_starts, piece_ends = np.insert(starts, spans + 1, token_ends), np.insert(ends, spans, token_starts)
    return frozen(piece_starts, np.int64), frozen(np.maximum(piece_starts, piece_ends), np.int64), spans, ids


@kernel
def _find(finder: Finder, data: Array, starts: Array, ends: Array, allow_special: bool, found: Array) -> int:
    """Count the matches, leftmost and then longest, and write down as many as there is room for."""
    trie, first_bytes, tokens, whitespace = finder
    count = 0
    for span in range(len(starts)):
        position = taken = starts[span]
        end = ends[span]
        while position < end:
            start = position
            position += 1
            if not first_bytes[data[u64(start)]]:
                continue
            row, stop = longest_prefix(trie, data, start, end)
            if row < 0:
                continue
            position = stop
            if tokens[row, _SPECIAL] and not allow_special:
                continue
            while tokens[row, _SPACE_BEFORE] and start > taken:
                previous = start - 1
                while previous > taken and data[previous] & 0xC0 == 0x80:
                    previous -= 1
                code = character_at(data, previous, start)[0]
                if code >= len(whitespace) or not whitespace[code]:
                    break
                start = previous
            while tokens[row, _SPACE_AFTER] and stop < end:
                code, following = character_at(data, stop, end)
                if code >= len(whitespace) or not whitespace[code]:
                    break
                stop = following
            if count < len(found):
                found[count, 0], found[count, 1], found[count, 2], found[count, 3] = span, start, stop, tokens[row, _ID]
            count += 1
            taken = stop
    return count
