"""The vector operations in portable LLVM IR. Each subclass overrides those that its CPU has instructions for."""

from functools import cache

from llvmlite import binding, ir
from numpy._core._multiarray_umath import __cpu_features__

from ..compiler.llvm_builder import (
    BYTES,
    F32,
    FLOATS,
    I8,
    I16,
    I32,
    INTS,
    LANES,
    SHORTS,
    Builder,
    Value,
    emit_per_register,
    emit_shuffle,
    make_constant,
    make_vector_type,
)


@cache
def get_host_features() -> frozenset[str]:
    if __cpu_features__.get("ASIMDDP"):  # LLVM does not report Arm's dot product
        return frozenset({"neon", "dotprod"})
    try:
        return frozenset(name for name, present in binding.get_host_cpu_features().items() if present)
    except RuntimeError:
        return frozenset()


class InstructionSet:
    name = "generic"
    required_features: tuple[str, ...] = ()  # LLVM's names for the CPU features that it uses
    direct_token_counts: tuple[int, ...] = (1, 2)  # tokens multiplied at a time directly by packed codes
    panel_shape = (2, 1)  # (tokens, weight tiles) whose accumulators fit in the registers
    attention_panel_shape = (2, 1)  # (rows, vectors) whose accumulators fit in the registers
    has_bf16_dot = False
    spin_limit = 1 << 18  # iterations of `emit_spin_hint` before a thread at a barrier blocks

    @property
    def target_features(self) -> tuple[str, ...]:
        return self.required_features or tuple(sorted(get_host_features()))

    def needs_signed_weights(self, max_code: int) -> bool:
        """Return whether weights from 0 to `max_code` must be signed bytes, not unsigned bytes with an offset."""
        return max_code > 127

    def emit_int8_dot(self, builder: Builder, accumulator: Value, weights: Value, x: Value, max_code: int) -> Value:
        """Add each lane's four products of `weights` and signed `x` (BYTES) to `accumulator` (INTS)."""
        wide_type = make_vector_type(I32, 2 * LANES)

        def split_bytes(value: Value) -> list[Value]:
            pairs = builder.bitcast(value, SHORTS)
            eight = make_constant(SHORTS, 8)
            return [builder.sext(builder.ashr(half, eight), wide_type) for half in (builder.shl(pairs, eight), pairs)]

        for products in map(builder.mul, split_bytes(weights), split_bytes(x)):
            even, odd = (emit_shuffle(builder, products, products, range(i, 2 * LANES, 2)) for i in (0, 1))
            accumulator = builder.add(accumulator, builder.add(even, odd))
        return accumulator

    def get_int16_sum_limit(self, max_code: int) -> int:
        """Return how many results of `emit_int16_dot` can be summed without overflow, or 0 to use `emit_int8_dot`."""
        return 0

    def emit_int16_dot(self, builder: Builder, accumulator: Value | None, weights: Value, x: Value) -> Value:
        """Sum adjacent products of `weights` and `x` as SHORTS, and add them to `accumulator` unless it is None."""
        raise NotImplementedError

    def emit_widening_add(self, builder: Builder, accumulator: Value, sums: Value) -> Value:
        """Add each lane's two halves of `sums` (SHORTS) to `accumulator` (INTS)."""
        raise NotImplementedError

    def emit_bf16_dot(self, builder: Builder, x: Value, y: Value, accumulator: Value) -> Value:
        """Add the two products of the bf16 pairs in each lane of `x` and `y` to `accumulator`. All are FLOATS."""
        raise NotImplementedError

    def emit_byte_shuffle(self, builder: Builder, codebook: Value, codes: Value) -> Value:
        """`codebook[codes]`, for a `codebook` of 16 bytes and `codes` (BYTES) from 0 to 15."""

        def shuffle_16_bytes(indices: Value) -> Value:
            entries = make_vector_type(I8)(None)
            for lane in map(I32, range(16)):
                entries = builder.insert_element(
                    entries, builder.extract_element(codebook, builder.extract_element(indices, lane)), lane
                )
            return entries

        return emit_per_register(builder, 4, shuffle_16_bytes, codes)

    def emit_codebook_lookup(self, builder: Builder, codebook: Value, codes: Value, bits: int) -> Value:
        """`codebook[codes % 2**bits]`, where `codebook` is repeated to fill BYTES."""
        low = builder.and_(codes, make_constant(BYTES, min(15, (1 << bits) - 1)))
        entries = [
            self.emit_byte_shuffle(builder, emit_shuffle(builder, codebook, codebook, range(i, i + 16)), low)
            for i in range(0, 1 << bits, 16)
        ]
        for bit in range(4, bits):
            is_set = builder.icmp_signed("!=", builder.and_(codes, make_constant(BYTES, 1 << bit)), BYTES(None))
            entries = [builder.select(is_set, high, low) for low, high in zip(entries[::2], entries[1::2], strict=True)]
        return entries[0]

    def emit_fp16_to_fp32(self, builder: Builder, halves: Value) -> Value:
        """Convert 16 fp16 values, given as 16-bit integers, to FLOATS."""
        # Shifted into the fields of an fp32, the value lacks only the correction of the exponent's bias.
        shifted = builder.and_(
            builder.shl(builder.sext(halves, INTS), make_constant(INTS, 13)), make_constant(INTS, 0x8FFFE000)
        )
        is_non_finite = builder.icmp_unsigned(
            ">=", builder.and_(halves, make_constant(halves.type, 0x7C00)), make_constant(halves.type, 0x7C00)
        )
        finite = builder.fmul(builder.bitcast(shifted, FLOATS), make_constant(FLOATS, 2.0**112))
        return builder.select(
            is_non_finite, builder.bitcast(builder.or_(shifted, make_constant(INTS, 0x7F800000)), FLOATS), finite
        )

    def emit_fp32_to_fp16(self, builder: Builder, values: Value) -> Value:
        """Convert FLOATS to fp16, as 16-bit integers, rounding to nearest even."""

        def get_bits(floats: Value) -> Value:
            return builder.bitcast(floats, INTS)

        def is_below(limit: int) -> Value:
            return builder.icmp_unsigned("<", magnitude, make_constant(INTS, limit))

        magnitude = builder.and_(get_bits(values), make_constant(INTS, 0x7FFFFFFF))
        normal = emit_rounding_shift(builder, builder.sub(magnitude, make_constant(INTS, 112 << 23)), 13)
        subnormal = builder.sub(
            get_bits(builder.fadd(builder.bitcast(magnitude, FLOATS), make_constant(FLOATS, 0.5))),
            make_constant(INTS, 126 << 23),
        )
        non_finite = builder.select(is_below(0x7F800001), make_constant(INTS, 0x7C00), make_constant(INTS, 0x7E00))
        result = builder.select(is_below(113 << 23), subnormal, builder.select(is_below(143 << 23), normal, non_finite))
        sign = builder.and_(builder.lshr(get_bits(values), make_constant(INTS, 16)), make_constant(INTS, 0x8000))
        return builder.trunc(builder.or_(result, sign), make_vector_type(I16))

    def emit_spin_hint(self, builder: Builder) -> None:
        """Tell the CPU that this thread is spinning."""


def emit_rounding_shift(builder: Builder, values: Value, bits: int) -> Value:
    """Shift `values` (INTS) right by `bits`, rounding to nearest even."""
    odd = builder.and_(builder.lshr(values, make_constant(INTS, bits)), make_constant(INTS, 1))
    return builder.lshr(
        builder.add(values, builder.add(odd, make_constant(INTS, (1 << (bits - 1)) - 1))), make_constant(INTS, bits)
    )


class NativeFp16InstructionSet(InstructionSet):
    """The base of instruction sets that have fp16 conversion instructions."""

    def emit_fp16_to_fp32(self, builder: Builder, halves: Value) -> Value:
        """Convert 16 fp16 values, given as 16-bit integers, to FLOATS."""
        return builder.fpext(builder.bitcast(halves, make_vector_type(ir.HalfType())), make_vector_type(F32))

    def emit_fp32_to_fp16(self, builder: Builder, values: Value) -> Value:
        """Convert FLOATS to fp16, as 16-bit integers, rounding to nearest even."""
        return builder.bitcast(builder.fptrunc(values, make_vector_type(ir.HalfType())), make_vector_type(I16))
