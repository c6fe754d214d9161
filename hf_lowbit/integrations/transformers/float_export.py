"""`export_float`: writes a quantized model as a float checkpoint, which loads without this package."""

import copy
import json
import os
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import align_module_device
from huggingface_hub import split_torch_state_dict_into_shards
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.dynamic_module_utils import custom_object_save
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME

from hf_lowbit.integrations.distributed.tensor_parallel import require_unsharded
from hf_lowbit.layers import QuantizedLayer
from hf_lowbit.layers.class_swap import get_original_class
from hf_lowbit.layers.float_shapes import make_meta_float_module
from hf_lowbit.layers.low_rank_linear import get_update_rank
from hf_lowbit.layers.tied_weights import find_parameter_owners
from hf_lowbit.module_patterns import join_name


def export_float(
    model: Any, folder: str | os.PathLike[str], dtype: torch.dtype = torch.bfloat16, max_shard_size: int | str = "1GB"
) -> None:
    """Dequantize layer by layer into a new directory. The model is not changed, and one shard is in memory at a time.

    Args:
        model: A quantized Transformers model. Merge any adapter into it first.
        folder: It must be empty, or not exist.
        dtype: Of the weights. Tensors that the model keeps in a wider dtype than its own keep that dtype.
        max_shard_size: As in `save_pretrained`.
    """
    if not isinstance(model, PreTrainedModel) or getattr(model, "peft_config", None):
        raise TypeError("export_float takes a Transformers model without adapters. Call merge_and_unload() first.")
    if not dtype.is_floating_point:
        raise TypeError(f"export_float writes floats, not {dtype}")
    require_unsharded(model)
    folder = Path(folder)
    if folder.exists() and any(folder.iterdir()):
        raise FileExistsError(f"{folder} is not empty. export_float writes to a new directory.")
    meta_tensors, readers, is_tied = _plan_export(model, dtype)
    shards = split_torch_state_dict_into_shards(meta_tensors, max_shard_size=max_shard_size)
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".exporting-", dir=folder) as name:
        staging = Path(name)
        for filename, keys in shards.filename_to_tensors.items():
            tensors = {key: readers[key]().to("cpu", meta_tensors[key].dtype, copy=True).contiguous() for key in keys}
            save_file(tensors, staging / filename, {"format": "pt"})
            del tensors
        if shards.is_sharded:
            index = {"metadata": shards.metadata, "weight_map": shards.tensor_to_filename}
            (staging / SAFE_WEIGHTS_INDEX_NAME).write_text(json.dumps(index, indent=2))
        _write_configs(model, staging, dtype, is_tied)
        for path in staging.iterdir():
            path.replace(folder / path.name)


def _plan_export(model: Any, dtype: torch.dtype) -> tuple[dict[str, Tensor], dict[str, Callable[[], Tensor]], bool]:
    """Return a meta tensor and a reader function for each key, and whether the head is tied to the embedding."""
    readers: dict[str, Callable[[], Tensor]] = {}
    meta_tensors = {}
    aliases = set(model.all_tied_weights_keys).intersection(
        alias
        for owners in find_parameter_owners(model)
        for alias in [key for key, (module, _) in owners.items() if not get_update_rank(module)][1:]
    )
    for prefix, module in model.named_modules(remove_duplicate=False):
        float_module = make_meta_float_module(module) if isinstance(module, QuantizedLayer) else module
        for name, tensor in (float_module._parameters | float_module._buffers).items():
            if tensor is None or name in float_module._non_persistent_buffers_set:
                continue
            key = join_name(prefix, name)
            if key in aliases:
                continue
            keeps_dtype = not tensor.is_floating_point() or tensor.itemsize > model.dtype.itemsize
            meta_tensors[key] = torch.empty(tensor.shape, dtype=tensor.dtype if keeps_dtype else dtype, device="meta")
            readers[key] = partial(_read_tensor, module, name, meta_tensors[key].dtype)
    return meta_tensors, readers, bool(aliases)


def _read_tensor(module: nn.Module, name: str, dtype: torch.dtype) -> Tensor:
    with align_module_device(module, "cpu" if hasattr(module, "_hf_hook") else None):
        tensor = (module._parameters | module._buffers).get(name)
        if isinstance(module, QuantizedLayer) and (tensor is None or name in module.layouts):
            module = module.to_float(dtype)
        return getattr(module, name).detach()


def _write_configs(model: Any, directory: Path, dtype: torch.dtype, is_tied: bool) -> None:
    config = copy.deepcopy(model.config)
    vars(config).pop("quantization_config", None)
    config.dtype = dtype
    config.architectures = [get_original_class(model).__name__]
    if not is_tied and getattr(config, "tie_word_embeddings", False):
        config.tie_word_embeddings = False
    if model.is_remote_code():
        custom_object_save(model, directory, config=config)
    config.save_pretrained(directory)
    if model.can_generate():
        model.generation_config.save_pretrained(directory)
