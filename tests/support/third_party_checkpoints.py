"""Saves tiny models as checkpoints in third-party quantized formats."""

import json

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from tests.support.models import save_tiny_model
from tests.support.third_party_packers import GroupQuantizedMatrix, add_key_prefix, make_gptq_config

_EXPERT_COUNT_KEYS = {"mixtral": "num_local_experts", "qwen3_moe": "num_experts"}


def make_tensor_factory(pack_method=GroupQuantizedMatrix.pack_gptq, **quantization_options):
    """Return a function that maps (rows, columns) to random packed tensors and their float weight."""

    def make_tensors(rows, columns):
        quantized = GroupQuantizedMatrix.generate_random(rows, columns, **quantization_options)
        return pack_method(quantized), quantized.float_weight

    return make_tensors


def is_projection(module_name):
    """Return whether `module_name` is inside a decoder layer and is not a router."""
    is_in_layer = any(component.isdigit() for component in module_name.split("."))
    return is_in_layer and not module_name.endswith((".gate", "_gate", ".router"))


def overwrite_checkpoint(directory, tensors, **config_updates):
    save_file({key: tensor.contiguous() for key, tensor in tensors.items()}, directory / "model.safetensors")
    config_path = directory / "config.json"
    config_path.write_text(json.dumps(json.loads(config_path.read_text()) | config_updates))


def save_third_party_checkpoint(
    directory,
    quantization_config=None,
    make_tensors=None,
    model_type="llama",
    should_quantize=is_projection,
    extra_tensors=None,
    **model_options,
):
    """Save a quantized checkpoint in `directory`, and return the equivalent float model.

    The default format is GPTQ with `desc_act`. An empty `quantization_config` is saved as null.
    `extra_tensors`, keyed by suffix, are added to each quantized module.
    """
    if quantization_config is None:
        quantization_config = make_gptq_config(desc_act=True)
    make_tensors = make_tensors or make_tensor_factory(shuffled=True)
    if model_type in _EXPERT_COUNT_KEYS:  # route every token to every expert, so that rounding cannot change routing
        model_options |= {_EXPERT_COUNT_KEYS[model_type]: 12, "num_experts_per_tok": 12}
    float_tensors = load_file(save_tiny_model(directory, model_type, **model_options) / "model.safetensors")
    tensors = dict(float_tensors)
    orient_weight = torch.t if model_type == "gpt2" else torch.clone  # Conv1D stores the transpose
    for key, weight in list(float_tensors.items()):
        module_name = key.removesuffix(".weight")
        if weight.ndim == 2 and module_name != key and should_quantize(module_name):
            packed_tensors, float_weight = make_tensors(*orient_weight(tensors.pop(key)).shape)
            packed_tensors |= {suffix: tensor.clone() for suffix, tensor in (extra_tensors or {}).items()}
            tensors |= add_key_prefix(module_name, packed_tensors)
            float_tensors[key] = orient_weight(float_weight)
    overwrite_checkpoint(directory, float_tensors)
    float_model = AutoModelForCausalLM.from_pretrained(directory, disable_mmap=True)
    overwrite_checkpoint(directory, tensors, quantization_config=quantization_config or None)
    return float_model
