"""The causal convolution, the gated delta rule and Mamba 2's scan. Each updates its state in place."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .. import ir
from . import ptx
from .attention import TRITON_DTYPES
from .launch import launch_kernel
from .specialization import DeviceProperties

_BLOCK_CHANNELS = 128
_STATE_TILE_ELEMENTS = 1024  # for one warp


class State(NamedTuple):
    record: Tensor  # int64 on the device. The first word is the state's address
    dtype: torch.dtype


@triton.jit
def _load_history(x, x_stride, state, token, channel, mask, SIZE: tl.constexpr):
    """Load the inputs at `token`. Those before token 0 are in `state`, or else zeros."""
    values = tl.load(x + token.to(tl.int64) * x_stride + channel, mask & (token >= 0), 0.0).to(tl.float32)
    if state is not None:
        values += tl.load(state + channel * SIZE + SIZE + token, mask & (token < 0), 0.0).to(tl.float32)
    return values


@triton.jit(do_not_specialize=["token_count"])
def convolution_kernel(
    x, x_stride, weight, bias, state_record, output, token_count,
    CHANNEL_COUNT: tl.constexpr, SIZE: tl.constexpr, APPLIES_SILU: tl.constexpr, STATE_DTYPE: tl.constexpr,
    BLOCK_T: tl.constexpr, BLOCK_C: tl.constexpr, USE_PDL: tl.constexpr,
):  # fmt: skip
    """BLOCK_T is at least SIZE, so only the programs of a sequence's first tokens access its state."""
    block_count = tl.cdiv(token_count, BLOCK_T)
    sequence = (tl.program_id(0) // block_count).to(tl.int64)
    block = tl.program_id(0) % block_count
    offset = tl.arange(0, BLOCK_T)[:, None]
    token = block * BLOCK_T + offset
    channel = tl.program_id(1) * BLOCK_C + tl.arange(0, BLOCK_C)[None, :]
    is_channel = channel < CHANNEL_COUNT
    mask = (token < token_count) & is_channel
    x += sequence * token_count * x_stride
    state = None
    if state_record is not None:
        state = tl.load(state_record).to(tl.pointer_type(STATE_DTYPE)) + sequence * CHANNEL_COUNT * SIZE
    ptx.wait_for_grid_dependency(USE_PDL, launch_early=True)

    y = tl.zeros((BLOCK_T, BLOCK_C), tl.float32)
    for tap in tl.static_range(SIZE):
        inputs = _load_history(x, x_stride, state, token + (tap + 1 - SIZE), channel, mask, SIZE)
        y += inputs * tl.load(weight + channel * SIZE + tap, is_channel, 0.0).to(tl.float32)
    if bias is not None:
        y += tl.load(bias + channel, is_channel, 0.0).to(tl.float32)
    if APPLIES_SILU:
        y *= tl.sigmoid(y)
    tl.store(output + (sequence * token_count + token) * CHANNEL_COUNT + channel, y, mask)
    if state_record is not None:
        state_mask = (token < SIZE) & is_channel
        last_inputs = _load_history(x, x_stride, state, token_count - SIZE + offset, channel, state_mask, SIZE)
        tl.debug_barrier()
        tl.store(state + channel * SIZE + offset, last_inputs, state_mask)


@triton.jit(do_not_specialize=["token_count"])
def linear_recurrence_kernel(
    queries, query_stride, keys, key_stride, values, value_stride, log_decay, decay_stride, beta, beta_stride,
    state_record, output, token_count,
    HEAD_COUNT: tl.constexpr, GROUP_SIZE: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    NORMALIZES_KEYS: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_V: tl.constexpr, USE_PDL: tl.constexpr,
):  # fmt: skip
    """The delta rule, or the selective scan if `beta` is None.

    A program keeps the state of BLOCK_V value features of one head in registers, and iterates over the tokens.
    """
    sequence = (tl.program_id(0) // HEAD_COUNT).to(tl.int64)
    head = tl.program_id(0) % HEAD_COUNT
    key_dim = tl.arange(0, BLOCK_K)[:, None]
    value_dim = tl.program_id(1) * BLOCK_V + tl.arange(0, BLOCK_V)[None, :]
    key_mask = key_dim < KEY_DIM
    value_mask = value_dim < VALUE_DIM
    key_offset = head // GROUP_SIZE * KEY_DIM + key_dim
    value_offset = head * VALUE_DIM + value_dim
    ptx.wait_for_grid_dependency(USE_PDL, launch_early=True)
    state = tl.zeros((BLOCK_K, BLOCK_V), tl.float32)
    if state_record is not None:
        head_state = tl.load(state_record).to(tl.pointer_type(tl.float32))
        head_state += (sequence * HEAD_COUNT + head) * KEY_DIM * VALUE_DIM
        if beta is None:
            addresses = head_state + value_dim * KEY_DIM + key_dim
        else:
            addresses = head_state + key_dim * VALUE_DIM + value_dim
        state = tl.load(addresses, key_mask & value_mask, 0.0)

    for token in tl.range(token_count, num_stages=3):
        row = sequence * token_count + token
        query = tl.load(queries + row * query_stride + key_offset, key_mask, 0.0).to(tl.float32)
        key = tl.load(keys + row * key_stride + key_offset, key_mask, 0.0).to(tl.float32)
        value = tl.load(values + row * value_stride + value_offset, value_mask, 0.0).to(tl.float32)
        state *= tl.exp(tl.load(log_decay + row * decay_stride + head).to(tl.float32))
        if NORMALIZES_KEYS:
            query *= tl.rsqrt(tl.sum(query * query, 0) + 1e-6)[None, :]
            key *= tl.rsqrt(tl.sum(key * key, 0) + 1e-6)[None, :]
        if beta is not None:
            query *= KEY_DIM**-0.5
            value -= tl.sum(key * state, 0)[None, :]
            value *= tl.load(beta + row * beta_stride + head).to(tl.float32)
        state += key * value
        tl.store(output + row * HEAD_COUNT * VALUE_DIM + value_offset, tl.sum(query * state, 0)[None, :], value_mask)
    if state_record is not None:
        tl.store(addresses, state, key_mask & value_mask)


def _launch_convolution(
    node: ir.CausalConvolution, x: Tensor, state: State | None, output: Tensor, token_count: int, gpu: DeviceProperties
) -> None:
    channel_count, _, size = node.weight.shape
    block_tokens = max(triton.next_power_of_2(size), 1 if token_count <= size else 16)
    block_count = len(x) // token_count * -(-token_count // block_tokens)
    launch_kernel(
        convolution_kernel, (block_count, -(-channel_count // _BLOCK_CHANNELS)),
        x, x.stride(0), node.weight, node.bias, state and state.record, output, token_count,
        CHANNEL_COUNT=channel_count, SIZE=size, APPLIES_SILU=node.applies_silu,
        STATE_DTYPE=TRITON_DTYPES[state.dtype if state else output.dtype],
        BLOCK_T=block_tokens, BLOCK_C=_BLOCK_CHANNELS, USE_PDL=gpu.is_hopper,
    )  # fmt: skip


def launch_recurrence(
    node: ir.RecurrentNode,
    operands: list[Tensor],
    state: State | None,
    output: Tensor,
    token_count: int,
    gpu: DeviceProperties,
) -> None:
    """`operands` are the rows of `node.list_operands()`, with any row stride. `output` is contiguous."""
    if isinstance(node, ir.CausalConvolution):
        _launch_convolution(node, operands[0], state, output, token_count, gpu)
        return
    beta = None
    if isinstance(node, ir.DeltaRule):
        queries, keys, values, log_decay, beta = operands
        key_head_count = node.key_head_count
    else:
        assert isinstance(node, ir.SelectiveScan)
        values, log_decay, keys, queries = operands
        key_head_count = node.group_count
    head_count = log_decay.shape[1]
    key_dim = keys.shape[1] // key_head_count
    value_dim = values.shape[1] // head_count
    block_keys = triton.next_power_of_2(key_dim)
    block_values = min(triton.next_power_of_2(value_dim), max(1, _STATE_TILE_ELEMENTS // block_keys))
    launch_kernel(
        linear_recurrence_kernel, (len(output) // token_count * head_count, -(-value_dim // block_values)),
        queries, queries.stride(0), keys, keys.stride(0), values, values.stride(0), log_decay, log_decay.stride(0),
        beta, 0 if beta is None else beta.stride(0), state and state.record, output, token_count,
        HEAD_COUNT=head_count, GROUP_SIZE=head_count // key_head_count, KEY_DIM=key_dim, VALUE_DIM=value_dim,
        NORMALIZES_KEYS=isinstance(node, ir.DeltaRule) and node.normalizes_keys,
        BLOCK_K=block_keys, BLOCK_V=block_values, USE_PDL=gpu.is_hopper, num_warps=1,
    )  # fmt: skip
