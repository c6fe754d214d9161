"""Which modules of a model run compiled, and why the others do not."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from hf_lowbit.layers import QuantizedLayer

from .compiled_module import CompiledModuleMixin, module_states
from .guards import find_obstacle

_NOT_CALLED = "it has not been called yet"


@dataclass(frozen=True)
class ModuleExecution:
    """How a module ran in its last call."""

    name: str
    fallback_reason: str | None  # None if the module ran as a compiled graph
    has_eager_layers: bool  # it ran eagerly, and so did two or more of its quantized layers


def _probe_text_model(model: Any) -> str:
    """Call a model that takes text, or return why that is not possible without side effects."""
    if (obstacle := find_obstacle(model)) is not None:
        return obstacle
    if getattr(model, "main_input_name", None) == "input_ids" and model.device.type != "meta":
        names = ("input_ids", "decoder_input_ids")[: 1 + bool(model.config.is_encoder_decoder)]
        with torch.no_grad(), suppress(ValueError, TypeError, AttributeError):  # it needs further inputs
            model.forward(**dict.fromkeys(names, torch.zeros(1, 2, dtype=torch.int64, device=model.device)))
    return _NOT_CALLED


def _count_eager_weights(module: nn.Module) -> int:
    own_count = len(module.layouts) if isinstance(module, QuantizedLayer) else 0
    children = [child for child in module.children() if not isinstance(child, CompiledModuleMixin)]
    return own_count + sum(map(_count_eager_weights, children))


def _visit_module(name: str, module: nn.Module, is_outermost: bool) -> Iterator[ModuleExecution]:
    if module_states.is_registered(module):
        if is_outermost and module not in module_states:
            reason: str | None = _probe_text_model(module)
        if module in module_states:
            reason = module_states[module].fallback_reason
        if is_outermost or module in module_states:
            has_eager_layers = reason is not None and (module not in module_states or _count_eager_weights(module) > 1)
            yield ModuleExecution(name=name, fallback_reason=reason, has_eager_layers=has_eager_layers)
            if reason is None:
                return
        is_outermost = False
    for child_name, child in module.named_children():
        yield from _visit_module(f"{name}.{child_name}" if name else child_name, child, is_outermost)


def list_executions(model: nn.Module) -> tuple[ModuleExecution, ...]:
    """Return the modules that calls have reached, in order. A text model with no call yet is called with two tokens."""
    return tuple(_visit_module("", model, is_outermost=True))
