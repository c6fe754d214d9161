"""Token embeddings and lookup tables that stay in host memory or on disk, on whichever device the model is."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import cached_assets_path
from torch import nn
from transformers import PreTrainedModel

from hf_lowbit.formats import BlockedWeight
from hf_lowbit.layers import LowBitEmbedding, QuantizedLayer
from hf_lowbit.layers.class_swap import Mixin, add_mixin
from hf_lowbit.layers.quantized_tensor import bind_storage
from hf_lowbit.layers.tied_weights import find_weight_owners
from hf_lowbit.mapped_files import copy_to_temporary_mapping, is_temporary_mapping, set_random_access

from .lookup_tables import find_mapped_tables

# A lookup reads one tile. Readahead pays only for a tile that spans many pages.
_MAX_RANDOM_ACCESS_TILE_BYTES = 1 << 14


class HostEmbeddingsLastMixin(Mixin):
    """Lists embeddings that stay on the host last, because the first parameter determines `model.device`."""

    def named_modules(self, *args: Any, **kwargs: Any) -> Any:
        modules = super().named_modules(*args, **kwargs)
        if torch.compiler.is_compiling():
            return modules
        return _defer_host_embeddings(modules)


def _defer_host_embeddings(modules: Iterator[tuple[str, nn.Module]]) -> Iterator[tuple[str, nn.Module]]:
    deferred = []
    for name, module in modules:
        if isinstance(module, LowBitEmbedding) and module.output_device not in (None, torch.device("cpu")):
            deferred.append((name, module))
        else:
            yield name, module
    yield from deferred


def keep_on_host(model: nn.Module, embeddings: Collection[QuantizedLayer], device: torch.device) -> None:
    """Exclude `embeddings` from `model.to()`. Their outputs are copied to `device`, which follows the model."""
    for embedding in embeddings:
        vars(embedding)["output_device"] = device
    for submodel in list(model.modules()):
        if isinstance(submodel, PreTrainedModel) and not set(embeddings).isdisjoint(submodel.modules()):
            add_mixin(submodel, HostEmbeddingsLastMixin)


def get_mapping_directory() -> Path:
    """Return the directory for temporary mappings. The system's temporary directory is often a RAM disk."""
    return cached_assets_path("hf-lowbit")


def install_table(model: nn.Module, layer: QuantizedLayer, weight: BlockedWeight, device: torch.device) -> None:
    """Assign `weight`, which stays in its mapping, to the lookup table `layer`, whose outputs belong on `device`."""
    layer.set_packed_weight("weight", weight)
    keep_on_host(model, [layer], device)
    layer.to(device)  # the buffers of a subclass


def find_host_tables(model: nn.Module) -> list[LowBitEmbedding]:
    """Return the quantized lookup tables that stay on the host."""
    return [table for table in find_mapped_tables(model).values() if getattr(table, "output_device", None) is not None]


def _set_table_access(model: nn.Module, is_random: bool) -> None:
    for table in find_host_tables(model):
        layout, data = table.get_packed_weight()
        if layout.tile_bytes <= _MAX_RANDOM_ACCESS_TILE_BYTES:
            set_random_access(data, is_random)


@contextmanager
def enable_table_readahead(model: nn.Module) -> Iterator[None]:
    """Let a save read the lookup tables of `model` sequentially, instead of with one disk access per page."""
    _set_table_access(model, is_random=False)
    try:
        yield
    finally:
        _set_table_access(model, is_random=True)


def place_embeddings(model: nn.Module, embedding_device: str | None, is_mapped: bool) -> None:
    """Apply `embedding_device`. `is_mapped` means that CPU weights are already backed by a mapped checkpoint."""
    tables = set(find_mapped_tables(model).values())
    for owners in find_weight_owners(model) if tables or embedding_device else ():
        layers = [layer for layer, _ in owners.values()]
        embeddings = [layer for layer in layers if isinstance(layer, LowBitEmbedding)]
        if not embeddings or any(layer.get_offload_map() is not None for layer in layers):
            continue
        is_table = embeddings[0] in tables
        location = embedding_device or ("disk" if is_table else "model")
        output_device = embeddings[0].output_device
        if location == "model":
            if is_table and output_device is not None:
                del embeddings[0].output_device
                embeddings[0].to(output_device)
            continue
        storage = embeddings[0].get_storage()
        is_on_cpu = storage.device.type == "cpu"
        if len(embeddings) == len(layers):
            keep_on_host(model, embeddings, output_device or storage.device)
        elif not is_on_cpu:
            continue  # a tied head reads the whole matrix for each token, so it stays on the model's device
        has_mapping = is_on_cpu and (is_mapped or is_temporary_mapping(storage.buffer))
        if location == "disk" and not has_mapping:
            buffer = copy_to_temporary_mapping(storage.get_described_buffer(), get_mapping_directory())
        else:
            buffer = storage.buffer.to("cpu", copy=is_table and has_mapping and location == "cpu")
        bind_storage(embeddings[0]._parameters["weight"], storage.make_copy(buffer))  # type: ignore[arg-type]
    _set_table_access(model, is_random=True)
