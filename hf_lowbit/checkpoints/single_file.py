"""Saves and loads any `nn.Module` as one self-describing safetensors file."""

import json
import os
import tempfile
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn

from hf_lowbit.config import LowBitConfig
from hf_lowbit.conversion.convert import record_skip_reasons
from hf_lowbit.conversion.embedding_offload import enable_table_readahead, install_table
from hf_lowbit.conversion.lookup_tables import find_mapped_tables
from hf_lowbit.formats import BlockedWeight, FormatError
from hf_lowbit.formats.descriptor import validate_buffer
from hf_lowbit.layers.quantized_tensor import get_packed_storage
from hf_lowbit.layers.tied_weights import find_weight_owners, group_tied_names, tie_parameters
from hf_lowbit.mapped_files import MappedFiles, sync_path
from hf_lowbit.model_patches import PlanOverrides

from .metadata import (
    WeightMetadata,
    build_metadata,
    get_update_shapes,
    parse_skip_reasons,
    parse_weight_metadata,
    prefix_format_errors,
    swap_in_empty_layers,
    validate_loaded_weights,
    validate_update_tensors,
)

FILE_NAME = "lowbit.safetensors"  # used if the path is a directory
_CONFIG_KEY = "quantization_config"


def _resolve_path(path: str | os.PathLike[str]) -> Path:
    return Path(path) / FILE_NAME if os.path.isdir(path) else Path(path)


def _get_tensors(module: nn.Module) -> dict[str, Tensor]:
    """Return all parameters and buffers. An empty module also lacks the buffers that a state dict omits."""
    return dict(module.named_parameters(remove_duplicate=False)) | dict(module.named_buffers(remove_duplicate=False))


def write_module(module: nn.Module, config: LowBitConfig, path: str | os.PathLike[str]) -> None:
    tensors: dict[str, Tensor] = {}
    addresses = set()
    module_tensors = _get_tensors(module)
    aliases = {alias: name for name, *others in group_tied_names(module_tensors.items()) for alias in others}
    for name, tensor in module_tensors.items():
        if name in aliases:
            continue
        if tensor.is_meta:
            raise ValueError(f"Cannot save {name}: it is on the meta device, with no values")
        if (packed_storage := get_packed_storage(tensor)) is not None:
            tensor = packed_storage.get_described_buffer()
        address = tensor.untyped_storage().data_ptr()  # safetensors rejects tensors that share a storage
        tensors[name] = (tensor.clone() if address in addresses else tensor).detach().contiguous()
        addresses.add(address)
    metadata = {
        "format": "pt",
        _CONFIG_KEY: json.dumps(config.to_dict() | build_metadata(module)),
        "aliases": json.dumps(aliases),
    }
    output_path = _resolve_path(path)
    output_path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{output_path.name[:100]}-", dir=output_path.parent) as staging:
        staged_path = Path(staging) / FILE_NAME
        with enable_table_readahead(module):
            save_file(tensors, staged_path, metadata)
        sync_path(staged_path)
        staged_path.replace(output_path)
    sync_path(output_path.parent)


def read_module_file(path: str | os.PathLike[str]) -> tuple[LowBitConfig, dict[str, Tensor]]:
    """Return the config of the file at `path`, and its memory-mapped tensors under each of their aliases."""
    files = MappedFiles([])
    files.add_file(os.fspath(_resolve_path(path)))
    if _CONFIG_KEY not in files.metadata:
        raise FormatError(
            f"{path} was not written by hf_lowbit.save. Use from_pretrained for the output of save_pretrained."
        )
    try:
        fields = dict(json.loads(files.metadata[_CONFIG_KEY]))
        aliases = {
            name: files.tensors[first_name] for name, first_name in dict(json.loads(files.metadata["aliases"])).items()
        }
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise FormatError(f"{path} has damaged metadata: {error!r:.200}") from error
    return LowBitConfig.from_dict(fields), files.tensors | aliases


def load_into_module(
    module: nn.Module, description: dict[str, Any], file_tensors: dict[str, Tensor], plan_overrides: PlanOverrides
) -> None:
    """Load `file_tensors` into a float or empty `module`, which is unchanged if they do not match it."""
    weights = parse_weight_metadata(description)
    reasons = parse_skip_reasons(description)
    module_tensors = _get_tensors(module)
    state = module.state_dict(keep_vars=True)
    module_tensors = {name: tensor for name, tensor in module_tensors.items() if name in state or tensor.is_meta}
    update_keys = {key for name, weight in weights.items() for key in get_update_shapes(name, weight)}
    _validate_tensors(module_tensors, file_tensors, weights, expected_keys=_get_tensors(module).keys() | update_keys)
    validate_update_tensors(weights, file_tensors)
    swap_in_empty_layers(module, weights, plan_overrides)
    packed_names: set[str] = set()
    table_names = find_mapped_tables(module).keys()
    for owners in find_weight_owners(module):
        packed_names |= owners.keys()
        name = next(name for name in owners if name in weights)
        device = module_tensors[name].device if name in module_tensors and not module_tensors[name].is_meta else "cpu"
        layer, local_name = owners[name]
        weight = BlockedWeight(layout=weights[name].layout, data=file_tensors[name])
        if name in table_names:
            install_table(module, layer, weight, torch.device(device))
        else:
            layer.set_packed_weight(local_name, weight._replace(data=weight.data.to(device)))
        tie_parameters([(layer, local_name), *owners.values()])
    for name in update_keys:
        parent_name, _, local_name = name.rpartition(".")
        parent = module.get_submodule(parent_name)
        parent._buffers[local_name] = file_tensors[name].to(next(parent.parameters()).device)
    loaded: dict[int, Tensor] = {}
    for name, current in module_tensors.items():
        if name in packed_names or name not in file_tensors:
            continue
        if id(current) not in loaded:
            value = file_tensors[name].to("cpu" if current.is_meta else current.device, current.dtype)
            loaded[id(current)] = (
                nn.Parameter(value, current.requires_grad) if isinstance(current, nn.Parameter) else value
            )
        parent_name, _, local_name = name.rpartition(".")
        parent = module.get_submodule(parent_name)
        # Not `setattr`, which inside `init_empty_weights` would move it back to the meta device.
        (parent._parameters if isinstance(current, nn.Parameter) else parent._buffers)[local_name] = loaded[id(current)]  # type: ignore[assignment]
    validate_loaded_weights(module)
    record_skip_reasons(module, reasons)


def _validate_tensors(
    module_tensors: dict[str, Tensor],
    file_tensors: dict[str, Tensor],
    weights: dict[str, WeightMetadata],
    expected_keys: Any,
) -> None:
    split_layers = {
        name.rpartition(".")[0] for name in weights.keys() - module_tensors.keys()
    }  # layers packed under other names
    missing = [
        name for name in module_tensors if name not in file_tensors and name.rpartition(".")[0] not in split_layers
    ]
    if missing := sorted({*missing, *weights.keys() - file_tensors.keys()}):
        raise FormatError(f"The file lacks {len(missing)} of the module's tensors: {missing[:5]!r:.1000}")
    if unexpected := sorted(file_tensors.keys() - expected_keys - weights.keys()):
        raise FormatError(f"The file has {len(unexpected)} unexpected keys: {unexpected[:5]!r:.1000}")
    for name, tensor in file_tensors.items():
        with prefix_format_errors(name):
            if name in weights:
                validate_buffer(weights[name].layout, tensor)
            elif name in module_tensors and (tensor.shape, tensor.is_floating_point()) != (
                module_tensors[name].shape,
                module_tensors[name].is_floating_point(),
            ):
                raise FormatError(
                    f"it is {tensor.dtype} {list(tensor.shape)} in the file, "
                    f"and {module_tensors[name].dtype} {list(module_tensors[name].shape)} in the module"
                )
