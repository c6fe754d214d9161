"""Splits and concatenates imported matrices by rows, for models that fuse or split a checkpoint's layers."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from hf_lowbit.formats import TILE

from .base import ImportedMatrix


def can_concatenate(matrices: Sequence[ImportedMatrix]) -> bool:
    """Return whether `matrices` have the same code format and column groups, and no input scales."""
    first = matrices[0]
    return all(
        (matrix.bits, matrix.code_type, matrix.codebook) == (first.bits, first.code_type, first.codebook)
        and matrix.scales.shape[1] == first.scales.shape[1]
        and matrix.input_scale is None
        and torch.equal(matrix.group_indices, first.group_indices)
        for matrix in matrices
    )


def _get_zero_points(matrix: ImportedMatrix) -> Tensor:
    if matrix.zeros is None:
        return torch.full_like(matrix.scales, 1 << (matrix.bits - 1), dtype=torch.uint8)
    return matrix.zeros


def gather_rows(matrices: Sequence[ImportedMatrix], matrix_indices: Tensor, row_indices: Tensor) -> ImportedMatrix:
    """Return the matrix whose row `i` is row `row_indices[i]` of `matrices[matrix_indices[i]]`.

    If there are several `matrices`, they must satisfy `can_concatenate`.
    """
    first = matrices[0]
    row_counts = torch.tensor([matrix.shape[0] for matrix in matrices], device="cpu")
    concatenated_indices = (row_counts.cumsum(0) - row_counts)[matrix_indices] + row_indices
    if len(matrices) == 1 and torch.equal(concatenated_indices, torch.arange(first.shape[0], device="cpu")):
        return first

    def read_codes(start: int, stop: int) -> Tensor:
        codes = torch.empty(stop - start, first.shape[1], dtype=torch.uint8, device="cpu")
        for matrix_index in matrix_indices[start:stop].unique().tolist():
            matrix = matrices[matrix_index]
            target_rows = (matrix_indices[start:stop] == matrix_index).nonzero()[:, 0]
            source_rows = row_indices[start:stop][target_rows]
            source_start = int(source_rows.min()) // TILE * TILE
            source_stop = min((int(source_rows.max()) // TILE + 1) * TILE, matrix.shape[0])
            source_codes = matrix.read_codes(source_start, source_stop)
            codes.index_copy_(0, target_rows, source_codes.index_select(0, source_rows - source_start))
        return codes

    has_zeros = any(matrix.zeros is not None for matrix in matrices)
    return replace(
        first,
        read_codes=read_codes,
        scales=torch.cat([matrix.scales for matrix in matrices])[concatenated_indices],
        zeros=torch.cat([_get_zero_points(matrix) for matrix in matrices])[concatenated_indices] if has_zeros else None,
    )
