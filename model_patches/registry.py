"""The `Entry` of each `model_type`, and the functions that apply and remove its patches."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any

from torch import Tensor, nn

from hf_lowbit.layers.class_swap import remove_mixins
from hf_lowbit.module_patterns import join_name, matches_suffix

from .routers import find_routers


@dataclass
class PlanOverrides:
    """Model-specific input to the quantization plan. Every name is a module's full name."""

    keep_float: dict[str, str] = field(default_factory=dict)  # with the reason
    heads: list[str] = field(default_factory=list)  # besides the model's output embeddings
    conversions: list[Any] = field(default_factory=list)  # WeightConverters from a float checkpoint's tensors
    # Modules, of whatever class, that compute `F.linear(x, function(weight), bias)`. The function treats each row
    # alone. If such a module is quantized, it is as a plain linear layer with the weight `function(weight)`.
    weight_transforms: dict[str, Callable[[Tensor], Tensor]] = field(default_factory=dict)


@dataclass
class Part:
    """A whole model, or the language, vision or audio model inside one."""

    name: str  # of `module` in the whole model
    module: nn.Module
    model_type: str | None
    quantization_config: Any  # the LowBitConfig
    plan_overrides: PlanOverrides
    modules: dict[str, nn.Module] = field(default_factory=dict)  # by full name, without those of inner parts

    def find(self, *patterns: str) -> Iterator[tuple[str, nn.Module]]:
        """Yield (name, module) for the names that end in one of the dotted `patterns`. `*` matches within a segment."""
        for name, module in self.modules.items():
            if any(matches_suffix(pattern, name) for pattern in patterns):
                yield name, module


Patch = Callable[[Part], None]  # one that takes data is a dataclass with `__call__`, or a `functools.partial`


@dataclass(frozen=True)
class Entry:
    """An architecture's differences, as data. Names are patterns for `Part.find`."""

    heads: Sequence[str] = ()
    keep_float: Mapping[str, str] = field(default_factory=dict)  # with the reason
    parts: Mapping[str, str] = field(
        default_factory=dict
    )  # the type of each inner model whose config reports another type
    before: Sequence[Patch] = ()  # run on the float model, which may have no weights yet
    after: Sequence[Patch] = ()  # run on the quantized model
    speed: Sequence[Patch] = ()  # run last, unless `optimize_model=False`


_ENTRIES: dict[str, Entry] = {}
entries: Mapping[str, Entry] = MappingProxyType(_ENTRIES)


def register(model_types: str | Sequence[str], entry: Entry) -> None:
    """Use `entry`, instead of any other, for the models of `model_types` that are loaded later."""
    if not isinstance(entry, Entry):
        raise TypeError(f"register takes an Entry, not {type(entry).__name__}")
    _ENTRIES.update(dict.fromkeys([model_types] if isinstance(model_types, str) else model_types, entry))


def patch_float_model(model: nn.Module, config: Any) -> PlanOverrides:
    """Apply the `before` patches to the float `model`, and return the overrides for its plan."""
    plan_overrides = PlanOverrides(keep_float=dict.fromkeys(find_routers(model), "it routes tokens to experts"))
    for part, entry in _find_parts(model, config, plan_overrides):
        plan_overrides.heads += [name for name, _ in part.find(*entry.heads)]
        for pattern, reason in entry.keep_float.items():
            plan_overrides.keep_float.update({name: reason for name, _ in part.find(pattern)})
        for patch in entry.before:
            patch(part)
    return plan_overrides


def apply_entries(model: nn.Module, config: Any) -> None:
    """Apply the `after` and `speed` patches to `model`, whose weights are final."""
    for part, entry in _find_parts(model, config, PlanOverrides()):
        for patch in (*entry.after, *(entry.speed if config.optimize_model else ())):
            patch(part)


def remove_patches(model: nn.Module) -> None:
    """Remove the patches that were made with `add_mixin`."""
    for module in list(model.modules()):
        remove_mixins(module)


def _find_parts(model: nn.Module, config: Any, plan_overrides: PlanOverrides) -> list[tuple[Part, Entry]]:
    """Return each part of `model` that has an entry. Each outermost module of a `model_type` starts a part."""
    parts: list[Part] = []
    stack: list[tuple[str, nn.Module, Part | None, str | None]] = [("", model, None, None)]
    while stack:  # a recursive closure would be a cycle that keeps the model alive until the next collection
        name, module, part, outer_type = stack.pop()
        module_type = getattr(getattr(module, "config", None), "model_type", None) or outer_type
        declared_types = _ENTRIES.get(part.model_type or "", Entry()).parts if part else {}
        declared_type = next(
            (model_type for pattern, model_type in declared_types.items() if matches_suffix(pattern, name)), None
        )
        if part is None or declared_type or module_type != outer_type:
            part = Part(
                name=name,
                module=module,
                model_type=declared_type or module_type,
                quantization_config=config,
                plan_overrides=plan_overrides,
            )
            parts.append(part)
        part.modules[name] = module
        for child_name, child in reversed(list(module.named_children())):
            stack.append((join_name(name, child_name), child, part, module_type))
    return [(part, _ENTRIES[part.model_type]) for part in parts if part.model_type in _ENTRIES]
