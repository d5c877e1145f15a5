"""Keeping kernels' machine code on disk."""

import inspect
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from snugbatch.core.digests import digest_file, digest_json
from snugbatch.core.jit.private import private

_RUNTIME = private("runtime:rtsys")
# Without `_index_key` an upgrade could run stale machine code, so kernels are then compiled in each run instead.
_FunctionCache = private("caching:FunctionCache._index_key") and private("caching:FunctionCache")


def keep_on_disk(dispatcher: Any) -> None:
    if _FunctionCache:
        with suppress(RuntimeError):  # Neither the install nor the home folder can hold the cache.
            dispatcher._cache = _KernelCache(dispatcher.py_func)
    # Before it looks in the cache, Numba imports every package that extends it, such as Awkward. No kernel uses one.
    dispatcher._compilation_chain_init_hook = lambda: None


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
