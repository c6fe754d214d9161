"""Config values, forward parameters and the cache of any model."""

import inspect
from typing import Any

from torch import nn


def get_config_value(model: nn.Module, name: str, default: Any = None) -> Any:
    """Return the first `name` that is not None in the model's config, text or decoder config, or generation config."""
    config = getattr(model, "config", None)
    sub_configs = (getattr(config, attribute, None) for attribute in ("text_config", "decoder"))
    sources = (config, *sub_configs, getattr(model, "generation_config", None))
    return next((value for source in sources if (value := getattr(source, name, None)) is not None), default)


def get_forward_parameters(model: nn.Module) -> set[str]:
    return set(inspect.signature(model.forward).parameters)


def get_cache_kwargs(output: Any) -> dict[str, Any]:
    """Return the cache in a model's `output` as keyword arguments for the next forward pass."""
    return {name: output[name] for name in output.keys() & {"cache", "past_key_values", "cache_params", "state"}}
