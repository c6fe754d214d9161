"""The small call that is traced: two sequences of two tokens, with the signature of a real call."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import DynamicCache, EncoderDecoderCache

from hf_lowbit.kernels import ir

from . import call_signature as signature
from .cache_binding import CacheBinding, KvBinding, create_empty_cache, get_self_cache
from .graph_builder import PROBE_ROWS, PROBE_SEQUENCES, PROBE_TOKENS
from .host_values import PastLength
from .leaves.key_values import KvSource, describe_kv, tag_kv
from .leaves.masks import MaskTag
from .leaves.recorder import LeafRecorder
from .tracer import PaddingTag, Tag, Tracer

_SHAPE = (PROBE_SEQUENCES, PROBE_TOKENS)
_FIRST_TOKEN_ID = 4  # lower ids are often special


class _UnreadPlaceholder:
    _reason: str

    def __init__(self, name: str, value_type: type) -> None:
        vars(self).update(_reason=f"it reads its argument {name}", _type=value_type)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """`isinstance` takes the same branch as for the caller's value."""
        return vars(self)["_type"]

    def _raise_unsupported(self, *args: Any) -> Any:
        raise ir.UnsupportedGraphError(self._reason)

    __getattr__ = __setattr__ = __bool__ = __len__ = __iter__ = __getitem__ = __setitem__ = _raise_unsupported
    __call__ = __contains__ = __eq__ = __hash__ = _raise_unsupported


def _create_cache(cache: Any, generator: torch.Generator) -> Any:
    own = create_empty_cache(get_self_cache(cache))
    if type(cache) is not EncoderDecoderCache:
        return own
    cross = DynamicCache()
    for index, layer in enumerate(cache.cross_attention_cache.layers if all(cache.is_updated.values()) else ()):
        keys = layer.keys
        shape = (2, PROBE_SEQUENCES, keys.shape[1], PROBE_TOKENS, keys.shape[3])
        cross.update(*torch.randn(shape, generator=generator, device="cpu").to(keys), index)
    return EncoderDecoderCache(own, cross)


def _create_tensor(name: str, description: Any, generator: torch.Generator) -> Tensor:
    shape: tuple[int, ...]
    padding = torch.ones(_SHAPE, dtype=torch.bool)
    padding[1, 0] = False  # without padding, Transformers would not build a mask
    match description:
        case signature.PaddingMask(ndim=2):
            return padding
        case signature.PaddingMask():
            return padding[:, None, None].expand(-1, -1, PROBE_TOKENS, -1)
        case signature.ScoreTermInput():
            shape = (PROBE_SEQUENCES, description.head_count, PROBE_TOKENS, PROBE_TOKENS)
            return (
                torch.ones(shape).tril() if description.dtype == torch.bool else torch.randn(shape, generator=generator)
            )
        case signature.UnreadTensor():
            return torch.zeros((*_SHAPE, *description.trailing)[: description.ndim])
    shape = (*description.leading, *_SHAPE, *description.trailing)
    if description.dtype.is_floating_point:
        return torch.randn(shape, generator=generator)
    if name == "input_ids":
        return torch.arange(PROBE_ROWS).view(_SHAPE) + _FIRST_TOKEN_ID
    return (
        torch.arange(PROBE_TOKENS).expand(shape)
        if name == "position_ids"
        else torch.full(shape, int(name.endswith("mask")))
    )


def create_argument(name: str, description: Any, value: Any, device: torch.device) -> Any:
    """Return the probe's argument for `value`. It is the same each time."""
    generator = torch.Generator().manual_seed(0)
    match description:
        case signature.Primitive():
            return value
        case signature.Container():
            items = [
                create_argument(name, item, value[key], device)
                for key, item in zip(description.keys, description.items, strict=True)
            ]
            return tuple(items) if description.type is tuple else dict(zip(description.keys, items, strict=True))
        case signature.CacheInput():
            return _create_cache(value, generator)
        case signature.UnreadObject():
            return _UnreadPlaceholder(name, description.type)
    with torch.device("cpu"):
        tensor = _create_tensor(name, description, generator)
    return tensor.to(device, description.dtype, copy=True, memory_format=torch.contiguous_format)


def register_arguments(tracer: Tracer, leaves: list[tuple[str, Any, Any]]) -> LeafRecorder:
    """Give each of the probe's arguments its codes or its tag, in the order that `CompiledCall` passes them."""
    cache: Any = next((value for _, description, value in leaves if type(description) is signature.CacheInput), None)
    recorder = LeafRecorder(tracer=tracer, caches=CacheBinding(cache))
    recorder.position_ids = next((value for name, _, value in leaves if name == "position_ids"), None)
    tracer.input_ids = next((value for name, _, value in leaves if name == "input_ids"), None)
    mask_count = 0
    term_count = 0
    for name, description, value in leaves:
        reason = f"it reads its argument {name}"
        match description:
            case signature.TokenInput():
                leading_count = len(description.leading)
                codes = tracer.builder.add_input(value.numel() // PROBE_ROWS, value.dtype)
                codes = codes.reshape(*_SHAPE, *description.leading, *description.trailing)
                tracer.set_codes(value, np.moveaxis(codes, (0, 1), (leading_count, leading_count + 1)))
                tracer.protect_argument(value)
            case signature.PaddingMask():
                tag_type = PaddingTag if description.ndim == 2 else MaskTag
                tracer.set_tag(value, tag_type(reason=reason, key_mask=mask_count))
                mask_count += 1
            case signature.ScoreTermInput():
                tracer.set_tag(value, MaskTag(reason=reason, score_term=term_count))
                term_count += 1
            case signature.UnreadTensor():
                tracer.set_tag(value, Tag(reason=reason))
    recorder.score_term_count = term_count
    if cache is not None:
        get_self_cache(cache).get_seq_length = lambda *_, **__: PastLength.create(tracer)
    if type(cache) is EncoderDecoderCache:
        for index, layer in enumerate(cache.cross_attention_cache.layers):
            slot, layout = describe_kv(layer.keys, layer.values)
            recorder.cross_slots[slot] = KvBinding(layer_index=index, is_cross=True, slot=slot, layout=layout)
            tag_kv(recorder, layer.keys, layer.values, KvSource(slot=slot, append=None))
    return recorder
