"""Connects a graph's KV slots and recurrent states to the layers of a Transformers cache."""

import math
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers.cache_utils import (
    DummyLayer,
    DynamicCache,
    DynamicLayer,
    DynamicSlidingWindowLayer,
    EncoderDecoderCache,
    LinearAttentionAndFullAttentionLayer,
    LinearAttentionLayer,
)

from hf_lowbit.kernels import ir
from hf_lowbit.kernels.ir import UnsupportedGraphError

from .indexed_cache import DeferredIndexer, PendingInputs
from .kv_cache import (
    PREALLOCATED_CLASSES,
    CacheSignature,
    KvLayout,
    PreallocatedHybridLayer,
    PreallocatedLayer,
    preallocate_layer,
)

_STATE_LAYER_CLASSES = (LinearAttentionLayer, PreallocatedHybridLayer)


class KvBinding(NamedTuple):
    layer_index: int
    is_cross: bool
    slot: ir.KvSlot
    layout: KvLayout
    indexer: DeferredIndexer | None = None  # if the slot contains the inputs of this layer's indexer

    @property
    def key(self) -> tuple[int, bool, bool]:
        return self.layer_index, self.is_cross, self.indexer is None


class StateBinding(NamedTuple):
    layer_index: int
    state_index: int
    is_convolution: bool
    shape: tuple[int, ...]  # for one sequence
    dtype: torch.dtype
    padding: int = 0  # the kernel's convolution state has this many more inputs than the cache's


class BoundCache(NamedTuple):
    """The layers and states of one call, which have been validated but not changed."""

    kv_layers: list[PreallocatedLayer]
    state_layers: list[Any]
    past_length: int

    @property
    def records_past(self) -> bool:
        """Whether recurrent states must be kept for a rollback."""
        return any(layer.record_past for layer in self.state_layers)


class _UnsupportedLayer(DynamicLayer):
    """Replaces a layer of the probe's cache that the kernels cannot update."""

    _layer_type = None  # or it would replace `DynamicLayer` in Transformers' registry

    def __init__(self, layer_type: type) -> None:
        super().__init__()
        self._reason = f"its cache has a {layer_type.__name__}"

    def __getattr__(self, name: str) -> Any:
        raise UnsupportedGraphError(self._reason)

    def update(self, *args: Any, **kwargs: Any) -> Any:
        raise UnsupportedGraphError(self._reason)


def get_self_cache(cache: Any) -> Any:
    return cache.self_attention_cache if type(cache) is EncoderDecoderCache else cache


def describe_cache(cache: Any) -> tuple[Any, ...]:
    """Return what a trace can observe of `cache`, or raise if the kernels cannot update it."""
    own = get_self_cache(cache)
    parts = [cache, own, *own.layers]
    if type(own) is not DynamicCache or own.offloading or any("update" in vars(part) for part in parts):
        raise UnsupportedGraphError(f"its cache is a {type(own).__name__} that is not a plain DynamicCache")
    if own is cache:
        return ()
    if type(cache.cross_attention_cache) is not DynamicCache:
        raise UnsupportedGraphError(f"its cross-attention cache is a {type(cache.cross_attention_cache).__name__}")
    return (bool(cache.is_updated) and all(cache.is_updated.values()),)


def _create_empty_layer(layer: Any) -> Any:
    layer_type = layer.plain_class if isinstance(layer, PreallocatedLayer) else type(layer)
    if layer_type is DynamicSlidingWindowLayer:
        return DynamicSlidingWindowLayer(sliding_window=layer.sliding_window)
    if layer_type in (LinearAttentionLayer, LinearAttentionAndFullAttentionLayer):
        return layer_type(number_of_states=layer.number_of_states)
    return layer_type() if layer_type in (*PREALLOCATED_CLASSES, DummyLayer) else _UnsupportedLayer(layer_type)


def create_empty_cache(template: Any) -> DynamicCache:
    """Return a cache with the layer types of `template` and no tokens."""
    cache = DynamicCache()
    cache.layers = list(map(_create_empty_layer, template.layers))
    cache.layer_class_to_replicate = template.layer_class_to_replicate
    return cache


class CacheBinding:
    def __init__(self, probe_cache: Any) -> None:
        self.kv_bindings: list[KvBinding] = []
        self.state_bindings: list[StateBinding] = []
        self.is_whole_model = False  # else other modules use the remaining layers of the cache
        self.max_length = math.inf  # of a sequence, in tokens
        self.probe_cache = get_self_cache(probe_cache)  # the one that the module creates, if the caller passes none

    def check_cache(self, cache: Any) -> None:
        if self.probe_cache is None and type(cache) is DynamicCache:
            self.probe_cache = cache
        if cache is not self.probe_cache:
            raise UnsupportedGraphError("it updates a cache other than its self-attention cache")

    def add_kv(self, cache: Any, binding: KvBinding) -> None:
        if not binding.is_cross:
            self.check_cache(cache)
            layer_type = type(cache.layers[binding.layer_index])
            if layer_type not in PREALLOCATED_CLASSES:
                raise UnsupportedGraphError(f"its cache has a {layer_type.__name__}")
        if any(other.key == binding.key for other in self.kv_bindings):
            raise UnsupportedGraphError(f"it updates cache layer {binding.layer_index} twice")
        binding.slot.cache_index = len(self.kv_bindings)
        self.kv_bindings.append(binding)

    def add_state(self, cache: Any, binding: StateBinding) -> int:
        self.check_cache(cache)
        if any(other[:3] == binding[:3] for other in self.state_bindings):
            raise UnsupportedGraphError(f"it updates cache layer {binding.layer_index} twice")
        self.state_bindings.append(binding)
        return len(self.state_bindings) - 1

    @cached_property
    def _bound_indices(self) -> set[int]:
        kv_indices = {binding.layer_index for binding in self.kv_bindings if not binding.is_cross}
        return kv_indices | {binding.layer_index for binding in self.state_bindings}

    def _check_unbound_layers(self, layers: list[Any]) -> None:
        """The probe's layers were empty. A model may read them if they are not, as Mllama does for an image."""
        for index in set(range(len(layers))) - self._bound_indices:
            if isinstance(layers[index], DynamicLayer) and layers[index].get_seq_length():
                raise UnsupportedGraphError(f"cache layer {index} has tokens that its graph does not read")

    def bind_layers(self, cache: Any, sequence_count: int, device: torch.device) -> BoundCache:
        """Raise UnsupportedGraphError unless the kernels can update the layers of `cache`."""
        own = get_self_cache(cache)
        if self.is_whole_model and own is not None:
            self._check_unbound_layers(own.layers)
        kv_layers = []
        lengths = set()
        for index, is_cross, slot, layout, indexer in self.kv_bindings:
            layers = cache.cross_attention_cache.layers if is_cross else own.layers
            while index >= len(layers) and own.layer_class_to_replicate is DynamicLayer and not is_cross:
                layers.append(DynamicLayer())
            signature = CacheSignature(sequence_count, slot.head_count, layout, slot.dtype, device)
            layer: Any = layers[index] if index < len(layers) else None
            if indexer is not None:  # an earlier binding has converted the layer
                layer = layer.get_pending_inputs(indexer) if hasattr(layer, "get_pending_inputs") else None
            layer = preallocate_layer(layer, signature)
            if layer is None:
                raise UnsupportedGraphError(f"cache layer {index} has another type, shape or dtype, or a gradient")
            kv_layers.append(layer)
            if not is_cross and indexer is None:
                lengths.add(layer.get_seq_length())
        state_layers = [own.layers[binding.layer_index] for binding in self.state_bindings]
        for layer, binding in zip(state_layers, self.state_bindings, strict=True):
            if type(layer) not in _STATE_LAYER_CLASSES:
                raise UnsupportedGraphError(f"cache layer {binding.layer_index} is a {type(layer).__name__}")
            state = (layer.conv_states if binding.is_convolution else layer.recurrent_states)[binding.state_index]
            if state is None:
                continue
            has_history = binding.is_convolution and layer.record_past
            shape = (*state.shape[:-1], binding.shape[-1]) if has_history else state.shape
            expected = (sequence_count, *binding.shape), binding.dtype, device
            if (shape, state.dtype, state.device) != expected or state.requires_grad:
                raise UnsupportedGraphError(f"cache layer {binding.layer_index} has another shape or dtype")
        if len(lengths) > 1:
            raise UnsupportedGraphError(f"its cache layers have different lengths, {sorted(lengths)}")
        past_length = lengths.pop() if lengths else int(state_layers[0].get_seq_length()) if state_layers else 0
        return BoundCache(kv_layers=kv_layers, state_layers=state_layers, past_length=past_length)

    def reserve_tokens(
        self, bound: BoundCache, token_count: int, key_masks: list[Tensor | None]
    ) -> list[ir.KvCacheDescriptor]:
        if bound.past_length + token_count > self.max_length:
            raise UnsupportedGraphError(f"its indexer selects among more than {self.max_length} tokens")
        self.store_masks(bound, key_masks)
        descriptors = []
        for layer, binding in zip(bound.kv_layers, self.kv_bindings, strict=True):
            past_length = layer.get_seq_length() if binding.is_cross or binding.indexer else bound.past_length
            descriptors.append(layer.reserve_tokens(0 if binding.is_cross else token_count, past_length))
        return descriptors

    def store_masks(self, bound: BoundCache, key_masks: list[Tensor | None]) -> None:
        """Give each deferred indexer the padding mask that it will need."""
        for layer, binding in zip(bound.kv_layers, self.kv_bindings, strict=True):
            if binding.indexer is not None and isinstance(layer, PendingInputs):
                mask = None if binding.indexer.key_mask is None else key_masks[binding.indexer.key_mask]
                layer.mask = None if mask is None else mask.clone()

    def prepare_states(self, bound: BoundCache, sequence_count: int, device: torch.device) -> list[Tensor]:
        """Return the contiguous states. Those of a cache with no tokens are zeros."""
        states = []
        for layer, (_, index, is_convolution, shape, dtype, padding) in zip(
            bound.state_layers, self.state_bindings, strict=True
        ):
            stored = layer.conv_states if is_convolution else layer.recurrent_states
            if stored[index] is None:
                template = torch.empty(sequence_count, *shape, dtype=dtype, device=device)
                name = "conv_states" if is_convolution else "recurrent_states"
                layer.lazy_initialization(**{name: template}, state_idx=index)
            elif not layer.has_previous_state[index]:
                stored[index] = torch.zeros_like(stored[index])
            if is_convolution and (layer.record_past or padding):
                states.append(pad(stored[index], (padding + shape[-1] - stored[index].shape[-1], 0)).contiguous())
                if not layer.record_past:  # else `HistoryRecorder` extends the stored inputs
                    stored[index] = states[-1][..., padding:]
            else:
                stored[index] = stored[index].contiguous()
                states.append(stored[index])
        return states

    def advance_layers(self, bound: BoundCache, token_count: int) -> None:
        for layer, binding in zip(bound.kv_layers, self.kv_bindings, strict=True):
            if not binding.is_cross:
                layer.advance_tokens(token_count)
        counters = []
        for layer, state in zip(bound.state_layers, self.state_bindings, strict=True):
            if state.is_convolution:
                layer.has_previous_state[state.state_index] = True
                counters += [layer.cumulative_length_linear] * (state.state_index == 0)
        if counters:
            torch._foreach_add_(counters, token_count)
