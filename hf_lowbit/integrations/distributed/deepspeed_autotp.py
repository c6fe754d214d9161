"""Patches of DeepSpeed's AutoTP, which quantize its linear layers and let it shard quantized ones."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from wrapt import wrap_function_wrapper

from hf_lowbit.formats import BlockedWeight
from hf_lowbit.layers import LINEAR, LayerType, LowBitLinear, QuantizedLayer, register_layer_type
from hf_lowbit.layers.class_swap import copy_module_as, get_original_class, make_quantized_subclass
from hf_lowbit.layers.registry import replace_with_quantized

from .shards import Shard, gather_shard_inputs, to_shard_columns, to_shard_indices


def patch_autotp(auto_tp: Any) -> None:
    """AutoTP slices `weight` as a float tensor, which would dequantize the layer."""
    register_layer_type(AUTOTP_LINEAR)
    for method in ("_replace", "_replace_with_config"):
        if hasattr(auto_tp.AutoTP, method):
            wrap_function_wrapper(auto_tp.AutoTP, method, _shard_layer)


class LowBitAutoTP(QuantizedLayer):
    """Overrides a DeepSpeed layer, whose own `forward` then multiplies by the quantized `weight`."""

    shard: Shard | None = None
    mp_group: Any

    def forward(self, input: Tensor) -> Tensor:
        if self.shard is not None:
            input = gather_shard_inputs(self.shard, input, self.mp_group)
        output = super().forward(input)
        layout = self.get_packed_weight().layout
        if self.observer is not None and (output.shape[-1], input.shape[-1]) == (layout.rows, layout.columns):
            self.observer("weight", input, output, None)
        return output


def _is_deepspeed_linear(module: nn.Module) -> bool:
    """Whether its `forward` is that of one of DeepSpeed's linear layers."""
    forward = type(module).forward
    class_names = (
        "LinearLayer",
        "LinearAllreduce",
        "LmHeadLinearAllreduce",
        "SubParamLinearLayer",
        "SubParamLinearAllreduce",
    )
    return forward.__module__ == "deepspeed.module_inject.layers" and forward.__qualname__.split(".")[0] in class_names


def _build_layer(module: nn.Module, weights: Mapping[str, BlockedWeight]) -> QuantizedLayer:
    layer = copy_module_as(module, make_quantized_subclass(type(module), LowBitAutoTP, overrides_float=True))
    layer.float_class = type(module)
    layer.set_packed_weight("weight", weights["weight"])
    return layer


AUTOTP_LINEAR = LayerType(
    role="linear", accepts_module=_is_deepspeed_linear, get_shapes=LINEAR.get_shapes, build_layer=_build_layer
)


def _shard_layer(original: Callable[..., Any], auto_tp: Any, args: Any, kwargs: Any) -> Any:
    """Run AutoTP on a weight of element indices. The indices that it keeps define this rank's shard."""
    child, name, *other_args = args
    if not isinstance(child, QuantizedLayer) or isinstance(child, LowBitAutoTP):
        return original(*args, **kwargs)
    if get_original_class(child) is not LowBitLinear or child.transposed:
        raise ValueError(
            f"AutoTP cannot split {name}, which is a {type(child).__name__}. "
            "Give init_inference the float model, and quantize it afterwards."
        )
    weight = child.get_packed_weight()
    row_count = weight.layout.rows
    column_count = weight.layout.columns
    index_layer: Any = nn.Linear(column_count, row_count, bias=False, device="meta")
    indices = torch.arange(
        row_count * column_count, dtype=torch.int32 if row_count * column_count < 1 << 31 else torch.int64
    )
    index_layer.weight = nn.Parameter(indices.view(row_count, column_count), requires_grad=False)
    index_layer.bias = child.bias
    layer = original(index_layer, name, *other_args, **kwargs)
    if layer is index_layer or layer is None:
        return child
    rows = to_shard_indices(layer.weight[:, 0] // column_count, row_count)
    columns = to_shard_columns(layer.weight[0] % column_count, column_count)
    shard = Shard(
        full_layout=weight.layout,
        experts=None,
        rows=rows,
        columns=columns,
        group_position=(layer.tp_index, layer.tp_world_size),
    )
    layout, data = shard.slice_weight(weight)
    replace_with_quantized(
        layer, AUTOTP_LINEAR, {"weight": BlockedWeight(layout=layout, data=data.to(layer.weight.device))}
    )
    vars(layer).update(shard=shard, labels=child.labels)
    layer.set_float_dtype(child.float_dtype)
    return layer
