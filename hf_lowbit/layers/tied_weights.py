"""Finds the names and modules that share a tensor."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from hf_lowbit.module_patterns import join_name

from .base import QuantizedLayer

WeightOwners = Iterable[tuple[QuantizedLayer, str]]  # each layer, with its name for the weight


def group_tied_names(named_tensors: Iterable[tuple[str, Tensor]]) -> list[list[str]]:
    """Return the names of each distinct tensor, in order of first occurrence."""
    names_by_id: dict[int, list[str]] = {}
    for name, tensor in named_tensors:
        names_by_id.setdefault(id(tensor), []).append(name)
    return list(names_by_id.values())


def find_tied_names(model: nn.Module) -> dict[str, list[str]]:
    """Map each parameter name to all names of its tensor, including the ties that an empty model only declares."""
    parameters = dict(model.named_parameters(remove_duplicate=False))
    ties = {name: names for names in group_tied_names(parameters.items()) for name in names}
    for target, source in getattr(model, "all_tied_weights_keys", {}).items():
        if target in ties and source in ties and parameters[target].is_meta and ties[target] is not ties[source]:
            names = ties[source] + ties[target]
            ties.update(dict.fromkeys(names, names))
    return ties


def find_parameter_owners(model: nn.Module) -> list[dict[str, tuple[Any, str]]]:
    """For each distinct parameter, map its full names to (module, name in that module)."""
    owners: dict[str, tuple[Any, str]] = {
        join_name(prefix, name): (module, name)
        for prefix, module in model.named_modules(remove_duplicate=False)
        for name, parameter in module._parameters.items()
        if parameter is not None
    }
    groups = group_tied_names((key, module._parameters[name]) for key, (module, name) in owners.items())
    return [{key: owners[key] for key in keys} for keys in groups]


def find_weight_owners(model: nn.Module) -> list[dict[str, tuple[QuantizedLayer, str]]]:
    """Like `find_parameter_owners`, for the packed weights of quantized layers."""
    groups = (
        {
            key: (layer, name)
            for key, (layer, name) in owners.items()
            if isinstance(layer, QuantizedLayer) and name in layer.layouts
        }
        for owners in find_parameter_owners(model)
    )
    return list(filter(None, groups))


def tie_parameters(owners: WeightOwners) -> None:
    """Tie the quantized parameter of each of `owners` to that of the first."""
    (first, first_name), *others = owners
    for layer, name in others:
        layer.set_parameter(name, first._parameters[first_name])
