"""The elementwise functions of the IR, on vectors."""

import math
from collections.abc import Callable
from typing import Any

from ..compiler.llvm_builder import FLOATS, emit_call
from ..compiler.lowering import inline
from ..compiler.scalar_intrinsics import define_intrinsic
from ..compiler.vector_intrinsics import (
    ROUNDING_BIAS,
    Floats,
    absolute,
    bitcast_to_floats,
    bitcast_to_ints,
    broadcast,
    exp,
    fma,
    maximum,
    minimum,
    where,
)

_sqrt = define_intrinsic(Floats)(lambda builder, x: emit_call(builder, "llvm.sqrt.v16f32", FLOATS, x))
_to_floats = define_intrinsic(Floats)(lambda builder, x: builder.sitofp(x, FLOATS))


@inline
def _compute_sigmoid(x: Any) -> Any:
    return 1.0 / (1.0 + exp(0.0 - x))


@inline
def _compute_log_ratio(ratio: Any) -> Any:
    """Return `log((1 + ratio) / (1 - ratio))`, for `abs(ratio) <= 1 / 3`."""
    square = ratio * ratio
    series = fma(fma(fma(square, 2 / 13, 2 / 11), square, 2 / 9), square, 2 / 7)
    return ratio * fma(fma(fma(series, square, 2 / 5), square, 2 / 3), square, 2.0)


@inline
def _compute_floor(x: Any) -> Any:
    shift = where(x < 0.0, -8388608.0, 8388608.0)
    nearest = where(absolute(x) < 8388608.0, x + shift - shift, x)
    return where(nearest > x, nearest - 1.0, nearest)


@inline
def _compute_sine(x: Any, quarter_turns: int) -> Any:
    """Return `sin(x + quarter_turns * pi / 2)`. The argument is reduced in three parts, which is exact to 2**22."""
    shifted = fma(x, 2 / math.pi, ROUNDING_BIAS)
    count = shifted - ROUNDING_BIAS
    angle = fma(count, -1.5707963705062866, x)
    angle = fma(count, 1.7151245100059e-15, fma(count, 4.371138828673793e-08, angle))
    quadrant = bitcast_to_ints(shifted) + quarter_turns
    square = angle * angle
    sine = fma(fma(fma(fma(square, 1 / 362880, -1 / 5040), square, 1 / 120), square, -1 / 6) * square, angle, angle)
    cosine = fma(fma(fma(fma(square, 1 / 40320, -1 / 720), square, 1 / 24), square, -0.5), square, 1.0)
    value = where((quadrant & 1) == 0, sine, cosine)
    return where((quadrant & 2) == 0, value, 0.0 - value)


def _compute_log(x: Any) -> Any:
    bits = bitcast_to_ints(x)
    mantissa = bitcast_to_floats(bits & 0x7FFFFF | 0x3F800000)
    value = fma(_to_floats((bits >> 23) - 127), math.log(2), _compute_log_ratio((mantissa - 1.0) / (mantissa + 1.0)))
    return where(x > 0.0, where(x < math.inf, value, x), where(x == 0.0, -math.inf, broadcast(math.nan)))


def _compute_softplus(x: Any) -> Any:
    decayed = exp(0.0 - absolute(x))
    return maximum(0.0, x) + _compute_log_ratio(decayed / (2.0 + decayed))


def _compute_tanh(x: Any) -> Any:
    square = x * x
    near_zero = fma(fma(fma(square, -17 / 315, 2 / 15), square, -1 / 3) * square, x, x)
    return where(square < 0.04, near_zero, 1.0 - 2.0 / (exp(x + x) + 1.0))


def _compute_gelu(x: Any) -> Any:
    """Uses Abramowitz and Stegun's formula 26.2.17 for the normal tail, whose error is below 1e-7."""
    t = 1.0 / fma(absolute(x), 0.2316419, 1.0)
    series = fma(fma(fma(fma(t, 1.330274429, -1.821255978), t, 1.781477937), t, -0.356563782), t, 0.31938153)
    return maximum(0.0, x) - absolute(x) * series * t * exp(fma(x * x, -0.5, -0.9189385332))


def _round_to_bf16(x: Any) -> Any:
    bits = bitcast_to_ints(x)
    return bitcast_to_floats((bits + 0x7FFF + (bits >> 16 & 1)) & -0x10000)


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "copy": lambda x: x,
    "neg": lambda x: x * -1.0,
    "abs": lambda x: absolute(x),
    "square": lambda x: x * x,
    "sqrt": lambda x: _sqrt(x),
    "rsqrt": lambda x: 1.0 / _sqrt(x),
    "exp": lambda x: where(x > 88.0, math.inf, exp(x)),
    "log": _compute_log,
    "sin": lambda x: _compute_sine(x, 0),
    "cos": lambda x: _compute_sine(x, 1),
    "tanh": _compute_tanh,
    "floor": lambda x: _compute_floor(x),
    "round_to_bf16": _round_to_bf16,
    "sigmoid": lambda x: _compute_sigmoid(x),
    "silu": lambda x: x / (1.0 + exp(0.0 - x)),
    "gelu": _compute_gelu,
    "gelu_tanh": lambda x: x / (1.0 + exp(x * fma(x * x, -0.0713548163, -1.5957691216))),
    "softplus": _compute_softplus,
    "add": lambda x, y: x + y,
    "sub": lambda x, y: x - y,
    "mul": lambda x, y: x * y,
    "div": lambda x, y: x / y,
    "maximum": lambda x, y: where(x == x, maximum(x, y), x),  # NaN propagates from both operands
    "minimum": lambda x, y: where(x == x, minimum(x, y), x),
    "lt": lambda x, y: where(x < y, 1.0, 0.0),
    "le": lambda x, y: where(x <= y, 1.0, 0.0),
    "eq": lambda x, y: where(x == y, 1.0, 0.0),
    "where": lambda condition, x, y: where(condition == 0.0, y, x),
}
