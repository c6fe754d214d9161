"""The leaves that store keys and values, and the source of an attention's keys and values."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from hf_lowbit.kernels import ir
from hf_lowbit.kernels.ir import UnsupportedGraphError

from ..cache_binding import KvBinding
from ..kv_cache import KvLayout
from ..tracer import Tag, Tracer
from .latent_attention import LatentProjection, find_latent_projection
from .recorder import LeafRecorder


class KvSource(NamedTuple):
    slot: ir.KvSlot
    append: ir.Operand | None
    projection: LatentProjection | None = None  # if the slot contains latents


@dataclass(eq=False)
class KvTag(Tag):
    """The keys or the values that a cache returned."""

    tensor: Tensor
    is_keys: bool
    source: KvSource


def tag_kv(recorder: LeafRecorder, keys: Tensor, values: Tensor, source: KvSource) -> None:
    reason = "it computes with the cached keys or values outside an attention function"
    for tensor, is_keys in ((keys, True), (values, False)):
        recorder.tracer.set_tag(tensor, KvTag(reason=reason, tensor=tensor, is_keys=is_keys, source=source))


def describe_kv(keys: Tensor, values: Tensor, is_latent: bool = False) -> tuple[ir.KvSlot, KvLayout]:
    if keys.ndim != 4 or keys.shape[:3] != values.shape[:-1] or keys.dtype != values.dtype:
        raise UnsupportedGraphError(f"its keys {list(keys.shape)} do not match its values {list(values.shape)}")
    if keys.dtype not in ir.FLOAT_DTYPES:
        raise UnsupportedGraphError(f"its keys are {keys.dtype}")
    layout = KvLayout(key_dim=keys.shape[3], value_dim=values.shape[3], is_latent=is_latent)
    return ir.KvSlot(head_count=keys.shape[1], head_dim=layout.head_dim, dtype=keys.dtype), layout


def _append_kv(recorder: LeafRecorder, keys: Tensor, values: Tensor, is_latent: bool) -> tuple[KvSource, KvLayout]:
    builder = recorder.tracer.builder
    builder.dtype = keys.dtype
    slot, layout = describe_kv(keys, values, is_latent)
    parts = [recorder.tracer.get_codes(tensor.transpose(1, 2)) for tensor in (keys, values)]
    parts = [np.concatenate(parts, -1)] if is_latent else parts
    operands = [builder.select_token_rows(builder.pad_features(codes, slot.head_dim)) for codes in parts]
    node = builder.add_node(ir.CacheAppend, 1, slot=slot, keys=operands[0], values=operands[-1])
    return KvSource(slot=slot, append=node.outputs[0].select_all()), layout


def record_cache_update(
    recorder: LeafRecorder, result: Any, self_: Any, key_states: Any, value_states: Any, layer_idx: int, **_: Any
) -> None:
    if key_states is None:
        return
    try:
        is_latent = layer_idx in recorder.latent_layers and key_states.shape[1] == 1
        source, layout = _append_kv(recorder, key_states, value_states, is_latent)
        recorder.caches.add_kv(self_, KvBinding(layer_index=layer_idx, is_cross=False, slot=source.slot, layout=layout))
    except UnsupportedGraphError as error:
        raise recorder.tracer.fail(str(error)) from None
    if is_latent:
        recorder.latent_slots.add(source.slot)
    tag_kv(recorder, result[0], result[1], source)


def _find_tagged_source(tracer: Tracer, keys: Tensor, values: Tensor) -> KvSource | None:
    """Return the source of which `keys` and `values` are the whole result."""
    tags: list[Any] = [tracer.get_tag(tensor) for tensor in (keys, values)]
    is_whole = all(
        isinstance(tag, KvTag) and (tensor.shape, tensor.stride()) == (tag.tensor.shape, tag.tensor.stride())
        for tensor, tag in zip((keys, values), tags, strict=True)
    )
    is_pair = is_whole and tags[0].source is tags[1].source and tags[0].is_keys and not tags[1].is_keys
    return tags[0].source if is_pair else None


def has_cached_latents(recorder: LeafRecorder, kv_nope: Tensor, **_: Any) -> bool:
    return isinstance(recorder.tracer.get_tag(kv_nope), KvTag)


def record_latent_expansion(recorder: LeafRecorder, result: Any, self_: Any, kv_nope: Tensor, k_rot: Tensor) -> None:
    source = _find_tagged_source(recorder.tracer, kv_nope, k_rot)
    if source is None or source.slot not in recorder.latent_slots:
        raise UnsupportedGraphError("it expands a part of its cached latents")
    for tensor in result:
        tensor.set_(tensor.clone())  # they may share a storage
    tag_kv(recorder, result[0], result[1], source._replace(projection=find_latent_projection(self_, kv_nope, k_rot)))


def find_kv_source(recorder: LeafRecorder, keys: Tensor, values: Tensor) -> KvSource:
    source = _find_tagged_source(recorder.tracer, keys, values)
    if source is None or (source.slot in recorder.latent_slots and source.projection is None):
        return _append_kv(recorder, keys, values, is_latent=False)[0]
    if source.slot.cache_index is None:
        recorder.caches.add_kv(None, recorder.cross_slots[source.slot])
    return source
