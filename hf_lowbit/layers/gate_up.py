"""A fused gate and up projection whose halves are separate weights, so that each can have its own qtype.

It stays one `nn.Linear` under one name, with one input and one output, so hooks and adapters see no difference.
"""

from typing import Any

import torch
from torch import Tensor, nn

from hf_lowbit.kernels import ops

from .base import QuantizedLayer
from .class_swap import Mixin, add_mixin
from .layer_type import LayerType
from .quantized_tensor import make_parameter
from .weight_storage import ComputedStorage

GATE_UP_NAMES = ("gate_proj", "up_proj")


def split_gate_up(linear: nn.Linear) -> None:
    """Replace the `weight` of a float layer with the two parameters `GATE_UP_NAMES`."""
    weight = linear.weight
    del linear.weight
    for name, half in zip(GATE_UP_NAMES, weight.detach().chunk(2), strict=True):
        linear.register_parameter(name, nn.Parameter(half, weight.requires_grad))
    add_mixin(linear, SplitGateUpMixin)


def _join_gate_up(module: nn.Module) -> None:
    halves: list[Any] = [module._parameters.pop(name) for name in GATE_UP_NAMES]
    module._parameters["weight"] = nn.Parameter(torch.cat(halves).detach())


class SplitGateUpMixin(Mixin):
    """A float layer after `split_gate_up`."""

    @property
    def weight(self) -> Tensor:
        return torch.cat([getattr(self, name) for name in GATE_UP_NAMES])

    def unpatch(self) -> None:
        _join_gate_up(self)
        super().unpatch()


class LowBitGateUpLinear(QuantizedLayer, nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        biases = (None, None) if self.bias is None else self.bias.chunk(2)
        outputs = ops.linear_many(input, [self.get_packed_weight(name) for name in GATE_UP_NAMES], biases)
        if self.observer is not None:
            for name, output in zip(GATE_UP_NAMES, outputs, strict=True):
                self.observer(name, input, output, None)
        return torch.cat(outputs, -1)

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        if torch.compiler.is_dynamo_compiling():
            return self.dequantize(self.float_dtype)
        reason = "it is the concatenation of the parameters `gate_proj` and `up_proj`"
        return make_parameter(ComputedStorage(self, (self.out_features, self.in_features), reason))

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """Return the float weight [out, in]."""
        return torch.cat([ops.dequantize(self.load_packed_weight(name), dtype) for name in GATE_UP_NAMES])

    def to_float(self, dtype: torch.dtype) -> nn.Module:
        module = super().to_float(dtype)
        _join_gate_up(module)
        return module


GATE_UP_LINEAR = LayerType(
    role="linear",
    accepts_module=lambda module: isinstance(module, SplitGateUpMixin),
    get_shapes=lambda module: {name: tuple(module.get_parameter(name).shape) for name in GATE_UP_NAMES},
    build_layer=LowBitGateUpLinear.from_float,
)
