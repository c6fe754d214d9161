"""Split-K: programs multiply ranges of a weight's columns, and one more launch sums their results."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .. import ptx
from ..launch import launch_kernel
from .epilogue import store_outputs
from .problem import MatmulProblem, locate_row_block, select_item

MAX_SPLITS = 8


@triton.jit(do_not_specialize=["split_count"])
def reduce_splits_kernel(
    partial_sums, split_count, row_counts, outputs, biases, residual,
    BLOCK_N: tl.constexpr, MAX_SPLITS: tl.constexpr, USE_PDL: tl.constexpr,
):  # fmt: skip
    """Sum `partial_sums` [splits, tokens, row blocks, BLOCK_N] in a fixed order. Atomics would be nondeterministic."""
    weight_index, first_row = locate_row_block(tl.program_id(0), row_counts, BLOCK_N)
    row_count = select_item(row_counts, weight_index)
    token = tl.program_id(1).to(tl.int64)
    ptx.wait_for_grid_dependency(USE_PDL, launch_early=True)
    split = tl.arange(0, MAX_SPLITS)[:, None]
    offset = ((split * tl.num_programs(1) + token) * tl.num_programs(0) + tl.program_id(0)) * BLOCK_N
    y = tl.sum(tl.load(partial_sums + offset + tl.arange(0, BLOCK_N)[None, :], split < split_count, 0.0), 0)
    row = first_row + tl.arange(0, BLOCK_N)
    store_outputs(y, outputs, biases, residual, weight_index, token * row_count, row, row < row_count)


def allocate_partial_sums(problem: MatmulProblem, split_count: int, block_rows: int) -> Tensor | None:
    """Return fp32 [splits, tokens, row blocks, block_rows], or None for a single split."""
    shape = (split_count, len(problem.x), problem.count_row_blocks(block_rows), block_rows)
    return problem.x.new_empty(shape, dtype=torch.float32) if split_count > 1 else None


def reduce_splits(problem: MatmulProblem, partial_sums: Tensor) -> None:
    split_count, token_count, row_block_count, block_rows = partial_sums.shape
    launch_kernel(
        reduce_splits_kernel, (row_block_count, token_count),
        partial_sums, split_count, problem.row_counts, problem.outputs, problem.biases, problem.residual,
        BLOCK_N=block_rows, MAX_SPLITS=MAX_SPLITS, USE_PDL=problem.gpu.is_hopper, num_warps=1,
    )  # fmt: skip
