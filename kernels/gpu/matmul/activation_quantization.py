"""The input of an int8 matmul: transformed, then rounded to int8 with one scale per token."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from hf_lowbit.formats import Layout

from .. import ptx
from ..launch import launch_kernel
from ..rowwise import compute_prologue_factor
from .input_transform import (
    STEP_COLUMNS,
    count_padded_columns,
    count_steps,
    load_transformed_input,
    store_inputs,
    transform_input,
)
from .problem import MatmulProblem, select_item

_MAX_COLUMNS = 32768  # a program keeps a token's transformed values in registers


class GemmInput(NamedTuple):
    values: Tensor  # [weights, tokens, padded columns], in one of the orders of `input_transform`
    scales: Tensor | None = None  # for int8 values: fp32 [weights, tokens]
    source_indices: Tensor | None = None  # for int8 values: the entry of `values` and `scales` that each weight reads


def supports_int8(layout: Layout) -> bool:
    """Return whether `layout` allows one input scale per token, and its weights round to int8 with a small error.

    Multiplying the block scales into int8 codes rounds the weights a second time. The variance of that error is about
    1% of the quantization error's at 4 bits, and four times as much for each further bit or with zero points.
    """
    encoding = layout.encoding
    has_int8_values = encoding.bits <= 4 and encoding.scale_type in (None, "int8") and encoding.zero_type is None
    return layout.inputs == "row" and has_int8_values and layout.padded_columns <= _MAX_COLUMNS


@triton.jit
def _has_equal_transform(weight, other_weight, BLOCK_K: tl.constexpr, SPEC: tl.constexpr):
    """Return whether two weights store the same column scales and permutation."""
    difference = tl.zeros((BLOCK_K // 2,), tl.int32)
    for start in tl.static_range(0, tl.constexpr(SPEC.tiles_offset // 4), BLOCK_K // 2):
        index = start + tl.arange(0, BLOCK_K // 2)
        mask = index < SPEC.tiles_offset // 4
        words = tl.load(weight.to(tl.pointer_type(tl.int32)) + index, mask, 0)
        difference |= words ^ tl.load(other_weight.to(tl.pointer_type(tl.int32)) + index, mask, 0)
    return tl.max((difference != 0).to(tl.int32)) == 0


@triton.jit(do_not_specialize=["token_count"])
def quantize_input_kernel(
    x, x_stride, operand, epsilon, weights, output, scales, source_indices, token_count,
    sorted_tokens, expert_indices, expert_count, expert_stride,
    SPEC: tl.constexpr, PROLOGUE: tl.constexpr, ORDER: tl.constexpr, BLOCK_K: tl.constexpr, USE_PDL: tl.constexpr,
):  # fmt: skip
    """A program quantizes one token for one weight. A weight with the transform of the first reuses its result."""
    output_row = tl.program_id(0).to(tl.int64)
    weight_index = tl.program_id(1)
    weight = select_item(weights, weight_index)
    token = output_row
    if USE_PDL and SPEC.has_column_scale and output_row == 0 and weight.to(tl.int64) % 16 == 0:
        ptx.prefetch_l2(weight, 2 * SPEC.stored_columns)
    ptx.wait_for_grid_dependency(USE_PDL, launch_early=True)
    source_index = weight_index
    if len(weights) > 1 and weight_index > 0:
        source_index = tl.where(_has_equal_transform(weight, weights[0], BLOCK_K, SPEC), 0, weight_index)
    if output_row == 0:
        tl.store(source_indices + weight_index, source_index)
    if source_index != weight_index:
        return
    if expert_indices is not None:
        token = tl.load(sorted_tokens + output_row)
        weight += tl.minimum(tl.maximum(tl.load(expert_indices + token), 0), expert_count - 1) * expert_stride

    blocks = ()  # type: tuple
    max_bits = tl.full((BLOCK_K,), 1 << 27, tl.int32)  # 2 ** -111, so that the scale of zeros has a finite inverse
    for start in tl.static_range(0, tl.constexpr(SPEC.stored_columns), BLOCK_K):
        values = load_transformed_input(x, operand, token * x_stride, weight, start, BLOCK_K, PROLOGUE, SPEC)
        max_bits = tl.maximum(max_bits, values.to(tl.int32, bitcast=True) & 0x7FFFFFFF)  # as integers, NaN is largest
        blocks += (values,)
    max_value = tl.max(max_bits).to(tl.float32, bitcast=True)
    factor = compute_prologue_factor(x + token * x_stride, epsilon, PROLOGUE, SPEC.column_count)
    first_row = weight_index.to(tl.int64) * token_count
    tl.store(scales + first_row + output_row, max_value / 127 * factor)
    output += first_row * count_padded_columns(SPEC)
    for i in tl.static_range(len(blocks)):
        # Adding 1.5 * 2 ** 23 rounds to the nearest integer, and leaves it in the low bits.
        codes = (blocks[i] * (127 / max_value) + 12582912.0).to(tl.int32, bitcast=True).to(tl.int8)
        store_inputs(output, codes, i * BLOCK_K, output_row, token_count, ORDER, SPEC)


def quantize_input(problem: MatmulProblem, order: str, sorted_tokens: Tensor | None = None) -> GemmInput:
    """With experts, output row i is computed from input row `sorted_tokens[i]`."""
    x = problem.x
    prologue = problem.prologue
    weight_count = len(problem.weights)
    stored_columns = problem.spec.stored_columns
    quantized = GemmInput(
        values=x.new_empty(weight_count, len(x), count_steps(problem) * STEP_COLUMNS.value, dtype=torch.int8),
        scales=x.new_empty(weight_count, len(x), dtype=torch.float32),
        source_indices=x.new_empty(weight_count, dtype=torch.int32),
    )
    warp_count = min(triton.next_power_of_2(-(-stored_columns // 1024)), 32)
    launch_kernel(
        quantize_input_kernel, (len(x), weight_count),
        x, x.stride(0), prologue.operand, prologue.epsilon, problem.weights, *quantized, len(x),
        sorted_tokens, problem.expert_indices, problem.expert_count, problem.expert_stride,
        SPEC=problem.spec, PROLOGUE=prologue.name, ORDER=order, BLOCK_K=256 * warp_count,
        USE_PDL=problem.gpu.is_hopper, num_warps=warp_count,
    )  # fmt: skip
    return quantized


def prepare_input(
    problem: MatmulProblem, dtype: torch.dtype, order: str, sorted_tokens: Tensor | None = None
) -> GemmInput:
    """Return the transformed input as a GEMM operand of `dtype`."""
    if dtype == torch.int8:
        return quantize_input(problem, order, sorted_tokens)
    return GemmInput(values=transform_input(problem, dtype, order, sorted_tokens))
