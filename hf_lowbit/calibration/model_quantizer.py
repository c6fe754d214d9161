"""Select each target's qtype and quantize it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from hf_lowbit.formats.qtypes import QType, find_qtype
from hf_lowbit.model_introspection import get_config_value
from hf_lowbit.quantization import (
    FloatMatrix,
    HessianEstimate,
    InputEqualization,
    compute_equalization,
    quantize_weight,
)

from .limits import select_hessian_rank
from .sensitivity import FisherDiagonal
from .target import LOOKUP_ROLES, QuantizationTarget
from .target_shapes import count_elements

EMBEDDING_BITS = 6
EXPERT_PRIOR = 0.3  # fraction of the mean statistics added to each expert's, since a rare expert has few samples


def select_embedding_qtype(bits: float) -> QType:
    """Return the qtype of an embedding that no head reads, in a model whose linear layers have `bits` bits."""
    return find_qtype(f"sym_int{EMBEDDING_BITS if bits <= 4 else 8}")


@contextmanager
def _prefix_errors(target: QuantizationTarget) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"Cannot quantize {target.name}: {error}") from error


def _estimate_head_importance(model: nn.Module, column_count: int) -> Tensor | None:
    """Return the second moments of the last norm's output for Gaussian input, or None if there is no such norm."""
    norms = [
        module
        for module in model.modules()
        if type(module).__name__.endswith("Norm")
        and getattr(getattr(module, "weight", None), "shape", ()) == (column_count,)
    ]
    if not norms or norms[-1].weight.is_meta:
        return None
    noise = torch.randn(1, 256, column_count, generator=torch.Generator().manual_seed(0), device="cpu")
    return HessianEstimate.from_samples(norms[-1](noise.to(norms[-1].weight))).diagonal  # type: ignore[arg-type]


def _equalize_experts(target: QuantizationTarget, weight: Tensor, second_moments: Tensor) -> list[InputEqualization]:
    smoothed_moments = second_moments + EXPERT_PRIOR * second_moments.mean(0)
    return [
        compute_equalization([FloatMatrix(values=expert_weight, release=target.release_pages)], importance=importance)
        for expert_weight, importance in zip(weight, smoothed_moments, strict=True)
    ]


@dataclass
class ModelQuantizer:
    """Quantizes each target of one model exactly once."""

    model: nn.Module
    pending_targets: dict[str, QuantizationTarget]
    mixed_precision: bool
    report_progress: Callable[[int], object]  # receives the element count of each quantized weight
    allocated_qtypes: dict[str, QType] = field(default_factory=dict)  # from a bit budget
    fisher: dict[str, FisherDiagonal] = field(default_factory=dict)  # estimated for a bit budget
    importance: dict[str, Tensor] = field(default_factory=dict)  # from an importance matrix
    has_statistics: bool = False  # whether any target was quantized with input statistics
    fallback_reason: str = "no example inputs"  # why the pending targets have no input statistics

    def is_head(self, target: QuantizationTarget) -> bool:
        """A tied embedding counts as a head: a model loaded without its head may be saved and reloaded with it."""
        if target.role == "embedding":
            return get_config_value(self.model, "tie_word_embeddings", False)
        return target.role == "head"

    def select_qtype(self, target: QuantizationTarget, is_calibrated: bool) -> QType:
        bits = target.qtype.encoding.bits
        if target.name in self.allocated_qtypes:
            return self.allocated_qtypes[target.name]
        if target.has_fixed_qtype or bits == 16:
            return target.qtype
        if self.is_head(target) and self.mixed_precision:
            return find_qtype(f"sym_int{bits + 2 if is_calibrated and bits <= 4 else 8}")
        if target.role in LOOKUP_ROLES:
            return select_embedding_qtype(bits)
        return target.qtype

    def _quantize_target(
        self,
        target: QuantizationTarget,
        weight: Tensor,
        equalizations: list[InputEqualization],
        *,
        is_calibrated: bool,
        note: str,
    ) -> None:
        qtype = self.select_qtype(target, is_calibrated)
        bits = qtype.encoding.bits
        if bits == 16 or (self.is_head(target) and not equalizations):
            activation_quantization = "float"
        else:
            activation_quantization = "row" if is_calibrated and bits < 7 else "block"
        layer, name = target.owners[0]
        device = layer.get_packed_weight(name).data.device
        with _prefix_errors(target):
            packed_weight = quantize_weight(
                weight,
                qtype,
                balance=equalizations or False,
                inputs=activation_quantization,
                release=target.release_pages,
                device=device,
            )
        target.qtype = qtype
        target.set_weight(packed_weight)
        target.note = "cast" if bits == 16 else note
        del self.pending_targets[target.name]
        self.report_progress(count_elements(target))

    def quantize_rtn(self, target: QuantizationTarget) -> None:
        """Quantize `target` with round-to-nearest."""
        self._quantize_target(target, target.read_weight(), [], is_calibrated=False, note="plain rounding")

    def quantize_without_statistics(self, target: QuantizationTarget) -> None:
        """Quantize a `target` whose inputs were not observed."""
        weight = target.read_weight()
        importance = self.importance.get(target.name)
        note = "balanced on the importance matrix"
        if importance is None:
            note = "balanced from the weights" + ("" if target.role in LOOKUP_ROLES else f" ({self.fallback_reason})")
            importance = _estimate_head_importance(self.model, weight.shape[-1]) if self.is_head(target) else None
        if importance is None:
            importance = torch.ones(*weight.shape[:-2], weight.shape[-1], dtype=torch.float32, device="cpu")
        if weight.ndim == 3:
            equalizations = _equalize_experts(target, weight, importance)
        else:
            equalizations = [
                compute_equalization([FloatMatrix(values=weight, release=target.release_pages)], importance=importance)
            ]
        self._quantize_target(target, weight, equalizations, is_calibrated=target.name in self.importance, note=note)

    def quantize_with_statistics(
        self, label: str, group: list[QuantizationTarget], statistics: HessianEstimate
    ) -> None:
        """Quantize a `group` of targets that share one input. `label` names the calibration set in the report."""
        self.has_statistics = True
        weights = [target.read_weight() for target in group]
        importance = next((self.importance[target.name] for target in group if target.name in self.importance), None)
        note = f"balanced on {label}" if importance is None else f"balanced on the importance matrix and {label}"
        if weights[0].ndim == 3:
            second_moments = statistics.diagonal if importance is None else importance
            equalizations = _equalize_experts(group[0], weights[0], second_moments)
        else:
            row_costs = [self.fisher.get(target.name, FisherDiagonal()).rows for target in group]
            if any(costs is None for costs in row_costs):
                row_costs = [None] * len(group)
            matrices = [
                FloatMatrix(values=weight, release=target.release_pages, row_costs=costs)
                for target, weight, costs in zip(group, weights, row_costs, strict=True)
            ]
            rank = select_hessian_rank(weights[0].shape[1], statistics.sample_count)
            equalizations = [compute_equalization(matrices, statistics, rank, importance)]
        for target, weight in zip(group, weights, strict=True):
            self._quantize_target(target, weight, equalizations, is_calibrated=True, note=note)
