"""Launches the CPU rounding kernel."""

from functools import lru_cache

import torch
from torch import Tensor

from hf_lowbit.formats import TILE, Encoding
from hf_lowbit.formats.packing import get_tile_data
from hf_lowbit.kernels.cpu.native import load_kernel
from hf_lowbit.kernels.cpu.parallel.launcher import launch_kernel
from hf_lowbit.kernels.cpu.rounding.arguments import RoundingArguments
from hf_lowbit.kernels.cpu.structs import DTYPES, pack_structs

from .rounding import (
    MIN_MAGNITUDE,
    NOT_FINITE_MESSAGE,
    RoundingOptions,
    build_nearest_code_lookup,
    get_code_range,
    get_compensation_span,
    get_max_scale,
    list_scale_candidates,
)


@lru_cache
def _get_search_tensors(encoding: Encoding, search: bool) -> tuple[Tensor, Tensor | None, Tensor | None]:
    scale_candidates = torch.tensor(list_scale_candidates(encoding, search), dtype=torch.float32, device="cpu")
    if not encoding.table:
        return scale_candidates, None, None
    codes = build_nearest_code_lookup(encoding.table)
    return scale_candidates, scale_candidates.new_tensor(encoding.table)[codes], codes.float()


def _get_address(tensor: Tensor | None) -> int:
    if tensor is None:
        return 0
    assert tensor.is_contiguous() and tensor.dtype == torch.float32
    return tensor.data_ptr()


def write_rounded(recipe: RoundingOptions, rows: Tensor, data: Tensor, first_row: int) -> None:
    """Round `rows` to integer codes, and pack them into the matrix `data` from `first_row` on."""
    layout = recipe.layout
    encoding = recipe.layout.encoding
    rows = rows if rows.dtype in DTYPES else rows.float()
    assert rows.is_contiguous() and rows.shape[1] == layout.columns and first_row + len(rows) <= layout.rows
    scale_candidates, codebook_values, codebook_codes = _get_search_tensors(encoding, recipe.search)
    rank = 0 if recipe.update_matrix is None else recipe.update_matrix.shape[1]
    thread_count = min(torch.get_num_threads(), -(-len(rows) // TILE))
    scratch = torch.empty(thread_count, layout.padded_columns + rank, TILE, dtype=torch.float32, device="cpu")
    failed = torch.zeros(1, dtype=torch.int64, device="cpu")
    min_value, max_value = get_code_range(encoding)
    arguments = RoundingArguments(
        source=rows.data_ptr(),
        dtype=DTYPES[rows.dtype],
        row_count=len(rows),
        column_count=layout.columns,
        padded_columns=layout.padded_columns,
        multiplier=_get_address(recipe.multiplier),
        update_matrix=_get_address(recipe.update_matrix),
        basis=_get_address(recipe.basis),
        rank=rank,
        span_size=get_compensation_span(encoding),
        bits=encoding.bits,
        block_size=layout.block_size,
        has_integer_scales=encoding.scale_type is not None,
        zero_unit=encoding.zero_unit if encoding.zero_type else 0,
        min_value=min_value,
        max_value=max_value,
        scale_unit=get_max_scale(recipe) / 127,
        min_magnitude=MIN_MAGNITUDE,
        candidates=_get_address(scale_candidates),
        candidate_count=len(scale_candidates),
        codebook_values=_get_address(codebook_values),
        codebook_codes=_get_address(codebook_codes),
        tiles=get_tile_data(layout, data)[first_row // TILE].data_ptr(),
        tile_bytes=layout.tile_bytes,
        scales_offset=layout.scales_offset,
        zeros_offset=layout.zeros_offset,
        codes_offset=layout.codes_offset,
        scratch=_get_address(scratch),
        failed=failed.data_ptr(),
    )
    kernel = load_kernel("rounding.kernel:make_rounding_kernel", bool(encoding.table))
    launch_kernel(kernel, pack_structs(arguments), thread_count)
    if failed:
        raise ValueError(NOT_FINITE_MESSAGE)
