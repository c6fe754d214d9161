"""The end of every matmul kernel: bias, residual and store."""

import triton
import triton.language as tl

from ..rowwise import add_residual
from .problem import select_item


@triton.jit
def add_bias_and_residual(y, biases, residual, weight_index, token_offset, row, mask):
    if biases is not None:
        y += tl.load(select_item(biases, weight_index) + row + token_offset * 0, mask, 0.0).to(tl.float32)
    if residual is not None:
        y = add_residual(y, residual + token_offset + row, mask)
    return y


@triton.jit
def store_outputs(y, outputs, biases, residual, weight_index, token_offset, row, mask):
    """Add the bias and the residual, if any, and store `y` at `outputs[weight_index] + token_offset + row`."""
    y = add_bias_and_residual(y, biases, residual, weight_index, token_offset, row, mask)
    tl.store(select_item(outputs, weight_index) + token_offset + row, y, mask)
