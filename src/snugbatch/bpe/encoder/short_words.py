"""From one word's bytes to its ids, for nearly all words: short ones, without dropout, marks or hidden symbols.

Each place holds its rank and position in one number, and the best is found by looking at all, sixteen at once. That
takes half the time of `merging`'s tree on such words, and a first run need not wait for the tree to compile.
"""

import numpy as np

from snugbatch.bpe.encoder.pair_table import ABSENT, PairTable, look_up
from snugbatch.core.intrinsics import keep_apart, least_of_sixteen
from snugbatch.core.jit import i64, tight_loop, u64
from snugbatch.core.types import Array

_PLACE_BITS = 10
_PLACE = (1 << _PLACE_BITS) - 1
_NO_MERGE = ABSENT << _PLACE_BITS
# A place on each side stands for the word's end.
LONGEST_SHORT = _PLACE - 1
_BEFORE, _AFTER, _ENTRIES = range(3)


def new_links() -> Array:
    """Room for the symbols' neighbours and entries. `merge_short` leaves no entry that could be merged."""
    return np.full((3, _PLACE + 1), _NO_MERGE, np.int32)


@tight_loop
def merge_short(
    ranks: PairTable, results: Array, first_result: int, symbols: Array, links: Array, count: int, out: Array, at: int
) -> int:
    """Merge `symbols[1 : count + 1]`, write the ids from `out[at]` on, and return where they end."""
    keep_apart()
    before, after, entries = links[_BEFORE], links[_AFTER], links[_ENTRIES]
    one, end = u64(1), u64(count + 1)
    symbols[0] = symbols[end] = ABSENT  # No pair has it, so the ends need no test.
    place = one
    while place < end:
        before[place], after[place] = place - one, place + one
        entries[place] = look_up(ranks, i64(symbols[place]), i64(symbols[place + one])) << _PLACE_BITS | i64(place)
        place += one
    while True:
        best, start = least_of_sixteen(entries, 0), 16
        while start < count:
            least = least_of_sixteen(entries, start)
            best, start = least if least < best else best, start + 16
        if best >= _NO_MERGE:
            break
        place, rank = u64(best & _PLACE), best >> _PLACE_BITS
        symbol = first_result + rank if first_result else i64(results[u64(rank)])
        left, gone = u64(before[place]), u64(after[place])
        right = u64(after[gone])
        symbols[place], after[place], before[right], entries[gone] = symbol, right, place, _NO_MERGE
        entries[left] = look_up(ranks, i64(symbols[left]), symbol) << _PLACE_BITS | i64(left)
        entries[place] = look_up(ranks, symbol, i64(symbols[right])) << _PLACE_BITS | i64(place)
    place = one
    while place < end:
        out[u64(at)] = symbols[place]
        place, at = u64(after[place]), at + 1
    return at
