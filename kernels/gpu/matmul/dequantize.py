"""Dequantizes rows of a weight, in the model's basis: for embedding lookups, gradients and long inputs."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from hf_lowbit.formats import BlockedWeight

from ..launch import launch_kernel
from ..specialization import get_device_properties, specialize_layout
from .input_transform import apply_hadamard, load_column_scales, load_source_columns
from .unpack import get_clamped_rows, load_row_scales, load_stored_rows

_BLOCK_ROWS = 16
_BLOCK_COLUMNS = 256


@triton.jit(do_not_specialize=["row_count"])
def dequantize_kernel(
    weight, row_indices, first_row, row_count, output, SPEC: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr
):
    """Write `row_count` rows: those of `row_indices`, or else those from `first_row`, a multiple of 16."""
    output_row = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    start = tl.program_id(1) * BLOCK_K
    if row_indices is not None:
        index = tl.load(row_indices + output_row, output_row < row_count, 0).to(tl.int32)
        row = (index // 16, index % 16)
    else:
        row = get_clamped_rows(first_row + tl.program_id(0) * BLOCK_N, first_row + row_count, BLOCK_N)
    values = load_stored_rows(weight, row, start, BLOCK_K, SPEC) * load_row_scales(weight, row, SPEC)[:, None]
    if SPEC.has_hadamard:
        values = apply_hadamard(values)
    stored_column = start + tl.arange(0, BLOCK_K)
    if SPEC.has_column_scale:
        values *= load_column_scales(weight, stored_column, SPEC)[None, :]
    column, column_mask = load_source_columns(weight, stored_column, SPEC)
    offset = output_row.to(tl.int64)[:, None] * SPEC.column_count + column[None, :]
    tl.store(output + offset, values, (output_row < row_count)[:, None] & column_mask[None, :])


def dequantize_rows(weight: BlockedWeight, rows: Tensor | range, dtype: torch.dtype) -> Tensor:
    """`rows` is a range that starts at a multiple of 16, or a tensor of valid row indices."""
    layout, data = weight
    allocate = data.new_zeros if layout.permutation else data.new_empty  # a permutation may omit input columns
    output = allocate((len(rows), layout.columns), dtype=dtype)
    row_indices = rows if isinstance(rows, Tensor) else None
    first_row = 0 if isinstance(rows, Tensor) else rows.start
    launch_kernel(
        dequantize_kernel, (-(-len(rows) // _BLOCK_ROWS), -(-layout.padded_columns // _BLOCK_COLUMNS)),
        data, row_indices, first_row, len(rows), output,
        SPEC=specialize_layout(layout, get_device_properties(data.device)), BLOCK_N=_BLOCK_ROWS, BLOCK_K=_BLOCK_COLUMNS,
    )  # fmt: skip
    return output
