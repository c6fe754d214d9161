"""Compares a compiled graph, and the arguments that it was traced with, with eager execution of the probe."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from transformers import Cache, GenerationMixin

from hf_lowbit.kernels.ir import UnsupportedGraphError

from .graph_builder import PROBE_ROWS, PROBE_TOKENS

type Forward = Callable[[dict[str, Any]], Any]

_MAX_ERROR = 0.1  # relative, of the median token. It catches a wrong graph; rounding, which can swap an expert, is less
_PERTURBATION = 2**-7  # of the input of each quantized matmul: about the error of rounding it to 8 bits
_MAX_NOISE_RATIO = 2


def _list_tensors(output: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(output) if isinstance(leaf, Tensor) and leaf.is_floating_point()]


def _insert_pad_token(model: Any, probe: dict[str, Any]) -> dict[str, Any]:
    """Some models derive their default mask or positions from this token."""
    config = model.config.get_text_config()
    pad_id = getattr(config, "pad_token_id", None)
    if probe.get("input_ids") is not None and type(pad_id) is int and 0 <= pad_id < getattr(config, "vocab_size", 0):
        probe["input_ids"][1, 0] = pad_id
    return probe


def _continue_probe(probe: dict[str, Any]) -> dict[str, Any]:
    """Return the arguments of the next call with the same cache."""
    changes = {
        "position_ids": lambda positions: positions + PROBE_TOKENS,
        "attention_mask": lambda mask: torch.cat([mask, mask], -1),
    }
    return probe | {name: tree_map_only(Tensor, changes[name], probe[name]) for name in changes.keys() & probe.keys()}


def check_default_arguments(
    model: nn.Module, forward: Forward, create_probe: Callable[[], dict[str, Any]], names: list[str]
) -> None:
    """Raise UnsupportedGraphError unless omitting `names` means no padding and consecutive positions."""
    explicit = _insert_pad_token(model, create_probe())
    if "attention_mask" in names:
        explicit["attention_mask"].fill_(1)
    has_cache = any(isinstance(value, Cache) for value in explicit.values())
    is_new_prompt = explicit.get("input_ids") is not None and not has_cache
    if "position_ids" in names and not is_new_prompt and any("rope_deltas" in vars(each) for each in model.modules()):
        raise UnsupportedGraphError("its default position_ids depend on the images of an earlier call")
    implicit = {name: value for name, value in _insert_pad_token(model, create_probe()).items() if name not in names}
    calls = [(explicit, implicit)]
    if has_cache and "position_ids" in names:  # some models restart at 0
        calls.append((_continue_probe(explicit), _continue_probe(implicit)))
    for call in calls:
        pairs = zip(*(_list_tensors(forward(arguments)) for arguments in call), strict=True)
        if not all(torch.equal(*pair) for pair in pairs):
            raise UnsupportedGraphError(f"its default {' or '.join(names)} depends on the input")


def reads_logits_to_keep(
    module: nn.Module, forward: Forward, create_probe: Callable[[], dict[str, Any]], full_output: Any
) -> bool:
    """Whether `logits_to_keep=1` selects the last token of the result."""
    if isinstance(module, GenerationMixin) and "logits_to_keep" in inspect.signature(type(module).forward).parameters:
        return True
    pairs = zip(_list_tensors(forward(create_probe() | {"logits_to_keep": 1})), _list_tensors(full_output), strict=True)
    return any(selected.shape != full.shape for selected, full in pairs)


def _measure_error(actual: Any, expected: Any) -> float:
    errors = [torch.zeros(())]
    for computed, reference in zip(_list_tensors(actual), _list_tensors(expected), strict=True):
        # The third token is padding, whose results are unspecified.
        rows, reference_rows = (tensor.float().reshape(PROBE_ROWS, -1)[[0, 1, 3]] for tensor in (computed, reference))
        errors.append(
            ((rows - reference_rows).norm(dim=1) / reference_rows.norm(dim=1).clamp_min(1e-30)).median().cpu()
        )
    return torch.stack(errors).max().item()


class _PerturbedMatmuls(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self._generator = torch.Generator().manual_seed(0)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func._schema.name.endswith(("::linear_many", "::expert_linear")):
            x, *others = args
            noise = torch.randn(x.shape, generator=self._generator, device="cpu").to(x.device)
            args = (x * (1 + _PERTURBATION * noise)).to(x.dtype), *others
        return func(*args, **kwargs or {})


def verify_outputs(actual: Any, expected: Any, run_eagerly: Callable[[], Any]) -> None:
    """A deep model may amplify rounding errors. Then a larger error is accepted if noise of that size causes it too."""
    error = _measure_error(actual, expected)
    if error <= _MAX_ERROR:
        return
    with _PerturbedMatmuls():
        noise = _measure_error(run_eagerly(), expected)
    if not error <= _MAX_NOISE_RATIO * noise:
        raise UnsupportedGraphError(f"its compiled graph differs from eager execution by {error:.2g}")
