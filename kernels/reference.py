"""The torch backend: the reference for every kernel, and the fallback on devices without kernels.

Every backend is a module with these functions. Arguments are already validated, inputs are non-empty and
[tokens, columns], and results have the input's dtype.
"""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from hf_lowbit.formats import TILE, BlockedWeight, unpack_weight
from hf_lowbit.formats.dequantization import (
    apply_input_transform,
    apply_transposed_transform,
    dequantize_in_stored_basis,
)
from hf_lowbit.formats.packing import get_transform_views

NAME = "torch"
_CHUNK_SIZE = 1 << 22  # weights dequantized at a time


def _iterate_row_chunks(weight: BlockedWeight) -> Iterator[tuple[slice, Tensor]]:
    layout = weight.layout
    rows_per_chunk = max(1, _CHUNK_SIZE // (TILE * layout.padded_columns)) * TILE
    for start in range(0, layout.rows, rows_per_chunk):
        stop = min(start + rows_per_chunk, layout.rows)
        yield slice(start, stop), dequantize_in_stored_basis(layout, unpack_weight(*weight, range(start, stop)))


def linear(x: Tensor, weight: BlockedWeight, bias: Tensor | None) -> Tensor:
    inputs = apply_input_transform(weight.layout, x, *get_transform_views(*weight))
    with torch.autocast(x.device.type, enabled=False):
        y = torch.cat([inputs @ values.T for _, values in _iterate_row_chunks(weight)], -1)
    return (y if bias is None else y + bias).to(x.dtype)


def linear_many(x: Tensor, weights: Sequence[BlockedWeight], biases: Sequence[Tensor | None]) -> list[Tensor]:
    """Multiply `x` by each of `weights`, such as q, k and v. Their encodings and transforms may differ."""
    return [linear(x, weight, bias) for weight, bias in zip(weights, biases, strict=True)]


def expert_linear(x: Tensor, weight: BlockedWeight, experts: Tensor) -> Tensor:
    """Multiply `x[i]` by expert `experts[i]` of `weight`. An index out of range yields a row of zeros."""
    y = x.new_zeros(len(x), weight.layout.rows)
    for index in experts.unique().tolist():
        if 0 <= index < weight.layout.experts:
            token_mask = experts == index
            y[token_mask] = linear(x[token_mask], weight.get_expert(index), None)
    return y


def input_gradient(grad: Tensor, weight: BlockedWeight) -> Tensor:
    """Return the gradient to the input of `linear`, from the gradient `grad` [tokens, rows] to its output."""
    grad_input = grad.new_zeros(len(grad), weight.layout.padded_columns, dtype=torch.float32)
    for rows, values in _iterate_row_chunks(weight):
        grad_input.addmm_(grad[:, rows].float(), values)
    return (
        apply_transposed_transform(weight.layout, grad_input, *get_transform_views(*weight)).to(grad.dtype).contiguous()
    )


def lookup(ids: Tensor, weight: BlockedWeight, dtype: torch.dtype) -> Tensor:
    """Return the dequantized rows at `ids`. An id out of range raises IndexError, as in `nn.Embedding`."""
    if ((ids < 0) | (ids >= weight.layout.rows)).any():
        raise IndexError(f"token id out of range: the embedding has {weight.layout.rows} rows")
    values = dequantize_in_stored_basis(weight.layout, unpack_weight(*weight, ids))
    return apply_transposed_transform(weight.layout, values, *get_transform_views(*weight)).to(dtype).contiguous()


def dequantize(weight: BlockedWeight, dtype: torch.dtype) -> Tensor:
    """Return the dequantized matrix [rows, columns]."""
    layout = weight.layout
    result = torch.empty(layout.rows, layout.columns, dtype=dtype, device=weight.data.device)
    for rows, values in _iterate_row_chunks(weight):
        result[rows] = apply_transposed_transform(layout, values, *get_transform_views(*weight))
    return result
