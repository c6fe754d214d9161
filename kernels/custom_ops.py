"""The matmuls as `torch.library` custom ops, with fake kernels and gradients.

Autograd, `torch.compile` and meta tensors use these. A `Layout` is passed as its `key`. The other arguments are those
of a backend, already validated by `ops`.
"""

from typing import Any

import torch
from torch import Tensor
from torch.library import custom_op

from hf_lowbit.formats import BlockedWeight, Layout

from .dispatch import get_backend_for_dtype


def _make_weight(data: Tensor, key: str) -> BlockedWeight:
    return BlockedWeight(layout=Layout.from_key(key), data=data)


@custom_op("hf_lowbit::linear_many", mutates_args=())
def linear_many(x: Tensor, data: list[Tensor], keys: str, biases: list[Tensor]) -> list[Tensor]:
    """`keys` has one line per weight. An empty bias means None: autograd mishandles lists of optional tensors."""
    weights = [_make_weight(*pair) for pair in zip(data, keys.splitlines(), strict=True)]
    optional_biases = [bias.contiguous() if bias.numel() else None for bias in biases]
    return get_backend_for_dtype(x.device, x.dtype).linear_many(x.contiguous(), weights, optional_biases)


@custom_op("hf_lowbit::expert_linear", mutates_args=())
def expert_linear(x: Tensor, data: Tensor, key: str, experts: Tensor) -> Tensor:
    return get_backend_for_dtype(x.device, x.dtype).expert_linear(
        x.contiguous(), _make_weight(data, key), experts.contiguous()
    )


@custom_op("hf_lowbit::input_gradient", mutates_args=())
def input_gradient(grad: Tensor, data: Tensor, key: str, experts: Tensor | None) -> Tensor:
    """The gradient to the input of `linear_many` with one weight, or with `experts`, of `expert_linear`."""
    weight = _make_weight(data, key)
    backend = get_backend_for_dtype(grad.device, grad.dtype)
    if experts is None:
        return backend.input_gradient(grad.contiguous(), weight)
    result = grad.new_zeros(len(grad), weight.layout.columns)
    for index in experts.unique().tolist():
        if 0 <= index < weight.layout.experts:
            token_mask = experts == index
            result[token_mask] = backend.input_gradient(grad[token_mask].contiguous(), weight.get_expert(index))
    return result


@custom_op("hf_lowbit::lookup", mutates_args=())
def lookup(ids: Tensor, data: Tensor, key: str, dtype: torch.dtype) -> Tensor:
    return get_backend_for_dtype(ids.device, dtype).lookup(ids.contiguous(), _make_weight(data, key), dtype)


@custom_op("hf_lowbit::dequantize", mutates_args=())
def dequantize(data: Tensor, key: str, dtype: torch.dtype) -> Tensor:
    weight = _make_weight(data, key)
    backend = get_backend_for_dtype(data.device, dtype)
    matrices = [backend.dequantize(matrix, dtype) for matrix in weight.get_matrices()]
    return torch.stack(matrices) if weight.layout.experts else matrices[0]


@linear_many.register_fake
def _fake_linear_many(x: Tensor, data: list[Tensor], keys: str, biases: list[Tensor]) -> list[Tensor]:
    return [x.new_empty(x.shape[0], Layout.from_key(key).rows) for key in keys.splitlines()]


@expert_linear.register_fake
def _fake_expert_linear(x: Tensor, data: Tensor, key: str, experts: Tensor) -> Tensor:
    return x.new_empty(x.shape[0], Layout.from_key(key).rows)


@input_gradient.register_fake
def _fake_input_gradient(grad: Tensor, data: Tensor, key: str, experts: Tensor | None) -> Tensor:
    return grad.new_empty(grad.shape[0], Layout.from_key(key).columns)


@lookup.register_fake
def _fake_lookup(ids: Tensor, data: Tensor, key: str, dtype: torch.dtype) -> Tensor:
    return ids.new_empty(ids.shape[0], Layout.from_key(key).columns, dtype=dtype)


@dequantize.register_fake
def _fake_dequantize(data: Tensor, key: str, dtype: torch.dtype) -> Tensor:
    return data.new_empty(*data.shape[:-1], Layout.from_key(key).columns, dtype=dtype)


def _save_linear_context(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    _, data, ctx.keys, _ = inputs
    ctx.save_for_backward(*data)


def _backward_linear_many(ctx: Any, grads: list[Tensor]) -> tuple[Any, ...]:
    grad_input = None
    if ctx.needs_input_grad[0]:
        operands = zip(grads, ctx.saved_tensors, ctx.keys.splitlines(), strict=True)
        first, *rest = (input_gradient(grad, data, key, None) for grad, data, key in operands)
        grad_input = sum(rest, first)
    grad_biases = [
        grad.sum(0) if is_needed else None for grad, is_needed in zip(grads, ctx.needs_input_grad[3], strict=True)
    ]
    return grad_input, [None] * len(grads), None, grad_biases


def _save_expert_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, data, ctx.key, experts = inputs
    ctx.save_for_backward(data, experts)


def _backward_expert_linear(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
    data, experts = ctx.saved_tensors
    return input_gradient(grad, data, ctx.key, experts), None, None, None


def _backward_input_gradient(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
    data, experts = ctx.saved_tensors
    if experts is None:
        return linear_many(grad, [data], ctx.key, [grad.new_empty(0)])[0], None, None, None
    return expert_linear(grad, data, ctx.key, experts), None, None, None


linear_many.register_autograd(_backward_linear_many, setup_context=_save_linear_context)
expert_linear.register_autograd(_backward_expert_linear, setup_context=_save_expert_context)
input_gradient.register_autograd(_backward_input_gradient, setup_context=_save_expert_context)
