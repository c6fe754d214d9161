"""Reads a quantized weight from a state dict, so that bytes are never paired with another layout."""

from typing import Any

import torch
from torch import Tensor, nn

from hf_lowbit.formats import FormatError, Layout
from hf_lowbit.formats.descriptor import read_descriptor, validate_buffer

from .quantized_tensor import QuantizedTensor, get_packed_storage, quantize_like
from .weight_storage import PackedStorage


def find_entry_layout(storage: PackedStorage, buffer: Tensor, recorded_key: str | None = None) -> Layout:
    """Return the layout of the uint8 `buffer` that a state dict has for the weight in `storage`.

    Format version 1 has no descriptors. `recorded_key` is the layout in such a state dict's `_metadata`.
    """
    if (layout := read_descriptor(buffer)) is not None:
        return layout
    if recorded_key is not None:
        return Layout.from_key(recorded_key)
    layout, data = storage.weight
    if buffer.is_meta or (not data.is_meta and torch.equal(buffer.to(data.device), data)):
        return layout
    raise FormatError(
        "its bytes have no layout descriptor, so their qtype is unknown. Load a checkpoint of format version 1 "
        "with `from_pretrained` or `hf_lowbit.load`, whose `state_dict()` has descriptors"
    )


def read_state_entry(parameter: QuantizedTensor, value: Any, recorded_key: str | None, assign: bool) -> PackedStorage:
    """Return the storage that `parameter` has once `value`, packed bytes or floats, is loaded. Nothing is changed."""
    storage = parameter.weight_storage
    if (source := get_packed_storage(value)) is not None:
        value = source.get_described_buffer()
    if not isinstance(value, Tensor):
        raise FormatError(f"expected a tensor, not {type(value).__name__}")
    device = value.device if assign else storage.device
    if value.is_floating_point():
        if value.shape != storage.shape:
            raise FormatError(f"its shape is {list(value.shape)} in the state dict and {list(storage.shape)} here")
        if storage.device.type == "meta":
            raise FormatError("floats cannot be loaded into a weight that is offloaded or on the meta device")
        loaded = quantize_like(storage, value.detach().to(device))
        loaded.dtype = storage.dtype
        return loaded
    if value.dtype != torch.uint8:
        raise FormatError(f"expected packed torch.uint8 bytes or floats, not {value.dtype}")
    layout = find_entry_layout(storage, value, recorded_key)
    own_layout = storage.weight.layout
    if (layout.experts, layout.rows, layout.columns) != (own_layout.experts, own_layout.rows, own_layout.columns):
        raise FormatError(f"it is {layout.rows} x {layout.columns}, not {own_layout.rows} x {own_layout.columns}")
    if device.type == "meta" and any(layer.get_offload_hook() for layer, _ in storage.get_owners()):
        raise FormatError("it is offloaded, and cannot be loaded in place. Load the model without offloading")
    buffer = value.detach().contiguous()
    validate_buffer(layout, buffer)
    buffer = buffer.to(device, copy=not assign or buffer.data_ptr() % 4 != 0)  # kernels read 32-bit words
    return PackedStorage(layout=layout, buffer=buffer, dtype=storage.dtype, transposed=storage.transposed)


def validate_state_dict(module: nn.Module, state_dict: Any, prefix: str, *_: Any) -> None:
    """A `load_state_dict` pre-hook. If a weight cannot be loaded, it raises before `module` has changed.

    Floats are replaced with their packed bytes, so that a tied weight is not rounded once for each of its names.
    """
    for name, layer in module.named_modules(remove_duplicate=False):
        if hasattr(type(layer), "plan_state_load"):
            layer_prefix = f"{prefix}{name}." if name else prefix
            metadata = getattr(state_dict, "_metadata", {}).get(layer_prefix[:-1], {})
            try:
                storages = layer.plan_state_load(state_dict, layer_prefix, metadata, assign=True)
            except FormatError as error:
                raise RuntimeError(f"Cannot load the state dict into {type(module).__name__}: {error}") from error
            for parameter_name, storage in storages.items():
                if state_dict[layer_prefix + parameter_name].is_floating_point():
                    state_dict[layer_prefix + parameter_name] = storage.get_described_buffer()
