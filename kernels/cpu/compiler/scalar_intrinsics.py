"""Intrinsics that access scalars and structs, and call functions, through 64-bit addresses."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from .llvm_builder import (
    F32,
    I8,
    I32,
    I64,
    INTS,
    Builder,
    Value,
    emit_call,
    emit_load,
    emit_pointer,
    emit_prefetch,
    emit_store,
)
from .lowering import make_variadic_intrinsic


def define_intrinsic(result_type: Any, *parameter_types: Any) -> Callable[[Callable[..., Value]], Any]:
    """Decorator that makes an intrinsic of `function(builder, *values)`. Casts leading values to `parameter_types`."""

    def decorate_emitter(function: Callable[..., Value]) -> Any:
        def resolve_signature(*argument_types: Any) -> tuple[Any, Callable[..., Value]]:
            def lower_call(context: Any, builder: Builder, *values: Value) -> Value:
                cast = [
                    context.cast(builder, *operand)
                    for operand in zip(values, argument_types, parameter_types, strict=False)
                ]
                return function(builder, *cast, *values[len(cast) :])

            return result_type, lower_call

        return make_variadic_intrinsic(resolve_signature)

    return decorate_emitter


def _make_scalar_accessors(stored_type: Any, ir_type: Any, loaded_type: Any) -> tuple[Any, Any]:
    def emit_read(context: Any, builder: Builder, address: Value) -> Value:
        return context.cast(builder, emit_load(builder, address, ir_type), stored_type, loaded_type)

    read = make_variadic_intrinsic(lambda _: (loaded_type, emit_read))
    write = define_intrinsic(types.void, types.int64, stored_type)(emit_store)
    return read, write


# read_x(address) and write_x(address, value)
read_u8, _ = _make_scalar_accessors(types.uint8, I8, types.int64)
read_i32, write_i32 = _make_scalar_accessors(types.int32, I32, types.int64)
read_i64, write_i64 = _make_scalar_accessors(types.int64, I64, types.int64)
read_f32, write_f32 = _make_scalar_accessors(types.float32, F32, types.float32)
prefetch = define_intrinsic(types.void)(emit_prefetch)


@define_intrinsic(types.int64, types.int64, types.int64)
def min_int(builder: Builder, x: Value, y: Value) -> Value:
    """`min` of two integers, without the compile time of Numba's own."""
    return emit_call(builder, "llvm.smin.i64", I64, x, y)


@define_intrinsic(types.int64, types.int64, types.int64)
def max_int(builder: Builder, x: Value, y: Value) -> Value:
    return emit_call(builder, "llvm.smax.i64", I64, x, y)


@define_intrinsic(types.void)
def copy_bytes(builder: Builder, destination: Value, source: Value, size: Value) -> None:
    cgutils.raw_memcpy(builder, emit_pointer(builder, destination, I8), emit_pointer(builder, source, I8), size, 1)


@define_intrinsic(types.void)
def zero_bytes(builder: Builder, address: Value, size: Value) -> None:
    cgutils.memset(builder, emit_pointer(builder, address, I8), size, 0)


def make_stack_allocator(size: int) -> Any:
    """Return an intrinsic that returns the address of `size` bytes in the calling function's stack frame."""

    @define_intrinsic(types.int64)
    def allocate_stack(builder: Builder) -> Value:
        allocation = cgutils.alloca_once(builder, ir.ArrayType(INTS, -(-size // 64)))
        allocation.align = 64
        return builder.ptrtoint(allocation, I64)

    return allocate_stack


@define_intrinsic(types.int64)
def call_address(builder: Builder, function: Value, *arguments: Value) -> Value:
    """Call the C function at the address `function` with 64-bit integers, and return its `int` result, if any."""
    function_type = ir.FunctionType(I32, [I64] * len(arguments))
    return builder.sext(builder.call(builder.inttoptr(function, function_type.as_pointer()), arguments), I64)


def make_struct_loader(struct_type: type) -> Any:
    """Return an intrinsic `(address, index=0)` that loads one element of an array of `struct_type`."""
    field_types = [
        types.float64 if field_type is float else types.int64 for field_type in struct_type.__annotations__.values()
    ]
    result_type = types.BaseTuple.from_types(field_types, struct_type)

    def emit_read(context: Any, builder: Builder, address: Value, index: Value = None) -> Value:
        if index is not None:
            address = builder.add(address, builder.mul(index, I64(8 * len(field_types))))
        values = [
            emit_load(builder, address, context.get_value_type(field_type), 8 * i)
            for i, field_type in enumerate(field_types)
        ]
        return context.make_tuple(builder, result_type, values)

    return make_variadic_intrinsic(lambda *_: (result_type, emit_read))


@define_intrinsic(types.void)
def write_struct(builder: Builder, address: Value, index: Value, fields: Value) -> None:
    values = cgutils.unpack_tuple(builder, fields)
    address = builder.add(address, builder.mul(index, I64(8 * len(values))))
    for i, value in enumerate(values):
        emit_store(builder, address, value, 8 * i)
