"""Matmul for a batch of tokens or for experts, with `tl.dot` in int8, bfloat16 or fp32, on any GPU.

One launch transforms the input for every weight, since repeating the transform in each program would cost more than
the matmul. The weight is the left operand, whose tiles need at least 64 rows, and the tokens are the right operand.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .. import ptx
from ..launch import launch_kernel
from .activation_quantization import prepare_input
from .epilogue import store_outputs
from .input_transform import STEP_COLUMNS, count_padded_columns, count_steps
from .problem import MatmulProblem, locate_row_block, select_item
from .split_k import MAX_SPLITS, allocate_partial_sums, reduce_splits
from .unpack import get_clamped_rows, get_operand_scale, load_operand_rows, load_row_scales, load_stored_rows


@triton.jit(do_not_specialize=["token_count", "steps_per_split"])
def gemm_kernel(
    inputs, token_scales, source_indices, token_count, weights, row_counts, outputs, biases, residual, partial_sums,
    sorted_tokens, token_blocks, expert_stride, steps_per_split,
    SPEC: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
    USE_PTX: tl.constexpr, USE_PDL: tl.constexpr,
):  # fmt: skip
    """A program multiplies BLOCK_N weight rows by BLOCK_M tokens, over `steps_per_split` steps of BLOCK_K columns."""
    dtype: tl.constexpr = inputs.dtype.element_ty
    weight_index, first_row = locate_row_block(tl.program_id(0), row_counts, BLOCK_N)
    weight = select_item(weights, weight_index)
    row_count = select_item(row_counts, weight_index)
    ptx.wait_for_grid_dependency(USE_PDL)
    begin = tl.program_id(1).to(tl.int64) * BLOCK_M
    end = token_count
    if token_blocks is not None:
        token_block = token_blocks + 3 * tl.program_id(1)
        begin = tl.load(token_block + 1)
        end = tl.load(token_block + 2)
        if begin >= end:
            return
        weight += tl.load(token_block) * expert_stride

    row = get_clamped_rows(first_row, row_count, BLOCK_N)
    input_row = begin + tl.arange(0, BLOCK_M)
    source_index = weight_index if source_indices is None else tl.load(source_indices + weight_index)
    clamped_row = source_index.to(tl.int64) * token_count + tl.minimum(input_row, end - 1)
    input_addresses = inputs + (clamped_row * count_padded_columns(SPEC))[None, :]
    accumulator = tl.zeros((BLOCK_N, BLOCK_M), tl.int32 if dtype == tl.int8 else tl.float32)
    split = tl.program_id(2)
    end_step = tl.minimum((split + 1) * steps_per_split, count_padded_columns(SPEC) // BLOCK_K)
    for step in range(split * steps_per_split, end_step):
        start = step * BLOCK_K
        right = tl.load(input_addresses + (start + tl.arange(0, BLOCK_K))[:, None])
        if USE_PTX:
            left = load_operand_rows(weight, first_row, row_count, start, dtype, BLOCK_N, SPEC)
        else:
            left = load_stored_rows(weight, row, start, BLOCK_K, SPEC).to(dtype)
        accumulator = tl.dot(left, right, accumulator, input_precision="ieee", out_dtype=accumulator.dtype)
    y = accumulator.to(tl.float32) * (get_operand_scale(dtype, SPEC) if USE_PTX else 1.0)
    y *= load_row_scales(weight, row, SPEC)[:, None]
    if token_scales is not None:
        y *= tl.load(token_scales + clamped_row)[None, :]

    if partial_sums is not None:
        offset = ((split * token_count + input_row) * tl.num_programs(0) + tl.program_id(0)) * BLOCK_N
        tl.store(partial_sums + offset[None, :] + tl.arange(0, BLOCK_N)[:, None], y, (input_row < end)[None, :])
    else:
        token = input_row
        if token_blocks is not None:
            token = tl.load(sorted_tokens + input_row, input_row < end, 0)
        output_row = (first_row + tl.arange(0, BLOCK_N))[:, None]
        mask = (output_row < row_count) & (input_row < end)[None, :]
        store_outputs(y, outputs, biases, residual, weight_index, (token * row_count)[None, :], output_row, mask)


def _group_tokens_by_expert(expert_indices: Tensor, expert_count: int, block_tokens: int) -> tuple[Tensor, Tensor]:
    """Return the tokens sorted by expert, and blocks (expert, begin, end) of them, without a host synchronization.

    A block covers at most `block_tokens` tokens from `begin`. The block count suffices for any routing, and unused
    blocks have `begin >= end`.
    """
    device = expert_indices.device
    sorted_experts, sorted_tokens = expert_indices.sort(stable=True)
    bounds = torch.searchsorted(sorted_experts, torch.arange(expert_count + 1, device=device))
    block_counts = (bounds.diff() + block_tokens - 1) // block_tokens
    block_ends = block_counts.cumsum(0)
    block = torch.arange(len(expert_indices) // block_tokens + min(expert_count, len(expert_indices)), device=device)
    expert = torch.searchsorted(block_ends, block, right=True).clamp_max(expert_count - 1)
    begin = bounds[expert] + (block - (block_ends - block_counts)[expert]) * block_tokens
    return sorted_tokens, torch.stack([expert, begin, bounds[expert + 1]], 1)


class GemmTiling(NamedTuple):
    block_rows: int
    block_tokens: int
    stage_count: int
    occupancy: int  # concurrent programs per multiprocessor
    warp_count: int = 4
    max_registers: int = 0  # without a limit, ptxas saves registers by spilling, or by serializing matmuls


def select_tiling(problem: MatmulProblem, dtype: torch.dtype) -> GemmTiling:
    """A program may use 227 KB of shared memory on Hopper, 99 KB on other NVIDIA GPUs since Ampere, and else 64 KB."""
    gpu = problem.gpu
    tokens = max(16, triton.next_power_of_2(len(problem.x) // max(problem.expert_count, 1)))
    if dtype == torch.float32:
        return GemmTiling(block_rows=64, block_tokens=16, stage_count=3 if gpu.has_ptx else 2, occupancy=4)
    if not gpu.has_ptx:
        occupancy = 4 if tokens <= 32 else 1
        return GemmTiling(block_rows=64, block_tokens=min(tokens, 64), stage_count=2, occupancy=occupancy)
    if tokens <= 64:
        max_registers = 168 if gpu.is_hopper else 255
        return GemmTiling(block_rows=64, block_tokens=tokens, stage_count=3, occupancy=3, max_registers=max_registers)
    if dtype == torch.int8:
        return GemmTiling(block_rows=128, block_tokens=128, stage_count=3, occupancy=1, warp_count=8)
    if not gpu.is_hopper or problem.spec.bits > 8:
        return GemmTiling(block_rows=64, block_tokens=128, stage_count=2, occupancy=1, max_registers=255)
    if tokens > 128 and problem.spec.bits <= 4 and problem.spec.block_size > 16:
        return GemmTiling(block_rows=128, block_tokens=256, stage_count=3, occupancy=1, warp_count=8)
    return GemmTiling(block_rows=128, block_tokens=128, stage_count=4, occupancy=1, warp_count=8)


def launch_matmul(problem: MatmulProblem, dtype: torch.dtype, tiling: GemmTiling | None = None) -> None:
    """Multiply operands of `dtype`, and accumulate in int32 for int8 and otherwise in fp32."""
    token_count = len(problem.x)
    gpu = problem.gpu
    tiling = tiling or select_tiling(problem, dtype)
    row_block_count = problem.count_row_blocks(tiling.block_rows)
    step_count = count_steps(problem)

    sorted_tokens = None
    token_blocks = None
    if problem.expert_indices is None:
        token_block_count = -(-token_count // tiling.block_tokens)
        max_splits = tiling.occupancy * gpu.multiprocessor_count // (row_block_count * token_block_count)
        steps_per_split = -(-step_count // max(1, min(max_splits, MAX_SPLITS)))
    else:
        sorted_tokens, token_blocks = _group_tokens_by_expert(
            problem.expert_indices, problem.expert_count, tiling.block_tokens
        )
        token_block_count = len(token_blocks)
        steps_per_split = step_count
        problem.outputs[0].zero_()  # for tokens that are routed to no expert
    split_count = -(-step_count // steps_per_split)
    partial_sums = allocate_partial_sums(problem, split_count, tiling.block_rows)

    use_ptx = gpu.has_ptx and dtype != torch.float32
    inputs = prepare_input(problem, dtype, "operand" if use_ptx else "columns", sorted_tokens)
    launch_kernel(
        gemm_kernel, (row_block_count, token_block_count, split_count),
        *inputs, token_count, problem.weights, problem.row_counts, problem.outputs, problem.biases, problem.residual,
        partial_sums, sorted_tokens, token_blocks, problem.expert_stride, steps_per_split,
        SPEC=problem.spec, BLOCK_M=tiling.block_tokens, BLOCK_N=tiling.block_rows, BLOCK_K=STEP_COLUMNS.value,
        USE_PTX=use_ptx, USE_PDL=gpu.is_hopper,
        num_stages=tiling.stage_count, num_warps=tiling.warp_count, max_registers=tiling.max_registers,
    )  # fmt: skip
    if partial_sums is not None:
        reduce_splits(problem, partial_sums)
