"""Places inside a word that no merge can cross.

To a vocabulary that knows little of a script, a clause of Chinese or Thai is a long word that never comes again. Cut at
its seams, it is short pieces that the cache knows.
"""

import numpy as np

from snugbatch.bpe.lowlevel import i64, subroutine, u64
from snugbatch.bpe.model import Model
from snugbatch.bpe.spans import spans_of
from snugbatch.core.types import Array

NO_SEAMS = np.zeros(1 << 16, np.bool_)


def seams_of(model: Model) -> Array:
    """Whether there is a seam between two bytes, by `first << 8 | second`. Only characters are cut apart."""
    if model.unit != "byte" or np.isin(model.merges, list(model.odd_names)).any():
        return NO_SEAMS
    data, starts, ends = spans_of(model.symbols)
    seams = np.ones((256, 256), np.bool_)
    seams[data[ends[model.merges[:, 0]] - 1], data[starts[model.merges[:, 1]]]] = False
    seams[:, 0x80:0xC0] = False
    missing = [byte for byte in range(256) if byte not in model.alphabet]
    seams[missing, :] = seams[:, missing] = False
    return seams.ravel()


@subroutine
def next_seam(seams: Array, data: Array, position: int, end: int) -> int:
    position += 1
    while position < end and not seams[u64(i64(data[u64(position - 1)]) << 8 | data[u64(position)])]:
        position += 1
    return position
