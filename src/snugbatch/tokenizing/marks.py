"""Marked ids: how a token travels with its loss flag in one number.

A token that is trained on is its id, and one that is not is `~id`. Unlike a minus sign, that can mark id 0 too.
"""

import numbers
from typing import Any, NamedTuple

import numpy as np

from snugbatch.core.problems import BadRecordError, quote
from snugbatch.core.ragged import Ragged
from snugbatch.core.types import Array

#: The label that PyTorch's losses pass over.
IGNORED = -100
_LARGEST_ID = 2**63 - 1


class MarkedIds(NamedTuple):
    """One sample's, as a dialect gives them. Ids that a user gives are plain."""

    values: Array


def marked(ids: Array, trained: Array | bool) -> Array:
    ids = ids if ids.dtype == np.int32 else ids.astype(np.int64, copy=False)
    return np.where(trained, ids, ~ids)


def unmarked(values: Array) -> Array:
    return np.where(values < 0, ~values, values)


def count_targets(trained: Ragged) -> Array:
    """For each row of flags, its targets. The first token is none: nothing comes before it to predict it from."""
    counts, filled = np.zeros(len(trained), np.int64), trained.lengths > 0
    firsts = trained.offsets[:-1][filled]
    counts[filled] = np.add.reduceat(trained.values, firsts, dtype=np.uint32) - trained.values[firsts]
    return counts


def whole_numbers(value: Any, name: str, wanted: str) -> Array:
    """Check a record's list of ids. `name` is what messages call it, and `wanted` what it should have been."""
    if hasattr(value, "__array__") or isinstance(value, range):  # NumPy's, PyTorch's and the like
        array = np.asarray(value)
        if array.ndim == 1 and array.size and array.dtype.kind in "iu" and array.dtype.itemsize < 8:
            return array.astype(np.int64)
        value = array.tolist()
    if not isinstance(value, list | tuple):
        raise BadRecordError(f"{name} is {quote(value)}; it must be {wanted}")
    if not value:
        raise BadRecordError(f"{name} is empty; remove the record")
    if set(map(type, value)) != {int}:
        for place, item in enumerate(value):
            if isinstance(item, bool) or not isinstance(item, numbers.Integral):
                raise BadRecordError(f"entry {place} of {name} is {quote(item)}; token ids must be integers")
    if max(value) > _LARGEST_ID or min(value) < -_LARGEST_ID:
        raise BadRecordError(f"the id {quote(max(value, key=abs))} in {name} does not fit 64 bits; check the input")
    return np.array(value, np.int64)
