"""The inputs of a graph that are no arguments of its module. torch computes them before each run."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hf_lowbit.formats import BlockedWeight
from hf_lowbit.kernels import ops
from hf_lowbit.kernels.ir import UnsupportedGraphError


class CallContext(NamedTuple):
    input_ids: Tensor | None
    position_ids: Tensor | None
    key_masks: list[Tensor | None]
    cache: Any
    token_count: int
    past_length: int
    device: torch.device

    def fill_tokens(self, value: int) -> Tensor:
        return torch.full((1, self.token_count, 1), value, dtype=torch.int64, device=self.device)

    def get_padding(self, key_mask: int | None) -> Tensor | None:
        """Return the mask of the new tokens. As in Transformers, a single token is never padding."""
        mask = None if key_mask is None or self.token_count == 1 else self.key_masks[key_mask]
        if mask is not None and mask.shape[1] < self.token_count:
            raise UnsupportedGraphError(
                f"its attention mask has shape {list(mask.shape)} for {self.token_count} tokens"
            )
        return None if mask is None else mask[:, -self.token_count :]


class DerivedInput:
    varies_between_steps = True  # of decoding

    def compute_inputs(self, context: CallContext) -> list[Tensor]:
        return []

    def compute_score_terms(self, context: CallContext) -> list[Tensor]:
        return []

    def check_probe(self, context: CallContext) -> bool:
        """Whether the traced module passed the arguments that `compute_inputs` takes from `context`."""
        return True


@dataclass
class PaddingInput(DerivedInput):
    """0 for each new token that is padding."""

    key_mask: int
    varies_between_steps = False

    def compute_inputs(self, context: CallContext) -> list[Tensor]:
        padding = context.get_padding(self.key_mask)
        return [context.fill_tokens(1) if padding is None else padding[:, :, None]]


class PromptInput(DerivedInput):
    """0 in a decoding step."""

    varies_between_steps = False

    def compute_inputs(self, context: CallContext) -> list[Tensor]:
        return [context.fill_tokens(int(not (context.token_count == 1 and context.past_length > 0)))]


class TokenIndexInput(DerivedInput):
    """The index of each new token in its call."""

    varies_between_steps = False

    def compute_inputs(self, context: CallContext) -> list[Tensor]:
        return [torch.arange(context.token_count, device=context.device).view(1, -1, 1)]


class PastLengthInput(DerivedInput):
    def compute_inputs(self, context: CallContext) -> list[Tensor]:
        return [context.fill_tokens(context.past_length)]


@dataclass
class RelativeBiasInput(DerivedInput):
    """The result of an attention module's `compute_bias`, as in T5."""

    module: Any

    def compute_score_terms(self, context: CallContext) -> list[Tensor]:
        key_count = context.past_length + context.token_count
        return [
            self.module.compute_bias(context.token_count, key_count, context.device, context.past_length).contiguous()
        ]


@dataclass
class RopeInput(DerivedInput):
    """The cosines and sines of a RoPE module whose frequencies depend on the longest position."""

    module: nn.Module
    arguments: tuple[Any, ...]  # after the hidden states and the position ids
    dtype: torch.dtype
    has_callers_positions: bool

    def compute_inputs(self, context: CallContext) -> list[Tensor]:
        template = torch.empty(0, dtype=self.dtype, device=context.device)
        return list(self.module(template, context.position_ids, *self.arguments))

    def check_probe(self, context: CallContext) -> bool:
        return self.has_callers_positions


@dataclass
class HostLookupInput(DerivedInput):
    """Each token's row of a table that stays in host memory."""

    table: BlockedWeight
    dtype: torch.dtype

    def compute_inputs(self, context: CallContext) -> list[Tensor]:
        assert context.input_ids is not None
        return [ops.lookup(context.input_ids.cpu(), self.table, self.dtype).to(context.device)]


@dataclass
class NgramInput(DerivedInput):
    """The rows of an n-gram table. Their indices are 64-bit hashes of the last tokens."""

    module: Any
    key_mask: int | None
    probe_ids: Tensor

    def _mask_ids(self, context: CallContext) -> Any:
        padding = context.get_padding(self.key_mask)
        ids: Any = context.input_ids
        return ids if padding is None else ids.masked_fill(padding == 0, self.module.eos_token_id)

    def compute_inputs(self, context: CallContext) -> list[Tensor]:
        return [self.module.forward(self._mask_ids(context), context.cache)]

    def check_probe(self, context: CallContext) -> bool:
        return context.input_ids is not None and torch.equal(self._mask_ids(context), self.probe_ids)


@dataclass
class DilatedWeight(DerivedInput):
    """Keeps a convolution's weight, with zeros between its taps, up to date."""

    source: Tensor
    taps: Tensor  # a strided view of the dense weight

    def compute_inputs(self, context: CallContext) -> list[Tensor]:
        self.taps.copy_(self.source)
        return []
