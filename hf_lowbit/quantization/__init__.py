"""Quantization of one float weight to the packed format. This package does not depend on any model."""

from .equalization import FloatMatrix, InputEqualization, compute_equalization
from .error_compensation import FULL_RANK
from .hessian import HessianEstimate
from .weight import quantize_provisionally, quantize_weight

__all__ = [
    "FULL_RANK",
    "FloatMatrix",
    "HessianEstimate",
    "InputEqualization",
    "compute_equalization",
    "quantize_provisionally",
    "quantize_weight",
]
