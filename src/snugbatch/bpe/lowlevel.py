"""What the tokenizer's kernels need beyond plain Numba. They spend a few nanoseconds on a word, so these count."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
import numpy as np
from llvmlite import ir
from numba.extending import intrinsic

from snugbatch.core.jit import cached
from snugbatch.core.types import Array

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


def frozen(array: Array, dtype: Any) -> Array:
    """A contiguous, read-only view. Numba compiles a kernel anew for each kind of array, so all are made one kind."""
    view = np.ascontiguousarray(array, dtype).view()
    view.flags.writeable = False
    return view


def _address(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    array = context.make_array(signature.args[0])(context, builder, arguments[0])
    return builder.bitcast(builder.gep(array.data, [arguments[1]]), ir.IntType(64).as_pointer())


def _load(_: Any, array: Any, index: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(_address(context, builder, signature, arguments), align=1)

    return numba.uint64(array, numba.int64), generate


def _store(_: Any, array: Any, index: Any, bits: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.store(arguments[2], _address(context, builder, signature, arguments), align=1)

    return numba.void(array, numba.int64, numba.uint64), generate


def _prefetch(_: Any, array: Any, index: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        address, number = _address(context, builder, signature, arguments), ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [address.type, number, number, number])
        hint = builder.module.declare_intrinsic("llvm.prefetch", [address.type], kind)
        builder.call(hint, [address, number(0), number(3), number(1)])  # To read, to keep near, and data.

    return numba.void(array, numba.int64), generate


def _forbid_inlining(_: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.function.attributes.add("noinline")

    return numba.void(), generate


keep_apart: Callable[[], None] = intrinsic(_forbid_inlining)
# The eight bytes that start at `array[index]`, as one little-endian number.
load8: Callable[[Array, int], np.uint64] = intrinsic(_load)
store8: Callable[[Array, int, np.uint64], None] = intrinsic(_store)
# Start to fetch the memory at `array[index]`, which will be needed soon.
prefetch: Callable[[Array, int], None] = intrinsic(_prefetch)
