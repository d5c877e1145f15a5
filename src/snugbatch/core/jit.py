"""How hot loops are compiled."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
from numba.core import event

from snugbatch.core.compiling import announce

F = TypeVar("F", bound=Callable[..., Any])


def kernel(function: F) -> F:
    """Compile on first use, release the GIL, and keep the machine code on disk. Kernels check no bounds."""
    try:
        return cast(F, numba.njit(nogil=True, cache=True, error_model="numpy")(function))
    except RuntimeError:  # Neither the install nor the home folder can hold the cache.
        return cast(F, numba.njit(nogil=True, error_model="numpy")(function))


def subroutine(function: F) -> F:
    """A function that only kernels call. It gets no Python entry point, which saves compile time."""
    compile_it = numba.njit(error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True, forceinline=True)
    return cast(F, compile_it(function))


class _CompileListener(event.Listener):  # type: ignore[misc]
    """Numba sends this event only for code that it has not found in its cache."""

    def on_start(self, started: Any) -> None:
        if str(started.data["dispatcher"].py_func.__module__).startswith("snugbatch."):
            announce()

    def on_end(self, ended: Any) -> None:
        pass


event.register("numba:compile", _CompileListener())
