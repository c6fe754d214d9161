"""The plugin that `from_pretrained` calls."""

# Registering the quantizer needs none of these, and most import `transformers.modeling_utils`.
__lazy_modules__ = [
    "hf_lowbit.calibration",
    "hf_lowbit.checkpoints",
    "hf_lowbit.checkpoints.untied_head",
    "hf_lowbit.conversion",
    "hf_lowbit.conversion.embedding_offload",
    "hf_lowbit.conversion.placement",
    "hf_lowbit.conversion.plan",
    "hf_lowbit.importers",
    "hf_lowbit.integrations.distributed",
    "hf_lowbit.integrations.transformers.model_overrides",
    "hf_lowbit.loading.deferred_tables",
    "hf_lowbit.loading.float_checkpoint",
    "hf_lowbit.loading.key_mapping",
    "hf_lowbit.loading.load_state",
    "hf_lowbit.loading.lowbit_checkpoint",
    "hf_lowbit.loading.third_party.detection",
    "hf_lowbit.loading.third_party.import_plan",
    "hf_lowbit.mapped_files",
    "hf_lowbit.model_patches",
]

import copy
from typing import Any

import torch
from transformers.quantizers import HfQuantizer
from transformers.quantizers.auto import register_quantizer

from .calibration import validate_calibration_options
from .checkpoints import metadata
from .checkpoints.untied_head import clone_untied_head
from .config import QUANT_METHOD, LowBitConfig
from .conversion import convert
from .conversion.embedding_offload import place_embeddings
from .conversion.placement import assign_packed_weight, offload_tied_weights
from .conversion.plan import make_plan
from .importers import CheckpointError, CheckpointReader
from .integrations.distributed import tensor_parallel
from .integrations.transformers.model_overrides import QuantizedModelMixin, prepare_containers
from .kernels.dispatch import should_prefer_cpu
from .layers.class_swap import add_mixin
from .layers.quantized_tensor import get_packed_storage
from .loading.deferred_tables import DeferredTables
from .loading.float_checkpoint import QuantizingWeightConverter
from .loading.key_mapping import find_parameter_sources
from .loading.load_state import LoadState, apply_fp32_plan, set_loading
from .loading.lowbit_checkpoint import prepare_for_checkpoint
from .loading.third_party.detection import find_legacy_reader
from .loading.third_party.import_plan import start_import
from .mapped_files import MappedFiles
from .model_patches import patch_float_model, patch_quantized_model


@register_quantizer(QUANT_METHOD)
class LowBitQuantizer(HfQuantizer):
    """Loads a float checkpoint by quantizing each weight as it is read, and a saved one by mapping its bytes."""

    quantization_config: LowBitConfig
    reader: CheckpointReader | None = None  # of a third-party checkpoint, while it loads

    def __init__(self, quantization_config: LowBitConfig, **kwargs: Any) -> None:
        super().__init__(copy.copy(quantization_config), **kwargs)  # the caller may use theirs for another model
        self.pre_quantized: bool = self.pre_quantized and quantization_config.description is not None
        self._load_state: LoadState | None = None

    def update_device_map(self, device_map: Any) -> Any:
        return {"": "cpu"} if isinstance(device_map, str) and should_prefer_cpu() else device_map

    def validate_environment(self, *args: Any, device_map: Any = None, **kwargs: Any) -> None:
        if self._load_state:  # the second call, with the device map resolved from "auto"
            self._load_state.set_device_map(device_map)

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> None:
        paths = kwargs.get("checkpoint_files")
        tensor_parallel.prepare_distributed_load(model, kwargs.get("device_map"))
        plan_overrides = patch_float_model(model, self.quantization_config)
        files = MappedFiles(paths, allow_torch_files=not self.pre_quantized) if paths else None
        if files is None and self.reader is not None:
            raise CheckpointError("A quantized checkpoint is imported from its files, not from a state_dict.")
        if paths and files and self.reader is None and not self.pre_quantized:
            self.reader = find_legacy_reader(files, paths[0], model.config.name_or_path)
        self._load_state = LoadState(
            model=model,
            dtype=model.dtype,
            plan_overrides=plan_overrides,
            files=files,
            device_map=kwargs.get("device_map"),
            tables=DeferredTables(model),
        )

    def param_needs_quantization(self, model: Any, param_name: str, **kwargs: Any) -> bool:
        """Transformers then skips the comparison of a weight's float shape with its packed bytes."""
        module_name, _, name = param_name.rpartition(".")
        return (
            self._load_state is not None
            and get_packed_storage(model.get_submodule(module_name)._parameters.get(name)) is not None
        )

    def get_quantize_ops(self) -> None:
        """`QuantizingWeightConverter` quantizes."""

    def param_element_size(self, model: Any, param_name: str, param: torch.Tensor) -> float:
        storage = get_packed_storage(param)
        return param.element_size() if storage is None else storage.weight.layout.nbytes / param.numel()

    def update_weight_conversions(self, weight_conversions: list[Any], model: Any = None) -> list[Any]:
        """Swap in the quantized layers. This is the first hook that can map checkpoint keys to parameters."""
        state = self._load_state
        config = self.quantization_config
        if state is None:  # an adapter is being loaded into the finished model
            return weight_conversions
        if self.pre_quantized:
            conversions = prepare_for_checkpoint(
                state.model,
                config.description or {},
                state.plan_overrides,
                state.files,
                weight_conversions,
                state.tables,
            )
        elif state.files is not None:
            weight_conversions = [*state.plan_overrides.conversions, *weight_conversions]
            if self.reader is not None:
                state.plan, state.converter = start_import(
                    state.model, config, state.plan_overrides, state.files, self.reader, weight_conversions
                )
            else:
                state.plan = make_plan(state.model, config, state.plan_overrides)
                sources = find_parameter_sources(state.model, state.files.tensors, weight_conversions)
                state.converter = QuantizingWeightConverter(state.model, config, state.plan, state.files, sources)
            validate_calibration_options(state.model, state.converter.targets, config.bits, config.calibration)
            state.converter.defer_tables(state.tables)
            conversions = [state.converter, *weight_conversions]
        else:
            return weight_conversions
        apply_fp32_plan(state.model, state.dtype)
        set_loading(state.model, True)
        state.set_device_map(state.device_map)
        return [state.tables, *conversions] if state.tables.routes else conversions

    def map_table_checkpoint(self, paths: list[str] | None) -> dict[str, torch.Tensor] | None:
        """Return the tensors in `paths` if the load in progress has memory-mapped lookup tables, or else None."""
        state = self._load_state
        if state and paths and state.tables.routes and state.files and state.files.is_mapped:
            return MappedFiles(paths, allow_torch_files=not self.pre_quantized).tensors
        return None

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> Any:
        state = self._load_state
        config = self.quantization_config
        assert state is not None
        self._load_state = None
        self.reader = None
        set_loading(model, False)
        offload_tied_weights(model)
        state.tables.install_tables()
        if self.pre_quantized:
            metadata.validate_loaded_weights(model)
        elif state.converter is not None:
            for target in state.converter.targets:
                # Offloading has given each owner of a tied weight its own tensor.
                if len(target.owners) > 1 and any(layer.get_offload_map() is not None for layer, _ in target.owners):
                    assign_packed_weight(target.owners, target.owners[0][0].load_packed_weight(target.owners[0][1]))
            convert.quantize_targets(model, state.converter.targets, config)
            state.converter.close()
        else:
            state.plan = make_plan(model, config, state.plan_overrides)
            convert.convert_in_memory(model, state.plan, config)
        convert.record_skip_reasons(model, state.plan.skip_reasons if state.plan else {})
        self.finalize_model(model, is_mapped=self.pre_quantized and state.files is not None and state.files.is_mapped)
        tensor_parallel.distribute_model(model, was_quantized=bool(state.plan and state.plan.weights))
        return model

    def finalize_model(self, model: Any, is_mapped: bool = False) -> None:
        """Record the metadata of `model`, whose weights are final, and apply its patches."""
        config = self.quantization_config
        config.calibration = None
        config.description = metadata.build_metadata(model)
        convert.record_config(model, config)
        model._weight_conversions = []  # or saving would try to undo them on packed bytes
        place_embeddings(model, config.embedding_device, is_mapped)
        prepare_containers(model)
        add_mixin(model, QuantizedModelMixin)
        patch_quantized_model(model, tensor_parallel.get_patch_config(model, config))

    def get_state_dict_and_metadata(self, model: Any) -> tuple[dict[str, Any] | None, dict[str, str]]:
        model.config.quantization_config = self.quantization_config
        with tensor_parallel.gather_shards(model) as is_sharded:
            self.quantization_config.description = metadata.build_metadata(model)
            if self.state_to_save is not None and not is_sharded and not model._hf_peft_config_loaded:
                metadata.validate_state_to_save(model, self.state_to_save)
            state_dict = model.state_dict() if is_sharded or self.state_to_save is None else dict(self.state_to_save)
            return clone_untied_head(model, state_dict), {}

    def _dequantize(self, model: Any, dtype: torch.dtype | None = None) -> Any:
        tensor_parallel.require_unsharded(model)
        convert.dequantize_model(model, dtype)
        return model

    def dequantize(self, model: Any, dtype: torch.dtype | None = None) -> Any:
        """By default each layer gets the dtype that it computes in, which `config.dtype` may no longer be."""
        self._dequantize(model, dtype)
        self.remove_quantization_config(model)
        return model if dtype is None else model.to(dtype)

    def is_serializable(self, *args: Any, **kwargs: Any) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        return True

    @property
    def is_qat_trainable(self) -> bool:
        """Without this, `Trainer` would refuse to evaluate the model, or to train a new head on it."""
        return True

    @property
    def is_compileable(self) -> bool:
        return True
