"""Selects the tile sizes and the split count of `hopper_gemm`, from an estimate of its time."""

from functools import lru_cache
from typing import NamedTuple

import torch

from .input_transform import count_steps
from .problem import MatmulProblem
from .split_k import MAX_SPLITS

_BLOCK_ROWS = 128


class HopperTiling(NamedTuple):
    block_rows: int
    block_tokens: int
    lanes: int  # weight rows per thread: 2 or 4
    stage_count: int
    prefetch_steps: int  # how far the L2 prefetch of the weights runs ahead
    split_count: int
    max_registers: int = 0
    load_depth: int = 2  # steps of weights in flight to registers


@lru_cache(maxsize=4096)
def _search_tiling(
    token_count: int, row_block_count: int, step_count: int, operand_bytes: int, multiprocessor_count: int
) -> HopperTiling:
    """Return the tiling with the least estimated time."""

    def estimate_cycles(tiling: HopperTiling) -> float:
        program_count = row_block_count * -(-token_count // tiling.block_tokens) * tiling.split_count
        wave_count = -(-program_count // multiprocessor_count)
        # Two warpgroups share the tensor cores. Each program also pays for its epilogue, and splits for their sum.
        step_cycles = max(4 * tiling.block_tokens * operand_bytes + 80, 400)
        cycles = wave_count * (-(-step_count // tiling.split_count) * step_cycles + 12 * tiling.block_tokens)
        if tiling.split_count > 1:
            cycles += 3000 + tiling.split_count * token_count * row_block_count // 3
        return cycles

    candidates = (
        HopperTiling(
            block_rows=_BLOCK_ROWS,
            block_tokens=block_tokens,
            lanes=2,
            stage_count=4 if operand_bytes == 1 else 3,
            prefetch_steps=4,
            split_count=split_count,
        )
        for block_tokens in (64, 128, 256)
        for split_count in range(1, MAX_SPLITS + 1)
    )
    return min(candidates, key=estimate_cycles)


def select_tiling(problem: MatmulProblem, dtype: torch.dtype) -> HopperTiling:
    step_count = count_steps(problem)
    row_block_count = problem.count_row_blocks(_BLOCK_ROWS)
    return _search_tiling(len(problem.x), row_block_count, step_count, dtype.itemsize, problem.gpu.multiprocessor_count)
