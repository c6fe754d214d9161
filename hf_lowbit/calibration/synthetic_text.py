"""Token sequences that need no tokenizer: sampled from the model, or from a Zipf distribution."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from hf_lowbit.model_introspection import get_cache_kwargs, get_config_value


def _compute_zipf_probabilities(ranks: Tensor, offset: float) -> Tensor:
    weights = 1 / (ranks.float() + offset)
    return weights / weights.sum()


def _sample_text_tokens(
    model: nn.Module, probabilities: Tensor, shape: tuple[int, int], generator: torch.Generator
) -> Tensor:
    """Sample token ids from the unnormalized `probabilities`, excluding image, video and audio placeholders."""
    placeholder_ids = [
        get_config_value(model, f"{modality}_token_{suffix}", -1)
        for modality in ("image", "video", "audio")
        for suffix in ("id", "index")
    ]
    probabilities[[token_id for token_id in placeholder_ids if 0 <= token_id < len(probabilities)]] = 0
    return torch.multinomial(probabilities, shape[0] * shape[1], replacement=True, generator=generator).view(shape)


def sample_random_tokens(model: nn.Module, shape: tuple[int, int], generator: torch.Generator) -> Tensor:
    """Sample token ids from a Zipf distribution over the id, because vocabularies list frequent tokens first."""
    vocab_size = get_config_value(model, "vocab_size")
    probabilities = _compute_zipf_probabilities(torch.arange(vocab_size, device="cpu"), vocab_size / 50)
    return _sample_text_tokens(model, probabilities, shape, generator)


def sample_frequent_tokens(
    model: Any, shape: tuple[int, int], device: torch.device, generator: torch.Generator
) -> Tensor:
    """Sample token ids for a model that cannot generate, including frequent punctuation and special tokens.

    Training moves the embeddings of rare tokens in a common direction, so frequent tokens have the smallest projection
    on the mean embedding. A start token such as BERT's [CLS] is rarely in the config, but has one of the largest norms.
    """
    try:
        embedding = model.get_input_embeddings()
    except NotImplementedError:
        embedding = None
    if not isinstance(embedding, nn.Embedding):
        return sample_random_tokens(model, shape, generator)
    vocab_ids = torch.arange(min(get_config_value(model, "vocab_size"), embedding.num_embeddings), device="cpu")
    id_chunks = vocab_ids.to(device).split(4096)
    mean_direction = torch.stack([embedding(ids).float().sum(0) for ids in id_chunks]).sum(0)
    row_chunks = (embedding(ids).float() for ids in id_chunks)
    chunk_metrics = [torch.stack([rows @ mean_direction, rows.norm(dim=1)]) for rows in row_chunks]
    projections, norms = torch.cat(chunk_metrics, 1).cpu()
    probabilities = _compute_zipf_probabilities(vocab_ids, len(vocab_ids) / 50)
    probabilities += _compute_zipf_probabilities(projections.argsort().argsort(), 5)
    token_ids = _sample_text_tokens(model, probabilities, shape, generator)
    start_probabilities = _compute_zipf_probabilities(norms.argsort(descending=True).argsort(), 5) ** 4
    start_ids = _sample_text_tokens(model, start_probabilities, (shape[0], 1), generator)
    token_ids[:, 0] = get_config_value(model, "bos_token_id", start_ids[:, 0])
    if isinstance(eos_token_id := get_config_value(model, "eos_token_id"), int):
        token_ids[:, -1] = eos_token_id
    return token_ids.clamp_max(len(vocab_ids) - 1)


def _sample_next_tokens(logits: Tensor, generator: torch.Generator) -> Tensor:
    """Sample one token per row of `logits`. The CPU `generator` yields the same stream on every machine."""
    cdf = logits.detach().float().softmax(-1).cumsum(-1)
    quantiles = torch.rand(len(cdf), 1, generator=generator, dtype=torch.float32, device="cpu").to(cdf.device)
    return torch.searchsorted(cdf, quantiles * cdf[:, -1:]).clamp_max(cdf.shape[1] - 1).cpu()


def sample_continuation(
    model: nn.Module,
    prompt_ids: Tensor,
    length: int,
    device: torch.device,
    generator: torch.Generator,
    report_progress: Callable[[float], object],
    **encoder_inputs: Any,
) -> Tensor:
    """Extend each row of `prompt_ids` to `length` tokens by sampling. An encoder-decoder needs `encoder_inputs`."""
    input_name = "decoder_input_ids" if encoder_inputs else "input_ids"
    token_ids = prompt_ids
    model_kwargs = dict(encoder_inputs)
    has_cache = False
    while token_ids.shape[1] < length:
        new_ids = token_ids[:, -1:] if has_cache else token_ids
        output = model(**{input_name: new_ids.to(device)}, **model_kwargs, use_cache=True)
        cache_kwargs = get_cache_kwargs(output)
        model_kwargs |= cache_kwargs
        has_cache = bool(cache_kwargs)
        if encoder_inputs:
            model_kwargs["encoder_outputs"] = (output.encoder_last_hidden_state,)
        token_ids = torch.cat([token_ids, _sample_next_tokens(output.logits[:, -1], generator)], 1)
        report_progress(1 / length)
    return token_ids
