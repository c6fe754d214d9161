"""How each ATen operation computes the codes of its results."""

from . import elementwise, indexing, matmuls, reductions
from .registry import find_rule

__all__ = ["elementwise", "find_rule", "indexing", "matmuls", "reductions"]
