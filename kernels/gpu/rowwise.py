"""Row-wise operations: RMS norm, gated activations and the residual add.

A matmul kernel applies a `Prologue` as it loads its input, so a decoder's norms and activations need no launch:

- "": the identity.
- "norm" and "norm+1": RMS norm, with the weight `operand` or `1 + operand`.
- "silu" and "gelu_tanh": that activation of the input, times `operand`.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from .launch import launch_kernel

_BLOCK_COLUMNS = 2048


class Prologue(NamedTuple):
    name: str = ""
    operand: Tensor | None = None  # [columns] for a norm; the input's shape and strides for an activation
    epsilon: float = 0.0


NO_PROLOGUE = Prologue()


@triton.jit
def compute_tanh(values):
    return 2.0 * tl.sigmoid(2.0 * values) - 1.0


@triton.jit
def _apply_activation(x, name: tl.constexpr):
    return x * tl.sigmoid(x if name == "silu" else 1.5957691216057308 * (x + 0.044715 * x * x * x))


@triton.jit
def load_with_prologue(x, operand, row_offset, column, mask, PROLOGUE: tl.constexpr):
    """Load `prologue(x)` at `row_offset + column` in fp32, without the factor of `compute_prologue_factor`."""
    values = tl.load(x + row_offset + column, mask, 0.0).to(tl.float32)
    if PROLOGUE == "norm":
        values *= tl.load(operand + column, mask, 0.0).to(tl.float32)
    elif PROLOGUE == "norm+1":
        values *= tl.load(operand + column, mask, 0.0).to(tl.float32) + 1.0
    elif PROLOGUE != "":
        values = _apply_activation(values, PROLOGUE) * tl.load(operand + row_offset + column, mask, 0.0).to(tl.float32)
    return values


@triton.jit
def _compute_inverse_rms(x, epsilon, COLUMN_COUNT: tl.constexpr):
    squares = tl.zeros((2048,), tl.float32)
    for start in tl.static_range(0, COLUMN_COUNT, 2048):
        column = start + tl.arange(0, 2048)
        values = tl.load(x + column, column < COLUMN_COUNT, 0.0).to(tl.float32)
        squares += values * values
    return tl.rsqrt(tl.sum(squares) / COLUMN_COUNT + epsilon)


@triton.jit
def compute_prologue_factor(x, epsilon, PROLOGUE: tl.constexpr, COLUMN_COUNT: tl.constexpr):
    """Return a norm's inverse RMS, or else 1. It is one scalar per token, so it can be applied after the matmul."""
    factor = 1.0
    if PROLOGUE == "norm" or PROLOGUE == "norm+1":
        factor = _compute_inverse_rms(x, epsilon, COLUMN_COUNT)
    return factor


@triton.jit
def add_residual(y, residual, mask):
    """Return `y + residual`. In fp16 the sum saturates, which some models require."""
    total = y + tl.load(residual, mask, 0.0).to(tl.float32)
    if residual.dtype.element_ty == tl.float16:
        total = tl.where(total > 65504.0, 65504.0, tl.where(total < -65504.0, -65504.0, total))
    return total


@triton.jit
def rowwise_kernel(
    x, x_stride, operand, epsilon, residual, output,
    COLUMN_COUNT: tl.constexpr, PROLOGUE: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK_K + tl.arange(0, BLOCK_K)
    mask = column < COLUMN_COUNT
    values = load_with_prologue(x, operand, token * x_stride, column, mask, PROLOGUE)
    values *= compute_prologue_factor(x + token * x_stride, epsilon, PROLOGUE, COLUMN_COUNT)
    if residual is not None:
        values = add_residual(values, residual + token * COLUMN_COUNT + column, mask)
    tl.store(output + token * COLUMN_COUNT + column, values, mask)


def apply_prologue(x: Tensor, prologue: Prologue, residual: Tensor | None = None) -> Tensor:
    """Return `prologue(x) + residual`, for `x` [tokens, columns] with any row stride."""
    if not prologue.name and residual is None:
        return x
    output = x.new_empty(x.shape)
    token_count, column_count = x.shape
    launch_kernel(
        rowwise_kernel, (token_count, -(-column_count // _BLOCK_COLUMNS)),
        x, x.stride(0), prologue.operand, prologue.epsilon, residual, output,
        COLUMN_COUNT=column_count, PROLOGUE=prologue.name, BLOCK_K=_BLOCK_COLUMNS,
    )  # fmt: skip
    return output
