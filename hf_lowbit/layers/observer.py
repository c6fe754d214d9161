"""The callback after each matmul of a quantized layer, including matmuls that bypass its `forward`."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from hf_lowbit.formats import BlockedWeight
from hf_lowbit.kernels import ops

# Called with (parameter name, input [..., columns], output, expert of each input row or None) after each matmul.
Observer = Callable[[str, Tensor, Tensor, Tensor | None], None]


def compute_observed_linear(layer: Any, name: str, x: Tensor, weight: BlockedWeight, bias: Tensor | None) -> Tensor:
    """Multiply `x` by `weight`, which is parameter `name` of `layer`, and call the layer's observer."""
    output = ops.linear(x, weight, bias)
    if layer.observer is not None:
        layer.observer(name, x, output, None)
    return output
