"""The methods of `PreTrainedModel` that a quantized model overrides."""

import copy
from typing import Any

from torch import nn
from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING

from hf_lowbit.checkpoints import atomic_save
from hf_lowbit.config import QUANT_METHOD
from hf_lowbit.conversion import resize_embeddings
from hf_lowbit.conversion.convert import get_recorded_config
from hf_lowbit.layers.base import has_quantized_layers
from hf_lowbit.layers.class_swap import Mixin, add_mixin, copy_module_as
from hf_lowbit.layers.state_dict import validate_state_dict
from hf_lowbit.reporting import count_bytes


class PackedFootprintMixin(Mixin):
    """Any model that contains quantized layers and has `get_memory_footprint`."""

    get_memory_footprint = count_bytes


def prepare_containers(root: nn.Module) -> None:
    """Make `root` validate state dicts before it loads them, and each model in it count packed bytes."""
    for module in list(root.modules()):
        if hasattr(type(module), "get_memory_footprint") and has_quantized_layers(module):
            add_mixin(module, PackedFootprintMixin)
    if all(getattr(hook, "hook", None) is not validate_state_dict for hook in root._load_state_dict_pre_hooks.values()):
        root.register_load_state_dict_pre_hook(validate_state_dict)


class QuantizedModelMixin(Mixin):
    save_pretrained = atomic_save.save_pretrained
    push_to_hub = atomic_save.push_to_hub
    resize_token_embeddings = resize_embeddings.resize_token_embeddings
    # Transformers rejects these two for every quantized model, but they do not affect packed bytes.
    half = nn.Module.half
    float = nn.Module.float
    # PEFT's `prepare_model_for_kbit_training` recognizes quantized models by a list of flags. Nothing else reads it.
    hqq_quantized = True

    def _get_candidate_generator(self, generation_config: Any, *args: Any, **kwargs: Any) -> Any:
        """`use_mtp` loads float layers from the source checkpoint, with the conversions that quantizing discards."""
        model: Any = self
        if generation_config.use_mtp:
            model = copy_module_as(self, type(self))
            model._weight_conversions = None  # Transformers then uses those of the architecture
        return super(Mixin, model)._get_candidate_generator(generation_config, *args, **kwargs)  # type: ignore[misc]

    def unpatch(self) -> None:
        for module in self.modules():
            vars(getattr(module, "config", module)).pop("_is_quantized", None)
        super().unpatch()


def make_saveable_copy(model: Any) -> Any:
    """Return a shallow copy, with its own quantizer, of a model that contains or is part of a quantized model."""
    shallow_copy = copy_module_as(model, type(model))
    shallow_copy.config = copy.copy(model.config)
    shallow_copy._weight_conversions = []
    shallow_copy.hf_quantizer = AUTO_QUANTIZER_MAPPING[QUANT_METHOD](get_recorded_config(model), pre_quantized=False)
    add_mixin(shallow_copy, QuantizedModelMixin)
    return shallow_copy
