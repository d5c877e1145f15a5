"""Walking a scanner's table over UTF-8."""

import numpy as np

from snugbatch.bpe.splitting.automaton import MOST_OPEN_CUTS, Scanner
from snugbatch.core.intrinsics import character_starts, keep_apart, load_eight, trailing_zeros
from snugbatch.core.jit import i64, subroutine, tight_loop, u64
from snugbatch.core.types import Array

# Words are found this many at a time, so that their ends are still in the processor's cache when they are used.
_WORDS_AT_ONCE = 1024
# After a character beyond ASCII, this many bytes are taken a character at a time.
_MIXED_BYTES = 48
_HIGH_BITS = u64(0x8080808080808080)

# By the first four bits of a character: how to cut its code point out of the bits of four bytes.
_SHIFTS = np.array([18] * 12 + [12, 12, 6, 0], np.uint8)
_MASKS = np.array([0x7F] * 12 + [0x7FF, 0x7FF, 0xFFFF, 0x1FFFFF], np.uint32)


def room_for_cuts() -> Array:
    return np.empty(_WORDS_AT_ONCE + _MIXED_BYTES + 2, np.int64)


@subroutine
def character_at(data: Array, position: int, end: int) -> tuple[int, int]:
    """A code point and where the next starts. Damaged UTF-8 gives some character, and is never read past `end`."""
    lead = i64(data[u64(position)])
    if lead < 0xC0 or position + 1 >= end:
        return lead, position + 1
    code = (lead & 0x1F) << 6 | data[u64(position + 1)] & 0x3F
    if lead < 0xE0 or position + 2 >= end:
        return code, position + 2
    code = (code & 0x3FF) << 6 | data[u64(position + 2)] & 0x3F
    if lead < 0xF0 or position + 3 >= end:
        return code, position + 3
    code = (code & 0x7FFF) << 6 | data[u64(position + 3)] & 0x3F
    return (code if code < 0x110000 else 0), position + 4


@subroutine
def _code_in(four: int) -> int:
    """The code point that four bytes start with. No branch, since in Vietnamese none could be foreseen."""
    bits = (four & 0xFF) << 18 | (four & 0x3F00) << 4 | four >> 10 & 0xFC0 | four >> 24 & 0x3F
    code: int = bits >> _SHIFTS[four >> 4 & 15] & _MASKS[four >> 4 & 15]
    return code if code < 0x110000 else 0


@tight_loop
def find_words(scanner: Scanner, data: Array, position: int, end: int, cuts: Array) -> int:
    """Put the ends of the next words, at least one, into `cuts`, and return their number."""
    keep_apart()
    classes, end_class, ascii_pairs, successors, moves = scanner
    state = u64(0)
    pointer = i64(0)
    while position < end:
        if pointer > _WORDS_AT_ONCE:
            return pointer - MOST_OPEN_CUTS - 1
        eight = load_eight(data, position) if position + 8 <= end else _HIGH_BITS
        if not eight & _HIGH_BITS:
            for offset in range(0, 8, 2):
                cell = state + u64(ascii_pairs[eight >> u64(8 * offset) & u64(0xFFFF)])
                pointer += moves[cell + cell]
                cuts[u64(pointer)] = position + offset
                pointer += moves[cell + cell + u64(1)]
                cuts[u64(pointer)] = position + offset + 1
                state = u64(successors[cell])
            position += 8
            continue
        if position + 64 <= len(data):
            starts, offset, pause = character_starts(data, position) | u64(1), 0, min(end - position, _MIXED_BYTES)
            while offset < pause:
                cell = state + u64(classes[u64(_code_in(i64(load_eight(data, position + offset))))])
                pointer += moves[cell + cell]
                cuts[u64(pointer)] = position + offset
                state, starts = u64(successors[cell]), starts & starts - u64(1)
                offset = trailing_zeros(starts)
            position += offset
            continue
        code, following = character_at(data, position, end)  # Too near the end of the data to read ahead.
        cell = state + u64(classes[u64(code)])
        pointer += moves[cell + cell]
        cuts[u64(pointer)] = position
        state, position = u64(successors[cell]), following
    cell = state + u64(end_class)
    pointer += moves[cell + cell]
    cuts[u64(pointer)] = end
    return i64(pointer + 1)
