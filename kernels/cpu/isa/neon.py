"""Arm NEON with the dot product extension. A vector fills four of the 32 registers."""

from llvmlite import ir

from ..compiler.llvm_builder import (
    BYTES,
    I8,
    I32,
    Builder,
    Value,
    emit_call,
    emit_per_register,
    emit_shuffle,
    make_constant,
    make_vector_type,
)
from .generic import NativeFp16InstructionSet


class NeonDot(NativeFp16InstructionSet):
    name = "neon_dot"
    required_features = ("neon", "dotprod")
    direct_token_counts = (1, 2, 4)
    panel_shape = (4, 1)
    attention_panel_shape = (4, 1)

    def emit_int8_dot(self, builder: Builder, accumulator: Value, weights: Value, x: Value, max_code: int) -> Value:
        def emit_for_register(*registers: Value) -> Value:
            return emit_call(builder, "llvm.aarch64.neon.sdot.v4i32.v16i8", make_vector_type(I32, 4), *registers)

        return emit_per_register(builder, 4, emit_for_register, accumulator, weights, x)

    def emit_codebook_lookup(self, builder: Builder, codebook: Value, codes: Value, bits: int) -> Value:
        codebook_registers = [
            emit_shuffle(builder, codebook, codebook, range(i, i + 16)) for i in range(0, 1 << bits, 16)
        ]

        def emit_for_register(indices: Value) -> Value:
            return emit_call(
                builder,
                f"llvm.aarch64.neon.tbl{len(codebook_registers)}.v16i8",
                make_vector_type(I8),
                *codebook_registers,
                indices,
            )

        return emit_per_register(
            builder, 4, emit_for_register, builder.and_(codes, make_constant(BYTES, (1 << bits) - 1))
        )

    def emit_spin_hint(self, builder: Builder) -> None:
        emit_call(builder, "llvm.aarch64.hint", ir.VoidType(), I32(1))
