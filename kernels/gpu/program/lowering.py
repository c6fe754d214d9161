"""Rewrites a graph into the nodes that the GPU kernels implement, with a dtype for each stored value."""

from collections import Counter
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hf_lowbit.formats import BlockedWeight

from ... import ir
from ..rowwise import NO_PROLOGUE, Prologue
from .batching import BatchedDenseMatmul, batch_dense_matmuls
from .expressions import CheckIndex


@dataclass(eq=False, kw_only=True)
class PackedMatmul(ir.Node):
    """One call of the backend's matmul. Each output has all rows of one of `weights`, in the dtype of `input`.

    `input` and `up` are [rows, vectors * vector size], and `columns` of each vector are multiplied.
    """

    input: ir.Operand
    columns: range
    vector_count: int
    weights: tuple[BlockedWeight, ...]
    biases: tuple[Tensor | None, ...]
    prologue: Prologue = NO_PROLOGUE
    up: ir.Operand | None = None  # the operand of a gate's prologue
    up_columns: range = range(0)
    residual: ir.Operand | None = None
    expert_indices: ir.Operand | None = None


class _ProjectionRows(NamedTuple):
    """Where a projection is in the output of a `PackedMatmul`."""

    value: ir.Value
    rows: range
    vector_count: int

    def select_features(self) -> ir.Operand:
        features = np.arange(self.value.width).reshape(self.vector_count, -1)[:, self.rows.start : self.rows.stop]
        return ir.Operand(value=self.value, index=ir.make_index(features.ravel()))


def _make_norm_prologue(norm: ir.NormParameters) -> Prologue | None:
    if norm.is_centered or norm.weight is None or norm.bias is not None or norm.offset not in (0, 1):
        return None
    return Prologue(name="norm+1" if norm.offset else "norm", operand=norm.weight, epsilon=norm.epsilon)


def _get_float_dtype(value: ir.Value) -> torch.dtype:
    return value.dtype if value.dtype in ir.FLOAT_DTYPES else torch.float32


class LoweredGraph:
    """A value that is not in `dtypes` is read only by row-wise nodes. If it is stored, it is fp32."""

    def __init__(self, graph: ir.Graph) -> None:
        self.graph = replace(graph, nodes=[])
        self.dtypes = {value: value.dtype for value in graph.outputs}
        self._gates: dict[ir.Value, tuple[str, _ProjectionRows, _ProjectionRows]] = {}
        self._reader_counts = Counter(operand.value for node in graph.nodes for operand in node.list_operands())
        self._reader_counts.update(graph.outputs)
        self._casts: dict[tuple[ir.Operand, torch.dtype], ir.Operand] = {}
        for node in batch_dense_matmuls(graph.nodes):
            if isinstance(node, ir.Matmul):
                self._add_matmul(node)
                continue
            if isinstance(node, ir.Lookup):
                checked = self._add_value(node.indices.width, torch.int64)
                self.graph.nodes.append(
                    CheckIndex(outputs=(checked,), indices=node.indices, limit=node.table.layout.rows)
                )
                node = replace(node, indices=checked.select_all())
            elif isinstance(node, ir.DenseMatmul | BatchedDenseMatmul | ir.RecurrentNode):
                for operand in node.list_operands():
                    self.dtypes.setdefault(operand.value, _get_float_dtype(operand.value))
            if not isinstance(node, ir.RowwiseNode):
                self.dtypes[node.outputs[0]] = _get_float_dtype(node.outputs[0])
            self.graph.nodes.append(node)
        self._remove_unread_nodes()

    def _remove_unread_nodes(self) -> None:
        read_values = set(self.graph.outputs)
        kept = []
        for node in reversed(self.graph.nodes):
            if not isinstance(node, ir.RowwiseNode) or not read_values.isdisjoint(node.outputs):
                kept.append(node)
                read_values.update(operand.value for operand in node.list_operands())
        self.graph.nodes = kept[::-1]

    def _add_value(self, width: int, dtype: torch.dtype) -> ir.Value:
        value = ir.Value(width=width, dtype=dtype)
        self.dtypes[value] = dtype
        return value

    def _add_elementwise(self, output: ir.Value, function: str, *operands: ir.Operand) -> ir.Operand:
        self.graph.nodes.append(ir.Elementwise(outputs=(output,), function=function, operands=operands))
        return output.select_all()

    def _cast_operand(self, operand: ir.Operand, dtype: torch.dtype) -> ir.Operand:
        value = operand.value
        if value.dtype == dtype and self.dtypes.setdefault(value, dtype) == dtype:
            return operand
        if (operand, dtype) not in self._casts:
            self._casts[operand, dtype] = self._add_elementwise(self._add_value(operand.width, dtype), "copy", operand)
        return self._casts[operand, dtype]

    def _create_matmul(self, node: ir.Matmul, dtype: torch.dtype) -> PackedMatmul:
        """Return a matmul with its input and its prologue."""
        column_count = node.projections[0].weight.layout.columns
        matmul = PackedMatmul(
            outputs=(),
            input=node.input,
            columns=range(column_count),
            vector_count=node.input.width // column_count,
            weights=(),
            biases=(),
        )
        if node.input.value in self._gates and node.input.is_whole and node.norm is None:
            name, gate, up = self._gates[node.input.value]
            is_compatible = gate.value.width == up.value.width and gate.vector_count == matmul.vector_count
            if is_compatible and gate.value.dtype == dtype and self._reader_counts[node.input.value] == 1:
                matmul.input = gate.value.select_all()
                matmul.columns = gate.rows
                matmul.up = up.value.select_all()
                matmul.up_columns = up.rows
                matmul.prologue = Prologue(name=name)
                return matmul
        if node.norm is not None:
            prologue = _make_norm_prologue(node.norm)
            if prologue is not None and self.dtypes.get(node.input.value, node.input.value.dtype) == dtype:
                matmul.prologue = prologue
            else:
                normalized = self._add_value(node.input.width, dtype)
                self.graph.nodes.append(
                    ir.Norm(outputs=(normalized,), input=node.input, group_size=column_count, parameters=node.norm)
                )
                matmul.input = normalized.select_all()
        matmul.input = self._cast_operand(matmul.input, dtype)
        return matmul

    def _add_matmul(self, node: ir.Matmul) -> None:
        # The trace drops casts, so the output of a 16-bit matmul may have the dtype of a later fp32 operation.
        dtype = _get_float_dtype(node.outputs[0])
        dtype = torch.bfloat16 if dtype == torch.float32 and node.input.value.dtype == torch.bfloat16 else dtype
        matmul = self._create_matmul(node, dtype)
        vector_count = 1
        if node.expert_indices is not None:
            if any(projection.bias is not None for projection in node.projections):
                raise ir.UnsupportedGraphError("the GPU's expert matmul takes no bias")
            matmul.expert_indices = self._cast_operand(node.expert_indices, torch.int64)
            vector_count = node.expert_indices.width
        is_direct = (
            node.gate is None
            and (node.residual is None or node.expert_indices is None)
            and all(value.dtype == dtype for value in node.outputs)
            and all(len(rows) == weight.layout.rows for weight, _, rows in node.projections)
        )
        if node.residual is not None and is_direct:
            self.dtypes.setdefault(node.residual.value, _get_float_dtype(node.residual.value))
            matmul.residual = node.residual
        products: dict[object, ir.Value] = {}
        ranges = []
        for index, (weight, bias, rows) in enumerate(node.projections):
            key = index if is_direct else (weight.data.data_ptr(), None if bias is None else bias.data_ptr())
            if key not in products:
                width = vector_count * weight.layout.rows
                products[key] = node.outputs[index] if is_direct else self._add_value(width, dtype)
                matmul.weights += (weight,)
                matmul.biases += (bias,)
            ranges.append(_ProjectionRows(value=products[key], rows=rows, vector_count=vector_count))
        matmul.outputs = tuple(products.values())
        self.dtypes.update(dict.fromkeys(matmul.outputs, dtype))
        self.graph.nodes.append(matmul)
        if not is_direct:
            self._add_epilogue(node, ranges)

    def _add_epilogue(self, node: ir.Matmul, ranges: list[_ProjectionRows]) -> None:
        operands = [each.select_features() for each in ranges]
        output = node.outputs[0]
        if node.gate is not None:
            self._gates[output] = (node.gate, ranges[0], ranges[1])
            activated = self._add_elementwise(ir.Value(width=output.width, dtype=output.dtype), node.gate, operands[0])
            self._add_elementwise(output, "mul", activated, operands[1])
        elif node.residual is not None:
            self._add_elementwise(output, "add", operands[0], node.residual)
        else:
            for value, operand in zip(node.outputs, operands, strict=True):
                self._add_elementwise(value, "copy", operand)
