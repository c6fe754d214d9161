"""Classifies the arguments of a call. Calls with equal signatures share a trace, at any batch size and length."""

from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import Cache

from hf_lowbit.kernels import ir
from hf_lowbit.kernels.ir import UnsupportedGraphError

from .cache_binding import describe_cache

PRIMARY_NAMES = ("input_ids", "inputs_embeds", "hidden_states")
CONTEXT_NAMES = ("encoder_hidden_states", "key_value_states", "cross_attention_states")
_PRIMITIVES = (type(None), bool, int, float, str)


class TokenInput(NamedTuple):
    """[*leading, sequences or 1, tokens, *trailing]."""

    leading: tuple[int, ...]
    trailing: tuple[int, ...]
    dtype: torch.dtype


class PaddingMask(NamedTuple):
    """[sequences, keys]; or, if `ndim` is 4, a boolean mask that is the same for every query."""

    dtype: torch.dtype
    ndim: int


class ScoreTermInput(NamedTuple):
    """A mask or a bias [sequences or 1, head_count, tokens, keys]."""

    head_count: int
    dtype: torch.dtype
    kind: str = "score term"


class UnreadTensor(NamedTuple):
    """The trace fails if the module reads its values."""

    trailing: tuple[int, ...]
    ndim: int
    dtype: torch.dtype
    kind: str = "unread tensor"


class UnreadObject(NamedTuple):
    """Such as a tokenizer. The trace fails if the module reads any of its attributes."""

    type: type


class CacheInput(NamedTuple):
    description: tuple[Any, ...]
    kind: str = "cache"


class Container(NamedTuple):
    type: type
    keys: tuple[Any, ...]
    items: tuple[Any, ...]


class Primitive(NamedTuple):
    value: Any
    type: type


def find_primary(arguments: dict[str, Any]) -> Tensor | None:
    """Return the argument whose first axes are the sequences and the tokens."""
    for name in (*PRIMARY_NAMES, next(iter(arguments), "")):
        value = arguments.get(name)
        if isinstance(value, Tensor):
            is_token_tensor = value.ndim >= 3 if value.is_floating_point() else value.ndim == 2 and name == "input_ids"
            return value if is_token_tensor and not name.startswith(("pixel", "input_f", "input_v")) else None
    return None


def _describe_tensor(name: str, tensor: Tensor, primary: Tensor) -> Hashable:
    shape = tensor.shape
    sequence_count, token_count = primary.shape[:2]
    if type(tensor) is not Tensor or (tensor.requires_grad and torch.is_grad_enabled()):
        raise UnsupportedGraphError(f"{name} is a {type(tensor).__name__}, or needs a gradient")
    if tensor.device == primary.device and tensor.dtype in ir.LOADABLE_DTYPES and name not in CONTEXT_NAMES:
        if name.endswith(("mask", "position_bias")):
            if len(shape) == 4:
                if token_count > 1 and tensor.dtype == torch.bool and _is_same_for_all_queries(tensor):
                    return PaddingMask(dtype=tensor.dtype, ndim=4)
                return ScoreTermInput(head_count=shape[1], dtype=tensor.dtype)
            if len(shape) == 2 and (name.startswith("encoder") or name in ("attention_mask", "padding_mask")):
                return PaddingMask(dtype=tensor.dtype, ndim=2)
        for axis in range(1 + (name == "position_ids" and len(shape) == 3))[::-1]:
            if len(shape) >= axis + 2 and shape[axis] in (1, sequence_count) and shape[axis + 1] == token_count:
                return TokenInput(leading=shape[:axis], trailing=shape[axis + 2 :], dtype=tensor.dtype)
    return UnreadTensor(trailing=shape[2:], ndim=len(shape), dtype=tensor.dtype)


def _is_same_for_all_queries(mask: Tensor) -> bool:
    is_square = mask.shape[1] == 1 and mask.shape[2] == mask.shape[3]
    return is_square and (not mask.stride(2) or (mask.is_cpu and bool((mask == mask[:, :, :1]).all())))


def describe_argument(name: str, value: Any, primary: Tensor) -> Hashable:
    if type(value) in _PRIMITIVES:
        return Primitive(value, type(value))
    if isinstance(value, Tensor):
        return _describe_tensor(name, value, primary)
    if isinstance(value, Cache):
        return CacheInput(describe_cache(value))
    if type(value) in (tuple, dict):
        keys = tuple(value) if type(value) is dict else tuple(range(len(value)))
        return Container(type(value), keys, tuple(describe_argument(name, value[key], primary) for key in keys))
    return UnreadObject(type(value))


def list_leaves(description: Any, value: Any) -> Iterator[tuple[Any, Any]]:
    """Yield each part of an argument that is no container or primitive, with its description."""
    if type(description) is Container:
        for key, item in zip(description.keys, description.items, strict=True):
            yield from list_leaves(item, value[key])
    elif type(description) is not Primitive:
        yield description, value
