"""The rules of elementwise operations, casts and copies."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from hf_lowbit.kernels import ir

from ..graph_builder import Codes
from .registry import register_rule, require_support


def _register_formula(names: str, formula: Callable[..., Any], integers: str = "allowed") -> None:
    """`formula` takes `GraphBuilder.apply`, then the arguments, with codes in place of tensors."""

    def apply_formula(tracer: Any, results: list[Tensor], *args: Any, **kwargs: Any) -> Codes:
        dtype = results[0].dtype
        if integers == "boolean":
            require_support(dtype == torch.bool, "it computes with the bits of integers")
        elif integers == "refused":  # the result may exceed the integers that fp32 represents
            is_masking = any(isinstance(x, Tensor) and x.dtype == torch.bool for x in args)
            require_support(dtype.is_floating_point or is_masking, "it multiplies integers")
        else:
            require_support(dtype != torch.bool or "add" not in names, "it adds booleans")
        codes = [tracer.get_codes(x) if isinstance(x, Tensor) else x for x in args]
        return formula(
            tracer.builder.apply, *codes, **tree_map_only(Tensor, tracer.get_codes, kwargs) if kwargs else {}
        )

    register_rule(*names.split())(apply_formula)


def _scale(apply: Any, x: Any, factor: float) -> Any:
    return x if factor == 1 else apply("mul", x, factor)


def _compute_power(apply: Any, x: Any, exponent: Any) -> Any:
    require_support(isinstance(x, np.ndarray) and not isinstance(exponent, np.ndarray), "the exponent is a tensor")
    if exponent == 3:
        return apply("mul", apply("square", x), x)
    if exponent == -1:
        return apply("div", 1.0, x)
    require_support(exponent in (1, 2, 0.5, -0.5), f"the exponent is {exponent}")
    return apply({1: "copy", 2: "square", 0.5: "sqrt", -0.5: "rsqrt"}[exponent], x)


def _compute_quotient(apply: Any, x: Any, y: Any, rounding_mode: str | None = None) -> Any:
    require_support(rounding_mode != "trunc", "it truncates")
    return apply("div", x, y) if rounding_mode is None else apply("floor", apply("div", x, y))


def _compute_clamp(apply: Any, x: Any, min: Any = None, max: Any = None) -> Any:
    x = x if min is None else apply("maximum", x, min)
    return x if max is None else apply("minimum", x, max)


def _compute_softplus(apply: Any, x: Any, beta: float = 1.0, threshold: float = 20.0) -> Any:
    require_support(threshold >= 20, f"its threshold is {threshold}")
    return _scale(apply, apply("softplus", _scale(apply, x, beta)), 1 / beta)


def _compute_nonzero(apply: Any, x: Any) -> Any:
    return apply("eq", apply("eq", x, 0.0), 0.0)


for _function in ("neg", "abs", "sqrt", "rsqrt", "exp", "log", "sin", "cos", "tanh", "floor", "sigmoid", "silu"):
    _register_formula(_function, lambda apply, x, function=_function: apply(function, x))
for _function in ("maximum", "minimum", "lt", "le", "eq"):
    _register_formula(_function, lambda apply, x, y, function=_function: apply(function, x, y))
_register_formula("add", lambda apply, x, y, alpha=1: apply("add", x, _scale(apply, y, alpha)))
_register_formula("sub", lambda apply, x, y, alpha=1: apply("sub", x, _scale(apply, y, alpha)))
_register_formula("rsub", lambda apply, x, y, alpha=1: apply("sub", y, _scale(apply, x, alpha)))
_register_formula("mul", lambda apply, x, y: apply("mul", x, y), integers="refused")
_register_formula("addcmul", lambda apply, x, y, z, value=1: apply("add", x, _scale(apply, apply("mul", y, z), value)))
_register_formula("div", _compute_quotient)
_register_formula("pow", _compute_power, integers="refused")
_register_formula("reciprocal", lambda apply, x: apply("div", 1.0, x))
_register_formula("gt", lambda apply, x, y: apply("lt", y, x))
_register_formula("ge", lambda apply, x, y: apply("le", y, x))
_register_formula("ne", lambda apply, x, y: apply("eq", apply("eq", x, y), 0.0))
_register_formula("bitwise_not logical_not", lambda apply, x: apply("eq", x, 0.0), integers="boolean")
_register_formula("bitwise_and", lambda apply, x, y: apply("mul", x, y), integers="boolean")
_register_formula("bitwise_or", lambda apply, x, y: apply("maximum", x, y), integers="boolean")
_register_formula(
    "logical_and", lambda apply, x, y: apply("mul", _compute_nonzero(apply, x), _compute_nonzero(apply, y))
)
_register_formula(
    "logical_or", lambda apply, x, y: apply("maximum", _compute_nonzero(apply, x), _compute_nonzero(apply, y))
)
_register_formula("where", lambda apply, condition, x, y: apply("where", condition, x, y))
_register_formula("masked_fill", lambda apply, x, mask, value: apply("where", mask, value, x))
_register_formula("clamp hardtanh", _compute_clamp)
_register_formula("clamp_min", lambda apply, x, min: apply("maximum", x, min))
_register_formula("clamp_max", lambda apply, x, max: apply("minimum", x, max))
_register_formula("relu", lambda apply, x: apply("maximum", x, 0.0))
_register_formula(
    "gelu", lambda apply, x, approximate="none": apply("gelu" if approximate == "none" else "gelu_tanh", x)
)
_register_formula("softplus", _compute_softplus)
_register_formula("log_sigmoid_forward", lambda apply, x: apply("neg", apply("softplus", apply("neg", x))))
_register_formula("sign", lambda apply, x: apply("sub", apply("lt", 0.0, x), apply("lt", x, 0.0)))
_register_formula("log1p", lambda apply, x: apply("log", apply("add", x, 1.0)))
_register_formula("expm1", lambda apply, x: apply("sub", apply("exp", x), 1.0))


@register_rule("complex_polar")
def _convert_polar(tracer: Any, results: list[Tensor], magnitude: Tensor, angle: Tensor) -> Codes:
    apply = tracer.builder.apply
    parts = [apply(function, tracer.get_codes(angle)) for function in ("cos", "sin")]
    return np.stack([apply("mul", part, tracer.get_codes(magnitude)) for part in parts], -1)


@register_rule("complex_mul")
def _multiply_complex(tracer: Any, results: list[Tensor], x: Tensor, y: Any) -> Codes:
    require_support(
        x.is_complex() and not isinstance(y, complex), "its first operand is real, or its second is a number"
    )
    apply = tracer.builder.apply
    first = tracer.get_codes(x)
    second = tracer.get_codes(y)
    if not (isinstance(y, Tensor) and y.is_complex()):
        return apply("mul", first, second[..., None])
    real = apply("sub", apply("mul", first[..., 0], second[..., 0]), apply("mul", first[..., 1], second[..., 1]))
    imaginary = apply("add", apply("mul", first[..., 0], second[..., 1]), apply("mul", first[..., 1], second[..., 0]))
    return np.stack([real, imaginary], -1)


def _cast_codes(tracer: Any, source: Tensor, dtype: torch.dtype) -> Codes:
    """Casts between float dtypes are dropped, except that a module's scalar is rounded as the model intends."""
    codes = tracer.get_codes(source)
    require_support(dtype in ir.LOADABLE_DTYPES or dtype == torch.float64, f"it casts to {dtype}")
    if dtype == torch.bool and source.dtype != torch.bool:
        return _compute_nonzero(tracer.builder.apply, codes)
    require_support(dtype.is_floating_point or not source.is_floating_point(), "it casts floats to integers")
    if dtype == torch.bfloat16 and source.dtype != dtype and source.numel() == 1:
        return tracer.builder.apply("round_to_bf16", codes)
    return codes


@register_rule("_to_copy", "clone")
def _copy_tensor(tracer: Any, results: list[Tensor], source: Tensor, **_: Any) -> Codes:
    return _cast_codes(tracer, source, results[0].dtype)


@register_rule("copy", "fill")
def _assign_tensor(
    tracer: Any, results: list[Tensor], target: Tensor, source: Any, non_blocking: bool = False
) -> Codes:
    codes = _cast_codes(tracer, source, target.dtype) if isinstance(source, Tensor) else tracer.get_codes(source)
    return np.broadcast_to(codes, target.shape)


@register_rule("zero")
def _assign_zeros(tracer: Any, results: list[Tensor], target: Tensor) -> Codes:
    return _assign_tensor(tracer, results, target, 0.0)


def _register_rearrangement(name: str) -> None:
    def rearrange_codes(tracer: Any, results: list[Tensor], source: Any, *args: Any, **kwargs: Any) -> Codes:
        source = tree_map_only(Tensor, lambda tensor: torch.from_numpy(tracer.get_codes(tensor).copy()), source)
        return getattr(torch.ops.aten, name)(source, *args, **kwargs).numpy()

    register_rule(name)(rearrange_codes)


for _name in ("cat", "stack", "repeat", "flip", "roll"):
    _register_rearrangement(_name)


@register_rule("constant_pad_nd")
def _pad_tensor(tracer: Any, results: list[Tensor], x: Tensor, padding: list[int], value: float = 0) -> Codes:
    codes = torch.from_numpy(tracer.get_codes(x).copy())
    return torch.ops.aten.constant_pad_nd(codes, padding, int(tracer.get_codes(value))).numpy()
