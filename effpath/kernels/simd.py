"""Vector instructions for numba, on blocks of 32 floats.

LLVM does not vectorise float maxima or short loops by itself. Written out, they compile to whatever the
processor has, and sums are taken in one fixed order on every processor. Offsets are not bounds-checked.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

BLOCK = 32
_INT = ir.IntType(32)


def _address(context: Any, builder: Any, array_type: Any, array: Any, offset: Any) -> Any:
    data = context.make_array(array_type)(context, builder, array).data
    vector = ir.VectorType(context.get_data_type(array_type.dtype), BLOCK)
    return builder.bitcast(builder.gep(data, [offset]), vector.as_pointer())


def _load(context: Any, builder: Any, array_type: Any, array: Any, offset: Any) -> Any:
    return builder.load(_address(context, builder, array_type, array, offset), align=4)


def _lanes(builder: Any, vector: Any, lanes: list[int]) -> Any:
    return builder.shuffle_vector(vector, vector, ir.Constant(ir.VectorType(_INT, len(lanes)), lanes))


def _splat(builder: Any, scalar: Any) -> Any:
    one = builder.insert_element(ir.Constant(ir.VectorType(scalar.type, 1), None), scalar, _INT(0))
    return _lanes(builder, one, [0] * BLOCK)


def _fold(builder: Any, vector: Any, combine: Callable[[Any, Any], Any]) -> Any:
    while (half := vector.type.count // 2) >= 1:
        low, high = list(range(half)), list(range(half, 2 * half))
        vector = combine(_lanes(builder, vector, low), _lanes(builder, vector, high))
    return builder.extract_element(vector, _INT(0))


def _largest(builder: Any, vector: Any) -> Any:
    return _fold(builder, vector, lambda a, b: builder.select(builder.fcmp_ordered(">", a, b), a, b))


@intrinsic
def multiply_block(_: Any, x: Any, at: Any, w: Any, w_at: Any, sign: Any, out: Any) -> Any:
    """Set the block of ``out`` at ``at`` to ``x * w * sign``. Give its float64 sum and its maximum."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        left, right = _load(context, builder, x, *args[:2]), _load(context, builder, w, *args[2:4])
        product = builder.fmul(builder.fmul(left, right), _splat(builder, args[4]))
        builder.store(product, _address(context, builder, out, args[5], args[1]), align=4)
        wide = builder.fpext(product, ir.VectorType(ir.DoubleType(), BLOCK))
        results = [_fold(builder, wide, builder.fadd), _largest(builder, product)]
        return context.make_tuple(builder, signature.return_type, results)

    return types.Tuple([types.float64, x.dtype])(x, types.intp, w, types.intp, x.dtype, out), generate


@intrinsic
def block_max(_: Any, array: Any, at: Any) -> Any:
    """The maximum of one block."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _largest(builder, _load(context, builder, array, *args))

    return array.dtype(array, types.intp), generate


def _comparison(operator: str) -> Any:
    def compare(_: Any, array: Any, at: Any, value: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            block = _load(context, builder, array, *args[:2])
            flags = builder.fcmp_ordered(operator, block, _splat(builder, args[2]))
            return builder.zext(builder.bitcast(flags, _INT), ir.IntType(64))

        return types.int64(array, types.intp, array.dtype), generate

    return intrinsic(compare)


block_equal = _comparison("==")
"""One bit for each element of a block that equals a value."""
block_above = _comparison(">")
"""One bit for each element of a block that is above a value."""


@intrinsic
def lowest_bit(_: Any, word: Any) -> Any:
    """The position of the lowest set bit."""
    return types.int64(types.int64), lambda context, builder, _, args: builder.cttz(args[0], ir.IntType(1)(0))


@intrinsic
def bit_count(_: Any, word: Any) -> Any:
    """The number of set bits."""
    return types.int64(types.int64), lambda context, builder, _, args: builder.ctpop(args[0])
