"""The Triton functions that generated code calls, and the compilation of that code."""

import hashlib
import linecache
from functools import cache
from typing import Any

import triton
import triton.language as tl

from .. import ptx
from ..rowwise import compute_tanh

EXPRESSIONS = {
    "copy": "{0}",
    "neg": "{0} * -1.0",
    "abs": "tl.abs({0})",
    "square": "{0} * {0}",
    **{name: f"tl.{name}({{0}})" for name in ("sqrt", "rsqrt", "exp", "log", "sin", "cos", "floor", "sigmoid")},
    "tanh": "compute_tanh({0})",
    "silu": "{0} * tl.sigmoid({0})",
    "gelu": "0.5 * {0} * (1.0 + tl.erf({0} * 0.7071067811865476))",
    "gelu_tanh": "{0} * tl.sigmoid(1.5957691216057308 * ({0} + 0.044715 * {0} * {0} * {0}))",
    "softplus": "compute_softplus({0})",
    "round_to_bf16": "round_to_bf16({0})",
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "mul": "{0} * {1}",
    "div": "divide_exactly({0}, {1})",
    "maximum": "tl.maximum({0}, {1}, tl.PropagateNan.ALL)",
    "minimum": "tl.minimum({0}, {1}, tl.PropagateNan.ALL)",
    "lt": "tl.where({0} < {1}, 1.0, 0.0)",
    "le": "tl.where({0} <= {1}, 1.0, 0.0)",
    "eq": "tl.where({0} == {1}, 1.0, 0.0)",
    "where": "tl.where({0} == 0.0, {2}, {1})",
}


@triton.jit
def compute_softplus(x):
    decayed = tl.exp(-tl.abs(x))
    series = decayed * (1.0 - decayed * (0.5 - decayed / 3.0))
    return tl.where(x > 0.0, x, 0.0) + tl.where(decayed < 0.01, series, tl.log(1.0 + decayed))


@triton.jit
def round_to_bf16(x):
    bits = x.to(tl.int32, bitcast=True)
    return tl.where(x == x, ((bits + 0x7FFF + (bits >> 16 & 1)) & -0x10000).to(tl.float32, bitcast=True), x)


@triton.jit
def divide_exactly(x, y):
    """Triton's `/` is approximate, so the floor of a quotient of integers could be one too small."""
    x, y = tl.broadcast(x, y)
    return tl.div_rn(x, y)


@triton.jit
def check_index(index, limit, mask, status):
    """Return `index` as an integer, or 0 if it is out of range. In that case, and if `mask`, clear `status`."""
    is_valid = (index >= 0.0) & (index < limit)
    is_error = mask & (is_valid == 0)
    zeros = tl.zeros(is_error.shape, tl.int64)
    tl.store(status + zeros, zeros, is_error)
    return tl.where(is_valid, index, 0.0).to(tl.int64)


@triton.jit
def _flip_negative(bits):
    """Map between the bits of floats and integers that have the same order."""
    return bits ^ (bits >> 31 & 0x7FFFFFFF)


@triton.jit
def select_top_k(x, lane, SIZE: tl.constexpr, K: tl.constexpr, PADDED_K: tl.constexpr):
    """Return the K largest of each row's first SIZE values, and their lanes. The lower lane wins a tie."""
    bits = tl.where(x == x, x.to(tl.int32, bitcast=True), 0x7FC00000)  # as in torch, NaN is the largest
    excluded = tl.full((1, 1), -0x7FFFFFFF, tl.int64) << 32
    keys = tl.where(lane < SIZE, (_flip_negative(bits).to(tl.int64) << 32) + (SIZE - lane), excluded)
    rank = tl.arange(0, PADDED_K)[None, :]
    selected = tl.zeros((keys.shape[0], PADDED_K), tl.int64)
    for index in range(K):
        largest = tl.max(keys, 1)[:, None]
        selected = tl.where(rank == index, largest, selected)
        keys = tl.where(keys == largest, excluded, keys)
    values = _flip_negative((selected >> 32).to(tl.int32)).to(tl.float32, bitcast=True)
    return values, (SIZE - selected.to(tl.int32)).to(tl.float32)


@triton.jit
def select_lanes(x, lane):
    """Return `x[i, lane[i, j]]`, for an `x` with few lanes."""
    is_selected = lane[:, :, None] == tl.arange(0, x.shape[1])[None, None, :]
    return tl.sum(tl.where(is_selected, x[:, None, :], 0.0), 2)


@triton.jit
def store_tile(
    output, sources, row, block, COMPUTE: tl.constexpr,
    WIDTH: tl.constexpr, LANE_COUNT: tl.constexpr, PADDED_LANES: tl.constexpr, BLOCK_GROUPS: tl.constexpr,
):  # fmt: skip
    """Compute and store BLOCK_GROUPS runs of LANE_COUNT features of one row. In fp16, finite values saturate."""
    group = block * BLOCK_GROUPS + tl.arange(0, BLOCK_GROUPS)[:, None]
    lane = tl.arange(0, PADDED_LANES)[None, :]
    feature = group * LANE_COUNT + lane
    values = COMPUTE(sources, row, tl.minimum(group, (WIDTH - 1) // LANE_COUNT))
    if output.dtype.element_ty == tl.float16:
        is_overflow = (tl.abs(values) > 65504.0) & (tl.abs(values) < float("inf"))
        values = tl.where(is_overflow, tl.where(values < 0.0, -65504.0, 65504.0), values)
    values = tl.broadcast_to(values, feature.shape)
    tl.store(output + row * WIDTH + feature, values, (lane < LANE_COUNT) & (feature < WIDTH))


_NAMESPACE = {
    "__name__": __name__,
    "tl": tl,
    "wait_for_grid_dependency": ptx.wait_for_grid_dependency,
    "compute_tanh": compute_tanh,
    "compute_softplus": compute_softplus,
    "round_to_bf16": round_to_bf16,
    "divide_exactly": divide_exactly,
    "check_index": check_index,
    "select_top_k": select_top_k,
    "select_lanes": select_lanes,
    "store_tile": store_tile,
}


@cache
def define_function(prefix: str, parameters: str, statements: tuple[str, ...], callees: tuple[Any, ...] = ()) -> Any:
    """Return a Triton function. Equal code gives the same function, so that Triton compiles it once."""
    definition = f"({parameters}):\n" + "".join(f"    {statement}\n" for statement in statements)
    name = f"{prefix}_{hashlib.sha256(definition.encode()).hexdigest()[:16]}"  # Triton links functions by name
    source = f"def {name}{definition}"
    file_name = f"hf_lowbit_generated/{name}.py"
    linecache.cache[file_name] = (len(source), None, source.splitlines(True), file_name)  # Triton reads the source
    namespace = _NAMESPACE | {get_function_name(callee): callee for callee in callees}
    exec(compile(source, file_name, "exec"), namespace)
    return triton.jit(namespace[name])


def get_function_name(function: Any) -> str:
    return function.fn.__name__
