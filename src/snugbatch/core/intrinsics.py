"""Machine instructions that kernels need and Numba has no name for. None checks bounds, and arrays are contiguous."""

from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from snugbatch.core.types import Array

_WORD = ir.IntType(64)


def _array_at(_: Any, address: Any, length: Any, dtype: Any) -> Any:
    kind = types.Array(dtype.dtype, 1, "C")

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        array = context.make_array(kind)(context, builder)
        size = _WORD(dtype.dtype.bitwidth // 8)
        start = builder.inttoptr(arguments[0], array.data.type)
        context.populate_array(array, data=start, shape=[arguments[1]], strides=[size], itemsize=size, meminfo=None)
        return array._getvalue()

    return kind(types.int64, types.int64, dtype), generate


def _address_of(_: Any, array: Any, index: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.ptrtoint(_item(context, builder, array, *arguments[:2]), _WORD)

    return types.int64(array, types.int64), generate


def _load(_: Any, array: Any, index: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(_item(context, builder, array, *arguments[:2]), align=1)

    return types.uint64(array, types.int64), generate


def _store(_: Any, array: Any, index: Any, bits: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.store(arguments[2], _item(context, builder, array, *arguments[:2]), align=1)

    return types.void(array, types.int64, types.uint64), generate


def _least_of_sixteen(_: Any, array: Any, index: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        sixteen = ir.VectorType(ir.IntType(32), 16)
        kind = ir.FunctionType(sixteen.element, [sixteen])
        least = builder.module.declare_intrinsic("llvm.vector.reduce.smin.v16i32", fnty=kind)
        items = builder.load(_item(context, builder, array, arguments[0], arguments[1], sixteen), align=1)
        return builder.sext(builder.call(least, [items]), _WORD)

    return types.int64(array, types.int64), generate


def _prefetch(_: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        place, word = builder.inttoptr(arguments[0], context.get_value_type(types.voidptr)), ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [place.type, word, word, word])
        for_reading, into_every_level, as_data = word(0), word(3), word(1)
        function = builder.module.declare_intrinsic("llvm.prefetch", [place.type], kind)
        builder.call(function, [place, for_reading, into_every_level, as_data])

    return types.void(types.int64), generate


def _trailing_zeros(_: Any, bits: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.cttz(arguments[0], ir.Constant(ir.IntType(1), 0))

    return types.int64(types.uint64), generate


def _forbid_inlining(_: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.function.attributes.add("noinline")

    return types.void(), generate


def _item(context: Any, builder: Any, array_type: Any, array: Any, index: Any, kind: Any = _WORD) -> Any:
    data = builder.extract_value(array, context.data_model_manager[array_type].get_field_position("data"))
    return builder.bitcast(builder.gep(data, [index]), kind.as_pointer())


#: The array at an address, of a length and a dtype. `numba.carray` would need counted references.
array_at: Callable[[int, int, type], Array] = intrinsic(_array_at)
#: Where `array[index]` lies.
address_of: Callable[[Array, int], int] = intrinsic(_address_of)
#: The eight bytes that start at `array[index]`, as one little-endian number.
load_eight: Callable[[Array, int], np.uint64] = intrinsic(_load)
store_eight: Callable[[Array, int, np.uint64], None] = intrinsic(_store)
#: `min(array[index : index + 16])`, of int32.
least_of_sixteen: Callable[[Array, int], int] = intrinsic(_least_of_sixteen)
#: Start to fetch the 64 bytes at an address, which will be needed soon. No address can make it fail.
prefetch: Callable[[int], None] = intrinsic(_prefetch)
#: 64 if no bit is set.
trailing_zeros: Callable[[np.uint64], int] = intrinsic(_trailing_zeros)
#: Keep the calling subroutine from being inlined.
keep_apart: Callable[[], None] = intrinsic(_forbid_inlining)
