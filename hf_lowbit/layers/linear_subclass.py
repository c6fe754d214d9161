"""Subclasses of `nn.Linear` that wrap `super().forward`, such as an adapter for image tokens."""

from collections.abc import Mapping

from torch import nn

from hf_lowbit.formats import BlockedWeight

from .base import QuantizedLayer
from .class_swap import copy_module_as, make_quantized_subclass
from .layer_type import LayerType
from .linear import LINEAR, LowBitLinear


def _wraps_linear_forward(module: nn.Module) -> bool:
    cls = type(module)
    if cls.__bases__ != (nn.Linear,) or "forward" not in vars(cls) or "weight" not in module._parameters:
        return False
    names = cls.forward.__code__.co_names
    return {"super", "forward"} <= set(names) and "weight" not in names and not LINEAR.accepts_module(module)


def _build_layer(module: nn.Module, weights: Mapping[str, BlockedWeight]) -> QuantizedLayer:
    """With `LowBitLinear` between the class and its base, `super().forward` is the quantized matmul."""
    return copy_module_as(LowBitLinear.from_float(module, weights), make_quantized_subclass(type(module), LowBitLinear))


LINEAR_SUBCLASS = LayerType(
    role="linear", accepts_module=_wraps_linear_forward, get_shapes=LINEAR.get_shapes, build_layer=_build_layer
)
