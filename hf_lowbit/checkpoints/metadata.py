"""Builds, parses and validates a checkpoint's metadata about its packed weights. See docs/checkpoints.md."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hf_lowbit.conversion.convert import swap_in_quantized
from hf_lowbit.conversion.placement import assign_packed_weight
from hf_lowbit.conversion.plan import find_quantizable_parameters, find_tied_names
from hf_lowbit.formats import FormatError, Layout
from hf_lowbit.formats.descriptor import read_descriptor, validate_buffer
from hf_lowbit.formats.layout import MAX_DIMENSION
from hf_lowbit.layers import LINEAR, QuantizedLayer, make_empty_weight
from hf_lowbit.layers.low_rank_linear import UPDATE_FACTOR_NAMES, add_update, get_update_rank
from hf_lowbit.layers.state_dict import find_entry_layout
from hf_lowbit.layers.tied_weights import find_weight_owners
from hf_lowbit.model_patches import PlanOverrides

MAX_LABEL_LENGTH = 500
EXPERT_HALVES = ("gate_proj", "up_proj")  # a checkpoint may contain these instead of the experts' gate_up_proj


class WeightMetadata(NamedTuple):
    layout: Layout
    qtype: str = ""
    note: str = ""
    update_rank: int = 0  # the rank of a merged adapter


def build_metadata(model: nn.Module) -> dict[str, Any]:
    """Return the `weights` and `float_modules` fields for `model`. Weights with equal metadata share an entry."""
    names_by_metadata: dict[WeightMetadata, list[str]] = {}
    for owners in find_weight_owners(model):
        for full_name, (layer, name) in owners.items():
            qtype, note = layer.labels.get(name, ("", ""))
            weight_metadata = WeightMetadata(
                layout=layer.layouts[name], qtype=qtype, note=note, update_rank=get_update_rank(layer)
            )
            names_by_metadata.setdefault(weight_metadata, []).append(full_name)
    reasons: dict[str, list[str]] = {}
    for name, module in model.named_modules():
        if "lowbit_float_reason" in vars(module) and not isinstance(module, QuantizedLayer):
            reasons.setdefault(vars(module)["lowbit_float_reason"], []).append(name)
    entries = [
        {"layout": layout.to_dict(), "qtype": qtype, "note": note, "update": update, "names": names}
        for (layout, qtype, note, update), names in names_by_metadata.items()
    ]
    return {"weights": entries, "float_modules": reasons}


def parse_weight_metadata(description: Mapping[str, Any]) -> dict[str, WeightMetadata]:
    """Return the metadata of each packed weight in `description`, by parameter name."""
    entries = description.get("weights")
    if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
        raise FormatError("The checkpoint's `weights` must be a list of descriptions")
    weights = {}
    for entry in entries:
        names = _require_strings(entry.get("names"), "names")
        labels = _require_strings([entry.get("qtype"), entry.get("note")], "labels")
        with prefix_format_errors(names[0] if names else "A description"):
            update = entry.get("update", 0)
            if type(update) is not int or not 0 <= update <= MAX_DIMENSION:
                raise FormatError(f"the rank of its update cannot be {update!r:.200}")
            qtype, note = (label[:MAX_LABEL_LENGTH] for label in labels)
            weight_metadata = WeightMetadata(
                layout=Layout.from_dict(entry.get("layout")), qtype=qtype, note=note, update_rank=update
            )
        for name in names:
            if name in weights:
                raise FormatError(f"{name!r} is described twice")
            weights[name] = weight_metadata
    return weights


def parse_skip_reasons(description: Mapping[str, Any]) -> dict[str, str]:
    """Return the reason why each module in `description["float_modules"]` was not quantized."""
    reasons = description.get("float_modules", {})
    if not isinstance(reasons, dict):
        raise FormatError("The checkpoint's `float_modules` must map reasons to names")
    return {
        name: reason[:MAX_LABEL_LENGTH]
        for reason, names in reasons.items()
        for name in _require_strings(names, "float modules")
    }


def _require_strings(value: Any, field_name: str) -> list[str]:
    if not isinstance(value, list) or not all(isinstance(item, str) for item in value):
        raise FormatError(f"The checkpoint's {field_name} must be text, not {value!r:.200}")
    return value


@contextmanager
def prefix_format_errors(name: str) -> Iterator[None]:
    """Prefix the message of a FormatError with the weight's `name`."""
    try:
        yield
    except FormatError as error:
        raise FormatError(f"{name!r:.300}: {error}") from error


def swap_in_empty_layers(
    model: nn.Module, weights: Mapping[str, WeightMetadata], plan_overrides: PlanOverrides
) -> None:
    """Replace the layer of each of `weights`, and each layer tied to one, with an empty quantized layer."""
    quantizable = find_quantizable_parameters(model, plan_overrides)
    ties = find_tied_names(model)
    for fused_name, (candidate, parameter) in list(quantizable.items()):
        halves = {fused_name.removesuffix(parameter) + half: half for half in EXPERT_HALVES}
        if parameter == "gate_up_proj" and fused_name not in weights and halves.keys() <= weights.keys():
            experts, rows, columns = candidate.shapes[parameter]
            for name, half in halves.items():
                quantizable[name] = (candidate, half)
                ties[name] = [name]
                candidate.shapes[half] = (experts, rows // 2, columns)
    all_weights = {
        tied_name: weights.get(tied_name, weight)
        for name, weight in weights.items()
        for tied_name in ties.get(name, [name])
    }
    groups: dict[tuple[str, Layout], dict[str, Any]] = {}
    for name, (layout, _, _, update) in all_weights.items():
        with prefix_format_errors(name):
            if name not in quantizable:
                raise FormatError("it is packed in the checkpoint, but the model has no quantizable layer of that name")
            candidate, parameter = quantizable[name]
            shape = ((layout.experts,) if layout.experts else ()) + (layout.rows, layout.columns)
            if shape != candidate.shapes[parameter]:
                raise FormatError(
                    f"it is {list(shape)} in the checkpoint and {list(candidate.shapes[parameter])} in the model"
                )
            if update and name in weights and candidate.layer_type is not LINEAR:
                raise FormatError("it has an update in the checkpoint, which only a plain linear layer supports")
        groups.setdefault((ties[name][0], layout), {})[name] = quantizable[name]
    swap_in_quantized([(group, make_empty_weight(layout)) for (_, layout), group in groups.items()])
    for name, (_, qtype, note, update) in all_weights.items():
        candidate, parameter = quantizable[name]
        candidate.module.labels = {**candidate.module.labels, parameter: (qtype, note)}
        if update and name in weights and not get_update_rank(candidate.module):
            shapes = get_update_shapes(name, weights[name]).values()
            add_update(candidate.module, *(torch.empty(shape, dtype=torch.float32, device="meta") for shape in shapes))


def get_update_shapes(name: str, weight: WeightMetadata) -> dict[str, tuple[int, int]]:
    """Return the keys and shapes of the low-rank factors of the adapter that is merged into weight `name`."""
    shapes = (weight.update_rank, weight.layout.columns), (weight.layout.rows, weight.update_rank)
    prefix = name.removesuffix("weight")
    return {
        prefix + factor: shape for factor, shape in zip(UPDATE_FACTOR_NAMES, shapes, strict=True) if weight.update_rank
    }


def validate_update_tensors(weights: Mapping[str, WeightMetadata], tensors: Mapping[str, Tensor]) -> None:
    for name, weight in weights.items():
        for key, shape in get_update_shapes(name, weight).items():
            if key not in tensors or tensors[key].shape != shape or not tensors[key].is_floating_point():
                raise FormatError(
                    f"{key!r:.300}: the checkpoint describes floats {list(shape)}, but does not contain them"
                )


def validate_checkpoint_tensors(model: nn.Module, tensors: Mapping[str, Tensor]) -> None:
    """Validate a checkpoint's `tensors`, keyed by parameter name, against the empty layers of `model`."""
    packed_names: set[str] = set()
    for owners in find_weight_owners(model):
        packed_names |= owners.keys()
        if not owners.keys() & tensors.keys():
            raise FormatError(f"{next(iter(owners))!r}: the checkpoint describes this weight, but does not contain it")
        for full_name in owners.keys() & tensors.keys():
            layer, name = owners[full_name]
            with prefix_format_errors(full_name):
                validate_buffer(layer.get_packed_weight(name).layout, tensors[full_name])
    for name, parameter in model.named_parameters():
        if name not in packed_names and name in tensors and parameter.is_floating_point():
            validate_float_tensor(name, tensors[name])


def validate_state_to_save(model: nn.Module, state_dict: Mapping[str, Any]) -> None:
    """Raise ValueError unless the metadata of `model` also describes `state_dict`, which is about to be saved."""
    owners = {key: owner for tied_owners in find_weight_owners(model) for key, owner in tied_owners.items()}
    remedy = "Load it into a quantized model with `load_state_dict`, and save that model."
    for key, value in state_dict.items():
        if key not in owners:
            if isinstance(value, Tensor) and read_descriptor(value) is not None:
                raise ValueError(f"state_dict has packed bytes for {key!r}, which is float in the model. {remedy}")
            continue
        layer, name = owners[key]
        storage = layer.get_storage(name)
        with prefix_format_errors(key):
            if value.dtype != torch.uint8 or find_entry_layout(storage, value) != storage.weight.layout:
                raise ValueError(f"state_dict has {key!r} in another qtype than the model. {remedy}")
        if (rank := len(state_dict.get(key.removesuffix(name) + UPDATE_FACTOR_NAMES[0], ()))) != get_update_rank(layer):
            raise ValueError(
                f"{key!r} has a merged adapter of rank {rank} in state_dict, and {get_update_rank(layer)} in the model."
            )


def validate_float_tensor(name: str, tensor: Tensor) -> None:
    """Raise FormatError if `tensor`, which is about to be read as the float weight `name`, contains packed bytes."""
    if tensor.dtype == torch.uint8:
        raise FormatError(f"{name!r}: the checkpoint contains packed bytes for this weight, but no description")


def validate_loaded_weights(model: nn.Module) -> None:
    """Validate and align the packed bytes of each layer, before any kernel reads them."""
    for owners in find_weight_owners(model):
        for full_name, (layer, name) in owners.items():
            with prefix_format_errors(full_name):
                storage = layer.get_storage(name)
                weight = validate_buffer(storage.weight.layout, storage.buffer)
            if weight.data.data_ptr() % 4:  # kernels read 32-bit words, and safetensors does not align uint8
                assign_packed_weight(owners.values(), weight._replace(data=weight.data.clone()))
