"""Lets PEFT read and modify a quantized layer's weights as floats, without losing the change."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from hf_lowbit import quantization
from hf_lowbit.layers import LINEAR, QuantizedLayer, find_layer_type
from hf_lowbit.layers.class_swap import replace_module_in_place, replace_module_temporarily
from hf_lowbit.layers.gate_up import LowBitGateUpLinear, split_gate_up
from hf_lowbit.layers.low_rank_linear import add_update, get_update_rank, supports_update
from hf_lowbit.layers.weight_update import WIDE_QTYPE
from hf_lowbit.quantization.row_update import scale_rows


@contextmanager
def edit_as_float(
    layer: QuantizedLayer, get_rank: Callable[[], int], get_row_scales: Callable[[], Tensor | None]
) -> Iterator[None]:
    """Make `layer` an fp32 module during the block, then store the changes. After an error `layer` is unchanged.

    The callbacks describe the expected change afterwards: the rows times `get_row_scales()`, plus a matrix of rank
    `get_rank()`. A linear layer with such a change keeps its codes. Any other change is requantized to 8 bits.
    """
    float_module = layer.to_float(torch.float32)
    for name, parameter in list(float_module.named_parameters(recurse=False)):
        is_weight = parameter is not layer._parameters.get(name)
        float_module._parameters[name] = nn.Parameter(
            parameter.data if is_weight else parameter.data.clone(), parameter.requires_grad and not is_weight
        )
    old_checksums = _compute_checksums(float_module)
    with replace_module_temporarily(layer, float_module):
        yield
    changed_names = {
        name for name, sums in _compute_checksums(float_module).items() if not torch.equal(sums, old_checksums[name])
    }
    if not all(float_module.get_parameter(name).isfinite().all() for name in changed_names):
        raise ValueError("The adapter would leave weights that are not finite.")
    float_names = {name for name in changed_names if name in layer._parameters and name not in layer.layouts}
    if changed_names - float_names and not (
        supports_update(layer) and _try_low_rank_update(layer, float_module, get_rank(), get_row_scales())
    ):
        _requantize_layer(layer, float_module, changed_names)
    for name in float_names:
        layer._parameters[name] = float_module._parameters[name]


def _compute_checksums(module: nn.Module) -> dict[str, Tensor]:
    """Writes through `.data` do not increment the version counter, so only the values reveal them."""
    parameters = module.named_parameters(recurse=False)
    return {
        name: value.data.sum(-1) if value.ndim > 1 else value.data.clone()
        for name, value in parameters
        if not value.is_meta
    }


def _try_low_rank_update(layer: Any, float_module: nn.Module, rank: int, row_scales: Tensor | None) -> bool:
    """Give `layer` the weight of `float_module` by `row_scales` and an update of `rank`. Return False if impossible."""
    if not rank:
        return False
    target = LINEAR.orient_weight(float_module, "weight", float_module.get_parameter("weight").data)
    scaled_weight = layer.dequantize() if row_scales is None else layer.dequantize().mul_(row_scales[:, None])
    difference = target - scaled_weight
    with torch.random.fork_rng(devices=[target.device] * (not target.is_cpu), device_type=target.device.type):
        left, singular_values, right = torch.svd_lowrank(difference, min(rank + 8, *target.shape))
    down = right[:, :rank].T
    up = (left * singular_values)[:, :rank]
    tolerance = 1e-3 * singular_values.norm() + 1e-6 * scaled_weight.norm()
    if difference.addmm_(up, down, alpha=-1).norm() > tolerance:
        return False
    if row_scales is not None:
        _scale_rows(layer, row_scales)
    add_update(layer, down, up)
    return True


def _scale_rows(layer: Any, row_scales: Tensor) -> None:
    weight = layer.get_packed_weight()
    weight = weight._replace(data=weight.data.detach().clone())  # it may be tied, or mapped from a file
    scale_rows(weight, torch.arange(len(row_scales), device=row_scales.device), row_scales)
    layer.set_packed_weight("weight", weight)
    if get_update_rank(layer):
        layer._buffers = layer._buffers | {"update_up": layer.update_up * row_scales[:, None]}


def _requantize_layer(layer: QuantizedLayer, float_module: Any, changed_names: set[str]) -> None:
    if layer.get_offload_map() is not None and any(
        layer.get_packed_weight(name).data.is_meta for name in layer.layouts
    ):
        raise ValueError("This adapter rewrites the weights of an offloaded layer. Load the model without offloading.")
    if isinstance(layer, LowBitGateUpLinear):
        split_gate_up(float_module)
    layer_type = find_layer_type(float_module) or LINEAR
    old_layout = next(iter(layer.layouts.values()))
    qtype = "fp16" if old_layout.encoding.bits > 8 else WIDE_QTYPE
    weights = {}
    labels = {}
    for name in layer_type.get_shapes(float_module):
        if name in layer.layouts and name not in changed_names and not isinstance(layer, LowBitGateUpLinear):
            weights[name] = layer.get_packed_weight(name)
            labels[name] = layer.labels.get(name, ("", ""))
        else:
            matrix = layer_type.orient_weight(float_module, name, float_module.get_parameter(name).data)
            weights[name] = quantization.quantize_weight(matrix, qtype, inputs=old_layout.inputs)
            labels[name] = qtype, "rounded again with an adapter merged in"
    requantized = layer_type.build_layer(float_module, weights)
    requantized.set_float_dtype(layer.float_dtype)
    requantized.labels = labels
    replace_module_in_place(layer, requantized)
