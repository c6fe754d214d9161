"""Builds a graph from arrays of element codes.

While a module is traced, each element of each tensor has a code: which feature of which `Value` it is, for which of the
probe's tokens. A view, a concatenation or a transpose only rearranges codes, so no such operation needs a rule of its
own. An operation that computes is valid if each result element depends on one token, in the same way for every token.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from hf_lowbit.kernels import ir
from hf_lowbit.kernels.ir import UnsupportedGraphError

PROBE_SEQUENCES = 2
PROBE_TOKENS = 2
PROBE_ROWS = PROBE_SEQUENCES * PROBE_TOKENS
MAX_CONSTANT_WIDTH = 1 << 17  # operations on constants are repeated for every token, so that they are never stale
_MAX_UNROLLED_REDUCTION = 16

# A code is `value number << 32 | token << 28 | feature`.
_TOKEN_SHIFT = 28
_FEATURE_MASK = (1 << _TOKEN_SHIFT) - 1
_ANY_TOKEN = 15  # the element is the same for every token
_ANY_SEQUENCE = 8  # plus the index of a token: the element is the same in every sequence, such as a position
_ROW_TOKENS = np.arange(PROBE_ROWS)[:, None]
_SHARED_TOKENS = _ROW_TOKENS % PROBE_TOKENS + _ANY_SEQUENCE
_TOKEN_STEPS = _ROW_TOKENS << _TOKEN_SHIFT

type Codes = np.ndarray


def _get_tokens(codes: Codes) -> np.ndarray:
    return (codes >> _TOKEN_SHIFT) & _ANY_TOKEN


def has_several_tokens(codes: Codes, axis: int) -> bool:
    """Whether a run along `axis` contains features of different tokens."""
    tokens = _get_tokens(codes)
    return bool(((tokens != tokens.min(axis, keepdims=True)) & (tokens != _ANY_TOKEN)).any())


def _make_mixed_tokens_error() -> UnsupportedGraphError:
    return UnsupportedGraphError("it combines different tokens, or treats them differently")


class Placement(NamedTuple):
    """Where each token's items lie in an array of `shape`. An item is a run along one further axis."""

    shape: tuple[int, ...]
    # [PROBE_ROWS, or PROBE_TOKENS if the sequences share them, items per token] flat indices; None if all tokens do
    order: np.ndarray | None

    @property
    def item_count(self) -> int:
        return math.prod(self.shape) // (1 if self.order is None else len(self.order))


def _find_placement(tokens: np.ndarray) -> Placement:
    is_shared = tokens == _ANY_TOKEN
    if is_shared.all():
        return Placement(shape=tokens.shape, order=None)
    if is_shared.any():  # constants between a token's items, such as padding, belong to that token
        for axis in range(tokens.ndim):
            lowest = tokens.min(axis, keepdims=True)
            if ((tokens == lowest) | (tokens == _ANY_TOKEN)).all():
                tokens = np.broadcast_to(lowest, tokens.shape)
    flat = tokens.astype(np.uint8).ravel()
    order = flat.argsort(kind="stable")
    expected = _ROW_TOKENS if flat[order[0]] < _ANY_SEQUENCE else _SHARED_TOKENS[:PROBE_TOKENS]
    if len(flat) % len(expected) or (flat[order].reshape(len(expected), -1) != expected).any():
        raise _make_mixed_tokens_error()
    return Placement(shape=tokens.shape, order=order.reshape(len(expected), -1))


def drop_repeated_sequences(*arrays: Codes) -> tuple[Codes, ...]:
    """If the first axis only repeats positions for each sequence, return the first sequence of each array."""
    is_repeated = all(x.ndim > 1 and len(x) == PROBE_SEQUENCES and np.array_equal(x[0], x[1]) for x in arrays)
    return tuple(x[:1] for x in arrays) if is_repeated else arrays


class GraphBuilder:
    def __init__(self, device: torch.device) -> None:
        self.graph = ir.Graph(device=device)
        self.dtype = torch.float32  # of the values that are added next
        self._values: list[ir.Value] = []
        self._constants: dict[Any, int] = {}
        self._contiguous_operands: dict[ir.Operand, ir.Operand] = {}

    def _register_value(self, value: ir.Value) -> int:
        self._values.append(value)
        return (len(self._values) - 1) << 32

    def add_input(self, width: int, dtype: torch.dtype) -> Codes:
        """Return the codes [PROBE_SEQUENCES, PROBE_TOKENS, width] of a new input."""
        self.graph.inputs.append(ir.Value(width=width, dtype=dtype))
        codes = self._register_value(self.graph.inputs[-1]) + _TOKEN_STEPS + np.arange(width)
        return codes.reshape(PROBE_SEQUENCES, PROBE_TOKENS, width)

    def add_shared_input(self, dtype: torch.dtype) -> Codes:
        """Return the codes [PROBE_TOKENS] of a new input that is the same in every sequence."""
        return self.add_input(1, dtype)[0, :, 0] + (_ANY_SEQUENCE << _TOKEN_SHIFT)

    def add_number(self, number: float) -> Codes:
        key = repr(float(number))
        if key not in self._constants:
            self._constants[key] = self._register_value(ir.Value(width=1, dtype=torch.float32, constant=float(number)))
        return np.array(self._constants[key] | _ANY_TOKEN << _TOKEN_SHIFT)

    def add_constant(self, flat: Tensor) -> Codes:
        """Return the codes of a contiguous 1-D tensor, which programs read in place."""
        if len(flat) > MAX_CONSTANT_WIDTH:
            raise UnsupportedGraphError(f"it computes with a float tensor of {len(flat)} elements")
        if flat.device != self.graph.device or flat.dtype not in ir.LOADABLE_DTYPES:
            raise UnsupportedGraphError(f"it reads a {flat.dtype} tensor on {flat.device}")
        key = flat.data_ptr(), len(flat), flat.dtype
        if key not in self._constants:
            self._constants[key] = self._register_value(ir.Value(width=len(flat), dtype=flat.dtype, constant=flat))
        return np.arange(len(flat)) + (self._constants[key] | _ANY_TOKEN << _TOKEN_SHIFT)

    def add_node(self, node_type: type[ir.Node], *widths: int, **fields: Any) -> Any:
        outputs = tuple(ir.Value(width=width, dtype=self.dtype) for width in widths)
        self.graph.nodes.append(node_type(outputs=outputs, **fields))
        return self.graph.nodes[-1]

    def place_value(self, value: ir.Value, placement: Placement) -> Codes:
        """Return the codes [*placement.shape, item size] of a value that has one item for each of `placement`."""
        features = self._register_value(value) + np.arange(value.width)
        item_size = value.width // placement.item_count
        if placement.order is None:
            return (features | _ANY_TOKEN << _TOKEN_SHIFT).reshape(*placement.shape, item_size)
        codes = np.empty((placement.order.size, item_size), np.int64)
        tokens = _ROW_TOKENS if len(placement.order) == PROBE_ROWS else _SHARED_TOKENS[:PROBE_TOKENS]
        codes[placement.order.ravel()] = (features + (tokens << _TOKEN_SHIFT)).reshape(-1, item_size)
        return codes.reshape(*placement.shape, item_size)

    def select_operands(self, *arrays: Codes) -> tuple[list[ir.Operand], Placement]:
        """Return each token's features in each of `arrays`, whose shapes differ only in the last axis."""
        tokens = _get_tokens(arrays[0][..., 0])
        for codes in arrays:
            tokens = np.minimum(np.minimum(tokens, _get_tokens(codes[..., 0])), _get_tokens(codes[..., -1]))
        placement = _find_placement(np.asarray(tokens))
        operands = []
        for codes in arrays:
            items = codes.reshape(-1, codes.shape[-1])
            rows = items[None] if placement.order is None else items[placement.order]
            rows = rows.reshape(len(rows), -1)
            operands.append(self._make_operand(rows))
        return operands, placement

    def _make_operand(self, rows: Codes) -> ir.Operand:
        first = rows[0]
        sources = first >> _TOKEN_SHIFT
        is_single_source = bool((sources == sources[0]).all())
        tokens = (sources[:1] if is_single_source else sources) & _ANY_TOKEN
        is_shared = tokens == _ANY_TOKEN
        if len(rows) == 1:
            is_valid = is_shared.all() and len(first) <= MAX_CONSTANT_WIDTH
        else:
            is_by_row = (tokens == 0) & (len(rows) == PROBE_ROWS)
            is_by_token = tokens == _ANY_SEQUENCE
            steps = _ROW_TOKENS * is_by_row + _ROW_TOKENS % PROBE_TOKENS * is_by_token
            is_valid = (is_shared | is_by_row | is_by_token).all() and (
                rows - first == steps[: len(rows)] << _TOKEN_SHIFT
            ).all()
        if not is_valid:
            raise _make_mixed_tokens_error()
        features = first & _FEATURE_MASK
        numbers = sources >> 4
        if is_single_source:
            return ir.Operand(value=self._values[numbers[0]], index=ir.make_index(features))
        positions = [np.flatnonzero(numbers == number) for number in np.unique(numbers)]
        operands = tuple(
            ir.Operand(value=self._values[numbers[part[0]]], index=ir.make_index(features[part])) for part in positions
        )
        node = self.add_node(
            ir.Concatenate, len(first), operands=operands, positions=tuple(map(ir.make_index, positions))
        )
        return node.outputs[0].select_all()

    def make_contiguous(self, operand: ir.Operand, must_be_whole: bool = False) -> ir.Operand:
        """Return `operand`, or a copy of it, in the form that nodes other than row-wise ones take."""
        is_computed = operand.value.constant is None and operand.value not in self.graph.inputs
        if is_computed and (operand.is_whole if must_be_whole else operand.index.is_contiguous):
            return operand
        if operand not in self._contiguous_operands:
            node = self.add_node(ir.Elementwise, operand.width, function="copy", operands=(operand,))
            node.outputs[0].dtype = operand.value.dtype
            self._contiguous_operands[operand] = node.outputs[0].select_all()
        return self._contiguous_operands[operand]

    def select_token_rows(self, codes: Codes) -> ir.Operand:
        """Return the contiguous features of `codes` [sequences, tokens, ...]."""
        if codes.shape[:2] != (PROBE_SEQUENCES, PROBE_TOKENS):
            raise _make_mixed_tokens_error()
        return self.make_contiguous(self._make_operand(codes.reshape(PROBE_ROWS, -1)))

    def place_token_rows(self, value: ir.Value) -> Codes:
        """Return the codes [sequences, tokens, width] of `value`."""
        placement = Placement(shape=(PROBE_SEQUENCES, PROBE_TOKENS), order=np.arange(PROBE_ROWS)[:, None])
        return self.place_value(value, placement)

    def pad_features(self, codes: Codes, width: int) -> Codes:
        """Return `codes` with zeros appended to its last axis, up to `width`."""
        zeros = np.broadcast_to(self.add_number(0.0), (*codes.shape[:-1], width - codes.shape[-1]))
        return np.concatenate([codes, zeros], -1)

    def apply(self, function: str, *arguments: Codes | float) -> Codes:
        """Add an elementwise function of broadcast `arguments`."""
        arrays = np.broadcast_arrays(*(x if isinstance(x, np.ndarray) else self.add_number(x) for x in arguments))
        full_shape = arrays[0].shape
        arrays = drop_repeated_sequences(*arrays)
        shape = arrays[0].shape
        if not shape or any((_get_tokens(x[..., 0]) != _get_tokens(x[..., -1])).any() for x in arrays):
            arrays = tuple(x[..., None] for x in arrays)
        operands, placement = self.select_operands(*arrays)
        node = self.add_node(ir.Elementwise, operands[0].width, function=function, operands=tuple(operands))
        return np.broadcast_to(self.place_value(node.outputs[0], placement).reshape(shape), full_shape)

    def reduce(self, function: str, codes: Codes, axes: Sequence[int]) -> Codes:
        """Add a "sum" or a "max" over `axes`, which remain with size 1."""
        shape = [1 if axis in axes else size for axis, size in enumerate(codes.shape)]
        kept_shape = [size for axis, size in enumerate(codes.shape) if axis not in axes]
        groups = np.moveaxis(codes, axes, range(-len(axes), 0)).reshape(*kept_shape, -1)
        group_size = groups.shape[-1]
        if codes.ndim - 1 not in axes and group_size <= _MAX_UNROLLED_REDUCTION:  # such as a sum over experts
            total = groups[..., 0]
            for index in range(1, group_size):
                total = self.apply("add" if function == "sum" else "maximum", total, groups[..., index])
            return total.reshape(shape)
        (operand,), placement = self.select_operands(groups)
        node = self.add_node(ir.Reduce, placement.item_count, function=function, input=operand, group_size=group_size)
        return self.place_value(node.outputs[0], placement).reshape(shape)
