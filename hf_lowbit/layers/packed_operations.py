"""Matmuls and lookups on a `QuantizedTensor` that the kernels compute without dequantizing it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from hf_lowbit.formats import TILE
from hf_lowbit.kernels import ops

from .observer import compute_observed_linear
from .weight_storage import PackedStorage


class RowRange(NamedTuple):
    """A tensor that is the consecutive `rows` of a packed matrix, or their transpose."""

    storage: PackedStorage
    rows: range
    is_transposed: bool


def find_row_range(tensor: Any) -> RowRange | None:
    storage = getattr(tensor, "weight_storage", None)
    if not isinstance(storage, PackedStorage) or storage.float_values is not None or storage.weight.layout.experts:
        return None
    layout = storage.weight.layout
    strides = (1, layout.rows) if storage.transposed else (layout.columns, 1)
    first_row, remainder = divmod(tensor.storage_offset(), strides[0])
    for is_transposed, step in ((False, 1), (True, -1)):
        if tensor.stride()[::step] == strides and tensor.shape[::step][1] == layout.columns and not remainder:
            rows = range(first_row, first_row + tensor.shape[::step][0])
            return RowRange(storage=storage, rows=rows, is_transposed=is_transposed) if rows else None
    return None


def _is_float_input(value: Any) -> bool:
    return isinstance(value, Tensor) and not hasattr(value, "weight_storage") and value.is_floating_point()


def _multiply_rows(x: Tensor, operand: RowRange, bias: Tensor | None) -> Tensor:
    """Return `x @ W[rows].T + bias`."""
    storage, rows, _ = operand
    weight = storage.fetch_weight()
    is_whole = len(rows) == weight.layout.rows
    observed = [(layer, name) for layer, name in storage.get_owners() if layer.observer is not None]
    if is_whole:
        return compute_observed_linear(*observed[0], x, weight, bias) if observed else ops.linear(x, weight, bias)
    if observed:  # an observer expects the output of every row
        output = compute_observed_linear(*observed[0], x, weight, None)[..., rows.start : rows.stop]
    else:
        tiles = weight.select_tiles(rows.start // TILE, -(-rows.stop // TILE))
        output = ops.linear(x, tiles)[..., rows.start % TILE : rows.start % TILE + len(rows)]
    return output.contiguous() if bias is None else output + bias.to(output.dtype)


def _try_linear(input: Any, weight: Any, bias: Any = None) -> Tensor | None:
    operand = find_row_range(weight)
    if operand is None or operand.is_transposed or not _is_float_input(input) or (bias is not None and bias.ndim != 1):
        return None
    return _multiply_rows(input, operand, bias)


def _try_matmul(input: Any, other: Any, out: Any = None) -> Tensor | None:
    if out is not None:
        return None
    if (operand := find_row_range(other)) and operand.is_transposed and _is_float_input(input):
        return _multiply_rows(input, operand, None)
    if (operand := find_row_range(input)) and not operand.is_transposed and _is_float_input(other) and other.ndim > 1:
        return _multiply_rows(other.mT, operand, None).mT.contiguous()
    return None


def _try_lookup(weight: Any, indices: Any) -> Tensor | None:
    operand = find_row_range(weight)
    if operand is None or operand.is_transposed or len(operand.rows) < operand.storage.weight.layout.rows:
        return None
    if type(indices) is not Tensor or indices.dtype not in (torch.int32, torch.int64):
        return None
    packed = operand.storage.fetch_weight()
    dtype = operand.storage.source_dtype or weight.dtype
    return ops.lookup(indices.to(packed.data.device), packed, dtype).to(weight.dtype)


def _try_embedding(input: Any, weight: Any, padding_idx: Any = None, max_norm: Any = None, **_: Any) -> Tensor | None:
    return _try_lookup(weight, input) if max_norm is None else None


def _try_indexing(weight: Any, indices: Any) -> Tensor | None:
    if type(indices) is not Tensor or indices.dtype != torch.int64 or not indices.ndim:  # a 0-d index gives a view
        return None
    return _try_lookup(weight, torch.where(indices < 0, indices + len(weight), indices))


# Each takes the arguments of its torch function, and returns None if the general path must compute the result.
PACKED_OPERATIONS: dict[Any, Callable[..., Tensor | None]] = {
    F.linear: _try_linear,
    F.embedding: _try_embedding,
    Tensor.__getitem__: _try_indexing,
    **dict.fromkeys((torch.matmul, Tensor.matmul, Tensor.__matmul__, torch.mm, Tensor.mm), _try_matmul),
}
