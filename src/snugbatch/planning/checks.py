"""Checks on the arrays that a plan is made from. No kernel sees what has not passed them."""

import numpy as np
from numpy.typing import ArrayLike

from snugbatch.core.problems import count, quote
from snugbatch.core.types import Array
from snugbatch.planning.strategies import LARGEST_SIZE, Strategy

# Entries are numbered in 32 bits, which halves the memory of a large plan.
MOST_ENTRIES = 2**31 - 2

# Tightening padded batches takes time and memory with the square of the columns.
_MOST_COLUMNS = 32
_LONGEST_IMAGE_SIDE = 2**24


def checked_sizes(sizes: ArrayLike, strategy: Strategy | None = None) -> Array:
    """A copy of the sizes, `[n]` or `[n, k]` as the strategy needs, in 32 bits if they fit."""
    array = _numbers("sizes", sizes)
    if array.shape == (0,):
        columns = _expected_columns(strategy)
        return np.empty(0 if columns == 1 else (0, columns), np.int32)
    if strategy and strategy.packs:
        fits, wanted = array.ndim == 1, "[n] for Packed, one length a sample"
    elif strategy and strategy.resizes:
        fits, wanted = (
            array.ndim == 2 and array.shape[1] == 2,
            "[n, 2] for AspectBuckets, a width and a height for each image",
        )
    else:
        fits, wanted = array.ndim == 1 or (array.ndim == 2 and array.shape[1] > 0), "[n] or [n, columns]"
    if not fits:
        raise ValueError(f"sizes must have shape {wanted}, not {list(array.shape)}")
    if array.ndim == 2 and array.shape[1] > _MOST_COLUMNS:
        raise ValueError(
            f"sizes has shape {list(array.shape)}, and a plan takes at most {_MOST_COLUMNS} columns; give one row for"
            " each sample, which may mean transposing it"
        )
    check_entry_count(len(array))

    least, most = (1, _LONGEST_IMAGE_SIDE) if strategy and strategy.resizes else (0, LARGEST_SIZE)
    if array.dtype.kind == "f":
        _refuse("sizes", array, ~np.isfinite(array) | (array != np.floor(array)), "whole numbers")
    smallest, largest = int(array.min(initial=1)), int(array.max(initial=0))
    if smallest < least:
        _refuse("sizes", array, array < least, "positive" if least else "0 or more, not negative")
    if largest > most:
        _refuse("sizes", array, array > most, f"at most {most:,}")
    return np.array(array, np.int32 if largest < 2**30 else np.int64, order="C")


def checked_repeats(repeats: ArrayLike, samples: int) -> Array:
    array = _numbers("repeats", repeats)
    if array.shape != (samples,):
        raise ValueError(f"repeats must have shape [{samples}], one number a sample, not {list(array.shape)}")
    floats = np.ascontiguousarray(array, np.float64)
    if not 0 <= floats.min(initial=0) <= floats.max(initial=0) < 2**53:
        _refuse("repeats", array, ~np.isfinite(array) | (array < 0), "finite and not negative")
        floats = np.minimum(floats, 2.0**53)
    check_entry_count(int(floats.sum()))
    return floats


def checked_groups(groups: ArrayLike, samples: int, strategy: Strategy) -> Array | None:
    """Each sample's group, numbered from 0; or None if all are of one."""
    array = _numbers("groups", groups)
    if array.shape != (samples,) or (samples and array.dtype.kind == "f"):
        raise ValueError(f"groups must be {samples:,} whole numbers, one a sample, not {quote(groups)}")
    distinct, numbers = np.unique(array, return_inverse=True)
    if len(distinct) > 1 and strategy.packs:
        raise ValueError(f"these samples are of {len(distinct):,} groups that cannot share a batch, which needs Padded")
    return numbers.astype(np.int32) if len(distinct) > 1 else None


def check_entry_count(entries: int) -> None:
    if entries > MOST_ENTRIES:
        raise ValueError(
            f"this epoch would have {entries:,} entries (samples, repeats, pieces and fillers), and a plan holds at "
            f"most {MOST_ENTRIES:,}; plan a part of the data at a time"
        )


def check_total(lengths: Array) -> None:
    if lengths.dtype == np.int64 and lengths.size * int(lengths.max(initial=0)) >= 2**62:
        raise ValueError(f"{len(lengths):,} sizes of up to {lengths.max():,} overflow 64 bits; use a larger unit")


def _numbers(name: str, values: ArrayLike) -> Array:
    try:
        array = np.asarray(values)
    except ValueError:
        raise ValueError(f"{name} must have the same number of columns in every row: {quote(values)}") from None
    if array.dtype.kind == "O" and array.ndim and all(type(value) in (int, float) for value in array.flat):
        array = np.clip(array, -1e300, 1e300).astype(np.float64)  # Python integers beyond 64 bits.
    if array.dtype.kind not in "iuf":
        raise TypeError(f"{name} must be an array or list of numbers, not {quote(values)}")
    return array


def _refuse(name: str, array: Array, wrong: Array, rule: str) -> None:
    if wrong.any():
        first = int(np.unravel_index(wrong.argmax(), wrong.shape)[0])
        others = int(np.count_nonzero(wrong)) - 1
        also = f" (and {count(others, 'more such value')})" if others else ""
        raise ValueError(f"{name} must be {rule}, but sample {first} has {array[first].tolist()}{also}")


def _expected_columns(strategy: Strategy | None) -> int:
    if strategy and strategy.pads:
        return next((len(caps) for caps in (strategy.budget, strategy.max_length) if isinstance(caps, tuple)), 1)
    return 2 if strategy and strategy.resizes else 1
