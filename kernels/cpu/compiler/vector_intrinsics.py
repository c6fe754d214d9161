"""Vectors of 16 floats or 16 integers as values in Numba code.

`+ - *` apply to both types, `/` to floats and `& | ^ << >>` to integers. Comparisons return a mask for `where`.
A scalar operand is broadcast to all lanes.
"""

import operator
from collections.abc import Callable
from typing import Any

from numba import types
from numba.core.typing import templates
from numba.extending import lower_builtin, models, register_model

from hf_lowbit.kernels.cpu.structs import BF16, FP32

from ..isa.generic import emit_rounding_shift
from .llvm_builder import (
    F32,
    FLOATS,
    I1,
    I8,
    I16,
    I32,
    I64,
    INTS,
    LANES,
    Builder,
    IrType,
    Value,
    emit_broadcast,
    emit_call,
    emit_fma,
    emit_load,
    emit_pointer,
    emit_shuffle,
    emit_store,
    emit_transpose,
    make_constant,
    make_vector_type,
)
from .lowering import inline, make_variadic_intrinsic, target_isa
from .scalar_intrinsics import copy_bytes, define_intrinsic, make_stack_allocator


class Vector(types.Type):
    def __init__(self, ir_type: IrType, scalar: Any) -> None:
        self.ir_type = ir_type
        self.scalar = scalar
        super().__init__(f"Vector{scalar}")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector_type: Vector) -> None:
        super().__init__(manager, vector_type, vector_type.ir_type)


Floats = Vector(FLOATS, types.float32)
Ints = Vector(INTS, types.int32)
Mask = Vector(make_vector_type(I1), types.boolean)


def _broadcast_scalars(
    context: Any, builder: Builder, common_type: Vector, argument_types: Any, values: Any
) -> list[Value]:
    return [
        value
        if isinstance(value_type, Vector)
        else emit_broadcast(builder, context.cast(builder, value, value_type, common_type.scalar))
        for value_type, value in zip(argument_types, values, strict=True)
    ]


def _get_common_type(argument_types: Any) -> Vector:
    return next(
        (value_type for value_type in argument_types if value_type in (Floats, Ints)),
        Mask if Mask in argument_types else Floats,
    )


def _overload_operator(function: Any, on_floats: Any, on_ints: Any, result_type: Vector | None = None) -> None:
    @templates.infer_global(function)
    class OperatorTemplate(templates.AbstractTemplate):
        def generic(self, argument_types: Any, _: Any) -> Any:
            if any(isinstance(value_type, Vector) for value_type in argument_types):
                return (result_type or _get_common_type(argument_types))(*argument_types)

    def lower_call(context: Any, builder: Builder, signature: Any, values: Any) -> Value:
        common_type = _get_common_type(signature.args)
        return (on_floats if common_type == Floats else on_ints)(
            builder, *_broadcast_scalars(context, builder, common_type, signature.args, values)
        )

    for pattern in ((Vector, Vector), (Vector, types.Number), (types.Number, Vector)):
        lower_builtin(function, *pattern)(lower_call)


def _make_binary_emitter(name: str | None, *leading: str) -> Callable[..., Value]:
    return lambda builder, x, y: getattr(builder, str(name))(*leading, x, y)


for _name, _float_opcode, _int_opcode in (
    ("add", "fadd", "add"), ("sub", "fsub", "sub"), ("mul", "fmul", "mul"), ("truediv", "fdiv", None),
    ("and", None, "and_"), ("or", None, "or_"), ("xor", None, "xor"), ("lshift", None, "shl"), ("rshift", None, "ashr"),
):  # fmt: skip
    for _method in (f"__{_name}__", f"__i{_name}__"):
        _overload_operator(
            getattr(operator, _method), _make_binary_emitter(_float_opcode), _make_binary_emitter(_int_opcode)
        )
for _name, _comparison in (("lt", "<"), ("le", "<="), ("gt", ">"), ("ge", ">="), ("eq", "==")):
    _overload_operator(
        getattr(operator, _name),
        _make_binary_emitter("fcmp_ordered", _comparison),
        _make_binary_emitter("icmp_signed", _comparison),
        Mask,
    )


def _define_lanewise(function: Callable[..., Value]) -> Any:
    """Define an intrinsic whose scalar arguments are broadcast to the vector type of the others and of the result."""

    def resolve_signature(*argument_types: Any) -> tuple[Any, Callable[..., Value]]:
        common_type = Floats if _get_common_type(argument_types) == Mask else _get_common_type(argument_types)
        return common_type, lambda context, builder, *values: function(
            builder, *_broadcast_scalars(context, builder, common_type, argument_types, values)
        )

    return make_variadic_intrinsic(resolve_signature)


def _make_select_emitter(comparison: str) -> Callable[..., Value]:
    """Return an emitter of a minimum or maximum with x86's semantics: if either operand is NaN, it returns `y`."""
    return lambda builder, x, y: builder.select(
        (builder.fcmp_ordered if x.type == FLOATS else builder.icmp_signed)(comparison, x, y), x, y
    )


def _define_reduction(combine: Callable[..., Value]) -> Any:
    def emit_reduction(context: Any, builder: Builder, x: Value) -> Value:
        for step in (8, 4, 2, 1):
            x = combine(builder, x, emit_shuffle(builder, x, x, (lane ^ step for lane in range(LANES))))
        return builder.extract_element(x, I32(0))

    return make_variadic_intrinsic(lambda vector_type: (vector_type.scalar, emit_reduction))


broadcast = _define_lanewise(lambda builder, x: x)  # to floats
broadcast_ints = define_intrinsic(Ints, types.int32)(emit_broadcast)
get_lane_indices = define_intrinsic(Ints)(lambda builder: INTS(list(range(LANES))))
fma = _define_lanewise(emit_fma)  # x * y + z
where = _define_lanewise(lambda builder, mask, x, y: builder.select(mask, x, y))
maximum = _define_lanewise(_make_select_emitter(">"))
minimum = _define_lanewise(_make_select_emitter("<"))
absolute = _define_lanewise(lambda builder, x: emit_call(builder, "llvm.fabs.v16f32", FLOATS, x))
reduce_sum = _define_reduction(lambda builder, x, y: (builder.fadd if x.type == FLOATS else builder.add)(x, y))
reduce_max = _define_reduction(_make_select_emitter(">"))
bitcast_to_ints = define_intrinsic(Ints)(lambda builder, x: builder.bitcast(x, INTS))
bitcast_to_floats = define_intrinsic(Floats)(lambda builder, x: builder.bitcast(x, FLOATS))
ROUNDING_BIAS = 1.5 * 2**23  # adding it to a float below 2**22 leaves the nearest integer in the lowest bits


@inline
def round_to_ints(x: Any) -> Any:
    """Round to the nearest integers. Requires `abs(x) < 2**22`."""
    return bitcast_to_ints(x + ROUNDING_BIAS) - 0x4B400000


@inline
def exp(x: Any) -> Any:
    """The relative error is at most 2e-7. Returns 0 for `x < -87`, saturates at `x = 88`, and propagates NaN."""
    clamped = minimum(88.0, maximum(-87.0, x))
    shifted = fma(clamped, 1.4426950408889634, ROUNDING_BIAS)
    exponent = shifted - ROUNDING_BIAS
    remainder = fma(exponent, 2.12194440e-4, fma(exponent, -0.693359375, clamped))  # ln 2, in two parts
    series = fma(fma(fma(remainder, 1 / 720, 1 / 120), remainder, 1 / 24), remainder, 1 / 6)
    series = fma(fma(fma(series, remainder, 0.5), remainder, 1.0), remainder, 1.0)
    return where(x < -87.0, 0.0, series * bitcast_to_floats((bitcast_to_ints(shifted) + 127) << 23))


def emit_float_load(builder: Builder, storage_type: str, address: Value, offset: int = 0) -> Value:
    """Emit a load of 16 values of `storage_type`, a scale or zero point type of the format, converted to fp32."""
    if storage_type == "fp32":
        return emit_load(builder, address, FLOATS, offset)
    if storage_type in ("int8", "fixed8"):
        return builder.sitofp(emit_load(builder, address, make_vector_type(I8), offset), FLOATS)
    raw_bits = emit_load(builder, address, make_vector_type(I16), offset)
    if storage_type == "fp16":
        return target_isa.get().emit_fp16_to_fp32(builder, raw_bits)
    return builder.bitcast(builder.shl(builder.zext(raw_bits, INTS), make_constant(INTS, 16)), FLOATS)


load, load_bf16, load_fp16 = (
    define_intrinsic(Floats)(
        lambda builder, address, storage_type=storage_type: emit_float_load(builder, storage_type, address)
    )
    for storage_type in ("fp32", "bf16", "fp16")
)
load_ints = define_intrinsic(Ints)(lambda builder, address: emit_load(builder, address, INTS))
store = define_intrinsic(types.void)(emit_store)
store_bytes = define_intrinsic(types.void)(
    lambda builder, address, x: emit_store(builder, address, builder.trunc(x, make_vector_type(I8)))
)
store_fp16 = define_intrinsic(types.void)(
    lambda builder, address, x: emit_store(builder, address, target_isa.get().emit_fp32_to_fp16(builder, x))
)


@define_intrinsic(types.void)
def store_bf16(builder: Builder, address: Value, x: Value) -> None:
    rounded = builder.select(
        builder.fcmp_unordered("uno", x, x),
        make_constant(INTS, 0x7FC0),
        emit_rounding_shift(builder, builder.bitcast(x, INTS), 16),
    )
    emit_store(builder, address, builder.trunc(rounded, make_vector_type(I16)))


@define_intrinsic(Floats)
def gather_floats(builder: Builder, address: Value, indices: Value) -> Value:
    """Load the fp32 values at 16 `indices` from `address`."""
    gathered = FLOATS(None)
    for lane in map(I32, range(LANES)):
        index = builder.sext(builder.extract_element(indices, lane), I64)
        gathered = builder.insert_element(
            gathered, builder.load(builder.gep(emit_pointer(builder, address, F32), [index])), lane
        )
    return gathered


@define_intrinsic(types.void)
def transpose_block(
    builder: Builder, destination: Value, destination_stride: Value, source: Value, source_stride: Value
) -> None:
    """Transpose 16 x 16 values of 32 bits. Strides are in bytes."""
    rows = [emit_load(builder, builder.add(source, builder.mul(source_stride, I64(i))), FLOATS) for i in range(LANES)]
    for i, row in enumerate(emit_transpose(builder, rows)):
        emit_store(builder, builder.add(destination, builder.mul(destination_stride, I64(i))), row)


@define_intrinsic(types.void)
def apply_hadamard(builder: Builder, address: Value) -> None:
    """Apply the format's Hadamard transform to the 64 floats at `address`, in place."""
    quarters = [
        builder.fmul(emit_load(builder, address, FLOATS, 64 * i), make_constant(FLOATS, 0.125)) for i in range(4)
    ]
    for step in (1, 2, 4, 8):
        signs = FLOATS([-1.0 if i & step else 1.0 for i in range(LANES)])
        partners = [i ^ step for i in range(LANES)]
        quarters = [emit_fma(builder, x, signs, emit_shuffle(builder, x, x, partners)) for x in quarters]
    for step in (1, 2):
        quarters = [
            (builder.fsub if i & step else builder.fadd)(quarters[i & ~step], quarters[i | step]) for i in range(4)
        ]
    for i, x in enumerate(quarters):
        emit_store(builder, address, x, 64 * i)


_allocate_vector = make_stack_allocator(64)


@inline
def get_item_size(dtype: int) -> int:
    return 4 if dtype == FP32 else 2


@inline
def load_as(dtype: int, address: int, count: int) -> Any:
    """Load `min(count, 16)` values of `dtype` as fp32, and read nothing past them. The other lanes are 0."""
    if count < LANES:
        padded = _allocate_vector()
        store(padded, broadcast(0.0))
        copy_bytes(padded, address, count * get_item_size(dtype))
        address = padded
    if dtype == FP32:
        return load(address)
    return load_bf16(address) if dtype == BF16 else load_fp16(address)


@inline
def store_as(dtype: int, address: int, count: int, x: Any) -> None:
    """Store the first `min(count, 16)` lanes of `x` as `dtype`."""
    destination = _allocate_vector() if count < LANES else address
    if dtype == FP32:
        store(destination, x)
    elif dtype == BF16:
        store_bf16(destination, x)
    else:
        store_fp16(destination, x)
    if count < LANES:
        copy_bytes(address, destination, count * get_item_size(dtype))
