"""Checks that a model's attention function computes what the attention kernels do."""

import inspect
from typing import Any

import torch
from torch import Tensor
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from hf_lowbit.kernels.ir import UnsupportedGraphError

_TOKEN_COUNT = 5
_SCORE_SCALE = 8.0  # large enough for a soft cap to matter


def check_attention_function(
    function: Any,
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    options: dict[str, Any],
    scaling: float,
    softcap: float,
    sinks: Tensor | None,
) -> None:
    """Each model has its own `eager_attention_forward`, so that is compared with the formula on random tensors."""
    if options.get("dropout"):
        raise UnsupportedGraphError("its attention has dropout")
    if function is sdpa_attention_forward:
        return
    generator = torch.Generator().manual_seed(0)
    _, head_count, _, head_dim = query.shape
    queries, keys, values = (
        torch.randn(1, x.shape[1], _TOKEN_COUNT, x.shape[3], generator=generator, device="cpu").to(query.device)
        for x in (query, key, value)
    )
    queries *= _SCORE_SCALE / (scaling * head_dim**0.5)
    mask = torch.randn(1, 1, _TOKEN_COUNT, _TOKEN_COUNT, generator=generator, device="cpu").to(query.device)
    if options.get("position_bias") is not None:
        options = options | {"position_bias": torch.zeros_like(mask)}
    group_size = head_count // key.shape[1]
    scores = queries @ keys.repeat_interleave(group_size, 1).mT * scaling
    scores = (torch.tanh(scores / softcap) * softcap if softcap else scores) + mask
    if sinks is not None:
        scores = torch.cat([scores, sinks.float().view(1, -1, 1, 1).expand(-1, -1, _TOKEN_COUNT, 1)], -1)
    expected = (scores.softmax(-1)[..., :_TOKEN_COUNT] @ values.repeat_interleave(group_size, 1)).transpose(1, 2)
    arguments = inspect.signature(function).bind(module, queries, keys, values, mask, **options)
    actual = function(*arguments.args, **arguments.kwargs)[0]
    if actual.shape != expected.shape or not torch.allclose(actual.float(), expected, atol=1e-2):
        raise UnsupportedGraphError(f"{function.__module__}.{function.__name__} is not standard softmax attention")
