"""Decorators that compile hot loops with Numba."""

import os
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
import numpy as np
from numba.core import event
from numba.core.compiler_lock import global_compiler_lock

from snugbatch.core.compiling import announce
from snugbatch.core.jit.cache import cache_on_disk

F = TypeVar("F", bound=Callable[..., Any])

# An unsigned index spares Numba's test for a negative one.
u64 = np.uint64
# In a kernel this is Python's int. Widening to it keeps a subroutine from being compiled once for each type.
i64 = cast(Callable[[Any], int], np.int64)


def kernel(function: F) -> F:
    """Compile on first use, release the GIL, and keep the machine code on disk.

    Kernels check no bounds. They cannot allocate either, and so passing an array costs no atomic reference count.
    """
    dispatcher = _jit(function, nogil=True)
    cache_on_disk(dispatcher)
    return cast(F, dispatcher)


def subroutine(function: F) -> F:
    """Compile a function that only kernels may call, and inline it into each."""
    return cast(F, _jit(function, no_cpython_wrapper=True, forceinline=True))


def tight_loop(function: F) -> F:
    """Compile a subroutine that is not inlined, because in a large kernel its loop would run out of registers.

    It must start with `keep_apart()`.
    """
    return cast(F, _jit(function, no_cpython_wrapper=True, forceinline=False))


def _jit(function: Callable[..., Any], **options: bool) -> Any:
    return numba.njit(error_model="numpy", no_cfunc_wrapper=True, _nrt=False, **options)(function)


class _CompileListener(event.Listener):  # type: ignore[misc]
    """Tells the user when one of our kernels is compiled. Loading one from the cache sends no event."""

    def on_start(self, started: Any) -> None:
        if str(started.data["dispatcher"].py_func.__module__).startswith("snugbatch."):
            announce()

    def on_end(self, ended: Any) -> None:
        pass


event.register("numba:compile", _CompileListener())

# A child forked while another thread compiles would inherit this lock, with no thread left to release it.
os.register_at_fork(
    before=global_compiler_lock.acquire,
    after_in_parent=global_compiler_lock.release,
    after_in_child=global_compiler_lock.release,
)
