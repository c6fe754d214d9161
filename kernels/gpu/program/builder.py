"""Builds the steps of a graph: decides which row-wise values are stored, and which kernels inline the others."""

from collections import defaultdict
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from ... import ir
from .. import attention
from ..specialization import DeviceProperties
from .batching import BatchedDenseMatmul
from .expressions import NotInlinableError, TileFunction, generate_tile_function, pad_to_power_of_2
from .frame import Frame
from .lowering import LoweredGraph, PackedMatmul
from .steps import AttentionStep, MatmulStep, NodeStep, RowwiseStep, Step, Store

_DEFAULT_LANES = 1024


def _get_output_run_length(node: ir.Node) -> int | None:
    """Return how many of a node's consecutive outputs come from one reduction."""
    match node:
        case ir.Reduce():
            return 1
        case ir.Norm():
            return node.group_size
        case ir.TopK():
            return node.k
    return None


class _StepBuilder:
    def __init__(self, lowered: LoweredGraph, gpu: DeviceProperties) -> None:
        graph = lowered.graph
        self.steps: list[Step] = []
        self._device = graph.device
        self._gpu = gpu
        self._dtypes = lowered.dtypes
        self._all_token_nodes = graph.find_all_token_nodes()
        rowwise_nodes = [node for node in graph.nodes if isinstance(node, ir.RowwiseNode)]
        self._unstored: dict[ir.Value, ir.Node] = {value: node for node in rowwise_nodes for value in node.outputs}
        self._readers: dict[ir.Value, list[Any]] = defaultdict(list)
        for node in graph.nodes:
            for operand in node.list_operands():
                self._readers[operand.value].append(node)
        for value in graph.outputs:
            self._readers[value].append(None)

        owners = self._find_attention_owners(graph.nodes)
        appends = {owners[node]: node for node in owners if isinstance(node, ir.CacheAppend)}
        nodes = [node for node in graph.nodes if owners.get(node, node) is node]
        for is_rowwise, group in groupby(nodes, lambda node: isinstance(node, ir.RowwiseNode)):
            members = dict.fromkeys(group)
            if is_rowwise:
                values = [value for node in members for value in node.outputs]
                self._store_values([value for value in values if not members.keys() >= set(self._readers[value])])
                continue
            for node in members:
                if isinstance(node, ir.Attention | ir.CacheAppend):
                    self._add_attention(appends.get(node), node if isinstance(node, ir.Attention) else None)
                else:
                    self._add_node(node)

    def _find_attention_owners(self, nodes: list[ir.Node]) -> dict[ir.Node, ir.Node]:
        """Map each node that an `AttentionStep` runs, such as a head norm or RoPE, to the last node of that step."""
        owners: dict[ir.Node, ir.Node] = {}
        for node in reversed(nodes):
            readers = [reader for value in node.outputs for reader in self._readers[value]]
            if isinstance(node, ir.Attention):
                owners[node] = node
            elif isinstance(node, ir.CacheAppend):
                owners[node] = readers[0] if readers else node
            elif isinstance(node, ir.RowwiseNode):
                owner, *others = {owners.get(reader) for reader in readers}
                if owner is not None and not others:
                    owners[node] = owner
        return owners

    def _list_lane_counts(self, value: ir.Value) -> list[int]:
        """Return the tile widths that may let a function inline the reductions behind `value`."""
        if (length := _get_output_run_length(self._unstored[value])) is not None:
            return [length]
        counts = {min(value.width, _DEFAULT_LANES): None}
        pending = [value]
        visited = set()
        while pending:
            node = self._unstored.get(pending.pop())
            if node is not None and node not in visited:
                visited.add(node)
                pending += [operand.value for operand in node.list_operands()]
                lengths = (getattr(node, "group_size", 1), getattr(node, "k", 1))
                counts |= {length: None for length in lengths if length > 1 and value.width % length == 0}
        return list(counts)

    def _generate_store(self, value: ir.Value) -> Store:
        errors = []
        for lane_count in self._list_lane_counts(value):
            try:
                function = generate_tile_function(value.select_all(), lane_count, self._unstored, self._device)
            except NotInlinableError as error:
                errors.append(error)
            else:
                return Store(value=value, dtype=self._dtypes.get(value, torch.float32), function=function)
        raise errors[0]

    def _store_values(self, values: list[ir.Value]) -> None:
        """Add one kernel for `values`, after those for the values that it cannot inline."""
        while True:
            try:
                stores = [self._generate_store(value) for value in values if value in self._unstored]
                break
            except NotInlinableError as error:
                self._store_values([error.value])
        flags = {store.value: self._unstored.pop(store.value) in self._all_token_nodes for store in stores}
        for needs_all_tokens in (True, False):
            if group := [store for store in stores if flags[store.value] == needs_all_tokens]:
                step = RowwiseStep(
                    gpu=self._gpu,
                    needs_all_tokens=needs_all_tokens,
                    inputs=[value for store in group for value in store.function.values],
                    outputs=[store.value for store in group],
                    stores=group,
                )
                self.steps.append(step)

    def _generate_head_loader(self, operand: ir.Operand, head_dim: int) -> TileFunction:
        while True:
            try:
                max_lanes = pad_to_power_of_2(head_dim)
                return generate_tile_function(operand, head_dim, self._unstored, self._device, max_lanes)
            except NotInlinableError as error:
                self._store_values([error.value])

    def _add_attention(self, append: Any, node: ir.Attention | None) -> None:
        slot = (node or append).slot
        if slot.head_dim > attention.MAX_HEAD_DIM:
            raise ir.UnsupportedGraphError(f"its head size is {slot.head_dim}, over the GPU's {attention.MAX_HEAD_DIM}")
        operands = (append.keys, append.values) if append else ()
        new_states = tuple(self._generate_head_loader(operand, slot.head_dim) for operand in operands)
        queries = self._generate_head_loader(node.queries, slot.head_dim) if node else None
        appended = node.append if node else append.outputs[0].select_all()
        inputs = [value for function in (*new_states, queries) if function for value in function.values]
        step = AttentionStep(
            gpu=self._gpu,
            needs_all_tokens=node in self._all_token_nodes,
            inputs=[*inputs, appended.value] if appended else inputs,
            outputs=list(node.outputs) if node else [],
            slot=slot,
            append=appended.value if appended else None,
            keys_and_values=new_states,
            node=node,
            queries=queries,
            dtype=self._dtypes[node.outputs[0]] if node else slot.dtype,
        )
        self.steps.append(step)

    def _add_node(self, node: ir.Node) -> None:
        fields: dict[str, Any] = {
            "gpu": self._gpu,
            "needs_all_tokens": node in self._all_token_nodes,
            "inputs": [operand.value for operand in node.list_operands()],
            "outputs": list(node.outputs),
        }
        if isinstance(node, PackedMatmul):
            self.steps.append(MatmulStep(node=node, **fields))
        elif isinstance(node, ir.Lookup | ir.DenseMatmul | BatchedDenseMatmul | ir.RecurrentNode):
            self.steps.append(NodeStep(node=node, dtype=self._dtypes[node.outputs[0]], **fields))
        else:
            raise ir.UnsupportedGraphError(f"there is no GPU kernel for {type(node).__name__}")


class GpuProgram:
    """The steps of a graph, for any number of sequences and tokens."""

    def __init__(self, graph: ir.Graph, gpu: DeviceProperties) -> None:
        self._graph = graph
        self.steps = _StepBuilder(LoweredGraph(graph), gpu).steps
        last_steps = {value: step for step in self.steps for value in (*step.outputs, *step.inputs)}
        self._released_values: dict[Step, list[ir.Value]] = {step: [] for step in self.steps}
        for value in last_steps.keys() - set(graph.outputs):
            self._released_values[last_steps[value]].append(value)

    def launch(self, call: ir.Call, records: Tensor, *inputs: Tensor) -> list[Tensor]:
        """`records` and `inputs` are on the device, and replace the addresses and the inputs in `call`."""
        frame = Frame(call, records)
        for value, tensor in zip(self._graph.inputs, inputs, strict=True):
            frame.values[value] = tensor.expand(call.sequence_count, -1, -1).flatten(0, 1)
        for step, released_values in self._released_values.items():
            step.launch(frame, frame.count_tokens(step.needs_all_tokens))
            for value in released_values:
                del frame.values[value]
        shape = (call.sequence_count, frame.count_tokens(False))
        return [frame.get_rows(value, shape[1]).contiguous().unflatten(0, shape) for value in self._graph.outputs]
