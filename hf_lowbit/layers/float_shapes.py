"""The float module that corresponds to a quantized layer, without its values."""

from torch import nn

from .base import QuantizedLayer
from .class_swap import copy_module_as
from .low_rank_linear import UPDATE_FACTOR_NAMES
from .registry import make_empty_weight


def make_meta_float_module(layer: QuantizedLayer) -> nn.Module:
    """Return the float module of `layer`, with its weights on the meta device."""
    meta_layer = copy_module_as(layer, type(layer))
    vars(meta_layer).pop("_hf_hook", None)
    for name, layout in layer.layouts.items():
        meta_layer.set_packed_weight(name, make_empty_weight(layout))
    factors = {name: getattr(layer, name).to("meta") for name in UPDATE_FACTOR_NAMES if name in layer._buffers}
    meta_layer._buffers = layer._buffers | factors
    return meta_layer.to_float(layer.float_dtype)
