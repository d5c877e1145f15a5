"""How hot loops are compiled. Every use of Numba's private parts is in this file, and none is needed to run."""

import inspect
import pkgutil
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
import numpy as np
from numba.core import event

from snugbatch.core.compiling import announce
from snugbatch.core.digests import digest_file, digest_json

F = TypeVar("F", bound=Callable[..., Any])


def _private(name: str) -> Any:
    """A part of `numba.core`, or None in a release that has moved it."""
    with suppress(ImportError, AttributeError):
        return pkgutil.resolve_name(f"numba.core.{name}")
    return None


#: Held by whichever thread is compiling.
compiler_lock = _private("compiler_lock:global_compiler_lock") or threading.RLock()
_RUNTIME = _private("runtime:rtsys")
_KNOWN_OPTIONS = _private("cpu:CPUTargetOptions")
# Without `_index_key` an upgrade could run stale machine code, so kernels are then compiled in each run instead.
_FunctionCache = _private("caching:FunctionCache._index_key") and _private("caching:FunctionCache")


def kernel(function: F, *, allocates: bool = True) -> F:
    """Compile on first use, release the GIL, and keep the machine code on disk. Kernels check no bounds.

    In one that `allocates` nothing, passing an array costs no atomic reference count.
    """
    dispatcher = _compiled(function, allocates, nogil=True)
    if _FunctionCache:
        with suppress(RuntimeError):  # Neither the install nor the home folder can hold the cache.
            dispatcher._cache = _KernelCache(function)
    return cast(F, dispatcher)


def subroutine(function: F, *, allocates: bool = True, inline: bool = True) -> F:
    """A function that only kernels call. It gets no Python entry point, which saves compile time."""
    return cast(F, _compiled(function, allocates, no_cpython_wrapper=True, forceinline=inline))


def _compiled(function: Callable[..., Any], allocates: bool, *, nogil: bool = False, **tuning: bool) -> Any:
    """`tuning` changes only the speed, so an option that this release of Numba lacks is left out."""
    tuning["no_cfunc_wrapper"] = True
    if not allocates:  # Otherwise a subroutine does as its caller.
        tuning["_nrt"] = False
    known = {name: value for name, value in tuning.items() if hasattr(_KNOWN_OPTIONS, name)}
    return numba.njit(nogil=nogil, error_model="numpy", **known)(function)


class _KernelCache(_FunctionCache or object):  # type: ignore[misc]
    """As `cache=True` gives, but quicker to load, never stale, and no obstacle when it is damaged or full."""

    def __init__(self, function: Any) -> None:
        super().__init__(function)
        self._function = function

    def load_overload(self, signature: Any, target_context: Any) -> Any:
        # Numba sets up its whole compiler, SciPy included, before it looks in the cache. That is half of a short run.
        # Finished machine code needs only the runtime, and on a miss the compiler sets itself up.
        with suppress(Exception):
            _RUNTIME.initialize(target_context)
            return self._load_overload(signature, target_context)
        try:
            return super().load_overload(signature, target_context)
        except Exception:  # noqa: BLE001 - A damaged file can fail in any way.
            self._forget()
            return None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        try:
            super().save_overload(signature, compiled)
        except Exception:  # noqa: BLE001 - a full disk, or a damaged index that is not ours to remove
            self._forget()  # The index is written first, and may now point at the code of an earlier version.

    def _forget(self) -> None:
        stem = Path(self._function.__code__.co_filename).stem
        with suppress(OSError):
            for index in Path(self.cache_path).glob(f"{stem}.{self._function.__qualname__}-*.nbi"):
                index.unlink()

    def _index_key(self, signature: Any, codegen: Any) -> Any:
        """Numba notices an edit to the kernel's own file only, and an upgrade leaves the old cache in place."""
        return (*super()._index_key(signature, codegen), digest_json(sorted(_borrowed(self._function))))


@cache
def _borrowed(function: Any) -> frozenset[str]:
    """All that is compiled into `function` beside its own code: constants, and the files of its subroutines."""
    found = set()
    for name in function.__code__.co_names:
        value = function.__globals__.get(name)
        if isinstance(value, int | float | np.generic):
            found.add(f"{name} = {value!r}")
        elif inspect.isfunction(inner := getattr(value, "__wrapped__", None)):  # a subroutine or an intrinsic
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
