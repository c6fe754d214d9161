"""The calibration pipeline, which replaces a model's provisionally quantized weights with the final ones."""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from .activation_capture import CalibrationRunError, collect_input_statistics
from .batches import CalibrationSet, build_synthetic_set
from .bit_budget import BitBudget
from .imatrix import is_imatrix
from .imatrix_mapping import load_importance_matrix
from .limits import compute_limits
from .model_quantizer import ModelQuantizer
from .progress import show_progress
from .samples import load_samples
from .sensitivity import estimate_fisher_diagonals
from .target import QuantizationTarget
from .target_shapes import count_elements
from .user_data import build_input_set, build_user_set

_MAX_REPORTED_ENTRIES = 10


@contextmanager
def _enter_calibration_mode(model: nn.Module, seed: int) -> Iterator[None]:
    """Set evaluation mode, disable gradients and seed the global generators. All are restored on exit."""
    training_flags = [(module, module.training) for module in model.modules()]
    devices = {tensor.device for tensor in model.parameters() if tensor.is_cuda}
    with torch.random.fork_rng(devices), torch.no_grad():
        torch.default_generator.manual_seed(seed)
        for device in devices:
            torch.cuda.default_generators[device.index].manual_seed(seed)
        try:
            for module, _ in training_flags:
                module.training = False
            yield
        finally:
            for module, training in training_flags:
                module.training = training


def _iterate_synthetic_sets(
    quantizer: ModelQuantizer, build_set: Callable[[nn.Module], CalibrationSet]
) -> Iterator[CalibrationSet]:
    """Yield a set for the model, then one for each submodel that still has pending targets."""
    for submodel in quantizer.model.modules():
        if not isinstance(submodel, PreTrainedModel):
            continue
        matmul_layers = {module for module in submodel.modules() if not isinstance(module, nn.Embedding)}
        if any(layer in matmul_layers for target in quantizer.pending_targets.values() for layer, _ in target.owners):
            try:
                calibration_set = build_set(submodel)
            except Exception as error:  # an arbitrary model can raise any exception on inferred inputs
                quantizer.fallback_reason = f"calibration failed: {type(error).__name__}"
            else:
                yield calibration_set


def _load_importance(path: Any, model: nn.Module, targets: Sequence[QuantizationTarget]) -> dict[str, Tensor]:
    """Return the importance by weight name, and warn about entries that match no layer."""
    imatrix = load_importance_matrix(path, model, targets)
    if names := imatrix.unmatched_entries:
        examples = ", ".join(map(repr, names[:_MAX_REPORTED_ENTRIES]))
        examples += ", ..." if len(names) > _MAX_REPORTED_ENTRIES else ""
        warnings.warn(f"{len(names)} entries of {path} match no layer and are ignored: {examples}", stacklevel=2)
    return imatrix.importance


def validate_calibration_options(
    model: nn.Module, targets: Sequence[QuantizationTarget], bits: float | None, calibration: Any
) -> None:
    """Raise for an impossible `bits` or invalid `calibration`. This needs the shapes of `targets`, not their values."""
    if not targets:
        return
    if bits is not None:
        BitBudget(targets, bits)
    if is_imatrix(calibration):
        load_importance_matrix(calibration, model, targets)
    elif calibration is not None:
        load_samples(calibration)


def calibrate_and_quantize(
    model: nn.Module,
    targets: Sequence[QuantizationTarget],
    *,
    balance: bool = True,
    bits: float | None = None,
    calibration: Any = None,
    example_inputs: Any = None,
    seed: int = 0,
    mixed_precision: bool = True,
    hub_options: Mapping[str, Any] | None = None,
) -> None:
    """Quantize `targets` and store the results in `model`, which must run on provisionally quantized weights.

    `hub_options` are the keyword arguments for loading the tokenizer. The other options are those of `LowBitConfig`.
    """
    if not targets:
        return
    budget = None if bits is None else BitBudget(targets, bits)
    limits = compute_limits(targets, has_bit_budget=budget is not None)
    with _enter_calibration_mode(model, seed), show_progress() as progress:
        stage_fractions = limits.stage_fractions if balance else (0, 0, 1)
        report_sampling, report_fisher, report_quantization = map(progress.add_stage, stage_fractions)
        total_elements = sum(map(count_elements, targets))
        quantizer = ModelQuantizer(
            model=model,
            pending_targets={target.name: target for target in targets},
            mixed_precision=mixed_precision,
            report_progress=lambda element_count: report_quantization(element_count / total_elements),
        )
        if budget is not None:  # the fallback if no Fisher information can be estimated
            quantizer.allocated_qtypes = budget.allocate_qtypes({})
        for target in targets:
            if not balance or target.qtype.encoding.bits == 16:
                quantizer.quantize_rtn(target)

        def build_synthetic(submodel: nn.Module, token_count: int = limits.synthetic_tokens) -> CalibrationSet:
            return build_synthetic_set(submodel, token_count, torch.Generator().manual_seed(seed), report_sampling)

        def quantize_on_set(calibration_set: CalibrationSet) -> None:
            if budget is not None and not quantizer.has_statistics:
                with suppress(CalibrationRunError):  # the forward pass may not be differentiable
                    generator = torch.Generator().manual_seed(seed)
                    fisher = estimate_fisher_diagonals(calibration_set, targets, limits, generator, report_fisher)
                    quantizer.fisher = fisher
                    names = [target.name for target in targets if mixed_precision or target.role != "head"]
                    quantizer.allocated_qtypes = budget.allocate_qtypes(
                        {name: fisher[name] for name in names if name in fisher}
                    )
            quantize_group = partial(quantizer.quantize_with_statistics, calibration_set.label)
            collect_input_statistics(calibration_set, list(quantizer.pending_targets.values()), quantize_group)
            quantizer.fallback_reason = "no calibration input reaches it"

        user_set = None
        if is_imatrix(calibration):
            quantizer.importance = _load_importance(calibration, model, targets)
        elif calibration is not None:
            user_set = build_user_set(model, calibration, limits, partial(build_synthetic, model), hub_options or {})
        if user_set is None and example_inputs is not None:
            user_set = build_input_set(model, example_inputs, "the example inputs")
        if user_set is not None and quantizer.pending_targets:
            try:
                quantize_on_set(user_set)
            except CalibrationRunError as error:
                raise ValueError(f"The model failed on {user_set.label}. {error}") from error.__cause__
        for synthetic_set in _iterate_synthetic_sets(quantizer, build_synthetic):
            try:
                quantize_on_set(synthetic_set)
            except CalibrationRunError as error:
                quantizer.fallback_reason = f"calibration failed: {type(error.__cause__).__name__}"
        for target in list(quantizer.pending_targets.values()):
            quantizer.quantize_without_statistics(target)
