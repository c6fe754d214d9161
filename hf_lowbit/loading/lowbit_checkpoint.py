"""Prepares an empty Transformers model for a checkpoint that hf-lowbit saved."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from transformers.core_model_loading import WeightRenaming

from hf_lowbit.checkpoints.metadata import (
    EXPERT_HALVES,
    parse_skip_reasons,
    parse_weight_metadata,
    swap_in_empty_layers,
    validate_checkpoint_tensors,
    validate_update_tensors,
)
from hf_lowbit.conversion.convert import record_skip_reasons
from hf_lowbit.conversion.lookup_tables import find_mapped_tables
from hf_lowbit.formats import BlockedWeight
from hf_lowbit.layers import QuantizedLayer
from hf_lowbit.mapped_files import MappedFiles
from hf_lowbit.model_patches import PlanOverrides

from .deferred_tables import DeferredTables
from .key_mapping import find_parameter_sources


def prepare_for_checkpoint(
    model: Any,
    description: Mapping[str, Any],
    plan_overrides: PlanOverrides,
    files: MappedFiles | None,
    conversions: list[Any],
    tables: DeferredTables,
) -> list[Any]:
    """Swap in the layers that `description` lists, and validate `files`. Return the `conversions` that still apply.

    Tensors were saved under the model's parameter names and shapes, so no converter applies. Renamings apply only if
    they match more weights, as when a submodel is loaded from the checkpoint of a composite model.
    """
    weights = parse_weight_metadata(description)
    reasons = parse_skip_reasons(description)
    renamings = [conversion for conversion in conversions if isinstance(conversion, WeightRenaming)]
    keys = weights.keys() | (files.tensors.keys() if files else set())
    sources = find_parameter_sources(model, keys, [])
    if len(sources) < len(keys) and len(renamed := find_parameter_sources(model, keys, renamings)) > len(sources):
        sources = renamed
    else:
        renamings = []
    names = {key: name for name, source in sources.items() for key in source.keys}
    for key, name in list(names.items()):  # the model has no gate_proj or up_proj yet: rename them like down_proj
        if key.endswith(".down_proj"):
            names |= {
                key.removesuffix("down_proj") + half: name.removesuffix("down_proj") + half for half in EXPERT_HALVES
            }
    swap_in_empty_layers(model, {names[key]: weight for key, weight in weights.items() if key in names}, plan_overrides)
    if files is not None:
        validate_update_tensors(weights, files.tensors)
        validate_checkpoint_tensors(
            model, {names[key]: tensor for key, tensor in files.tensors.items() if key in names}
        )
        for name, layer in find_mapped_tables(model).items():
            if isinstance(layer, QuantizedLayer):
                buffer = files.tensors[next(iter(sources[name].keys))]
                tables.defer_table(layer, sources[name], partial(BlockedWeight, layer.layouts["weight"], buffer))
    module_names = {key.rpartition(".")[0]: name.rpartition(".")[0] for key, name in names.items()}
    record_skip_reasons(model, {module_names[key]: reason for key, reason in reasons.items() if key in module_names})
    return renamings
