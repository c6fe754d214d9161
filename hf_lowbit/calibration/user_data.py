"""Build calibration batches from `calibration=` and `example_inputs`."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AutoTokenizer

from hf_lowbit.model_introspection import get_config_value, get_forward_parameters

from .batches import Batch, CalibrationSet, build_single_batch_set, move_to_model
from .limits import CalibrationLimits
from .samples import Conversation, TextSamples, load_samples

SEQUENCE_LENGTH = 256  # tokens in each sequence that is sliced from the texts
EXCERPT_LENGTH = 4096  # characters
_NO_TOKENIZER_MESSAGE = "calibration texts need the model's tokenizer; pass tokenized inputs instead"


def _select_excerpts(texts: list[str], character_count: int) -> list[str]:
    """Select about `character_count` evenly spaced characters, because tokenizing a whole corpus is slow."""
    step = sum(map(len, texts)) // character_count
    if step < 2:
        return texts
    excerpts = [text[start : start + EXCERPT_LENGTH] for text in texts for start in range(0, len(text), EXCERPT_LENGTH)]
    return excerpts[::step]


def _render_conversations(tokenizer: Any, conversations: list[Conversation], character_count: int) -> list[str]:
    """Apply the chat template to evenly spaced `conversations` with about `character_count` characters in total."""
    total_length = sum(len(str(message.get("content"))) for messages in conversations for message in messages)
    if not tokenizer.chat_template:
        raise ValueError("calibration has 'messages', but the model's tokenizer has no chat template; pass texts")
    try:
        return tokenizer.apply_chat_template(conversations[:: max(total_length // character_count, 1)], tokenize=False)
    except Exception as error:  # a template can raise any exception
        raise ValueError(f"The model's chat template rejects the calibration 'messages': {error}") from error


def _tokenize_samples(
    model: nn.Module, samples: TextSamples, character_count: int, hub_options: Mapping[str, Any]
) -> Tensor:
    """Return the concatenated token ids of about `character_count` characters of texts, and of conversations."""
    try:
        tokenizer = AutoTokenizer.from_pretrained(model.config.name_or_path, **hub_options)  # type: ignore[union-attr]
    except (AttributeError, OSError, ValueError) as error:
        raise ValueError(_NO_TOKENIZER_MESSAGE) from error
    sequences = []
    if samples.texts:
        sequences += tokenizer(_select_excerpts(samples.texts, character_count), verbose=False).input_ids
    if samples.conversations:  # the template inserts the special tokens
        texts = _render_conversations(tokenizer, samples.conversations, character_count)
        excerpts = _select_excerpts(texts, character_count)
        sequences += tokenizer(excerpts, add_special_tokens=False, verbose=False).input_ids
    token_ids = [token_id for sequence in sequences for token_id in sequence]
    if set(token_ids) <= set(tokenizer.all_special_ids):  # a tokenizer whose files are missing has no vocabulary
        raise ValueError(_NO_TOKENIZER_MESSAGE)
    return torch.tensor(token_ids, device="cpu")


def _build_text_set(
    model: nn.Module,
    samples: TextSamples,
    limits: CalibrationLimits,
    build_synthetic: Callable[[int], CalibrationSet],
    hub_options: Mapping[str, Any],
) -> CalibrationSet:
    """Slice evenly spaced sequences from `samples`. Synthetic tokens pad them if they are too few."""
    keys = sorted(get_forward_parameters(model) & {"input_ids", "decoder_input_ids"})
    if "input_ids" not in keys:
        raise ValueError(f"{type(model).__name__} has no input_ids parameter, so calibration must be model inputs")
    token_ids = _tokenize_samples(model, samples, 64 * limits.max_user_tokens, hub_options)
    label = "the calibration text"
    if len(token_ids) < limits.synthetic_tokens:
        synthetic_set = build_synthetic(limits.synthetic_tokens - len(token_ids))
        token_ids = torch.cat([token_ids, synthetic_set.batches[0][1]["input_ids"].flatten().cpu()])
        label += f" and {synthetic_set.label}"
    length = min(
        SEQUENCE_LENGTH, len(token_ids), get_config_value(model, "max_position_embeddings", SEQUENCE_LENGTH + 2) - 2
    )
    sequence_count = min(-(-len(token_ids) // length), max(limits.max_user_tokens // length, 1))
    starts = torch.linspace(0, len(token_ids) - length, sequence_count, dtype=torch.float64, device="cpu").long()
    return build_single_batch_set(model, dict.fromkeys(keys, token_ids.unfold(0, length, 1)[starts]), label)


def _is_token_ids(item: Any) -> bool:
    if isinstance(item, list):
        return all(isinstance(token_id, int) for token_id in item)
    return isinstance(item, Tensor | np.ndarray) and not torch.as_tensor(item).is_floating_point()


def _convert_to_batch(model: nn.Module, item: Any) -> Batch:
    if getattr(model, "main_input_name", None) == "input_ids" and _is_token_ids(item):
        item = {"input_ids": item}
    if not isinstance(item, Mapping):
        return (item if isinstance(item, tuple) else (item,)), {}
    inputs = dict(item)
    if "input_ids" in inputs:  # a tokenizer's output or a data set's row may contain lists without a batch axis
        for key in inputs.keys() & {"input_ids", "attention_mask", "token_type_ids", "decoder_input_ids", "labels"}:
            inputs[key] = None if inputs[key] is None else torch.atleast_2d(torch.as_tensor(inputs[key]))
    return (), inputs


def _remove_labels(model: nn.Module, batch: Batch) -> Batch:
    """Drop `labels`, because calibration truncates the logits. An encoder-decoder gets them as `decoder_input_ids`."""
    args, inputs = batch
    if not hasattr(model, "config") or (labels := inputs.pop("labels", None)) is None:
        return batch
    if "decoder_input_ids" in get_forward_parameters(model):
        inputs.setdefault("decoder_input_ids", labels.clamp_min(0))
    return args, inputs


def build_input_set(model: nn.Module, inputs: Any, label: str) -> CalibrationSet:
    """Build a set from one call's arguments (a tensor, a tuple or a dict), or from another iterable of calls."""
    calls = [inputs] if isinstance(inputs, Tensor | tuple | Mapping) else list(inputs)
    batches = [_remove_labels(model, _convert_to_batch(model, call)) for call in calls]
    values = [value for args, kwargs in batches for value in (*args, *kwargs.values())]
    if all(isinstance(value, Tensor) and not value.numel() for value in values):
        raise ValueError(f"{label} are empty")
    return CalibrationSet(model=model, batches=[move_to_model(model, batch) for batch in batches], label=label)


def build_user_set(
    model: nn.Module,
    data: Any,
    limits: CalibrationLimits,
    build_synthetic: Callable[[int], CalibrationSet],
    hub_options: Mapping[str, Any],
) -> CalibrationSet:
    """Build a set from `calibration=data`. `build_synthetic(token_count)` returns a set that needs no data."""
    samples = load_samples(data)
    if isinstance(samples, TextSamples):
        return _build_text_set(model, samples, limits, build_synthetic, hub_options)
    return build_input_set(model, samples, "the calibration inputs")
