"""Per-architecture patches and their registry. docs/models.md shows how to add an entry."""

from typing import Any

from torch import nn

from hf_lowbit.layers.class_swap import Mixin, add_mixin

from . import families, remote_code
from .fp16_overflow import Saturate
from .fuse import Fuse, compile_model
from .last_logits import LastLogits
from .merge import Merge
from .registry import (
    Entry,
    Part,
    Patch,
    PlanOverrides,
    apply_entries,
    entries,
    patch_float_model,
    register,
    remove_patches,
)
from .split import Split


def patch_quantized_model(model: nn.Module, config: Any) -> None:
    """Patch a model whose layers contain their final weights."""
    apply_entries(model, config)
    if config.optimize_model:
        compile_model(model)


__all__ = [
    "Entry",
    "Fuse",
    "LastLogits",
    "Merge",
    "Mixin",
    "Part",
    "Patch",
    "PlanOverrides",
    "Saturate",
    "Split",
    "add_mixin",
    "entries",
    "families",
    "patch_float_model",
    "patch_quantized_model",
    "register",
    "remote_code",
    "remove_patches",
]
