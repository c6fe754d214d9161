"""Converts one token's activations for the microkernel: norm, input transform, and quantization to int8."""

from typing import Any

from numba import float32

from hf_lowbit.formats import HADAMARD_SIZE
from hf_lowbit.kernels.cpu.structs import FP32

from ..compiler.lowering import inline, subroutine
from ..compiler.scalar_intrinsics import write_f32, write_i32
from ..compiler.vector_intrinsics import (
    apply_hadamard,
    bitcast_to_floats,
    bitcast_to_ints,
    broadcast,
    broadcast_ints,
    gather_floats,
    load,
    load_bf16,
    load_ints,
    maximum,
    minimum,
    reduce_max,
    reduce_sum,
    round_to_ints,
    store,
    store_bytes,
)
from ..rowwise.norm import load_normalized_row
from .arguments import ACTIVATION_HEADER_BYTES, BLOCK_INT8, FLOAT, MatmulGroupArguments, WeightDescriptor


@inline
def load_permutation(descriptor: WeightDescriptor, weight: int, column: int) -> Any:
    """Load 16 entries of the permutation, clamped so that corrupt bytes cannot cause an out-of-bounds access."""
    return minimum(
        maximum(load_ints(weight + descriptor.permutation_offset + 4 * column), -1), descriptor.column_count - 1
    )


@inline
def _apply_column_scale(descriptor: WeightDescriptor, weight: int, source: int, row: int, column: int) -> None:
    value = load(source + 4 * column)
    store(row + 4 * column, value * load_bf16(weight + 2 * column) if descriptor.has_column_scale else value)


@inline
def _update_max_magnitude(max_bits: Any, address: int) -> Any:
    """Magnitudes are compared as integers, so that NaN is the largest."""
    return maximum(max_bits, bitcast_to_ints(load(address)) & 0x7FFFFFFF)


@inline
def _reduce_magnitude(max_bits: Any) -> float:
    """Return the largest magnitude in `max_bits`, at least 1e-30, or NaN if any is not finite."""
    magnitude = reduce_max(
        bitcast_to_floats(broadcast_ints(reduce_max(maximum(max_bits, bitcast_to_ints(broadcast(1e-30))))))
    )
    return magnitude + magnitude * float32(0.0)


@inline
def _transform_input(group: MatmulGroupArguments, descriptor: WeightDescriptor, weight: int, x: int, row: int) -> float:
    """Write the transformed `x` to `row` as fp32, and return its largest magnitude.

    A permutation gathers from a copy that is stored after `row`, preceded by a zero for index -1.
    """
    padded_columns = HADAMARD_SIZE * descriptor.group_count
    source = row
    if (
        group.x_dtype == FP32
        and not group.norm
        and descriptor.permutation_offset < 0
        and descriptor.column_count == padded_columns
    ):
        source = x
    else:
        unpermuted = row if descriptor.permutation_offset < 0 else row + 4 * padded_columns + 64
        load_normalized_row(x, group.x_dtype, descriptor.column_count, group.norm, unpermuted)
        if descriptor.permutation_offset < 0:
            for column in range((descriptor.column_count + 15) & -16, padded_columns, 16):
                store(row + 4 * column, broadcast(0.0))
        else:
            write_f32(unpermuted - 4, 0.0)
            for column in range(0, padded_columns, 16):
                store(row + 4 * column, gather_floats(unpermuted, load_permutation(descriptor, weight, column)))
    max_bits = broadcast_ints(0)
    for column in range(0, padded_columns, HADAMARD_SIZE):
        address = row + 4 * column
        _apply_column_scale(descriptor, weight, source, row, column)
        _apply_column_scale(descriptor, weight, source, row, column + 16)
        _apply_column_scale(descriptor, weight, source, row, column + 32)
        _apply_column_scale(descriptor, weight, source, row, column + 48)
        if descriptor.rotation:
            apply_hadamard(address)
        max_bits = maximum(
            _update_max_magnitude(_update_max_magnitude(max_bits, address), address + 64),
            _update_max_magnitude(_update_max_magnitude(max_bits, address + 128), address + 192),
        )
    return _reduce_magnitude(max_bits)


@inline
def _quantize_vector(values: int, factor: float, out: int) -> Any:
    codes = round_to_ints(load(values) * factor)
    store_bytes(out, codes)
    return codes


@subroutine
def quantize_activations(
    group: MatmulGroupArguments, descriptor: WeightDescriptor, weight: int, x: int, row: int, out: int
) -> None:
    """Write the token `x` to `out` in the layout of `MatmulSpecialization.span_bytes`. `row` is scratch memory."""
    magnitude = _transform_input(group, descriptor, weight, x, row)
    magnitude = float32(descriptor.max_activation) if descriptor.activation_mode == BLOCK_INT8 else magnitude
    write_f32(out, magnitude * (descriptor.fp8_multiplier / descriptor.max_activation))
    inverse = float32(1.0) / magnitude
    max_activation = float32(descriptor.max_activation)
    address = out + ACTIVATION_HEADER_BYTES
    values = row
    end = row + 4 * HADAMARD_SIZE * descriptor.group_count
    while values < end:
        if descriptor.activation_mode == FLOAT:
            float_sums = broadcast(0.0)
            for column in range(0, descriptor.span_size, 16):
                scaled = load(values + 4 * column) * inverse * max_activation
                float_sums += scaled
                store(address + 4 * column, scaled)
            if descriptor.has_zeros:
                write_f32(address + 4 * descriptor.span_size + 4, reduce_sum(float_sums))
        else:
            if descriptor.activation_mode == BLOCK_INT8:
                max_bits = _update_max_magnitude(broadcast_ints(0), values)  # a block has one or two vectors
                max_bits = _update_max_magnitude(max_bits, values + 4 * descriptor.span_size - 64)
                magnitude = _reduce_magnitude(max_bits)
                inverse = float32(1.0) / magnitude
                write_f32(address + descriptor.span_bytes - 4, magnitude / max_activation)
            sums = _quantize_vector(values, inverse * max_activation, address)
            if descriptor.span_size > 16:
                sums += _quantize_vector(values + 64, inverse * max_activation, address + 16)
            if descriptor.span_size > 32:
                sums += _quantize_vector(values + 128, inverse * max_activation, address + 32) + _quantize_vector(
                    values + 192, inverse * max_activation, address + 48
                )
            write_i32(address + descriptor.span_size, -descriptor.code_offset * reduce_sum(sums))
            if descriptor.has_zeros:
                write_f32(address + descriptor.span_size + 4, reduce_sum(sums))
        address += descriptor.span_bytes
        values += 4 * descriptor.span_size
