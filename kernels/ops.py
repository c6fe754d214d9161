"""Validated matmuls and lookups with packed weights, on any device.

Backends use raw pointers, so all validation happens here. They receive a contiguous, non-empty input [tokens, columns],
a bias of the input's dtype, and int64 indices, all on the weight's device. Eager inference calls them directly, because
torch's dispatcher costs more than a small matmul. All other calls go through the custom ops.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch._C import _are_functorch_transforms_active, _get_tracing_state, _len_torch_dispatch_stack
from torch.compiler import is_compiling

from hf_lowbit.formats import BlockedWeight

from . import custom_ops
from .dispatch import get_backend_for_dtype

_FLOAT_DTYPES = (torch.bfloat16, torch.float32, torch.float16, torch.float64)


def can_bypass_dispatcher(x: Tensor) -> bool:
    """Return whether `x` is an ordinary tensor that neither autograd, a tracer nor a dispatch mode observes."""
    return not (
        is_compiling()
        or type(x) is not Tensor
        or x.is_meta
        or (x.requires_grad and torch.is_grad_enabled())
        or _len_torch_dispatch_stack()
        or _are_functorch_transforms_active()
        or _get_tracing_state()
    )


def _check_float(dtype: torch.dtype) -> None:
    if dtype not in _FLOAT_DTYPES:
        raise TypeError(f"quantized layers compute in float32, bfloat16, float16 or float64, not {dtype}")


def _check_weight(weight: BlockedWeight, device: torch.device, stacked: bool = False) -> None:
    weight.validate_shape()
    if hasattr(weight.data, "placements"):  # a DTensor reports the full shape, but has no data pointer
        raise RuntimeError(
            "the quantized weight is sharded over ranks: call it through the module that `fully_shard` was given, "
            "or `unshard()` that first"
        )
    if weight.data.device != device:
        raise RuntimeError(f"the input is on {device}, but the quantized weight is on {weight.data.device}")
    if stacked != (weight.layout.experts > 0):
        raise ValueError("expected a stack of experts" if stacked else "expected one matrix, not a stack of experts")


def _flatten_input(x: Tensor, column_count: int) -> Tensor:
    """Return `x` as [tokens, column_count], in the dtype that autocast would pass to `F.linear`."""
    shape = x.shape
    if not shape or shape[-1] != column_count:
        raise RuntimeError(f"the quantized weight takes inputs of width {column_count}, but got shape {list(shape)}")
    _check_float(x.dtype)
    device_type = "cpu" if x.is_cpu or x.is_meta else x.device.type
    if torch.is_autocast_enabled(device_type) and x.dtype != torch.float64:
        x = x.to(torch.get_autocast_dtype(device_type))
    x = x.contiguous()
    return x if len(shape) == 2 else x.view(-1, column_count)


def _prepare_bias(bias: Tensor, row_count: int, x: Tensor) -> Tensor:
    if bias.shape != (row_count,) or bias.device != x.device:
        raise RuntimeError(
            f"expected a bias of shape [{row_count}] on {x.device}, not {list(bias.shape)} on {bias.device}"
        )
    return (bias if bias.dtype == x.dtype else bias.to(x.dtype)).contiguous()


def _prepare_indices(indices: Tensor, description: str) -> Tensor:
    if indices.dtype not in (torch.int64, torch.int32):
        raise TypeError(f"{description} must be int64 or int32, not {indices.dtype}")
    return indices.long().contiguous().view(-1)


def _make_empty_output(x: Tensor, feature_count: int) -> Tensor:
    """Return an output with no rows that autograd still connects to `x`."""
    return x[:, :1].expand(0, feature_count).clone()


def linear(x: Tensor, weight: BlockedWeight, bias: Tensor | None = None) -> Tensor:
    """`x @ W.T + bias`, for x [..., columns]."""
    layout = weight.layout
    device = x.device
    flattened = _flatten_input(x, layout.columns)
    _check_weight(weight, device)
    if bias is not None:
        bias = _prepare_bias(bias, layout.rows, flattened)
    if not flattened.numel():
        y = _make_empty_output(flattened, layout.rows)
    elif can_bypass_dispatcher(flattened) and (bias is None or not (bias.requires_grad and torch.is_grad_enabled())):
        y = get_backend_for_dtype(device, flattened.dtype).linear(flattened, weight, bias)
    else:
        (y,) = custom_ops.linear_many(
            flattened, [weight.data], layout.key, [flattened.new_empty(0) if bias is None else bias]
        )
    return y if x.ndim == 2 else y.view(*x.shape[:-1], layout.rows)


def linear_many(x: Tensor, weights: Sequence[BlockedWeight], biases: Sequence[Tensor | None]) -> list[Tensor]:
    """Multiply `x` by each of `weights`, in one backend call."""
    column_count = weights[0].layout.columns
    device = x.device
    flattened = _flatten_input(x, column_count)
    direct = can_bypass_dispatcher(flattened)
    prepared_biases = []
    for weight, bias in zip(weights, biases, strict=True):
        _check_weight(weight, device)
        if weight.layout.columns != column_count:
            raise RuntimeError(f"weights of widths {column_count} and {weight.layout.columns} cannot share an input")
        prepared_biases.append(None if bias is None else _prepare_bias(bias, weight.layout.rows, flattened))
        direct = direct and (bias is None or not (bias.requires_grad and torch.is_grad_enabled()))
    if not flattened.numel():
        outputs = [_make_empty_output(flattened, weight.layout.rows) for weight in weights]
    elif direct:
        outputs = get_backend_for_dtype(device, flattened.dtype).linear_many(flattened, weights, prepared_biases)
    else:
        keys = "\n".join([weight.layout.key for weight in weights])
        bias_tensors = [flattened.new_empty(0) if bias is None else bias for bias in prepared_biases]
        outputs = custom_ops.linear_many(flattened, [weight.data for weight in weights], keys, bias_tensors)
    batch_shape = x.shape[:-1]
    return outputs if x.ndim == 2 else [y.view(*batch_shape, y.shape[1]) for y in outputs]


def input_gradient(grad: Tensor, weight: BlockedWeight) -> Tensor:
    """`grad @ W`, for `grad` [tokens, rows]."""
    flattened = _flatten_input(grad, weight.layout.rows)
    _check_weight(weight, grad.device)
    if not flattened.numel():
        return _make_empty_output(flattened, weight.layout.columns)
    if can_bypass_dispatcher(flattened):
        return get_backend_for_dtype(grad.device, flattened.dtype).input_gradient(flattened, weight)
    return custom_ops.input_gradient(flattened, weight.data, weight.layout.key, None)


def expert_linear(x: Tensor, weight: BlockedWeight, experts: Tensor) -> Tensor:
    """Multiply `x[i]` by expert `experts[i]` of `weight`. An index out of range yields a row of zeros."""
    device = x.device
    if x.ndim != 2 or experts.shape != x.shape[:1] or experts.device != device:
        raise RuntimeError(
            f"expected one expert for each row of an input {list(x.shape)} on {device}, "
            f"but got {list(experts.shape)} on {experts.device}"
        )
    x = _flatten_input(x, weight.layout.columns)
    experts = _prepare_indices(experts, "expert indices")
    _check_weight(weight, device, stacked=True)
    if not x.numel():
        return _make_empty_output(x, weight.layout.rows)
    if can_bypass_dispatcher(x):
        return get_backend_for_dtype(device, x.dtype).expert_linear(x, weight, experts)
    return custom_ops.expert_linear(x, weight.data, weight.layout.key, experts)


def lookup(ids: Tensor, weight: BlockedWeight, dtype: torch.dtype) -> Tensor:
    """Return the dequantized rows at `ids`, as [*ids.shape, columns]."""
    flattened = _prepare_indices(ids, "token ids")
    _check_float(dtype)
    _check_weight(weight, ids.device)
    if not flattened.numel():
        rows = ids.new_empty(0, dtype=dtype)
    elif can_bypass_dispatcher(flattened):
        rows = get_backend_for_dtype(ids.device, dtype).lookup(flattened, weight, dtype)
    else:
        rows = custom_ops.lookup(flattened, weight.data, weight.layout.key, dtype)
    return rows.view(*ids.shape, weight.layout.columns)


def dequantize(weight: BlockedWeight, dtype: torch.dtype = torch.float32) -> Tensor:
    """Return the dequantized weight: [rows, columns], or [experts, rows, columns]."""
    _check_float(dtype)
    weight.validate_shape()
    return custom_ops.dequantize(weight.data, weight.layout.key, dtype)
