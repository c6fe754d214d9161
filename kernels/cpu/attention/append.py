"""Appends keys and values to a KV cache."""

from collections.abc import Callable

from ...ir import KvCacheDescriptor
from ..compiler.scalar_intrinsics import make_struct_loader
from ..compiler.vector_intrinsics import get_item_size, load, store_as
from ..parallel.synchronization import get_thread_range
from ..program.addressing import load_call_state, resolve_address
from .arguments import CacheAppendArguments

_load_arguments = make_struct_loader(CacheAppendArguments)
_load_kv_cache = make_struct_loader(KvCacheDescriptor)


def make_append_kernel(head_dim: int, dtype: int) -> Callable[..., None]:
    def append_kv(arguments_address: int, worker: int, call_address: int) -> None:
        arguments = _load_arguments(arguments_address)
        call = load_call_state(call_address)
        cache = _load_kv_cache(arguments.cache)
        item_size = get_item_size(dtype)
        first_sequence = 0 if arguments.is_scratch else call.first_sequence
        first_row = 0 if arguments.is_scratch else cache.stop + call.first_token
        keys = resolve_address(arguments.keys, call, worker)
        values = resolve_address(arguments.values, call, worker)
        # A thread appends to the heads that it reads in a decoding step.
        start, stop = get_thread_range(worker, call.sequence_count * arguments.kv_head_count * call.token_count)
        for index in range(start, stop):
            token = index % call.token_count
            head = index // call.token_count % arguments.kv_head_count
            sequence = index // call.token_count // arguments.kv_head_count
            row = sequence * call.token_count + token
            cache_row = ((first_sequence + sequence) * arguments.kv_head_count + head) * cache.capacity
            offset = (cache_row + first_row + token) * head_dim * item_size
            for dim in range(0, head_dim, 16):
                source_offset = 4 * (head * head_dim + dim)
                key = load(keys + row * arguments.keys_stride + source_offset)
                value = load(values + row * arguments.values_stride + source_offset)
                store_as(dtype, cache.keys + offset + item_size * dim, 16, key)
                store_as(dtype, cache.values + offset + item_size * dim, 16, value)

    return append_kv
