"""Rewrites a traced graph: recognizes norms, merges work into the matmuls, and orders the nodes."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor

from hf_lowbit.formats import TILE
from hf_lowbit.kernels import ir

_GATES = ("silu", "gelu_tanh")


def optimize_graph(graph: ir.Graph) -> None:
    for rewrite in (_recognize_norm, _absorb_norm_weight, _fuse_gate, _fuse_residual):
        _rewrite_nodes(graph, rewrite)
    _group_matmuls(graph)
    _rewrite_nodes(graph, _fuse_norm)
    _remove_dead_nodes(graph)
    _schedule_nodes(graph)


class _Uses:
    """Which node produces each value, and which nodes read it."""

    def __init__(self, graph: ir.Graph) -> None:
        self.graph = graph
        self.producers = {value: node for node in graph.nodes for value in node.outputs}
        self.readers: dict[ir.Value, list[Any]] = defaultdict(list)
        for node in graph.nodes:
            for operand in node.list_operands():
                self.readers[operand.value].append(node)
        for value in graph.outputs:
            self.readers[value].append(None)

    def match(self, operand: ir.Operand, function: str) -> tuple[ir.Operand, ...] | None:
        """Return the operands of the elementwise `function` whose whole output is `operand`."""
        node = self.producers.get(operand.value)
        is_match = isinstance(node, ir.Elementwise) and node.function == function and operand.is_whole
        return node.operands if is_match else None  # type: ignore[union-attr]

    def match_number(self, operand: ir.Operand, function: str) -> tuple[ir.Operand, float] | None:
        """Return (x, number) if `operand` is the commutative `function(x, number)`."""
        for x, number in _list_orders(self.match(operand, function)):
            if isinstance(number.value.constant, float):
                return x, number.value.constant
        return None

    def has_one_reader(self, operand: ir.Operand) -> bool:
        return len(self.readers[operand.value]) == 1


def _list_orders(operands: tuple[ir.Operand, ...] | None) -> list[tuple[ir.Operand, ...]]:
    return [operands, operands[::-1]] if operands else []


def _get_function_operands(node: ir.Node, function: str) -> tuple[ir.Operand, ...] | None:
    return node.operands if isinstance(node, ir.Elementwise) and node.function == function else None


def _remove_dead_nodes(graph: ir.Graph) -> None:
    needed = set(graph.outputs)
    kept = []
    for node in reversed(graph.nodes):
        writes_cache = isinstance(node, ir.CacheAppend) and node.slot.cache_index is not None
        writes_state = isinstance(node, ir.RecurrentNode) and node.state_index is not None
        if writes_cache or writes_state or not needed.isdisjoint(node.outputs):
            kept.append(node)
            needed.update(operand.value for operand in node.list_operands())
    graph.nodes = kept[::-1]


def _rewrite_nodes(graph: ir.Graph, rewrite: Callable[[_Uses, Any], ir.Node | None]) -> None:
    """`rewrite` may return a node with the same outputs, which reads only earlier values."""
    _remove_dead_nodes(graph)
    uses = _Uses(graph)
    for index, node in enumerate(graph.nodes):
        if (replacement := rewrite(uses, node)) is not None:
            graph.nodes[index] = replacement
            uses.producers.update(dict.fromkeys(replacement.outputs, replacement))


def _is_same_operand(first: ir.Operand, second: ir.Operand) -> bool:
    return first.value is second.value and np.array_equal(first.index.array, second.index.array)


def _recognize_norm(uses: _Uses, node: ir.Node) -> ir.Node | None:
    """`x * rsqrt(sum(x**2) / n + epsilon)`, for each run of n features."""
    for x, factor in _list_orders(_get_function_operands(node, "mul")):
        root = uses.match(factor.value.select_all(), "rsqrt")
        shifted = root and uses.match_number(root[0], "add")
        scaled = shifted and uses.match_number(shifted[0], "mul")
        total = scaled and scaled[0].is_whole and uses.producers.get(scaled[0].value)
        if not (shifted and scaled and isinstance(total, ir.Reduce) and total.function == "sum"):
            continue
        squared = uses.match(total.input, "square")
        size = total.group_size
        is_broadcast = np.array_equal(factor.index.array, np.arange(x.width) // size)
        if squared and is_broadcast and _is_same_operand(squared[0], x) and abs(scaled[1] * size - 1) < 1e-9:
            parameters = ir.NormParameters(epsilon=shifted[1])
            return ir.Norm(outputs=node.outputs, input=x, group_size=size, parameters=parameters)
    return None


def _find_tiled_vector(operand: ir.Operand, size: int) -> Tensor | None:
    """Return the float vector of `size` of which `operand` is a repetition."""
    vector = operand.value.constant
    if not isinstance(vector, Tensor) or vector.dtype not in ir.FLOAT_DTYPES or len(vector) != size:
        return None
    return vector if operand.index.find_strides(size) in ((0, 0, 1),) else None


def _absorb_norm_weight(uses: _Uses, node: ir.Node) -> ir.Node | None:
    """`norm * (weight + offset)`, and then `+ bias`."""
    for function in ("mul", "add"):
        for x, operand in _list_orders(_get_function_operands(node, function)):
            norm = uses.producers.get(x.value)
            if not (isinstance(norm, ir.Norm) and x.is_whole and norm.parameters.bias is None):
                continue
            size = norm.group_size
            if function == "add":
                changes: dict[str, Any] = {"bias": _find_tiled_vector(operand, size)}
            elif norm.parameters.weight is not None:
                continue
            elif (shifted := uses.match_number(operand.value.select_all(), "add")) is None:
                changes = {"weight": _find_tiled_vector(operand, size)}
            else:
                is_tiled = operand.value.width == size and operand.index.find_strides(size) == (0, 0, 1)
                changes = {"weight": _find_tiled_vector(shifted[0], size) if is_tiled else None, "offset": shifted[1]}
            if all(value is not None for value in changes.values()):
                return replace(norm, outputs=node.outputs, parameters=norm.parameters._replace(**changes))
    return None


def _find_projection(uses: _Uses, operand: ir.Operand) -> tuple[ir.Matmul, ir.Projection] | None:
    """Return the matmul and the range of its rows that compute `operand`."""
    node = uses.producers.get(operand.value)
    if not isinstance(node, ir.Matmul) or node.gate or node.residual:
        return None
    (projection,) = node.projections
    vector_count = 1 if node.expert_indices is None else node.expert_indices.width
    row_count = operand.width // vector_count
    strides = operand.index.find_strides(row_count) if row_count else None
    if (
        strides is None
        or not strides.step
        or strides.offset % TILE
        or strides.offset + row_count > len(projection.rows)
    ):
        return None
    if vector_count > 1 and strides.run_stride != len(projection.rows):
        return None
    return node, projection._replace(rows=range(strides.offset, strides.offset + row_count))


def _fuse_gate(uses: _Uses, node: ir.Node) -> ir.Node | None:
    """`activation(gate) * up`, where both are computed from one input."""
    for activated, up in _list_orders(_get_function_operands(node, "mul")):
        for function in _GATES:
            if not (gate := uses.match(activated, function)) or not uses.has_one_reader(activated):
                continue
            first = _find_projection(uses, gate[0])
            second = _find_projection(uses, up)
            if not (first and second and _get_input_key(first[0]) == _get_input_key(second[0])):
                continue
            values = {gate[0].value, up.value}
            if sum(len(uses.readers[value]) for value in values) == 2:
                return replace(first[0], outputs=node.outputs, projections=(first[1], second[1]), gate=function)
    return None


def _fuse_residual(uses: _Uses, node: ir.Node) -> ir.Node | None:
    for x, residual in _list_orders(_get_function_operands(node, "add")):
        matmul = uses.producers.get(x.value)
        if not isinstance(matmul, ir.Matmul) or matmul.gate or matmul.residual or matmul.expert_indices:
            continue
        # An adapter's update is computed from the same input. Waiting for it would separate the matmuls of a group.
        is_available = residual.is_whole and residual.value in uses.producers
        is_shared_input = len(uses.readers[matmul.input.value]) > 1
        if x.is_whole and uses.has_one_reader(x) and is_available and not is_shared_input:
            return replace(matmul, outputs=node.outputs, residual=residual)
    return None


def _get_input_key(node: ir.Matmul) -> tuple[Any, ...]:
    operands = (node.input, node.expert_indices)
    return tuple(operand and (operand.value, operand.index.offset, operand.width) for operand in operands)


def _group_matmuls(graph: ir.Graph) -> None:
    _remove_dead_nodes(graph)
    groups: dict[tuple[Any, ...], ir.Matmul] = {}
    nodes = []
    for node in graph.nodes:
        if isinstance(node, ir.Matmul) and not node.gate and not node.residual:
            group = groups.get(_get_input_key(node))
            if group is not None and len(group.projections) < ir.MAX_PROJECTIONS:
                group.projections += node.projections
                group.outputs += node.outputs
                continue
            groups[_get_input_key(node)] = node
        nodes.append(node)
    graph.nodes = nodes


def _fuse_norm(uses: _Uses, node: ir.Node) -> ir.Node | None:
    if not isinstance(node, ir.Matmul) or not node.input.is_whole:
        return None
    norm = uses.producers.get(node.input.value)
    if not isinstance(norm, ir.Norm) or norm.group_size != node.input.width or node.has_input_per_expert:
        return None
    is_addressable = norm.input.index.is_contiguous and norm.input.value in uses.producers
    readers = uses.readers[node.input.value]
    if is_addressable and all(isinstance(each, ir.Matmul) and each.input == node.input for each in readers):
        return replace(node, input=norm.input, norm=norm.parameters)
    return None


def _schedule_nodes(graph: ir.Graph) -> None:
    """Run each other node as early as it can, and each row-wise node as late, so that there are few row-wise runs."""
    producers = {value: node for node in graph.nodes for value in node.outputs}
    dependencies = {
        node: [producers[operand.value] for operand in node.list_operands() if operand.value in producers]
        for node in graph.nodes
    }
    levels: dict[ir.Node, int] = {}
    for node in graph.nodes:
        depth = max((levels[dependency] for dependency in dependencies[node]), default=0)
        levels[node] = depth + (not isinstance(node, ir.RowwiseNode))
    last_level = max(levels.values(), default=0)
    deadlines: dict[ir.Node, int] = {}
    for node in reversed(graph.nodes):
        if isinstance(node, ir.RowwiseNode):
            levels[node] = deadlines.get(node, last_level)
        for dependency in dependencies[node]:
            deadline = levels[node] - (not isinstance(node, ir.RowwiseNode))
            deadlines[dependency] = min(deadlines.get(dependency, deadline), deadline)
    graph.nodes.sort(key=lambda node: (levels[node], isinstance(node, ir.RowwiseNode)))
