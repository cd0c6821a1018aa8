"""Short SIMD vectors for kernels, with the usual operators applied to each lane.

The sketch's inner loops run over 4 or 16 values, too few for the compiler to vectorize well. LLVM maps these
vectors to the available instructions. Every operation is exact or plain IEEE, so results are identical on all
processors. Integer lanes are unsigned and wrap around. No function checks bounds.
"""

import operator
from typing import Any

from llvmlite import ir
from numba import extending, types
from numba.core import cgutils

# numba calls each intrinsic with types, and the function that it returns with LLVM values.
intrinsic: Any = extending.intrinsic(prefer_literal=True)


class Vector(types.Type):
    """The numba type of `length` values of the type `lane`."""

    def __init__(self, lane: Any, length: int) -> None:
        self.lane, self.length = lane, length
        super().__init__(f"Vector({lane}, {length})")


@extending.register_model(Vector)
class _VectorModel(extending.models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        lane = manager.lookup(vector.lane).get_value_type()
        super().__init__(manager, vector, ir.VectorType(lane, vector.length))


def _emit_address(context: Any, builder: Any, signature: Any, args: Any, vector: Vector) -> Any:
    data = context.make_array(signature.args[0])(context, builder, args[0]).data
    offset = context.cast(builder, args[1], signature.args[1], types.intp)
    return builder.bitcast(builder.gep(data, [offset]), context.get_value_type(vector).as_pointer())


def _emit_broadcast(context: Any, builder: Any, value: Any, value_type: Any, vector: Vector) -> Any:
    if isinstance(value_type, Vector):
        return value
    empty, first = ir.Constant(context.get_value_type(vector), None), ir.IntType(32)(0)
    first_lane = builder.insert_element(empty, context.cast(builder, value, value_type, vector.lane), first)
    return builder.shuffle_vector(
        first_lane, empty, ir.Constant(ir.VectorType(first.type, vector.length), None)
    )


@intrinsic
def load_vector(_: Any, array: Any, offset: Any, length: Any) -> Any:
    """Load `length` values from a contiguous array, starting at a flat `offset`."""
    if not isinstance(length, types.IntegerLiteral):
        return None
    vector = Vector(array.dtype, length.literal_value)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(_emit_address(context, builder, signature, args, vector), align=1)

    return vector(array, offset, length), emit


@intrinsic
def store_vector(_: Any, array: Any, offset: Any, vector: Any) -> Any:
    """Store `vector` in a contiguous array, starting at a flat `offset`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store(args[2], _emit_address(context, builder, signature, args, vector), align=1)

    return types.none(array, offset, vector), emit


@intrinsic
def prefetch_address(_: Any, array: Any, offset: Any) -> Any:
    """Prefetch the cache line at a flat `offset` for writing. An invalid address causes no fault."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        address, number = (
            _emit_address(context, builder, signature, args, Vector(types.uint8, 1)),
            ir.IntType(32),
        )
        value_type = ir.FunctionType(ir.VoidType(), [address.type, number, number, number])
        function = cgutils.get_or_insert_function(builder.module, value_type, "llvm.prefetch.p0")
        builder.call(function, [address, number(1), number(3), number(1)])

    return types.none(array, offset), emit


@intrinsic
def get_low_bits(_: Any, vector: Any) -> Any:
    """Return the low 32 bits of each lane's binary representation, padded with zeros if it is narrower."""
    result = Vector(types.uint32, vector.length)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        bits = builder.bitcast(args[0], ir.VectorType(ir.IntType(vector.lane.bitwidth), vector.length))
        convert = builder.zext if vector.lane.bitwidth < 32 else builder.trunc
        return convert(bits, context.get_value_type(result))

    return result(vector), emit


@intrinsic
def multiply_low_bits(_: Any, vector: Any, factor: Any) -> Any:
    """Return integer lanes of the same width, whose low 32 bits are `get_low_bits(vector) * factor`.

    The high half of a 64-bit lane is unspecified. Multiplying it too is cheaper than the shuffles that remove it.
    """
    result = Vector(types.Integer.from_bitwidth(vector.lane.bitwidth, signed=False), vector.length)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        halves = Vector(types.uint32, vector.length * vector.lane.bitwidth // 32)
        bits = builder.bitcast(args[0], context.get_value_type(halves))
        product = builder.mul(bits, _emit_broadcast(context, builder, args[1], factor, halves))
        return builder.bitcast(product, context.get_value_type(result))

    return result(vector, factor), emit


@intrinsic
def select_below(_: Any, left: Any, right: Any, value: Any) -> Any:
    """Return `value` in the lanes where `left` < `right`, and 0 in the others."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        a, b, c = (
            _emit_broadcast(context, builder, *pair, left) for pair in zip(args, signature.args, strict=True)
        )
        return builder.select(builder.icmp_unsigned("<", a, b), c, ir.Constant(c.type, None))

    return left(left, right, value), emit


@intrinsic
def unpack_bits(_: Any, word: Any) -> Any:
    """Return 64 uint8 lanes, of which lane i is bit i of the uint64 `word`."""
    result = Vector(types.uint8, 64)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        bits = builder.bitcast(args[0], ir.VectorType(ir.IntType(1), 64))
        return builder.zext(bits, context.get_value_type(result))

    return result(word), emit


@intrinsic
def multiply_add(_: Any, vector: Any, factor: Any, addend: Any) -> Any:
    """Return `vector * factor + addend` for a scalar `factor`. The product must be exact, as it may be fused."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        factors = _emit_broadcast(context, builder, args[1], factor, vector)
        return builder.fadd(builder.fmul(args[0], factors, flags=["contract"]), args[2], flags=["contract"])

    return vector(vector, factor, addend), emit


@intrinsic
def multiply_high(_: Any, left: Any, right: Any) -> Any:
    """Return the upper half of the double-width product of two vectors, or of two unsigned integers."""
    is_vector = isinstance(left, Vector)
    bits = (left.lane if is_vector else left).bitwidth

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        a, b = args[0], _emit_broadcast(context, builder, args[1], right, left) if is_vector else args[1]
        wide = ir.VectorType(ir.IntType(2 * bits), left.length) if is_vector else ir.IntType(2 * bits)
        product = builder.mul(builder.zext(a, wide), builder.zext(b, wide))
        return builder.trunc(builder.lshr(product, wide([bits] * left.length if is_vector else bits)), a.type)

    return left(left, right), emit


def _define_operator(symbol: Any, on_integers: str, on_floats: str = "") -> None:
    @extending.type_callable(symbol)
    def infer_type(context: Any) -> Any:
        return lambda left, right: next((x for x in (left, right) if isinstance(x, Vector)), None)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vector = signature.return_type
        operands = (
            _emit_broadcast(context, builder, *pair, vector)
            for pair in zip(args, signature.args, strict=True)
        )
        return getattr(builder, on_floats if isinstance(vector.lane, types.Float) else on_integers)(*operands)

    for operand_types in ((Vector, Vector), (Vector, types.Number), (types.Number, Vector)):
        extending.lower_builtin(symbol, *operand_types)(emit)


_define_operator(operator.add, "add", "fadd")
_define_operator(operator.mul, "mul", "fmul")
_define_operator(operator.sub, "sub")
_define_operator(operator.and_, "and_")
_define_operator(operator.xor, "xor")
_define_operator(operator.rshift, "lshr")
