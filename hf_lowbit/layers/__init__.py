"""Quantized modules, whose weights are packed."""

from .base import QuantizedLayer
from .embedding import LowBitEmbedding
from .experts import LowBitExperts
from .layer_type import LayerType
from .linear import LINEAR, LowBitLinear
from .multihead_attention import LowBitMultiheadAttention
from .registry import find_layer_type, make_empty_weight, register_layer_type

__all__ = [
    "LINEAR",
    "LayerType",
    "LowBitEmbedding",
    "LowBitExperts",
    "LowBitLinear",
    "LowBitMultiheadAttention",
    "QuantizedLayer",
    "find_layer_type",
    "make_empty_weight",
    "register_layer_type",
]
