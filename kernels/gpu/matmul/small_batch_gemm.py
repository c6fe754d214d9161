"""Matmul for up to 32 tokens on NVIDIA's tensor cores, which is bound by memory bandwidth.

The kernel is written per thread: each tensor has one element for each thread. So codes go from memory through
registers into `mma`, and a program's warps split the columns, which keeps the GPU occupied on a weight with few rows.
Thread `4 * group + t` of a warp has rows `4 * group` to `4 * group + 3`, and chunk t of a step.
"""

import torch
import triton
import triton.language as tl

from .. import ptx
from ..launch import launch_kernel
from .epilogue import store_outputs
from .input_transform import STEP_COLUMNS, count_padded_columns, count_steps, transform_input
from .problem import MatmulProblem, locate_row_block, select_item
from .unpack import get_operand_scale, load_octet, load_row_scales, unpack_bf16_pairs

MAX_TOKENS = 32
_BLOCK_ROWS = tl.constexpr(32)
_SHARED_STRIDE = tl.constexpr(4 * 36)  # bytes for one token's sums in shared memory, padded against bank conflicts
_PREFETCH_BYTES = 8 << 10  # per tile. A longer prefetch delays the preceding kernel


@triton.jit
def _load_weights(weight, tile, lane, chunk, SPEC: tl.constexpr):
    """Return [octet][row]. A chunk past the end repeats the last one."""
    chunk = tl.minimum(chunk, SPEC.stored_columns // 32 - 1)
    return [[load_octet(weight, (tile, lane, row, 4), chunk, i, SPEC) for row in (0, 1, 2, 3)] for i in (0, 1, 2, 3)]


@triton.jit
def _load_inputs(inputs, token_count, group, chunk, BLOCK_M: tl.constexpr, SPEC: tl.constexpr):
    """Return [eight tokens][octet][pair]."""
    chunk = tl.minimum(chunk, SPEC.stored_columns // 32 - 1)
    fragments = ()  # type: tuple
    for first_token in tl.static_range(0, BLOCK_M, 8):
        token = tl.minimum(first_token + group, token_count - 1)
        address = inputs + ((chunk // 4 * 4 * token_count + token) * 4 + chunk % 4) * 8
        fragments += ([ptx.load_words(address + 32 * index * token_count, 16, False) for index in (0, 1, 2, 3)],)
    return fragments


@triton.jit
def _accumulate_step(accumulators, octets, fragments, SPEC: tl.constexpr):
    """`accumulators` has two `mma` results for each eight tokens."""
    for index in tl.static_range(4):
        rows = [unpack_bf16_pairs(octets[index][row], index, row, SPEC) for row in (0, 1, 2, 3)]
        results = ()  # type: tuple
        for i in tl.static_range(len(accumulators)):
            upper = rows[i % 2 * 2]
            lower = rows[i % 2 * 2 + 1]
            right = fragments[i // 2][index]
            result = accumulators[i]
            for j in tl.static_range(0, 4, 2):
                left = (upper[j], lower[j], upper[j + 1], lower[j + 1])
                result = ptx.mma_bf16(left, (right[j], right[j + 1]), result)
            results += (result,)
        accumulators = results
    return accumulators


@triton.jit
def _store_warp_sums(accumulators, thread, BLOCK_M: tl.constexpr, WARP_COUNT: tl.constexpr):
    """Store `accumulators` in shared memory as [warp, token, row], and return its address."""
    sums = ptx.allocate_shared(WARP_COUNT * BLOCK_M * _SHARED_STRIDE)
    thread_sums = sums + (thread // 32 * BLOCK_M + thread % 4 * 2) * _SHARED_STRIDE + thread // 4 % 8 * 16
    for i in tl.static_range(BLOCK_M // 4):
        upper = accumulators[i // 2 * 2]
        lower = accumulators[i // 2 * 2 + 1]
        address = thread_sums + (i // 2 * 8 + i % 2) * _SHARED_STRIDE
        ptx.store_shared(address, upper[i % 2], upper[i % 2 + 2], lower[i % 2], lower[i % 2 + 2])
    tl.debug_barrier()
    return sums


@triton.jit(do_not_specialize=["token_count"])
def small_batch_gemm_kernel(
    inputs, token_count, weights, row_counts, outputs, biases, residual,
    SPEC: tl.constexpr, BLOCK_M: tl.constexpr, WARP_COUNT: tl.constexpr, PREFETCH_BYTES: tl.constexpr,
    USE_PDL: tl.constexpr,
):  # fmt: skip
    """A program multiplies two tiles by up to BLOCK_M tokens. Each iteration loads the operands of the next."""
    weight_index, first_row = locate_row_block(tl.program_id(0), row_counts, _BLOCK_ROWS)
    weight = select_item(weights, weight_index)
    row_count = select_item(row_counts, weight_index)
    last_tile = (row_count - 1) // 16
    if USE_PDL:
        for i in tl.static_range(2):
            tile_offset = tl.minimum(first_row // 16 + i, last_tile).to(tl.int64) * SPEC.tile_bytes
            ptx.prefetch_l2(weight + SPEC.tiles_offset + tile_offset, PREFETCH_BYTES)
    thread = tl.arange(0, 32 * WARP_COUNT)
    group = thread // 4 % 8
    chunk = thread // 32 * 4 + thread % 4
    tile = tl.minimum(first_row // 16 + group // 4, last_tile) + ptx.wait_for_grid_dependency(USE_PDL)
    lane = group % 4 * 4

    inputs += weight_index.to(tl.int64) * token_count * count_padded_columns(SPEC)
    row_scale = load_row_scales(weight, (tile, thread % 16), SPEC)
    octets = _load_weights(weight, tile, lane, chunk, SPEC)
    zero = tl.zeros(thread.shape, tl.float32)
    accumulators = ()  # type: tuple
    for _ in tl.static_range(BLOCK_M // 4):
        accumulators += ((zero, zero, zero, zero),)
    fragments = _load_inputs(inputs, token_count, group, chunk, BLOCK_M, SPEC)
    for _ in tl.range(STEP_COLUMNS * WARP_COUNT, SPEC.stored_columns, STEP_COLUMNS * WARP_COUNT, loop_unroll_factor=1):
        chunk += 4 * WARP_COUNT
        next_octets = _load_weights(weight, tile, lane, chunk, SPEC)
        next_fragments = _load_inputs(inputs, token_count, group, chunk, BLOCK_M, SPEC)
        accumulators = _accumulate_step(accumulators, octets, fragments, SPEC)
        octets = next_octets
        fragments = next_fragments
    if SPEC.stored_columns % (STEP_COLUMNS.value * WARP_COUNT) != 0:
        is_valid = chunk < SPEC.stored_columns // 32
        fragments = [[[tl.where(is_valid, pair, 0) for pair in octet] for octet in tokens] for tokens in fragments]
    accumulators = _accumulate_step(accumulators, octets, fragments, SPEC)

    sums = _store_warp_sums(accumulators, thread, BLOCK_M, WARP_COUNT) + thread % 32 * 4
    row = first_row + thread % 32
    for first_token in tl.static_range(0, BLOCK_M, WARP_COUNT):
        token = first_token + thread // 32
        y = zero
        for warp in tl.static_range(WARP_COUNT):
            y += ptx.load_shared(sums + (warp * BLOCK_M + token % BLOCK_M) * _SHARED_STRIDE)
        y = y * get_operand_scale(tl.bfloat16, SPEC) * row_scale
        mask = (row < row_count) & (token < token_count)
        store_outputs(y, outputs, biases, residual, weight_index, token * row_count, row, mask)


def supports_problem(problem: MatmulProblem) -> bool:
    max_tokens = MAX_TOKENS if problem.spec.bits <= 8 else MAX_TOKENS // 2  # limited by the register count
    return problem.gpu.has_ptx and len(problem.x) <= max_tokens and problem.has_aligned_weights


def _select_warp_count(problem: MatmulProblem) -> int:
    """A weight with few rows has at most one program per multiprocessor, which then needs twice the warps."""
    is_single_wave = problem.count_row_blocks(_BLOCK_ROWS.value) <= problem.gpu.multiprocessor_count
    max_warps = 16 if is_single_wave and len(problem.x) <= 8 and problem.spec.bits <= 4 else 8
    return min(max_warps, triton.next_power_of_2(count_steps(problem)))


def launch_matmul(problem: MatmulProblem) -> None:
    token_count = len(problem.x)
    warp_count = _select_warp_count(problem)
    launch_kernel(
        small_batch_gemm_kernel, (problem.count_row_blocks(_BLOCK_ROWS.value),),
        transform_input(problem, torch.bfloat16, "threads"), token_count,
        problem.weights, problem.row_counts, problem.outputs, problem.biases, problem.residual,
        SPEC=problem.spec, BLOCK_M=token_count + -token_count % 8, WARP_COUNT=warp_count,
        PREFETCH_BYTES=min(problem.spec.tile_bytes, _PREFETCH_BYTES), USE_PDL=problem.gpu.is_hopper,
        num_warps=warp_count,
        max_registers=255 if len(problem.spec.codebook_words) > 8 else 0,  # or ptxas spills part of the codebook
    )  # fmt: skip
