"""Keeping kernels' machine code on disk."""

import inspect
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from numba.core.caching import FunctionCache
from numba.core.runtime import rtsys

from snugbatch.core.digests import digest_file, digest_json


def cache_on_disk(dispatcher: Any) -> None:
    """Give a kernel its cache, unless neither the install nor the home folder can hold one."""
    with suppress(RuntimeError):
        dispatcher._cache = _KernelCache(dispatcher.py_func)


class _KernelCache(FunctionCache):  # type: ignore[misc]
    """The cache of `cache=True`, but quicker to load, never stale, and harmless when it is damaged or full."""

    def __init__(self, function: Any) -> None:
        super().__init__(function)
        self._function = function

    def load_overload(self, signature: Any, target_context: Any) -> Any:
        # Numba would first set up its whole compiler, which is half of a short run. Cached code needs only the runtime.
        rtsys.initialize(target_context)
        try:
            return self._load_overload(self._key(signature), target_context)
        except Exception:  # noqa: BLE001 - A damaged file can fail in any way.
            self._delete_index()
            return None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        try:
            super().save_overload(self._key(signature), compiled)
        except Exception:  # noqa: BLE001 - a full disk, or a damaged index that is not ours to remove
            self._delete_index()  # It is written first, and may now point at the code of an earlier version.

    def _key(self, signature: Any) -> tuple[Any, str]:
        """Add the kernel's dependencies to the key, since Numba notices edits to the kernel's own file only."""
        return signature, digest_json(sorted(_dependencies(self._function)))

    def _delete_index(self) -> None:
        stem = Path(self._function.__code__.co_filename).stem
        with suppress(OSError):
            for index in Path(self.cache_path).glob(f"{stem}.{self._function.__qualname__}-*.nbi"):
                index.unlink()


@cache
def _dependencies(function: Any) -> frozenset[str]:
    """List what is compiled into `function` besides its own code: constants, and digests of its subroutines' files."""
    found = set()
    for name in function.__code__.co_names:
        value = function.__globals__.get(name)
        if isinstance(value, int | float | np.generic):
            found.add(f"{name} = {value!r}")
        elif inspect.isfunction(inner := getattr(value, "__wrapped__", None)):  # a subroutine or an intrinsic
            found |= {_source_digest(inner.__code__.co_filename), *_dependencies(inner)}
    return frozenset(found)


@cache
def _source_digest(filename: str) -> str:
    return digest_file(Path(filename))
