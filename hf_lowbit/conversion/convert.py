"""Replaces float layers with quantized ones, and back. The float weights may be in a checkpoint or in memory."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from hf_lowbit import calibration, model_patches, quantization
from hf_lowbit.calibration.target import QuantizationTarget
from hf_lowbit.config import LowBitConfig
from hf_lowbit.formats import BlockedWeight, Encoding, Layout
from hf_lowbit.layers import QuantizedLayer, make_empty_weight
from hf_lowbit.layers.class_swap import replace_module_in_place
from hf_lowbit.layers.registry import replace_with_quantized
from hf_lowbit.layers.tied_weights import find_weight_owners, tie_parameters
from hf_lowbit.load_options import get_hub_options
from hf_lowbit.module_patterns import join_name
from hf_lowbit.quantization.row_shards import RowShards

from . import diffusers_models
from .embedding_offload import install_table
from .lookup_tables import find_mapped_tables
from .placement import assign_packed_weight
from .plan import PlannedWeight, QuantizableModule, QuantizationPlan
from .table_quantization import quantize_table


def swap_in_quantized(weights: list[tuple[dict[str, tuple[QuantizableModule, str]], BlockedWeight]]) -> None:
    """Replace float modules with quantized layers that contain `weights`. Tied owners share one parameter."""
    weights_by_module: dict[QuantizableModule, dict[str, BlockedWeight]] = {}
    for owners, weight in weights:
        for candidate, parameter in owners.values():
            weights_by_module.setdefault(candidate, {})[parameter] = weight
    for candidate, module_weights in weights_by_module.items():
        replace_with_quantized(candidate.module, candidate.layer_type, module_weights)
    for owners, _ in weights:
        tie_parameters([(candidate.module, parameter) for candidate, parameter in owners.values()])


def restore_float_modules(candidates: list[QuantizableModule]) -> None:
    for candidate in candidates:
        replace_module_in_place(candidate.module, candidate.float_module)


def make_target(
    weight: PlannedWeight, read: Callable[[], Tensor], release: Callable[[Tensor], None]
) -> QuantizationTarget:
    owners = list(dict.fromkeys((candidate.module, parameter) for candidate, parameter in weight.owners.values()))
    return QuantizationTarget(
        name=weight.name,
        role=weight.role,
        qtype=weight.qtype,
        has_fixed_qtype=weight.has_fixed_qtype,
        owners=owners,
        read_weight=read,
        release_pages=release,
        set_weight=partial(assign_packed_weight, owners),
    )


def make_provisional_weight(
    target: QuantizationTarget, matrix: Tensor, config: LowBitConfig, device: torch.device | None = None
) -> BlockedWeight:
    """Quantize `matrix` quickly, so that the model can run during calibration. Without calibration, return zeros."""
    try:
        if not matrix.is_floating_point() or matrix.element_size() < 2:
            raise ValueError(f"it is {matrix.dtype}, not a float weight")
        if not config.balance:
            *experts, rows, columns = matrix.shape
            layout = Layout(rows=rows, columns=columns, encoding=Encoding(bits=1), experts=sum(experts))
            return BlockedWeight(
                layout=layout, data=torch.zeros(layout.shape, dtype=torch.uint8, device=device or matrix.device)
            )
        return quantization.quantize_provisionally(
            matrix, target.qtype.encoding, release=target.release_pages, device=device
        )
    except ValueError as error:
        raise ValueError(f"Cannot quantize {target.name}: {error}") from error
    finally:
        target.release_pages(matrix)


def quantize_targets(
    model: nn.Module, targets: list[QuantizationTarget], config: LowBitConfig, example_inputs: Any = None
) -> None:
    """Replace the provisional weights of `targets` with the final ones."""
    calibration.calibrate_and_quantize(
        model,
        targets,
        balance=config.balance,
        bits=config.bits,
        calibration=config.calibration,
        example_inputs=example_inputs,
        seed=config.seed,
        mixed_precision=config.mixed_precision,
        hub_options=get_hub_options(model),
    )
    for target in targets:
        for layer, name in target.owners:
            layer.labels = {**layer.labels, name: (target.qtype.name, target.note)}


def convert_in_memory(
    model: nn.Module, plan: QuantizationPlan, config: LowBitConfig, example_inputs: Any = None
) -> None:
    """Quantize a `model` that contains its float weights. If that fails, `model` is unchanged."""
    targets = []
    provisional_weights = []
    table_names = find_mapped_tables(model).keys()
    tables = []
    for weight in plan.weights:
        candidate, parameter = weight.owners[weight.name]
        tensor = candidate.float_module.get_parameter(parameter).detach()
        if tensor.is_meta:
            raise ValueError(
                f"Cannot quantize {join_name(candidate.name, parameter)}: it is on the meta device, with no values"
            )
        if weight.name in table_names:
            tables.append((weight, tensor))
            provisional_weights.append((weight.owners, make_empty_weight(weight.estimate_layout(config))))
            continue
        targets.append(make_target(weight, partial(candidate.to_matrix, parameter, tensor), lambda tensor: None))
        provisional = make_provisional_weight(targets[-1], targets[-1].read_weight(), config)
        provisional_weights.append((weight.owners, provisional._replace(data=provisional.data.to(tensor.device))))
    try:
        swap_in_quantized(provisional_weights)
        del provisional_weights
        for weight, tensor in tables:
            table = quantize_table(weight, RowShards([tensor.detach], release=lambda part: None), config)
            install_table(model, weight.owners[weight.name][0].module, table, tensor.device)
        quantize_targets(model, targets, config, example_inputs)
    except BaseException:
        restore_float_modules(plan.modules)
        raise


def record_skip_reasons(model: nn.Module, reasons: dict[str, str]) -> None:
    """Store on each module in `reasons` why it stayed float, for `report`."""
    for name, module in model.named_modules():
        if name in reasons:
            vars(module)["lowbit_float_reason"] = reasons[name]


def record_config(model: nn.Module, config: LowBitConfig) -> None:
    """Store `config` on each new quantized layer, so that any submodule can be saved alone."""
    for layer in model.modules():
        if isinstance(layer, QuantizedLayer):
            vars(layer).setdefault("lowbit_config", config)


def get_recorded_config(model: nn.Module) -> LowBitConfig:
    configs = (vars(layer).get("lowbit_config") for layer in model.modules())
    return next(filter(None, configs), LowBitConfig())


def dequantize_layers(model: nn.Module, layers: Iterable[QuantizedLayer], dtype: torch.dtype | None = None) -> None:
    """Replace the quantized `layers` of `model` with float modules, preserving their ties."""
    selected_layers = dict.fromkeys(layers)
    _require_resident(selected_layers)
    ties = [[owner for owner in owners.values() if owner[0] in selected_layers] for owners in find_weight_owners(model)]
    for layer in selected_layers:
        replace_module_in_place(layer, layer.to_float(dtype or layer.float_dtype))
    for (first, first_name), *others in filter(None, ties):
        for module, name in others:
            setattr(module, name, getattr(first, first_name))


def dequantize_model(model: nn.Module, dtype: torch.dtype | None = None) -> None:
    """Dequantize every layer of `model`, and remove its patches."""
    layers = [layer for layer in model.modules() if isinstance(layer, QuantizedLayer)]
    _require_resident(layers)
    model_patches.remove_patches(model)
    dequantize_layers(model, layers, dtype)
    for module in model.modules():
        for name in ("lowbit_float_reason", "lowbit_config"):
            vars(module).pop(name, None)
        diffusers_models.enable_save_pretrained(module)


def _require_resident(layers: Iterable[QuantizedLayer]) -> None:
    if any(layer.get_offload_map() is not None for layer in layers):
        raise ValueError("An offloaded layer cannot be turned into a float one. Load the model without offloading.")
