"""The attention kernel: an online softmax over blocks of a KV cache."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from ...ir import KvCacheDescriptor
from ..compiler.lowering import inline, subroutine, target_isa
from ..compiler.scalar_intrinsics import (
    make_struct_loader,
    max_int,
    min_int,
    prefetch,
    read_f32,
    read_i64,
    read_u8,
    write_f32,
    write_i32,
    zero_bytes,
)
from ..compiler.vector_intrinsics import (
    bitcast_to_ints,
    broadcast,
    exp,
    get_item_size,
    load,
    load_as,
    load_bf16,
    load_ints,
    maximum,
    reduce_sum,
    store,
    store_as,
    transpose_block,
    where,
)
from ..parallel.synchronization import claim_next_task, get_thread_range
from ..program.addressing import load_call_state, resolve_address
from ..program.call_state import CallState
from ..structs import BF16, BOOL, FP16, FP32
from .arguments import KEY_BLOCK, UNLIMITED, AttentionArguments, KeyMask, ScoreTerm
from .microkernel import make_decode_intrinsics, make_prefill_intrinsic

_load_arguments = make_struct_loader(AttentionArguments)
_load_kv_cache = make_struct_loader(KvCacheDescriptor)
_load_key_mask = make_struct_loader(KeyMask)
_load_score_term = make_struct_loader(ScoreTerm)
_INITIAL_MAX = -1e30  # finite, so that a query with no visible key returns zeros


class AttentionHeadView(NamedTuple):
    """One KV head of one sequence, with the queries that attend to it."""

    keys: int
    values: int
    mask: int  # address of the entry for the cache's row 0; or 0
    start: int  # the oldest valid row of the cache
    stop: int
    first_position: int  # the cache row of the first query
    queries: int  # address of the first query of the group's first head
    out: int
    sequence: int  # the indices of the first query in a score term
    first_head: int
    first_token: int


@inline
def _get_first_visible_key(arguments: AttentionArguments, view: AttentionHeadView, token: int) -> int:
    return max_int(view.start, view.first_position + token - arguments.window + 1)


@inline
def _get_visible_stop(arguments: AttentionArguments, view: AttentionHeadView, token: int) -> int:
    return min_int(view.first_position + token + arguments.lookahead + 1, view.stop)


@subroutine
def _add_score_term(
    term_address: int, view: AttentionHeadView, head: int, token: int, keys: tuple[int, int], row: int
) -> None:
    """Add a `ScoreTerm` for one query and the cache rows from `keys[0]` to `keys[1]` to the floats at `row`."""
    term = _load_score_term(term_address)
    source = term.address + view.sequence * term.sequence_stride + (view.first_head + head) * term.head_stride
    source += (view.first_token + token) * term.query_stride
    first_column = keys[0] - view.start
    key_count = keys[1] - keys[0]
    if term.dtype == BOOL:
        for i in range(key_count):
            if read_u8(source + first_column + i) == 0:
                write_f32(row + 4 * i, -math.inf)
    else:
        for i in range(0, key_count, 16):
            values = load_as(term.dtype, source + get_item_size(term.dtype) * (first_column + i), key_count - i)
            store(row + 4 * i, load(row + 4 * i) + values)


@inline
def _sum_score_terms(
    arguments: AttentionArguments, view: AttentionHeadView, head: int, token: int, keys: Any, row: int
) -> None:
    """Write `KEY_BLOCK` floats to `row`."""
    zero_bytes(row, 4 * KEY_BLOCK)
    _add_score_term(arguments.first_term, view, head, token, keys, row)
    if arguments.second_term:
        _add_score_term(arguments.second_term, view, head, token, keys, row)


@subroutine
def _get_output_factor(
    arguments: AttentionArguments, view: AttentionHeadView, head: int, running_max: float, denominator: float
) -> Any:
    total = broadcast(denominator)
    if arguments.sinks:
        address = arguments.sinks + get_item_size(arguments.sinks_dtype) * (view.first_head + head)
        total += exp(broadcast(reduce_sum(load_as(arguments.sinks_dtype, address, 1)) - running_max))
    return 1.0 / maximum(1e-30, total)


@inline
def _apply_softcap(arguments: AttentionArguments, x: Any) -> Any:
    return (1.0 - 2.0 / (exp(x * (2.0 / arguments.softcap)) + 1.0)) * arguments.softcap if arguments.softcap else x


@inline
def _pack_bf16_pair(first: Any, second: Any) -> Any:
    """Round both to bf16, and pack them into the two halves of each lane."""
    return (bitcast_to_ints(first) + 0x8000) >> 16 & 0xFFFF | (bitcast_to_ints(second) + 0x8000) & -0x10000


def _make_decode_attention(head_dim: int, storage_type: str, item_size: int, heads_per_pass: int) -> Any:
    compute_scores, accumulate_values, rotate_lanes = make_decode_intrinsics(head_dim, storage_type, heads_per_pass)
    rotation_count = 16 // heads_per_pass - 1

    @subroutine
    def attend_one_token(
        arguments: AttentionArguments, view: AttentionHeadView, token: int, head: int, head_count: int, scratch: int
    ) -> None:
        """Attend with `head_count` heads of one group. This is memory-bound, so it prefetches the next key block."""
        queries = scratch
        out = scratch + 4 * heads_per_pass * head_dim
        scores = scratch + 8 * heads_per_pass * head_dim
        rescale = scratch + 256 * head_dim
        zero_bytes(scratch, 8 * heads_per_pass * head_dim)
        source = view.queries + token * arguments.queries_stride + 4 * head_dim * head
        for offset in range(0, 4 * head_dim * head_count, 64):
            store(queries + offset, load(source + offset) * arguments.scaling)
        running_max = broadcast(_INITIAL_MAX)
        denominator = broadcast(0.0)
        stop = _get_visible_stop(arguments, view, token)
        for key in range(_get_first_visible_key(arguments, view, token), stop, KEY_BLOCK):
            key_count = min_int(KEY_BLOCK, stop - key)
            keys = view.keys + key * head_dim * item_size
            values = view.values + key * head_dim * item_size
            compute_scores(scores, queries, keys, key_count, values)
            if arguments.softcap:
                for address in range(scores, scores + 4 * heads_per_pass * key_count, 64):
                    store(address, _apply_softcap(arguments, load(address)))
            store(scores + 4 * heads_per_pass * key_count, broadcast(-math.inf))
            for index in range(head_count if arguments.first_term else 0):
                terms = rescale + 128
                _sum_score_terms(arguments, view, head + index, token, (key, key + key_count), terms)
                for i in range(key_count):
                    score = scores + 4 * (heads_per_pass * i + index)
                    write_f32(score, read_f32(score) + read_f32(terms + 4 * i))
            for i in range(key_count if view.mask else 0):
                if read_i64(view.mask + 8 * (key + i)) == 0:
                    for head_index in range(heads_per_pass):
                        write_f32(scores + 4 * (heads_per_pass * i + head_index), -math.inf)
            new_max = running_max
            for address in range(scores, scores + 4 * heads_per_pass * key_count, 64):
                new_max = maximum(new_max, load(address))
            rotated = new_max
            for _ in range(rotation_count):
                rotated = rotate_lanes(rotated)
                new_max = maximum(new_max, rotated)
            store(rescale, exp(running_max - new_max))
            running_max = new_max
            denominator = denominator * load(rescale)
            for address in range(scores, scores + 4 * heads_per_pass * key_count, 64):
                weights = exp(load(address) - running_max)
                denominator += weights
                store(address, weights)
            accumulate_values(out, rescale, scores, values, key_count, keys + key_count * head_dim * item_size)
        rotated = denominator
        for _ in range(rotation_count):
            rotated = rotate_lanes(rotated)
            denominator += rotated
        store(rescale, denominator)
        store(rescale + 64, running_max)
        destination = view.out + token * arguments.out_stride + 4 * head_dim * head
        for head_index in range(head_count):
            totals = rescale + 4 * head_index
            factor = _get_output_factor(arguments, view, head + head_index, read_f32(totals + 64), read_f32(totals))
            for offset in range(4 * head_dim * head_index, 4 * head_dim * (head_index + 1), 64):
                store(destination + offset, load(out + offset) * factor)

    return attend_one_token


def _make_prefill_attention(head_dim: int, dtype: int, item_size: int) -> Any:
    panel_rows, vector_count = target_isa.get().attention_panel_shape
    row_bytes = 64 * vector_count  # of one fp32 value for every query
    # In a bf16 model, queries and attention weights may be bf16 too, two in each lane.
    use_bf16_pairs = dtype == BF16 and head_dim % 32 == 0 and target_isa.get().has_bf16_dot
    word_count = head_dim // 2 if use_bf16_pairs else head_dim  # 32-bit words in a query or a key
    query_dtype = BF16 if use_bf16_pairs else FP32
    compute_scores = make_prefill_intrinsic(4 * word_count, 4, False, use_bf16_pairs)
    accumulate_values = make_prefill_intrinsic(4, 4 * head_dim, True, use_bf16_pairs)

    @inline
    def upcast_rows(source: int, key_count: int, out: int) -> None:
        for index in range(0, key_count * head_dim, 16):
            store(out + 4 * index, load_as(dtype, source + item_size * index, 16))

    @inline
    def interleave_rows(source: int, key_count: int, out: int) -> None:
        for i in range(0, key_count, 2):
            first = source + 2 * head_dim * i
            second = source + 2 * head_dim * min_int(i + 1, key_count - 1)
            for dim in range(0, head_dim, 16):
                store(
                    out + 4 * (i // 2 * head_dim + dim),
                    _pack_bf16_pair(load_bf16(first + 2 * dim), load_bf16(second + 2 * dim)),
                )

    @subroutine
    def attend_many_tokens(
        arguments: AttentionArguments, view: AttentionHeadView, first_query: int, query_count: int, scratch: int
    ) -> None:
        """Attend with `query_count` queries of one group, one in each lane. Queries are ordered as [token][head]."""
        group_size = arguments.head_count // arguments.kv_head_count
        queries = scratch
        out = scratch + 256 * head_dim
        block = scratch + 512 * head_dim
        scores = scratch + 768 * head_dim
        positions = scores + 256 * KEY_BLOCK
        running_max = scores + 256 * (KEY_BLOCK + 1)
        denominator = scores + 256 * (KEY_BLOCK + 2)
        transposed_terms = scores + 256 * (KEY_BLOCK + 3)
        for lane in range(16 * vector_count):
            query = first_query + min_int(lane, query_count - 1)
            write_i32(positions + 4 * lane, view.first_position + query // group_size)
            source = view.queries + query // group_size * arguments.queries_stride + 4 * head_dim * (query % group_size)
            for dim in range(0, head_dim, 16):
                store_as(
                    query_dtype,
                    block + 4 * word_count * lane + dim * (4 * word_count // head_dim),
                    16,
                    load(source + 4 * dim) * arguments.scaling,
                )
        for vector_index in range(vector_count):
            store(running_max + 64 * vector_index, broadcast(_INITIAL_MAX))
            for dim in range(0, word_count, 16):
                transpose_block(
                    queries + row_bytes * dim + 64 * vector_index,
                    row_bytes,
                    block + 64 * word_count * vector_index + 4 * dim,
                    4 * word_count,
                )
        zero_bytes(out, row_bytes * head_dim)
        zero_bytes(denominator, row_bytes)
        min_position = view.first_position + first_query // group_size
        max_position = view.first_position + (first_query + query_count - 1) // group_size
        stop = _get_visible_stop(arguments, view, (first_query + query_count - 1) // group_size)
        for key in range(_get_first_visible_key(arguments, view, first_query // group_size), stop, KEY_BLOCK):
            key_count = min_int(KEY_BLOCK, stop - key)
            keys = view.keys + key * head_dim * item_size
            values = view.values + key * head_dim * item_size
            if not use_bf16_pairs:
                upcast_rows(keys, key_count, block)
            for i in range(0, key_count, panel_rows):
                for offset in range(head_dim * item_size * i, head_dim * item_size * (i + panel_rows), 64):
                    prefetch(values + offset)
                compute_scores(
                    scores + row_bytes * i,
                    (keys if use_bf16_pairs else block) + 4 * word_count * i,
                    queries,
                    word_count,
                )
            for i in range(key_count):
                is_masked = view.mask != 0 and read_i64(view.mask + 8 * (key + i)) == 0
                is_at_edge = key + i > min_position + arguments.lookahead or key + i <= max_position - arguments.window
                if is_masked or arguments.softcap or is_at_edge:
                    for vector_index in range(vector_count):
                        distance = load_ints(positions + 64 * vector_index) - (key + i)
                        address = scores + row_bytes * i + 64 * vector_index
                        is_visible = (distance >= -arguments.lookahead) & (
                            distance < (-UNLIMITED if is_masked else arguments.window)
                        )
                        store(address, where(is_visible, _apply_softcap(arguments, load(address)), -math.inf))
            for first_lane in range(0, query_count if arguments.first_term else 0, 16):
                for lane in range(16):  # the keys in `block` are no longer needed
                    query = first_query + min_int(first_lane + lane, query_count - 1)
                    terms = block + 4 * KEY_BLOCK * lane
                    _sum_score_terms(
                        arguments, view, query % group_size, query // group_size, (key, key + key_count), terms
                    )
                for first_key in range(0, key_count, 16):
                    transpose_block(transposed_terms, 64, block + 4 * first_key, 4 * KEY_BLOCK)
                    for i in range(16):
                        address = scores + row_bytes * (first_key + i) + 4 * first_lane
                        store(address, load(address) + load(transposed_terms + 64 * i))
            for vector_index in range(vector_count):
                new_max = load(running_max + 64 * vector_index)
                other_max = new_max
                for address in range(scores + 64 * vector_index, scores + row_bytes * key_count, row_bytes):
                    updated = maximum(new_max, load(address))
                    new_max = other_max  # two alternating maxima hide the latency
                    other_max = updated
                new_max = maximum(new_max, other_max)
                rescale = exp(load(running_max + 64 * vector_index) - new_max)
                new_denominator = load(denominator + 64 * vector_index) * rescale
                for i in range(0, key_count, 2):
                    address = scores + row_bytes * i + 64 * vector_index
                    even = exp(load(address) - new_max)
                    odd = exp(load(address + row_bytes) - new_max) if i + 1 < key_count else broadcast(0.0)
                    new_denominator += even + odd
                    if use_bf16_pairs:
                        store(address - row_bytes * (i // 2), _pack_bf16_pair(even, odd))
                    else:
                        store(address, even)
                        store(address + row_bytes, odd)
                store(running_max + 64 * vector_index, new_max)
                store(denominator + 64 * vector_index, new_denominator)
                for address in range(out + 64 * vector_index, out + row_bytes * head_dim, row_bytes):
                    store(address, load(address) * rescale)
            if use_bf16_pairs:
                interleave_rows(values, key_count, block)
            else:
                upcast_rows(values, key_count, block)
            for dim in range(0, head_dim, panel_rows):
                for offset in range(KEY_BLOCK * item_size * dim, KEY_BLOCK * item_size * (dim + panel_rows), 64):
                    prefetch(keys + key_count * head_dim * item_size + offset)
                accumulate_values(
                    out + row_bytes * dim,
                    block + 4 * dim,
                    scores,
                    (key_count + 1) // 2 if use_bf16_pairs else key_count,
                )
        for vector_index in range(vector_count):
            for dim in range(0, head_dim, 16):
                transpose_block(
                    block + 64 * head_dim * vector_index + 4 * dim,
                    4 * head_dim,
                    out + row_bytes * dim + 64 * vector_index,
                    row_bytes,
                )
        for lane in range(query_count):
            query = first_query + lane
            factor = _get_output_factor(
                arguments, view, query % group_size, read_f32(running_max + 4 * lane), read_f32(denominator + 4 * lane)
            )
            destination = view.out + query // group_size * arguments.out_stride + 4 * head_dim * (query % group_size)
            for offset in range(0, 4 * head_dim, 64):
                store(destination + offset, load(block + 4 * head_dim * lane + offset) * factor)

    return attend_many_tokens


def make_attention_kernel(head_dim: int, dtype: int, heads_per_pass: int) -> Callable[..., None]:
    """Build the kernel for a KV cache of `dtype`. Decoding processes `heads_per_pass` (1, 2 or 4) heads at a time."""
    storage_type, item_size = {FP32: ("fp32", 4), BF16: ("bf16", 2), FP16: ("fp16", 2)}[dtype]
    attend_one_token = _make_decode_attention(head_dim, storage_type, item_size, heads_per_pass)
    attend_many_tokens = _make_prefill_attention(head_dim, dtype, item_size)
    lane_count = 16 * target_isa.get().attention_panel_shape[1]

    @subroutine
    def make_head_view(
        arguments: AttentionArguments, call: CallState, worker: int, local_sequence: int, kv_head: int
    ) -> AttentionHeadView:
        cache = _load_kv_cache(arguments.cache)
        sequence = call.first_sequence + local_sequence
        first_head = kv_head * (arguments.head_count // arguments.kv_head_count)
        cache_head = (local_sequence if arguments.is_scratch else sequence) * arguments.kv_head_count + kv_head
        cache_offset = cache_head * cache.capacity * head_dim * item_size
        mask = 0
        if arguments.key_mask and _load_key_mask(arguments.key_mask).address:
            key_mask = _load_key_mask(arguments.key_mask)
            mask = key_mask.address + sequence * key_mask.stride + 8 * cache.dropped
        first_row = local_sequence * arguments.query_count
        queries = resolve_address(arguments.queries, call, worker) + first_row * arguments.queries_stride
        token_stop = call.first_token + call.token_count
        stop = cache.stop + token_stop if arguments.has_new_keys else cache.stop
        return AttentionHeadView(
            keys=cache.keys + cache_offset,
            values=cache.values + cache_offset,
            mask=mask,
            start=cache.start,
            stop=stop,
            first_position=stop - arguments.query_count,
            queries=queries + 4 * head_dim * first_head,
            out=arguments.out + first_row * arguments.out_stride + 4 * head_dim * first_head,
            sequence=sequence,
            first_head=first_head,
            first_token=token_stop - arguments.query_count,
        )

    def run_attention(arguments_address: int, worker: int, call_address: int) -> None:
        arguments = _load_arguments(arguments_address)
        call = load_call_state(call_address)
        scratch = resolve_address(arguments.scratch, call, worker)
        group_size = arguments.head_count // arguments.kv_head_count
        if arguments.query_count * group_size < lane_count // 2:
            index, stop = get_thread_range(worker, call.sequence_count * arguments.head_count)
            while index < stop:
                head = index % arguments.head_count % group_size
                head_count = min_int(min_int(heads_per_pass, group_size - head), stop - index)
                kv_head = index % arguments.head_count // group_size
                view = make_head_view(arguments, call, worker, index // arguments.head_count, kv_head)
                for token in range(arguments.query_count):
                    attend_one_token(arguments, view, token, head, head_count, scratch)
                index += head_count
        else:
            for index in range(call.sequence_count * arguments.kv_head_count):
                kv_head = index % arguments.kv_head_count
                view = make_head_view(arguments, call, worker, index // arguments.kv_head_count, kv_head)
                # The longest tasks come first.
                for stop_query in range(arguments.query_count * group_size, 0, -lane_count):
                    if claim_next_task(worker):
                        first_query = max_int(0, stop_query - lane_count)
                        attend_many_tokens(arguments, view, first_query, stop_query - first_query, scratch)

    return run_attention
