"""How the tokenizer's kernels are compiled. They spend a few nanoseconds on a word, so these count."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numpy as np

from snugbatch.core import jit

F = TypeVar("F", bound=Callable[..., Any])

# An unsigned index spares Numba's test for a negative one.
u64 = np.uint64
# In a kernel this is Python's int. Widening to it keeps a subroutine from being compiled once for each type.
i64 = cast(Callable[[Any], int], np.int64)


def kernel(function: F) -> F:
    return jit.kernel(function, allocates=False)


def subroutine(function: F) -> F:
    return jit.subroutine(function, allocates=False)


def tight_loop(function: F) -> F:
    """A subroutine that starts with `keep_apart()`. Inside a large kernel its loop would run out of registers."""
    return jit.subroutine(function, allocates=False, inline=False)
