"""The intermediate representation of a traced module, which each backend runs.

A `Value` has one row of `width` numbers for each token. Booleans and integers below 2**24 are numbers too. Only
`CacheAppend`, `Attention` and the recurrent nodes relate different tokens of a sequence.
"""

from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hf_lowbit.formats import BlockedWeight

UNARY_FUNCTIONS = (
    *("neg", "abs", "square", "sqrt", "rsqrt", "exp", "log", "sin", "cos", "tanh", "floor"),
    *("sigmoid", "silu", "gelu", "gelu_tanh", "softplus", "round_to_bf16"),
)
BINARY_FUNCTIONS = ("add", "sub", "mul", "div", "maximum", "minimum", "lt", "le", "eq")  # comparisons return 0 or 1
FUNCTIONS = ("copy", *UNARY_FUNCTIONS, *BINARY_FUNCTIONS, "where")  # where(condition, x, y)
FLOAT_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
LOADABLE_DTYPES = (*FLOAT_DTYPES, torch.bool, torch.int32, torch.int64)  # of inputs and constants
MAX_INTEGER = 1 << 24  # that a value represents exactly
MAX_PROJECTIONS = 8  # of one `Matmul`


class UnsupportedGraphError(Exception):
    """A module cannot be traced, or a backend cannot run its graph. The message is the reason, for `report`."""


class Strides(NamedTuple):
    """Element `i` of run `r` is at `offset + r * run_stride + i * step`."""

    offset: int
    run_stride: int
    step: int  # 0 or 1


class Index:
    """A vector of feature indices. `make_index` interns them, so that equal ones are usually identical."""

    def __init__(self, array: np.ndarray) -> None:
        self.array = array
        self.width = len(array)
        steps = np.diff(array)
        step = int(steps[0]) if len(steps) else 1
        breaks = np.flatnonzero(steps != step) if step in (0, 1) else [0]
        self.run_length = int(breaks[0]) + 1 if len(breaks) else self.width  # of the first run with a step of 0 or 1
        self.offset = int(array[0])
        self.is_contiguous = self.run_length == self.width and step == 1
        self._strides: dict[int, Strides | None] = {}

    def find_strides(self, run_length: int) -> Strides | None:
        """Return the strides of these indices as equally spaced runs of `run_length`, or None if they are not."""
        if run_length not in self._strides:
            self._strides[run_length] = None
            if self.width % run_length == 0:
                runs = self.array.reshape(-1, run_length)
                step = int(runs[0, 1]) - self.offset if run_length > 1 else 1
                run_stride = int(runs[1, 0]) - self.offset if len(runs) > 1 else 0
                expected = self.offset + np.arange(len(runs))[:, None] * run_stride + np.arange(run_length) * step
                if step in (0, 1) and np.array_equal(runs, expected):
                    self._strides[run_length] = Strides(offset=self.offset, run_stride=run_stride, step=step)
        return self._strides[run_length]


@lru_cache(maxsize=512)
def _intern_index(data: bytes) -> Index:
    return Index(np.frombuffer(data, dtype=np.int32))


def make_index(array: np.ndarray) -> Index:
    return _intern_index(array.astype(np.int32, copy=False).tobytes())


@lru_cache(maxsize=512)
def make_range_index(width: int, offset: int = 0) -> Index:
    return make_index(np.arange(offset, offset + width))


@dataclass(eq=False)
class Value:
    width: int
    dtype: torch.dtype  # in eager execution. A backend may compute with more precision
    # A constant, the same for every token: a contiguous 1-D tensor that is read in place, or a number.
    constant: Tensor | float | None = None

    def select_all(self) -> "Operand":
        return Operand(value=self, index=make_range_index(self.width))


class Operand(NamedTuple):
    """`value[:, index]`. Outside row-wise nodes, `index` is contiguous and `value` is no constant and no input."""

    value: Value
    index: Index  # type: ignore[assignment]

    @property
    def width(self) -> int:
        return self.index.width

    @property
    def is_whole(self) -> bool:
        return self.index.is_contiguous and self.index.width == self.value.width


@dataclass(eq=False, kw_only=True)
class Node:
    outputs: tuple[Value, ...]

    def list_operands(self) -> list[Operand]:
        """Return the fields that are operands, in order, followed by `operands`."""
        attributes = vars(self)
        return [*(value for value in attributes.values() if type(value) is Operand), *attributes.get("operands", ())]


@dataclass(eq=False, kw_only=True)
class RowwiseNode(Node):
    """Cheap work on one token at a time. Backends run consecutive ones as one kernel."""


@dataclass(eq=False, kw_only=True)
class Elementwise(RowwiseNode):
    function: str  # one of FUNCTIONS
    operands: tuple[Operand, ...]


@dataclass(eq=False, kw_only=True)
class Concatenate(RowwiseNode):
    """`output[:, positions[i]] = operands[i]`. Together the positions cover the output once."""

    operands: tuple[Operand, ...]
    positions: tuple[Index, ...]


@dataclass(eq=False, kw_only=True)
class Reduce(RowwiseNode):
    """Reduces each run of `group_size` features."""

    function: str  # "sum" or "max"
    input: Operand
    group_size: int


class NormParameters(NamedTuple):
    """`x / sqrt(mean(x**2) + epsilon) * (weight + offset) + bias`, where x is first centered if `is_centered`."""

    epsilon: float
    is_centered: bool = False
    weight: Tensor | None = None
    offset: float = 0.0
    bias: Tensor | None = None


@dataclass(eq=False, kw_only=True)
class Norm(RowwiseNode):
    """Normalizes each run of `group_size` features."""

    input: Operand
    group_size: int
    parameters: NormParameters


@dataclass(eq=False, kw_only=True)
class TopK(RowwiseNode):
    """The outputs are the `k` largest features of each run of `group_size`, in order, and their indices in the run."""

    input: Operand
    group_size: int
    k: int


@dataclass(eq=False, kw_only=True)
class Gather(RowwiseNode):
    """`output[:, i] = input[:, indices[:, i]]`."""

    input: Operand
    indices: Operand


@dataclass(eq=False, kw_only=True)
class Scatter(RowwiseNode):
    """The output is `input`, with `output[:, indices[:, i]] = updates[:, i]`."""

    input: Operand
    indices: Operand
    updates: Operand


@dataclass(eq=False, kw_only=True)
class DenseLookup(RowwiseNode):
    """The rows of the contiguous float `table` at each of a token's `indices`, concatenated."""

    indices: Operand
    table: Tensor


@dataclass(eq=False, kw_only=True)
class Lookup(Node):
    """The rows of `table` at each of a token's `indices`, concatenated."""

    indices: Operand
    table: BlockedWeight


class Projection(NamedTuple):
    weight: BlockedWeight
    bias: Tensor | None
    rows: range  # the outputs that are computed. It starts at a multiple of TILE


@dataclass(eq=False, kw_only=True)
class Matmul(Node):
    """Multiplies `norm(input)` by quantized weights. There is one output for each projection.

    With `gate`, there are two projections and one output, `gate(first) * second`. With `residual`, there is one
    projection, and `residual` is added to it. With `expert_indices`, k for each token, the weights are stacks; the
    input has one or k vectors for each token, and each output has k.
    """

    input: Operand
    projections: tuple[Projection, ...]
    norm: NormParameters | None = None
    gate: str | None = None  # "silu" or "gelu_tanh"
    residual: Operand | None = None
    expert_indices: Operand | None = None

    @property
    def has_input_per_expert(self) -> bool:
        return self.input.width > self.projections[0].weight.layout.columns


@dataclass(eq=False, kw_only=True)
class DenseMatmul(Node):
    """`input @ weight.T`, for a contiguous float `weight`: an adapter, a router or a layer that is not quantized."""

    input: Operand
    weight: Tensor


@dataclass(eq=False)
class KvSlot:
    """Keys and values [sequences, head_count, tokens, head_dim] of `dtype`."""

    head_count: int
    head_dim: int  # a multiple of 16
    dtype: torch.dtype
    cache_index: int | None = None  # into `Call.caches`. If None, they exist only during the call


@dataclass(eq=False, kw_only=True)
class CacheAppend(Node):
    """Appends to `slot`. Its output has no features: it only orders the `Attention` nodes that read the slot."""

    keys: Operand
    values: Operand
    slot: KvSlot


@dataclass(eq=False, kw_only=True)
class Attention(Node):
    """Softmax attention over `slot`. The queries are those of the slot's last tokens, unless `append` is None."""

    queries: Operand
    slot: KvSlot
    append: Operand | None  # the output of the slot's `CacheAppend`. None for cross-attention to cached states
    scaling: float
    is_causal: bool
    window: int = 0  # if not 0, only keys at a distance below it are visible
    softcap: float = 0.0
    sinks: Tensor | None = None  # [heads]: one more logit in each softmax, with no value
    key_mask: int | None = None  # into `Call.key_masks`
    score_terms: tuple[int, ...] = ()  # into `Call.score_terms`; at most two


@dataclass(eq=False, kw_only=True)
class RecurrentNode(Node):
    """Carries a state from token to token, and updates it in place."""

    state_index: int | None = None  # into `Call.states`. If None, the state starts as zeros and is discarded


@dataclass(eq=False, kw_only=True)
class CausalConvolution(RecurrentNode):
    """Depthwise. The state is the last inputs, [sequences, channels, kernel size], in the dtype of the output."""

    input: Operand
    weight: Tensor  # contiguous [channels, 1, kernel size]
    bias: Tensor | None
    applies_silu: bool


@dataclass(eq=False, kw_only=True)
class DeltaRule(RecurrentNode):
    """The gated delta rule. The state S is fp32 [sequences, value heads, key size, value size].

    `S *= exp(log_decay)`, then `S += outer(key, beta * (value - key @ S))`, and the output is
    `query @ S / sqrt(key size)`. Consecutive value heads share a key head.
    """

    queries: Operand
    keys: Operand
    values: Operand
    log_decay: Operand  # one for each value head
    beta: Operand
    key_head_count: int
    normalizes_keys: bool  # queries and keys are first multiplied by `rsqrt(sum(x**2) + 1e-6)`


@dataclass(eq=False, kw_only=True)
class SelectiveScan(RecurrentNode):
    """Mamba 2's recurrence. The state S is fp32 [sequences, heads, head size, state size].

    `S = S * exp(log_decay) + outer(input, keys)`, and the output is `S @ queries`. Consecutive heads share a group.
    """

    input: Operand
    log_decay: Operand  # one for each head
    keys: Operand  # B
    queries: Operand  # C
    group_count: int


@dataclass(eq=False)
class Graph:
    """`nodes` are in an order of execution. Only row-wise nodes read `inputs`. Each output is a node's whole output."""

    device: torch.device
    inputs: list[Value] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)
    outputs: list[Value] = field(default_factory=list)

    @property
    def is_chunkable(self) -> bool:
        """Whether consecutive ranges of a sequence's tokens can run one after another."""
        for node in self.nodes:
            if isinstance(node, RecurrentNode) and node.state_index is None:
                return False
            is_self_attention = isinstance(node, Attention) and node.append is not None
            if is_self_attention and (node.slot.cache_index is None or not node.is_causal):  # type: ignore[attr-defined]
                return False
        return True

    def find_all_token_nodes(self) -> set[Node]:
        """Return the nodes that must see every token if only each sequence's last outputs are needed."""
        needed_values: set[Value] = set()
        needed_nodes: set[Node] = set()
        for node in reversed(self.nodes):
            if isinstance(node, CacheAppend | RecurrentNode) or not needed_values.isdisjoint(node.outputs):
                needed_nodes.add(node)
                needed_values.update(operand.value for operand in node.list_operands())
        return needed_nodes


class KvCacheDescriptor(NamedTuple):
    """The addresses of one layer's keys and values, each [sequences, heads, capacity, head size]."""

    keys: int
    values: int  # equal to `keys` if the slot's `CacheAppend` has one operand for both
    capacity: int
    start: int  # the rows that are visible before this call. A score term's first column is row `start`
    stop: int
    dropped: int  # a row's index in a key mask, minus its index here


class Call(NamedTuple):
    """The arguments of one run of a graph. The caller has validated them, and keeps them alive."""

    sequence_count: int
    token_count: int
    inputs: list[Tensor]  # [sequences or 1, tokens, width], with contiguous features
    caches: list[KvCacheDescriptor]  # each has capacity for the new tokens
    states: list[Tensor]  # contiguous
    key_masks: list[Tensor | None]  # contiguous int64 [sequences, keys]; 0 hides a key
    # [sequences or 1, heads or 1, tokens, keys], with contiguous keys. A float is added to the score; False hides it.
    score_terms: list[Tensor]
    last_only: bool  # the outputs are [sequences, 1, width] instead of [sequences, tokens, width]
