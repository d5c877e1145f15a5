"""How hot loops are compiled."""

from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
import numpy as np
from numba.core import caching, event
from numba.core.dispatcher import Dispatcher
from numba.core.runtime import rtsys
from numba.extending import _Intrinsic

from snugbatch.core.compiling import announce
from snugbatch.core.digests import digest_file, digest_json

F = TypeVar("F", bound=Callable[..., Any])


def kernel(function: F) -> F:
    """Compile on first use, release the GIL, and keep the machine code on disk. Kernels check no bounds."""
    return cached(numba.njit(nogil=True, error_model="numpy")(function), function)


def cached(dispatcher: Any, function: F) -> F:
    """The compiled `function`, as if it had been given `cache=True`."""
    with suppress(RuntimeError):  # Neither the install nor the home folder can hold the cache.
        dispatcher._cache = _QuickCache(function)
    return cast(F, dispatcher)


def subroutine(function: F) -> F:
    """A function that only kernels call. It gets no Python entry point, which saves compile time."""
    compile_it = numba.njit(error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True, forceinline=True)
    return cast(F, compile_it(function))


class _QuickCache(caching.FunctionCache):  # type: ignore[misc]
    """Numba sets up its whole compiler, SciPy included, before it looks in the cache. That is half of a short run.

    Finished machine code needs only the runtime, and on a miss the compiler sets itself up.
    """

    def load_overload(self, signature: Any, target_context: Any) -> Any:
        with suppress(AttributeError, OSError):  # On any surprise, Numba's own way decides.
            rtsys.initialize(target_context)
            return self._load_overload(signature, target_context)
        return super().load_overload(signature, target_context)

    def _index_key(self, signature: Any, codegen: Any) -> Any:
        """Numba notices an edit to the kernel's own file only, and an upgrade leaves the old cache in place."""
        return (*super()._index_key(signature, codegen), digest_json(sorted(_borrowed(self._py_func))))


@cache
def _borrowed(function: Any) -> frozenset[str]:
    """All that is compiled into `function` beside its own code: constants, and the files of its subroutines."""
    found = set()
    for name in function.__code__.co_names:
        value = function.__globals__.get(name)
        if isinstance(value, int | float | np.generic):
            found.add(f"{name} = {value!r}")
        elif isinstance(value, Dispatcher | _Intrinsic):
            inner = value.py_func if isinstance(value, Dispatcher) else value._defn
            found |= {_source_digest(inner.__code__.co_filename), *_borrowed(inner)}
    return frozenset(found)


@cache
def _source_digest(filename: str) -> str:
    return digest_file(Path(filename))


class _CompileListener(event.Listener):  # type: ignore[misc]
    """Numba sends this event only for code that it has not found in its cache."""

    def on_start(self, started: Any) -> None:
        if str(started.data["dispatcher"].py_func.__module__).startswith("snugbatch."):
            announce()

    def on_end(self, ended: Any) -> None:
        pass


event.register("numba:compile", _CompileListener())
