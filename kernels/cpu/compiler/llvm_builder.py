"""Helpers that emit LLVM vector IR. A vector has 16 lanes of 32 bits; LLVM splits it into native registers."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from llvmlite import ir

# llvmlite has no annotations.
Builder = Any
Value = Any
IrType = Any

LANES = 16
I1, I8, I16, I32, I64 = (ir.IntType(bits) for bits in (1, 8, 16, 32, 64))
F32 = ir.FloatType()
BYTES = ir.VectorType(I8, 4 * LANES)
SHORTS = ir.VectorType(I16, 2 * LANES)
INTS = ir.VectorType(I32, LANES)
FLOATS = ir.VectorType(F32, LANES)


def make_vector_type(element: IrType, count: int = LANES) -> IrType:
    return ir.VectorType(element, count)


def make_constant(value_type: IrType, value: float) -> Value:
    return value_type([value] * value_type.count)


def emit_call(builder: Builder, name: str, result_type: IrType, *args: Value) -> Value:
    """Call an LLVM intrinsic by name."""
    if name not in builder.module.globals:
        ir.Function(builder.module, ir.FunctionType(result_type, [arg.type for arg in args]), name)
    return builder.call(builder.module.globals[name], args)


def _get_type_suffix(value_type: IrType) -> str:
    """Return the suffix that names `value_type` in an overloaded LLVM intrinsic, such as v16f32."""
    return f"v{value_type.count}{value_type.element.intrinsic_name}"


def emit_pointer(builder: Builder, address: Value, value_type: IrType, offset: int = 0) -> Value:
    return builder.bitcast(
        builder.gep(builder.inttoptr(address, I8.as_pointer()), [I64(offset)]), value_type.as_pointer()
    )


def emit_load(builder: Builder, address: Value, value_type: IrType, offset: int = 0) -> Value:
    return builder.load(emit_pointer(builder, address, value_type, offset), align=1)


def emit_store(builder: Builder, address: Value, value: Value, offset: int = 0) -> None:
    builder.store(value, emit_pointer(builder, address, value.type, offset), align=1)


def emit_prefetch(builder: Builder, address: Value, offset: int = 0) -> None:
    emit_call(
        builder, "llvm.prefetch.p0", ir.VoidType(), emit_pointer(builder, address, I8, offset), I32(0), I32(3), I32(1)
    )


def emit_shuffle(builder: Builder, first: Value, second: Value, lane_indices: Iterable[int]) -> Value:
    lanes = list(lane_indices)
    return builder.shuffle_vector(first, second, make_vector_type(I32, len(lanes))(lanes))


def emit_broadcast(builder: Builder, value: Value, count: int = LANES) -> Value:
    single_lane = builder.insert_element(make_vector_type(value.type, count)(None), value, I32(0))
    return emit_shuffle(builder, single_lane, single_lane, [0] * count)


def emit_fma(builder: Builder, x: Value, y: Value, z: Value) -> Value:
    return emit_call(builder, f"llvm.fmuladd.{_get_type_suffix(x.type)}", x.type, x, y, z)


def emit_per_register(
    builder: Builder, register_count: int, operation: Callable[..., Value], *operands: Value
) -> Value:
    """Split each operand into `register_count` native registers, apply `operation`, and concatenate the results."""
    results = []
    for index in range(register_count):
        sizes = [operand.type.count // register_count for operand in operands]
        register_operands = [
            emit_shuffle(builder, operand, operand, range(index * size, (index + 1) * size))
            for operand, size in zip(operands, sizes, strict=True)
        ]
        results.append(operation(*register_operands))
    while len(results) > 1:
        pairs = zip(results[::2], results[1::2], strict=True)
        results = [emit_shuffle(builder, low, high, range(2 * low.type.count)) for low, high in pairs]
    return results[0]


def emit_transpose(builder: Builder, rows: Sequence[Value]) -> list[Value]:
    """Transpose 16 vectors by four rounds of interleaving."""
    vectors = list(rows)
    half = LANES // 2
    for _ in range(4):
        vectors = [
            emit_shuffle(
                builder, vectors[i], vectors[i + half], (start + j + side for j in range(half) for side in (0, LANES))
            )
            for i in range(half)
            for start in (0, half)
        ]
    return vectors


def emit_loop(
    builder: Builder, trip_count: Value, state: Sequence[Value], emit_body: Callable[[Value, list[Value]], list[Value]]
) -> list[Value]:
    """Emit a loop that runs `state = emit_body(index, state)` `max(trip_count, 1)` times. `state` is in registers."""
    entry_block = builder.block
    body_block = builder.append_basic_block()
    exit_block = builder.append_basic_block()
    builder.branch(body_block)
    builder.position_at_end(body_block)
    phi_nodes = [builder.phi(value.type) for value in (I64(0), *state)]
    index, *carried = phi_nodes
    results = emit_body(index, carried)
    next_index = builder.add(index, I64(1))
    for node, initial, updated in zip(phi_nodes, (I64(0), *state), (next_index, *results), strict=True):
        node.add_incoming(initial, entry_block)
        node.add_incoming(updated, builder.block)
    builder.cbranch(builder.icmp_signed("<", next_index, trip_count), body_block, exit_block)
    builder.position_at_end(exit_block)
    return results
