"""Which weights of a model are quantized and how, and why each of the others stays float."""

import math
import warnings
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from operator import attrgetter
from typing import Any

from torch import Tensor, nn

from hf_lowbit.calibration.target import LOOKUP_ROLES
from hf_lowbit.config import DEFAULT_QTYPE, LowBitConfig
from hf_lowbit.formats import Encoding, Layout
from hf_lowbit.formats.descriptor import make_descriptor_rows
from hf_lowbit.formats.qtypes import QType, find_qtype
from hf_lowbit.layers import LINEAR, LayerType, QuantizedLayer, find_layer_type
from hf_lowbit.layers.class_swap import copy_module_as
from hf_lowbit.layers.tied_weights import find_tied_names
from hf_lowbit.model_patches import PlanOverrides
from hf_lowbit.module_patterns import join_name, matches_exactly, matches_subtree

from .lookup_tables import find_embedding_modules, find_lookup_tables


@dataclass(eq=False)
class QuantizableModule:
    """A float module that can be quantized."""

    name: str
    module: Any  # quantized in place, so this later is the quantized layer
    float_module: nn.Module  # a copy that stays float, sharing the tensors
    layer_type: LayerType
    shapes: dict[str, tuple[int, ...]]
    weight_transform: Callable[[Tensor], Tensor] | None = None

    def to_matrix(self, parameter: str, tensor: Tensor) -> Tensor:
        """Return the weight to quantize, [(experts,) rows, columns], from `tensor` in the float module's layout."""
        weight = self.layer_type.orient_weight(self.float_module, parameter, tensor)
        return weight if self.weight_transform is None else self.weight_transform(weight)


@dataclass(eq=False)
class PlannedWeight:
    """One tensor to quantize."""

    owners: dict[str, tuple[QuantizableModule, str]]  # by the parameter's full name; several when tied
    role: str  # as in QuantizationTarget
    qtype: QType
    has_fixed_qtype: bool

    @property
    def name(self) -> str:
        return next(iter(self.owners))

    @property
    def shape(self) -> tuple[int, ...]:
        candidate, parameter = self.owners[self.name]
        return candidate.shapes[parameter]

    def estimate_layout(self, config: LowBitConfig) -> Layout:
        """Return a layout of about the final size. Calibration selects the qtype of a head, and those of a budget."""
        encoding = self.qtype.encoding
        if not self.has_fixed_qtype and config.bits is not None:
            encoding = Encoding(bits=min(math.ceil(config.bits), 8))
        if not self.has_fixed_qtype and self.role in ("head", *LOOKUP_ROLES) and encoding.bits < 8:
            encoding = Encoding(bits=8)
        *experts, rows, columns = self.shape
        return Layout(rows=rows, columns=columns, encoding=encoding, column_scale=config.balance, experts=sum(experts))


@dataclass
class QuantizationPlan:
    weights: list[PlannedWeight]
    skip_reasons: dict[str, str] = field(default_factory=dict)  # the reason, for each module that stays float

    @property
    def modules(self) -> list[QuantizableModule]:
        return list(dict.fromkeys(candidate for weight in self.weights for candidate, _ in weight.owners.values()))

    def keep_float(self, reasons: dict[str, str]) -> None:
        """Remove the modules in `reasons` from the plan, and every module that shares a weight with one."""
        self.skip_reasons |= reasons
        while affected_weights := [
            weight
            for weight in self.weights
            if any(candidate.name in self.skip_reasons for candidate, _ in weight.owners.values())
        ]:
            for weight in affected_weights:
                self.weights.remove(weight)
                names = [candidate.name for candidate, _ in weight.owners.values()]
                cause = next(name for name in names if name in self.skip_reasons)
                for name in names:
                    self.skip_reasons.setdefault(name, f"it shares its weight with {cause}, which stays float")


def find_quantizable_parameters(
    model: nn.Module, plan_overrides: PlanOverrides
) -> dict[str, tuple[QuantizableModule, str]]:
    """Map each full name of each quantizable parameter to its module and its name there."""
    candidates: dict[nn.Module, QuantizableModule] = {}
    quantizable = {}
    for name, module in model.named_modules(remove_duplicate=False):
        transform = None if isinstance(module, QuantizedLayer) else plan_overrides.weight_transforms.get(name)
        if module not in candidates and (layer_type := LINEAR if transform else find_layer_type(module)):
            candidates[module] = QuantizableModule(
                name=name,
                module=module,
                float_module=copy_module_as(module, type(module)),
                layer_type=layer_type,
                shapes=layer_type.get_shapes(module),
                weight_transform=transform,
            )
        if candidate := candidates.get(module):
            quantizable.update({join_name(name, parameter): (candidate, parameter) for parameter in candidate.shapes})
    return quantizable


def make_plan(model: nn.Module, config: LowBitConfig, plan_overrides: PlanOverrides) -> QuantizationPlan:
    """Select the weights to quantize and their qtypes. `model` may be empty, and is not changed."""
    _validate_pattern_matches(model, config)
    quantizable = find_quantizable_parameters(model, plan_overrides)
    ties = find_tied_names(model)
    heads = {*find_embedding_modules(model, "get_output_embeddings"), *map(model.get_submodule, plan_overrides.heads)}
    embeddings = set(find_embedding_modules(model, "get_input_embeddings"))
    if not embeddings and (config.embedding_qtype or isinstance(model, nn.Embedding)):
        embeddings = {module for module in model.modules() if isinstance(module, nn.Embedding)}
    tables = find_lookup_tables(model)
    embeddings.update(tables.values())
    defaults = _find_default_skip_reasons(model, quantizable, heads, embeddings) | plan_overrides.keep_float
    plan = QuantizationPlan(weights=[])
    reasons = _find_unsupported_modules(model, quantizable)
    for name in quantizable:
        names = ties.get(name, [name])
        if name != next(tied_name for tied_name in names if tied_name in quantizable):
            continue
        group = {tied_name: quantizable[tied_name] for tied_name in names if tied_name in quantizable}
        candidates = [candidate for candidate, _ in group.values()]
        roles = {candidate.layer_type.role for candidate in candidates}
        is_head = any(candidate.module in heads for candidate in candidates) or roles == {"embedding", "linear"}
        role = "head" if is_head else "lookup_table" if name in tables else candidates[0].layer_type.role
        override_qtypes = [
            qtype
            for key, qtype in (config.overrides or {}).items()
            if any(matches_subtree(key, tied_name) for tied_name in names)
        ]
        fixed_qtype = (
            override_qtypes[-1] if override_qtypes else config.embedding_qtype if "embedding" in roles else None
        )
        qtype = find_qtype(fixed_qtype or config.qtype or DEFAULT_QTYPE, config.block_size)
        plan.weights.append(
            PlannedWeight(owners=group, role=role, qtype=qtype, has_fixed_qtype=fixed_qtype is not None)
        )
        reasons |= _find_skip_reasons(config, names, group, defaults)
    plan.keep_float(reasons | _find_adapter_modules(model))
    plan.keep_float(_find_growing_modules(plan, config))
    return plan


def _find_growing_modules(plan: QuantizationPlan, config: LowBitConfig) -> dict[str, str]:
    """Return the reason to stay float for each module that padding and scales would make larger.

    A 16-bit qtype is not meant to save memory. If every module would grow, the caller has asked for just these.
    """
    growth: Counter[QuantizableModule] = Counter()
    requested = set()
    for weight in plan.weights:
        layout = weight.estimate_layout(config)
        if config.bits is not None and not weight.has_fixed_qtype:  # a budget may give a small weight 8 bits
            layout = replace(layout, encoding=Encoding(bits=8))
        packed_bytes = layout.nbytes + len(make_descriptor_rows(layout))
        for candidate, parameter in weight.owners.values():
            item_size = candidate.float_module.get_parameter(parameter).element_size()
            growth[candidate] += packed_bytes - item_size * math.prod(weight.shape)
            if layout.encoding.bits == 16 or _is_named(config, list(weight.owners)):
                requested.add(candidate)
    growing = [candidate for candidate, byte_count in growth.items() if byte_count > 0 and candidate not in requested]
    if len(growing) == len(growth):
        return {}
    return {candidate.name: "it would be larger when quantized" for candidate in growing}


def _is_named(config: LowBitConfig, names: list[str]) -> bool:
    """Whether a pattern of `modules_to_convert` or `overrides` ends at one of the parameter `names` or its module."""
    return any(
        matches_exactly(pattern, name) or matches_exactly(pattern, name.rpartition(".")[0])
        for pattern in (*(config.modules_to_convert or ()), *(config.overrides or ()))
        for name in names
    )


def _find_adapter_modules(model: nn.Module) -> dict[str, str]:
    """Return the reason to stay float for each module that PEFT trains: factors, `modules_to_save` and prompts."""
    containers = [
        attrgetter(name)(module)
        for module in model.modules()
        if hasattr(type(module), "adapter_layer_names")
        for name in module.adapter_layer_names  # type: ignore[union-attr]
    ]
    containers += [
        module._modules.get("prompt_encoder") for module in model.modules() if "_peft_config" in vars(module)
    ]
    modules = {module for container in containers if isinstance(container, nn.Module) for module in container.modules()}
    return {
        name: "it belongs to an adapter"
        for name, module in model.named_modules(remove_duplicate=False)
        if module in modules and any(parameter.ndim > 1 for parameter in module.parameters(recurse=False))
    }


def _find_skip_reasons(
    config: LowBitConfig, names: list[str], group: dict[str, tuple[QuantizableModule, str]], defaults: dict[str, str]
) -> dict[str, str]:
    """Return the reason for each module in `group` that must keep the tensor `names` float."""
    allowed = config.modules_to_convert
    is_allowed = allowed is None or any(matches_subtree(pattern, name) for pattern in allowed for name in names)
    unquantizable_names = [name for name in names if name not in group]
    shapes = {
        (candidate.shapes[parameter], candidate.weight_transform, _is_transposed(candidate, parameter))
        for candidate, parameter in group.values()
    }
    reasons = {}
    for name, (candidate, parameter) in group.items():
        if any(matches_subtree(pattern, name) for pattern in config.modules_to_not_convert or ()):
            reasons[candidate.name] = "it is in modules_to_not_convert"
        elif not is_allowed:
            reasons[candidate.name] = "it is not in modules_to_convert"
        elif candidate.name in defaults and not _is_named(config, names):
            reasons[candidate.name] = defaults[candidate.name]
        elif unquantizable_names or len(shapes) > 1:
            reasons[candidate.name] = f"its weight is also used in another way, as {(unquantizable_names or names)[-1]}"
        elif 0 in candidate.shapes[parameter]:
            reasons[candidate.name] = "its weight is empty"
    return reasons


def _is_transposed(candidate: QuantizableModule, parameter: str) -> bool:
    tensor = candidate.float_module._parameters.get(parameter)
    return (
        tensor is not None
        and candidate.layer_type.orient_weight(candidate.float_module, parameter, tensor).stride() != tensor.stride()
    )


def _find_default_skip_reasons(
    model: nn.Module,
    owners: dict[str, tuple[QuantizableModule, str]],
    heads: set[nn.Module],
    embeddings: set[nn.Module],
) -> dict[str, str]:
    """Return the reason for each module that is quantized only if a pattern names it."""
    candidates = list(dict.fromkeys(candidate for candidate, _ in owners.values()))
    ties = find_tied_names(model)
    token_weight_names = {
        tied for name, (candidate, _) in owners.items() if candidate.module in embeddings | heads for tied in ties[name]
    }
    reasons = {
        candidate.name: "it is neither a token embedding nor a large lookup table"
        for candidate in candidates
        if candidate.layer_type.role == "embedding" and join_name(candidate.name, "weight") not in token_weight_names
    }
    backbone_modules = set(getattr(model, "base_model", model).modules())
    task_layers = [candidate for candidate in candidates if candidate.module not in backbone_modules]
    if task_layers and not heads:
        reasons[task_layers[-1].name] = "it computes the task's scores"
    fp32_patterns = getattr(model, "_keep_in_fp32_modules_strict", None) or ()
    for name, (candidate, _) in owners.items():
        if any(matches_subtree(pattern, name) for pattern in fp32_patterns):
            reasons[candidate.name] = "the model keeps it in fp32"
    return reasons


def _find_unsupported_modules(model: nn.Module, owners: dict[str, tuple[QuantizableModule, str]]) -> dict[str, str]:
    """Return the reason for each module that has a float matrix but no `LayerType`."""
    quantizable_modules = {candidate.module for candidate, _ in owners.values()}
    return {
        name: "it does more than a matmul or a lookup"
        if isinstance(module, nn.Linear | nn.Embedding)
        else f"a {type(module).__name__} is not a linear layer"
        for name, module in model.named_modules()
        if module not in quantizable_modules
        and not isinstance(module, QuantizedLayer)
        and any(parameter.ndim > 1 for parameter in module.parameters(recurse=isinstance(module, nn.Linear)))
    }


def _validate_pattern_matches(model: nn.Module, config: LowBitConfig) -> None:
    names = [name for name, _ in (*model.named_parameters(remove_duplicate=False), *model.named_modules())]
    for option in ("modules_to_not_convert", "modules_to_convert", "overrides"):
        patterns = getattr(config, option) or ()
        if unmatched := [pattern for pattern in patterns if not any(matches_subtree(pattern, name) for name in names)]:
            message = f"{option}: no module of this {type(model).__name__} matches {', '.join(map(repr, unmatched))}"
            if option == "modules_to_convert" and len(unmatched) == len(patterns):
                raise ValueError(message)
            warnings.warn(message, stacklevel=2)
