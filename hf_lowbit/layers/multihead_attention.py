"""Attention whose input projection is a bare parameter: `nn.MultiheadAttention`, and modules like it."""

from collections.abc import Mapping
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from hf_lowbit.formats import BlockedWeight

from .base import QuantizedLayer
from .class_swap import copy_module_as, make_quantized_subclass
from .layer_type import LayerType
from .observer import compute_observed_linear

_FUSED_NAME = "in_proj_weight"
_SEPARATE_NAMES = ("q_proj_weight", "k_proj_weight", "v_proj_weight")


class LowBitMultiheadAttention(QuantizedLayer, nn.MultiheadAttention):
    """An `nn.MultiheadAttention` whose projections of the query, key and value are packed."""

    @classmethod
    def from_float(cls, module: nn.Module, weights: Mapping[str, BlockedWeight]) -> Self:
        layer = super().from_float(module, weights)
        layer._qkv_same_embed_dim = False  # keeps nn.TransformerEncoderLayer off its fused path, which takes floats
        return layer

    def to_float(self, dtype: torch.dtype) -> nn.Module:
        module: Any = super().to_float(dtype)
        module._qkv_same_embed_dim = _FUSED_NAME in self.layouts
        return module

    def _reset_parameters(self) -> None:
        """Transformers calls this after a load, for whatever the checkpoint lacked."""
        module = copy_module_as(self, self.float_class)
        module._qkv_same_embed_dim = _FUSED_NAME in self.layouts
        module._parameters.update(
            {name: torch.empty(storage.shape, device="meta") for name, storage in self.get_storages().items()}
        )
        module._reset_parameters()

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        if is_causal and attn_mask is None:
            raise RuntimeError("is_causal only describes attn_mask, which is missing")
        is_batched = query.ndim == 3
        q, k, v = (
            x[None] if not is_batched else x if self.batch_first else x.transpose(0, 1)
            for x in self._project_inputs(query, key, value)
        )
        mask = self._merge_masks(attn_mask, key_padding_mask, q)
        key_length = k.shape[1]
        if self.bias_k is not None and self.bias_v is not None:
            k, v = (torch.cat([x, b.expand(len(x), 1, -1)], 1) for x, b in ((k, self.bias_k), (v, self.bias_v)))
        if self.add_zero_attn:
            k = F.pad(k, (0, 0, 0, 1))
            v = F.pad(v, (0, 0, 0, 1))
        if mask is not None and k.shape[1] > key_length:
            mask = F.pad(mask, (0, k.shape[1] - key_length))
        q, k, v = (x.unflatten(2, (self.num_heads, self.head_dim)).transpose(1, 2) for x in (q, k, v))

        dropout = self.dropout if self.training else 0.0
        weights = None
        if need_weights:
            scores = (q * self.head_dim**-0.5) @ k.mT
            weights = F.dropout((scores if mask is None else scores + mask).softmax(-1), dropout)
            attention_output = weights @ v
            weights = weights.mean(1) if average_attn_weights else weights
        else:
            attention_output = F.scaled_dot_product_attention(q, k, v, mask, dropout)
        output = self.out_proj(attention_output.transpose(1, 2).flatten(2))
        if not is_batched:
            return output[0], None if weights is None else weights[0]
        return output if self.batch_first else output.transpose(0, 1), weights

    def _apply_projection(self, name: str, x: Tensor, bias: Tensor | None) -> Tensor:
        return compute_observed_linear(self, name, x, self.get_packed_weight(name), bias)

    def _project_inputs(self, *inputs: Tensor) -> list[Tensor]:
        bias = self.in_proj_bias
        if self._parameters.get(_FUSED_NAME) is None:
            return list(
                map(self._apply_projection, _SEPARATE_NAMES, inputs, [None] * 3 if bias is None else bias.chunk(3))
            )
        distinct_inputs = {id(x): x for x in inputs}
        projections = {
            key: self._apply_projection(_FUSED_NAME, x, bias).chunk(3, -1) for key, x in distinct_inputs.items()
        }
        return [projections[id(x)][index] for index, x in enumerate(inputs)]

    def _merge_masks(self, attention: Tensor | None, padding: Tensor | None, q: Tensor) -> Tensor | None:
        """Merge both masks into one that is added to the scores [batch, heads, queries, keys]."""
        masks = []
        if attention is not None:
            masks.append(attention.unflatten(0, (len(q), self.num_heads)) if attention.ndim == 3 else attention)
        if padding is not None:
            masks.append(padding.reshape(len(q), 1, 1, padding.shape[-1]))
        additive_masks = [torch.where(mask, -torch.inf, 0) if mask.dtype == torch.bool else mask for mask in masks]
        return sum(additive_masks[1:], additive_masks[0]).to(q.dtype) if additive_masks else None


class LowBitCustomAttention(QuantizedLayer):
    """A module, such as OpenCLIP's, that names its projections as torch does and multiplies by them itself."""

    @classmethod
    def from_float(cls, module: nn.Module, weights: Mapping[str, BlockedWeight]) -> Self:
        layer = super().from_float(module, weights)
        return copy_module_as(layer, make_quantized_subclass(layer.float_class, cls))

    def __getattr__(self, name: str) -> Any:
        if name in (_FUSED_NAME, *_SEPARATE_NAMES) and self._parameters.get(name) is not None:
            return self.get_float_weight(name)
        return super().__getattr__(name)


def _get_shapes(module: nn.Module) -> dict[str, tuple[int, ...]]:
    weights: dict[str, Any] = {name: module._parameters.get(name) for name in (_FUSED_NAME, *_SEPARATE_NAMES)}
    return {name: tuple(weight.shape) for name, weight in weights.items() if getattr(weight, "ndim", 0) == 2}


CUSTOM_ATTENTION = LayerType(
    role="linear",
    accepts_module=lambda module: bool(_get_shapes(module)),
    get_shapes=_get_shapes,
    build_layer=LowBitCustomAttention.from_float,
)
MULTIHEAD_ATTENTION = LayerType(
    role="linear",
    accepts_module=lambda module: type(module).forward is nn.MultiheadAttention.forward and bool(_get_shapes(module)),
    get_shapes=_get_shapes,
    build_layer=LowBitMultiheadAttention.from_float,
)
