"""AVX2, without and with VNNI. A vector fills two of the 16 registers."""

from llvmlite import ir

from ..compiler.llvm_builder import (
    BYTES,
    I1,
    I8,
    I16,
    I32,
    SHORTS,
    Builder,
    IrType,
    Value,
    emit_call,
    emit_per_register,
    emit_shuffle,
    make_constant,
    make_vector_type,
)
from .generic import NativeFp16InstructionSet


def _emit_on_both_registers(builder: Builder, name: str, element: IrType, *operands: Value) -> Value:
    result_type = make_vector_type(element, 256 // element.width)
    return emit_per_register(
        builder, 2, lambda *registers: emit_call(builder, f"llvm.x86.{name}", result_type, *registers), *operands
    )


def _emit_optimization_barrier(builder: Builder, accumulator: Value) -> Value:
    """Make `accumulator` opaque to LLVM, which would otherwise reorder the additions and spill all the products."""

    def emit_register_barrier(half: Value) -> Value:
        return builder.asm(ir.FunctionType(half.type, [half.type]), "", "=x,0", [half], side_effect=True)

    return emit_per_register(builder, 2, emit_register_barrier, accumulator)


class Avx2(NativeFp16InstructionSet):
    name = "avx2"
    required_features: tuple[str, ...] = ("avx2", "fma", "f16c")
    direct_token_counts: tuple[int, ...] = (1, 2, 4)
    panel_shape = (4, 1)
    attention_panel_shape = (4, 1)
    spin_limit = 1 << 14  # lower, because PAUSE takes tens of cycles

    def get_int16_sum_limit(self, max_code: int) -> int:
        return 32767 // (2 * 127 * max_code) if max_code <= 127 else 0

    def emit_int16_dot(self, builder: Builder, accumulator: Value | None, weights: Value, x: Value) -> Value:
        products = _emit_on_both_registers(builder, "avx2.pmadd.ub.sw", I16, weights, x)
        return _emit_optimization_barrier(
            builder, products if accumulator is None else builder.add(accumulator, products)
        )

    def emit_widening_add(self, builder: Builder, accumulator: Value, sums: Value) -> Value:
        return _emit_optimization_barrier(
            builder,
            builder.add(
                accumulator, _emit_on_both_registers(builder, "avx2.pmadd.wd", I32, sums, make_constant(SHORTS, 1))
            ),
        )

    def emit_int8_dot(self, builder: Builder, accumulator: Value, weights: Value, x: Value, max_code: int) -> Value:
        # Two products of full unsigned bytes would saturate, so the weights' signs move to x.
        magnitudes = emit_call(builder, "llvm.abs.v64i8", BYTES, weights, I1(0))
        return self.emit_widening_add(
            builder,
            accumulator,
            self.emit_int16_dot(
                builder, None, magnitudes, _emit_on_both_registers(builder, "avx2.psign.b", I8, x, weights)
            ),
        )

    def emit_byte_shuffle(self, builder: Builder, codebook: Value, codes: Value) -> Value:
        return _emit_on_both_registers(
            builder, "avx2.pshuf.b", I8, emit_shuffle(builder, codebook, codebook, list(range(16)) * 4), codes
        )

    def emit_spin_hint(self, builder: Builder) -> None:
        emit_call(builder, "llvm.x86.sse2.pause", ir.VoidType())


class Avx2Vnni(Avx2):
    name = "avx2_vnni"
    required_features: tuple[str, ...] = (*Avx2.required_features, "avxvnni")

    def needs_signed_weights(self, max_code: int) -> bool:
        return False

    def get_int16_sum_limit(self, max_code: int) -> int:
        return 0

    def emit_int8_dot(self, builder: Builder, accumulator: Value, weights: Value, x: Value, max_code: int) -> Value:
        return _emit_on_both_registers(builder, "avx512.vpdpbusd.256", I32, accumulator, weights, x)
