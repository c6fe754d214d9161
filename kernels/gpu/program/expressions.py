"""Generates a Triton function that computes a tile of one operand, with the row-wise nodes behind it inlined.

The function is `compute(sources, row, group)`. Its result at `[i, lane]` is feature `group[i] * lane_count + lane` of
the operand, in fp32. Each node is evaluated at an array [groups, lanes] of its features that is known in advance, so
slices, broadcasts and concatenations become the addresses of loads. A reduction can be inlined if each row of that
array needs one of its results.
"""

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ... import ir
from .device_functions import EXPRESSIONS, define_function
from .index_formulas import UNUSED, compress_axes, find_formula, separate_axes

MAX_LANES = 1 << 15
_MAX_EVALUATIONS = 32  # of one value in one function. It bounds the code of a chain of permutations
_MAX_SCATTER_UPDATES = 256


@dataclass(eq=False, kw_only=True)
class CheckIndex(ir.RowwiseNode):
    """The output is `indices`, with 0 in place of each that is not in `range(limit)`, which is an error."""

    indices: ir.Operand
    limit: int


class NotInlinableError(Exception):
    """`value` must be stored by an earlier kernel."""

    def __init__(self, value: ir.Value) -> None:
        self.value = value


class TileFunction(NamedTuple):
    function: Any
    # `sources` is the status word, then a pointer for each tensor here, and a pointer and a row stride for each value.
    sources: tuple[ir.Value | Tensor, ...]
    lane_count: int
    register_count: int  # the elements of its largest intermediate result, for each group

    @property
    def values(self) -> list[ir.Value]:
        return [source for source in self.sources if isinstance(source, ir.Value)]


def pad_to_power_of_2(count: int) -> int:
    return 1 << (count - 1).bit_length()


def _map_used(features: np.ndarray, results: np.ndarray) -> np.ndarray:
    return np.where(features == UNUSED, UNUSED, results).astype(np.int64, copy=False)


class _FunctionBuilder:
    def __init__(self, producers: Mapping[ir.Value, ir.Node], device: torch.device, max_lanes: int) -> None:
        # The loads at known addresses come first, so that no reduction's barrier delays one.
        self.load_statements = ["zero = tl.zeros((1, 1), tl.int32)"]
        self.compute_statements: list[str] = []
        self._data_variables: set[str] = set()  # loaded features, and what depends on them
        self.sources: list[ir.Value | Tensor] = []
        self.register_count = 1
        self._producers = producers
        self._device = device
        self._max_lanes = max_lanes
        self._variables: dict[str, str] = {}
        self._pointers: dict[int, str] = {}
        self._next_argument = 1
        self._results: dict[tuple[ir.Value, tuple[int, ...], bytes], str] = {}
        self._evaluation_counts: Counter[ir.Value] = Counter()

    def _assign(self, expression: str, is_data: bool = False) -> str:
        if expression not in self._variables:
            variable = self._variables[expression] = f"v{len(self._variables)}"
            reads_data = not self._data_variables.isdisjoint(re.findall(r"v\d+", expression))
            (self.compute_statements if reads_data else self.load_statements).append(f"{variable} = {expression}")
            if is_data or reads_data:
                self._data_variables.add(variable)
        return self._variables[expression]

    def _get_pointer(self, source: ir.Value | Tensor) -> str:
        """Return the address of a tensor, or of the current row of a stored value."""
        if id(source) not in self._pointers:
            index = self._next_argument
            has_rows = isinstance(source, ir.Value)
            self._pointers[id(source)] = f"sources[{index}]" + f" + row * sources[{index + 1}]" * has_rows
            self._next_argument += 1 + has_rows
            self.sources.append(source)
        return self._pointers[id(source)]

    def _get_lanes(self, count: int) -> str:
        self.register_count = max(self.register_count, pad_to_power_of_2(count))
        return self._assign(f"tl.arange(0, {pad_to_power_of_2(count)})[None, :]")

    def _look_up(self, vector: np.ndarray, variable: str) -> str:
        """Return an expression for `vector[variable]`."""
        if (formula := find_formula(vector)) is not None:
            return formula.format(variable)
        table = torch.from_numpy(vector.clip(0).astype(np.int32)).to(self._device)
        return self._assign(f"tl.load({self._get_pointer(table)} + tl.minimum({variable}, {len(vector) - 1}))")

    def _get_flat_position(self, lane_count: int) -> str:
        return self._assign(f"group * {lane_count} + {self._get_lanes(lane_count)}")

    def _emit_indices(self, indices: np.ndarray) -> str:
        lane_count = indices.shape[1]
        if (vectors := separate_axes(indices)) is None:
            return self._assign(f"zero + {self._look_up(indices.ravel(), self._get_flat_position(lane_count))}")
        first = self._look_up(vectors[0], "group")
        return self._assign(f"zero + {first} + {self._look_up(vectors[1], self._get_lanes(lane_count))}")

    def _test_membership(self, is_member: np.ndarray, variable: str) -> str:
        members = np.flatnonzero(is_member)
        below_stop = f"({variable} < {members[-1] + 1})"
        if members[-1] - members[0] >= len(members):
            return f"{below_stop} & (zero + {self._look_up(is_member.astype(np.int64), variable)} != 0)"
        return f"{below_stop} & ({variable} >= {members[0]})" if members[0] else below_stop

    def _emit_mask(self, is_used: np.ndarray) -> str:
        """The result is also false for the lanes that pad the tile."""
        lane_count = is_used.shape[1]
        used_groups = is_used.any(1)
        used_lanes = is_used.any(0)
        terms = [self._test_membership(used_lanes, self._get_lanes(lane_count))] if lane_count > 1 else []
        if not np.array_equal(is_used, used_groups[:, None] & used_lanes):
            terms.append(self._test_membership(is_used.ravel(), self._get_flat_position(lane_count)))
        elif not used_groups.all():
            terms.append(self._test_membership(used_groups, "group"))
        return self._assign(" & ".join(terms) or "zero == 0")

    def _load(self, pointer: str, indices: np.ndarray) -> str:
        indices = compress_axes(indices)
        address = f"{pointer} + {self._emit_indices(indices)}"
        return self._assign(f"tl.load({address}, {self._emit_mask(indices != UNUSED)}, 0).to(tl.float32)", is_data=True)

    def _get_stored_pointer(self, value: ir.Value) -> str:
        return self._get_pointer(value.constant if isinstance(value.constant, Tensor) else value)

    def evaluate_operand(self, operand: ir.Operand, features: np.ndarray) -> str:
        value = operand.value
        if isinstance(value.constant, float):
            return self._assign(f'tl.full((1, 1), float("{value.constant!r}"), tl.float32)')
        features = compress_axes(_map_used(features, operand.index.array[features]))
        key = value, features.shape, features.tobytes()
        if key not in self._results:
            if value not in self._producers:
                self._results[key] = self._load(self._get_stored_pointer(value), features)
            elif self._evaluation_counts[value] == _MAX_EVALUATIONS:
                raise NotInlinableError(value)
            else:
                self._evaluation_counts[value] += 1
                self._results[key] = self._evaluate_node(self._producers[value], value, features)
        return self._results[key]

    def _evaluate_node(self, node: ir.Node, value: ir.Value, features: np.ndarray) -> str:
        match node:
            case ir.Elementwise():
                operands = [self.evaluate_operand(operand, features) for operand in node.operands]
                return self._assign(EXPRESSIONS[node.function].format(*operands))
            case ir.Concatenate():
                return self._concatenate(node, features)
            case ir.Reduce():
                return self._reduce(node.function, self._evaluate_runs(node, value, features), node.group_size)
            case ir.Norm():
                return self._normalize(node, features)
            case ir.TopK():
                return self._select_top_k(node, value, features)
            case ir.Gather():
                return self._gather(node, features)
            case ir.Scatter():
                return self._scatter(node, features)
            case ir.DenseLookup():
                row_count, column_count = node.table.shape
                rows = self._check_indices(node.indices, _map_used(features, features // column_count), row_count)
                pointer = f"{self._get_pointer(node.table)} + {rows} * {column_count}"
                return self._load(pointer, _map_used(features, features % column_count))
            case CheckIndex():
                return self._assign(f"{self._check_indices(node.indices, features, node.limit)}.to(tl.float32)")
        raise ir.UnsupportedGraphError(f"there is no GPU kernel for {type(node).__name__}")

    def _concatenate(self, node: ir.Concatenate, features: np.ndarray) -> str:
        result = ""
        for operand, positions in zip(node.operands, node.positions, strict=True):
            inverse = np.full(node.outputs[0].width, UNUSED)
            inverse[positions.array] = np.arange(positions.width)
            own_features = _map_used(features, inverse[features])
            if (is_used := own_features != UNUSED).any():
                part = self.evaluate_operand(operand, own_features)
                result = self._assign(f"tl.where({self._emit_mask(is_used)}, {part}, {result})") if result else part
        return result

    def _evaluate_runs(self, node: ir.Reduce | ir.Norm | ir.TopK, value: ir.Value, runs: np.ndarray) -> str:
        """Evaluate the whole run of `node.input` that each group needs."""
        if node.group_size > MAX_LANES:
            raise ir.UnsupportedGraphError(f"it reduces {node.group_size} features, and a GPU kernel takes {MAX_LANES}")
        runs = compress_axes(runs)
        if runs.shape[1] > 1 or node.group_size > self._max_lanes:
            raise NotInlinableError(value)
        return self.evaluate_operand(node.input, _map_used(runs, runs * node.group_size + np.arange(node.group_size)))

    def _reduce(self, function: str, x: str, size: int) -> str:
        identity = "0.0" if function == "sum" else 'float("-inf")'
        return self._assign(f"tl.{function}(tl.where({self._get_lanes(size)} < {size}, {x}, {identity}), 1)[:, None]")

    def _normalize(self, node: ir.Norm, features: np.ndarray) -> str:
        size = node.group_size
        epsilon, is_centered, weight, offset, bias = node.parameters
        runs = self._evaluate_runs(node, node.outputs[0], _map_used(features, features // size))
        result = self.evaluate_operand(node.input, features)
        if is_centered:
            mean = self._assign(f"{self._reduce('sum', runs, size)} / {size}")
            runs = self._assign(f"{runs} - {mean}")
            result = self._assign(f"{result} - {mean}")
        squares = self._reduce("sum", f"{runs} * {runs}", size)
        result += " * " + self._assign(f"tl.rsqrt({squares} / {size} + {float(epsilon)!r})")
        lanes = _map_used(features, features % size)
        if weight is not None:
            result += f" * ({self._load(self._get_pointer(weight), lanes)} + {float(offset)!r})"
        if bias is not None:
            result += f" + {self._load(self._get_pointer(bias), lanes)}"
        return self._assign(result)

    def _select_top_k(self, node: ir.TopK, value: ir.Value, features: np.ndarray) -> str:
        padded_k = pad_to_power_of_2(node.k)
        ranks = compress_axes(_map_used(features, features % node.k))
        is_in_order = np.array_equal(ranks, np.arange(node.k)[None])
        selection_size = 1 if is_in_order else padded_k * pad_to_power_of_2(ranks.shape[1])
        if selection_size > min(self._max_lanes, 4096):
            raise NotInlinableError(value)
        self.register_count = max(self.register_count, selection_size)
        runs = self._evaluate_runs(node, value, _map_used(features, features // node.k))
        lanes = self._get_lanes(node.group_size)
        pair = self._assign(f"select_top_k({runs}, {lanes}, {node.group_size}, {node.k}, {padded_k})")
        result = self._assign(f"{pair}[{node.outputs.index(value)}]")
        return result if is_in_order else self._assign(f"select_lanes({result}, {self._emit_indices(ranks)})")

    def _check_indices(self, indices: ir.Operand, features: np.ndarray, limit: int) -> str:
        features = compress_axes(features)
        index = self.evaluate_operand(indices, features)
        return self._assign(f"check_index({index}, {limit}, {self._emit_mask(features != UNUSED)}, sources[0])")

    def _gather(self, node: ir.Gather, features: np.ndarray) -> str:
        value, index = node.input
        if value in self._producers:
            raise NotInlinableError(value)
        position = self._check_indices(node.indices, features, index.width)
        if isinstance(value.constant, float):
            return self.evaluate_operand(node.input, features)
        offset = self._look_up(index.array.astype(np.int64), position)
        return self._assign(f"tl.load({self._get_stored_pointer(value)} + zero + {offset}).to(tl.float32)")

    def _scatter(self, node: ir.Scatter, features: np.ndarray) -> str:
        if node.indices.width > _MAX_SCATTER_UPDATES:
            raise ir.UnsupportedGraphError(f"it scatters over {_MAX_SCATTER_UPDATES} features")
        result = self.evaluate_operand(node.input, features)
        positions = self._emit_indices(features)
        for feature in np.arange(node.indices.width).reshape(-1, 1, 1):
            index = self._check_indices(node.indices, feature, node.input.width)
            update = self.evaluate_operand(node.updates, feature)
            result = self._assign(f"tl.where({positions} == {index}, {update}, {result})")
        return result


def generate_tile_function(
    operand: ir.Operand,
    lane_count: int,
    producers: Mapping[ir.Value, ir.Node],
    device: torch.device,
    max_lanes: int = MAX_LANES,
) -> TileFunction:
    """Inline the nodes of `producers`, and load all other values. An axis of the result may have size 1."""
    features = np.arange(operand.width + -operand.width % lane_count).reshape(-1, lane_count)
    builder = _FunctionBuilder(producers, device, max_lanes)
    result = builder.evaluate_operand(operand, np.where(features < operand.width, features, UNUSED))
    statements = (*builder.load_statements, *builder.compute_statements, f"return {result}")
    return TileFunction(
        function=define_function("compute", "sources, row, group", statements),
        sources=tuple(builder.sources),
        lane_count=lane_count,
        register_count=max(builder.register_count, pad_to_power_of_2(lane_count)),
    )
