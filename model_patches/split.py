"""Splits a fused gate and up projection if the config's `overrides` name one of its halves."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import nn
from transformers.core_model_loading import Chunk, WeightConverter

from hf_lowbit.layers.gate_up import GATE_UP_NAMES, split_gate_up
from hf_lowbit.module_patterns import matches_subtree

from .registry import Part


@dataclass(frozen=True)
class Split:
    """Let `overrides` name `gate_proj` or `up_proj` in these layers. If it does not, they stay one weight."""

    layers: str

    def __call__(self, part: Part) -> None:
        for name, layer in part.find(self.layers):
            halves = [f"{name}.{half}" for half in GATE_UP_NAMES]
            if type(layer) is nn.Linear and _has_separate_overrides(part.quantization_config, name, halves):
                split_gate_up(layer)
                suffix = name.split(".", 1)[-1]  # a checkpoint may lack the base model's prefix, or have one more
                targets = [f"{suffix}.{half}" for half in GATE_UP_NAMES]
                part.plan_overrides.conversions.append(WeightConverter(f"{suffix}.weight", targets, [Chunk(dim=0)]))


def _has_separate_overrides(config: Any, name: str, halves: Sequence[str]) -> bool:
    """A saved model keeps its `overrides`, so the same layers are split when it loads."""
    patterns = [pattern for pattern in config.overrides or () if not matches_subtree(pattern, name)]
    return any(matches_subtree(pattern, half) for pattern in patterns for half in halves)
