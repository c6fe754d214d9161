"""Matmul with a float weight, such as a router or an adapter."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .. import ptx
from ..launch import launch_kernel
from ..specialization import DeviceProperties

_MAX_PRODUCTS = 1 << 22  # a larger matmul uses the vendor's library
_TILE_ELEMENTS = 4096


@triton.jit
def dense_gemv_kernel(
    x, x_stride, input_step, weight, output,
    ROW_COUNT: tl.constexpr, COLUMN_COUNT: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
    USE_PDL: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    row = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    x += token * x_stride + tl.program_id(2) * input_step
    weight += tl.program_id(2) * ROW_COUNT * COLUMN_COUNT
    output += (token * tl.num_programs(2) + tl.program_id(2)) * ROW_COUNT
    ptx.wait_for_grid_dependency(USE_PDL, launch_early=True)
    accumulator = tl.zeros((BLOCK_N, BLOCK_K), tl.float32)
    for start in range(0, COLUMN_COUNT, BLOCK_K):
        column = start + tl.arange(0, BLOCK_K)[None, :]
        mask = (row[:, None] < ROW_COUNT) & (column < COLUMN_COUNT)
        weights = tl.load(weight + row[:, None] * COLUMN_COUNT + column, mask, 0.0).to(tl.float32)
        accumulator += weights * tl.load(x + column, column < COLUMN_COUNT, 0.0).to(tl.float32)
    tl.store(output + row, tl.sum(accumulator, 1), row < ROW_COUNT)


def multiply_dense(x: Tensor, weights: Tensor, input_step: int, dtype: torch.dtype, gpu: DeviceProperties) -> Tensor:
    """Return `x[:, i * input_step :][:, :columns] @ weights[i].T` for each i, concatenated. The dtypes may differ."""
    batch_size, row_count, column_count = weights.shape
    if len(x) * weights.numel() > _MAX_PRODUCTS:
        # An fp32 router needs its precision. A weight as large as a vocabulary's is not worth converting.
        operand_dtype = dtype if dtype == torch.float32 and weights.numel() <= _MAX_PRODUCTS else weights.dtype
        x = x.to(operand_dtype)
        weights = weights.detach().to(operand_dtype)
        if batch_size == 1:
            return (x @ weights[0].T).to(dtype)
        vectors = x.unfold(1, column_count, input_step).transpose(0, 1)
        return (vectors @ weights.mT).transpose(0, 1).flatten(1).to(dtype)
    output = x.new_empty((len(x), batch_size * row_count), dtype=dtype)
    block_columns = min(triton.next_power_of_2(column_count), _TILE_ELEMENTS)
    block_rows = min(triton.next_power_of_2(row_count), _TILE_ELEMENTS // block_columns)
    launch_kernel(
        dense_gemv_kernel, (len(x), -(-row_count // block_rows), batch_size),
        x, x.stride(0), input_step, weights, output,
        ROW_COUNT=row_count, COLUMN_COUNT=column_count, BLOCK_N=block_rows, BLOCK_K=block_columns,
        USE_PDL=gpu.is_hopper,
    )  # fmt: skip
    return output
