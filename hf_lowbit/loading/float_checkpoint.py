"""Quantizes a float checkpoint while Transformers loads it."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.core_model_loading import WeightConverter
from transformers.integrations.accelerate import get_device

from hf_lowbit.calibration.target import LOOKUP_ROLES, QuantizationTarget
from hf_lowbit.checkpoints.metadata import validate_float_tensor
from hf_lowbit.config import LowBitConfig
from hf_lowbit.conversion.convert import make_provisional_weight, make_target, swap_in_quantized
from hf_lowbit.conversion.embedding_offload import keep_on_host
from hf_lowbit.conversion.lookup_tables import find_mapped_tables
from hf_lowbit.conversion.placement import assign_packed_weight
from hf_lowbit.conversion.plan import PlannedWeight, QuantizationPlan
from hf_lowbit.conversion.table_quantization import quantize_table
from hf_lowbit.layers import make_empty_weight
from hf_lowbit.layers.quantized_tensor import get_packed_storage
from hf_lowbit.mapped_files import MappedFiles
from hf_lowbit.quantization.row_shards import RowShards

from .deferred_tables import DeferredTables
from .key_mapping import ParameterSource

_COMPARISON_CHUNK_SIZE = 1 << 22  # values compared at a time


def _validate_shape(name: str, shape: tuple[int, ...], weight: PlannedWeight) -> None:
    if shape != weight.shape:
        raise ValueError(f"{name} is {list(shape)} in the checkpoint and {list(weight.shape)} in the model")


class QuantizingWeightConverter(WeightConverter):
    """Claims the checkpoint keys of all planned weights, and returns provisionally quantized weights for them.

    It reads the files itself. A quantize op would receive each weight already cast to the model's dtype, which in fp32
    is a copy of twice the size, and could not read it again for the final quantization.
    """

    def __init__(
        self,
        model: Any,
        config: LowBitConfig,
        plan: QuantizationPlan,
        files: MappedFiles,
        sources: dict[str, ParameterSource],
    ):
        super().__init__("hf_lowbit", "hf_lowbit", operations=[None])
        self.model = model
        self.config = config
        self.files = files
        self.sources = sources
        self.device_map: dict[str, Any] | None = None
        plan.weights = [untied_weight for weight in plan.weights for untied_weight in self._untie_unequal(weight)]
        for weight in list(plan.weights):
            if reason := self._find_skip_reason(weight):
                plan.keep_float({candidate.name: reason for candidate, _ in weight.owners.values()})
        swap_in_quantized(
            [(weight.owners, make_empty_weight(weight.estimate_layout(config))) for weight in plan.weights]
        )
        mapped_names = find_mapped_tables(model).keys()
        self.table_weights = [
            weight
            for weight in plan.weights
            if weight.name in mapped_names and sources[weight.name].get_row_shard_keys()
        ]
        weights = [weight for weight in plan.weights if weight not in self.table_weights]

        self.targets: list[QuantizationTarget] = []
        self.packed_names = {name for weight in weights for name in weight.owners}
        self.routes = {
            key: sources[name].name for name in self.packed_names & sources.keys() for key in sources[name].renamed_keys
        }
        self.targets_by_name: dict[str, tuple[PlannedWeight, QuantizationTarget]] = {}  # keyed by the name that is read
        for weight in weights:
            name = self._get_stored_names(weight)[0]
            self.targets.append(make_target(weight, partial(self._read_matrix, weight, name), files.release_pages))
            self.targets_by_name[name] = weight, self.targets[-1]

    def defer_tables(self, tables: DeferredTables) -> None:
        """Validate the shards of each memory-mapped lookup table, and leave its quantization to `tables`."""
        for weight in self.table_weights:
            source = self.sources[weight.name]
            readers = [partial(self.files.tensors.__getitem__, key) for key in source.get_row_shard_keys()]
            try:
                shards = RowShards(readers, self.files.release_pages)
            except ValueError as error:
                raise ValueError(f"Cannot quantize {weight.name}: {error}") from error
            _validate_shape(weight.name, shards.shape, weight)
            layer = weight.owners[weight.name][0].module
            tables.defer_table(layer, source, partial(quantize_table, weight, shards, self.config))

    def _get_stored_names(self, weight: PlannedWeight) -> list[str]:
        return [name for name in weight.owners if name in self.sources]

    def _read_tensor(self, name: str) -> Tensor:
        return self.sources[name].read_parameters(self.files, self.model)[name]

    def _read_matrix(self, weight: PlannedWeight, name: str) -> Tensor:
        candidate, parameter = weight.owners[name]
        return candidate.to_matrix(parameter, self._read_tensor(name))

    def _find_skip_reason(self, weight: PlannedWeight) -> str | None:
        if not (stored_names := self._get_stored_names(weight)):
            return "the checkpoint lacks it, so it is new and must be trained"
        candidate, parameter = weight.owners[stored_names[0]]
        is_unconverted = self.sources[stored_names[0]].converter is None
        if is_unconverted:
            validate_float_tensor(stored_names[0], self._read_tensor(stored_names[0]))
        if (
            is_unconverted
            and self._read_tensor(stored_names[0]).shape != candidate.float_module.get_parameter(parameter).shape
        ):
            return "its shape differs from the checkpoint's"
        return None

    def _untie_unequal(self, weight: PlannedWeight) -> list[PlannedWeight]:
        """Split `weight` if the checkpoint stores different values for its names, which Transformers does not tie."""
        first, *others = self._get_stored_names(weight) or [""]
        untied_names = [
            name for name in others if not self._are_equal(self._read_tensor(first), self._read_tensor(name))
        ]
        groups = [{name: owner for name, owner in weight.owners.items() if name not in untied_names}]
        groups += [{name: weight.owners[name]} for name in untied_names]
        for name in untied_names:
            self.model.all_tied_weights_keys.pop(name, None)
        return [
            replace(weight, owners=group, role="embedding")
            if untied_names and all(candidate.layer_type.role == "embedding" for candidate, _ in group.values())
            else replace(weight, owners=group)
            for group in groups
        ]

    def _are_equal(self, first: Tensor, second: Tensor) -> bool:
        if first.shape != second.shape:
            return False
        for chunks in zip(
            first.reshape(-1).split(_COMPARISON_CHUNK_SIZE),
            second.reshape(-1).split(_COMPARISON_CHUNK_SIZE),
            strict=True,
        ):
            if not torch.equal(*chunks):
                return False
            for chunk in chunks:
                self.files.release_pages(chunk)
        return True

    def _get_device(self, name: str) -> Any:
        return get_device(self.device_map, name, valid_torch_device=True)

    def _quantize_tensor(self, name: str, tensor: Tensor) -> dict[str, Tensor]:
        weight, target = self.targets_by_name[name]
        candidate, parameter = weight.owners[name]
        matrix = candidate.to_matrix(parameter, tensor)
        _validate_shape(name, matrix.shape, weight)
        device = torch.device(self._get_device(name))
        if self.config.embedding_device in ("cpu", "disk") and weight.role in LOOKUP_ROLES:
            keep_on_host(self.model, [layer for layer, _ in target.owners], device)
            device = torch.device("cpu")
        layout, data = make_provisional_weight(target, matrix, self.config, device)
        assign_packed_weight(target.owners, make_empty_weight(layout))
        # Transformers creates the declared ties. If it received both tensors, it would compare them instead.
        declared = self.model.all_tied_weights_keys
        tied = {*declared, *declared.values()} - {name}
        names = [owner for owner in weight.owners if owner not in tied]
        return dict.fromkeys(names, nn.Parameter(data.to(device), requires_grad=False))

    # The `WeightConverter` interface.

    def rename_source_key(self, source_key: str) -> tuple[str, str | None]:
        return (self.routes[source_key], self.source_patterns[0]) if source_key in self.routes else (source_key, None)

    def add_tensor(self, target_key: str, source_key: str, source_pattern: str, future: Callable[[], Tensor]) -> None:
        """Transformers' own reader is never called."""

    def convert(self, layer_name: str, **kwargs: Any) -> dict[str, Tensor]:
        results: dict[str, Tensor] = {}
        for name, tensor in self.sources[layer_name].read_parameters(self.files, self.model).items():
            if name in self.targets_by_name:
                results |= self._quantize_tensor(name, tensor)
            elif name not in self.packed_names:  # imported, or split from the same tensor as a packed weight
                parameter = self.model.get_parameter(name)
                dtype = parameter.dtype if get_packed_storage(parameter) is None else torch.uint8
                results[name] = tensor.to(self._get_device(name), dtype, copy=dtype.is_floating_point)
        return results

    def __deepcopy__(self, memo: Any) -> "QuantizingWeightConverter":
        return self

    def close(self) -> None:
        """Release the checkpoint, and claim no keys of an adapter that is loaded later."""
        self.routes = {}
        self.targets_by_name = {}
        self.targets = []
        self.table_weights = []
        self.sources = {}
