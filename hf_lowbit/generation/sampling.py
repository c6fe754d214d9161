"""Transformers' most common logits processors and its sampling, with the same results in far less time.

Its own take several passes over the vocabulary, or an indexed sort of it, which on a small model cost as much as
the forward pass. Any other processor, subclasses included, is called unchanged.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import generation

from .callbacks import get_builtin_type

type Processor = Callable[[Tensor, Tensor], Tensor]  # it may overwrite the scores


def _suppress_eos(eos_ids: list[int], min_length: int, ids: Tensor, scores: Tensor) -> Tensor:
    if ids.shape[1] < min_length:
        values = scores.numpy()
        for token in eos_ids:
            if 0 <= token < values.shape[1]:
                values[:, token] = -math.inf
    return scores


def _filter_top_k(processor: Any, ids: Tensor, scores: Tensor) -> Tensor:
    index = max(0, scores.shape[1] - processor.top_k)
    threshold = np.partition(scores.numpy(), index)[:, index, None]
    return scores.masked_fill_(torch.from_numpy(scores.numpy() < threshold), processor.filter_value)


def _filter_top_p(processor: Any, ids: Tensor, scores: Tensor) -> Tensor:
    sorted_scores = np.sort(scores.numpy())  # without indices, which is thirty times as fast
    if not np.isfinite(sorted_scores[:, -1]).all():
        return processor(ids, scores)
    is_removed = torch.from_numpy(sorted_scores).softmax(-1).cumsum(-1).numpy() <= 1 - processor.top_p
    is_removed[:, -processor.min_tokens_to_keep :] = False
    for row, values, count in zip(scores.numpy(), sorted_scores, map(np.count_nonzero, is_removed), strict=True):
        threshold = values[count]
        mask = row < threshold
        # Of scores equal to the threshold, the lower token ids are removed. Transformers' sort is not stable.
        mask[np.flatnonzero(row == threshold)[: count - np.searchsorted(values, threshold)]] = True
        np.putmask(row, mask, processor.filter_value)
    return scores


def _call_processors(processors: Any, ids: Tensor, scores: Tensor) -> Tensor:
    """A processor may retain its argument or its result, so later ones get a copy."""
    return processors(ids, scores).to(torch.float32, copy=True, memory_format=torch.contiguous_format)


def optimize_processor(processor: Any) -> Processor:
    match get_builtin_type(processor):
        case generation.MinLengthLogitsProcessor:
            return partial(_suppress_eos, processor.eos_token_id.flatten().tolist(), processor.min_length)
        case generation.MinNewTokensLengthLogitsProcessor:
            min_length = processor.prompt_length_to_skip + processor.min_new_tokens
            return partial(_suppress_eos, processor.eos_token_id.flatten().tolist(), min_length)
        case generation.TemperatureLogitsWarper:
            return processor
        case generation.TopKLogitsWarper:
            return partial(_filter_top_k, processor)
        case generation.TopPLogitsWarper:
            return partial(_filter_top_p, processor)
    return partial(_call_processors, generation.LogitsProcessorList([processor]))


def _sample_token(probabilities: np.ndarray, uniform: np.ndarray) -> int:
    """Return the token of `torch.multinomial` for the same random numbers, with no logarithm for filtered tokens."""
    candidates = np.flatnonzero(probabilities > 0)
    if not len(candidates):  # a softmax has NaN everywhere or nowhere
        raise RuntimeError("Cannot sample: the scores contain NaN or +inf, or every score is -inf")
    exponentials = -np.log1p(-uniform[candidates]).astype(np.float32)
    return int(candidates[(probabilities[candidates] / exponentials).argmax()])


def select_tokens(scores: Tensor, do_sample: bool) -> list[int]:
    if do_sample:
        uniform = torch.rand_like(scores, dtype=torch.float64)
        return list(map(_sample_token, scores.softmax(-1).numpy(), uniform.numpy()))
    return scores.numpy().argmax(-1).tolist()
