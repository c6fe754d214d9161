"""Keeping activations within the range of fp16."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from hf_lowbit.layers.class_swap import Mixin, add_mixin

from .registry import Part

_FP16_MAX = torch.finfo(torch.float16).max
_HOOK_KEY = -1  # torch numbers its own hooks from 0


def rescale_inputs(part: Part) -> None:
    """RWKV divides two weights of each block in place at inference. Divide their inputs, and leave them as saved."""
    for module in part.modules.values():
        if hasattr(module, "_rescale_layers"):
            add_mixin(module, InputRescalingMixin)


class InputRescalingMixin(Mixin):
    blocks: Any
    config: Any

    def _rescale_layers(self) -> None:
        self._set_rescaling(not self.training)

    def unpatch(self) -> None:
        self._set_rescaling(False)
        super().unpatch()

    def _set_rescaling(self, is_enabled: bool) -> None:
        interval = self.config.rescale_every
        for index, block in enumerate(self.blocks):
            for layer in (block.attention.output, block.feed_forward.value):
                # A hook covers an adapter too. Under a fixed key, concurrent threads add it once.
                if is_enabled and 0 < interval <= index:
                    layer._forward_pre_hooks[_HOOK_KEY] = partial(_divide_input, 2 ** (index // interval))
                else:
                    layer._forward_pre_hooks.pop(_HOOK_KEY, None)
        self.layers_are_rescaled = is_enabled


def _divide_input(divisor: int, _: nn.Module, args: tuple[Tensor]) -> Tensor:
    return args[0] / divisor


@dataclass(frozen=True)
class Saturate:
    """In fp16, clamp the hidden states that these modules return, so that an overflow does not become NaN."""

    modules: str

    def __call__(self, part: Part) -> None:
        for _, module in part.find(self.modules):
            add_mixin(module, SaturationMixin)


class SaturationMixin(Mixin):
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        output = super().forward(*args, **kwargs)
        hidden = output[0] if isinstance(output, tuple) else output
        if hidden.dtype != torch.float16:
            return output
        hidden = hidden.clamp(-_FP16_MAX, _FP16_MAX)
        return (hidden, *output[1:]) if isinstance(output, tuple) else hidden
