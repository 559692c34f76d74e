"""Vector instructions for numba, on blocks of 32 floats.

LLVM does not vectorise float maxima or short loops by itself. Written out, they compile to whatever the
processor has, and sums are taken in one fixed order on every processor. Offsets are not bounds-checked.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

BLOCK = 32
RUN = 8
"""How many neighbouring taps of a window are copied at once."""
_INT = ir.IntType(32)


def _address(context: Any, builder: Any, array_type: Any, array: Any, offset: Any, lanes: int = BLOCK) -> Any:
    data = context.make_array(array_type)(context, builder, array).data
    vector = ir.VectorType(context.get_data_type(array_type.dtype), lanes)
    return builder.bitcast(builder.gep(data, [offset]), vector.as_pointer())


def _load(context: Any, builder: Any, array_type: Any, array: Any, offset: Any) -> Any:
    return builder.load(_address(context, builder, array_type, array, offset), align=4)


def _lanes(builder: Any, vector: Any, lanes: list[int]) -> Any:
    return builder.shuffle_vector(vector, vector, ir.Constant(ir.VectorType(_INT, len(lanes)), lanes))


def _splat(builder: Any, scalar: Any) -> Any:
    one = builder.insert_element(ir.Constant(ir.VectorType(scalar.type, 1), None), scalar, _INT(0))
    return _lanes(builder, one, [0] * BLOCK)


def _fold(builder: Any, vector: Any, combine: Callable[[Any, Any], Any], lanes: int = 1) -> Any:
    while (half := vector.type.count // 2) >= lanes:
        low, high = list(range(half)), list(range(half, 2 * half))
        vector = combine(_lanes(builder, vector, low), _lanes(builder, vector, high))
    return vector if lanes > 1 else builder.extract_element(vector, _INT(0))


def _largest(builder: Any, vector: Any) -> Any:
    """The maximum if it is positive, and else some element. Positive floats order as integers, which is faster."""
    element = vector.type.element
    integer = ir.IntType(64 if isinstance(element, ir.DoubleType) else 32)
    bits = builder.bitcast(vector, ir.VectorType(integer, vector.type.count))
    largest = _fold(builder, bits, lambda a, b: builder.select(builder.icmp_signed(">", a, b), a, b))
    return builder.bitcast(largest, element)


@intrinsic
def multiply_row(_: Any, x: Any, weights: Any, at: Any, ahead: Any, sign: Any, out: Any, tops: Any) -> Any:
    """Set ``out`` to ``x * weights[at:] * sign``, and ``tops`` to its blocks' maxima. Give its float64 sum.

    Meanwhile the weights from ``ahead`` on are fetched into the cache.
    """

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        x_, weights_, at_, ahead_, sign_, out_, tops_ = args
        length = context.make_array(out)(context, builder, out_).nitems
        maxima = context.make_array(tops)(context, builder, tops_).data
        signs, sums = _splat(builder, sign_), ir.VectorType(ir.DoubleType(), 8)
        total = cgutils.alloca_once_value(builder, ir.Constant(sums, None))
        with cgutils.for_range(builder, builder.udiv(length, length.type(BLOCK))) as loop:
            k = builder.mul(loop.index, length.type(BLOCK))
            row = _load(context, builder, weights, weights_, builder.add(at_, k))
            product = builder.fmul(builder.fmul(_load(context, builder, x, x_, k), row), signs)
            builder.store(product, _address(context, builder, out, out_, k), align=4)
            builder.store(_largest(builder, product), builder.gep(maxima, [loop.index]))
            wide = builder.fpext(product, ir.VectorType(ir.DoubleType(), BLOCK))
            builder.store(builder.fadd(builder.load(total), _fold(builder, wide, builder.fadd, 8)), total)
            for half in (k, builder.add(k, k.type(BLOCK // 2))):
                _prefetch(builder, _address(context, builder, weights, weights_, builder.add(ahead_, half)))
        return _fold(builder, builder.load(total), builder.fadd)

    return types.float64(x, weights, types.intp, types.intp, x.dtype, out, tops), generate


def _prefetch(builder: Any, address: Any) -> None:
    kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, _INT, _INT, _INT])
    function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
    builder.call(function, [builder.bitcast(address, cgutils.voidptr_t), _INT(0), _INT(2), _INT(1)])


@intrinsic
def copy_run(_: Any, target: Any, to: Any, source: Any, at: Any, wanted: Any) -> Any:
    """Set ``RUN`` elements of ``target`` to those of ``source`` whose bit is ``wanted``, and the others to 0."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        target_, to_, source_, at_, wanted_ = args
        address = _address(context, builder, source, source_, at_, RUN)
        vector = ir.VectorType(context.get_data_type(source.dtype), RUN)
        mask = builder.bitcast(builder.trunc(wanted_, ir.IntType(RUN)), ir.VectorType(ir.IntType(1), RUN))
        kind = ir.FunctionType(vector, [address.type, _INT, mask.type, vector])
        name = f"llvm.masked.load.v{RUN}f{source.dtype.bitwidth}.p0"
        load = cgutils.get_or_insert_function(builder.module, kind, name)
        run = builder.call(load, [address, _INT(4), mask, ir.Constant(vector, None)])
        builder.store(run, _address(context, builder, target, target_, to_, RUN), align=4)

    return types.void(target, types.intp, source, types.intp, types.int64), generate


@intrinsic
def block_max(_: Any, array: Any, at: Any) -> Any:
    """The maximum of one block."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _largest(builder, _load(context, builder, array, *args))

    return array.dtype(array, types.intp), generate


@intrinsic
def block_set(_: Any, array: Any, at: Any, lane: Any, value: Any) -> Any:
    """Set one element of a block, and give the maximum of the others and 0.

    The block is stored whole, since a vector load that follows a scalar store has to wait for the cache.
    """

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        array_, at_, lane_, value_ = args
        block = _load(context, builder, array, array_, at_)
        bit = builder.shl(_INT(1), builder.trunc(lane_, _INT))
        here = builder.bitcast(bit, ir.VectorType(ir.IntType(1), BLOCK))
        changed = builder.select(here, _splat(builder, value_), block)
        builder.store(changed, _address(context, builder, array, array_, at_), align=4)
        return _largest(builder, builder.select(here, ir.Constant(block.type, None), block))

    return array.dtype(array, types.intp, types.intp, array.dtype), generate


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
