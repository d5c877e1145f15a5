"""Marked ids: how a token travels with its loss flag in one number.

A token that is trained on is its id, and one that is not is `~id`. Unlike a minus sign, that can mark id 0 too.
"""

import numpy as np

from snugbatch.core.ragged import Ragged, offsets_of
from snugbatch.core.types import Array

#: The label that PyTorch's losses pass over.
IGNORED = -100


def marked(ids: Array, trained: Array | bool) -> Array:
    ids = ids.astype(np.int64, copy=False)
    return np.where(trained, ids, ~ids)


def unmarked(values: Array) -> Array:
    return np.where(values < 0, ~values, values)


def count_targets(trained: Ragged) -> Array:
    """For each row of flags, its targets. The first token is none: nothing comes before it to predict it from."""
    before = offsets_of(trained.values)
    ends = trained.offsets[1:]
    counts: Array = before[ends] - before[np.minimum(trained.offsets[:-1] + 1, ends)]
    return counts
