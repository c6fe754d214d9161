"""Builds the instructions of a graph: assigns buffers, and places a barrier only where a dependency needs one."""

from collections.abc import Iterable
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from ... import ir
from ..attention.arguments import KeyMask, ScoreTerm
from ..native import load_kernel
from ..rowwise.arguments import RowwiseArguments
from .buffers import PRIVATE_STRIDE, ROW_COUNT, SEQUENCE_COUNT, TOKEN_COUNT, Buffers, Rows
from .call_state import CallState, ProgramInstruction
from .image import Image, ImageBuilder, make_symbol
from .row_operations import RowOperationBuilder, StoreOutput


class ProgramVariant(NamedTuple):
    last_only: bool
    has_few_rows: bool  # at most MAX_PRIVATE_ROWS
    has_few_sequences: bool


class ScratchSize(NamedTuple):
    """The bytes of shared scratch memory that one instruction needs."""

    per_thread: int = 0
    per_row: int = 0
    per_thread_and_row: int = 0
    constant: int = 0


class ProgramBuilder:
    """The image starts with the `CallState`, the KV caches, the key masks and the score terms."""

    def __init__(self, graph: ir.Graph, variant: ProgramVariant, call: ir.Call) -> None:
        self.image = ImageBuilder()
        self.buffers = Buffers()
        self.retained: list[Any] = []
        self.scratch_sizes: list[tuple[bool, ScratchSize]] = []
        self.previous_group_site: int | None = None  # the `next_matmul` field of the last matmul group
        self.scratch_caches: dict[ir.KvSlot, Any] = {}
        self.has_all_tokens = True  # of the node that is being added
        self._variant = variant
        self._instructions: list[ProgramInstruction] = []
        self._inputs = set(graph.inputs)
        self._tables: list[np.ndarray] = []
        self._rows = {
            value: Rows(address=make_symbol(("input", index)), stride=value.width * value.dtype.itemsize)
            for index, value in enumerate(graph.inputs)
        }
        # Since the last barrier:
        self._written: set[ir.Value] = set()
        self._read: set[ir.Value] = set()
        self._released: list[Rows] = []
        self._uses_scratch = False

        self.image.add_structs(CallState(*[0] * len(CallState._fields)))
        self.caches = [self.image.add_structs(ir.KvCacheDescriptor(*[0] * 6)) for _ in call.caches]
        self.key_masks = [self.image.add_structs(KeyMask(address=0, stride=0)) for _ in call.key_masks]
        self.score_terms = [self.image.add_structs(ScoreTerm(*[0] * 5)) for _ in call.score_terms]

        read_values = {operand.value for node in graph.nodes for operand in node.list_operands()}
        matmul_outputs = {
            value
            for node in graph.nodes
            if isinstance(node, ir.Matmul) and not (node.gate or node.residual or node.expert_indices)
            for value in node.outputs
        }
        addresses = {value: make_symbol(("output", index)) for index, value in enumerate(graph.outputs)}
        all_token_nodes = graph.find_all_token_nodes() if variant.last_only else set(graph.nodes)
        partial_values = {value for node in graph.nodes if node not in all_token_nodes for value in node.outputs}
        self.direct_outputs = {
            value: address
            for value, address in addresses.items()
            if value in matmul_outputs - read_values and (value in partial_values or not variant.last_only)
        }
        stores = [
            StoreOutput(outputs=(), input=value.select_all(), address=address)
            for value, address in addresses.items()
            if value not in self.direct_outputs
        ]
        self._all_token_nodes = all_token_nodes if variant.last_only else {*all_token_nodes, *stores}
        self._steps = self._group_nodes([*graph.nodes, *stores])
        self._operands = {node: node.list_operands() for step in self._steps for node in step}
        self._last_readers = {operand.value: node for node, operands in self._operands.items() for operand in operands}
        self._dense_values = {
            value
            for node in graph.nodes
            if isinstance(node, ir.Matmul) and node.expert_indices is not None
            for value in (*node.outputs, *([node.input.value] if node.has_input_per_expert else []))
        }

    def _group_nodes(self, nodes: list[ir.Node]) -> list[list[ir.Node]]:
        """Return the nodes of each instruction."""
        steps: list[list[ir.Node]] = []
        for is_rowwise, group in groupby(nodes, lambda node: isinstance(node, ir.RowwiseNode)):
            members = list(group)
            if is_rowwise:
                steps.append([node for node in members if node in self._all_token_nodes])
                steps.append([node for node in members if node not in self._all_token_nodes])
            else:
                steps += [[node] for node in members]
        return [step for step in steps if step]

    def build_image(self, add_node: Any) -> Image:
        """`add_node(builder, node)` adds the instruction of a node that is not row-wise."""
        for step in self._steps:
            self.has_all_tokens = step[0] in self._all_token_nodes
            if isinstance(step[0], ir.RowwiseNode):
                self._add_rowwise(step)
            else:
                self._begin_instruction(step, uses_scratch=isinstance(step[0], ir.Matmul))
                add_node(self, step[0])
                self._release_values(step[0])
        state = CallState(
            instructions=self.image.add_structs(*self._instructions),
            instruction_count=len(self._instructions),
            private_stride=PRIVATE_STRIDE,
            sequence_count=SEQUENCE_COUNT,
            token_count=TOKEN_COUNT,
            first_sequence=0,
            first_token=0,
            has_index_error=0,
        )
        self.image.words[: len(state)] = state
        self.retained.append(self._tables)
        return Image(self.image)

    @property
    def row_count(self) -> Any:
        return ROW_COUNT if self.has_all_tokens else SEQUENCE_COUNT

    def locate_operand(self, operand: ir.Operand) -> Rows:
        rows = self._get_rows(operand.value)
        return rows._replace(address=rows.address + 4 * operand.index.offset)

    def allocate_output(self, value: ir.Value, row_bytes: int | None = None, is_private: bool = False) -> Rows:
        rows = self.buffers.allocate_rows(
            row_bytes=4 * value.width if row_bytes is None else row_bytes,
            has_all_tokens=self.has_all_tokens,
            is_private=is_private,
            is_dense=value in self._dense_values,
        )
        self._rows[value] = rows
        if rows.is_shared:
            self._written.add(value)
        return rows

    def allocate_thread_scratch(self, size: int) -> Any:
        """Return the private address of `size` bytes for the current instruction."""
        rows = self.buffers.allocate_private(size)
        self.buffers.free(rows)
        return rows.address

    def take_over_rows(self, node: ir.Node, operand: ir.Operand, output: ir.Value) -> Rows | None:
        """Give the rows of `operand` to `output`, for an update in place, or return None if they are still needed."""
        value = operand.value
        rows = self._rows[value]
        is_only_operand = sum(other.value is value for other in self._operands[node]) == 1
        if not (operand.is_whole and is_only_operand and rows.is_shared and self._last_readers[value] is node):
            return None
        if output in self._dense_values or (value in self._read_earlier and not self._needs_barrier):
            return None
        self._rows[output] = rows
        self._rows[value] = rows._replace(arena=None)
        self._written.add(output)
        return rows.select_tokens(self.has_all_tokens)

    def add_instruction(self, kernel: int, arguments: Any) -> None:
        address = self.image.add_structs(arguments)
        instruction = ProgramInstruction(kernel=kernel, arguments=address, needs_barrier=self._needs_barrier)
        self._instructions.append(instruction)

    def add_dependent_node(self, node: ir.RowwiseNode) -> None:
        """Add a row-wise node that reads the output of the current instruction, and operands of its node."""
        self._operands[node] = node.list_operands()
        self._last_readers.setdefault(node.list_operands()[0].value, node)
        self._add_rowwise([node])

    def _get_rows(self, value: ir.Value) -> Rows:
        return self._rows[value].select_tokens(self.has_all_tokens)

    def _begin_instruction(self, nodes: Iterable[ir.Node], uses_scratch: bool) -> None:
        values = {operand.value for node in nodes for operand in self._operands[node]}
        self._needs_barrier = not self._written.isdisjoint(values) or (uses_scratch and self._uses_scratch)
        if self._needs_barrier:
            while self._released:
                self.buffers.free(self._released.pop())
            self._written.clear()
            self._read.clear()
            self._uses_scratch = False
        self._read_earlier = set(self._read)
        self._read |= values
        self._uses_scratch |= uses_scratch

    def _release_values(self, node: ir.Node) -> None:
        """Other threads may still read shared rows, so those are reused only after the next barrier."""
        values = dict.fromkeys([*(operand.value for operand in self._operands[node]), *node.outputs])
        for value in values:
            if self._last_readers.get(value, node) is node and value in self._rows:
                rows = self._rows[value]
                self._released.append(rows) if rows.is_shared else self.buffers.free(rows)

    def _add_rowwise(self, nodes: list[ir.Node]) -> None:
        self._begin_instruction(nodes, uses_scratch=False)
        builder = RowOperationBuilder(self.image, self.buffers, self._tables, self._get_rows)
        builder.inputs = self._inputs
        builder.is_private = self._variant.has_few_rows if self.has_all_tokens else self._variant.has_few_sequences
        members = set(nodes)
        # The instruction runs row by row, so rows that outlive it must not overlap anything that it uses for a row.
        for value in (value for node in nodes for value in node.outputs):
            if self._last_readers.get(value, nodes[0]) not in members:
                self.allocate_output(value, is_private=builder.is_private)
        local_values = {value for node in nodes for value in node.outputs if value not in self._rows}
        outer_rows = []
        for node in nodes:
            for value in local_values.intersection(node.outputs):
                self._rows[value] = self.buffers.allocate_private(4 * value.width + 64)
            builder.add_node(node)
            for value in dict.fromkeys([*(operand.value for operand in self._operands[node]), *node.outputs]):
                if self._last_readers.get(value, node) is node and value in self._rows:
                    self.buffers.free(self._rows[value]) if value in local_values else outer_rows.append(
                        self._rows[value]
                    )
        for rows in outer_rows:
            self._released.append(rows) if rows.is_shared else self.buffers.free(rows)
        arguments = RowwiseArguments(
            operations=self.image.add_structs(*builder.operations),
            operation_count=len(builder.operations),
            row_count=self.row_count,
            is_private=builder.is_private,
        )
        self.add_instruction(load_kernel("rowwise.kernel:make_rowwise_kernel"), arguments)
