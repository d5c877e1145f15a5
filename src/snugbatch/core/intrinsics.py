"""Machine instructions that kernels need and Numba has no name for. None checks bounds."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic


@intrinsic  # type: ignore[untyped-decorator]
def pointer(_context: Any, _address: Any) -> Any:
    """`pointer(address)`, for `numba.carray`."""

    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(types.voidptr))

    return types.voidptr(types.int64), generate


@intrinsic  # type: ignore[untyped-decorator]
def load_eight(_context: Any, data: Any, _position: Any) -> Any:
    """`load_eight(data, position)`: eight bytes of a contiguous uint8 array as a little-endian uint64."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        start = context.make_array(signature.args[0])(context, builder, arguments[0]).data
        return builder.load(builder.bitcast(builder.gep(start, [arguments[1]]), ir.IntType(64).as_pointer()), align=1)

    return types.uint64(data, types.int64), generate


@intrinsic  # type: ignore[untyped-decorator]
def prefetch(_context: Any, _address: Any) -> Any:
    """`prefetch(address)` starts to load those 64 bytes into the cache. No address can make it fail."""

    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        place, word = builder.inttoptr(arguments[0], context.get_value_type(types.voidptr)), ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [place.type, word, word, word])
        for_reading, into_every_level, as_data = word(0), word(3), word(1)
        function = builder.module.declare_intrinsic("llvm.prefetch", [place.type], kind)
        builder.call(function, [place, for_reading, into_every_level, as_data])
        return context.get_dummy_value()

    return types.none(types.int64), generate


@intrinsic  # type: ignore[untyped-decorator]
def trailing_zeros(_context: Any, _bits: Any) -> Any:
    """`trailing_zeros(bits)` of a uint64: 64 if no bit is set."""

    def generate(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return builder.cttz(arguments[0], ir.Constant(ir.IntType(1), 0))

    return types.int64(types.uint64), generate
