"""A float32 SIMD vector type for numba kernels.

numba vectorizes only innermost loops, so a sum over features would pass through memory at each
feature. These vectors stay in registers, and LLVM splits them to the processor's vector width.
A vector has `WIDTH` lanes, unless it is created with another constant width.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from gapfield.core.arrays import Singles
from gapfield.core.kernels.compiler import inlined

WIDTH = 64
REGISTER_WIDTH = 8
"""The lanes of one register on most processors."""
ORDERED_FLAGS = ("nsz", "arcp", "contract")
"""No reassociation, or a row would round differently in the remainder of an unrolled loop."""

SimdVector = Any
"""Exists only inside kernels. Supports `+ - * /` with a vector or a scalar on the right."""

_FLOAT, _INT32 = ir.FloatType(), ir.IntType(32)


class _VectorType(types.Type):  # type: ignore[misc]
    """The numba type of a vector."""

    def __init__(self, width: int) -> None:
        super().__init__(f"SimdVector({width})")
        self.width = width
        self.llvm_type = ir.VectorType(_FLOAT, width)


register_model(_VectorType)(
    lambda manager, vector_type: models.PrimitiveModel(manager, vector_type, vector_type.llvm_type)
)


def load(array: Singles, index: int, width: int = WIDTH) -> SimdVector:
    """Read the vector at `index`, treating a contiguous array as vectors of this width."""
    raise NotImplementedError("This function can be called only from a kernel.")


def broadcast(scalar: Any, width: int = WIDTH) -> SimdVector:
    """Return a vector with `scalar` in every lane."""
    raise NotImplementedError("This function can be called only from a kernel.")


def _infer_vector_type(width: Any) -> _VectorType | None:
    if width is None:
        return _VectorType(WIDTH)
    return _VectorType(width.literal_value) if isinstance(width, types.IntegerLiteral) else None


def _emit_load(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    address = _emit_address(context, builder, signature, values, signature.return_type)
    return builder.load(address, align=4)


def _emit_broadcast(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    return _to_vector(context, builder, values[0], signature.args[0], signature.return_type.width)


type_callable(load)(lambda _: lambda array, index, width=None: _infer_vector_type(width))
type_callable(broadcast)(lambda _: lambda scalar, width=None: _infer_vector_type(width))
lower_builtin(load, types.VarArg(types.Any))(_emit_load)
lower_builtin(broadcast, types.VarArg(types.Any))(_emit_broadcast)


@intrinsic  # type: ignore[untyped-decorator]
def store(context: Any, array: Any, index: Any, vector: Any) -> Any:
    """Write the vector at `index`."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        address = _emit_address(context, builder, signature, values, vector)
        builder.store(values[2], address, align=4)

    return types.none(array, types.intp, vector), emit


@intrinsic  # type: ignore[untyped-decorator]
def add(context: Any, array: Any, index: Any, vector: Any) -> Any:
    """Add `vector` to the vector at `index`, in place."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        address = _emit_address(context, builder, signature, values, vector)
        result = builder.fadd(builder.load(address, align=4), values[2], flags=ORDERED_FLAGS)
        builder.store(result, address, align=4)

    return types.none(array, types.intp, vector), emit


@intrinsic  # type: ignore[untyped-decorator]
def load_partial(context: Any, array: Any, offset: Any, lane_count: Any) -> Any:
    """Read `REGISTER_WIDTH` lanes from any element offset. Lanes from `lane_count` on are 0."""
    vector_type = _VectorType(REGISTER_WIDTH)
    llvm_type = vector_type.llvm_type

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        data = context.make_array(array)(context, builder, values[0]).data
        lane_indices = ir.VectorType(_INT32, REGISTER_WIDTH)([*range(REGISTER_WIDTH)])
        mask = builder.icmp_signed("<", lane_indices, _emit_splat(builder, values[2]))
        address = builder.bitcast(builder.gep(data, [values[1]]), llvm_type.as_pointer())
        operands = address, _INT32(4), mask, llvm_type(None)
        return _emit_call(builder, "masked.load", llvm_type, *operands)

    return vector_type(array, types.intp, types.int32), emit


@intrinsic  # type: ignore[untyped-decorator]
def count_trailing_zeros(context: Any, bits: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.cttz(values[0], ir.IntType(1)(0))

    return bits(bits), emit


def _emit_address(context: Any, builder: Any, signature: Any, values: Any, vector_type: Any) -> Any:
    data = context.make_array(signature.args[0])(context, builder, values[0]).data
    index = context.cast(builder, values[1], signature.args[1], types.intp)
    address = builder.gep(data, [builder.mul(index, index.type(vector_type.width))])
    return builder.bitcast(address, vector_type.llvm_type.as_pointer())


def _to_vector(context: Any, builder: Any, value: Any, value_type: Any, width: int | None) -> Any:
    if isinstance(value_type, _VectorType):
        return value
    scalar = context.cast(builder, value, value_type, types.float32)
    return _emit_splat(builder, scalar, width) if width else scalar


def _emit_splat(builder: Any, scalar: Any, width: int = REGISTER_WIDTH) -> Any:
    vector = builder.insert_element(ir.VectorType(scalar.type, width)(None), scalar, _INT32(0))
    return builder.shuffle_vector(vector, vector, ir.VectorType(_INT32, width)(None))


def _emit_call(builder: Any, name: str, return_type: Any, *operands: Any, flags: Any = ()) -> Any:
    function_type = ir.FunctionType(return_type, [operand.type for operand in operands])
    width = getattr(operands[-1].type, "count", None)
    suffix = f"v{width}f32" if width else "f32"
    function = builder.module.declare_intrinsic(f"llvm.{name}.{suffix}", fnty=function_type)
    return builder.call(function, operands, fastmath=flags)


def _get_integer_type(x: Any) -> Any:
    """Return the int32 type with the shape of a scalar or a vector."""
    return ir.VectorType(_INT32, x.type.count) if isinstance(x.type, ir.VectorType) else _INT32


def _build_lowering(emit: Callable[..., Any]) -> Callable[..., Any]:
    """Pass `emit` its arguments as vectors of one width, or as scalars if none is a vector."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        width = getattr(_promote_types(*signature.args), "width", None)
        pairs = zip(values, signature.args, strict=True)
        return emit(builder, *(_to_vector(context, builder, *pair, width) for pair in pairs))

    return lower


def _promote_types(*operand_types: Any) -> Any:
    vector_types = (operand for operand in operand_types if isinstance(operand, _VectorType))
    return next(vector_types, types.float32)


def _define_intrinsic(emit: Callable[..., Any], return_type: Any = None) -> Callable[..., Any]:
    """Turn a function that emits LLVM IR into a kernel function of vectors or scalars."""

    def type_unary(context: Any, x: Any) -> Any:
        return (return_type or _promote_types(x))(x), _build_lowering(emit)

    def type_binary(context: Any, x: Any, y: Any) -> Any:
        return _promote_types(x, y)(x, y), _build_lowering(emit)

    is_unary = emit.__code__.co_argcount == 2
    function: Callable[..., Any] = intrinsic(type_unary if is_unary else type_binary)
    return function


def _emit_sum(builder: Any, x: Any) -> Any:
    return _emit_call(builder, "vector.reduce.fadd", _FLOAT, _FLOAT(0), x, flags=["reassoc"])


def _emit_positive_bits(builder: Any, x: Any) -> Any:
    bits = builder.bitcast(builder.fcmp_ordered(">", x, x.type(None)), ir.IntType(x.type.count))
    return builder.zext(bits, ir.IntType(64))


def _emit_exponent(builder: Any, x: Any) -> Any:
    integer_type = _get_integer_type(x)
    offset_bits = builder.sub(builder.bitcast(x, integer_type), integer_type(0x3F3504F3))  # 0.71
    return builder.ashr(offset_bits, integer_type(23))


absolute = _define_intrinsic(lambda b, x: _emit_call(b, "fabs", x.type, x))
sqrt = _define_intrinsic(lambda b, x: _emit_call(b, "sqrt", x.type, x))
floor = _define_intrinsic(lambda b, x: _emit_call(b, "floor", x.type, x))
minimum = _define_intrinsic(lambda b, x, y: b.select(b.fcmp_ordered("<", y, x), y, x))
"""Elementwise; NaN only where `x` is NaN."""
maximum = _define_intrinsic(lambda b, x, y: b.select(b.fcmp_ordered(">", y, x), y, x))
select_not_nan = _define_intrinsic(
    lambda b, x, y: b.select(b.fcmp_ordered("ord", x, x), y, y.type(None))
)
"""`y` where `x` is not NaN, and 0 elsewhere."""
select_if_zero = _define_intrinsic(
    lambda b, x, y: b.select(b.fcmp_ordered("==", x, x.type(None)), y, y.type(None))
)
"""`y` where `x` is 0, and 0 elsewhere."""
reduce_min = _define_intrinsic(
    lambda b, x: _emit_call(b, "vector.reduce.fmin", _FLOAT, x, flags=["nnan"]), types.float32
)
reduce_sum = _define_intrinsic(_emit_sum, types.float32)
get_positive_bits = _define_intrinsic(_emit_positive_bits, types.uint64)
"""One bit for each lane, set where the lane is above 0."""
_get_exponent = _define_intrinsic(lambda b, x: b.sitofp(_emit_exponent(b, x), x.type))
"""A positive x equals mantissa * 2^exponent, with a mantissa from 0.71 to 1.41."""


@_define_intrinsic
def _get_mantissa(builder: Any, x: Any) -> Any:
    integer_type = _get_integer_type(x)
    exponent_bits = builder.shl(_emit_exponent(builder, x), integer_type(23))
    return builder.bitcast(builder.sub(builder.bitcast(x, integer_type), exponent_bits), x.type)


@_define_intrinsic
def approximate_rsqrt(builder: Any, x: Any) -> Any:
    """1 / sqrt(x) to within 3.5%, by halving and negating the exponent bits."""
    integer_type = _get_integer_type(x)
    halved = builder.lshr(builder.bitcast(x, integer_type), integer_type(1))
    return builder.bitcast(builder.sub(integer_type(0x5F375A86), halved), x.type)


@_define_intrinsic
def _compute_power_of_two(builder: Any, exponent: Any) -> Any:
    """2^exponent, for an integer from -127, which gives 0, to 127."""
    integer_type = _get_integer_type(exponent)
    biased = builder.add(builder.fptosi(exponent, integer_type), integer_type(127))
    return builder.bitcast(builder.shl(biased, integer_type(23)), exponent.type)


def _register_operator(function: Callable[..., Any], opcode: str) -> None:
    lower = _build_lowering(lambda b, x, y: getattr(b, opcode)(x, y, flags=ORDERED_FLAGS))
    type_callable(function)(lambda _: lambda x, y: x if isinstance(x, _VectorType) else None)
    for right_type in (_VectorType, types.Number):
        lower_builtin(function, _VectorType, right_type)(lower)


_register_operator(operator.add, "fadd")
_register_operator(operator.iadd, "fadd")
_register_operator(operator.sub, "fsub")
_register_operator(operator.mul, "fmul")
_register_operator(operator.truediv, "fdiv")

f32 = np.float32
LOG2_E = f32(1 / np.log(2))
MIN_EXP = f32(2.0**-100)


@inlined
def exp2(x: SimdVector) -> SimdVector:
    """2^x with a relative error of 3e-7, for x up to 127; exactly 0 below -126."""
    x = maximum(x, -127)
    exponent = floor(x)
    fraction = x - exponent
    power = fraction * f32(1.8775767e-3) + f32(8.9893397e-3)
    power = power * fraction + f32(5.5826318e-2)
    power = power * fraction + f32(2.4015361e-1)
    power = power * fraction + f32(6.9315308e-1)
    power = power * fraction + f32(1)
    return power * _compute_power_of_two(exponent)


@inlined
def log2(x: SimdVector) -> SimdVector:
    """log2(x) to about 1e-7, for positive x; 0 gives -127."""
    mantissa = _get_mantissa(x)
    ratio = (mantissa - f32(1)) / (mantissa + f32(1))
    square = ratio * ratio
    series = square * f32(0.43425594) + f32(0.57658454)
    series = series * square + f32(0.96180076)
    series = series * square + f32(2.88539007)
    return _get_exponent(x) + ratio * series


@inlined
def exp(x: SimdVector) -> SimdVector:
    """e^x, clamped below at `MIN_EXP` to avoid slow arithmetic on denormals."""
    return exp2(maximum(x * LOG2_E, -100))


@inlined
def log(x: SimdVector) -> SimdVector:
    return log2(x) / LOG2_E
