"""The state of a model and its layers while `from_pretrained` loads it."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from transformers.core_model_loading import build_glob_alternation

from hf_lowbit.conversion.plan import QuantizationPlan
from hf_lowbit.layers import QuantizedLayer
from hf_lowbit.mapped_files import MappedFiles
from hf_lowbit.model_patches import PlanOverrides

from .deferred_tables import DeferredTables
from .float_checkpoint import QuantizingWeightConverter


@dataclass
class LoadState:
    """The values that the quantizer's hooks share during one call of `from_pretrained`."""

    model: Any
    dtype: torch.dtype
    plan_overrides: PlanOverrides
    files: MappedFiles | None  # None if the caller passed a state dict
    device_map: Any
    tables: DeferredTables
    plan: QuantizationPlan | None = None
    converter: QuantizingWeightConverter | None = None

    def set_device_map(self, device_map: Any) -> None:
        self.tables.device_map = device_map
        if self.converter is not None:
            self.converter.device_map = device_map


def apply_fp32_plan(model: Any, dtype: torch.dtype) -> None:
    """Make the quantized layers that `model` keeps in fp32, when it loads in `dtype`, compute in fp32."""
    if patterns := list(model._get_dtype_plan(dtype)):
        regex = build_glob_alternation(patterns)[0]
        for name, layer in model.named_modules():
            if isinstance(layer, QuantizedLayer) and regex.search(f"{name}.weight"):
                layer.set_float_dtype(torch.float32)


def set_loading(model: nn.Module, is_loading: bool) -> None:
    for layer in model.modules():
        if isinstance(layer, QuantizedLayer):
            layer.is_loading = is_loading
