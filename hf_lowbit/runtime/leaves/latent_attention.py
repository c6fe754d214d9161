"""Multi-head latent attention on the cached latents, with no keys or values expanded.

The model's `expand_kv` is linear, so its key part moves to the queries and its value part to the outputs.
"""

from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, nn

from hf_lowbit.kernels import ir
from hf_lowbit.kernels.ir import UnsupportedGraphError
from hf_lowbit.layers import LowBitLinear

from ..graph_builder import Codes, GraphBuilder


class LatentProjection(NamedTuple):
    keys: Tensor  # [heads, latent size, size of a key without its RoPE part]
    values: Tensor  # [heads, value size, latent size]


# For each `kv_b_proj`: its packed weight, and the float matrices, which all traces share.
_projections: WeakKeyDictionary[nn.Module, tuple[Any, LatentProjection]] = WeakKeyDictionary()


def find_latent_projection(attention: Any, latents: Tensor, rope_keys: Tensor) -> LatentProjection:
    layer = attention.kv_b_proj
    if type(layer) is not LowBitLinear or layer.bias is not None:  # a copy of float weights could become stale
        raise UnsupportedGraphError(f"its kv_b_proj is a {type(layer).__name__}, or has a bias")
    weight = layer.get_packed_weight()
    if layer not in _projections or _projections[layer][0] is not weight:
        _projections[layer] = weight, _compute_projection(attention, latents, rope_keys)
    return _projections[layer][1]


def _compute_projection(attention: Any, latents: Tensor, rope_keys: Tensor) -> LatentProjection:
    latent_dim = latents.shape[3]
    rope_dim = rope_keys.shape[3]
    matrix = attention.kv_b_proj.dequantize(latents.dtype)
    heads = matrix.view(attention.num_heads, -1, latent_dim)
    keys, values = attention.expand_kv(latents, rope_keys)
    key_dim = keys.shape[3] - rope_dim
    if heads.shape[1] != key_dim + values.shape[3] or not torch.equal(keys[:, :1, :, key_dim:], rope_keys):
        raise UnsupportedGraphError("its expand_kv has an unknown layout")
    return LatentProjection(keys=heads[:, :key_dim].mT.contiguous(), values=heads[:, key_dim:].contiguous())


def _multiply_heads(builder: GraphBuilder, codes: Codes, matrices: Tensor) -> Codes:
    """Multiply each head of `codes` [sequences, tokens, heads, features] by its own matrix."""
    products = []
    for head, matrix in enumerate(matrices):
        operand = builder.select_token_rows(codes[:, :, head, : matrix.shape[1]])
        node = builder.add_node(ir.DenseMatmul, len(matrix), input=operand, weight=matrix)
        products.append(builder.place_token_rows(node.outputs[0]))
    return np.stack(products, 2)


def absorb_queries(builder: GraphBuilder, queries: Codes, projection: LatentProjection) -> Codes:
    rope_part = queries[..., projection.keys.shape[2] :]
    return np.concatenate([_multiply_heads(builder, queries, projection.keys), rope_part], -1)


def expand_outputs(builder: GraphBuilder, outputs: Codes, projection: LatentProjection) -> Codes:
    return _multiply_heads(builder, outputs, projection.values)
