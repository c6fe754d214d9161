"""Patches of TRL."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from wrapt import wrap_function_wrapper

from hf_lowbit.formats import Layout
from hf_lowbit.layers.quantized_tensor import get_packed_storage


def patch_reference_sync(module: Any) -> None:
    """`sync_ref_model` averages in two writes, each of which would round a frozen weight that both models have."""
    wrap_function_wrapper(module, "SyncRefModelCallback._sync_target_model", _sync_differing_parameters)


def _sync_differing_parameters(original: Callable[..., None], _: Any, args: Any, kwargs: Any) -> None:
    model, target_model, *options = args
    pairs = zip(model.parameters(), target_model.parameters(), strict=True)
    differing_pairs = [pair for pair in pairs if not _have_same_bytes(*pair)]
    source = SimpleNamespace(parameters=lambda: [pair[0] for pair in differing_pairs])
    target = SimpleNamespace(parameters=lambda: [pair[1] for pair in differing_pairs])
    original(source, target, *options, **kwargs)


def _have_same_bytes(parameter: Tensor, other_parameter: Tensor) -> bool:
    storage = get_packed_storage(parameter)
    other_storage = get_packed_storage(other_parameter)
    if storage is None or other_storage is None or storage.weight.layout != other_storage.weight.layout:
        return False
    return torch.equal(storage.weight.data, other_storage.weight.data.to(storage.device))


class _FloatActivations(TorchDispatchMode):
    """Runs each quantized matmul without rounding its input to 8 bits."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func._schema.name in ("hf_lowbit::linear_many", "hf_lowbit::expert_linear"):
            keys = (replace(Layout.from_key(key), inputs="float").key for key in args[2].splitlines())
            args = (*args[:2], "\n".join(keys), *args[3:])
        return func(*args, **kwargs or {})


def patch_preference_loss(module: Any) -> None:
    """Without an adapter only float parameters train, which changes the log ratio less than activation rounding."""
    wrap_function_wrapper(module, "DPOTrainer.compute_loss", _compute_unrounded_loss)


def _compute_unrounded_loss(original: Callable[..., Any], trainer: Any, args: Any, kwargs: Any) -> Any:
    reference = trainer.ref_model
    is_quantized = reference is not None and any(get_packed_storage(weight) for weight in reference.parameters())
    with _FloatActivations() if is_quantized else nullcontext():
        return original(*args, **kwargs)
