"""Equalization: the per-channel input scales that minimize a weight's quantization loss."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from hf_lowbit.formats import HADAMARD_SIZE

from .error_compensation import ErrorCompensation, build_error_compensation
from .hessian import HessianEstimate
from .row_chunks import ReleaseCallback, iterate_row_chunks

WEIGHT_FLOOR = 0.01  # relative to the median column; limits the amplification of a pruned column
INPUT_FLOOR = 0.1  # relative to the median column; a channel that is inactive in calibration may be active later
MAX_SCALE = 100.0
IMPORTANCE_EXPONENT = 0.8  # below 1 because outlier channels are correlated, which error compensation already exploits


class FloatMatrix(NamedTuple):
    """A float matrix to quantize."""

    values: Tensor  # [rows, columns]
    release: ReleaseCallback | None = None
    row_costs: Tensor | None = None  # [rows]: the loss per unit of squared error in each output; uniform if None


@dataclass(frozen=True)
class InputEqualization:
    """Per-channel input scales, followed by a Hadamard rotation.

    Weights that are quantized with the same instance have identical input transforms.
    """

    column_scale: Tensor  # [padded_columns] bf16; multiplies the input
    compensation: ErrorCompensation | None = None
    use_hadamard: bool = True  # if False, `column_scale` only masks the all-zero columns


def mask_zero_columns(matrices: Sequence[FloatMatrix]) -> list[InputEqualization]:
    """Return a mask of the all-zero columns of each matrix, or an empty list if no matrix has such a column.

    The masks keep those columns exact under round-to-nearest with an encoding that cannot represent zero.
    """
    masks = []
    for values, release, _ in matrices:
        is_nonzero = torch.zeros(values.shape[1], dtype=torch.bool, device=values.device)
        for _, chunk in iterate_row_chunks(values, release, chunk_size=1 << 16):
            if is_nonzero.logical_or_(chunk.any(0)).all():
                break
        masks.append(is_nonzero)
    if all(mask.all() for mask in masks):
        return []
    return [
        InputEqualization(column_scale=pad(mask.bfloat16(), (0, -len(mask) % HADAMARD_SIZE)), use_hadamard=False)
        for mask in masks
    ]


def compute_column_energy(matrix: FloatMatrix) -> Tensor:
    """Return each column's sum of squares, weighted by `matrix.row_costs`, in fp64 on the CPU.

    Without `row_costs`, the sum is estimated from a sample of the rows. It is 0 only for an all-zero column.
    """
    values, release, row_costs = matrix
    energy = torch.zeros(values.shape[1], dtype=torch.float64, device="cpu")
    sampled_row_count = 0
    for start, chunk in iterate_row_chunks(
        values, release, chunk_size=1 << 18, max_chunks=8 if row_costs is None else 0
    ):
        max_magnitude = chunk.abs().max().float().clamp_min(1e-30)
        squares = (chunk.float() / max_magnitude).square_()
        sums = squares.sum(0) if row_costs is None else row_costs[start : start + len(chunk)].to(squares) @ squares
        energy += sums.cpu().double() * max_magnitude.item() ** 2
        sampled_row_count += len(chunk)
    if not energy.all():
        for _, chunk in iterate_row_chunks(values, release):
            energy += chunk.any(0).cpu().double() * 1e-200
    return energy * (len(values) / sampled_row_count)


def _normalize_by_median(squares: Tensor, floor: float) -> Tensor:
    """Divide `squares` by the median of its positive elements, and add `floor`."""
    positive = squares[squares > 0]
    return squares / positive.median() + floor if len(positive) else torch.ones_like(squares)


def compute_optimal_scale(energy: Tensor, importance: Tensor) -> Tensor:
    """Return the factor that multiplies each input channel and divides its weight column.

    Quantization noise is proportional to the sum of the scaled `energy`, and its loss to the sum of the scaled
    `importance`. The fourth root of `energy / importance` minimizes the product of the two sums.
    """
    ratio = _normalize_by_median(energy, WEIGHT_FLOOR) / _normalize_by_median(importance.cpu().double(), INPUT_FLOOR)
    log_scale = ratio.log().nan_to_num(0, 0, 0) / 4
    return (log_scale - log_scale.mean()).exp().clamp(1 / MAX_SCALE, MAX_SCALE)


def compute_equalization(
    matrices: Sequence[FloatMatrix],
    hessian: HessianEstimate | None = None,
    rank: int = 0,
    importance: Tensor | None = None,
) -> InputEqualization:
    """Return the equalization for `matrices` that share one input. Error compensation uses `hessian` at `rank`.

    `importance` [columns] is the loss per unit of squared error in each column. By default it is derived from the
    diagonal of `hessian`.
    """
    energy = torch.stack([compute_column_energy(matrix) for matrix in matrices]).sum(0)
    if importance is None:
        exponent = IMPORTANCE_EXPONENT if rank else 1
        importance = torch.ones_like(energy) if hessian is None else hessian.diagonal**exponent
    # Random signs keep the rotation from concentrating a row's mean in one column. An all-zero column stays exact.
    signs = torch.randint(2, energy.shape, generator=torch.Generator().manual_seed(0), device="cpu") * 2 - 1
    scale = compute_optimal_scale(energy, importance) * signs * (energy != 0)
    column_scale = pad(scale, (0, -len(scale) % HADAMARD_SIZE)).bfloat16().to(matrices[0].values.device)
    compensation = build_error_compensation(hessian, column_scale, rank) if hessian else None
    return InputEqualization(column_scale=column_scale, compensation=compensation)
