"""Matmul by a float weight that is read in place, such as an adapter or a router.

A few tokens take dot products with the weight's rows. For more, the weight is transposed into panels on the stack.
"""

from collections.abc import Callable
from typing import Any

from numba import types

from hf_lowbit.kernels.cpu.structs import BF16, FP16, FP32

from ..compiler.llvm_builder import (
    F32,
    FLOATS,
    I64,
    LANES,
    Builder,
    Value,
    emit_broadcast,
    emit_call,
    emit_fma,
    emit_load,
    emit_loop,
    emit_prefetch,
    emit_shuffle,
    emit_store,
)
from ..compiler.lowering import inline, target_isa
from ..compiler.scalar_intrinsics import (
    define_intrinsic,
    make_stack_allocator,
    make_struct_loader,
    min_int,
    zero_bytes,
)
from ..compiler.vector_intrinsics import (
    Floats,
    emit_float_load,
    get_lane_indices,
    load,
    load_as,
    store,
    store_as,
    transpose_block,
    where,
)
from ..parallel.synchronization import get_thread_range
from ..program.addressing import load_call_state, resolve_address
from .dense_arguments import DenseArguments

_DOT_ROWS = 4  # rows whose dot products are computed at a time
_PANEL_COLUMNS = 256
_PANEL_VECTORS = 512  # a vector is one column of 16 rows
_MAX_DOT_TOKENS = 19
_load_arguments = make_struct_loader(DenseArguments)
_allocate_square = make_stack_allocator(64 * LANES)
_allocate_panel = make_stack_allocator(64 * _PANEL_VECTORS)


def _emit_row_addresses(builder: Builder, first: Value, stride: Value, valid_count: Value, count: int) -> list[Value]:
    """Return the addresses of `count` rows. Those after the first `valid_count` repeat the last valid one."""
    last_index = builder.sub(valid_count, I64(1))
    indices = [emit_call(builder, "llvm.smin.i64", I64, I64(index), last_index) for index in range(count)]
    return [builder.add(first, builder.mul(index, stride)) for index in indices]


@define_intrinsic(Floats)
def _sum_rows(builder: Builder, square: Value) -> Value:
    """Return the sums of 16 vectors, one in each lane. Each level of the tree halves the number of vectors."""

    def emit_sums(first_row: int, row_count: int) -> Value:
        if row_count == 1:
            return emit_load(builder, square, FLOATS, 64 * first_row)
        half = row_count // 2
        first = emit_sums(first_row, half)
        second = emit_sums(first_row + half, half)
        kept = [lane + LANES if lane & half else lane for lane in range(LANES)]
        swapped = [lane ^ half for lane in kept]
        return builder.fadd(emit_shuffle(builder, first, second, kept), emit_shuffle(builder, first, second, swapped))

    return emit_sums(0, LANES)


def _make_row_multiplier(weight_dtype: int, item_size: int) -> Any:
    storage_type = {FP32: "fp32", BF16: "bf16", FP16: "fp16"}[weight_dtype]

    @define_intrinsic(types.void)
    def multiply_rows(
        builder: Builder, sums: Value, x: Value, weight: Value, row_bytes: Value, row_count: Value, vector_count: Value
    ) -> None:
        """Store the lane-wise dot products of `x` and `_DOT_ROWS` rows at `sums`, and prefetch the following rows."""
        rows = _emit_row_addresses(builder, weight, row_bytes, row_count, _DOT_ROWS)
        distance = emit_call(builder, "llvm.smax.i64", I64, builder.mul(row_bytes, I64(_DOT_ROWS)), I64(2048))
        following_rows = builder.add(weight, distance)

        def emit_body(index: Value, accumulators: list[Value]) -> list[Value]:
            step_bytes = _DOT_ROWS * LANES * item_size
            for offset in range(0, step_bytes, 64):
                emit_prefetch(builder, builder.add(following_rows, builder.mul(index, I64(step_bytes))), offset)
            inputs = emit_load(builder, builder.add(x, builder.mul(index, I64(64))), FLOATS)
            column = builder.mul(index, I64(LANES * item_size))
            return [
                emit_fma(builder, emit_float_load(builder, storage_type, builder.add(row, column)), inputs, accumulator)
                for row, accumulator in zip(rows, accumulators, strict=True)
            ]

        for row, accumulator in enumerate(emit_loop(builder, vector_count, [FLOATS(None)] * _DOT_ROWS, emit_body)):
            emit_store(builder, sums, accumulator, 64 * row)

    return multiply_rows


def _make_panel_multiplier(tile_tokens: int) -> Any:
    @define_intrinsic(types.void)
    def multiply_panel(
        builder: Builder, sums: Value, x: Value, x_stride: Value, token_count: Value, panel: Value, column_count: Value
    ) -> None:
        """Store `x[token] @ panel` at `sums`, for `tile_tokens` tokens and 16 transposed rows."""
        rows = _emit_row_addresses(builder, x, x_stride, token_count, tile_tokens)

        def emit_body(column: Value, accumulators: list[Value]) -> list[Value]:
            weights = emit_load(builder, builder.add(panel, builder.mul(column, I64(64))), FLOATS)
            offset = builder.mul(column, I64(4))
            return [
                emit_fma(
                    builder, emit_broadcast(builder, emit_load(builder, builder.add(row, offset), F32)), weights, y
                )
                for row, y in zip(rows, accumulators, strict=True)
            ]

        for token, accumulator in enumerate(emit_loop(builder, column_count, [FLOATS(None)] * tile_tokens, emit_body)):
            emit_store(builder, sums, accumulator, 64 * token)

    return multiply_panel


def make_dense_kernel(weight_dtype: int) -> Callable[..., None]:
    """`weight_dtype` is FP32, BF16 or FP16."""
    item_size = 4 if weight_dtype == FP32 else 2
    tile_tokens = 8 if "avx512f" in target_isa.get().required_features else 6
    multiply_rows = _make_row_multiplier(weight_dtype, item_size)
    multiply_panel = _make_panel_multiplier(tile_tokens)

    @inline
    def load_weights(arguments: DenseArguments, row: int, column: int) -> Any:
        """Lanes past the end of `row` are from the following rows, or 0 past the end of the weight."""
        index = row * arguments.column_count + column
        remaining_count = arguments.row_count * arguments.column_count - index
        return load_as(weight_dtype, arguments.weight + index * item_size, remaining_count)

    @inline
    def multiply_by_rows(arguments: DenseArguments, inputs: int, worker: int) -> None:
        sums = _allocate_square()
        zero_bytes(sums, 64 * LANES)
        row_bytes = arguments.column_count * item_size
        vector_count = arguments.column_count >> 4
        tail_count = arguments.column_count & 15
        is_in_tail = get_lane_indices() < tail_count
        start, stop = get_thread_range(worker, arguments.row_count)
        for first_row in range(start, stop, LANES):
            row_count = min_int(LANES, stop - first_row)
            for token in range(arguments.token_count):
                x = inputs + token * arguments.x_stride
                for row in range(0, row_count if vector_count else 0, _DOT_ROWS):
                    weight = arguments.weight + (first_row + row) * row_bytes
                    multiply_rows(sums + 64 * row, x, weight, row_bytes, row_count - row, vector_count)
                for row in range(row_count if tail_count else 0):
                    products = load_weights(arguments, first_row + row, 16 * vector_count) * load(x + 64 * vector_count)
                    products = where(is_in_tail, products, 0.0)
                    store(sums + 64 * row, products + load(sums + 64 * row) if vector_count else products)
                store_as(FP32, arguments.out + token * arguments.out_stride + 4 * first_row, row_count, _sum_rows(sums))

    @inline
    def multiply_by_panels(arguments: DenseArguments, inputs: int, worker: int) -> None:
        panel = _allocate_panel()
        square = _allocate_square()
        block_vectors = min_int(_PANEL_COLUMNS, (arguments.column_count + 15) & -16)  # for each 16 rows
        panel_rows = 16 * (_PANEL_VECTORS // block_vectors)
        tile_count = (arguments.token_count + tile_tokens - 1) // tile_tokens
        task, stop = get_thread_range(worker, (arguments.row_count + panel_rows - 1) // panel_rows * tile_count)
        while task < stop:
            first_row = task // tile_count * panel_rows
            row_count = min_int(panel_rows, arguments.row_count - first_row)
            first_tile = task % tile_count
            stop_tile = min_int(tile_count, first_tile + stop - task)
            task += stop_tile - first_tile
            for first_column in range(0, arguments.column_count, _PANEL_COLUMNS):
                column_count = min_int(_PANEL_COLUMNS, arguments.column_count - first_column)
                for row in range(0, row_count, 16):
                    for column in range(0, column_count, 16):
                        for lane in range(16):
                            weight_row = first_row + min_int(row + lane, row_count - 1)
                            store(square + 64 * lane, load_weights(arguments, weight_row, first_column + column))
                        transpose_block(panel + 4 * row * block_vectors + 64 * column, 64, square, 64)
                for first_token in range(first_tile * tile_tokens, stop_tile * tile_tokens, tile_tokens):
                    token_count = min_int(tile_tokens, arguments.token_count - first_token)
                    x = inputs + first_token * arguments.x_stride + 4 * first_column
                    for row in range(0, row_count, 16):
                        block = panel + 4 * row * block_vectors
                        multiply_panel(square, x, arguments.x_stride, token_count, block, column_count)
                        for token in range(token_count):
                            out = arguments.out + (first_token + token) * arguments.out_stride + 4 * (first_row + row)
                            result = load(square + 64 * token)
                            if first_column:
                                result += load_as(FP32, out, row_count - row)
                            store_as(FP32, out, row_count - row, result)

    def multiply_dense(arguments_address: int, worker: int, call_address: int) -> None:
        arguments = _load_arguments(arguments_address)
        inputs = resolve_address(arguments.x, load_call_state(call_address), worker)
        # The shorter the rows, the more their horizontal sums cost relative to a transpose.
        if arguments.token_count <= min_int(_MAX_DOT_TOKENS, 3 + (arguments.column_count >> 3)):
            multiply_by_rows(arguments, inputs, worker)
        else:
            multiply_by_panels(arguments, inputs, worker)

    return multiply_dense
