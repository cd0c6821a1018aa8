"""The SIMD operations that the distance kernels need in addition to those of `sketches.simd`."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from sketches.simd import Vector, intrinsic


def _emit_splat(builder: Any, value: Any, length: int) -> Any:
    index_type = ir.IntType(32)
    first_lane = builder.insert_element(ir.VectorType(value.type, length)(None), value, index_type(0))
    return builder.shuffle_vector(first_lane, first_lane, ir.VectorType(index_type, length)(None))


@intrinsic
def multiply_pairs(_: Any, vector: Any, word: Any) -> Any:
    """Return each int32 lane's dot product with the int32 `word`, reading both as pairs of int16 values."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        # On x86, LLVM compiles this sequence to one pmaddwd instruction.
        length, int32 = vector.length, ir.IntType(32)
        narrow, wide = ir.VectorType(ir.IntType(16), 2 * length), ir.VectorType(int32, 2 * length)
        left, right = (
            builder.sext(builder.bitcast(operand, narrow), wide)
            for operand in (args[0], _emit_splat(builder, args[1], length))
        )
        products = builder.mul(left, right)
        even, odd = (
            builder.shuffle_vector(
                products, products, ir.VectorType(int32, length)(list(range(first, 2 * length, 2)))
            )
            for first in (0, 1)
        )
        return builder.add(even, odd)

    return vector(vector, types.int32), emit


@intrinsic
def convert_to_float(_: Any, vector: Any) -> Any:
    """Return the float32 value of each signed int32 lane."""
    result = Vector(types.float32, vector.length)
    return result(vector), lambda context, builder, _, args: builder.sitofp(
        args[0], context.get_value_type(result)
    )


@intrinsic
def reinterpret_bits(_: Any, value: Any) -> Any:
    """Return the float32 with the bits of an int32, or the reverse. `value` is a scalar or a vector."""
    is_vector = isinstance(value, Vector)
    lane = types.int32 if (value.lane if is_vector else value) == types.float32 else types.float32
    result = Vector(lane, value.length) if is_vector else lane
    return result(value), lambda context, builder, _, args: builder.bitcast(
        args[0], context.get_value_type(result)
    )


@intrinsic
def divide_lanes(_: Any, left: Any, right: Any) -> Any:
    """Return the quotients of two float vectors."""
    return left(left, right), lambda _, builder, __, args: builder.fdiv(*args)


@intrinsic
def select_min(_: Any, left: Any, right: Any) -> Any:
    """Return the smaller of each pair of signed integer lanes."""
    return left(left, right), lambda _, builder, __, args: builder.select(
        builder.icmp_signed("<", *args), *args
    )


@intrinsic
def select_max(_: Any, left: Any, right: Any) -> Any:
    """Return the larger of each pair of signed integer lanes."""
    return left(left, right), lambda _, builder, __, args: builder.select(
        builder.icmp_signed(">", *args), *args
    )


@intrinsic
def clamp_below(_: Any, vector: Any, minimum: Any) -> Any:
    """Raise each signed int32 lane to at least `minimum`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        minimums = _emit_splat(builder, args[1], vector.length)
        return builder.select(builder.icmp_signed(">", args[0], minimums), args[0], minimums)

    return vector(vector, types.int32), emit


@intrinsic
def reduce_min(_: Any, vector: Any) -> Any:
    """Return the smallest signed int32 lane."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        function_type = ir.FunctionType(ir.IntType(32), [args[0].type])
        name = f"llvm.vector.reduce.smin.v{vector.length}i32"
        return builder.call(cgutils.get_or_insert_function(builder.module, function_type, name), args)

    return types.int32(vector), emit
