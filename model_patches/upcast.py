"""Patches that run attention and convolutions in fp32, on a CPU that has no instructions for 16-bit floats."""

from typing import Any

from torch import nn

from hf_lowbit.kernels.upcast import upcast_if_slow
from hf_lowbit.layers.class_swap import Mixin, add_mixin

from .registry import Part


class UpcastMixin(Mixin):
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        with upcast_if_slow(args[0] if args else kwargs.get("hidden_states")):
            return super().forward(*args, **kwargs)


def upcast_convolutions(part: Part) -> None:
    for module in part.modules.values():
        if isinstance(module, nn.Conv1d | nn.Conv2d | nn.Conv3d):
            add_mixin(module, UpcastMixin)


def upcast_attention(model: nn.Module) -> None:
    """Upcast attention for training, whose backward pass is the slowest in 16 bits."""
    for module in model.modules():
        if type(module).__name__.endswith("Attention") and hasattr(module, "config"):
            add_mixin(module, UpcastMixin)
