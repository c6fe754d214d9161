"""LoftQ for a quantized model: each LoRA starts as the best low-rank correction of its layer's quantization error."""

import os
from collections.abc import Callable
from typing import Any

import torch
from peft.tuners import lora
from peft.utils.loftq_utils import _SafetensorLoader
from torch import nn

from hf_lowbit.layers import LowBitLinear


@torch.no_grad()
def initialize_from_residuals(
    peft_model: Any,
    model_path: str | os.PathLike[str] | None = None,
    adapter_name: str = "default",
    callback: Callable[[nn.Module, str], bool] | None = None,
) -> None:
    """Take the arguments of `peft.replace_lora_weights_loftq`. `model_path` is the float checkpoint."""
    model = peft_model.get_base_model()
    layers: dict[str, Any] = {
        name: layer
        for name, layer in model.named_modules()
        if isinstance(layer, lora.Linear)
        and isinstance(layer.base_layer, LowBitLinear)
        and adapter_name in layer.lora_A
    }
    if not layers or any(layer.merged or adapter_name in layer.lora_variant for layer in layers.values()):
        raise ValueError(f"LoftQ needs a plain, unmerged LoRA on quantized linear layers, and {adapter_name!r} is not.")
    if model_path is None and os.path.isdir(model.name_or_path):
        model_path = model.name_or_path
    checkpoint = _SafetensorLoader(peft_model, model_path and os.fspath(model_path))
    for name, layer in layers.items():
        weight = checkpoint.get_tensor(f"{name}.weight")
        if not weight.is_floating_point():
            raise ValueError(f"LoftQ needs the float checkpoint as `model_path`, but {name}.weight is {weight.dtype}.")
        down = layer.lora_A[adapter_name].weight
        up = layer.lora_B[adapter_name].weight
        weight = weight.T if layer.base_layer.transposed else weight
        residual = weight.to(down.device, torch.float32) - layer.base_layer.dequantize().to(down.device)
        left, singular_values, right = torch.linalg.svd(residual, full_matrices=False)
        rank = min(len(down), len(singular_values))
        magnitudes = (singular_values[:rank] / layer.scaling[adapter_name]).sqrt()
        previous_down = down.clone()
        previous_up = up.clone()
        down[:rank] = magnitudes[:, None] * right[:rank]
        up.zero_()[:, :rank] = left[:, :rank] * magnitudes
        if callback is not None and not callback(peft_model, name):
            down.copy_(previous_down)
            up.copy_(previous_up)
