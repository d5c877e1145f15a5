"""Arrays as stores, kernels and batches want them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from snugbatch.core.types import Array


def frozen(array: Array, dtype: DTypeLike | None = None) -> Array:
    """A contiguous, read-only view: safe to share, and one kind of array for Numba, which compiles for each kind."""
    view = np.ascontiguousarray(array, dtype).view()
    view.flags.writeable = False
    return view


def narrowest(counts: Array) -> Array:
    """Numbers from 0 up, in the smallest type that holds them."""
    return counts.astype(np.min_scalar_type(int(counts.max(initial=0))))


def stack_padded(arrays: Sequence[Array], length: int, *, axis: int, dtype: Any = None) -> Array:
    """`[B, ...]`, with zeros up to `length` along each array's `axis`. No byte is written twice."""
    if not arrays:
        return np.empty((0, length), dtype)
    shape, axis = list(arrays[0].shape), axis % arrays[0].ndim
    shape[axis] = length
    block = np.empty((len(arrays), *shape), dtype or np.result_type(*{array.dtype for array in arrays}))
    for row, array in zip(block.swapaxes(1, axis + 1), arrays, strict=True):
        filled = array.shape[axis]
        row[:filled], row[filled:] = array.swapaxes(0, axis), 0
    return block
