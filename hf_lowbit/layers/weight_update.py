"""Decides how new float values are stored in a packed weight, before anything is changed."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from hf_lowbit import quantization
from hf_lowbit.formats import BlockedWeight
from hf_lowbit.formats.packing import get_transform_views
from hf_lowbit.kernels import ops
from hf_lowbit.quantization.row_update import copy_rows, quantize_rows, scale_rows

WIDE_QTYPE = "sym_int8"
MAX_LOST_FRACTION = 0.5  # of the norm of a change; a write that rounding distorts more has not taken effect
DEQUANTIZATION_TOLERANCE = 1e-5  # of a row's largest value: the noise of an fp32 inverse rotation


class WeightWriteError(RuntimeError):
    """A write to a quantized weight cannot take effect. The weight is unchanged."""

    def __init__(self, reason: str) -> None:
        super().__init__(
            f"Cannot write to this quantized weight: {reason}. Keep the layer float with "
            "LowBitConfig(modules_to_not_convert=[...]), or call `weight.requires_grad_()` to dequantize it."
        )


@dataclass(frozen=True)
class MatrixUpdate:
    """New contents for some rows of one matrix of a weight."""

    matrix_index: int
    scaled_rows: Tensor  # rows whose new values are a multiple of their old ones
    scale_factors: Tensor
    replaced_rows: Tensor
    replacement: BlockedWeight | None  # one row for each of `replaced_rows`
    squared_change: float  # over `replaced_rows`
    squared_error: float
    writes_zero_columns: bool  # a column whose scale is 0 cannot hold any other value

    def apply_to(self, weight: BlockedWeight) -> None:
        matrix = weight.get_expert(self.matrix_index) if weight.layout.experts else weight
        scale_rows(matrix, self.scaled_rows, self.scale_factors)
        if self.replacement is not None:
            source_rows = torch.arange(len(self.replaced_rows), device=self.replaced_rows.device)
            copy_rows(self.replacement, source_rows, matrix, self.replaced_rows)


def _match_rows(actual: Tensor, expected: Tensor, dtype: torch.dtype) -> Tensor:
    """Return for each row whether `actual` equals `expected` within the rounding of `dtype`."""
    magnitudes = expected.abs()
    tolerance = 2 * torch.finfo(dtype).eps * magnitudes + DEQUANTIZATION_TOLERANCE * magnitudes.amax(1, keepdim=True)
    return ((actual - expected).abs() <= tolerance).all(1)


def _sum_squares(values: Tensor) -> float:
    return torch.linalg.vector_norm(values, dim=-1).double().square().sum().item()


def plan_matrix_update(
    weight: BlockedWeight, matrix_index: int, first_row: int, old_values: Tensor, new_values: Tensor, dtype: torch.dtype
) -> MatrixUpdate:
    """Plan the change of rows from `first_row` on, from `old_values` to `new_values`, both fp32 [rows, columns]."""
    matrix = weight.get_expert(matrix_index) if weight.layout.experts else weight
    rows = (old_values.to(dtype) != new_values.to(dtype)).any(1).nonzero()[:, 0]
    old_values = old_values[rows]
    new_values = new_values[rows]
    factors = ((old_values * new_values).sum(1) / old_values.square().sum(1)).nan_to_num(0, 0, 0)
    is_scaled = _match_rows(old_values * factors[:, None], new_values, dtype)
    old_values = old_values[~is_scaled]
    new_values = new_values[~is_scaled]
    replacement = quantize_rows(matrix, new_values) if len(new_values) else None
    stored_values = new_values if replacement is None else ops.dequantize(replacement)
    column_scale, _ = get_transform_views(*matrix)
    is_zero_column = ~stored_values.any(0) & ~old_values.any(0)
    has_zero_scale = column_scale is not None and int(column_scale.count_nonzero()) < matrix.layout.columns
    return MatrixUpdate(
        matrix_index=matrix_index,
        scaled_rows=rows[is_scaled] + first_row,
        scale_factors=factors[is_scaled],
        replaced_rows=rows[~is_scaled] + first_row,
        replacement=replacement,
        squared_change=_sum_squares(new_values - old_values),
        squared_error=_sum_squares(new_values - stored_values),
        writes_zero_columns=has_zero_scale and bool(new_values[:, is_zero_column].any()),
    )


def is_lossy(updates: Sequence[MatrixUpdate]) -> bool:
    """Return whether rounding would distort the change by more than MAX_LOST_FRACTION."""
    squared_error = sum(update.squared_error for update in updates)
    return squared_error > MAX_LOST_FRACTION**2 * sum(update.squared_change for update in updates)


def quantize_wider(weight: BlockedWeight, old_values: Tensor, new_values: Tensor) -> BlockedWeight:
    """Quantize `new_values` to WIDE_QTYPE, or raise if that would lose their difference from `old_values` too."""
    if weight.layout.encoding.bits <= 8:
        wide_weight = quantization.quantize_weight(new_values, WIDE_QTYPE, inputs=weight.layout.inputs)
        squared_error = _sum_squares(ops.dequantize(wide_weight) - new_values)
        if squared_error <= MAX_LOST_FRACTION**2 * _sum_squares(new_values - old_values):
            return wide_weight
    bit_count = max(weight.layout.encoding.bits, 8)
    raise WeightWriteError(f"the change is so small that rounding to {bit_count} bits would lose it")
