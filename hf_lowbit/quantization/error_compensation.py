"""GPTQ error compensation: the columns that are not yet quantized offset the errors of the preceding columns.

The loss of a row's error `e` is `e H eᵀ`, where the Hessian `H` is the second moment of the transformed input.
The update is applied once per span of columns, so that the scale search operates on final values. Compensating
within a span would reduce the loss only slightly.
"""

from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn.functional import pad

from hf_lowbit.formats import HADAMARD_SIZE
from hf_lowbit.formats.dequantization import apply_hadamard

from .hessian import HessianEstimate, compute_gram_matrix, compute_low_rank_factor, sum_column_squares

FULL_RANK = -1  # the value of `rank` that selects the full Hessian
DAMPING = 0.8  # relative to the median of the Hessian's diagonal; limits overfitting to the calibration data
_SPANS_PER_BATCH = 32
_RANK_ALIGNMENT = 8  # required by the CPU rounding kernel


@dataclass(frozen=True)
class ErrorCompensation:
    """The quantization target of column `c` is `weight[c] + update_matrix[c] @ state`.

    `state` is the sum of `error[j] * basis[j]` over the spans before that of `c`, or those errors if `basis` is None.
    """

    hessian: Tensor  # H if `basis` is None; otherwise the vector d of H = basis @ basis.T + diag(d)
    basis: Tensor | None = None  # [padded_columns, rank]
    _update_matrices: dict[int, Tensor] = field(default_factory=dict)  # by span

    def get_update_matrix(self, span: int) -> Tensor:
        if span not in self._update_matrices:
            if self.basis is None:
                update_matrix = _compute_full_update_matrix(self.hessian, span)
            else:
                update_matrix = _compute_low_rank_update_matrix(self.basis, self.hessian, span)
            self._update_matrices[span] = update_matrix.contiguous()
        return self._update_matrices[span]


def _compute_full_update_matrix(hessian: Tensor, span: int) -> Tensor:
    """Return -L, where H = Lᵀ D L and L is block-triangular. Only the blocks below the diagonal are used."""
    lower = torch.linalg.cholesky(hessian.flip(0, 1)).flip(0, 1).T.unflatten(0, (-1, span))
    diagonal_blocks = lower.unflatten(2, (-1, span)).diagonal(0, 0, 2).permute(2, 0, 1)
    return torch.linalg.solve_triangular(diagonal_blocks, lower, upper=False).flatten(0, 1).neg_()


def _compute_low_rank_update_matrix(basis: Tensor, diagonal: Tensor, span: int) -> Tensor:
    """Use Woodbury's identity, which reduces each span's solve over the remaining columns to [rank, rank]."""
    basis = basis.unflatten(0, (-1, span))
    weighted_basis = basis / diagonal.view(-1, span, 1)
    carried_sum = torch.eye(basis.shape[2], dtype=basis.dtype, device=basis.device)
    update_matrix = torch.empty_like(basis)
    for stop in range(len(basis), 0, -_SPANS_PER_BATCH):
        batch = slice(max(stop - _SPANS_PER_BATCH, 0), stop)
        suffix_sums = (basis[batch].mT @ weighted_basis[batch]).flip(0).cumsum(0).flip(0) + carried_sum
        update_matrix[batch] = torch.cholesky_solve(weighted_basis[batch].mT, torch.linalg.cholesky(suffix_sums)).mT
        carried_sum = suffix_sums[0]
    return update_matrix.flatten(0, 1).neg_()


def build_error_compensation(hessian: HessianEstimate, column_scale: Tensor, rank: int) -> ErrorCompensation | None:
    """Transform `hessian` to the stored basis, reduce it to `rank` and damp it.

    Return None if `rank` is 0, if `hessian` has no factor, or if its scaled diagonal is all zero or not finite.
    """
    scale = column_scale[: len(hessian.diagonal)].float()
    diagonal = hessian.diagonal.to(scale.device) * scale.square()
    diagonal_mean = diagonal.mean()
    if hessian.factor is None or not rank or not 0 < diagonal_mean < torch.inf:
        return None
    diagonal = diagonal / diagonal_mean
    factor = hessian.factor.to(scale.device) * (scale / diagonal_mean.sqrt())
    padding = (0, -len(scale) % HADAMARD_SIZE)
    if rank != FULL_RANK:
        factor = compute_low_rank_factor(factor, rank)
    residual = pad(diagonal - sum_column_squares(factor), padding).clamp_min(0)
    damping = DAMPING * diagonal.median().clamp_min(0.02)
    damped_residual = residual.view(-1, HADAMARD_SIZE).mean(1).repeat_interleave(HADAMARD_SIZE) + damping
    if rank == FULL_RANK:
        full_hessian = apply_hadamard(apply_hadamard(pad(compute_gram_matrix(factor), padding * 2)).T)
        full_hessian.diagonal().add_(damped_residual)
        return ErrorCompensation(hessian=full_hessian)
    basis = apply_hadamard(pad(factor, (*padding, 0, -len(factor) % _RANK_ALIGNMENT))).T.contiguous()
    return ErrorCompensation(hessian=damped_residual, basis=basis)
