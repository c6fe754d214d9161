"""KL divergence, top-1 agreement and perplexity of a language model against a reference model.

input_ids = tokenize_windows(tokenizer, text)
reference_logits = list(predict_logits(float_model, input_ids))  # `float_model` can be freed after this
compare_predictions(reference_logits, predict_logits(model, input_ids), input_ids).kl
"""

import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .model_introspection import get_cache_kwargs

_POSITIONS_PER_CHUNK = 64
_MAX_CHARACTERS_PER_TOKEN = 64  # bounds how much of a long text is tokenized


class Divergence(NamedTuple):
    kl: float  # KL(reference || model) of the next token in nats, averaged over all positions
    agreement: float  # the fraction of positions at which both models have the same top-1 token
    perplexity: float
    reference_perplexity: float


def tokenize_windows(tokenizer: Any, text: str, window_count: int = 8, window_length: int = 256) -> Tensor:
    """Return the start of `text` as token ids [window_count, window_length], without special tokens.

    A short text yields fewer windows, or one shorter window.
    """
    if window_count < 1 or window_length < 2:
        raise ValueError(f"Expected at least 1 window of at least 2 tokens, not {window_count} of {window_length}")
    max_tokens = window_count * window_length
    tokenized = tokenizer(text[: _MAX_CHARACTERS_PER_TOKEN * max_tokens], add_special_tokens=False, verbose=False)
    token_ids = tokenized.input_ids[:max_tokens]
    if len(token_ids) < 2:
        raise ValueError(f"The text is too short to evaluate: expected at least 2 tokens, got {len(token_ids)}")
    window_length = min(window_length, len(token_ids))
    token_count = len(token_ids) // window_length * window_length
    return torch.tensor(token_ids[:token_count], device="cpu").view(-1, window_length)


@torch.no_grad()
def predict_logits(model: Any, input_ids: Tensor, stepwise: bool = False) -> Iterator[Tensor]:
    """Yield a causal model's logits [window_length, vocab_size] for each window of `input_ids`.

    With `stepwise`, the model decodes one token per forward pass, using its cache.
    """
    for window in input_ids.to(model.device)[:, None]:
        if not stepwise:
            yield model(input_ids=window, use_cache=False).logits[0].cpu()
            continue
        step_logits: list[Tensor] = []
        cache_kwargs: dict[str, Any] = {}
        for token in window.split(1, 1):
            output = model(input_ids=token, **cache_kwargs, use_cache=True)
            step_logits.append(output.logits[0].to("cpu", copy=True))
            cache_kwargs = get_cache_kwargs(output)
        yield torch.cat(step_logits)


def compare_predictions(
    reference_logits: Iterable[Tensor], model_logits: Iterable[Tensor], input_ids: Tensor
) -> Divergence:
    """Compare the results of `predict_logits` for two models and the same `input_ids`."""
    kl_sum = 0.0
    agreement_count = 0.0
    negative_log_likelihood = 0.0
    reference_negative_log_likelihood = 0.0
    for expected, actual, window in zip(reference_logits, model_logits, input_ids.cpu(), strict=True):
        if expected.shape != actual.shape:
            raise ValueError(f"The models' logits differ in shape: {list(expected.shape)} and {list(actual.shape)}")
        for start in range(0, len(window), _POSITIONS_PER_CHUNK):
            stop = start + _POSITIONS_PER_CHUNK
            log_p = expected[start:stop].float().log_softmax(-1)
            log_q = actual[start:stop].float().log_softmax(-1)
            next_tokens = window[start + 1 : stop + 1, None]
            kl_sum += torch.where(log_p == -math.inf, 0, log_p.exp() * (log_p - log_q)).sum().item()
            agreement_count += (log_p.argmax(-1) == log_q.argmax(-1)).sum().item()
            negative_log_likelihood -= log_q.gather(1, next_tokens).sum().item()
            reference_negative_log_likelihood -= log_p.gather(1, next_tokens).sum().item()
    # On overflow torch returns infinity, where math.exp raises.
    totals = torch.tensor(
        [negative_log_likelihood, reference_negative_log_likelihood], dtype=torch.float64, device="cpu"
    )
    perplexity, reference_perplexity = (totals / input_ids[:, 1:].numel()).exp().tolist()
    return Divergence(
        kl=kl_sum / input_ids.numel(),
        agreement=agreement_count / input_ids.numel(),
        perplexity=perplexity,
        reference_perplexity=reference_perplexity,
    )
