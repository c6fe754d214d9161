"""How one type of float module is recognized and quantized."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from torch import Tensor, nn

from hf_lowbit.formats import BlockedWeight

from .base import QuantizedLayer


@dataclass(frozen=True, kw_only=True)
class LayerType:
    role: str  # "linear", "experts" or "embedding"
    accepts_module: Callable[[nn.Module], bool]
    get_shapes: Callable[[nn.Module], dict[str, tuple[int, ...]]]  # ([experts,] rows, columns) of each weight
    build_layer: Callable[[nn.Module, Mapping[str, BlockedWeight]], QuantizedLayer]  # the weights may be meta tensors
    # Returns a view of the float module's parameter, or of its tensor in a checkpoint, in the shape of `get_shapes`.
    orient_weight: Callable[[nn.Module, str, Tensor], Tensor] = lambda module, name, weight: weight
