"""A matmul's input transform: prologue, permutation, column scales and Hadamard transform.

For tensor cores, one launch transforms the input for each weight and stores it in the order of the unpacked weights
(see `unpack`), because reordering the input costs less than reordering the weights. The orders are:

- "columns": [tokens, padded columns].
- "operand", for `unpack.load_operand_rows`: [tokens, steps, octet of a chunk, word, chunk, position in the word].
- "swizzled", for `hopper_gemm`: the same columns, as [128-byte segments, tokens, 128 bytes]. The 16-byte units of a
  segment are permuted by XOR with `token % 8`, which is the 128-byte swizzle of `wgmma`.
- "threads", for `small_batch_gemm`: [steps, octet of a chunk, tokens, chunk, pair, 2].
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .. import ptx
from ..launch import launch_kernel
from ..rowwise import compute_prologue_factor, load_with_prologue
from .problem import MatmulProblem, select_item

STEP_COLUMNS = tl.constexpr(128)  # columns per iteration of a GEMM's main loop: four chunks
_BLOCK_COLUMNS = 1024


@triton.jit
def apply_hadamard(values):
    """Multiply each group of 64 values by the Hadamard matrix.

    Each butterfly is a sum over an axis of size 2, which is valid for any assignment of values to threads.
    """
    twice_odd = tl.arange(0, 2).to(tl.float32)[None, :, None] * 2.0
    result = values
    for level in tl.static_range(6):
        pairs = tl.reshape(result, (values.numel >> (level + 1), 2, 1 << level))
        result = tl.reshape(tl.sum(pairs, 1)[:, None, :] - pairs * twice_odd, values.shape)
    return result * 0.125


@triton.jit
def load_source_columns(weight, stored_column, SPEC: tl.constexpr):
    """Return the input column that each stored column reads, and a mask that is false for padding."""
    column = stored_column
    if SPEC.has_permutation:
        permutation = weight.to(tl.pointer_type(tl.int32)) + SPEC.permutation_offset // 4
        column = tl.load(permutation + stored_column, stored_column < SPEC.stored_columns, -1)
        mask = (column >= 0) & (column < SPEC.column_count)
    else:
        mask = column < SPEC.column_count
    return column, mask


@triton.jit
def load_column_scales(weight, stored_column, SPEC: tl.constexpr):
    scales = weight.to(tl.pointer_type(tl.bfloat16))
    return tl.load(scales + stored_column, stored_column < SPEC.stored_columns, 0.0).to(tl.float32)


@triton.jit
def load_transformed_input(
    x, operand, row_offset, weight, start, BLOCK_K: tl.constexpr, PROLOGUE: tl.constexpr, SPEC: tl.constexpr
):
    """Return BLOCK_K columns of `T(prologue(x))` in fp32, without the prologue's factor. Padding is zero."""
    stored_column = start + tl.arange(0, BLOCK_K)
    column, mask = load_source_columns(weight, stored_column, SPEC)
    values = load_with_prologue(x, operand, row_offset, column, mask, PROLOGUE)
    if SPEC.has_column_scale:
        values *= load_column_scales(weight, stored_column, SPEC)
    if SPEC.has_hadamard:
        values = apply_hadamard(values)
    return values


def count_steps(problem: MatmulProblem) -> int:
    return -(-problem.spec.stored_columns // STEP_COLUMNS.value)


@triton.jit
def count_padded_columns(SPEC: tl.constexpr):
    return (SPEC.stored_columns + STEP_COLUMNS - 1) // STEP_COLUMNS * STEP_COLUMNS


@triton.jit
def store_inputs(output, values, start, token, token_count, ORDER: tl.constexpr, SPEC: tl.constexpr):
    """Store the transformed `values` of `token`, from stored column `start`, in the given order."""
    size: tl.constexpr = values.numel
    column = start + tl.arange(0, size)
    if ORDER == "threads":
        octet = start // 8 + tl.arange(0, size // 8)[:, None]
        offset = ((octet // 16 * 4 + octet % 4) * token_count + token) * 4 + octet // 4 % 4
        values = tl.reshape(tl.permute(tl.reshape(values, (size // 4, 2, 2)), (0, 2, 1)), (size // 8, 8))
        tl.store(output + offset * 8 + tl.arange(0, 8)[None, :], values, octet < SPEC.stored_columns // 8)
    else:
        if values.dtype == tl.int8:
            values = tl.permute(tl.reshape(values, (size // STEP_COLUMNS, 4, 8, 4)), (0, 2, 1, 3))
        elif ORDER != "columns":
            values = tl.permute(tl.reshape(values, (size // STEP_COLUMNS, 4, 4, 2, 2, 2)), (0, 2, 3, 5, 1, 4))
        if ORDER == "swizzled":
            unit_size: tl.constexpr = 128 // values.dtype.primitive_bitwidth
            unit = column // unit_size
            offset = ((unit // 8 * token_count + token) * 8 + (unit ^ token) % 8) * unit_size + column % unit_size
        else:
            offset = token * count_padded_columns(SPEC) + column
        tl.store(output + offset, tl.reshape(values, (size,)), column < count_padded_columns(SPEC))


@triton.jit(do_not_specialize=["token_count"])
def input_transform_kernel(
    x, x_stride, operand, epsilon, weights, output, token_count, sorted_tokens, expert_indices, expert_count,
    expert_stride,
    SPEC: tl.constexpr, PROLOGUE: tl.constexpr, ORDER: tl.constexpr, BLOCK_K: tl.constexpr, USE_PDL: tl.constexpr,
):  # fmt: skip
    output_row = tl.program_id(0).to(tl.int64)
    start = tl.program_id(1) * BLOCK_K
    weight_index = tl.program_id(2)
    weight = select_item(weights, weight_index)
    token = output_row
    if USE_PDL and ORDER == "threads" and SPEC.has_column_scale:
        ptx.prefetch_l2(weight + 2 * start, 2 * tl.minimum(BLOCK_K, SPEC.stored_columns - start))
    ptx.wait_for_grid_dependency(USE_PDL, launch_early=True)
    if expert_indices is not None:
        token = tl.load(sorted_tokens + output_row)
        weight += tl.minimum(tl.maximum(tl.load(expert_indices + token), 0), expert_count - 1) * expert_stride
    values = load_transformed_input(x, operand, token * x_stride, weight, start, BLOCK_K, PROLOGUE, SPEC)
    values *= compute_prologue_factor(x + token * x_stride, epsilon, PROLOGUE, SPEC.column_count)
    output += weight_index.to(tl.int64) * token_count * count_padded_columns(SPEC)
    store_inputs(output, values.to(output.dtype.element_ty), start, output_row, token_count, ORDER, SPEC)


def transform_input(
    problem: MatmulProblem, dtype: torch.dtype, order: str, sorted_tokens: Tensor | None = None
) -> Tensor:
    """Return [weights, tokens, padded columns], with the last two axes stored in `order`.

    With experts, output row i is computed from input row `sorted_tokens[i]`.
    """
    x = problem.x
    prologue = problem.prologue
    stored_columns = problem.spec.stored_columns
    output = x.new_empty(len(problem.weights), len(x), count_steps(problem) * STEP_COLUMNS.value, dtype=dtype)
    launch_kernel(
        input_transform_kernel, (len(x), -(-stored_columns // _BLOCK_COLUMNS), len(problem.weights)),
        x, x.stride(0), prologue.operand, prologue.epsilon, problem.weights, output, len(x),
        sorted_tokens, problem.expert_indices, problem.expert_count, problem.expert_stride,
        SPEC=problem.spec, PROLOGUE=prologue.name, ORDER=order, BLOCK_K=_BLOCK_COLUMNS, USE_PDL=problem.gpu.is_hopper,
    )  # fmt: skip
    return output
