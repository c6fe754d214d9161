"""Translates the row-wise nodes of the IR to `RowOperation`s."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from ... import ir
from ..native import load_kernel
from ..rowwise.arguments import NormArguments, RowOperation
from ..structs import DTYPES, FP32, LOADABLE_DTYPES
from .buffers import Buffers, Rows
from .image import ImageBuilder

_MIN_RUN_LENGTH = 8  # shorter runs are moved one feature at a time


@dataclass(eq=False, kw_only=True)
class StoreOutput(ir.RowwiseNode):
    """Copies a value to the tensor at `address`."""

    input: ir.Operand
    address: Any


def add_norm_arguments(image: ImageBuilder, norm: ir.NormParameters) -> Any:
    arguments = NormArguments(
        epsilon=norm.epsilon,
        is_centered=norm.is_centered,
        weight=0 if norm.weight is None else norm.weight.data_ptr(),
        dtype=FP32 if norm.weight is None else DTYPES[norm.weight.dtype],
        offset=norm.offset,
        bias=0 if norm.bias is None else norm.bias.data_ptr(),
        bias_dtype=FP32 if norm.bias is None else DTYPES[norm.bias.dtype],
    )
    return image.add_structs(arguments)


def _load_row_kernel(name: str, *constants: Any) -> int:
    return load_kernel(f"rowwise.kernel:make_{name}_kernel", *constants)


def _describe_operand(name: str, rows: Rows, strides: ir.Strides) -> dict[str, Any]:
    fields = {name: rows.address + 4 * strides.offset, f"{name}_stride": rows.stride}
    fields[f"{name}_run_stride"] = 4 * strides.run_stride
    return fields if name == "out" else fields | {f"{name}_step": 4 * strides.step}


def _get_dense_strides(run_length: int) -> ir.Strides:
    return ir.Strides(offset=0, run_stride=run_length, step=1)


class RowOperationBuilder:
    """Collects the operations of one instruction. `get_rows` returns where a node's output is, or an input tensor."""

    def __init__(
        self, image: ImageBuilder, buffers: Buffers, tables: list[np.ndarray], get_rows: Callable[[ir.Value], Rows]
    ) -> None:
        self.operations: list[RowOperation] = []
        self.inputs: set[ir.Value] = set()
        self.is_private = False
        self._image = image
        self._buffers = buffers
        self._tables = tables
        self._get_rows = get_rows
        self._temporaries: list[Rows] = []

    def add_node(self, node: ir.Node) -> None:
        outputs = [self._get_rows(value) for value in node.outputs]
        match node:
            case ir.Elementwise():
                self._add_elementwise(node, *outputs)
            case ir.Concatenate():
                for operand, positions in zip(node.operands, node.positions, strict=True):
                    self._add_copy(*self._load_operand(operand), outputs[0], positions)
            case ir.Reduce():
                kernel = _load_row_kernel("reduce", node.function)
                self._add_runs(kernel, outputs[0], node.input, node.group_size)
            case ir.Norm():
                table = add_norm_arguments(self._image, node.parameters)
                self._add_runs(_load_row_kernel("norm"), outputs[0], node.input, node.group_size, table=table)
            case ir.TopK():
                indices = _describe_operand("y", outputs[1], _get_dense_strides(node.k))
                kernel = _load_row_kernel("top_k")
                self._add_runs(kernel, outputs[0], node.input, node.group_size, size=node.k, **indices)
            case ir.Gather():
                self._add_indexed(False, outputs[0], node.input, node.indices, node.input.width)
            case ir.Scatter():
                self._add_copy(*self._load_operand(node.input), outputs[0], ir.make_range_index(node.input.width))
                self._add_indexed(True, outputs[0], node.updates, node.indices, node.input.width)
            case ir.DenseLookup():
                self._add_dense_lookup(node, *outputs)
            case StoreOutput():
                value = node.input.value
                out = Rows(address=node.address, stride=value.width * value.dtype.itemsize)
                kernel = _load_row_kernel("store", DTYPES[value.dtype])
                self._add_runs(kernel, out, node.input, value.width, size=self.is_private)
        while self._temporaries:
            self._buffers.free(self._temporaries.pop())

    def _allocate_temporary(self, width: int) -> Rows:
        self._temporaries.append(self._buffers.allocate_private(4 * width + 64))
        return self._temporaries[-1]

    def _retain_table(self, table: np.ndarray) -> int:
        self._tables.append(table)
        return table.ctypes.data

    def _add_operation(self, kernel: int, out: Rows, run_count: int, run_length: int, /, **fields: Any) -> None:
        fields = _describe_operand("out", out, _get_dense_strides(run_length)) | fields
        self.operations.append(RowOperation(kernel=kernel, run_count=run_count, run_length=run_length, **fields))

    def _load_operand(self, operand: ir.Operand) -> tuple[Rows, ir.Index]:
        """Return fp32 rows that contain the operand's value, and the operand's index into them."""
        value, index = operand
        if isinstance(value.constant, float):
            return Rows(address=self._retain_table(np.full(16, value.constant, np.float32)), stride=0), index
        if isinstance(value.constant, Tensor):
            source = Rows(address=value.constant.data_ptr(), stride=0)
        elif value in self.inputs:
            source = self._get_rows(value)
        else:
            return self._get_rows(value), index
        rows = self._allocate_temporary(value.width)
        kernel = _load_row_kernel("load", LOADABLE_DTYPES[value.dtype])
        self._add_operation(kernel, rows, 1, value.width, x=source.address, x_stride=source.stride)
        return rows, index

    def _load_runs(self, name: str, operand: ir.Operand, run_length: int, may_broadcast: bool) -> dict[str, Any]:
        """Return the fields of `operand` as runs of `run_length`, after a copy if it has another form."""
        rows, index = self._load_operand(operand)
        strides = index.find_strides(run_length)
        if strides is None or not (strides.step or may_broadcast):
            source = rows
            rows = self._allocate_temporary(index.width)
            self._add_copy(source, index, rows, ir.make_range_index(index.width))
            strides = _get_dense_strides(run_length)
        return _describe_operand(name, rows, strides)

    def _add_copy(self, source: Rows, index: ir.Index, out: Rows, positions: ir.Index) -> None:
        run_length = min(index.run_length, positions.run_length)
        strides = index.find_strides(run_length)
        out_strides = positions.find_strides(run_length)
        if strides and out_strides and run_length >= min(_MIN_RUN_LENGTH, index.width):
            fields = _describe_operand("x", source, strides) | _describe_operand("out", out, out_strides)
            kernel = _load_row_kernel("elementwise", "copy")
            self._add_operation(kernel, out, index.width // run_length, run_length, **fields)
        else:
            table = self._retain_table(np.stack([positions.array, index.array], 1))
            kernel = _load_row_kernel("move")
            self._add_operation(kernel, out, 1, index.width, x=source.address, x_stride=source.stride, table=table)

    def _add_elementwise(self, node: ir.Elementwise, out: Rows) -> None:
        width = node.outputs[0].width
        indices = [operand.index for operand in node.operands]
        lengths = {width, *(index.run_length for index in indices if index.run_length >= _MIN_RUN_LENGTH)}
        run_length = max(
            lengths, key=lambda length: (sum(bool(index.find_strides(length)) for index in indices), length)
        )
        fields: dict[str, Any] = {}
        for name, operand in zip("xyz", node.operands, strict=False):
            fields |= self._load_runs(name, operand, run_length, may_broadcast=True)
        kernel = _load_row_kernel("elementwise", node.function)
        self._add_operation(kernel, out, width // run_length, run_length, **fields)

    def _add_runs(self, kernel: int, out: Rows, operand: ir.Operand, run_length: int, **fields: Any) -> None:
        fields |= self._load_runs("x", operand, run_length, may_broadcast=False)
        self._add_operation(kernel, out, operand.width // run_length, run_length, **fields)

    def _add_indexed(self, is_scatter: bool, out: Rows, source: ir.Operand, indices: ir.Operand, size: int) -> None:
        fields = self._load_runs("x", source, source.width, may_broadcast=False)
        fields |= self._load_runs("y", indices, indices.width, may_broadcast=False)
        self._add_operation(_load_row_kernel("index", is_scatter), out, 1, indices.width, size=size, **fields)

    def _add_dense_lookup(self, node: ir.DenseLookup, out: Rows) -> None:
        row_count, column_count = node.table.shape
        fields = self._load_runs("x", node.indices, node.indices.width, may_broadcast=False)
        fields |= {"table": node.table.data_ptr(), "size": row_count}
        kernel = _load_row_kernel("dense_lookup", DTYPES[node.table.dtype])
        self._add_operation(kernel, out, node.indices.width, column_count, **fields)
