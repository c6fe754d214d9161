"""Estimate each weight's diagonal Fisher information, per output row and input column."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .activation_capture import CalibrationRunError, observe_matmuls, sum_by_expert
from .batches import CalibrationSet
from .limits import CalibrationLimits
from .target import QuantizationTarget


@dataclass
class FisherDiagonal:
    """Sums over the calibration tokens, for a layer's input `x`, output `y` and output gradient `g`.

    A weight error `e` increases the loss by about `rows @ e² @ columns`.
    """

    rows: Tensor | None = None  # g² for each output row
    columns: Tensor | None = None  # |g|² x² for each input column; [experts, columns] for expert weights
    lookups: Tensor | None = None  # g² mean(y²) for each column of an embedding

    def accumulate_field(self, name: str, value: Tensor) -> None:
        value = value.nan_to_num(0, 0, 0)
        total = getattr(self, name)
        setattr(self, name, value if total is None else total + value)


def _iterate_differentiable_tensors(output: Any) -> Iterator[Tensor]:
    if isinstance(output, Tensor):
        if output.requires_grad:
            yield output
    elif isinstance(output, Mapping | list | tuple):
        for item in output.values() if isinstance(output, Mapping) else output:
            yield from _iterate_differentiable_tensors(item)


def _sample_output_gradients(output: Any, generator: torch.Generator) -> tuple[list[Tensor], list[Tensor]]:
    """Return the tensors in `output`, and random gradients whose covariance is the Hessian of the loss.

    The loss is the KL divergence for logits, and the relative squared error for any other output.
    """
    logits = list(_iterate_differentiable_tensors(output.get("logits"))) if isinstance(output, Mapping) else []
    is_categorical = bool(logits) and logits[0].shape[-1] > 1
    tensors = logits or list(_iterate_differentiable_tensors(output))
    gradients = []
    for tensor in tensors:
        values = tensor.detach().float()
        bits = torch.randint(2, tensor.shape, generator=generator, dtype=torch.int8, device="cpu").to(tensor.device)
        signs = bits * 2 - 1
        if is_categorical:
            probabilities = values.softmax(-1)
            noise = probabilities.sqrt().mul_(signs)
            gradients.append(noise.addcmul_(probabilities, noise.sum(-1, keepdim=True), value=-1))
        else:
            gradients.append(signs / values.square().mean().sqrt().clamp_min(1e-20))
    return tensors, gradients


@contextmanager
def _alias_inference_tensors(model: nn.Module) -> Iterator[None]:
    """Temporarily replace inference tensors, which autograd rejects, with ordinary views of their storage."""
    registries: list[dict[str, Any]] = [
        registry for module in model.modules() for registry in (module._parameters, module._buffers)
    ]
    with ExitStack() as stack:
        for registry in registries:
            for name, tensor in registry.items():
                if tensor is not None and tensor.is_inference():
                    stack.callback(registry.__setitem__, name, tensor)
                    alias = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
                    alias.set_(tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride())
                    registry[name] = nn.Parameter(alias, False) if isinstance(tensor, nn.Parameter) else alias
        yield


def _square_tokens(tensor: Tensor) -> Tensor:
    """Return the elementwise square as float32 [tokens, features]."""
    return tensor.detach().reshape(-1, tensor.shape[-1]).float().square()


@torch.inference_mode(False)
def estimate_fisher_diagonals(
    calibration_set: CalibrationSet,
    targets: Sequence[QuantizationTarget],
    limits: CalibrationLimits,
    generator: torch.Generator,
    report_progress: Callable[[float], object],
) -> dict[str, FisherDiagonal]:
    """Return the Fisher diagonal of each target that receives a gradient, by weight name."""
    diagonals: dict[str, FisherDiagonal] = {}
    # The only leaf to differentiate, added to each layer's output. The model's parameters get no `grad`.
    zero_leaf = torch.zeros((), dtype=torch.float32, device="cpu", requires_grad=True)

    def record_matmul_gradient(
        target: QuantizationTarget, x: Tensor, expert_ids: Tensor | None, gradient: Tensor
    ) -> None:
        diagonal = diagonals.setdefault(target.name, FisherDiagonal())
        squared_gradient = _square_tokens(gradient)
        if expert_ids is None:
            diagonal.accumulate_field("rows", squared_gradient.sum(0))
            diagonal.accumulate_field("columns", squared_gradient.sum(1) @ _square_tokens(x))
        else:
            weighted_inputs = _square_tokens(x) * squared_gradient.sum(1, keepdim=True)
            diagonal.accumulate_field("columns", sum_by_expert(target, expert_ids, weighted_inputs))

    def record_lookup_gradient(target: QuantizationTarget, mean_square: Tensor, gradient: Tensor) -> None:
        diagonal = diagonals.setdefault(target.name, FisherDiagonal())
        diagonal.accumulate_field("lookups", mean_square @ _square_tokens(gradient))

    def hook_matmul(target: QuantizationTarget, x: Tensor, y: Tensor | None, expert_ids: Tensor | None) -> None:
        if y is not None and y.numel() and torch.is_grad_enabled():
            y.add_(zero_leaf).register_hook(partial(record_matmul_gradient, target, x.detach(), expert_ids))

    def hook_lookup(target: QuantizationTarget, _: nn.Module, args: Any, y: Tensor) -> Tensor:
        output = y + zero_leaf
        output.register_hook(partial(record_lookup_gradient, target, _square_tokens(y).mean(1)))
        return output

    batches = calibration_set.split_batches(limits.gradient_tokens, limits.gradient_batch_tokens)
    with (
        ExitStack() as stack,
        _alias_inference_tensors(calibration_set.model),
        observe_matmuls(targets, hook_matmul, compute_all_logits=True),
        torch.enable_grad(),
    ):
        for target in targets:
            for layer, _ in target.owners:
                if isinstance(layer, nn.Embedding):
                    stack.enter_context(layer.register_forward_hook(partial(hook_lookup, target)))
        try:
            for batch in batches:
                tensors, gradients = _sample_output_gradients(calibration_set.run_batch(batch), generator)
                torch.autograd.grad(tensors, zero_leaf, gradients)
                report_progress(1 / len(batches))
        except Exception as error:
            raise CalibrationRunError(f"{type(error).__name__}: {error}") from error
    return diagonals
