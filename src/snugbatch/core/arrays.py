"""Arrays as stores and kernels want them."""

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
