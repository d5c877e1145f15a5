"""How hot loops are compiled. Every use of Numba's private parts is in this file, and none is needed to run."""

import inspect
import pkgutil
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from typing import Any, TypeVar, cast

import numba
import numpy as np
from numba.core import event

from snugbatch.core.compiling import announce
from snugbatch.core.digests import digest_file, digest_json
from snugbatch.core.garbage import collector_paused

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
_NumbaCompiler, _Library = _private("compiler:Compiler"), _private("codegen:JITCodeLibrary")
_LIBRARY_HOOKS = ("_optimize_functions", "_optimize_final_module", "_finalize_final_module")
_CAN_SHORTEN = (
    _NumbaCompiler
    and all(hasattr(_Library, hook) for hook in _LIBRARY_HOOKS)
    and _private("codegen:CPUCodegen._module_pass_manager")
    and hasattr(_KNOWN_OPTIONS, "_nrt")
)
# They look for closures, `with` and array expressions, which no kernel has.
_IDLE_PASSES = {"inline_closure_likes", "inline_inlinables", "nopython_rewrites", "with_lifting"}

# An unsigned index spares Numba's test for a negative one.
u64 = np.uint64
# In a kernel this is Python's int. Widening to it keeps a subroutine from being compiled once for each type.
i64 = cast(Callable[[Any], int], np.int64)


def kernel(function: F) -> F:
    """Compile on first use, release the GIL, and keep the machine code on disk.

    Kernels check no bounds. They cannot allocate either, and so passing an array costs no atomic reference count.
    """
    dispatcher = _compiled(function, nogil=True)
    if _FunctionCache:
        with suppress(RuntimeError):  # Neither the install nor the home folder can hold the cache.
            dispatcher._cache = _KernelCache(function)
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
    pipeline = {"pipeline_class": _Compiler} if _CAN_SHORTEN else {}
    return numba.njit(nogil=nogil, error_model="numpy", **known, **pipeline)(function)


class _Compiler(_NumbaCompiler or object):  # type: ignore[misc]
    """Numba's compiler without the work that no kernel needs, which is half of it."""

    def compile_extra(self, function: Any) -> Any:
        library = _Subroutine if self.state.flags.no_cpython_wrapper else _Kernel
        self.state.library = library(self.state.targetctx.codegen(), function.__qualname__)
        self.state.library.enable_object_caching()
        with collector_paused():
            return super().compile_extra(function)

    def define_pipelines(self) -> Any:
        (pipeline,) = super().define_pipelines()
        pipeline.passes = [step for step in pipeline.passes if step[0].name() not in _IDLE_PASSES]
        pipeline.finalize()
        return [pipeline]


class _Kernel(_Library or object):  # type: ignore[misc]
    """Code that is optimised once, when it is whole. Numba does so three times, and again in each caller."""

    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._codegen._data_layout

    def _optimize_final_module(self) -> None:
        passes = self._codegen._module_pass_manager()
        manager, *builder = passes if isinstance(passes, tuple) else [passes]  # Before 0.62 there is no builder.
        manager.run(self._final_module, *builder)


class _Subroutine(_Kernel):
    """Code that is only ever linked into kernels, so it needs no optimising or machine code of its own."""

    codegen = SimpleNamespace(set_env=lambda *_: None)

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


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
