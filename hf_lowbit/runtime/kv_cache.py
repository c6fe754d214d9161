"""Subclasses of Transformers' dynamic cache layers that have spare capacity, so that kernels append in place."""

import copy
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer, LinearAttentionAndFullAttentionLayer

from hf_lowbit.kernels.cpu.attention.arguments import KEY_BLOCK
from hf_lowbit.kernels.ir import KvCacheDescriptor

_HEADROOM = 256  # tokens, at most half the length; a longer cache gets a quarter of its length
_BUFFER_ATTRIBUTES = ("buffer", "plain_states", "start", "stop", "capacity", "signature", "is_exposed")


class KvLayout(NamedTuple):
    """Where a head's key and value are in the buffer's rows, which are padded with zeros to `head_dim`."""

    key_dim: int
    value_dim: int
    is_latent: bool  # one row contains both, a latent and its RoPE key. The kernels read it as key and as value

    @property
    def head_dim(self) -> int:
        size = self.key_dim + self.value_dim if self.is_latent else max(self.key_dim, self.value_dim)
        return -(-size // 16) * 16

    def split_buffer(self, buffer: Tensor) -> tuple[Tensor, Tensor]:
        first_value = self.key_dim * self.is_latent
        return buffer[0, ..., : self.key_dim], buffer[-1, ..., first_value : first_value + self.value_dim]


class CacheSignature(NamedTuple):
    sequence_count: int
    head_count: int
    layout: KvLayout
    dtype: torch.dtype
    device: torch.device


def _define_states(index: int) -> property:
    """`keys` or `values`: a view of the buffer. Once either is assigned to, both are plain tensors again."""

    def get_states(self: "PreallocatedLayer") -> Tensor | None:
        if self.buffer is None:
            return self.plain_states[index]
        self.is_exposed = True
        return self._get_buffer_views()[index]

    def set_states(self: "PreallocatedLayer", states: Tensor | None) -> None:
        self.plain_states = (states, self.values) if index == 0 else (self.keys, states)
        self.buffer = None

    return property(get_states, set_states)


def _allocate_buffer(signature: CacheSignature, capacity: int) -> Tensor:
    """Return [keys or values, sequences, heads, capacity, head size], followed by `KEY_BLOCK` readable rows."""
    sequence_count, head_count, layout, dtype, device = signature
    shape = (1 if layout.is_latent else 2, sequence_count, head_count, capacity)
    with torch.inference_mode(False):  # a later call may be outside it
        rows = torch.empty(math.prod(shape) + KEY_BLOCK, layout.head_dim, dtype=dtype, device=device)
        return rows.resize_(*shape, layout.head_dim)  # the storage keeps its size


class PreallocatedLayer(DynamicLayer):
    _layer_type = None  # or it would replace `DynamicLayer` in Transformers' registry
    plain_class: type = DynamicLayer
    buffer: Tensor | None = None
    plain_states: tuple[Tensor | None, Tensor | None] = (None, None)  # the keys and values if there is no buffer
    start = 0
    stop = 0
    capacity = 0
    signature: CacheSignature
    # A view of the buffer was handed out. `DynamicLayer` never writes to such a tensor, so the next token reallocates.
    is_exposed = False
    keys = _define_states(0)
    values = _define_states(1)

    def _get_buffer_views(self) -> tuple[Tensor, Tensor]:
        assert self.buffer is not None
        return self.signature.layout.split_buffer(self.buffer[:, :, :, self.start : self.stop])

    def copy_as_plain(self, memo: dict[int, Any] | None = None) -> Any:
        """Return a layer of Transformers' class with its own keys and values, and no spare capacity."""
        layer: Any = object.__new__(self.plain_class)
        attributes = {name: value for name, value in vars(self).items() if name not in _BUFFER_ATTRIBUTES}
        vars(layer).update(attributes if memo is None else copy.deepcopy(attributes, memo))
        states = self.plain_states if self.buffer is None else self._get_buffer_views()
        layer.keys, layer.values = (None if tensor is None else tensor.clone() for tensor in states)
        return layer

    def __copy__(self) -> Any:
        return self.copy_as_plain()

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return self.copy_as_plain(memo)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        layer = self.copy_as_plain()
        return object.__new__, (type(layer),), vars(layer)

    def accepts_signature(self, signature: CacheSignature) -> bool:
        if self.buffer is not None:
            return self.signature == signature
        keys, values = self.plain_states
        if keys is None or values is None or not keys.numel():
            return True
        if keys.requires_grad or values.requires_grad:  # such as a prefix that is being tuned
            return False
        sequence_count, head_count, layout, dtype, device = signature
        return keys.ndim == 4 and all(
            (states.shape, states.dtype, states.device)
            == ((sequence_count, head_count, keys.shape[2], size), dtype, device)
            for states, size in ((keys, layout.key_dim), (values, layout.value_dim))
        )

    def reserve_tokens(self, token_count: int, past_length: int) -> KvCacheDescriptor:
        """Ensure capacity for `token_count` more tokens, after the `past_length` that the model has seen."""
        is_oversized = self.capacity > 3 * (self.stop - self.start + token_count)  # after a crop, or past a window
        is_unwritable = self.is_exposed or is_oversized or self.stop + token_count > self.capacity
        if self.buffer is None or (token_count and is_unwritable):
            self._reallocate_buffer(token_count)
        assert self.buffer is not None
        keys = self.buffer.data_ptr()
        start = max(self.start, self.stop - self.sliding_window + 1) if self.is_sliding else self.start
        values = keys if self.signature.layout.is_latent else keys + self.buffer.nbytes // 2
        return KvCacheDescriptor(keys, values, self.capacity, start, self.stop, past_length - self.stop)

    def _reallocate_buffer(self, token_count: int) -> None:
        old_states = self.keys, self.values
        length = old_states[0].shape[2] if old_states[0] is not None and old_states[0].numel() else 0
        required = length + token_count
        capacity = required + (max(min(_HEADROOM, required // 2), length // 4) if token_count else 0)
        buffer = _allocate_buffer(self.signature, capacity)
        if length:
            layout = self.signature.layout
            if (1 if layout.is_latent else 2) * layout.head_dim > layout.key_dim + layout.value_dim:
                buffer[:, :, :, :length] = 0
            for view, states in zip(layout.split_buffer(buffer[:, :, :, :length]), old_states, strict=True):
                view[...] = states
        self.__dict__.update(buffer=buffer, plain_states=(None, None), start=0, stop=length, capacity=capacity)
        self.__dict__.update(dtype=buffer.dtype, device=buffer.device, is_initialized=True, is_exposed=False)

    def advance_tokens(self, token_count: int) -> None:
        self.stop += token_count


PREALLOCATED_CLASSES: dict[type, type] = {}  # by Transformers' class


def register_layer_class[T: PreallocatedLayer](cls: type[T]) -> type[T]:
    PREALLOCATED_CLASSES[cls.plain_class] = cls
    return cls


@register_layer_class
class PreallocatedFullLayer(PreallocatedLayer):
    def get_seq_length(self) -> int:
        return super().get_seq_length() if self.buffer is None else self.stop

    def crop(self, tokens_to_remove: int) -> None:
        if self.buffer is None or tokens_to_remove > 0:
            super().crop(tokens_to_remove)
        else:
            self.stop = max(0, self.stop + int(tokens_to_remove))


@register_layer_class
class PreallocatedSlidingLayer(PreallocatedLayer, DynamicSlidingWindowLayer):
    plain_class = DynamicSlidingWindowLayer

    def advance_tokens(self, token_count: int) -> None:
        self.stop += token_count
        self.cumulative_length += token_count
        if not self.record_past:
            self.start = max(self.start, self.stop - self.sliding_window + 1)


@register_layer_class
class PreallocatedHybridLayer(PreallocatedFullLayer, LinearAttentionAndFullAttentionLayer):
    plain_class = LinearAttentionAndFullAttentionLayer

    def crop(self, tokens_to_remove: int) -> None:
        LinearAttentionAndFullAttentionLayer.crop(self, tokens_to_remove)


def preallocate_layer(layer: Any, signature: CacheSignature) -> PreallocatedLayer | None:
    """Convert `layer` in place, and return it, or None if states of `signature` cannot be appended to it."""
    if not isinstance(layer, PreallocatedLayer):
        if type(layer) not in PREALLOCATED_CLASSES:
            return None
        layer.plain_states = vars(layer).pop("keys"), vars(layer).pop("values")
        layer.__class__ = PREALLOCATED_CLASSES[type(layer)]
    if not layer.accepts_signature(signature):
        return None
    layer.signature = signature
    if layer.is_sliding:
        length = DynamicLayer.get_seq_length(layer) if layer.buffer is None else layer.stop - layer.start
        if length > layer.cumulative_length:
            return None
    return layer
