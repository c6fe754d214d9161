"""The arguments that the matmul kernels share, and how a program selects one of a launch's weights."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ..rowwise import NO_PROLOGUE, Prologue
from ..specialization import DeviceProperties, WeightSpecialization


class MatmulProblem(NamedTuple):
    """`prologue(x) @ W.T + bias + residual`, for one or more weights with one specialization."""

    x: Tensor  # [tokens, columns], with any row stride
    spec: WeightSpecialization
    gpu: DeviceProperties
    weights: tuple[Tensor, ...]  # packed bytes
    outputs: tuple[Tensor, ...]  # contiguous, each [tokens, rows]
    biases: tuple[Tensor, ...] | None = None
    prologue: Prologue = NO_PROLOGUE
    residual: Tensor | None = None  # has the shape of the only output
    expert_indices: Tensor | None = None  # [tokens], if the only weight holds an MoE layer's experts

    @property
    def row_counts(self) -> tuple[int, ...]:
        return tuple(output.shape[1] for output in self.outputs)

    def count_row_blocks(self, block_rows: int) -> int:
        return sum(-(-row_count // block_rows) for row_count in self.row_counts)

    @property
    def has_aligned_weights(self) -> bool:
        """Whether the per-thread kernels can read the weights with 16-byte loads."""
        return all(weight.data_ptr() % 16 == 0 for weight in self.weights)

    @property
    def expert_count(self) -> int:
        return 0 if self.expert_indices is None else self.weights[0].shape[0]

    @property
    def expert_stride(self) -> int:
        return 0 if self.expert_indices is None else self.weights[0].stride(0)


@triton.jit
def locate_row_block(block, row_counts, BLOCK_N: tl.constexpr):
    """Return the weight index and first row of `block`. Blocks of BLOCK_N rows are numbered across all weights."""
    weight_index = block * 0
    local_block = block
    for i in tl.static_range(len(row_counts) - 1):
        block_count = (row_counts[i] + BLOCK_N - 1) // BLOCK_N
        is_later = (weight_index == i) & (local_block >= block_count)
        weight_index = tl.where(is_later, i + 1, weight_index)
        local_block = tl.where(is_later, local_block - block_count, local_block)
    return weight_index, local_block * BLOCK_N


@triton.jit
def select_item(items, index):
    """Return `items[index]`, for a tuple and a run-time index."""
    item = items[0]
    for i in tl.static_range(1, len(items)):
        item = tl.where(index == i, items[i], item)
    return item
