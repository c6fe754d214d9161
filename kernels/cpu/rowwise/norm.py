"""RMSNorm and LayerNorm of one token, for other kernels to call."""

import math
from typing import Any

from numba import float32

from hf_lowbit.kernels.cpu.structs import FP32

from ..compiler.lowering import inline, subroutine
from ..compiler.scalar_intrinsics import make_struct_loader
from ..compiler.vector_intrinsics import (
    broadcast,
    fma,
    get_item_size,
    get_lane_indices,
    load,
    load_as,
    reduce_sum,
    store,
    where,
)
from .arguments import NormArguments

_load_norm = make_struct_loader(NormArguments)


@inline
def _subtract_mean(row: int, feature_count: int) -> Any:
    """Subtract the mean from the zero-padded `row`, and return each lane's sum of squares."""
    sums = broadcast(0.0)
    squares = broadcast(0.0)
    for column in range(0, feature_count, 16):
        sums += load(row + 4 * column)
    mean = reduce_sum(sums) / float32(feature_count)
    for column in range(0, feature_count, 16):
        value = where(get_lane_indices() < feature_count - column, load(row + 4 * column) - mean, 0.0)
        squares = fma(value, value, squares)
        store(row + 4 * column, value)
    return squares


@subroutine
def load_normalized_row(x: int, dtype: int, feature_count: int, norm: int, out: int) -> None:
    """Copy the row `x` to `out` as fp32, zero-padded to whole vectors. Apply the `NormArguments` at `norm`, if any."""
    squares = broadcast(0.0)
    item_size = get_item_size(dtype)
    fp32_prefix = feature_count & -16 if dtype == FP32 else 0
    for column in range(0, fp32_prefix, 16):
        value = load(x + 4 * column)
        squares = fma(value, value, squares)
        store(out + 4 * column, value)
    for column in range(fp32_prefix, feature_count, 16):
        value = load_as(dtype, x + item_size * column, feature_count - column)
        squares = fma(value, value, squares)
        store(out + 4 * column, value)
    if norm:
        parameters = _load_norm(norm)
        if parameters.is_centered:
            squares = _subtract_mean(out, feature_count)
        factor = float32(1.0) / math.sqrt(reduce_sum(squares) / float32(feature_count) + float32(parameters.epsilon))
        for column in range(0, feature_count, 16):
            value = load(out + 4 * column) * factor
            if parameters.weight:
                weight = parameters.weight + get_item_size(parameters.dtype) * column
                value *= load_as(parameters.dtype, weight, feature_count - column) + parameters.offset
            if parameters.bias:
                value += load_as(
                    parameters.bias_dtype,
                    parameters.bias + get_item_size(parameters.bias_dtype) * column,
                    feature_count - column,
                )
            store(out + 4 * column, value)
