"""The quantized linear layer."""

from collections.abc import Mapping
from typing import Any, Self

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from hf_lowbit.formats import BlockedWeight, FormatError
from hf_lowbit.kernels import ops

from .base import QuantizedLayer
from .class_swap import copy_module_as
from .layer_type import LayerType
from .observer import compute_observed_linear


class LowBitLinear(QuantizedLayer, nn.Linear):  # type: ignore[override]
    """An `nn.Linear` with a quantized `weight`."""

    float_class = nn.Linear

    def __init__(self, weight: BlockedWeight, bias: nn.Parameter | None = None) -> None:
        nn.Module.__init__(self)
        self.set_packed_weight("weight", weight)
        self.register_parameter("bias", bias)

    @classmethod
    def from_float(cls, module: nn.Module, weights: Mapping[str, BlockedWeight]) -> Self:
        layer = super().from_float(module, weights)
        layer._parameters.setdefault("bias", None)
        return layer

    @staticmethod
    def has_transposed_weights(module: nn.Module) -> bool:
        return isinstance(module, Conv1D)

    def set_parameter(self, name: str, parameter: Any) -> None:
        super().set_parameter(name, parameter)
        layout = parameter.weight_storage.weight.layout
        vars(self).update(in_features=layout.columns, out_features=layout.rows)

    def plan_state_load(self, state_dict: Any, prefix: str, metadata: Any, assign: bool = False) -> dict[str, Any]:
        update = state_dict.get(f"{prefix}update_down")
        if update is not None and update.shape != getattr(self._buffers.get("update_down"), "shape", None):
            raise FormatError(f"{prefix}weight has a merged adapter of rank {len(update)}, and this layer has not")
        return super().plan_state_load(state_dict, prefix, metadata, assign)

    def forward(self, input: Tensor) -> Tensor:
        return compute_observed_linear(self, "weight", input, self.get_packed_weight(), self.bias)

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """Return the float weight [out, in]."""
        return ops.dequantize(self.load_packed_weight(), dtype)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, bits={self.layouts['weight'].encoding.bits}"


LINEAR_FORWARD = LowBitLinear.forward  # as defined, for detecting a patch of the class


def _orient_weight(module: nn.Module, name: str, weight: Tensor) -> Tensor:
    return weight.T if isinstance(module, Conv1D) else weight


def _is_plain_linear(module: nn.Module) -> bool:
    """Whether the module computes `x @ W.T + bias` and nothing else."""
    if not isinstance(module, nn.Linear | Conv1D) or getattr(module._parameters.get("weight"), "ndim", 0) != 2:
        return False
    if type(module).forward in (nn.Linear.forward, Conv1D.forward):
        return True
    if module._modules or module._buffers or module._parameters.keys() - {"weight", "bias"}:
        return False
    # A subclass with its own `forward` is tested with a small weight, in training and evaluation mode.
    generator = torch.Generator().manual_seed(0)
    x, weight, bias = (
        9 * torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")
        for shape in ((2, 3, 8), (8, 8), (8,))
    )
    test_module = copy_module_as(module, type(module))
    test_module._parameters = {"weight": weight, "bias": None if module.bias is None else bias}
    expected = nn.functional.linear(x, _orient_weight(module, "weight", weight), test_module.bias)
    try:
        with torch.device("cpu"), torch.random.fork_rng(devices=[]):
            for test_module.training in (False, True):
                torch.testing.assert_close(type(module).forward(test_module, x), expected, rtol=1e-4, atol=1e-3)
    except Exception:  # any failure means that it is not a plain matmul
        return False
    return True


LINEAR = LayerType(
    role="linear",
    accepts_module=_is_plain_linear,
    get_shapes=lambda module: {"weight": tuple(_orient_weight(module, "weight", module.get_parameter("weight")).shape)},
    build_layer=LowBitLinear.from_float,
    orient_weight=_orient_weight,
)
