"""Times the matmuls of one decoder block, and checks their results."""

from argparse import Namespace
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.nn import functional as F

import hf_lowbit
from hf_lowbit.formats import BlockedWeight
from hf_lowbit.kernels import ops, reference

from .models import build_llama
from .peers import PEERS
from .timing import Result, measure_graph_microseconds, measure_microseconds

BLOCK_COUNT = 4  # timed in turn, so that no weight is still in the L2 cache when it is read again
MAX_KERNEL_ERROR = 0.025  # int8 operands give about 0.012, bfloat16 about 0.004, and a wrong kernel about 1


def _list_weights(contender: str, settings: Namespace) -> list[list[Any]]:
    """Return the weights of BLOCK_COUNT blocks, in groups that share an input: packed for hf-lowbit, else in bf16."""
    is_packed = contender == "hf-lowbit"
    groups = []
    for block in build_llama("hf-lowbit" if is_packed else "bf16", BLOCK_COUNT, settings).model.layers:
        attention = block.self_attn
        groups += [[attention.q_proj, attention.k_proj, attention.v_proj], [attention.o_proj]]
        groups += [[block.mlp.gate_proj, block.mlp.up_proj], [block.mlp.down_proj]]
    return [[layer.get_packed_weight("weight") if is_packed else layer.weight for layer in group] for group in groups]


def _make_matmul(contender: str, weights: list[Any]) -> Callable[[Tensor], Any]:
    """The other contenders get one merged weight, which is their fastest form."""
    if contender == "hf-lowbit":
        return partial(ops.linear_many, weights=weights, biases=[None] * len(weights))
    return partial(F.linear, weight=torch.cat(weights)) if contender == "bf16" else PEERS[contender](torch.cat(weights))


def _get_shape(weight: Any) -> tuple[int, ...]:
    return (weight.layout.rows, weight.layout.columns) if isinstance(weight, BlockedWeight) else weight.shape


def _make_input(token_count: int, column_count: int, settings: Namespace) -> Tensor:
    return torch.randn(token_count, column_count, device=settings.device, dtype=torch.bfloat16)


def _call_each(functions: list[Callable[[Tensor], Any]], inputs: list[Tensor]) -> None:
    for function, x in zip(functions, inputs, strict=True):
        function(x)


def _validate_output(actual: Tensor, expected: Tensor) -> float:
    """Return the relative error against the torch backend's fp32 result on the same packed weight."""
    error = float((actual - expected).norm() / expected.norm())
    if not error < MAX_KERNEL_ERROR:
        raise AssertionError(f"the relative error is {error:.3g} for an output of shape {list(actual.shape)}")
    return error


def _time_groups(contender: str, groups: list[list[Any]], token_count: int, settings: Namespace) -> Result:
    matmuls = [_make_matmul(contender, weights) for weights in groups]
    inputs = [_make_input(token_count, _get_shape(weights[0])[1], settings) for weights in groups]
    run_blocks = partial(_call_each, matmuls, inputs)
    result = {
        "case": f"{token_count} tokens",
        "us": measure_graph_microseconds(run_blocks, settings) / BLOCK_COUNT,
        "eager us": measure_microseconds(run_blocks, settings.repeats, 5) / BLOCK_COUNT,
    }
    if contender == "hf-lowbit":
        result["weight GB/s"] = sum(weight.data.nbytes for group in groups[:4] for weight in group) / result["us"] / 1e3
        result["kernel error"] = max(
            _validate_output(actual, reference.linear(x.float(), weight, None))
            for matmul, x, weights in zip(matmuls[:4], inputs[:4], groups[:4], strict=True)
            for actual, weight in zip(matmul(x), weights, strict=True)
        )
    return result


def time_block(contender: str, settings: Namespace) -> Iterator[Result]:
    groups = _list_weights(contender, settings)
    for token_count in settings.tokens:
        if contender != "torch-int4" or token_count <= 256:  # it takes 30 ms per block at 2,048 tokens
            yield _time_groups(contender, groups, token_count, settings)


def time_candidates(contender: str, settings: Namespace) -> Iterator[Result]:
    """Time the block with HF_LOWBIT_FUSED_GEMM switched, and with tilings next to the selected ones."""
    if contender != "hf-lowbit" or settings.device.type != "cuda":
        return
    from hf_lowbit.kernels.gpu import backend
    from hf_lowbit.kernels.gpu.matmul import gemm, hopper_gemm

    groups = _list_weights(contender, settings)
    use_fused_gemm = not backend.USE_FUSED_GEMM
    with mock.patch.object(backend, "USE_FUSED_GEMM", use_fused_gemm):
        for token_count in (count for count in settings.tokens if count > 32):
            yield {"fused": use_fused_gemm, **_time_groups(contender, groups, token_count, settings)}

    kernel = hopper_gemm if backend.get_device_properties(settings.device).is_hopper else gemm
    select_tiling = kernel.select_tiling
    changes = {
        "half the rows": lambda tiling: tiling._replace(block_rows=max(tiling.block_rows // 2, 64)),
        "half the tokens": lambda tiling: tiling._replace(block_tokens=tiling.block_tokens // 2),
    }
    for name, change in changes.items():
        with (
            mock.patch.object(backend, "USE_FUSED_GEMM", True),
            mock.patch.object(kernel, "select_tiling", lambda *args, change=change: change(select_tiling(*args))),
        ):
            for token_count in (64, 2048):
                yield {"fused": True, "tiling": name, **_time_groups(contender, groups, token_count, settings)}


def time_input_gradient(contender: str, settings: Namespace) -> Iterator[Result]:
    """Time `grad @ W` for the seven weights of a block, which is the backward pass of frozen layers."""
    if contender in PEERS:
        return
    weights = [weight for group in _list_weights(contender, settings) for weight in group]
    multiply = ops.input_gradient if contender == "hf-lowbit" else torch.mm
    matmuls = [lambda grad, weight=weight: multiply(grad, weight) for weight in weights]
    grads = [_make_input(max(settings.tokens), _get_shape(weight)[0], settings) for weight in weights]
    microseconds = measure_graph_microseconds(partial(_call_each, matmuls, grads), settings) / BLOCK_COUNT
    result = {"case": f"{len(grads[0])} tokens", "us": microseconds}
    if contender == "hf-lowbit":
        expected = reference.input_gradient(grads[0].float(), weights[0])
        result["kernel error"] = _validate_output(matmuls[0](grads[0]), expected)
    yield result


def time_experts(contender: str, settings: Namespace) -> Iterator[Result]:
    """Time the gate and up projections of Qwen3-30B-A3B's experts. bf16 gets its tokens already sorted by expert."""
    if contender in PEERS:
        return
    expert_count = 128 // settings.shrink
    matrix = _make_input(1536 // settings.shrink, 2048 // settings.shrink, settings)
    for token_count in (count for count in settings.tokens if count > 1):
        x = _make_input(8 * token_count, matrix.shape[1], settings)
        experts = torch.randint(expert_count, (len(x),), device=settings.device)
        result: Result = {"case": f"{token_count} tokens"}
        if contender == "bf16":
            ends = experts.bincount(minlength=expert_count).cumsum(0).int()
            multiply = partial(F.grouped_mm, x, torch.stack([matrix] * expert_count).mT, offs=ends)
        else:
            packed = hf_lowbit.quantize_tensor(matrix, settings.qtype)
            packed = packed._replace(layout=replace(packed.layout, inputs="row"))  # as after calibration
            multiply = partial(ops.expert_linear, x, BlockedWeight.stack_experts([packed] * expert_count), experts)
            result["kernel error"] = _validate_output(multiply(), reference.linear(x.float(), packed, None))
        yield result | {"us": measure_graph_microseconds(multiply, settings)}
