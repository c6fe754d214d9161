"""The leaves that build attention masks and padding masks."""

import inspect
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils

from hf_lowbit.kernels.ir import UnsupportedGraphError

from ..derived_inputs import PaddingInput, RelativeBiasInput
from ..graph_builder import PROBE_SEQUENCES, PROBE_TOKENS
from ..tracer import PaddingTag, Tag
from .recorder import LeafRecorder

_MASK_SHAPE = (PROBE_SEQUENCES, PROBE_TOKENS)


@dataclass(eq=False)
class MaskTag(Tag):
    """A 4-D attention mask."""

    is_causal: bool = False
    window: int = 0
    key_mask: int | None = None
    score_term: int | None = None
    is_optional: bool = False  # without padding, Transformers passes None instead


def _analyze_mask_function(function: Any) -> tuple[bool, int]:
    """Return whether a mask function is causal, and its window, or 0."""
    if function in (masking_utils.causal_mask_function, masking_utils.bidirectional_mask_function):
        return function is masking_utils.causal_mask_function, 0
    if getattr(function, "__code__", None) is masking_utils.and_masks().__code__:
        overlay, *others = inspect.getclosurevars(function).nonlocals["mask_functions"]
        window = inspect.getclosurevars(overlay).nonlocals.get("sliding_window", 0)
        if (
            others == [masking_utils.causal_mask_function]
            and overlay.__code__ is masking_utils.sliding_window_overlay(1).__code__
        ):
            return True, window
        is_symmetric = overlay.__code__ is masking_utils.sliding_window_bidirectional_overlay(1).__code__
        if others == [masking_utils.bidirectional_mask_function] and is_symmetric:
            return False, window + 1
    raise UnsupportedGraphError("its attention mask is neither causal, bidirectional nor a sliding window")


def record_mask(
    recorder: LeafRecorder, result: Tensor | None, mask_function: Any, attention_mask: Any, **options: Any
) -> None:
    is_causal, window = _analyze_mask_function(mask_function)
    padding = recorder.tracer.get_tag(attention_mask)
    if attention_mask is not None and not (isinstance(padding, PaddingTag) and attention_mask.shape == _MASK_SHAPE):
        raise UnsupportedGraphError("it computes its own padding mask")
    recorder.builds_mask = True
    if result is not None:
        key_mask = padding.key_mask if isinstance(padding, PaddingTag) else None
        tag = MaskTag(reason="it reads an attention mask", is_causal=is_causal, window=window, key_mask=key_mask)
        tag.is_optional = bool(options.get("allow_is_causal_skip") or options.get("allow_is_bidirectional_skip"))
        recorder.tracer.set_tag(result, tag)
    elif window or attention_mask is not None:
        raise recorder.tracer.fail("its attention mask depends on the number of tokens")


def record_padding(recorder: LeafRecorder, result: Tensor | None, attention_mask: Any, **_: Any) -> Any:
    padding = recorder.tracer.get_tag(attention_mask)
    if result is None and attention_mask is None:
        return
    if result is None or not isinstance(padding, PaddingTag):
        raise recorder.tracer.fail("it computes its own padding mask")
    recorder.tracer.derived_inputs.append(PaddingInput(key_mask=padding.key_mask))
    result.data = result.clone()  # it may be a view of the mask
    recorder.tracer.set_codes(result, recorder.tracer.builder.add_input(1, torch.int64)[..., 0])


def record_relative_bias(recorder: LeafRecorder, result: Tensor, self_: Any, **arguments: Any) -> None:
    if list(arguments) != ["query_length", "key_length", "device", "past_seen_tokens"]:
        raise UnsupportedGraphError("it computes a position bias")
    recorder.tracer.derived_inputs.append(RelativeBiasInput(module=self_))
    recorder.tracer.set_tag(result, MaskTag(reason="it reads a position bias", score_term=recorder.score_term_count))
    recorder.score_term_count += 1
