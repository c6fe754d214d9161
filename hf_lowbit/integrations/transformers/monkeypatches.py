"""Every patch of Transformers. Each wrapper's docstring gives its reason, and `original` is the wrapped function."""

# These are needed only once a model loads or is saved, and most import `transformers.modeling_utils`.
__lazy_modules__ = [
    "hf_lowbit.checkpoints.hub",
    "hf_lowbit.checkpoints.metadata",
    "hf_lowbit.checkpoints.variants",
    "hf_lowbit.integrations.distributed.tensor_parallel",
    "hf_lowbit.integrations.transformers.adapter_loading",
    "hf_lowbit.integrations.transformers.model_overrides",
    "hf_lowbit.load_options",
    "hf_lowbit.loading.third_party.detection",
]

import inspect
from collections.abc import Callable
from functools import partial, wraps
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi
from transformers import core_model_loading

from hf_lowbit.checkpoints.hub import RemoteCheckpoint
from hf_lowbit.checkpoints.metadata import validate_state_to_save
from hf_lowbit.checkpoints.variants import parse_variants, validate_directory
from hf_lowbit.config import LowBitConfig, read_json
from hf_lowbit.integrations.distributed.tensor_parallel import defer_distribution
from hf_lowbit.layers.base import has_quantized_layers
from hf_lowbit.load_options import record_load_arguments, store_hub_options
from hf_lowbit.loading.third_party.detection import select_lowbit_quantizer

from .adapter_loading import expose_packed_parameters, load_adapter_weight
from .model_overrides import QuantizedModelMixin, make_saveable_copy

Function = Callable[..., Any]


def patch_model_config(module: Any) -> None:
    """Transformers rejects a config.json that has a byte order mark."""
    module.PreTrainedConfig._dict_from_json_file = classmethod(
        lambda cls, path: cls._decode_special_floats(read_json(path))
    )


def patch_generation_config(module: Any) -> None:
    """Transformers silently ignores a generation_config.json that has a byte order mark."""
    module.GenerationConfig._dict_from_json_file = staticmethod(read_json)


def patch_modeling_utils(module: Any) -> None:
    _wrap_function(module, "get_hf_quantizer", _select_quantizer)
    _wrap_function(module.PreTrainedModel, "from_pretrained", _load_model)
    _wrap_function(module.PreTrainedModel, "_load_pretrained_model", _load_weights)
    _wrap_function(module.PreTrainedModel, "save_pretrained", _save_model)
    _wrap_function(module.PreTrainedModel, "_upload_modified_files", _upload_files)
    _wrap_function(module.DistributedMixin, "maybe_distribute_model", _distribute_model)
    _wrap_function(module.PeftAdapterMixin, "load_adapter", _load_adapter)
    _wrap_function(core_model_loading, "set_param_for_module", _set_parameter)


def _wrap_function(owner: Any, name: str, wrapper: Function) -> None:
    """Make a function, method or class method call `wrapper(original, *args, **kwargs)`, with `self` or `cls` first.

    The result is a plain function, so that a library that calls `from_pretrained.__func__` does not bypass it.
    """
    attribute = inspect.getattr_static(owner, name)
    is_decorated = isinstance(attribute, classmethod | staticmethod)
    original = attribute.__func__ if is_decorated else attribute

    @wraps(original)
    def call_wrapper(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    setattr(owner, name, type(attribute)(call_wrapper) if is_decorated else call_wrapper)


def _bind_arguments(original: Function, *args: Any, **kwargs: Any) -> dict[str, Any]:
    return inspect.signature(original).bind(*args, **kwargs).arguments


def _has_adapter(model: Any) -> bool:
    """Whether `model` saves only its adapter, which has no config.json."""
    return getattr(model, "_hf_peft_config_loaded", False)


def _select_quantizer(original: Function, config: Any, requested: Any, *args: Any, **kwargs: Any) -> Any:
    """A checkpoint's quantization config overrides the caller's, so a third-party checkpoint could not be imported."""
    if isinstance(requested, LowBitConfig):
        return select_lowbit_quantizer(original, config, requested, *args, **kwargs)
    return original(config, requested, *args, **kwargs)


def _load_model(original: Function, cls: type, pretrained_model_name_or_path: Any, *args: Any, **kwargs: Any) -> Any:
    """No quantizer hook receives the Hub options or `disable_mmap`."""
    with record_load_arguments(kwargs | {"pretrained_model_name_or_path": pretrained_model_name_or_path}):
        result = original(cls, pretrained_model_name_or_path, *args, **kwargs)
        store_hub_options(result[0] if isinstance(result, tuple) else result)
        return result


def _load_weights(
    original: Function, model: Any, state_dict: Any, checkpoint_files: Any, load_config: Any, *args: Any, **kwargs: Any
) -> Any:
    """Linux refuses safetensors' mapping of a file that is larger than memory, as that of a lookup table may be."""
    if state_dict is None and hasattr(load_config.hf_quantizer, "map_table_checkpoint"):
        state_dict = load_config.hf_quantizer.map_table_checkpoint(checkpoint_files)
    return original(model, state_dict, checkpoint_files, load_config, *args, **kwargs)


def _save_model(original: Function, model: Any, *args: Any, **kwargs: Any) -> Any:
    """A model with no quantizer would save packed bytes without metadata, or replace a quantized variant's config."""
    if isinstance(model, QuantizedModelMixin) and has_quantized_layers(model):
        return original(model, *args, **kwargs)
    if has_quantized_layers(model):
        return make_saveable_copy(model).save_pretrained(*args, **kwargs)
    arguments = _bind_arguments(original, model, *args, **kwargs)
    if not _has_adapter(model):
        validate_directory(Path(arguments["save_directory"]), arguments.get("variant"), None)
    if arguments.get("state_dict") is not None:
        validate_state_to_save(model, arguments["state_dict"])
    return original(model, *args, **kwargs)


def _upload_files(original: Function, model: Any, *args: Any, **kwargs: Any) -> Any:
    """A float model's push would replace the config.json of a quantized variant in the repository."""
    if not _has_adapter(model) and not has_quantized_layers(model):
        arguments = _bind_arguments(original, model, *args, **kwargs)
        timestamps = arguments["files_timestamps"]
        paths = Path(arguments["working_dir"]).iterdir()
        modified_names = [path.name for path in paths if path.stat().st_mtime > timestamps.get(path.name, -1)]
        for variant in set(parse_variants(modified_names).values()):
            api = HfApi(token=arguments.get("token"))
            remote = RemoteCheckpoint(api=api, repo_id=arguments["repo_id"], revision=arguments.get("revision"))
            remote.validate_variants(variant, None)
    return original(model, *args, **kwargs)


def _distribute_model(original: Function, cls: type, model: Any, *args: Any, **kwargs: Any) -> Any:
    """Transformers shards a model before it loads the weights, but weights are quantized whole."""
    apply_plan = partial(original, cls, model, *args, **kwargs)
    return model if defer_distribution(model, apply_plan) else apply_plan()


def _load_adapter(original: Function, model: Any, *args: Any, **kwargs: Any) -> Any:
    """Each loaded tensor is cast to the dtype of its entry in `state_dict()`, so that entry must not be bytes."""
    with model.register_state_dict_post_hook(expose_packed_parameters):
        return original(model, *args, **kwargs)


def _set_parameter(original: Function, *args: Any, **kwargs: Any) -> None:
    """An adapter's embeddings and head are assigned as float parameters, which would dequantize and untie them."""
    if not load_adapter_weight(*args, **kwargs):
        original(*args, **kwargs)
