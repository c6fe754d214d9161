"""Tensor and expert parallelism with Transformers' plans.

Weights are quantized and imported whole, and calibration runs the model. So a distributed load is an ordinary load
into host memory, after which the plan is applied to float meta tensors. Their placements define each rank's shard.
"""

import copy
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from hf_lowbit.config import QUANT_METHOD
from hf_lowbit.conversion.embedding_offload import find_host_tables
from hf_lowbit.conversion.placement import assign_packed_weight
from hf_lowbit.formats import BlockedWeight
from hf_lowbit.layers import QuantizedLayer
from hf_lowbit.layers.class_swap import Mixin, add_mixin
from hf_lowbit.layers.float_shapes import make_meta_float_module
from hf_lowbit.layers.gate_up import GATE_UP_NAMES, LowBitGateUpLinear
from hf_lowbit.layers.low_rank_linear import UPDATE_FACTOR_NAMES, get_update_rank
from hf_lowbit.layers.quantized_tensor import QuantizedTensor, make_parameter
from hf_lowbit.layers.tied_weights import find_parameter_owners, find_weight_owners, tie_parameters
from hf_lowbit.layers.weight_storage import PackedStorage

from .shards import Shard, gather_shard_inputs, join_shards, to_shard_columns, to_shard_indices

_PENDING = "lowbit_distribution"
_Ties = list[list[tuple[Any, str]]]  # for each parameter, the modules that own it, with its name there
_SIZE_ATTRIBUTES = ("in_features", "out_features", "num_embeddings", "embedding_dim")


@dataclass
class _PendingDistribution:
    device: Any  # this rank's
    apply_plan: Callable[[], Any] = lambda: None


def _get_parallel_sizes(config: Any) -> dict[str, int]:
    """Return the size of each type of parallelism that `config` requests."""
    requested = getattr(config, "distributed_config", None)
    sizes = {
        parallelism: getattr(requested, f"{parallelism}_size", None) or 1
        for parallelism in ("tp", "ep", "fsdp", "dp", "pp")
    }
    return {parallelism: size for parallelism, size in sizes.items() if size > 1}


def prepare_distributed_load(model: Any, device_map: Any) -> None:
    """If this load is distributed, redirect `device_map` to host memory."""
    if not (sizes := _get_parallel_sizes(model.config)) or not isinstance(device_map, dict):
        return
    if sizes.keys() & {"tp", "ep"} and sizes.keys() - {"tp", "ep"}:
        raise ValueError(f"A quantized model takes tensor or expert parallelism with no other kind, not {sizes}.")
    vars(model)[_PENDING] = _PendingDistribution(device=device_map[""])
    device_map[""] = torch.device("cpu")


def defer_distribution(model: Any, apply_plan: Callable[[], Any]) -> bool:
    """If `model` is a quantized one that is loading, keep `apply_plan` for `distribute_model` and return True."""
    if getattr(model, "quantization_method", None) != QUANT_METHOD or _PENDING not in vars(model):
        return False
    vars(model)[_PENDING].apply_plan = apply_plan
    return True


def get_patch_config(model: Any, config: Any) -> Any:
    """Return the config for the patches of `model`. Fused paths would bypass the collectives."""
    if _PENDING in vars(model):
        config = copy.copy(config)
        config.optimize_model = False
    return config


def distribute_model(model: Any, was_quantized: bool) -> None:
    """Apply the deferred plan after the load, and keep this rank's shards."""
    if (pending := vars(model).pop(_PENDING, None)) is None:
        return
    if was_quantized:
        _broadcast_weights(model)
    if _get_parallel_sizes(model.config).keys() & {"tp", "ep"}:
        _shard_packed_weights(model, pending)
    else:
        _shard_whole_tensors(model, pending)


def _shard_whole_tensors(model: Any, pending: _PendingDistribution) -> None:
    """FSDP and pipelines take packed bytes as they are. Transformers applies them before it ties weights."""
    ties = _find_ties(model)
    for _, *others in ties:
        for module, name in others:
            parameter = module._parameters[name]
            if isinstance(parameter, QuantizedTensor):
                module.set_packed_weight(name, module.get_packed_weight(name))
            else:
                module._parameters[name] = nn.Parameter(parameter, parameter.requires_grad)
    pending.apply_plan()
    _restore_ties(ties)
    model.to(pending.device)


def _broadcast_weights(model: nn.Module) -> None:
    """Broadcast rank 0's weights. Processors may round differently, and such shards could not be joined."""
    for owners in find_weight_owners(model):
        layer, name = next(iter(owners.values()))
        layout, data = layer.get_packed_weight(name)
        message = [(layout, data.detach(), layer.labels.get(name, ("", "")))]
        dist.broadcast_object_list(message, 0)
        layout, data, label = message[0]
        assign_packed_weight(owners.values(), BlockedWeight(layout=layout, data=data))
        for layer, name in owners.values():
            layer.labels = {**layer.labels, name: label}


class TensorParallelMixin(Mixin):
    """A quantized layer of a distributed model. Its feature counts stay the whole layer's, as the plan expects."""

    shards: dict[str, Shard]
    process_groups: dict[str, Any]  # the process group that splits each weight's inputs
    full_update: dict[str, Tensor]
    _hf_quantized_needs_local_tp = True

    def forward(self: Any, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        process_groups = self.process_groups
        shards = self.shards
        shard = shards.get("weight") if isinstance(self, nn.Linear | nn.Embedding) else None
        if shard is None:
            return super().forward(input, *args, **kwargs)
        if isinstance(self, nn.Linear):
            return super().forward(gather_shard_inputs(shard, input, process_groups["weight"]), *args, **kwargs)
        if shard.rows is None:
            return super().forward(input, *args, **kwargs)
        # Another rank's token yields zeros. An id that no rank has stays out of range, and raises.
        local_ids = input - shard.rows[0]
        is_remote = ((local_ids < 0) | (local_ids >= len(shard.rows))) & (input >= 0) & (input < shard.full_layout.rows)
        output = super().forward(local_ids.masked_fill(is_remote, 0), *args, **kwargs)
        return output.masked_fill(is_remote[..., None], 0)

    def multiply_experts(self, name: str, x: Tensor, experts: Tensor) -> Tensor:
        if name in self.shards:
            x = gather_shard_inputs(self.shards[name], x, self.process_groups[name])
        return super().multiply_experts(name, x, experts)  # type: ignore[misc]

    def to_float(self, dtype: torch.dtype) -> None:
        require_unsharded(self)


def require_unsharded(module: nn.Module) -> None:
    layers = [layer for layer in module.modules() if isinstance(layer, QuantizedLayer)]
    if any(isinstance(layer, TensorParallelMixin) or any(map(_get_placement, layer.parameters())) for layer in layers):
        raise ValueError(
            "This quantized model is spread over ranks, so it cannot be dequantized or resized, and adapters cannot "
            "be added or merged. Load it whole for that."
        )


def _shard_packed_weights(model: Any, pending: _PendingDistribution) -> None:
    tables = find_host_tables(model)
    layers: list[Any] = [
        layer for layer in model.modules() if isinstance(layer, QuantizedLayer) and layer not in tables
    ]
    weights = {layer: {name: layer.get_packed_weight(name) for name in layer.layouts} for layer in layers}
    dtypes = {layer: layer.float_dtype for layer in layers}
    ties = _find_ties(model)
    for layer in layers:
        float_parameters = make_meta_float_module(layer)._parameters
        add_mixin(layer, TensorParallelMixin, shards={}, process_groups={}, full_update={})
        layer._parameters = float_parameters
    with _hide_modules(model, tables):  # every rank maps the whole table, and reads only the rows that it looks up
        pending.apply_plan()

    sharded_parameters: dict[tuple[int, Shard], Any] = {}  # tied weights stay tied where their shards are the same
    for layer in layers:
        sizes = {name: getattr(layer, name) for name in _SIZE_ATTRIBUTES if name in vars(layer)}
        meta_shards = {name: layer._parameters.pop(name) for name in _get_float_names(layer, weights[layer])}
        for name, weight in weights[layer].items():
            shard, layer.process_groups[name] = _find_shard(layer, name, weight, meta_shards)
            key = id(weight.data), shard
            if key not in sharded_parameters:
                layout, data = shard.slice_weight(weight)
                storage = PackedStorage(
                    layout=layout, buffer=data.to(pending.device), dtype=dtypes[layer], transposed=layer.transposed
                )
                sharded_parameters[key] = make_parameter(storage)
            layer.shards[name] = shard
            layer.set_parameter(name, sharded_parameters[key])
        vars(layer).update(sizes)
        if get_update_rank(layer):
            _slice_update(layer, layer.shards["weight"])
    _restore_ties(ties)
    for parameter in model.parameters():
        if not isinstance(parameter, QuantizedTensor) and _get_placement(parameter) is None:
            parameter.data = parameter.data.clone()  # or it would keep the whole checkpoint mapped
    model.to(pending.device)
    model.save_distributed_checkpoint = _reject_distributed_checkpoint


@contextmanager
def _hide_modules(model: nn.Module, modules: Collection[nn.Module]) -> Iterator[None]:
    hidden_modules = {name: module for name, module in model.named_modules() if module in modules}
    try:
        for name in hidden_modules:
            model.set_submodule(name, nn.Identity())
        yield
    finally:
        for name, module in hidden_modules.items():
            model.set_submodule(name, module)


def _get_float_names(layer: QuantizedLayer, names: Iterable[str]) -> set[str]:
    fused_name = "weight" if isinstance(layer, LowBitGateUpLinear) else "gate_up_proj"
    return {name if name in layer._parameters else fused_name for name in names}


def _find_ties(model: nn.Module) -> _Ties:
    return [list(dict.fromkeys(owners.values())) for owners in find_parameter_owners(model)]


def _restore_ties(ties: _Ties) -> None:
    """Tie the parameters in `ties` again if they have the same placement."""
    for (first, first_name), *others in ties:
        for module, name in others:
            tensor = first._parameters[first_name]
            placement = _get_placement(tensor)
            if placement is not None and _get_placement(module._parameters[name]) == placement:
                module._parameters[name] = tensor


def _get_placement(tensor: Any) -> tuple[Any, Any] | None:
    return (tensor.device_mesh, tensor.placements) if hasattr(tensor, "placements") else None


def _get_local_indices(tensor: Any, dim: int) -> tuple[Tensor, Any]:
    """Return this rank's indices along `dim` of a DTensor, and the process group that splits `dim`."""
    from torch.distributed.tensor import Replicate, distribute_tensor  # slow to import

    dim %= tensor.ndim
    indices = torch.arange(tensor.shape[dim], device="cpu")
    splits = [
        placement if getattr(placement, "dim", None) in (dim, dim - tensor.ndim) else Replicate()
        for placement in tensor.placements
    ]
    axis = next((axis for axis, placement in enumerate(splits) if not isinstance(placement, Replicate)), None)
    if axis is None:
        return indices, None
    shaped = indices.view([-1 if index == dim else 1 for index in range(tensor.ndim)])
    local = distribute_tensor(shaped, tensor.device_mesh, splits, src_data_rank=None).to_local()
    return local.flatten().cpu(), tensor.device_mesh.get_group(axis)


def _find_shard(layer: Any, name: str, weight: BlockedWeight, meta_shards: dict[str, Any]) -> tuple[Shard, Any]:
    layout = weight.layout
    is_half = name not in meta_shards
    sharded = meta_shards[("weight" if "weight" in meta_shards else "gate_up_proj") if is_half else name]
    if _get_placement(sharded) is None:
        return Shard(full_layout=layout), None
    (rows, _), (columns, group) = (
        _get_local_indices(sharded, dim) for dim in ((-1, -2) if layer.transposed else (-2, -1))
    )
    if is_half:  # which of the fused weight's rows are this half's
        concatenated = getattr(layer, "is_concatenated", True)
        half_index, row_in_half = (rows // layout.rows, rows % layout.rows) if concatenated else (rows % 2, rows // 2)
        rows = row_in_half[half_index == GATE_UP_NAMES.index(name)]
        if 2 * len(rows) != len(half_index):
            raise ValueError("The plan cuts a gate_up_proj across its halves, so `overrides` cannot tell them apart.")
    experts = to_shard_indices(_get_local_indices(sharded, 0)[0], layout.experts) if layout.experts else None
    group_position = None if group is None or isinstance(layer, nn.Embedding) else (dist.get_rank(group), group.size())
    return Shard(
        full_layout=layout,
        experts=experts,
        rows=to_shard_indices(rows, layout.rows),
        columns=to_shard_columns(columns, layout.columns),
        group_position=group_position,
    ), group


def _slice_update(layer: Any, shard: Shard) -> None:
    layer.full_update = {name: getattr(layer, name).clone() for name in UPDATE_FACTOR_NAMES}
    down, up = layer.full_update.values()
    if (columns := shard.columns) is not None:
        down = down[:, columns.start : columns.stop].clone()
        if shard.gathers_inputs:
            down = nn.functional.pad(down, (columns.start, shard.full_layout.columns - columns.stop))
    layer.update_down = down
    layer.update_up = up if shard.rows is None else up[list(shard.rows)]


def _reject_distributed_checkpoint(*args: Any, **kwargs: Any) -> None:
    raise ValueError("A quantized model's shards are joined when it is saved. Leave out `distributed_checkpoint`.")


@contextmanager
def gather_shards(model: nn.Module) -> Iterator[bool]:
    """Give rank 0's layers their whole weights during a save. Yield whether `model` is sharded."""
    layers: list[Any] = [layer for layer in model.modules() if isinstance(layer, TensorParallelMixin)]
    saved_attributes = [dict(vars(layer)) for layer in layers]
    try:
        for layer in layers:
            layer._parameters = dict(layer._parameters)
            layer._buffers = layer._buffers | layer.full_update
        for owners in find_weight_owners(model) if layers else ():
            layer, name = next(iter(owners.values()))
            shard = vars(layer).get("shards", {}).get(name)
            if shard and (full_weight := _gather_weight(shard, layer.get_packed_weight(name))):
                layer.set_packed_weight(name, full_weight)
                tie_parameters(owners.values())
        yield bool(layers)
    finally:
        for layer, attributes in zip(layers, saved_attributes, strict=True):
            vars(layer).update(attributes)


def _gather_weight(shard: Shard, weight: BlockedWeight) -> BlockedWeight | None:
    """Return the whole weight on rank 0. Return None on other ranks, or if `weight` is not sharded."""
    if shard == Shard(full_layout=shard.full_layout):
        return None
    gathered: Any = [None] * dist.get_world_size() if dist.get_rank() == 0 else None
    dist.gather_object((shard, weight._replace(data=weight.data.detach().cpu())), gathered, 0)
    return gathered and join_shards(gathered)
