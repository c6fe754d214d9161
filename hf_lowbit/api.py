"""Quantizing, saving and loading any `nn.Module`, or a single tensor."""

import copy
import os
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel

from . import model_patches, quantization
from .checkpoints import single_file
from .config import DEFAULT_QTYPE, QUANT_METHOD, LowBitConfig
from .conversion import convert, diffusers_models
from .conversion.embedding_offload import place_embeddings
from .conversion.plan import make_plan
from .formats import BlockedWeight
from .formats.qtypes import find_qtype
from .integrations.transformers.model_overrides import prepare_containers
from .layers.base import has_quantized_layers
from .mapped_files import can_map_checkpoint
from .quantizer import LowBitQuantizer


def quantize[M](module: M, config: LowBitConfig | str | None = None, example_inputs: Any = None) -> M:
    """Quantize a module in place, and return it. If that fails, its weights are unchanged.

    Args:
        module: A float model, a part of one, a single layer or a Diffusers pipeline.
        config: A `LowBitConfig`, or the name of a qtype.
        example_inputs: The module's arguments: a tensor, a tuple of arguments or a dict of keyword
            arguments. They are the calibration data. A Transformers model needs none.
    """
    root = _as_module(module)
    config = config if isinstance(config, LowBitConfig) else LowBitConfig(config)
    plan_overrides = model_patches.patch_float_model(root, config)
    if isinstance(root, diffusers_models.PipelineModule):
        plan_overrides.keep_float |= root.get_skip_reasons()
    plan = make_plan(root, config, plan_overrides)
    if not plan.weights:
        reasons = "".join(
            f" {name or 'It'} stays float: {reason}." for name, reason in list(plan.skip_reasons.items())[:3]
        )
        raise ValueError(f"This {type(module).__name__} has no float layer to quantize.{reasons}")
    _prepare_adapters(root, {candidate.module for candidate in plan.modules})
    convert.convert_in_memory(root, plan, config, example_inputs)
    convert.record_skip_reasons(root, plan.skip_reasons)
    _finalize_module(root, config, is_mapped=False)
    return module


def save(module: object, path: str | os.PathLike[str]) -> None:
    """Write a module's packed and float tensors to one safetensors file. An old file is replaced atomically."""
    root = _as_module(module)
    single_file.write_module(root, convert.get_recorded_config(root), path)


def load[M](module: M, path: str | os.PathLike[str], config: LowBitConfig | None = None) -> M:
    """Load a module's tensors from a file that `save` wrote, in place, and return it.

    Args:
        module: Of the saved architecture: freshly built, or empty on the meta device. It keeps its dtype and device.
        path: The file, which is memory-mapped.
        config: Only for its run-time options, `optimize_model` and `embedding_device`.
    """
    root = _as_module(module)
    saved_config, file_tensors = single_file.read_module_file(path)
    config = saved_config.merge_runtime_options(config)
    if has_quantized_layers(root):
        raise ValueError(f"This {type(module).__name__} is already quantized. `load` takes a float or an empty one.")
    single_file.load_into_module(
        root, saved_config.description or {}, file_tensors, model_patches.patch_float_model(root, config)
    )
    _prepare_adapters(root, set(filter(has_quantized_layers, root.modules())))
    _finalize_module(root, config, is_mapped=can_map_checkpoint(path))
    return module


def quantize_tensor(weight: Tensor, qtype: str = DEFAULT_QTYPE, block_size: int | None = None) -> BlockedWeight:
    """Return the packed form of a float matrix [out, in], for `linear` and `dequantize_tensor`."""
    if not isinstance(weight, Tensor) or weight.ndim != 2 or not weight.is_floating_point():
        actual = (
            f"{weight.dtype} of shape {list(weight.shape)}" if isinstance(weight, Tensor) else type(weight).__name__
        )
        raise ValueError(f"quantize_tensor takes a float matrix [out, in], not {actual}")
    return quantization.quantize_weight(weight.detach(), find_qtype(qtype, block_size))


def _as_module(value: object) -> nn.Module:
    if diffusers_models.is_diffusers_instance(value, "DiffusionPipeline"):
        return diffusers_models.PipelineModule(value)
    if not isinstance(value, nn.Module):
        raise TypeError(f"Expected an nn.Module, not {type(value).__name__}. For a tensor, use quantize_tensor.")
    return value


def _prepare_adapters(root: nn.Module, base_layers: set[nn.Module]) -> None:
    """Give the adapter layers around `base_layers` what they would have if they were added after quantization."""
    adapter_layers: list[Any] = [module for module in root.modules() if hasattr(type(module), "get_base_layer")]
    if adapter_layers := [layer for layer in adapter_layers if layer.get_base_layer() in base_layers]:
        from .integrations.peft.adapter_layers import add_adapter_mixins  # imports PEFT

        for layer in adapter_layers:
            add_adapter_mixins(layer)


def _find_outermost_models(module: nn.Module) -> Iterator[Any]:
    if isinstance(module, PreTrainedModel):
        yield module
    else:
        for child in module.children():
            yield from _find_outermost_models(child)


def _finalize_module(module: nn.Module, config: LowBitConfig, is_mapped: bool) -> None:
    config = copy.copy(config)
    config.calibration = None
    config.description = None
    convert.record_config(module, config)
    for submodule in filter(has_quantized_layers, module.modules()):
        diffusers_models.disable_save_pretrained(submodule)
        if isinstance(submodule, nn.TransformerEncoder):
            submodule.use_nested_tensor = False  # that path passes every layer's weights to a float kernel
    # Each Transformers model becomes what `from_pretrained` would have returned, so that `save_pretrained` works.
    models = list(filter(has_quantized_layers, _find_outermost_models(module)))
    for model in models:
        shared_config = model.config
        own_config = copy.copy(model.config)  # other models may have been built from the same one
        for submodule in model.modules():
            if vars(submodule).get("config") is shared_config:
                submodule.config = own_config
        model.is_quantized = True
        model.quantization_method = QUANT_METHOD
        model.hf_quantizer = LowBitQuantizer(config, pre_quantized=False)
        own_config.quantization_config = model.hf_quantizer.quantization_config
        model.hf_quantizer.finalize_model(model, is_mapped)
    if not models:
        place_embeddings(module, config.embedding_device, is_mapped)
        model_patches.patch_quantized_model(module, config)
    prepare_containers(module)
