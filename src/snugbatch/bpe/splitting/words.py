"""The split by itself, for those who want words and not tokens."""

import numpy as np

from snugbatch.bpe.splitting.automaton import Scanner, scanner_for
from snugbatch.bpe.splitting.scanning import find_words, room_for_cuts
from snugbatch.core.jit import kernel
from snugbatch.core.ragged import Ragged
from snugbatch.core.types import Array


def word_ends(pattern: str, data: Array, starts: Array, ends: Array) -> Ragged:
    """For each span, where in `data` its words end. The arrays are `frozen`, and the spans lie within the data."""
    found, offsets = np.empty((ends - starts).sum(), np.int64), np.zeros(len(starts) + 1, np.int64)
    _split(scanner_for(pattern), room_for_cuts(), data, starts, ends, found, offsets)
    return Ragged(found[: offsets[-1]], offsets)


@kernel
def _split(
    scanner: Scanner, cuts: Array, data: Array, starts: Array, ends: Array, found: Array, offsets: Array
) -> None:
    count = 0
    for span in range(len(starts)):
        position = starts[span]
        while position < ends[span]:
            for word in range(find_words(scanner, data, position, ends[span], cuts)):
                found[count] = position = cuts[word]
                count += 1
        offsets[span + 1] = count
