"""The types of float module that can be quantized."""

from collections.abc import Mapping

import torch
from torch import nn

from hf_lowbit.formats import BlockedWeight, Layout

from .base import QuantizedLayer
from .class_swap import copy_module_as, replace_module_in_place
from .embedding import EMBEDDING
from .experts import DENSE_EXPERTS, EXPERTS, SORTED_EXPERTS
from .gate_up import GATE_UP_LINEAR
from .layer_type import LayerType
from .linear import LINEAR
from .linear_subclass import LINEAR_SUBCLASS
from .multihead_attention import CUSTOM_ATTENTION, MULTIHEAD_ATTENTION

# The first type that accepts a module applies.
_LAYER_TYPES = [
    SORTED_EXPERTS,
    DENSE_EXPERTS,
    EXPERTS,
    EMBEDDING,
    MULTIHEAD_ATTENTION,
    CUSTOM_ATTENTION,
    GATE_UP_LINEAR,
    LINEAR_SUBCLASS,
    LINEAR,
]


def register_layer_type(layer_type: LayerType) -> None:
    """Add `layer_type`, with precedence over all others."""
    _LAYER_TYPES.insert(0, layer_type)


def find_layer_type(module: nn.Module) -> LayerType | None:
    if isinstance(module, QuantizedLayer):
        return None
    return next((layer_type for layer_type in _LAYER_TYPES if layer_type.accepts_module(module)), None)


def make_empty_weight(layout: Layout) -> BlockedWeight:
    return BlockedWeight(layout=layout, data=torch.empty(layout.shape, dtype=torch.uint8, device="meta"))


def replace_with_quantized(
    module: nn.Module, layer_type: LayerType, weights: Mapping[str, BlockedWeight]
) -> QuantizedLayer:
    """Replace the float `module` in place with a quantized layer that contains `weights`."""
    replace_module_in_place(module, layer_type.build_layer(copy_module_as(module, type(module)), weights))
    assert isinstance(module, QuantizedLayer)
    return module
