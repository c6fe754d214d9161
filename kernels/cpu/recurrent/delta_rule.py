"""The gated delta rule. A task is 16 columns of one head's state, which stay in the L1 cache for a tile of tokens."""

from collections.abc import Callable

from hf_lowbit.kernels.cpu.structs import FP32, align_size

from ..compiler.llvm_builder import FLOATS, emit_call
from ..compiler.lowering import inline
from ..compiler.scalar_intrinsics import define_intrinsic, make_struct_loader, min_int, prefetch, read_f32
from ..compiler.vector_intrinsics import (
    Floats,
    broadcast,
    exp,
    fma,
    get_lane_indices,
    load,
    load_as,
    reduce_sum,
    store,
    store_as,
    where,
)
from ..parallel.synchronization import get_thread_index, get_thread_range
from ..program.addressing import load_call_state, resolve_address
from .arguments import DELTA_RULE_TILE_TOKENS, DeltaRuleArguments, get_delta_rule_token_bytes
from .microkernel import make_block_updater

_load_arguments = make_struct_loader(DeltaRuleArguments)
_compute_sqrt = define_intrinsic(Floats)(lambda builder, x: emit_call(builder, "llvm.sqrt.v16f32", FLOATS, x))


def make_delta_rule_kernel(key_size: int, value_size: int) -> Callable[..., None]:
    update_block = make_block_updater(key_size, predicts_next_value=True)
    block_count = -(-value_size // 16)
    block_bytes = 64 * (key_size + 1)  # the last vector is `key @ block` for the next token
    head_bytes = 4 * key_size * value_size
    has_partial_block = value_size % 16 != 0
    has_partial_key = key_size % 16 != 0
    query_scale = key_size**-0.5
    token_bytes = get_delta_rule_token_bytes(key_size)
    key_offset = align_size(4 * key_size)
    decay_offset = 2 * key_offset
    beta_offset = decay_offset + 64

    @inline
    def copy_scaled(destination: int, source: int, scale: float, normalizes: int) -> None:
        factor = broadcast(scale)
        if normalizes:
            squares = broadcast(0.0)
            for column in range(0, key_size, 16):
                x = load(source + 4 * column)
                if has_partial_key:
                    x = where(get_lane_indices() < key_size - column, x, 0.0)
                squares = fma(x, x, squares)
            factor = factor / _compute_sqrt(broadcast(reduce_sum(squares)) + 1e-6)
        for offset in range(0, key_offset, 64):
            store(destination + offset, load(source + offset) * factor)

    @inline
    def load_block(block: int, state: int, column_count: int, key: int) -> None:
        prediction = broadcast(0.0)
        for row in range(key_size):
            x = load_as(FP32, state + 4 * value_size * row, column_count) if state else broadcast(0.0)
            store(block + 64 * row, x)
            prediction = fma(x, read_f32(key + 4 * row), prediction)
        store(block + 64 * key_size, prediction)

    def apply_delta_rule(arguments_address: int, worker: int, call_address: int) -> None:
        arguments = _load_arguments(arguments_address)
        call = load_call_state(call_address)
        queries = resolve_address(arguments.queries, call, worker)
        keys = resolve_address(arguments.keys, call, worker)
        values = resolve_address(arguments.values, call, worker)
        log_decay = resolve_address(arguments.log_decay, call, worker)
        beta = resolve_address(arguments.beta, call, worker)
        tile = arguments.scratch + get_thread_index(worker) * arguments.thread_bytes
        blocks = tile + (DELTA_RULE_TILE_TOKENS + 1) * token_bytes
        block_stride = block_bytes if call.token_count > DELTA_RULE_TILE_TOKENS else 0  # one tile reuses one block
        head_count = arguments.value_head_count
        start, stop = get_thread_range(worker, call.sequence_count * head_count * block_count)
        task = start
        while task < stop:
            head_index = task // block_count  # over all sequences of the call
            first_block = task - head_index * block_count
            stop_block = min_int(block_count, stop - head_index * block_count)
            head = head_index % head_count
            first_row = head_index // head_count * call.token_count
            key_head_offset = 4 * key_size * (head * arguments.key_head_count // head_count)
            state = arguments.state + (call.first_sequence * head_count + head_index) * head_bytes
            if arguments.state and task == start:  # each head prefetches the next one
                for offset in range(0, head_bytes, 64):
                    prefetch(state + offset)
            task += stop_block - first_block
            for first_token in range(0, call.token_count, DELTA_RULE_TILE_TOKENS):
                remaining_count = call.token_count - first_token
                for token in range(min_int(DELTA_RULE_TILE_TOKENS + 1, remaining_count)):
                    row = first_row + first_token + token
                    prepared = tile + token * token_bytes
                    query = queries + row * arguments.queries_stride + key_head_offset
                    key = keys + row * arguments.keys_stride + key_head_offset
                    copy_scaled(prepared, query, query_scale, arguments.normalizes_keys)
                    copy_scaled(prepared + key_offset, key, 1.0, arguments.normalizes_keys)
                    decay = exp(broadcast(read_f32(log_decay + row * arguments.log_decay_stride + 4 * head)))
                    store(prepared + decay_offset, decay)
                    store(prepared + beta_offset, broadcast(read_f32(beta + row * arguments.beta_stride + 4 * head)))
                for block_index in range(first_block, stop_block):
                    block = blocks + block_index * block_stride
                    column_count = value_size - 16 * block_index if has_partial_block else 16
                    state_columns = state + 64 * block_index if arguments.state else 0
                    value_offset = 4 * head * value_size + 64 * block_index
                    if first_token == 0:
                        load_block(block, state_columns, column_count, tile + key_offset)
                    for token in range(min_int(DELTA_RULE_TILE_TOKENS, remaining_count)):
                        row = first_row + first_token + token
                        prepared = tile + token * token_bytes
                        key = prepared + key_offset
                        value = values + row * arguments.values_stride + value_offset
                        out = arguments.out + row * arguments.out_stride + value_offset
                        decay = load(prepared + decay_offset)
                        delta = (load(value) - decay * load(block + 64 * key_size)) * load(prepared + beta_offset)
                        if token + 1 < remaining_count:
                            prefetch(value + 2 * arguments.values_stride)
                            prefetch(out + 2 * arguments.out_stride)
                            result = update_block(block, decay, key, delta, prepared, key + token_bytes)
                        else:
                            next_state = state + head_bytes + 64 * key_size * block_index
                            prefetched = next_state if arguments.state and task < stop else block
                            result = update_block(block, decay, key, delta, prepared, key, prefetched)
                        store_as(FP32, out, column_count, result)
                    if state_columns and remaining_count <= DELTA_RULE_TILE_TOKENS:
                        for row in range(key_size):
                            store_as(FP32, state_columns + 4 * value_size * row, column_count, load(block + 64 * row))

    return apply_delta_rule
