"""The argument structs of the attention kernels."""

from typing import NamedTuple

KEY_BLOCK = 64  # keys processed at a time; a KV cache must have this many readable rows after its last
UNLIMITED = 1 << 30  # a distance between tokens


class CacheAppendArguments(NamedTuple):
    cache: int  # address of a `KvCacheDescriptor`
    is_scratch: int  # the cache contains only this chunk
    keys: int
    keys_stride: int
    values: int
    values_stride: int
    kv_head_count: int


class KeyMask(NamedTuple):
    address: int  # int64 [sequences, keys], or 0
    stride: int


class ScoreTerm(NamedTuple):
    """A mask or a bias [sequences, heads, queries, keys]. Strides are in bytes."""

    address: int
    dtype: int
    sequence_stride: int
    head_stride: int
    query_stride: int


class AttentionArguments(NamedTuple):
    """A key is visible if `-lookahead <= query's row - key's row < window`."""

    cache: int
    is_scratch: int
    has_new_keys: int  # this call's tokens were appended to the cache
    queries: int
    queries_stride: int
    out: int
    out_stride: int
    query_count: int  # the queries are the last tokens of each sequence in the chunk
    head_count: int
    kv_head_count: int
    window: int
    lookahead: int
    scaling: float
    softcap: float
    sinks: int  # or 0
    sinks_dtype: int
    key_mask: int  # address of a `KeyMask`, or 0
    first_term: int  # address of a `ScoreTerm`, or 0
    second_term: int
    scratch: int  # private


def get_attention_thread_bytes(head_dim: int) -> int:
    """Return the scratch size for 64 queries and outputs, one block of keys or values, and their scores."""
    return 4 * (3 * 64 * head_dim + (KEY_BLOCK + 8) * 64)
