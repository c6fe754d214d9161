"""Layers that Accelerate keeps on disk. A compiled graph reads their memory-mapped files."""

from typing import Any

import torch
from accelerate.hooks import AlignDevicesHook
from torch import nn

from hf_lowbit.kernels.ir import UnsupportedGraphError
from hf_lowbit.layers.base import QuantizedLayer
from hf_lowbit.layers.class_swap import copy_module_as


def map_offloaded_weights(module: Any) -> Any:
    """Return `module`, or if it is dispatched to the CPU, a shallow copy with every tensor and no Accelerate hook."""
    children = {
        name: child if child is None else map_offloaded_weights(child) for name, child in module._modules.items()
    }
    hook = vars(module).get("_hf_hook")
    if hook is None and children == module._modules:
        return module
    replica = copy_module_as(module, type(module))
    replica._modules = children
    if hook is None:
        return replica
    for part in getattr(hook, "hooks", [hook]):
        if type(part) is not AlignDevicesHook or torch.device(part.execution_device or "cpu").type != "cpu":
            raise UnsupportedGraphError("a part of it runs on another device")
        for name, parameter in module._parameters.items() if part.offload and not part.place_submodules else ():
            if isinstance(module, QuantizedLayer) and name in module.layouts:
                weight = module.load_packed_weight(name)
                _check_mapped(weight.data)
                replica.set_packed_weight(name, weight)
            elif parameter is not None:
                tensor = part.weights_map[name]
                _check_mapped(tensor)
                replica._parameters[name] = nn.Parameter(tensor.to(parameter.dtype), requires_grad=False)
    state = vars(replica)
    if not has_only_accelerate_forward(module):
        raise UnsupportedGraphError("its `forward` was replaced")
    del state["_hf_hook"], state["forward"], state["_old_forward"]
    return replica


def has_only_accelerate_forward(module: nn.Module) -> bool:
    """Whether the instance's `forward` is Accelerate's wrapper, directly around the `forward` of its class."""
    attributes = vars(module)
    wrapper = getattr(attributes.get("forward"), "func", None)
    wrapped = getattr(attributes.get("_old_forward"), "__func__", None)
    return getattr(wrapper, "__module__", None) == "accelerate.hooks" and wrapped is type(module).forward


def _check_mapped(tensor: torch.Tensor) -> None:
    # A mapped file's storage cannot be resized. Holding copies of matrices would undo the offload.
    if tensor.ndim > 1 and tensor.untyped_storage().resizable():
        raise UnsupportedGraphError("its offloaded weights are not mapped")
