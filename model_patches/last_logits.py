"""Logits for the last tokens only, in models that predate `logits_to_keep`."""

import inspect
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from hf_lowbit.layers.class_swap import Mixin, add_mixin

from .registry import Part

_logits_to_keep: ContextVar[int] = ContextVar("logits to keep", default=0)


@dataclass(frozen=True)
class LastLogits:
    """Give the model Transformers' `logits_to_keep` argument, which `generate` sets. Other callers get every logit.

    The `head` must read [batch, tokens, hidden].
    """

    head: str = "lm_head"

    def __call__(self, part: Part) -> None:
        head = part.module._modules.get(self.head)
        if head is not None and "logits_to_keep" not in inspect.signature(part.module.forward).parameters:
            add_mixin(part.module, LogitsToKeepMixin, trimmed_head=self.head)
            add_mixin(head, TrimmedHeadMixin)


class LogitsToKeepMixin(Mixin):
    trimmed_head: str

    def unpatch(self) -> None:
        del self.trimmed_head
        super().unpatch()

    def forward(self, *args: Any, logits_to_keep: int = 0, **kwargs: Any) -> Any:
        # An adapter around the head would add its own output for every token.
        has_adapter = not isinstance(self._modules[self.trimmed_head], TrimmedHeadMixin)
        if has_adapter or torch.compiler.is_compiling() or kwargs.get("labels") is not None:
            return super().forward(*args, **kwargs)
        token = _logits_to_keep.set(logits_to_keep)
        try:
            return super().forward(*args, **kwargs)
        finally:
            _logits_to_keep.reset(token)

    def _supports_logits_to_keep(self) -> bool:
        return True

    def prepare_inputs_for_generation(self, *args: Any, logits_to_keep: int = 0, **kwargs: Any) -> dict[str, Any]:
        inputs = super().prepare_inputs_for_generation(*args, **kwargs)  # type: ignore[misc]
        return {**inputs, "logits_to_keep": logits_to_keep}


class TrimmedHeadMixin(Mixin):
    def forward(self, input: Tensor) -> Tensor:
        token_count = 0 if torch.compiler.is_compiling() else _logits_to_keep.get()
        return super().forward(input[:, -token_count:] if token_count else input)
