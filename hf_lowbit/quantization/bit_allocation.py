"""Greedy allocation of a bit budget among weights, to minimize their total quantization loss."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache

import torch
from torch import Tensor

from hf_lowbit.formats import HADAMARD_SIZE, Encoding, Layout
from hf_lowbit.formats.qtypes import QType, make_gaussian_encoding

from .equalization import FloatMatrix, compute_column_energy, compute_optimal_scale
from .weight import measure_quantization_error


def list_candidate_qtypes(block_size: int | None = None) -> list[QType]:
    """Return the qtypes that a bit budget can select: 1 to 8 bits, with `block_size` or else with 16, 32 and 64."""
    block_sizes = (16, 32, 64) if block_size is None else (block_size,)
    return [
        QType(name=f"gauss{bits}_b{size}", encoding=make_gaussian_encoding(bits, size))
        for bits in range(1, 9)
        for size in block_sizes
    ]


def compute_packed_size(layout: Layout, encoding: Encoding) -> int:
    """Return the size in bytes of a weight with the shape of `layout`, equalized and quantized to `encoding`."""
    is_cast = encoding.bits == 16
    return replace(layout, encoding=encoding, rotation=0 if is_cast else HADAMARD_SIZE, column_scale=not is_cast).nbytes


def estimate_sensitivity(matrix: FloatMatrix, importance: Tensor) -> float:
    """Return the loss caused by noise with the same power as the equalized `matrix`.

    `importance` [columns] is the loss per unit of squared error in each column.
    """
    energy = compute_column_energy(matrix)
    squared_scale = compute_optimal_scale(energy, importance).square()
    total_row_cost = len(matrix.values) if matrix.row_costs is None else matrix.row_costs.sum().item()
    if not total_row_cost:
        return 0.0
    return ((energy / squared_scale).mean() * (importance.cpu().double() * squared_scale).sum()).item() / total_row_cost


@lru_cache
def _measure_distortion(encoding: Encoding) -> float:
    """Return the noise-to-signal power ratio of `encoding` on Gaussian values, which model rotated weights."""
    sample = torch.randn(64, 1024, generator=torch.Generator().manual_seed(0), dtype=torch.float32, device="cpu")
    error = measure_quantization_error(sample, encoding, equalizations=(), search=True)
    return error / (1 - error)


def allocate_qtypes(
    layouts: Sequence[Layout], sensitivities: Sequence[float], qtypes: Sequence[QType], budget_bytes: int
) -> list[QType]:
    """Select one of `qtypes` for each weight, within `budget_bytes`, which must cover the smallest selection.

    Starting from the smallest qtypes, repeatedly apply the change with the largest loss reduction per added byte.
    `sensitivities` contains the result of `estimate_sensitivity` for each of `layouts`.
    """
    sizes = torch.tensor(
        [[compute_packed_size(layout, qtype.encoding) for qtype in qtypes] for layout in layouts], device="cpu"
    )
    distortions = torch.tensor(
        [_measure_distortion(qtype.encoding) for qtype in qtypes], dtype=torch.float64, device="cpu"
    )
    losses = distortions.new_tensor(sensitivities)[:, None] * distortions
    selected_indices = sizes.argmin(1, keepdim=True)
    while True:
        selected_sizes = sizes.gather(1, selected_indices)
        added_bytes = sizes - selected_sizes
        loss_reduction = losses.gather(1, selected_indices) - losses
        is_within_budget = added_bytes <= budget_bytes - selected_sizes.sum()
        reduction_per_byte = torch.where(is_within_budget, loss_reduction / added_bytes.clamp_min(1), 0)
        if not reduction_per_byte.max() > 0:
            return [qtypes[index] for index in selected_indices[:, 0].tolist()]
        weight_index, qtype_index = divmod(int(reduction_per_byte.argmax()), len(qtypes))
        selected_indices[weight_index] = qtype_index
