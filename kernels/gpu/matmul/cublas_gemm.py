"""Matmul for long inputs with cuBLAS's int8 GEMM.

One kernel quantizes the input, one unpacks a chunk of the weight to int8, and one scales the int32 result. Both
operands stay in the weight's stored basis, so the weight needs no inverse Hadamard transform.
"""

import torch
import triton
import triton.language as tl

from ..launch import launch_kernel
from .activation_quantization import quantize_input
from .epilogue import store_outputs
from .input_transform import STEP_COLUMNS, count_padded_columns
from .problem import MatmulProblem
from .unpack import get_clamped_rows, get_operand_scale, load_operand_rows, load_row_scales

_CHUNK_ELEMENTS = 1 << 26  # the limit for a chunk of the int8 weight, and for its int32 result
_UNPACK_ROWS = 128
_SCALE_TOKENS = 8
_SCALE_ROWS = 512


@triton.jit(do_not_specialize=["row_count"])
def unpack_int8_kernel(weight, first_row, row_count, output, SPEC: tl.constexpr, BLOCK_N: tl.constexpr):
    """Write whole blocks of BLOCK_N rows, from row `first_row` of a weight with `row_count` rows."""
    start = tl.program_id(0) * STEP_COLUMNS
    block_row = tl.program_id(1) * BLOCK_N
    values = load_operand_rows(weight, first_row + block_row, row_count, start, tl.int8, BLOCK_N, SPEC)
    output_row = (block_row + tl.arange(0, BLOCK_N)).to(tl.int64)[:, None]
    tl.store(output + output_row * count_padded_columns(SPEC) + start + tl.arange(0, STEP_COLUMNS)[None, :], values)


@triton.jit(do_not_specialize=["token_count"])
def scale_sums_kernel(
    sums, chunk_rows, token_scales, token_count, weight, first_row, row_count, outputs, biases, residual,
    SPEC: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    """Scale `sums` [tokens, chunk_rows], and store them as the outputs from `first_row`."""
    token = (tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)).to(tl.int64)[:, None]
    block_row = tl.program_id(1) * BLOCK_N
    chunk_row = block_row + tl.arange(0, BLOCK_N)[None, :]
    mask = (token < token_count) & (chunk_row < chunk_rows) & (first_row + chunk_row < row_count)
    row_scale = load_row_scales(weight, get_clamped_rows(first_row + block_row, row_count, BLOCK_N), SPEC)
    y = tl.load(sums + token * chunk_rows + chunk_row, mask, 0).to(tl.float32)
    y = (
        y
        * (row_scale * get_operand_scale(tl.int8, SPEC))[None, :]
        * tl.load(token_scales + token, token < token_count, 0.0)
    )
    store_outputs(y, outputs, biases, residual, 0, token * row_count, first_row + chunk_row, mask)


def _multiply_weight(problem: MatmulProblem) -> None:
    (weight,) = problem.weights
    (row_count,) = problem.row_counts
    inputs = quantize_input(problem, "operand")
    _, token_count, column_count = inputs.values.shape
    max_chunk_rows = max(1, _CHUNK_ELEMENTS // (_UNPACK_ROWS * max(token_count, column_count))) * _UNPACK_ROWS
    for first_row in range(0, row_count, max_chunk_rows):
        block_count = -(-min(max_chunk_rows, row_count - first_row) // _UNPACK_ROWS)
        values = weight.new_empty(block_count * _UNPACK_ROWS, column_count, dtype=torch.int8)
        launch_kernel(
            unpack_int8_kernel, (column_count // STEP_COLUMNS.value, block_count),
            weight, first_row, row_count, values, SPEC=problem.spec, BLOCK_N=_UNPACK_ROWS,
        )  # fmt: skip
        sums = torch._int_mm(inputs.values[0], values.T)
        launch_kernel(
            scale_sums_kernel, (-(-token_count // _SCALE_TOKENS), -(-len(values) // _SCALE_ROWS)),
            sums, len(values), inputs.scales, token_count, weight, first_row, row_count,
            problem.outputs, problem.biases, problem.residual,
            SPEC=problem.spec, BLOCK_M=_SCALE_TOKENS, BLOCK_N=_SCALE_ROWS,
        )  # fmt: skip


def launch_matmul(problem: MatmulProblem) -> None:
    """`torch._int_mm` requires more than 16 tokens."""
    for index, (weight, output) in enumerate(zip(problem.weights, problem.outputs, strict=True)):
        biases = problem.biases and (problem.biases[index],)
        _multiply_weight(problem._replace(weights=(weight,), outputs=(output,), biases=biases))
