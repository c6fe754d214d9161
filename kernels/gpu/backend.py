"""The Triton backend: implements the functions of `reference`, and selects a matmul kernel by the token count."""

import os
import subprocess
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from hf_lowbit.formats import TILE, BlockedWeight, Encoding, Layout, UnpackedWeight, pack_weight

from .. import ir, reference
from .matmul import cublas_gemm, gemm, gemv, hopper_gemm, small_batch_gemm
from .matmul.activation_quantization import supports_int8
from .matmul.dequantize import dequantize_rows
from .matmul.problem import MatmulProblem
from .rowwise import NO_PROLOGUE, Prologue, apply_prologue
from .specialization import DeviceProperties, WeightSpecialization, get_device_properties, specialize_layout

NAME = "triton"
MAX_GEMV_TOKENS = 8  # without tensor cores, up to this many tokens use the GEMV kernel
MAX_GEMM_TOKENS = 512  # above this, dequantizing once is faster than unpacking to bfloat16 for each token block
MIN_CUBLAS_INT8_TOKENS = 257
USE_FUSED_GEMM = os.environ.get("HF_LOWBIT_FUSED_GEMM") == "1"  # selects `hopper_gemm`, and int8 operands for `gemm`
_CHUNK_ELEMENTS = 1 << 26  # weights dequantized at a time


def _select_operand_dtype(x: Tensor, layout: Layout, gpu: DeviceProperties) -> torch.dtype:
    """Return the dtype of a GEMM's operands. It is never fp16, which a transformed input can overflow."""
    may_round = x.dtype == torch.bfloat16 or (x.dtype == torch.float16 and layout.inputs != "float")
    if not (gpu.has_tensor_cores and may_round):
        return torch.float32
    has_int8_kernel = USE_FUSED_GEMM or (len(x) >= MIN_CUBLAS_INT8_TOKENS and not layout.experts)
    return torch.int8 if has_int8_kernel and gpu.has_int8_matmul and supports_int8(layout) else torch.bfloat16


def _launch_matmul(problem: MatmulProblem, dtype: torch.dtype) -> None:
    if dtype == torch.float32:
        gemv.launch_matmul(problem)
    elif small_batch_gemm.supports_problem(problem):
        small_batch_gemm.launch_matmul(problem)
    elif len(problem.x) == 1:
        gemv.launch_matmul(problem)
    elif USE_FUSED_GEMM and hopper_gemm.supports_problem(problem):
        hopper_gemm.launch_matmul(problem, dtype)
    elif dtype == torch.int8 and not USE_FUSED_GEMM:
        cublas_gemm.launch_matmul(problem)
    else:
        gemm.launch_matmul(problem, dtype)


def _dequantize_chunks(weight: BlockedWeight, dtype: torch.dtype) -> Iterator[tuple[slice, Tensor]]:
    layout = weight.layout
    chunk_rows = max(1, _CHUNK_ELEMENTS // (16 * TILE * layout.columns)) * 16 * TILE
    for start in range(0, layout.rows, chunk_rows):
        stop = min(start + chunk_rows, layout.rows)
        yield slice(start, stop), dequantize_rows(weight, range(start, stop), dtype)


def _multiply_dequantized(x: Tensor, weight: BlockedWeight, bias: Tensor | None, output: Tensor) -> None:
    """Run the vendor library's matmul on one dequantized chunk of `weight` at a time."""
    for rows, values in _dequantize_chunks(weight, x.dtype):
        if bias is None:
            torch.mm(x.detach(), values.T, out=output[:, rows])
        else:
            torch.addmm(bias.detach()[rows], x.detach(), values.T, out=output[:, rows])


def linear_many(
    x: Tensor,
    weights: Sequence[BlockedWeight],
    biases: Sequence[Tensor | None],
    prologue: Prologue = NO_PROLOGUE,
    residual: Tensor | None = None,
) -> list[Tensor]:
    """Weights with one specialization share their launches. The compiled forward pass uses `prologue`, `residual`."""
    gpu = get_device_properties(x.device)
    token_count = x.shape[0]
    outputs = [x.new_empty(token_count, weight.layout.rows) for weight in weights]
    groups: dict[tuple[WeightSpecialization, torch.dtype, bool], list[int]] = {}
    for index, ((layout, _), bias) in enumerate(zip(weights, biases, strict=True)):
        key = (specialize_layout(layout, gpu), _select_operand_dtype(x, layout, gpu), bias is None)
        groups.setdefault(key, []).append(index)

    for (spec, dtype, _), indices in groups.items():
        if dtype != torch.int8 and token_count > (MAX_GEMM_TOKENS if dtype == torch.bfloat16 else MAX_GEMV_TOKENS):
            x = apply_prologue(x, prologue)
            prologue = NO_PROLOGUE
            for index in indices:
                _multiply_dequantized(x, weights[index], biases[index], outputs[index])
                if residual is not None:
                    outputs[index] = apply_prologue(outputs[index], NO_PROLOGUE, residual)
            continue
        problem = MatmulProblem(
            x=x,
            spec=spec,
            gpu=gpu,
            weights=tuple(weights[index].data for index in indices),
            outputs=tuple(outputs[index] for index in indices),
            biases=tuple(bias for index in indices if (bias := biases[index]) is not None) or None,
            prologue=prologue,
            residual=residual,
        )
        _launch_matmul(problem, dtype)
    return outputs


def linear(x: Tensor, weight: BlockedWeight, bias: Tensor | None) -> Tensor:
    return linear_many(x, [weight], [bias])[0]


def expert_linear(x: Tensor, weight: BlockedWeight, experts: Tensor, prologue: Prologue = NO_PROLOGUE) -> Tensor:
    """`experts` is never copied to the host, so a CUDA graph can capture this call."""
    layout = weight.layout
    gpu = get_device_properties(x.device)
    output = x.new_empty(len(x), layout.rows)
    problem = MatmulProblem(
        x=x,
        spec=specialize_layout(layout, gpu),
        gpu=gpu,
        weights=(weight.data,),
        outputs=(output,),
        prologue=prologue,
        expert_indices=experts,
    )
    if len(x) <= max(MAX_GEMV_TOKENS, layout.experts):  # few tokens share an expert, so sorting them saves no loads
        gemv.launch_matmul(problem)
    else:
        gemm.launch_matmul(problem, _select_operand_dtype(x, layout, gpu))
    return output


def input_gradient(grad: Tensor, weight: BlockedWeight) -> Tensor:
    with torch.autocast(grad.device.type, enabled=False):
        partial_sums = (grad[:, rows] @ values for rows, values in _dequantize_chunks(weight, grad.dtype))
        total = next(partial_sums)
        for partial_sum in partial_sums:
            total = total.float() + partial_sum
    return total.to(grad.dtype)


def lookup(ids: Tensor, weight: BlockedWeight, dtype: torch.dtype) -> Tensor:
    """As in `nn.Embedding` on a GPU, an id out of range fails a device-side assertion."""
    clamped_ids = ids.clamp(0, weight.layout.rows - 1)
    torch._assert_async((clamped_ids == ids).all(), "token id out of range")
    return dequantize_rows(weight, clamped_ids, dtype)


def dequantize(weight: BlockedWeight, dtype: torch.dtype) -> Tensor:
    return dequantize_rows(weight, range(weight.layout.rows), dtype)


def create_runner(graph: ir.Graph) -> Any:
    from .program.runner import GpuRunner  # its steps import this module

    return GpuRunner(graph, get_device_properties(graph.device))


def _validate_kernels(device: torch.device) -> None:
    encoding = Encoding(bits=4, codes="table", table=tuple(range(-120, 128, 16)))
    layout = Layout(rows=32, columns=256, encoding=encoding, rotation=64, column_scale=True, inputs="row")

    def make_pattern(row_count: int, column_count: int, modulus: int) -> Tensor:
        return (torch.arange(row_count * column_count, device="cpu") ** 2 % 251 % modulus).view(row_count, column_count)

    ones = torch.ones(layout.padded_columns, device="cpu", dtype=torch.float32)
    parts = UnpackedWeight(
        codes=make_pattern(32, 256, 16).byte(),
        row_scale=ones[:32] / 4096,
        scales=make_pattern(32, 8, 100).char(),
        column_scale=ones.bfloat16(),
    )
    weight = BlockedWeight(layout=layout, data=pack_weight(layout, parts))
    x = (make_pattern(MIN_CUBLAS_INT8_TOKENS, 256, 17) - 8).half()
    expected = reference.linear(x.float(), weight, None)
    weight = weight._replace(data=weight.data.to(device))
    x = x.to(device)
    for actual in (
        linear(x[:1].float(), weight, None),
        linear(x[:3], weight, None),
        linear(x[: small_batch_gemm.MAX_TOKENS + 1], weight, None),
        linear(x, weight, None),
        x.float() @ dequantize(weight, torch.float32).T,
    ):
        error = (actual.cpu() - expected[: len(actual)]).norm() / expected[: len(actual)].norm()
        if not error < 0.02:
            raise RuntimeError(f"Triton's matmul gives wrong results on {device}: the relative error is {error:.3g}")


def self_test(device: torch.device) -> None:
    """Raise unless Triton compiles and runs the matmul kernels on `device`, with results that match the reference."""
    try:
        _validate_kernels(device)
    except Exception as error:
        gpu = get_device_properties(device)
        if isinstance(error, subprocess.CalledProcessError | FileNotFoundError) or "C compiler" in str(error):
            raise RuntimeError(
                "Triton cannot build its kernel launcher. Install a C compiler (gcc or clang, or set CC) and Python's "
                f"headers (python3-dev on Debian). The error was: {str(error)[-200:].rstrip('.')}"
            ) from error
        if gpu.has_ptx and not gpu.has_tensor_cores:
            raise RuntimeError(
                f"Triton supports only compute capability 8.0 and newer, and fails on {device}. Use a newer GPU, or "
                f'`device_map="cpu"`. The error was: {str(error)[-200:].rstrip(".")}'
            ) from error
        raise
