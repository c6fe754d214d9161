"""The base weights in an adapter's file, such as resized embeddings. They are floats, whatever the base model is."""

from typing import Any

import torch
from torch import Tensor, nn

from hf_lowbit.formats.descriptor import append_descriptor, read_descriptor, strip_descriptor
from hf_lowbit.kernels import ops
from hf_lowbit.layers import QuantizedLayer
from hf_lowbit.layers.low_rank_linear import UPDATE_FACTOR_NAMES, get_update_rank
from hf_lowbit.layers.quantized_tensor import quantize_like
from hf_lowbit.layers.weight_update import MAX_LOST_FRACTION
from hf_lowbit.quantization.row_update import quantize_rows

# Floats that are farther from a weight than this multiple of their rounding error are not what it was quantized from.
MAX_SOURCE_ERROR_RATIO = 1.25
MAX_WIDENED_BITS = 6  # a weight with more bits gains too little from being requantized to 8


def find_packed_weights(model: nn.Module) -> dict[str, tuple[Any, str]]:
    """Return the layer and the parameter name of each packed weight, by its key in `model.state_dict()`."""
    wrapper_names = ("_fsdp_wrapped_module", "_checkpoint_wrapped_module")
    return {
        ".".join(segment for segment in (*prefix.split("."), name) if segment not in wrapper_names): (layer, name)
        for prefix, layer in model.named_modules(remove_duplicate=False)
        if isinstance(layer, QuantizedLayer)
        for name in layer.layouts
    }


def dequantize_entries(model: nn.Module, state_dict: dict[str, Any]) -> dict[str, Any]:
    """Return `state_dict` with the float values of each packed weight of `model`, its merged update included."""
    state_dict = dict(state_dict)
    for key, (layer, name) in find_packed_weights(model).items():
        if key not in state_dict or state_dict[key].dtype != torch.uint8:
            continue
        buffer = state_dict[key]
        layout = read_descriptor(buffer) or layer.layouts[name]
        values = ops.dequantize(layer.load_packed_weight(name) if buffer.is_meta else strip_descriptor(layout, buffer))
        if get_update_rank(layer):
            down, up = (
                state_dict.pop(key.removesuffix(name) + factor, getattr(layer, factor))
                for factor in UPDATE_FACTOR_NAMES
            )
            values.addmm_(up.to(values), down.to(values))
        state_dict[key] = (values.mT if layer.transposed else values).to(layer.float_dtype).contiguous()
    return state_dict


def quantize_entry(layer: Any, name: str, values: Tensor) -> Tensor:
    """Return the state dict entry that gives the packed parameter `name` the float `values` of an adapter's file.

    An adapter that was trained on the float model contains the values that this weight was quantized from. Rows
    that differ from `values` by no more than rounding keep their codes.
    """
    storage = layer.get_storage(name)
    weight = storage.fetch_weight()
    if weight.layout.experts or not values.is_floating_point() or values.shape != storage.shape:
        return values
    values = values.to(weight.data.device)
    current_values = storage.read_window(range(len(values)), torch.float32)
    if get_update_rank(layer):
        if torch.equal(layer.weight.to(values), values):
            return append_descriptor(weight)
        update = layer.update_up.float() @ layer.update_down.float()
        values = values.float() - (update.T if layer.transposed else update)
    matrix, current_matrix = (tensor.T if layer.transposed else tensor for tensor in (values, current_values))
    rounding_errors = (ops.dequantize(quantize_rows(weight, matrix.float())) - matrix).norm(dim=1)
    distances = (current_matrix - matrix).norm(dim=1)
    is_close = MAX_LOST_FRACTION * distances <= rounding_errors
    is_source = distances[is_close].norm() <= MAX_SOURCE_ERROR_RATIO * rounding_errors[is_close].norm()
    if is_source or weight.layout.encoding.bits > MAX_WIDENED_BITS:
        matrix = torch.where(is_close[:, None], current_matrix.to(matrix.dtype), matrix)
    return quantize_like(storage, matrix.T if layer.transposed else matrix).get_described_buffer()


def plan_entry_load(layer: Any, name: str, values: Tensor) -> Tensor | None:
    """Like `quantize_entry`, but return None if nothing would change, so that an offloaded layer needs no write."""
    entry = quantize_entry(layer, name, values)
    weight = layer.load_packed_weight(name)
    if read_descriptor(entry) != weight.layout:
        return entry
    new_bytes = strip_descriptor(weight.layout, entry).data
    return None if torch.equal(new_bytes.to(weight.data.device), weight.data) else entry
