"""Collect each layer's input statistics in one pass over a calibration set.

A layer's statistics go to a callback during the forward pass, so only one layer's inputs are in memory at a time.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from hf_lowbit.quantization import HessianEstimate

from .batches import CalibrationSet
from .target import QuantizationTarget
from .target_shapes import get_layout

MatmulCallback = Callable[
    [QuantizationTarget, Tensor, Tensor | None, Tensor | None], None
]  # target, input, output, expert ids
StatisticsCallback = Callable[[list[QuantizationTarget], HessianEstimate], None]
PENDING_HESSIAN_RANK = 128  # rank of the statistics that are retained until a layer's last call


class CalibrationRunError(RuntimeError):
    """The model raised an exception on a calibration batch."""


@contextmanager
def observe_matmuls(
    targets: Sequence[QuantizationTarget], callback: MatmulCallback, *, compute_all_logits: bool = False
) -> Iterator[None]:
    """Call `callback` for each matmul of `targets`. Heads compute one position unless `compute_all_logits` is set."""
    targets_by_owner = {(id(layer), name): target for target in targets for layer, name in target.owners}

    def observe_layer(layer: nn.Module, name: str, x: Tensor, y: Tensor, expert_ids: Tensor | None) -> None:
        if (id(layer), name) in targets_by_owner:
            callback(targets_by_owner[id(layer), name], x, y, expert_ids)

    def truncate_head_input(target: QuantizationTarget, _: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        if args[0].shape[-1] == get_layout(target).columns:  # a head sharded across ranks receives fewer columns
            callback(target, args[0], None, None)
        return (args[0][:, :1] if args[0].ndim == 3 else args[0], *args[1:])

    with ExitStack() as stack:
        for target in targets:
            for layer, _ in target.owners:
                if isinstance(layer, nn.Embedding):
                    continue
                if target.role == "head" and not compute_all_logits:
                    stack.enter_context(layer.register_forward_pre_hook(partial(truncate_head_input, target)))
                else:
                    stack.callback(setattr, layer, "observer", layer.observer)
                    layer.observer = partial(observe_layer, layer)
        yield


def group_by_shared_input(
    calibration_set: CalibrationSet, targets: Sequence[QuantizationTarget]
) -> list[tuple[list[QuantizationTarget], int]]:
    """Return the groups of `targets` that share one input, each with its call count per forward pass."""
    call_counts: Counter[str] = Counter()
    group_keys: dict[str, str] = {}  # for each target, the name of the first target that receives the same input
    last_input: list[tuple[Tensor, str]] = []  # at most one (input, group key)

    def record_call(target: QuantizationTarget, x: Tensor, *_: Tensor | None) -> None:
        call_counts[target.name] += 1
        if target.role != "linear" or not last_input or last_input[0][0] is not x:
            last_input[:] = [(x, target.name)] if target.role == "linear" else []
        group_key = last_input[0][1] if last_input else target.name
        if group_keys.setdefault(target.name, group_key) != group_key:
            group_keys[target.name] = target.name

    with observe_matmuls(targets, record_call):
        calibration_set.run_batch(calibration_set.dry_run_batch or calibration_set.batches[0])
    groups: dict[tuple[str, int], list[QuantizationTarget]] = {}
    targets_by_name = {target.name: target for target in targets}
    for name in [*group_keys, *(name for name in targets_by_name if name not in group_keys)]:
        groups.setdefault((group_keys.get(name, name), call_counts[name]), []).append(targets_by_name[name])
    return [(group, call_count) for (_, call_count), group in groups.items()]


def sum_by_expert(target: QuantizationTarget, expert_ids: Tensor, values: Tensor) -> Tensor:
    """Sum the rows of `values` by `expert_ids`. This is a matmul because `index_add` is nondeterministic on a GPU."""
    one_hot = expert_ids.reshape(1, -1) == torch.arange(get_layout(target).experts, device=expert_ids.device)[:, None]
    return one_hot.float() @ values


def _compute_statistics(target: QuantizationTarget, x: Tensor, expert_ids: Tensor | None) -> HessianEstimate:
    samples = x.detach().reshape(-1, x.shape[-1]).to(torch.float32, copy=True).nan_to_num_(0, 0, 0)
    if expert_ids is None:
        return HessianEstimate.from_samples(samples)
    return HessianEstimate(diagonal=sum_by_expert(target, expert_ids, samples.square()))


def collect_input_statistics(
    calibration_set: CalibrationSet, targets: Sequence[QuantizationTarget], callback: StatisticsCallback
) -> None:
    """Call `callback` once for each group of `targets` that runs. Raise CalibrationRunError if the model fails."""
    pending_statistics: dict[str, HessianEstimate] = {}
    callback_errors: list[Exception] = []  # re-raised unchanged, since they are not failures of the model

    def record_input(target: QuantizationTarget, x: Tensor, _: Tensor | None, expert_ids: Tensor | None) -> None:
        if target.name not in groups or not x.numel():
            return
        try:
            with torch.autocast(x.device.type, enabled=False):
                statistics = _compute_statistics(target, x, expert_ids)
                if target.name in pending_statistics:
                    statistics = pending_statistics.pop(target.name) + statistics
                remaining_calls[target.name] -= 1
                if remaining_calls[target.name] == 0 and expert_ids is None:  # the call count of experts can vary
                    callback(groups.pop(target.name), statistics)
                else:
                    pending_statistics[target.name] = statistics.reduce_rank(PENDING_HESSIAN_RANK)
        except Exception as error:
            callback_errors.append(error)
            raise

    try:
        groups_with_counts = group_by_shared_input(calibration_set, targets)
        groups = {group[0].name: group for group, _ in groups_with_counts}
        batch_count = len(calibration_set.batches)
        remaining_calls = {group[0].name: call_count * batch_count for group, call_count in groups_with_counts}
        with observe_matmuls(targets, record_input):
            for batch in calibration_set.batches:
                calibration_set.run_batch(batch)
    except Exception as error:
        if callback_errors:
            raise callback_errors[0] from callback_errors[0].__cause__
        raise CalibrationRunError(f"{type(error).__name__}: {error}") from error
    for name, statistics in pending_statistics.items():
        callback(groups[name], statistics)
