"""How hot loops are compiled."""

import threading
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
import numpy as np
from numba.core import event

from snugbatch.core.compiling import announce
from snugbatch.core.jit.cache import keep_on_disk
from snugbatch.core.jit.compiler import CAN_SHORTEN, ShortCompiler
from snugbatch.core.jit.private import private

F = TypeVar("F", bound=Callable[..., Any])

#: Held by whichever thread is compiling.
compiler_lock = private("compiler_lock:global_compiler_lock") or threading.RLock()
_KNOWN_OPTIONS = private("cpu:CPUTargetOptions")

# An unsigned index spares Numba's test for a negative one.
u64 = np.uint64
# In a kernel this is Python's int. Widening to it keeps a subroutine from being compiled once for each type.
i64 = cast(Callable[[Any], int], np.int64)


def kernel(function: F) -> F:
    """Compile on first use, release the GIL, and keep the machine code on disk.

    Kernels check no bounds. They cannot allocate either, and so passing an array costs no atomic reference count.
    """
    dispatcher = _compiled(function, nogil=True)
    keep_on_disk(dispatcher)
    return cast(F, dispatcher)


def subroutine(function: F) -> F:
    """A function that only kernels may call: it is compiled as a part of each."""
    return cast(F, _compiled(function, no_cpython_wrapper=True, forceinline=True))


def tight_loop(function: F) -> F:
    """A subroutine that starts with `keep_apart()`. Inside a large kernel its loop would run out of registers."""
    return cast(F, _compiled(function, no_cpython_wrapper=True, forceinline=False))


def _compiled(function: Callable[..., Any], *, nogil: bool = False, **tuning: bool) -> Any:
    """`tuning` changes only the speed, so an option that this release of Numba lacks is left out."""
    tuning |= {"no_cfunc_wrapper": True, "_nrt": False}
    known = {name: value for name, value in tuning.items() if hasattr(_KNOWN_OPTIONS, name)}
    pipeline = {"pipeline_class": ShortCompiler} if CAN_SHORTEN else {}
    return numba.njit(nogil=nogil, error_model="numpy", **known, **pipeline)(function)


class _CompileListener(event.Listener):  # type: ignore[misc]
    """Numba sends this event only for code that it has not found in its cache."""

    def on_start(self, started: Any) -> None:
        if str(started.data["dispatcher"].py_func.__module__).startswith("snugbatch."):
            announce()

    def on_end(self, ended: Any) -> None:
        pass


event.register("numba:compile", _CompileListener())
