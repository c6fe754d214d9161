"""The Hessian of a layer's quantization loss: the second moment of its inputs."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class HessianEstimate:
    """The inputs' second moment, `E[x xᵀ]`, up to a constant factor. It is not centered, so it includes their mean.

    Its diagonal is `diagonal`, and its other elements are those of `factor.T @ factor`.
    """

    diagonal: Tensor  # [columns], or [experts, columns]
    factor: Tensor | None = None  # [sample_count or rank, columns]
    sample_count: int = 0  # the number of samples from which `factor` was computed

    @staticmethod
    def from_samples(inputs: Tensor) -> "HessianEstimate":
        """Estimate the Hessian from `inputs` [..., columns]."""
        samples = inputs.detach().reshape(-1, inputs.shape[-1]).float()
        return HessianEstimate(diagonal=sum_column_squares(samples), factor=samples, sample_count=len(samples))

    def __add__(self, other: "HessianEstimate") -> "HessianEstimate":
        factors = [factor for factor in (self.factor, other.factor) if factor is not None]
        return HessianEstimate(
            diagonal=self.diagonal + other.diagonal,
            factor=torch.cat(factors) if factors else None,
            sample_count=self.sample_count + other.sample_count,
        )

    def reduce_rank(self, rank: int) -> "HessianEstimate":
        """Return an estimate with the same diagonal and the `rank` principal components of the correlations."""
        if self.factor is None or len(self.factor) <= rank:
            return self
        column_norms = self.diagonal.sqrt().clamp_min(1e-20)
        factor = compute_low_rank_factor(self.factor / column_norms, rank) * column_norms
        return HessianEstimate(diagonal=self.diagonal, factor=factor, sample_count=self.sample_count)


def sum_column_squares(matrix: Tensor) -> Tensor:
    """Return each column's sum of squares, computed in chunks that fit in the CPU cache."""
    return torch.stack([chunk.square().sum(0) for chunk in matrix.split(1 + (1 << 18) // matrix.shape[1])]).sum(0)


def compute_gram_matrix(factor: Tensor) -> Tensor:
    """Return `factor.T @ factor`, using its symmetry to skip almost half of the multiplications."""
    split_column = factor.shape[1] // 32 * 16
    if split_column < 128:
        return factor.T @ factor
    left = factor[:, :split_column]
    right = factor[:, split_column:]
    off_diagonal = left.T @ right
    upper = torch.cat([compute_gram_matrix(left), off_diagonal], 1)
    lower = torch.cat([off_diagonal.T, compute_gram_matrix(right)], 1)
    return torch.cat([upper, lower])


def compute_low_rank_factor(factor: Tensor, rank: int) -> Tensor:
    """Return at most `rank` rows whose Gram matrix approximates that of `factor` and exceeds it in no direction."""
    if len(factor) <= rank:
        return factor
    if factor.shape[1] <= rank:
        return torch.linalg.qr(factor, mode="r").R
    generator = torch.Generator().manual_seed(0)
    projection = torch.randn(rank, len(factor), generator=generator, device="cpu", dtype=factor.dtype)
    sketch = projection.to(factor.device) @ factor
    return torch.linalg.qr(factor @ sketch.T).Q.T @ factor
