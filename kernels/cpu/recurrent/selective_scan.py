"""Mamba 2's selective scan. A task is 16 rows of one head's state."""

from collections.abc import Callable
from typing import Any

from hf_lowbit.kernels.cpu.structs import FP32

from ..compiler.lowering import inline, subroutine
from ..compiler.scalar_intrinsics import (
    make_struct_loader,
    min_int,
    prefetch,
    read_f32,
    write_f32,
    zero_bytes,
)
from ..compiler.vector_intrinsics import (
    broadcast,
    exp,
    fma,
    get_lane_indices,
    load,
    load_as,
    reduce_sum,
    store_as,
    transpose_block,
    where,
)
from ..parallel.synchronization import get_thread_index, get_thread_range
from ..program.addressing import load_call_state, resolve_address
from .arguments import SelectiveScanArguments, get_selective_scan_thread_bytes
from .microkernel import make_block_updater

_load_arguments = make_struct_loader(SelectiveScanArguments)
_MAX_IN_PLACE_TOKENS = 32  # for more, transposing the state costs less than a horizontal sum for each output
_PREFETCH_BYTES = 2048


@subroutine
def _transpose_partial_block(
    destination: int, destination_stride: int, source: int, source_stride: int, row_count: int, column_count: int
) -> None:
    """Transpose `row_count` x `column_count` floats, at most 16 x 16, and access no others."""
    if row_count == 16 and column_count == 16:
        transpose_block(destination, destination_stride, source, source_stride)
        return
    for row in range(row_count):
        for column in range(column_count):
            x = read_f32(source + row * source_stride + 4 * column)
            write_f32(destination + column * destination_stride + 4 * row, x)


def make_selective_scan_kernel(head_size: int, state_size: int) -> Callable[..., None]:
    update_block = make_block_updater(state_size, predicts_next_value=False)
    block_count = -(-head_size // 16)
    block_bytes = get_selective_scan_thread_bytes(head_size, state_size)
    row_bytes = 4 * state_size
    has_partial_block = head_size % 16 != 0
    has_partial_row = state_size % 16 != 0

    @inline
    def update_row(state: int, decay: Any, key: int, x: float, query: int) -> float:
        sums = broadcast(0.0)
        for column in range(0, state_size, 16):
            column_count = state_size - column if has_partial_row else 16
            prefetch(state + 4 * column + _PREFETCH_BYTES)
            updated = fma(load(key + 4 * column), x, load_as(FP32, state + 4 * column, column_count) * decay)
            store_as(FP32, state + 4 * column, column_count, updated)
            sums = where(get_lane_indices() < column_count, fma(updated, load(query + 4 * column), sums), sums)
        return reduce_sum(sums)

    def apply_selective_scan(arguments_address: int, worker: int, call_address: int) -> None:
        arguments = _load_arguments(arguments_address)
        call = load_call_state(call_address)
        inputs = resolve_address(arguments.x, call, worker)
        log_decay = resolve_address(arguments.log_decay, call, worker)
        keys = resolve_address(arguments.keys, call, worker)
        queries = resolve_address(arguments.queries, call, worker)
        block = arguments.scratch + get_thread_index(worker) * arguments.thread_bytes
        head_count = arguments.head_count
        is_transposed = arguments.state == 0 or call.token_count > _MAX_IN_PLACE_TOKENS
        start, stop = get_thread_range(worker, call.sequence_count * head_count * block_count)
        for task in range(start, stop):
            head_index = task // block_count  # over all sequences of the call
            first_feature = 16 * (task - head_index * block_count)
            feature_count = min_int(16, head_size - first_feature) if has_partial_block else 16
            head = head_index % head_count
            first_row = head_index // head_count * call.token_count
            group_offset = row_bytes * (head * arguments.group_count // head_count)
            feature_offset = 4 * (head * head_size + first_feature)
            state_row = (call.first_sequence * head_count + head_index) * head_size + first_feature
            state = arguments.state + state_row * row_bytes
            if is_transposed:
                zero_bytes(block, block_bytes)
                for column in range(0, state_size if arguments.state else 0, 16):
                    column_count = min_int(16, state_size - column)
                    _transpose_partial_block(
                        block + 64 * column, 64, state + 4 * column, row_bytes, feature_count, column_count
                    )
            for row in range(first_row, first_row + call.token_count):
                x = inputs + row * arguments.x_stride + feature_offset
                out = arguments.out + row * arguments.out_stride + feature_offset
                key = keys + row * arguments.keys_stride + group_offset
                query = queries + row * arguments.queries_stride + group_offset
                decay_address = log_decay + row * arguments.log_decay_stride + 4 * head
                decay = exp(broadcast(read_f32(decay_address)))
                if is_transposed:
                    prefetch(x + 2 * arguments.x_stride)
                    prefetch(out + 2 * arguments.out_stride)
                    prefetch(decay_address + 2 * arguments.log_decay_stride)
                    for offset in range(0, row_bytes, 64):
                        prefetch(key + 2 * arguments.keys_stride + offset)
                        prefetch(query + 2 * arguments.queries_stride + offset)
                    store_as(FP32, out, feature_count, update_block(block, decay, key, load(x), query))
                else:
                    for feature in range(feature_count):
                        result = update_row(state + feature * row_bytes, decay, key, read_f32(x + 4 * feature), query)
                        write_f32(out + 4 * feature, result)
            for column in range(0, state_size if is_transposed and arguments.state else 0, 16):
                column_count = min_int(16, state_size - column)
                _transpose_partial_block(
                    state + 4 * column, row_bytes, block + 64 * column, 64, column_count, feature_count
                )

    return apply_selective_scan
