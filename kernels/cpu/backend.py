"""The CPU backend: the functions of `reference`, implemented with the Numba kernels."""

from collections.abc import Sequence

import torch
from torch import Tensor

from hf_lowbit.formats import TILE, BlockedWeight
from hf_lowbit.kernels.compute_dtype import get_compute_dtype

from .. import ir
from .isa import get_current_isa
from .matmul.arguments import (
    MAX_TOKENS_PER_CHUNK,
    PADDING_TOKENS,
    STORE,
    DequantizeArguments,
    MatmulArguments,
    MatmulGroupArguments,
)
from .matmul.plan import get_plan, get_thread_bytes
from .moe.arguments import ExpertSortArguments
from .native import load_kernel
from .parallel.launcher import launch_kernel, reserve_workspace
from .program.runner import CpuRunner
from .structs import DTYPES, NativeBuffer, align_size, get_struct_format, pack_structs

NAME = f"numba ({get_current_isa().name})"
_MIN_WORK_PER_THREAD = 1 << 16  # multiply-adds below which waking another thread costs more than it saves
_GRADIENT_CHUNK_SIZE = 1 << 23  # weights dequantized at a time
_pack_group = get_struct_format(MatmulGroupArguments).pack
_pack_matmul = get_struct_format(MatmulArguments).pack
_pack_sort = get_struct_format(ExpertSortArguments).pack
_MATMUL_BYTES = get_struct_format(MatmulArguments).size


def _choose_thread_count(work: int) -> int:
    return min(torch.get_num_threads(), 1 + work // _MIN_WORK_PER_THREAD)


def linear(x: Tensor, weight: BlockedWeight, bias: Tensor | None) -> Tensor:
    return linear_many(x, (weight,), (bias,))[0]


def linear_many(x: Tensor, weights: Sequence[BlockedWeight], biases: Sequence[Tensor | None]) -> list[Tensor]:
    token_count, column_count = x.shape
    dtype = DTYPES[x.dtype]
    item_size = x.itemsize
    plans = [get_plan(weight.layout) for weight in weights]
    outputs = [x.new_empty((token_count, weight.layout.rows)) for weight in weights]
    thread_bytes = plans[0].thread_bytes if len(plans) == 1 else get_thread_bytes(plans)
    thread_count = _choose_thread_count(token_count * column_count * weights[0].layout.rows)
    history = plans[0].launch_history.address if token_count == 1 else 0
    # The structs are packed directly: building their named tuples would add to the cost of every layer call.
    for first_token in range(0, token_count, MAX_TOKENS_PER_CHUNK):
        chunk_size = min(MAX_TOKENS_PER_CHUNK, token_count - first_token)
        matmuls = b""
        activation_bytes = 0
        for index, plan in enumerate(plans):
            weight_layout, data = weights[index]
            bias = biases[index]
            out_stride = weight_layout.rows * item_size
            matmuls += _pack_matmul(
                plan.address,  # descriptor
                data.data_ptr(),  # weight
                chunk_size,  # token_count
                outputs[index].data_ptr() + first_token * out_stride,  # out
                out_stride,
                dtype,  # out_dtype
                0 if bias is None else bias.data_ptr(),
                dtype,  # bias_dtype
                STORE,  # epilogue
                0,  # expert_bytes
                0,  # token_indices
            )
            activation_bytes += (chunk_size + PADDING_TOKENS) * plan.activation_bytes
        group = _pack_group(
            x.data_ptr() + first_token * column_count * item_size,
            column_count * item_size,  # x_stride
            dtype,  # x_dtype
            len(plans),  # matmul_count
            reserve_workspace(thread_count * thread_bytes + activation_bytes),  # scratch
            thread_bytes,
            thread_count,
            0,  # matmuls
            1,  # fanout
            0,  # next_matmul
            0,  # norm
        )
        launch_kernel(load_kernel("matmul.kernel:make_matmul_kernel"), group + matmuls, thread_count, history)
    return outputs


def expert_linear(x: Tensor, weight: BlockedWeight, experts: Tensor) -> Tensor:
    weight_layout = weight.layout
    plan = get_plan(weight_layout)
    total_tokens = x.shape[0]
    output = x.new_zeros((total_tokens, weight_layout.rows))
    thread_count = _choose_thread_count(x.numel() * weight_layout.rows)
    dtype = DTYPES[x.dtype]
    x_stride = weight_layout.columns * x.itemsize
    out_stride = weight_layout.rows * x.itemsize
    chunk_size = MAX_TOKENS_PER_CHUNK * 8  # larger, because the tokens are divided among the experts
    for first_token in range(0, total_tokens, chunk_size):
        token_count = min(chunk_size, total_tokens - first_token)
        index_bytes = align_size(8 * (token_count + weight_layout.experts + 1))
        sort_bytes = index_bytes + align_size(_MATMUL_BYTES * weight_layout.experts)
        activation_bytes = (token_count + PADDING_TOKENS) * plan.activation_bytes
        workspace = reserve_workspace(sort_bytes + thread_count * plan.thread_bytes + activation_bytes)
        group = MatmulGroupArguments(
            x=x.data_ptr() + first_token * x_stride,
            x_stride=x_stride,
            x_dtype=dtype,
            matmul_count=0,
            scratch=workspace + sort_bytes,
            thread_bytes=plan.thread_bytes,
            thread_count=thread_count,
            matmuls=workspace + index_bytes,
        )
        group_buffer = NativeBuffer(_pack_group(*group))
        sort = ExpertSortArguments(
            expert_ids=experts.data_ptr() + 8 * first_token,
            token_count=token_count,
            expert_count=weight_layout.experts,
            template_count=1,
            group=group_buffer.address,
            token_indices=workspace,
        )
        template = MatmulArguments(
            descriptor=plan.address,
            weight=weight.data.data_ptr(),
            token_count=0,
            out=output.data_ptr() + first_token * out_stride,
            out_stride=out_stride,
            out_dtype=dtype,
            expert_bytes=weight_layout.expert_bytes,
        )
        launch_kernel(load_kernel("moe.kernel:make_sort_kernel"), _pack_sort(*sort) + _pack_matmul(*template), 1)
        launch_kernel(load_kernel("matmul.kernel:make_matmul_kernel"), group_buffer.address, thread_count)
    return output


def _dequantize_rows(
    weight: BlockedWeight, ids_address: int, first_row: int, row_count: int, dtype: torch.dtype
) -> Tensor:
    if dtype not in DTYPES:
        return _dequantize_rows(weight, ids_address, first_row, row_count, torch.float32).to(dtype)
    plan = get_plan(weight.layout)
    output = weight.data.new_empty((row_count, weight.layout.columns), dtype=dtype)
    thread_count = _choose_thread_count(TILE * output.numel())
    arguments = DequantizeArguments(
        kernel=plan.dequantize_kernel,
        descriptor=plan.address,
        weight=weight.data.data_ptr(),
        ids=ids_address,
        first_row=first_row,
        row_count=row_count,
        out=output.data_ptr(),
        out_dtype=DTYPES[dtype],
        scratch=reserve_workspace(thread_count * plan.dequantize_thread_bytes),
        thread_bytes=plan.dequantize_thread_bytes,
    )
    launch_kernel(load_kernel("matmul.dequantize:make_dequantize_kernel"), pack_structs(arguments), thread_count)
    return output


def _check_ids(ids: Tensor, row_count: int) -> None:
    min_id, max_id = (ids.item(),) * 2 if ids.numel() == 1 else (bound.item() for bound in ids.aminmax())
    if min_id < 0 or max_id >= row_count:
        invalid_id = min_id if min_id < 0 else max_id
        raise IndexError(f"token id {invalid_id} is out of range: the embedding has {row_count} rows")


def lookup(ids: Tensor, weight: BlockedWeight, dtype: torch.dtype) -> Tensor:
    _check_ids(ids, weight.layout.rows)
    return _dequantize_rows(weight, ids.data_ptr(), 0, len(ids), dtype)


def dequantize(weight: BlockedWeight, dtype: torch.dtype) -> Tensor:
    return _dequantize_rows(weight, 0, 0, weight.layout.rows, dtype)


def input_gradient(grad: Tensor, weight: BlockedWeight) -> Tensor:
    row_count = weight.layout.rows
    chunk_size = max(1, _GRADIENT_CHUNK_SIZE // (TILE * weight.layout.columns)) * TILE
    grad_input = None
    dtype = get_compute_dtype(grad.dtype, grad.device)
    with torch.autocast("cpu", enabled=False):
        for first_row in range(0, row_count, chunk_size):
            grad_chunk = grad[:, first_row : first_row + chunk_size].to(dtype)
            term = grad_chunk @ _dequantize_rows(weight, 0, first_row, min(chunk_size, row_count - first_row), dtype)
            grad_input = term if grad_input is None else grad_input.float().add_(term)
    assert grad_input is not None
    return grad_input.to(grad.dtype)


def create_runner(graph: ir.Graph) -> CpuRunner:
    return CpuRunner(graph)
