"""How the tokenizer's kernels are compiled. They spend a few nanoseconds on a word, so these count."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
import numpy as np

from snugbatch.core.jit import cached

F = TypeVar("F", bound=Callable[..., Any])

# An unsigned index spares Numba's test for a negative one.
u64 = np.uint64
# In a kernel this is Python's int. Widening to it keeps a subroutine from being compiled once for each type.
i64 = cast(Callable[[Any], int], np.int64)

# These kernels allocate nothing. Without Numba's runtime, passing an array costs no atomic reference count.
_OPTIONS = {"error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}


def kernel(function: F) -> F:
    return cached(numba.njit(nogil=True, **_OPTIONS)(function), function)


def subroutine(function: F) -> F:
    return cast(F, numba.njit(no_cpython_wrapper=True, forceinline=True, **_OPTIONS)(function))


def tight_loop(function: F) -> F:
    """A subroutine that starts with `keep_apart()`. Inside a large kernel its loop would run out of registers."""
    return cast(F, numba.njit(no_cpython_wrapper=True, forceinline=False, **_OPTIONS)(function))
