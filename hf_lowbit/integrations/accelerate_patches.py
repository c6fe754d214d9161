"""Accelerate's device maps and offloading, which move a layer's tensors by their entries in a state dict."""

from collections.abc import Callable
from typing import Any

import torch
from accelerate.utils import set_module_tensor_to_device
from torch import Tensor, nn
from transformers.integrations.accelerate import load_offloaded_parameter

from hf_lowbit.layers import LowBitEmbedding, QuantizedLayer
from hf_lowbit.layers.quantized_tensor import QuantizedTensor, get_packed_storage, make_parameter

from .patching import wrap_imported_function


def patch_accelerate() -> None:
    """`set_module_tensor_to_device` compares packed bytes with the float shape, and cannot construct our subclass."""
    wrap_imported_function(set_module_tensor_to_device, _set_module_tensor)
    wrap_imported_function(load_offloaded_parameter, _load_offloaded_entry)


def _load_offloaded_entry(original: Callable[..., Tensor], _: Any, args: Any, kwargs: Any) -> Tensor:
    """Transformers saves what the offload store contains. After PEFT's merge that is a weight, not its bytes."""
    value = original(*args, **kwargs)
    storage = get_packed_storage(value)
    return value if storage is None else storage.get_described_buffer()


def _set_module_tensor(original: Callable[..., None], _: Any, args: Any, kwargs: Any) -> None:
    if not _move_packed_weight(*args, **kwargs):
        original(*args, **kwargs)


def _move_packed_weight(
    module: nn.Module, tensor_name: str, device: Any, value: Tensor | None = None, dtype: Any = None, *_: Any, **__: Any
) -> bool:
    """Do what `set_module_tensor_to_device` does if its target is a packed weight, and return whether it is."""
    *path, name = tensor_name.split(".")
    layer: Any = module
    for segment in path:
        layer = getattr(layer, segment, None)
    if not isinstance(layer, QuantizedLayer) or not isinstance(layer._parameters.get(name), QuantizedTensor):
        return False
    storage = layer.get_storage(name)
    device = torch.device(device)
    if value is None and isinstance(layer, LowBitEmbedding) and layer.output_device and device.type != "meta":
        layer.output_device = device
        return True
    if value is None:
        if storage.device.type == "meta" and device.type != "meta":
            raise ValueError(f"{tensor_name} is on the meta device, so it needs a `value` to be put on {device}.")
        buffer = storage.buffer.to(device)
        if buffer is storage.buffer:
            return True
        moved = storage.make_copy(buffer, dtype)
    elif (source := get_packed_storage(value)) is not None:
        moved = source.make_copy(source.buffer.to(device), dtype or storage.dtype)
    elif value.dtype == torch.uint8 and layer.get_offload_hook() is not None:
        moved = storage.make_copy(value.to(device), dtype)
    else:
        moved = layer.plan_state_load({name: value.to(device)}, "", {}, assign=True)[name]
    moved.owners.clear()
    layer.set_parameter(name, make_parameter(moved))
    return True
