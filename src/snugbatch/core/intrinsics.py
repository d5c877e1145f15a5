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


def _unpack_six(_: Any, source: Any, start: Any, out: Any, at: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        sixteen, eight = ir.VectorType(ir.IntType(8), 16), ir.VectorType(ir.IntType(32), 8)
        packed = builder.load(_item(context, builder, source, arguments[0], arguments[1], sixteen), align=1)
        picks = ir.VectorType(ir.IntType(32), 32)(
            [(20 * lane // 8 + byte) % 16 for lane in range(8) for byte in range(4)]
        )
        lanes = builder.bitcast(builder.shuffle_vector(packed, packed, picks), eight)
        numbers = builder.and_(builder.lshr(lanes, eight([0, 4] * 4)), eight([0xFFFFF] * 8))
        builder.store(numbers, _item(context, builder, out, arguments[2], arguments[3], eight), align=1)

    return types.void(source, types.int64, out, types.int64), generate


def _least_of_sixteen(_: Any, array: Any, index: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        sixteen = ir.VectorType(ir.IntType(32), 16)
        kind = ir.FunctionType(sixteen.element, [sixteen])
        least = builder.module.declare_intrinsic("llvm.vector.reduce.smin.v16i32", fnty=kind)
        items = builder.load(_item(context, builder, array, arguments[0], arguments[1], sixteen), align=1)
        return builder.sext(builder.call(least, [items]), _WORD)

    return types.int64(array, types.int64), generate


def _character_starts(_: Any, array: Any, index: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        line = ir.VectorType(ir.IntType(8), 64)
        items = builder.load(_item(context, builder, array, arguments[0], arguments[1], line), align=1)
        return builder.bitcast(builder.icmp_signed(">", items, line([-0x41] * 64)), _WORD)

    return types.uint64(array, types.int64), generate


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
#: Six numbers of 20 bits from `source[start]` on, as int32 from `out[at]` on. Two more items are overwritten.
unpack_six: Callable[[Array, int, Array, int], None] = intrinsic(_unpack_six)
#: `min(array[index : index + 16])`, of int32.
least_of_sixteen: Callable[[Array, int], int] = intrinsic(_least_of_sixteen)
#: A bit for each of the 64 bytes from `array[index]` on, set unless the byte continues a character of UTF-8.
character_starts: Callable[[Array, int], np.uint64] = intrinsic(_character_starts)
#: Start to fetch the 64 bytes at an address, which will be needed soon. No address can make it fail.
prefetch: Callable[[int], None] = intrinsic(_prefetch)
#: 64 if no bit is set.
trailing_zeros: Callable[[np.uint64], int] = intrinsic(_trailing_zeros)
#: Keep the calling subroutine from being inlined.
keep_apart: Callable[[], None] = intrinsic(_forbid_inlining)
