"""The arguments of `from_pretrained` that govern downloads and memory mapping, which no quantizer hook receives."""

import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from types import MappingProxyType
from typing import Any

from transformers import PreTrainedModel

_HUB_OPTION_NAMES = ("token", "cache_dir", "revision", "subfolder", "local_files_only", "proxies")
_SECRET_OPTION_NAMES = ("token", "proxies")  # a proxy URL may contain a password
_OPTIONS_ATTRIBUTE = "_hf_lowbit_hub_options"

_load_arguments: ContextVar[Mapping[str, Any]] = ContextVar("load_arguments", default=MappingProxyType({}))
# A model stores only a key into this dict, so that pickling the model cannot leak a token.
_secret_options: dict[str, dict[str, Any]] = {}


def get_load_argument(name: str) -> Any:
    """Return an argument of the `from_pretrained` call in progress, or None if there is no such call or argument."""
    return _load_arguments.get().get(name)


def get_hub_options(model: Any = None) -> dict[str, Any]:
    """Return keyword arguments that fetch another file of `model`'s checkpoint as its weights were fetched.

    `cached_file` and every `from_pretrained` accept them. If `model` is None or is still loading, they are those of
    the `from_pretrained` call in progress.
    """
    if (stored_options := getattr(model, _OPTIONS_ATTRIBUTE, None)) is not None:
        public_options, secret_key = stored_options
        return public_options | _secret_options.get(secret_key, {})
    names = (*_HUB_OPTION_NAMES, "force_download", "trust_remote_code")
    return {name: value for name in names if (value := get_load_argument(name)) is not None}


def store_hub_options(model: Any) -> None:
    """Keep the options for `hf_lowbit.quantize`, which may have to fetch the tokenizer of a loaded model."""
    options = get_hub_options()
    options.pop("force_download", None)
    secret_key = None
    if secrets := {name: options.pop(name) for name in _SECRET_OPTION_NAMES if name in options}:
        secret_key = uuid.uuid4().hex
        _secret_options[secret_key] = secrets
    for module in model.modules():
        if isinstance(module, PreTrainedModel):
            setattr(module, _OPTIONS_ATTRIBUTE, (options, secret_key))


@contextmanager
def record_load_arguments(arguments: Mapping[str, Any]) -> Iterator[None]:
    """Make `arguments` those of the `from_pretrained` call in progress."""
    reset_token = _load_arguments.set(arguments)
    try:
        yield
    finally:
        _load_arguments.reset(reset_token)
