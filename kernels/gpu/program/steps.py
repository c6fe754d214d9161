"""The steps of a program. Each launches its kernels without synchronizing, so that a CUDA graph can capture it."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ... import ir
from .. import attention, backend, recurrent
from ..launch import launch_kernel
from ..matmul.dequantize import dequantize_rows
from ..specialization import DeviceProperties
from .batching import BatchedDenseMatmul
from .dense_matmul import multiply_dense
from .device_functions import define_function, get_function_name
from .expressions import TileFunction, pad_to_power_of_2
from .frame import Frame
from .lowering import PackedMatmul

_TILE_ELEMENTS = 2048


@dataclass(eq=False, kw_only=True)
class Step:
    gpu: DeviceProperties
    needs_all_tokens: bool  # even if only the outputs of each sequence's last token are needed
    inputs: list[ir.Value]
    outputs: list[ir.Value]

    def launch(self, frame: Frame, token_count: int) -> None:
        """Compute `outputs` for the last `token_count` tokens of each sequence."""
        raise NotImplementedError


class Store(NamedTuple):
    value: ir.Value
    dtype: torch.dtype
    function: TileFunction


@dataclass(eq=False, kw_only=True)
class RowwiseStep(Step):
    """One generated kernel. A program computes one tile of one of `stores`, for one row."""

    stores: list[Store]

    @cached_property
    def _kernel(self) -> tuple[Any, int, int]:
        """The kernel, its programs for each row, and its warp count."""
        statements = [
            "wait_for_grid_dependency(USE_PDL, launch_early=True)",
            "row = tl.program_id(0).to(tl.int64)",
            "block = tl.program_id(1)",
        ]
        parameters = ""
        block_count = 0
        element_count = 0
        for index, (value, _, function) in enumerate(self.stores):
            lane_count = function.lane_count
            group_count = -(-value.width // lane_count)
            block_groups = max(1, min(pad_to_power_of_2(group_count), _TILE_ELEMENTS // function.register_count))
            first_block = block_count
            block_count += -(-group_count // block_groups)
            element_count = max(element_count, block_groups * function.register_count)
            parameters += f"output{index}, sources{index}, "
            statements += [
                f"if (block >= {first_block}) & (block < {block_count}):",
                f"    store_tile(output{index}, sources{index}, row, block - {first_block}, "
                f"{get_function_name(function.function)}, "
                f"{value.width}, {lane_count}, {pad_to_power_of_2(lane_count)}, {block_groups})",
            ]
        callees = tuple(store.function.function for store in self.stores)
        kernel = define_function("generated", parameters + "USE_PDL: tl.constexpr", tuple(statements), callees)
        return kernel, block_count, min(max(element_count // 256, 1), 8)

    def launch(self, frame: Frame, token_count: int) -> None:
        arguments: list[Any] = []
        for value, dtype, function in self.stores:
            frame.values[value] = frame.allocate_rows(value.width, dtype, token_count)
            arguments += (frame.values[value], frame.bind_sources(function, token_count))
        kernel, block_count, warp_count = self._kernel
        grid = (len(arguments[0]), block_count)
        launch_kernel(kernel, grid, *arguments, USE_PDL=self.gpu.is_hopper, num_warps=warp_count)


def _select_columns(rows: Tensor, vector_count: int, columns: range) -> Tensor:
    vectors = rows if vector_count == 1 else rows.reshape(len(rows) * vector_count, -1)
    return vectors if len(columns) == vectors.shape[1] else vectors[:, columns.start : columns.stop]


@dataclass(eq=False, kw_only=True)
class MatmulStep(Step):
    node: PackedMatmul

    def launch(self, frame: Frame, token_count: int) -> None:
        node = self.node
        x = _select_columns(frame.get_operand(node.input, token_count), node.vector_count, node.columns)
        prologue = node.prologue
        if node.up is not None:
            up = _select_columns(frame.get_operand(node.up, token_count), node.vector_count, node.up_columns)
            prologue = prologue._replace(operand=up)
        if node.expert_indices is None:
            residual = node.residual and frame.get_operand(node.residual, token_count).contiguous()
            biases = [None if bias is None else bias.to(x.dtype) for bias in node.biases]
            outputs = backend.linear_many(x, node.weights, biases, prologue, residual)
        else:
            indices = frame.get_operand(node.expert_indices, token_count).contiguous()
            if len(x) < indices.numel():
                x = _repeat_rows(x, indices.shape[1])
                if node.up is not None:
                    prologue = prologue._replace(operand=_repeat_rows(up, indices.shape[1]))
            outputs = [
                backend.expert_linear(x, weight, indices.view(-1), prologue).view(len(indices), -1)
                for weight in node.weights
            ]
        frame.values.update(zip(node.outputs, outputs, strict=True))


def _repeat_rows(x: Tensor, count: int) -> Tensor:
    """For one row, the result is a view."""
    return x[:, None].expand(-1, count, -1).flatten(0, 1)


@dataclass(eq=False, kw_only=True)
class NodeStep(Step):
    """A lookup, a dense matmul or a recurrence."""

    node: ir.Node
    dtype: torch.dtype

    def launch(self, frame: Frame, token_count: int) -> None:
        node = self.node
        (value,) = node.outputs
        operands = [frame.get_operand(operand, token_count) for operand in node.list_operands()]
        if isinstance(node, ir.Lookup):
            output = dequantize_rows(node.table, operands[0].contiguous().view(-1), self.dtype).view(-1, value.width)
        elif isinstance(node, ir.DenseMatmul):
            output = multiply_dense(operands[0], node.weight[None], 0, self.dtype, self.gpu)
        elif isinstance(node, BatchedDenseMatmul):
            output = multiply_dense(operands[0], node.weights, node.input_step, self.dtype, self.gpu)
        else:
            assert isinstance(node, ir.RecurrentNode)
            output = frame.allocate_rows(value.width, self.dtype, token_count)
            state = None
            if node.state_index is not None:
                dtype = frame.call.states[node.state_index].dtype
                state = recurrent.State(record=frame.get_state_record(node.state_index), dtype=dtype)
            recurrent.launch_recurrence(node, operands, state, output, token_count, self.gpu)
        frame.values[value] = output


@dataclass(eq=False, kw_only=True)
class AttentionStep(Step):
    """A `CacheAppend`, an `Attention`, or both. Its kernels compute the queries, keys and values as they load them."""

    slot: ir.KvSlot
    append: ir.Value | None  # the output of the slot's `CacheAppend`
    keys_and_values: tuple[TileFunction, ...]  # empty unless this step appends
    node: ir.Attention | None
    queries: TileFunction | None
    dtype: torch.dtype

    def launch(self, frame: Frame, token_count: int) -> None:
        call = frame.call
        slot = self.slot

        def bind_heads(function: TileFunction, count: int) -> attention.HeadLoader:
            return attention.HeadLoader(function=function.function, sources=frame.bind_sources(function, count))

        new_states = [bind_heads(function, call.token_count) for function in self.keys_and_values]
        if self.append is not None and not new_states:
            cache = frame.values[self.append]
        elif slot.cache_index is None:
            width = slot.head_count * slot.head_dim
            cache = tuple(frame.allocate_rows(width, slot.dtype, call.token_count) for _ in new_states)
        else:
            cache = frame.get_cache_record(slot.cache_index)
        if self.append is not None:
            frame.values[self.append] = cache
        if new_states and (call.token_count > 1 or self.node is None):
            attention.append_kv(frame.records, slot, cache, new_states, call.sequence_count, call.token_count)
            new_states = []
        if (node := self.node) is None or self.queries is None:
            return
        output = frame.allocate_rows(node.outputs[0].width, self.dtype, token_count)
        problem = attention.AttentionProblem(
            node=node,
            gpu=self.gpu,
            queries=bind_heads(self.queries, token_count),
            new_states=new_states,
            cache=cache,
            key_mask=None if node.key_mask is None else frame.get_key_mask_record(node.key_mask),
            score_terms=[(frame.get_score_term_record(i), call.score_terms[i].dtype) for i in node.score_terms],
            token_count=call.token_count,
            query_count=token_count,
        )
        attention.compute_attention(problem, output)
        frame.values[node.outputs[0]] = output
