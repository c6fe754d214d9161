"""Assigns packed bytes to the device or the offload store that the model's device map specifies."""

import os
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers.integrations.accelerate import load_offloaded_parameter

from hf_lowbit.formats import BlockedWeight
from hf_lowbit.formats.descriptor import append_descriptor
from hf_lowbit.layers import QuantizedLayer
from hf_lowbit.layers.tied_weights import WeightOwners, tie_parameters
from hf_lowbit.mapped_files import MappedFiles, copy_to_temporary_mapping


def assign_packed_weight(owners: WeightOwners, weight: BlockedWeight) -> None:
    """Assign `weight` to each (layer, parameter name) of `owners`, on the layer's device or in its offload store."""
    by_device: dict[torch.device, list[tuple[QuantizedLayer, str]]] = {}
    buffer = None
    for layer, name in owners:
        device = layer.get_storage(name).device
        if (offloaded := layer.get_offload_map()) is not None:
            store = offloaded.dataset
            key = offloaded.prefix + name
            device = torch.device("meta")
            if buffer is None:
                index_entry = store.index.get(key) if store.index else None
                directory = index_entry and (store.save_folder or os.path.dirname(index_entry["safetensors_file"]))
                buffer = append_descriptor(weight).cpu()
                buffer = copy_to_temporary_mapping(buffer, directory) if index_entry else buffer
            store.state_dict[key] = buffer  # Accelerate reads this before its files
        by_device.setdefault(device, []).append((layer, name))
    for device, tied_owners in by_device.items():
        layer, name = tied_owners[0]
        layer.set_packed_weight(name, weight._replace(data=weight.data.to(device)))
        tie_parameters(tied_owners)


def map_offloaded_tensors(model: nn.Module, directory: Path) -> None:
    """Map the offloaded tensors that Accelerate reads by path from `directory`, whose files are about to change."""
    map_tensors = cache(lambda path: MappedFiles([path]).tensors)
    weights_maps = [getattr(getattr(module, "_hf_hook", None), "weights_map", None) for module in model.modules()]
    for store in {
        id(weights_map.dataset): weights_map.dataset for weights_map in weights_maps if weights_map is not None
    }.values():
        for name, entry in (store.index or {}).items():
            path = entry.get("safetensors_file")
            if path and name not in store.state_dict and Path(path).parent.resolve() == directory.resolve():
                store.state_dict[name] = map_tensors(path)[entry.get("weight_name", name)].to(
                    getattr(torch, entry["dtype"])
                )


def offload_tied_weights(model: Any) -> None:
    """Add tied weights to the offload store. Transformers offloads only the tensors that the checkpoint contains."""
    for names in model.all_tied_weights_keys.items():
        owners = [(model.get_submodule(owner), name) for owner, _, name in (name.rpartition(".") for name in names)]
        if all(isinstance(layer, QuantizedLayer) for layer, _ in owners):
            for (layer, name), (other, other_name) in (owners, owners[::-1]):
                if (offloaded := layer.get_offload_map()) is not None:
                    store = offloaded.dataset
                    key = offloaded.prefix + name
                    if key not in store.state_dict and key not in (store.index or ()):
                        store.state_dict[key] = append_descriptor(other.load_packed_weight(other_name)).cpu()


def tie_offloaded_weights(model: Any) -> None:
    """Restore ties before a save. Accelerate gives each offloaded module its own parameters."""
    for names in model.all_tied_weights_keys.items():
        owners = [(model.get_submodule(owner), name) for owner, _, name in (name.rpartition(".") for name in names)]
        parameters = [(module._parameters | module._buffers)[name] for module, name in owners]
        if any(parameter.is_meta for parameter in parameters):
            values = [
                module.load_packed_weight(name).data
                if name in getattr(module, "layouts", ())
                else load_offloaded_parameter(model, full_name)
                if parameter.is_meta
                else parameter
                for full_name, (module, name), parameter in zip(names, owners, parameters, strict=True)
            ]
            if torch.equal(*(value.cpu() for value in values)):
                shared = min(reversed(parameters), key=lambda parameter: parameter.is_meta)
                for module, name in owners:
                    setattr(module, name, shared)
