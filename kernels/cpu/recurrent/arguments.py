"""The argument structs and scratch sizes of the recurrent kernels.

Activations are fp32 rows, with strides in bytes. `state` is that of the whole batch, or 0 for a state that starts as
zeros and is discarded.
"""

from typing import NamedTuple

from hf_lowbit.kernels.cpu.structs import align_size

DELTA_RULE_TILE_TOKENS = 16  # tokens whose queries and keys are normalized at a time


class ConvolutionArguments(NamedTuple):
    x: int
    x_stride: int
    out: int
    out_stride: int
    channel_count: int
    weight: int  # [channels, kernel_size]
    weight_dtype: int
    bias: int  # or 0
    bias_dtype: int
    applies_silu: int
    state: int  # [sequences, channels, kernel_size]: the last inputs, oldest first
    state_dtype: int


class DeltaRuleArguments(NamedTuple):
    queries: int
    queries_stride: int
    keys: int
    keys_stride: int
    values: int
    values_stride: int
    log_decay: int
    log_decay_stride: int
    beta: int
    beta_stride: int
    out: int
    out_stride: int
    key_head_count: int
    value_head_count: int
    normalizes_keys: int
    state: int  # fp32 [sequences, value_head_count, key_size, value_size]
    scratch: int
    thread_bytes: int


class SelectiveScanArguments(NamedTuple):
    x: int
    x_stride: int
    log_decay: int
    log_decay_stride: int
    keys: int
    keys_stride: int
    queries: int
    queries_stride: int
    out: int
    out_stride: int
    head_count: int
    group_count: int
    state: int  # fp32 [sequences, head_count, head_size, state_size]
    scratch: int
    thread_bytes: int


def get_delta_rule_token_bytes(key_size: int) -> int:
    """Return the size of one prepared token: its query, its key, and a vector each for its decay and its beta."""
    return 2 * align_size(4 * key_size) + 128


def get_delta_rule_thread_bytes(key_size: int, value_size: int) -> int:
    """Scratch holds a tile of prepared tokens, the next token, and one head's state with one additional row."""
    tile_bytes = (DELTA_RULE_TILE_TOKENS + 1) * get_delta_rule_token_bytes(key_size)
    return tile_bytes + (key_size + 1) * align_size(4 * value_size)


def get_selective_scan_thread_bytes(head_size: int, state_size: int) -> int:
    """Scratch holds 16 rows of a head's state, transposed, for any `head_size`."""
    return 16 * align_size(4 * state_size)
