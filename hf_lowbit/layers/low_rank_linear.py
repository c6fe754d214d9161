"""A quantized linear layer into which an adapter has been merged.

A fine-tune moves most weights by less than half a quantization step, so requantizing the sum would undo it.
The layer keeps its codes, and stores the update as two low-rank float factors.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .class_swap import copy_module_as, get_original_class, remove_mixins, replace_module_in_place
from .linear import LowBitLinear
from .quantized_tensor import QuantizedTensor, make_parameter
from .weight_storage import ComputedStorage

UPDATE_FACTOR_NAMES = ("update_down", "update_up")


class LowBitUpdatedLinear(LowBitLinear):
    """A layer whose weight is the packed weight plus `update_up @ update_down`."""

    update_down: Tensor  # [rank, columns]
    update_up: Tensor  # [rows, rank]

    def forward(self, input: Tensor) -> Tensor:
        output = super().forward(input)
        update = F.linear(F.linear(input.to(self.update_down.dtype), self.update_down), self.update_up)
        return (output + update).to(output.dtype)

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        if torch.compiler.is_dynamo_compiling():
            return self._dequantize_oriented(self.float_dtype)
        if self.is_loading or not isinstance(parameter := super().weight, QuantizedTensor):
            return super().weight
        weight = make_parameter(ComputedStorage(self, parameter.shape, "an adapter is merged into it"))
        if parameter.is_meta:  # Transformers finds ties among offloaded weights by `id`, which a freed object gives up
            vars(parameter).setdefault("computed_weights", {})[id(self)] = weight
        return weight

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        weight = super().dequantize().to(self.update_up.device)
        return weight.addmm_(self.update_up.float(), self.update_down.float()).to(dtype)

    def to_float(self, dtype: torch.dtype) -> nn.Module:
        module = super().to_float(dtype)
        module._parameters["weight"] = nn.Parameter(self._dequantize_oriented(dtype))
        module._buffers = {name: buffer for name, buffer in self._buffers.items() if name not in UPDATE_FACTOR_NAMES}
        return module

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, update_rank={get_update_rank(self)}"

    def _dequantize_oriented(self, dtype: torch.dtype) -> Tensor:
        return self.dequantize(dtype).T.contiguous() if self.transposed else self.dequantize(dtype)


def supports_update(layer: nn.Module) -> bool:
    return get_original_class(layer) in (LowBitLinear, LowBitUpdatedLinear)


def get_update_rank(layer: nn.Module) -> int:
    return len(layer.update_down) if isinstance(layer, LowBitUpdatedLinear) else 0


def add_update(layer: Any, down: Tensor, up: Tensor) -> None:
    """Add `up @ down` to the layer's weight. Copies made with `copy_module_as` keep the weight as it was."""
    if isinstance(layer, LowBitUpdatedLinear):
        down = torch.cat([layer.update_down, down])
        up = torch.cat([layer.update_up, up], 1)
    else:
        remove_mixins(layer)  # their fast paths would omit the update
        replace_module_in_place(layer, copy_module_as(layer, LowBitUpdatedLinear))
    layer._buffers = layer._buffers | dict(zip(UPDATE_FACTOR_NAMES, (down.contiguous(), up.contiguous()), strict=True))
