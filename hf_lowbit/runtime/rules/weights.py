"""Finds the module's weight that an operation reads."""

from typing import Any

from torch import Tensor

from hf_lowbit.formats import BlockedWeight, Layout
from hf_lowbit.kernels import ir

from .registry import require_support


def find_float_matrix(tracer: Any, tensor: Tensor) -> Tensor:
    matrix = tracer.find_module_tensor(tensor)
    require_support(matrix is not None, "its second operand is no parameter")
    is_usable = (
        matrix.is_contiguous() and matrix.dtype in ir.FLOAT_DTYPES and matrix.device == tracer.builder.graph.device
    )
    require_support(is_usable, f"its weight is {matrix.dtype} on {matrix.device}, with strides {matrix.stride()}")
    return matrix


def make_weight(tracer: Any, data: Tensor, key: str) -> BlockedWeight:
    is_resident = tracer.find_module_tensor(data) is not None and data.device == tracer.builder.graph.device
    require_support(is_resident, "its weight is copied for each call")
    return BlockedWeight(layout=Layout.from_key(key), data=data.detach())
