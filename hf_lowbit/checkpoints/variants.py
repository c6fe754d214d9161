"""Weight variants, such as `model.fp16.safetensors`. One config.json describes every variant in its directory."""

import json
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from transformers.utils import CONFIG_NAME

from hf_lowbit.config import QUANT_METHOD

from .metadata import parse_weight_metadata

STAGING_PREFIX = ".saving-"
_WEIGHT_FILE_PATTERNS = (
    re.compile(r"(?:model|pytorch_model)(?:\.(?P<variant>.*?))?(?:-\d{5}-of-\d{5})?\.(?:safetensors|bin)"),
    re.compile(r"(?:model\.safetensors|pytorch_model\.bin)\.index(?:\.(?P<variant>.*))?\.json"),
)
_IGNORED_CONFIG_KEYS = ("transformers_version", "use_cache")  # they do not affect logits


def parse_variants(filenames: Iterable[str]) -> dict[str, str | None]:
    """Map each weight or index file among `filenames` to its variant, which is None for the default weights."""
    return {
        filename: match["variant"]
        for filename in filenames
        for pattern in _WEIGHT_FILE_PATTERNS
        if (match := pattern.fullmatch(filename))
    }


def find_variant_files(filenames: Iterable[str], variant: str | None) -> set[str]:
    """Return the safetensors files and index of `variant`, which a save of that variant replaces."""
    return {name for name, other in parse_variants(filenames).items() if other == variant and name.startswith("model")}


def find_other_variant_files(filenames: Iterable[str], variant: str | None) -> set[str]:
    return {name for name, other in parse_variants(filenames).items() if other != variant}


def parse_config(content: bytes | None) -> dict[str, Any]:
    """Parse a config.json. A missing or invalid one describes no weights, and yields {}."""
    try:
        return dict(json.loads(content or b"{}"))
    except (ValueError, TypeError, RecursionError):
        return {}


def read_config(directory: Path) -> dict[str, Any]:
    path = directory / CONFIG_NAME
    return parse_config(path.read_bytes() if path.is_file() else None)


def is_lowbit_config(config: dict[str, Any]) -> bool:
    quantization = config.get("quantization_config")
    return isinstance(quantization, dict) and quantization.get("quant_method") == QUANT_METHOD


def _normalize_config(config: dict[str, Any]) -> dict[str, Any]:
    """Reduce `config` to the fields that determine which model a weight file loads as."""
    fields = {key: value for key, value in config.items() if key not in _IGNORED_CONFIG_KEYS}
    if is_lowbit_config(config):
        quantization = config["quantization_config"]
        weights = parse_weight_metadata(quantization) if "weights" in quantization else {}
        layouts = {name: (weight.layout, weight.update_rank) for name, weight in weights.items()}
        fields["quantization_config"] = (quantization.get("format_version"), layouts)
    return fields


def validate_shared_config(
    old_config: dict[str, Any], new_config: dict[str, Any] | None, other_files: set[str], destination: object
) -> None:
    """Raise if replacing `old_config` would change how `other_files` load. `new_config` is None for a float model."""
    if not other_files or (new_config is None and not is_lowbit_config(old_config)):
        return
    changed_keys = ["quantization_config"]
    if new_config is not None:
        old_fields = _normalize_config(old_config)
        new_fields = _normalize_config(new_config)
        changed_keys = sorted(key for key in old_fields | new_fields if old_fields.get(key) != new_fields.get(key))
    if changed_keys:
        raise ValueError(
            f"{destination} contains weights of another variant ({min(other_files)}), which its {CONFIG_NAME} "
            f"describes. This model's config differs in {', '.join(changed_keys[:5])}, so those weights would load "
            "incorrectly. Choose another destination, or delete them first."
        )


def validate_directory(directory: Path, variant: str | None, new_config: dict[str, Any] | None) -> set[str]:
    """Apply `validate_shared_config` to a save of `variant` in `directory`. Return the other variants' files."""
    old_config = read_config(directory)
    paths = (*directory.glob("*"), *directory.glob(f"{STAGING_PREFIX}*/*"))  # an interrupted save loads from staging
    other_files = find_other_variant_files((path.name for path in paths), variant)
    explicit_filename = str(old_config.get("transformers_weights") or "")
    if variant is not None and explicit_filename and not explicit_filename.startswith(STAGING_PREFIX):
        other_files.add(explicit_filename)
    validate_shared_config(old_config, new_config, other_files, os.fspath(directory))
    return other_files
