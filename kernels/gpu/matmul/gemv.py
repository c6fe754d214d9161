"""Matmul for one token per program, in fp32: one launch, which transforms the input as it streams the weight."""

import triton
import triton.language as tl

from .. import ptx
from ..launch import launch_kernel
from ..rowwise import compute_prologue_factor
from .epilogue import store_outputs
from .input_transform import load_transformed_input
from .problem import MatmulProblem, locate_row_block, select_item
from .unpack import get_clamped_rows, load_octet_values, load_row_scales

_STEP_BYTES = 24 << 10  # weight bytes per iteration. Two iterations in flight hide an H100's memory latency


@triton.jit
def _sum_sequentially(products):
    """Sum over a last axis of size 8. A chain of additions fuses into FMAs, and the tree of `tl.sum` does not."""
    even, odd = tl.split(tl.reshape(products, (products.shape[0], products.shape[1], 2, 2, 2)))
    p04, p26 = tl.split(even)
    p15, p37 = tl.split(odd)
    p0, p4 = tl.split(p04)
    p1, p5 = tl.split(p15)
    p2, p6 = tl.split(p26)
    p3, p7 = tl.split(p37)
    return p0 + p1 + p2 + p3 + p4 + p5 + p6 + p7


@triton.jit
def gemv_kernel(
    x, x_stride, operand, epsilon, weights, row_counts, outputs, biases, residual,
    expert_indices, expert_count, expert_stride,
    SPEC: tl.constexpr, PROLOGUE: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
    STAGE_COUNT: tl.constexpr, USE_PDL: tl.constexpr,
):  # fmt: skip
    """A program computes BLOCK_N outputs of one token. No sum crosses programs, so results are deterministic."""
    weight_index, first_row = locate_row_block(tl.program_id(0), row_counts, BLOCK_N)
    weight = select_item(weights, weight_index)
    row_count = select_item(row_counts, weight_index)
    token = tl.program_id(1).to(tl.int64)
    ptx.wait_for_grid_dependency(USE_PDL)
    if expert_indices is not None:
        expert = tl.load(expert_indices + token)
        is_routed = (expert >= 0) & (expert < expert_count)
        weight += tl.where(is_routed, expert, 0) * expert_stride

    tile, lane = get_clamped_rows(first_row, row_count, BLOCK_N)
    row_scale = load_row_scales(weight, (tile, lane), SPEC)  # loaded before the loop, which hides its latency
    accumulator = tl.zeros((BLOCK_K // 8, BLOCK_N), tl.float32)
    for start in tl.range(0, SPEC.stored_columns, BLOCK_K, num_stages=STAGE_COUNT):
        octet = start // 8 + tl.arange(0, BLOCK_K // 8)
        values, scale = load_octet_values(weight, (tile[None, :], lane[None, :]), octet[:, None], BLOCK_K, SPEC)
        inputs = load_transformed_input(x, operand, token * x_stride, weight, start, BLOCK_K, PROLOGUE, SPEC)
        # This identity gather blocks layout propagation. Without it, every thread would recompute the transform of
        # each input that it needs, which is eight times the work of sharing the results.
        inputs = tl.gather(inputs, tl.arange(0, BLOCK_K), 0)
        accumulator += _sum_sequentially(values * tl.reshape(inputs, (BLOCK_K // 8, 8))[:, None, :]) * scale

    y = tl.sum(accumulator, 0)
    y = y * compute_prologue_factor(x + token * x_stride, epsilon, PROLOGUE, SPEC.column_count) * row_scale
    if expert_indices is not None:
        y = tl.where(is_routed, y, 0.0)
    row = first_row + tl.arange(0, BLOCK_N)
    store_outputs(y, outputs, biases, residual, weight_index, token * row_count, row, row < row_count)


def launch_matmul(problem: MatmulProblem) -> None:
    x = problem.x
    gpu = problem.gpu
    prologue = problem.prologue

    def estimate_time(block_rows: int) -> int:
        """Each program repeats the input transform, which costs about as much as six more rows."""
        return -(-problem.count_row_blocks(block_rows) * len(x) // gpu.multiprocessor_count) * (block_rows + 6)

    block_rows = min((32, 16), key=estimate_time)
    stage_count = 3 if gpu.has_ptx and gpu.has_tensor_cores else 1  # asynchronous copies require Ampere
    max_columns = 8 * _STEP_BYTES // (block_rows * problem.spec.octet_bytes)
    block_columns = min(1 << (max_columns.bit_length() - 1), triton.next_power_of_2(problem.spec.stored_columns))
    launch_kernel(
        gemv_kernel, (problem.count_row_blocks(block_rows), len(x)),
        x, x.stride(0), prologue.operand, prologue.epsilon,
        problem.weights, problem.row_counts, problem.outputs, problem.biases, problem.residual,
        problem.expert_indices, problem.expert_count, problem.expert_stride,
        SPEC=problem.spec, PROLOGUE=prologue.name, BLOCK_N=block_rows, BLOCK_K=block_columns,
        STAGE_COUNT=stage_count, USE_PDL=gpu.is_hopper, num_warps=8,
    )  # fmt: skip
