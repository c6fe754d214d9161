"""Finds a model's lookup tables: the large embeddings, such as per-layer and n-gram ones, that no matmul reads."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from torch import nn

from hf_lowbit.layers.tied_weights import find_tied_names
from hf_lowbit.module_patterns import join_name

MIN_TABLE_ROWS = 1 << 15  # above the row count of a position embedding
MIN_TOKEN_TABLE_ROWS = 1 << 20  # above the size of a tokenizer's vocabulary
MIN_TABLE_SIZE = 1 << 22  # elements
# A smaller table follows the model to its device, where a lookup can be captured in a CUDA graph.
MIN_MAPPED_TABLE_SIZE = 1 << 27


def _unwrap_adapter(module: Any) -> nn.Module:
    """Return the base model's layer inside one of PEFT's wrappers, or `module` itself."""
    if not hasattr(type(module), "adapter_layer_names"):
        return module
    return _unwrap_adapter(module.base_layer if "base_layer" in module._modules else module.original_module)


def find_embedding_modules(model: nn.Module, getter_name: str) -> Iterator[nn.Module]:
    """Yield the result of the method `getter_name` of `model` and of each submodel."""
    for module in model.modules():
        if hasattr(type(module), getter_name):
            with suppress(NotImplementedError, AttributeError):  # raised by a model that has none
                if isinstance(result := getattr(module, getter_name)(), nn.Module):
                    yield from map(_unwrap_adapter, result if isinstance(result, nn.ModuleList) else [result])


def find_lookup_tables(model: nn.Module, min_size: int = MIN_TABLE_SIZE) -> dict[str, Any]:
    """Return the float or quantized lookup tables of at least `min_size` elements, by parameter name."""
    tables = {
        join_name(name, "weight"): module
        for name, module in model.named_modules()
        if isinstance(module, nn.Embedding)
        and (weight := module._parameters.get("weight")) is not None
        and weight.numel() >= min_size
        and weight.shape[0] >= MIN_TABLE_ROWS
    }
    if not tables:
        return {}
    ties = find_tied_names(model)
    token_embeddings = set(find_embedding_modules(model, "get_input_embeddings"))
    return {
        name: table
        for name, table in tables.items()
        if len(ties[name]) == 1 and (table not in token_embeddings or table.weight.shape[0] >= MIN_TOKEN_TABLE_ROWS)
    }


def find_mapped_tables(model: nn.Module) -> dict[str, Any]:
    """Return the lookup tables that, if quantized, stay memory-mapped on the host, by parameter name."""
    return find_lookup_tables(model, MIN_MAPPED_TABLE_SIZE)
