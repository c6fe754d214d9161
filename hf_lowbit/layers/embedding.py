"""The quantized embedding."""

import dis
import inspect
from collections.abc import Callable, Mapping
from functools import cache
from itertools import pairwise
from typing import Any, Self

import torch
from torch import Tensor, nn

from hf_lowbit.formats import BlockedWeight
from hf_lowbit.kernels import ops

from .base import QuantizedLayer
from .class_swap import copy_module_as, make_quantized_subclass
from .layer_type import LayerType


class LowBitEmbedding(QuantizedLayer, nn.Embedding):  # type: ignore[override]
    """An `nn.Embedding` with a quantized `weight`."""

    # The model's device, if the weight stays in host memory or in its mapped file when the model moves.
    output_device: torch.device | None = None

    @classmethod
    def from_float(cls, module: nn.Module, weights: Mapping[str, BlockedWeight]) -> Self:
        layer = super().from_float(module, weights)
        # In a subclass, such as Gemma's scaled embedding, `super().forward` becomes the packed lookup. It stays an
        # instance of its class, by which Transformers finds the buffers that it must initialize.
        if layer.float_class is nn.Embedding:
            return layer
        return copy_module_as(layer, make_quantized_subclass(layer.float_class, cls))

    def set_parameter(self, name: str, parameter: Any) -> None:
        super().set_parameter(name, parameter)
        layout = parameter.weight_storage.weight.layout
        vars(self).update(num_embeddings=layout.rows, embedding_dim=layout.columns)

    def forward(self, input: Tensor) -> Tensor:
        dtype = self.get_storage().dtype
        if self.output_device is not None and self.output_device.type != "cpu":
            return ops.lookup(input.cpu(), self.get_packed_weight(), dtype).to(self.output_device)
        return ops.lookup(input, self.get_packed_weight(), dtype)

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """Return the float matrix [num_embeddings, embedding_dim]."""
        return ops.dequantize(self.load_packed_weight(), dtype)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, bits={self.layouts['weight'].encoding.bits}"

    def convert_buffer(self, convert: Callable[[Tensor], Tensor], buffer: Tensor) -> Tensor:
        if self.output_device is None:
            return convert(buffer)
        self.output_device = convert(torch.empty(0, device=self.output_device)).device
        return buffer

    def to_float(self, dtype: torch.dtype) -> nn.Module:
        module = super().to_float(dtype)
        return module.to(vars(module).pop("output_device", None))


@cache
def _delegates_lookup(cls: type) -> bool:
    """Whether no method of a subclass reads more of `weight` than its dtype, device and shape."""
    for ancestor in cls.__mro__[: cls.__mro__.index(nn.Embedding)]:
        for name, method in vars(ancestor).items():
            if inspect.isfunction(method) and name not in ("__init__", "reset_parameters"):
                names = [instruction.argval for instruction in dis.get_instructions(inspect.unwrap(method))]
                if any(
                    attribute == "weight" and next_attribute not in ("dtype", "device", "shape")
                    for attribute, next_attribute in pairwise(names)
                ):
                    return False
    return True


def _is_plain_embedding(module: nn.Module) -> bool:
    is_embedding = isinstance(module, nn.Embedding) and module.max_norm is None and "weight" in module._parameters
    return is_embedding and _delegates_lookup(type(module))  # type: ignore[arg-type]


EMBEDDING = LayerType(
    role="embedding",
    accepts_module=_is_plain_embedding,
    get_shapes=lambda module: {"weight": tuple(module.get_parameter("weight").shape)},
    build_layer=LowBitEmbedding.from_float,
)
