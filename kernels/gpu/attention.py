"""Attention over a KV cache, and the append of the new keys and values.

The kernels get queries, keys and values from generated functions, which apply head norms, RoPE and the like. The
addresses of the cache and the masks, and the cache's length, are read from records on the device. For few tokens, the
cache's positions are split among programs, and a second kernel merges their results.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .. import ir
from . import ptx
from .launch import launch_kernel
from .rowwise import compute_tanh
from .specialization import DeviceProperties

MAX_HEAD_DIM = 1024
TRITON_DTYPES = {torch.float32: tl.float32, torch.bfloat16: tl.bfloat16, torch.float16: tl.float16, torch.bool: tl.int8}
_MAX_SPLITS = 32
_MAX_REGISTER_DIM = tl.constexpr(256)  # larger queries are read from memory, in slices
_SLICE_DIM = tl.constexpr(128)
_NO_WINDOW = 1 << 30
_MIN_SCORE = tl.constexpr(-1e30)  # the initial running maximum: finite, so that the difference of two is not NaN

# The record of a `KvCacheDescriptor`, or the keys and values of a slot that exists only during the call.
type Cache = Tensor | tuple[Tensor, ...]


@dataclass(frozen=True)
class HeadSpecialization:
    """The compile-time constants of a `KvSlot`."""

    head_count: int
    head_dim: int
    padded_dim: int


class HeadLoader(NamedTuple):
    """`function(sources, row, head)` returns the features of a head, in fp32."""

    function: Any
    sources: tuple[Any, ...] | None


class AttentionProblem(NamedTuple):
    node: ir.Attention
    gpu: DeviceProperties
    queries: HeadLoader
    new_states: list[HeadLoader]  # the keys and values of one new token, or nothing if they are in the cache
    cache: Cache
    key_mask: Tensor | None  # its record
    score_terms: list[tuple[Tensor, torch.dtype]]  # the record and the dtype of each
    token_count: int
    query_count: int  # the last tokens of each sequence that have a query


@triton.jit
def _locate_cache(record, scratch, head_index, token_count, DTYPE: tl.constexpr, SPEC: tl.constexpr):
    """Return the keys and values of `head_index`, which counts the KV heads of all sequences, and the descriptor."""
    if record is None:
        keys, values = scratch
        capacity = token_count
        start = token_count * 0
        stop = start
        dropped = start
    else:
        keys = tl.multiple_of(tl.load(record).to(tl.pointer_type(DTYPE)), 16)
        values = tl.multiple_of(tl.load(record + 1).to(tl.pointer_type(DTYPE)), 16)
        capacity = tl.load(record + 2)
        start = tl.load(record + 3).to(tl.int32)
        stop = tl.load(record + 4).to(tl.int32)
        dropped = tl.load(record + 5)
    offset = head_index * capacity * SPEC.head_dim
    return keys + offset, values + offset, start, stop, dropped


@triton.jit
def _store_heads(addresses, x, mask, SPEC: tl.constexpr):
    dim = tl.arange(0, SPEC.padded_dim)[None, :]
    tl.store(addresses + dim, tl.broadcast_to(x, (addresses.shape[0], SPEC.padded_dim)), mask & (dim < SPEC.head_dim))


@triton.jit(do_not_specialize=["token_count"])
def append_kv_kernel(
    records, record, scratch, key_sources, value_sources, token_count,
    LOAD_KEYS: tl.constexpr, LOAD_VALUES: tl.constexpr, DTYPE: tl.constexpr, SPEC: tl.constexpr, BLOCK_H: tl.constexpr,
):  # fmt: skip
    """`records` only selects the device."""
    row = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * BLOCK_H + tl.arange(0, BLOCK_H)[:, None]
    mask = head < SPEC.head_count
    head = tl.minimum(head, SPEC.head_count - 1)
    head_index = row // token_count * SPEC.head_count + head
    keys, values, _, stop, _ = _locate_cache(record, scratch, head_index, token_count, DTYPE, SPEC)
    position = stop + row % token_count
    new_keys = LOAD_KEYS(key_sources, row, head)
    new_values = LOAD_VALUES(value_sources, row, head)
    _store_heads(keys + position * SPEC.head_dim, new_keys, mask, SPEC)
    _store_heads(values + position * SPEC.head_dim, new_values, mask, SPEC)


@triton.jit
def _apply_score_term(scores, record, sequence, head, token, column, mask, DTYPE: tl.constexpr):
    if record is not None:
        term = tl.load(record).to(tl.pointer_type(DTYPE)) + sequence * tl.load(record + 1)
        term = tl.load(term + head * tl.load(record + 2) + token * tl.load(record + 3) + column, mask, 0)
        if tl.int8 == DTYPE:
            scores = tl.where(term != 0, scores, -float("inf"))
        else:
            scores += term.to(tl.float32)
    return scores


@triton.jit
def _locate_queries(query_index, head, query_count, GROUP_SIZE: tl.constexpr):
    """Return the token and the query head of each pair. A token past the end is replaced with the last one."""
    return tl.minimum(query_index // GROUP_SIZE, query_count - 1), head * GROUP_SIZE + query_index % GROUP_SIZE


@triton.jit
def _multiply_in_slices(queries, keys, is_stored, SPEC: tl.constexpr):
    """Return the scores of the queries at the addresses `queries` [n, 1], which are too large for the registers."""
    key_rows = keys + tl.arange(0, is_stored.shape[0])[:, None] * SPEC.head_dim
    scores = tl.zeros((queries.shape[0], is_stored.shape[0]), tl.float32)
    for start in range(0, SPEC.head_dim, _SLICE_DIM):
        dim = start + tl.arange(0, _SLICE_DIM)[None, :]
        query = tl.load(queries + dim, dim < SPEC.head_dim, 0.0)
        key_block = tl.load(key_rows + dim, is_stored[:, None] & (dim < SPEC.head_dim), 0.0)
        scores = tl.dot(query, tl.trans(key_block), scores, input_precision="ieee")
    return scores


@triton.jit(do_not_specialize=["token_count", "query_count", "window"])
def attention_kernel(
    output, statistics, query_sources, key_sources, value_sources, record, scratch, key_mask, first_term, second_term,
    sinks, query_buffer, token_count, query_count, window, scale,
    LOAD_QUERIES: tl.constexpr, LOAD_KEYS: tl.constexpr, LOAD_VALUES: tl.constexpr, DTYPE: tl.constexpr,
    FIRST_TERM_DTYPE: tl.constexpr, SECOND_TERM_DTYPE: tl.constexpr, SPEC: tl.constexpr, GROUP_SIZE: tl.constexpr,
    IS_CAUSAL: tl.constexpr, IS_CROSS: tl.constexpr, SOFTCAP: tl.constexpr,
    BLOCK_Q: tl.constexpr, BLOCK_KV: tl.constexpr, USE_PDL: tl.constexpr,
):  # fmt: skip
    """A program handles BLOCK_Q (token, query head) pairs of one KV head, over one split of the cache's positions."""
    block_count = (query_count * GROUP_SIZE + BLOCK_Q - 1) // BLOCK_Q
    sequence = (tl.program_id(0) // block_count).to(tl.int64)
    first_query = (block_count - 1 - tl.program_id(0) % block_count) * BLOCK_Q  # the longest programs start first
    head = tl.program_id(1)
    split = tl.program_id(2)
    head_index = sequence * SPEC.head_count + head
    keys, values, start, stop, dropped = _locate_cache(record, scratch, head_index, token_count, DTYPE, SPEC)
    skipped_count = token_count - query_count
    query_start = stop + skipped_count  # the position of the first query
    if IS_CROSS:
        begin = start
        end = stop
    else:
        begin = tl.maximum(start, query_start + first_query // GROUP_SIZE + 1 - window)
        last_token = (first_query + BLOCK_Q - 1) // GROUP_SIZE
        end = query_start + tl.minimum(query_count, last_token + (1 if IS_CAUSAL else window))
    begin += split * BLOCK_KV
    if key_mask is not None:
        key_flags = tl.load(key_mask).to(tl.pointer_type(tl.int64)) + sequence * tl.load(key_mask + 1) + dropped
        mask_end = tl.where(tl.load(key_mask) != 0, end, 0)
    if USE_PDL and key_sources is not None and begin < end:
        prefetch_offset = begin.to(tl.int64) * SPEC.head_dim
        byte_count = tl.minimum(BLOCK_KV, end - begin) * SPEC.head_dim * (DTYPE.primitive_bitwidth // 8)
        ptx.prefetch_l2(keys + prefetch_offset, byte_count)
        ptx.prefetch_l2(values + prefetch_offset, byte_count)
    # The records are safe to read before the wait: a copy wrote them, and it ended before the first kernel started.
    ptx.wait_for_grid_dependency(USE_PDL, launch_early=True)

    query_index = first_query + tl.arange(0, BLOCK_Q)[:, None]
    query_mask = query_index < query_count * GROUP_SIZE
    token, query_head = _locate_queries(query_index, head, query_count, GROUP_SIZE)
    if query_buffer is None:
        query = LOAD_QUERIES(query_sources, sequence * query_count + token, query_head)
    else:  # 16 at a time, through memory, which takes fewer registers
        for first in tl.range(0, BLOCK_Q, 16, loop_unroll_factor=1):
            tokens, heads = _locate_queries(
                first_query + first + tl.arange(0, 16)[:, None], head, query_count, GROUP_SIZE
            )
            rows = sequence * query_count + tokens
            addresses = query_buffer + (rows * SPEC.head_count * GROUP_SIZE + heads) * SPEC.head_dim
            _store_heads(addresses, LOAD_QUERIES(query_sources, rows, heads), tokens >= 0, SPEC)
        tl.debug_barrier()
    if key_sources is not None:  # One new token. Programs write the same values, so they need no synchronization.
        zero = tl.zeros((1, 1), tl.int32)
        new_row = stop.to(tl.int64) + zero
        new_key = LOAD_KEYS(key_sources, sequence, head + zero)
        new_value = LOAD_VALUES(value_sources, sequence, head + zero)
        _store_heads(keys + new_row * SPEC.head_dim, new_key, zero == 0, SPEC)
        _store_heads(values + new_row * SPEC.head_dim, new_value, zero == 0, SPEC)
        tl.debug_barrier()
    dim = tl.arange(0, SPEC.padded_dim)[None, :]
    if query_buffer is None:
        query = tl.broadcast_to(tl.where(dim < SPEC.head_dim, query, 0.0), (BLOCK_Q, SPEC.padded_dim)).to(DTYPE)
    else:
        query_row = (sequence * query_count + token) * SPEC.head_count * GROUP_SIZE + query_head
        stored_queries = query_buffer + query_row * SPEC.head_dim
        query = tl.load(stored_queries + dim, dim < SPEC.head_dim, 0.0)

    running_max = tl.full((BLOCK_Q,), _MIN_SCORE, tl.float32)
    denominator = tl.zeros((BLOCK_Q,), tl.float32)
    if sinks is not None:
        sink = tl.load(sinks + head * GROUP_SIZE + (first_query + tl.arange(0, BLOCK_Q)) % GROUP_SIZE).to(tl.float32)
        running_max = tl.maximum(running_max, sink)
        denominator = tl.where(split == 0, tl.exp(sink - running_max), 0.0)
    accumulator = tl.zeros(query.shape, tl.float32)
    element_offset = tl.arange(0, BLOCK_KV)[:, None] * SPEC.head_dim + dim
    for first_position in range(begin, end, tl.num_programs(2) * BLOCK_KV):
        position = first_position + tl.arange(0, BLOCK_KV)
        block_offset = tl.cast(first_position, tl.int64) * SPEC.head_dim
        is_stored = position < end
        kv_mask = is_stored[:, None] & (dim < SPEC.head_dim)
        if SPEC.padded_dim <= _MAX_REGISTER_DIM:
            key_block = tl.load(keys + block_offset + element_offset, kv_mask, 0.0)
            scores = tl.dot(query, tl.trans(key_block), input_precision="ieee")
        else:
            scores = _multiply_in_slices(stored_queries, keys + block_offset, is_stored, SPEC)
        scores *= scale
        if SOFTCAP > 0:
            scores = compute_tanh(scores / SOFTCAP) * SOFTCAP
        term_index = (sequence, query_head, skipped_count + token, position[None, :] - start, is_stored[None, :])
        scores = _apply_score_term(scores, first_term, *term_index, FIRST_TERM_DTYPE)
        scores = _apply_score_term(scores, second_term, *term_index, SECOND_TERM_DTYPE)
        distance = query_start + token - position[None, :]
        if IS_CROSS:
            is_visible = is_stored[None, :]
        elif IS_CAUSAL:
            is_visible = distance.to(tl.uint32) < tl.cast(window, tl.uint32)  # a future position exceeds any window
        else:
            is_visible = is_stored[None, :] & (tl.abs(distance) < window)
        if key_mask is not None:
            is_visible &= (tl.load(key_flags + position, position < mask_end, 1) != 0)[None, :]
        scores = tl.where(is_visible, scores, -float("inf"))
        new_max = tl.maximum(running_max, tl.max(scores, 1))
        weights = tl.exp(scores - new_max[:, None])
        correction = tl.exp(running_max - new_max)
        value_block = tl.load(values + block_offset + element_offset, kv_mask, 0.0)
        accumulator *= correction[:, None]
        accumulator = tl.dot(weights.to(DTYPE), value_block, accumulator, input_precision="ieee")
        running_max = new_max
        denominator = denominator * correction + tl.sum(weights, 1)

    first_index = sequence * query_count * SPEC.head_count * GROUP_SIZE * tl.num_programs(2) + split
    output_index = first_index + (token * SPEC.head_count * GROUP_SIZE + query_head) * tl.num_programs(2)
    if statistics is None:
        accumulator /= tl.where(denominator == 0, 1.0, denominator)[:, None]  # a padding token may attend to nothing
    else:
        tl.store(statistics + 2 * output_index, running_max[:, None], query_mask)
        tl.store(statistics + 2 * output_index + 1, denominator[:, None], query_mask)
    tl.store(output + output_index * SPEC.head_dim + dim, accumulator, query_mask & (dim < SPEC.head_dim))


@triton.jit(do_not_specialize=["split_count"])
def merge_splits_kernel(
    partial_sums, statistics, split_count, output, SPEC: tl.constexpr, MAX_SPLITS: tl.constexpr, USE_PDL: tl.constexpr
):
    ptx.wait_for_grid_dependency(USE_PDL, launch_early=True)
    head = tl.program_id(0).to(tl.int64)
    split = tl.arange(0, MAX_SPLITS)
    dim = tl.arange(0, SPEC.padded_dim)
    index = head * split_count + split
    split_mask = split < split_count
    maximums = tl.load(statistics + 2 * index, split_mask, _MIN_SCORE)
    correction = tl.exp(maximums - tl.max(maximums))
    denominator = tl.sum(correction * tl.load(statistics + 2 * index + 1, split_mask, 0.0))
    mask = split_mask[:, None] & (dim < SPEC.head_dim)[None, :]
    sums = tl.load(partial_sums + index[:, None] * SPEC.head_dim + dim[None, :], mask, 0.0)
    y = tl.sum(correction[:, None] * sums, 0) / tl.where(denominator == 0, 1.0, denominator)
    tl.store(output + head * SPEC.head_dim + dim, y, dim < SPEC.head_dim)


def _specialize_slot(slot: ir.KvSlot) -> HeadSpecialization:
    padded_dim = triton.next_power_of_2(slot.head_dim)
    return HeadSpecialization(head_count=slot.head_count, head_dim=slot.head_dim, padded_dim=padded_dim)


def _split_cache(cache: Cache) -> tuple[Tensor | None, tuple[Tensor, ...] | None]:
    return (cache, None) if isinstance(cache, Tensor) else (None, cache)


def _select_tiling(query_count: int, head_dim: int, dtype: torch.dtype, gpu: DeviceProperties) -> tuple[int, int, int]:
    """Return BLOCK_Q, BLOCK_KV and the warp count: the largest that do not spill registers."""
    if not gpu.has_tensor_cores or dtype == torch.float32 or head_dim > 512:
        return 16, 16, 4 if head_dim <= 128 else 8
    if head_dim > 128:
        return 16 if query_count <= 16 else 32, 32, 8
    if query_count <= 64:
        return 16 if query_count <= 16 else 32, 64, 4
    return (64, 32, 4) if gpu.has_ptx and not gpu.is_hopper else (128, 32, 8)


def append_kv(
    records: Tensor, slot: ir.KvSlot, cache: Cache, new_states: list[HeadLoader], sequence_count: int, token_count: int
) -> None:
    """Append keys and values to a cache that has enough capacity."""
    spec = _specialize_slot(slot)
    keys, values = new_states
    block_heads = min(triton.next_power_of_2(slot.head_count), 1024 // spec.padded_dim)
    launch_kernel(
        append_kv_kernel, (sequence_count * token_count, -(-slot.head_count // block_heads)),
        records, *_split_cache(cache), keys.sources, values.sources, token_count,
        LOAD_KEYS=keys.function, LOAD_VALUES=values.function, DTYPE=TRITON_DTYPES[slot.dtype], SPEC=spec,
        BLOCK_H=block_heads, num_warps=max(1, block_heads * spec.padded_dim // 256),
    )  # fmt: skip


def compute_attention(problem: AttentionProblem, output: Tensor) -> None:
    """Write the contiguous `output` [sequences * query_count, heads * head size]."""
    node = problem.node
    gpu = problem.gpu
    slot = node.slot
    spec = _specialize_slot(slot)
    head_count = node.queries.width // slot.head_dim
    group_size = head_count // slot.head_count
    pair_count = problem.query_count * group_size
    is_sliced = spec.padded_dim > _MAX_REGISTER_DIM.value
    block_queries, block_positions, warp_count = _select_tiling(pair_count, spec.padded_dim, slot.dtype, gpu)
    if problem.score_terms and not gpu.is_hopper:  # each score has its own address
        block_queries = min(block_queries, 32)
        block_positions = min(block_positions, 32)
    block_count = len(output) // problem.query_count * -(-pair_count // block_queries)
    split_count = max(1, min(2 * gpu.multiprocessor_count // (block_count * slot.head_count), _MAX_SPLITS))

    partial_sums = output
    statistics = None
    if split_count > 1:
        partial_sums = output.new_empty(len(output), head_count, split_count, spec.head_dim, dtype=torch.float32)
        statistics = output.new_empty(len(output), head_count, split_count, 2, dtype=torch.float32)
    loaders = problem.new_states or [HeadLoader(function=None, sources=None)] * 2
    (load_keys, key_sources), (load_values, value_sources) = loaders
    needs_buffer = is_sliced or (block_queries >= 64 and not gpu.is_hopper)
    query_buffer = torch.empty_like(output, dtype=slot.dtype) if needs_buffer else None
    terms = [*problem.score_terms, *[(None, torch.float32)] * 2]
    launch_kernel(
        attention_kernel, (block_count, slot.head_count, split_count),
        partial_sums, statistics, problem.queries.sources, key_sources, value_sources, *_split_cache(problem.cache),
        problem.key_mask, terms[0][0], terms[1][0], node.sinks, query_buffer,
        problem.token_count, problem.query_count, min(node.window or _NO_WINDOW, _NO_WINDOW), float(node.scaling),
        LOAD_QUERIES=problem.queries.function, LOAD_KEYS=load_keys, LOAD_VALUES=load_values,
        DTYPE=TRITON_DTYPES[slot.dtype], FIRST_TERM_DTYPE=TRITON_DTYPES[terms[0][1]],
        SECOND_TERM_DTYPE=TRITON_DTYPES[terms[1][1]], SPEC=spec, GROUP_SIZE=group_size,
        IS_CAUSAL=node.is_causal, IS_CROSS=node.append is None, SOFTCAP=float(node.softcap),
        BLOCK_Q=block_queries, BLOCK_KV=block_positions, USE_PDL=gpu.is_hopper,
        num_stages=2 if gpu.has_ptx and gpu.has_tensor_cores and not is_sliced else 1, num_warps=warp_count,
        max_registers=255 if gpu.has_ptx and spec.padded_dim > 128 else 0,
    )  # fmt: skip
    if split_count > 1:
        launch_kernel(
            merge_splits_kernel, (len(output) * head_count,),
            partial_sums, statistics, split_count, output, SPEC=spec, MAX_SPLITS=_MAX_SPLITS, USE_PDL=gpu.is_hopper,
        )  # fmt: skip
