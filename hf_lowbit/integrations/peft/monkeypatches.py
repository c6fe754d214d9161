"""Every patch of PEFT, each with its reason. They do not affect a model without quantized layers."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

from accelerate.utils import OffloadedWeightsLoader, PrefixedDataset, compare_versions
from transformers.utils.versions import require_version
from wrapt import wrap_function_wrapper

from hf_lowbit.conversion.convert import dequantize_model
from hf_lowbit.integrations.distributed.tensor_parallel import require_unsharded
from hf_lowbit.integrations.patching import wrap_imported_function
from hf_lowbit.layers.base import has_quantized_layers
from hf_lowbit.layers.class_swap import remove_mixin
from hf_lowbit.layers.weight_storage import PackedStorage
from hf_lowbit.model_patches.upcast import UpcastMixin, upcast_attention

from .adapter_state import dequantize_entries, find_packed_weights, plan_entry_load

MIN_PEFT_VERSION = "0.22"


def patch_peft(peft: Any) -> None:
    wrap_function_wrapper("peft.tuners.tuners_utils", "BaseTuner.inject_adapter", _inject_adapter)
    wrap_function_wrapper("peft.utils.other", "ModulesToSaveWrapper.update", _copy_trainable_module)
    if not compare_versions("peft", ">=", MIN_PEFT_VERSION):  # `_inject_adapter` rejects quantized models
        return
    wrap_function_wrapper("peft.tuners.tuners_utils", "BaseTuner._unload_and_optionally_merge", _unload_adapters)
    wrap_function_wrapper("peft.utils.save_and_load", "_find_mismatched_keys", _quantize_base_weights)
    wrap_function_wrapper("peft.tuners.trainable_tokens", "TrainableTokensLayer.merge", _merge_tokens)
    wrap_imported_function(peft.get_peft_model_state_dict, _get_float_state_dict)
    wrap_imported_function(peft.replace_lora_weights_loftq, _replace_lora_weights)
    wrap_imported_function(peft.tuners.lora.loraga.preprocess_loraga, _reject_lora_ga)


def _inject_adapter(original: Callable[..., Any], tuner: Any, args: Any, kwargs: Any) -> Any:
    """Initializers read and write the base weight as a float tensor, and PEFT has no hook for a new quantizer."""
    if not has_quantized_layers(tuner.model):
        return original(*args, **kwargs)
    require_unsharded(tuner.model)
    require_version(f"peft>={MIN_PEFT_VERSION}", "Quantized layers need a newer PEFT.")
    config = tuner.peft_config[args[1] if len(args) > 1 else kwargs["adapter_name"]]
    if getattr(config, "init_lora_weights", None) == "loftq":
        raise ValueError(
            'init_lora_weights="loftq" needs the float weights, and this model is already quantized. Add the adapter '
            "with the default initialization, then call `peft.replace_lora_weights_loftq(model, float_model_path)`."
        )
    from .adapter_layers import create_adapter_layer

    tuner._create_and_replace = partial(create_adapter_layer, tuner._create_and_replace)  # each method has its own
    upcast_attention(tuner.model)
    try:
        return original(*args, **kwargs)
    finally:
        del tuner._create_and_replace


def _unload_adapters(original: Callable[..., Any], tuner: Any, args: Any, kwargs: Any) -> Any:
    """Undo `upcast_attention`, so that the model computes exactly as it does once it is saved and loaded."""
    model = original(*args, **kwargs)
    for module in model.modules() if has_quantized_layers(model) else ():
        if type(module).__name__.endswith("Attention"):
            remove_mixin(module, UpcastMixin)
        hook = getattr(module, "_hf_hook", None)
        if hook is not None and isinstance(getattr(hook, "weights_map", None), dict):
            # PEFT's merge leaves a plain dict, and saving expects the mapping that Accelerate made.
            hook.weights_map = PrefixedDataset(OffloadedWeightsLoader(state_dict=hook.weights_map), "")
    return model


def _copy_trainable_module(original: Callable[..., Any], wrapper: Any, args: Any, kwargs: Any) -> Any:
    """`modules_to_save` trains a copy of a module, so that copy is float."""
    name = args[0] if args else kwargs["adapter_name"]
    if (
        name not in wrapper.modules_to_save
        and not kwargs.get("tied_module")
        and has_quantized_layers(wrapper.original_module)
    ):
        trainable_copy = copy.deepcopy(wrapper.original_module)
        dequantize_model(trainable_copy)
        wrapper.modules_to_save[name] = trainable_copy
    return original(*args, **kwargs)


def _get_float_state_dict(original: Callable[..., Any], _: Any, args: Any, kwargs: Any) -> Any:
    """PEFT copies embeddings and the head from `state_dict()`, whose packed bytes no other base model could load."""
    model = args[0] if args else kwargs["model"]
    state_dict = original(*args, **kwargs)
    for root in dict.fromkeys([model, getattr(model, "_orig_mod", model)]):  # the keys depend on `unwrap_compiled`
        state_dict = dequantize_entries(root, state_dict)
    return state_dict


def _quantize_base_weights(original: Callable[..., Any], _: Any, args: Any, kwargs: Any) -> Any:
    """The last step of `set_peft_model_state_dict` before it loads. It would compare float shapes with packed ones."""
    model, state_dict, *options = args
    packed_entries = {
        key: plan_entry_load(layer, name, state_dict[key])
        for key, (layer, name) in find_packed_weights(model).items()
        if key in state_dict and state_dict[key].shape == layer.get_storage(name).shape
    }
    other_entries = {key: value for key, value in state_dict.items() if key not in packed_entries}
    other_entries, mismatched_keys = original(model, other_entries, *options, **kwargs)
    return other_entries | {key: value for key, value in packed_entries.items() if value is not None}, mismatched_keys


def _merge_tokens(original: Callable[..., Any], layer: Any, args: Any, kwargs: Any) -> Any:
    """Rounding trained rows to fewer than 8 bits would undo much of their training."""
    storage = getattr(layer.get_base_layer().weight, "weight_storage", None)
    if isinstance(storage, PackedStorage):
        storage.widen_weight()
    return original(*args, **kwargs)


def _replace_lora_weights(original: Callable[..., Any], _: Any, args: Any, kwargs: Any) -> Any:
    """PEFT's `replace_lora_weights_loftq` finds only the layers of bitsandbytes."""
    if not has_quantized_layers(args[0] if args else kwargs["peft_model"]):
        return original(*args, **kwargs)
    from .loftq import initialize_from_residuals

    return initialize_from_residuals(*args, **kwargs)


def _reject_lora_ga(original: Callable[..., Any], _: Any, args: Any, kwargs: Any) -> Any:
    """LoRA-GA sets `requires_grad` on every target, which would dequantize the model."""
    if has_quantized_layers(args[0] if args else kwargs["model"]):
        raise ValueError(
            "LoRA-GA needs gradients of the float weights, and this model is quantized. "
            "Initialize the adapter on the float model, then call `hf_lowbit.quantize` on it."
        )
    return original(*args, **kwargs)
