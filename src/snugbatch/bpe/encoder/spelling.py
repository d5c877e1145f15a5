"""The symbols that a word starts as, before any merge."""

from typing import NamedTuple

import numpy as np

from snugbatch.bpe.model import Model
from snugbatch.bpe.splitting.scanning import character_at
from snugbatch.core.jit import subroutine, u64
from snugbatch.core.types import Array


class Spelling(NamedTuple):
    by_character: bool
    alphabet: Array  # -1 for what it lacks.
    byte_ids: Array
    unknown_id: int  # -1 for none.


def spelling_of(model: Model) -> Spelling:
    alphabet = np.full(max(max(model.alphabet, default=0) + 1, 256), -1, np.int32)
    alphabet[list(model.alphabet)] = list(model.alphabet.values())
    unknown_id = -1 if model.unknown_id is None else model.unknown_id
    return Spelling(model.unit == "char", alphabet, np.array(model.byte_ids, np.int32), unknown_id)


@subroutine
def spell(spelling: Spelling, data: Array, position: int, end: int, symbols: Array, at: int, left_out: Array) -> int:
    """Write from `symbols[at]` on, and return where they end. `left_out[0]` counts what has no symbol."""
    by_character, alphabet, byte_ids, unknown_id = spelling
    while position < end:
        code, following = character_at(data, position, end if by_character else position)
        symbol = alphabet[u64(code)] if code < len(alphabet) else -1
        if symbol < 0 and len(byte_ids):
            while position < following:
                symbols[u64(at)] = byte_ids[data[u64(position)]]
                position, at = position + 1, at + 1
        elif symbol < 0 and unknown_id < 0:
            left_out[0] += 1
        else:
            symbols[u64(at)] = symbol if symbol >= 0 else unknown_id
            at += 1
        position = following
    return at
