"""Replaces, adds and removes rows of a quantized matrix, and leaves its other rows bit-identical."""

from dataclasses import replace

import torch
from torch import Tensor

from hf_lowbit.formats import TILE, BlockedWeight
from hf_lowbit.formats.dequantization import apply_input_transform
from hf_lowbit.formats.packing import get_tile_views, get_transform_views, write_transform
from hf_lowbit.quantization.equalization import InputEqualization
from hf_lowbit.quantization.weight import quantize_weight


def _allocate_rows(weight: BlockedWeight, row_count: int) -> BlockedWeight:
    """Return a matrix of `row_count` zero rows with the encoding and the input transform of `weight`."""
    layout = replace(weight.layout, rows=row_count)
    data = weight.data.new_zeros(layout.shape)
    write_transform(layout, data, *get_transform_views(*weight))
    return BlockedWeight(layout=layout, data=data)


def copy_rows(source: BlockedWeight, source_rows: Tensor, target: BlockedWeight, target_rows: Tensor) -> None:
    """Copy rows between matrices of equal width and codes. Scales are cast, and missing zero points become 0."""
    source_views = get_tile_views(*source)
    for name, view in get_tile_views(*target).items():
        part = (
            source_views[name][source_rows // TILE, :, source_rows % TILE]
            if name in source_views
            else view.new_zeros(())
        )
        view[target_rows // TILE, :, target_rows % TILE] = part.to(view.dtype)


def scale_rows(weight: BlockedWeight, rows: Tensor, factors: Tensor) -> None:
    """Multiply `rows` of one matrix by `factors` in place, without rounding any code."""
    get_tile_views(*weight)["row_scale"][rows // TILE, 0, rows % TILE] *= factors


def quantize_rows(weight: BlockedWeight, values: Tensor) -> BlockedWeight:
    """Quantize `values` [rows, columns] with the encoding and the input transform of `weight`."""
    column_scale, permutation = get_transform_views(*weight)
    inverse_scale = None if column_scale is None else column_scale.float().reciprocal().nan_to_num(0, 0, 0)
    transformed = apply_input_transform(weight.layout, values, inverse_scale, permutation)
    # Imported weights have scale and zero point types that the search lacks. Each represents int8 scales exactly.
    encoding = weight.layout.encoding
    encoding = replace(
        encoding,
        scale_type="int8" if encoding.scale_type else None,
        zero_type="fixed8" if encoding.zero_type == "fixed8" else None,
    )
    identity = InputEqualization(
        column_scale=transformed.new_ones(weight.layout.padded_columns, dtype=torch.bfloat16), use_hadamard=False
    )
    result = _allocate_rows(weight, len(values))
    rows = torch.arange(len(values), device=values.device)
    copy_rows(quantize_weight(transformed, encoding, balance=[identity]), rows, result, rows)
    return result


def resize_rows(weight: BlockedWeight, values: Tensor) -> BlockedWeight:
    """Return `weight` truncated to `len(values)` rows, or extended with the rows of `values` that it lacks."""
    old_row_count = weight.layout.rows
    if len(values) <= old_row_count:
        return weight if len(values) == old_row_count else weight.select_rows(range(len(values)))
    result = _allocate_rows(weight, len(values))
    used_bytes = weight.layout.tiles_offset + weight.layout.tile_count * weight.layout.tile_bytes
    result.data.view(-1)[:used_bytes] = weight.data.view(-1)[:used_bytes]
    rows = torch.arange(len(values) - old_row_count, device=weight.data.device)
    copy_rows(quantize_rows(weight, values[old_row_count:].to(rows.device)), rows, result, rows + old_row_count)
    return result
