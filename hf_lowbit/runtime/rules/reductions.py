"""The rules of operations that reduce a token's features."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hf_lowbit.kernels import ir

from ..graph_builder import Codes
from .registry import register_rule, require_support


def _normalize_axes(x: Tensor, dim: Any) -> list[int]:
    dims = [dim] if isinstance(dim, int) else dim or range(x.ndim)
    return sorted(each % x.ndim for each in dims)


@register_rule("sum")
def _compute_sum(tracer: Any, results: list[Tensor], x: Tensor, dim: Any = None, *_: Any, **__: Any) -> Codes:
    return tracer.builder.reduce("sum", tracer.get_codes(x), _normalize_axes(x, dim)).reshape(results[0].shape)


@register_rule("mean")
def _compute_mean(tracer: Any, results: list[Tensor], x: Tensor, dim: Any = None, *_: Any, **__: Any) -> Codes:
    return tracer.builder.apply("mul", _compute_sum(tracer, results, x, dim), results[0].numel() / x.numel())


@register_rule("amax")
def _compute_max(tracer: Any, results: list[Tensor], x: Tensor, dim: Any = None, keepdim: bool = False) -> Codes:
    return tracer.builder.reduce("max", tracer.get_codes(x), _normalize_axes(x, dim)).reshape(results[0].shape)


@register_rule("var")
def _compute_variance(
    tracer: Any, results: list[Tensor], x: Tensor, dim: Any = None, correction: float | None = None, **_: Any
) -> Codes:
    builder = tracer.builder
    codes = tracer.get_codes(x)
    axes = _normalize_axes(x, dim)
    count = x.numel() // results[0].numel()
    centered = builder.apply("sub", codes, builder.apply("mul", builder.reduce("sum", codes, axes), 1 / count))
    squares = builder.reduce("sum", builder.apply("square", centered), axes)
    return builder.apply("div", squares, count - (1 if correction is None else correction)).reshape(results[0].shape)


@register_rule("std")
def _compute_deviation(tracer: Any, results: list[Tensor], *args: Any, **kwargs: Any) -> Codes:
    return tracer.builder.apply("sqrt", _compute_variance(tracer, results, *args, **kwargs))


@register_rule("linalg_vector_norm")
def _compute_norm(
    tracer: Any, results: list[Tensor], x: Tensor, ord: float = 2, dim: Any = None, *_: Any, **__: Any
) -> Codes:
    require_support(ord in (1, 2), f"its order is {ord}")
    builder = tracer.builder
    terms = builder.apply("square" if ord == 2 else "abs", tracer.get_codes(x))
    total = builder.reduce("sum", terms, _normalize_axes(x, dim)).reshape(results[0].shape)
    return builder.apply("sqrt", total) if ord == 2 else total


@register_rule("_softmax", "_safe_softmax")
def _compute_softmax(tracer: Any, results: list[Tensor], x: Tensor, dim: int, *_: Any, **__: Any) -> Codes:
    builder = tracer.builder
    builder.dtype = torch.float32
    codes = tracer.get_codes(x)
    weights = builder.apply("exp", builder.apply("sub", codes, builder.reduce("max", codes, [dim % x.ndim])))
    return builder.apply("div", weights, builder.reduce("sum", weights, [dim % x.ndim]))


def _normalize_codes(tracer: Any, x: Tensor, shape: list[int], parameters: ir.NormParameters) -> Codes:
    """The weight and the bias are left to the fusion pass."""
    group_size = math.prod(shape)
    builder = tracer.builder
    (operand,), placement = builder.select_operands(tracer.get_codes(x).reshape(*x.shape[: -len(shape)], group_size))
    node = builder.add_node(
        ir.Norm,
        operand.width,
        input=operand,
        group_size=group_size,
        parameters=parameters._replace(weight=None, bias=None),
    )
    codes = builder.place_value(node.outputs[0], placement).reshape(x.shape)
    for function, tensor in (("mul", parameters.weight), ("add", parameters.bias)):
        codes = codes if tensor is None else builder.apply(function, codes, tracer.get_codes(tensor))
    return codes


@register_rule("native_layer_norm")
def _compute_layer_norm(
    tracer: Any, results: list[Tensor], x: Tensor, shape: list[int], weight: Any, bias: Any, epsilon: float
) -> Codes:
    parameters = ir.NormParameters(epsilon=epsilon, is_centered=True, weight=weight, bias=bias)
    return _normalize_codes(tracer, x, shape, parameters)


@register_rule("_fused_rms_norm")
def _compute_rms_norm(
    tracer: Any, results: list[Tensor], x: Tensor, shape: list[int], weight: Any, epsilon: Any
) -> Codes:
    require_support(epsilon is not None, "it has no epsilon")
    return _normalize_codes(tracer, x, shape, ir.NormParameters(epsilon=epsilon, weight=weight))


@register_rule("topk")
def _select_top_k(
    tracer: Any, results: list[Tensor], x: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
) -> list[Codes]:
    require_support(largest, "it selects the smallest values")
    builder = tracer.builder
    (operand,), placement = builder.select_operands(np.moveaxis(tracer.get_codes(x), dim, -1))
    width = placement.item_count * k
    node = builder.add_node(ir.TopK, width, width, input=operand, group_size=x.shape[dim], k=k)
    node.outputs[1].dtype = torch.int64
    return [np.moveaxis(builder.place_value(value, placement), -1, dim) for value in node.outputs]


@register_rule("max")
def _select_max(tracer: Any, results: list[Tensor], x: Tensor, dim: Any = None, keepdim: bool = False) -> list[Codes]:
    require_support(dim is not None, "it combines different tokens")
    return [codes.reshape(results[0].shape) for codes in _select_top_k(tracer, results, x, 1, dim)]
