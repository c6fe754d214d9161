"""Quantizes float rows to packed tiles: scale search, rounding with GPTQ error compensation, and bit packing.

Each of a tile's 16 rows is one vector lane, so every step is the scalar algorithm applied to 16 rows at a time.
"""

from collections.abc import Callable
from typing import Any

from hf_lowbit.formats import HADAMARD_SIZE, TILE

from ..compiler.lowering import inline, subroutine
from ..compiler.scalar_intrinsics import (
    copy_bytes,
    make_stack_allocator,
    make_struct_loader,
    min_int,
    read_f32,
    write_i64,
    zero_bytes,
)
from ..compiler.vector_intrinsics import (
    ROUNDING_BIAS,
    absolute,
    broadcast,
    broadcast_ints,
    fma,
    gather_floats,
    get_item_size,
    load,
    load_as,
    load_ints,
    maximum,
    minimum,
    reduce_sum,
    round_to_ints,
    store,
    store_bytes,
    transpose_block,
    where,
)
from ..parallel.synchronization import claim_next_task, get_thread_index
from .arguments import RoundingArguments

_VECTOR_BYTES = 64
_load_arguments = make_struct_loader(RoundingArguments)
_allocate_transpose_buffer = make_stack_allocator(TILE * _VECTOR_BYTES)
_allocate_span = make_stack_allocator(HADAMARD_SIZE * _VECTOR_BYTES)


@inline
def _clamp_values(x: Any, low: float, high: float) -> Any:
    return minimum(maximum(x, low), high)  # returns `low` for NaN


@inline
def _round_to_nearest(x: Any) -> Any:
    return (x + ROUNDING_BIAS) - ROUNDING_BIAS


@inline
def _invert_nonzero(x: Any) -> Any:
    return where(x == 0.0, 0.0, 1.0 / x)


@subroutine
def _find_max_magnitude(values: int, column_count: int) -> Any:
    """Return the largest magnitude of each row, or NaN if the row contains a value that is not finite."""
    max_magnitude = broadcast(0.0)
    nan_if_not_finite = broadcast(0.0)
    for address in range(values, values + column_count * _VECTOR_BYTES, 2 * _VECTOR_BYTES):
        first = load(address)
        second = load(address + _VECTOR_BYTES)
        max_magnitude = maximum(max_magnitude, maximum(absolute(first), absolute(second)))
        nan_if_not_finite += first * 0.0 + second * 0.0
    return max_magnitude + nan_if_not_finite


@inline
def _load_tile(arguments: Any, tile: int, values: int) -> None:
    transpose_buffer = _allocate_transpose_buffer()
    item_size = get_item_size(arguments.dtype)
    zero_bytes(transpose_buffer, TILE * _VECTOR_BYTES)
    zero_bytes(
        values + arguments.column_count * _VECTOR_BYTES,
        (arguments.padded_columns - arguments.column_count) * _VECTOR_BYTES,
    )
    for column in range(0, arguments.column_count, TILE):
        for row in range(min_int(TILE, arguments.row_count - tile * TILE)):
            address = arguments.source + ((tile * TILE + row) * arguments.column_count + column) * item_size
            store(
                transpose_buffer + row * _VECTOR_BYTES,
                load_as(arguments.dtype, address, arguments.column_count - column),
            )
        transpose_block(values + column * _VECTOR_BYTES, _VECTOR_BYTES, transpose_buffer, _VECTOR_BYTES)


@inline
def _apply_butterflies(group: int, step: int) -> None:
    """Apply two stages of the Hadamard transform."""
    for index in range(HADAMARD_SIZE // 4):
        address = group + (index + 3 * (index & -step)) * _VECTOR_BYTES
        gap = step * _VECTOR_BYTES
        x0 = load(address)
        x1 = load(address + gap)
        x2 = load(address + 2 * gap)
        x3 = load(address + 3 * gap)
        store(address, (x0 + x1) + (x2 + x3))
        store(address + gap, (x0 - x1) + (x2 - x3))
        store(address + 2 * gap, (x0 + x1) - (x2 + x3))
        store(address + 3 * gap, (x0 - x1) - (x2 - x3))


@inline
def _transform_tile(arguments: Any, values: int, factor: Any) -> None:
    for start in range(0, arguments.padded_columns, HADAMARD_SIZE):
        for column in range(start, start + HADAMARD_SIZE):
            address = values + column * _VECTOR_BYTES
            store(address, load(address) * factor * read_f32(arguments.multiplier + 4 * column))
        step = 1
        while step < HADAMARD_SIZE:
            _apply_butterflies(values + start * _VECTOR_BYTES, step)
            step *= 4


@subroutine
def _accumulate_matmul(
    sums: int, row_count: int, matrix: int, row_stride: int, column_stride: int, terms: int, term_count: int
) -> None:
    """`sums[i] += matrix[i, j] * terms[j]`. `row_count` is a multiple of 8, and the strides are in bytes."""
    for row in range(0, row_count, 8):
        sum0 = broadcast(0.0)
        sum1 = broadcast(0.0)
        sum2 = broadcast(0.0)
        sum3 = broadcast(0.0)
        sum4 = broadcast(0.0)
        sum5 = broadcast(0.0)
        sum6 = broadcast(0.0)
        sum7 = broadcast(0.0)
        for index in range(term_count):
            x = load(terms + index * _VECTOR_BYTES)
            address = matrix + row * row_stride + index * column_stride
            sum0 = fma(x, read_f32(address), sum0)
            sum1 = fma(x, read_f32(address + row_stride), sum1)
            sum2 = fma(x, read_f32(address + 2 * row_stride), sum2)
            sum3 = fma(x, read_f32(address + 3 * row_stride), sum3)
            sum4 = fma(x, read_f32(address + 4 * row_stride), sum4)
            sum5 = fma(x, read_f32(address + 5 * row_stride), sum5)
            sum6 = fma(x, read_f32(address + 6 * row_stride), sum6)
            sum7 = fma(x, read_f32(address + 7 * row_stride), sum7)
        address = sums + row * _VECTOR_BYTES
        for row_sum in (sum0, sum1, sum2, sum3, sum4, sum5, sum6, sum7):
            store(address, load(address) + row_sum)
            address += _VECTOR_BYTES


@inline
def _pack_codes(arguments: Any, codes: int, words: int) -> None:
    for group in range(codes, codes + arguments.padded_columns * _VECTOR_BYTES, HADAMARD_SIZE * _VECTOR_BYTES):
        plane_bits = 8
        shift = 0
        while plane_bits:
            if arguments.bits & plane_bits:
                address = group
                mask = 0x01010101 * ((1 << plane_bits) - 1)
                for _ in range(2 * plane_bits):
                    word = broadcast_ints(0)
                    field = 0
                    while field < 8:
                        quad = load_ints(address) | load_ints(address + _VECTOR_BYTES) << 8
                        quad |= (
                            load_ints(address + 2 * _VECTOR_BYTES) << 16 | load_ints(address + 3 * _VECTOR_BYTES) << 24
                        )
                        word |= (quad >> shift & mask) << field
                        address = address + 4 * _VECTOR_BYTES
                        field = field + plane_bits
                    store(words, word)
                    words += _VECTOR_BYTES
                shift += plane_bits
            plane_bits >>= 1


def make_rounding_kernel(has_codebook: bool) -> Callable[..., None]:
    @inline
    def find_nearest(arguments: Any, x: Any) -> Any:
        """Return the nearest grid value, and its index into the codebook arrays, or without a codebook its integer."""
        x = _clamp_values(x, arguments.min_value, arguments.max_value)
        if has_codebook:
            index = round_to_ints(fma(x, 2.0, 255.5))
            return gather_floats(arguments.codebook_values, index), index
        return _round_to_nearest(x), round_to_ints(x)

    @inline
    def search_scale(arguments: Any, block: int, column_count: int) -> Any:
        block_min = broadcast(0.0)
        block_max = broadcast(0.0)
        best_scale = broadcast(0.0)
        best_zero = broadcast(0.0)
        for address in range(block, block + column_count * _VECTOR_BYTES, _VECTOR_BYTES):
            block_min = minimum(block_min, load(address))
            block_max = maximum(block_max, load(address))
        extent = (
            (block_max - block_min) * 0.5
            if arguments.zero_unit
            else where(block_max + block_min > 0.0, block_max, block_min)
        )
        min_error = broadcast(1e38)
        for candidate in range(arguments.candidates, arguments.candidates + 8 * arguments.candidate_count, 8):
            scale = extent * read_f32(candidate)
            zero = broadcast(0.0)
            if arguments.has_integer_scales:
                scale = _clamp_values(_round_to_nearest(scale + where(scale < 0.0, -0.49, 0.49)), -127.0, 127.0)
            inverse = _invert_nonzero(scale)
            if arguments.zero_unit:
                zero = (
                    read_f32(candidate + 4)
                    + (arguments.min_value + arguments.max_value) / 2
                    - (block_max + block_min) * 0.5 * inverse
                )
                zero = _round_to_nearest(_clamp_values(zero / arguments.zero_unit, -128.0, 127.0)) * arguments.zero_unit
            if arguments.candidate_count == 1:
                return scale, zero
            dot_product = broadcast(0.0)
            squared_norm = broadcast(0.0)
            for address in range(block, block + column_count * _VECTOR_BYTES, 2 * _VECTOR_BYTES):
                x = load(address)
                y = load(address + _VECTOR_BYTES)
                rounded_x = find_nearest(arguments, fma(x, inverse, zero))[0] - zero
                rounded_y = find_nearest(arguments, fma(y, inverse, zero))[0] - zero
                dot_product = fma(x, rounded_x, fma(y, rounded_y, dot_product))
                squared_norm = fma(rounded_x, rounded_x, fma(rounded_y, rounded_y, squared_norm))
            scale = dot_product * _invert_nonzero(squared_norm)
            if arguments.has_integer_scales:
                scale = _round_to_nearest(_clamp_values(scale, -127.0, 127.0))
            error = scale * (scale * squared_norm - 2.0 * dot_product)
            is_better = error < min_error
            best_scale = where(is_better, scale, best_scale)
            best_zero = where(is_better, zero, best_zero)
            min_error = minimum(error, min_error)
        return best_scale, best_zero

    @inline
    def round_tile(arguments: Any, values: int, state: int, tile: int) -> Any:
        """Replace `values` with their codes, and write the scales and zero points. Return the last block's scale."""
        compensated = _allocate_span()
        scale = broadcast(0.0)
        zero = broadcast(0.0)
        zero_bytes(state, arguments.rank * _VECTOR_BYTES)
        for start in range(0, arguments.padded_columns, arguments.span_size):
            span_values = values + start * _VECTOR_BYTES
            copy_bytes(compensated, span_values, arguments.span_size * _VECTOR_BYTES)
            term_count = arguments.rank if arguments.basis else min_int(start, arguments.rank)
            if term_count:
                _accumulate_matmul(
                    compensated,
                    arguments.span_size,
                    arguments.update_matrix + 4 * arguments.rank * start,
                    4 * arguments.rank,
                    4,
                    state,
                    term_count,
                )
            if start % arguments.block_size == 0:
                column_count = min_int(arguments.block_size, arguments.padded_columns - start)
                block = start // arguments.block_size
                scale, zero = search_scale(
                    arguments, compensated if column_count == arguments.span_size else span_values, column_count
                )
                if arguments.has_integer_scales:
                    store_bytes(tile + arguments.scales_offset + block * TILE, round_to_ints(scale))
                if arguments.zero_unit:
                    store_bytes(tile + arguments.zeros_offset + block * TILE, round_to_ints(zero / arguments.zero_unit))
            inverse = _invert_nonzero(scale)
            for address in range(0, arguments.span_size * _VECTOR_BYTES, _VECTOR_BYTES):
                value, index = find_nearest(arguments, fma(load(compensated + address), inverse, zero))
                store(compensated + address, (value - zero) * scale - load(span_values + address))
                code = (
                    round_to_ints(gather_floats(arguments.codebook_codes, index))
                    if has_codebook
                    else index + (1 << arguments.bits - 1)
                )
                store(span_values + address, code)
            if arguments.basis:
                _accumulate_matmul(
                    state,
                    arguments.rank,
                    arguments.basis + 4 * arguments.rank * start,
                    4,
                    4 * arguments.rank,
                    compensated,
                    arguments.span_size,
                )
            elif arguments.rank:
                copy_bytes(state + start * _VECTOR_BYTES, compensated, arguments.span_size * _VECTOR_BYTES)
        return scale

    def round_tiles(arguments_address: int, worker: int) -> None:
        arguments = _load_arguments(arguments_address)
        values = (
            arguments.scratch + get_thread_index(worker) * (arguments.padded_columns + arguments.rank) * _VECTOR_BYTES
        )
        for tile_index in range((arguments.row_count + TILE - 1) // TILE):
            if not claim_next_task(worker):
                continue
            _load_tile(arguments, tile_index, values)
            max_magnitude = _find_max_magnitude(values, arguments.padded_columns)
            input_magnitude = broadcast(1.0)
            tile = arguments.tiles + tile_index * arguments.tile_bytes
            if reduce_sum(max_magnitude * 0.0) != 0:
                write_i64(arguments.failed, 1)
                continue
            if arguments.multiplier:
                input_magnitude = maximum(max_magnitude, arguments.min_magnitude)
                _transform_tile(arguments, values, 0.125 / input_magnitude)
                max_magnitude = _find_max_magnitude(values, arguments.padded_columns)
            unit = max_magnitude * arguments.scale_unit
            factor = 1.0 / maximum(unit, arguments.min_magnitude)
            for address in range(values, values + arguments.padded_columns * _VECTOR_BYTES, _VECTOR_BYTES):
                store(address, load(address) * factor)
            scale = round_tile(arguments, values, values + arguments.padded_columns * _VECTOR_BYTES, tile)
            store(tile, (unit if arguments.has_integer_scales else unit * scale) * input_magnitude)
            _pack_codes(arguments, values, tile + arguments.codes_offset)

    return round_tiles
