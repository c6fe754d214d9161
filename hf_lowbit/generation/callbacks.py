"""Whether a call of `generate` runs the caller's code between tokens, which may edit the model or the KV cache."""

from queue import Queue
from typing import Any

import torch
from transformers import DynamicCache, PreTrainedTokenizerBase

from hf_lowbit.runtime.provenance import is_unpatched

_DATA_TYPES = (type(None), int, float, str, torch.Tensor, torch.device, torch.dtype, PreTrainedTokenizerBase)


def can_stop_late(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether no callback among the arguments of `generate` would see a step past the stop. A streamer never does."""
    return not has_callbacks((args, kwargs | {"streamer": None}))


def has_callbacks(value: Any) -> bool:
    """False if `value` holds only data and Transformers' unpatched processors, criteria and streamers."""
    if isinstance(value, _DATA_TYPES) or type(value) in (DynamicCache, Queue):
        return False
    module_name = type(value).__module__
    if module_name != "builtins" and not module_name.startswith("transformers.generation."):
        return True
    if isinstance(value, list | tuple | set):
        return any(map(has_callbacks, value))
    if isinstance(value, dict):
        return any(map(has_callbacks, value.values()))
    return module_name == "builtins" or not is_unpatched(value, "__call__", "put") or has_callbacks(vars(value))


def get_builtin_type(callback: Any) -> type | None:
    """Return the class of one of Transformers' processors or criteria, or None if it is another or is patched."""
    is_builtin = type(callback).__module__.startswith("transformers.generation.")
    return type(callback) if is_builtin and is_unpatched(callback, "__call__") else None
