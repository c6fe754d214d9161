"""Loads the base weights in an adapter's file, for Transformers' `load_adapter`."""

from typing import Any

import torch
from torch import Tensor, nn

from hf_lowbit.integrations.peft.adapter_state import find_packed_weights, plan_entry_load
from hf_lowbit.layers import QuantizedLayer


def load_adapter_weight(
    model: nn.Module, target_name: str, param_value: Tensor, loading_info: Any, *_: Any, **__: Any
) -> bool:
    """Load `param_value` if its target is a packed weight of a model that has loaded, and return whether it is."""
    layer_name, _separator, name = target_name.rpartition(".")
    layer = model.get_submodule(layer_name)
    if not isinstance(layer, QuantizedLayer) or layer.is_loading or name not in layer.layouts:
        return False
    if param_value.shape == layer.layouts[name].shape != layer.get_storage(name).shape:
        param_value = param_value.to(torch.uint8)  # the packed bytes in an adapter of format version 1
    if (entry := plan_entry_load(layer, name, param_value)) is not None:
        layer.load_state_dict({name: entry}, strict=False)
    loading_info.missing_keys.discard(target_name)
    return True


def expose_packed_parameters(module: nn.Module, state_dict: dict[str, Any], prefix: str, _: Any) -> None:
    """A `state_dict` post-hook that replaces packed bytes with their parameter, which has the float dtype."""
    for key, (layer, name) in find_packed_weights(module).items():
        state_dict[prefix + key] = layer._parameters[name]
