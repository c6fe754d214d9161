"""The cache layer of indexed sparse attention. Its indexer runs when the indexer's state is read."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import TreeSpec, tree_unflatten
from transformers.cache_utils import DynamicCache, DynamicCompressedLayer

from .kv_cache import PreallocatedFullLayer, register_layer_class

_CHUNK_TOKENS = 128  # an indexer scores every pair of a query and a key


@dataclass(eq=False)
class DeferredIndexer:
    """How to call an indexer with rows that concatenate its tensor arguments."""

    module: Any
    structure: TreeSpec
    widths: list[int]
    dtypes: list[torch.dtype]
    key_mask: int | None  # into `Call.key_masks`

    @torch.no_grad()
    def update_layer(self, layer: Any, rows: Tensor, first_position: int, mask: Tensor | None) -> None:
        cache = DynamicCache()
        cache.layers = [layer] * (self.module.layer_idx + 1)
        if mask is None:
            mask = rows.new_ones(len(rows), first_position + rows.shape[1], dtype=torch.int64)
        counts = torch.nn.functional.pad(mask.cumsum(1), (1, 0))
        for start in range(0, rows.shape[1], _CHUNK_TOKENS):
            chunk = rows[:, start : start + _CHUNK_TOKENS]
            tensors = [part.to(dtype) for part, dtype in zip(chunk.split(self.widths, 2), self.dtypes, strict=True)]
            chunk_counts = counts[:, : first_position + start + chunk.shape[1] + 1].contiguous()
            self.module.forward(**tree_unflatten(tensors, self.structure), attention_mask=chunk_counts, cache=cache)


class PendingInputs(PreallocatedFullLayer):
    """The inputs of the tokens from `first_position` on, as the keys of one head."""

    indexer: DeferredIndexer
    first_position: int
    mask: Tensor | None = None  # of all tokens


def _define_indexer_state(name: str) -> property:
    def get_state(self: "PreallocatedIndexedLayer") -> Any:
        self.flush_inputs()
        return vars(self)[name]

    def set_state(self: "PreallocatedIndexedLayer", state: Any) -> None:
        self.flush_inputs()
        self.__dict__[name] = state

    return property(get_state, set_state)


@register_layer_class
class PreallocatedIndexedLayer(PreallocatedFullLayer, DynamicCompressedLayer):
    plain_class = DynamicCompressedLayer
    compressed_states = _define_indexer_state("compressed_states")
    compression_tails = _define_indexer_state("compression_tails")

    def get_pending_inputs(self, indexer: DeferredIndexer) -> PendingInputs:
        pending: Any = vars(self).get("_pending")
        is_current = pending and pending.first_position + pending.get_seq_length() == self.get_seq_length()
        if not is_current or pending.indexer.module is not indexer.module:
            self.flush_inputs()
            pending = PendingInputs()
            pending.indexer = indexer
            pending.first_position = self.get_seq_length()
            self._pending = pending
        return pending

    def flush_inputs(self) -> None:
        pending = self.__dict__.pop("_pending", None)
        if pending is not None and pending.get_seq_length():
            pending.indexer.update_layer(self, pending.keys[:, 0], pending.first_position, pending.mask)
            pending.buffer = None

    def copy_as_plain(self, memo: dict[int, Any] | None = None) -> Any:
        self.flush_inputs()
        return super().copy_as_plain(memo)

    def crop(self, tokens_to_remove: int) -> None:
        pending = vars(self).get("_pending")
        if pending is None or self.buffer is None or not 0 <= -tokens_to_remove <= pending.get_seq_length():
            self.flush_inputs()
            DynamicCompressedLayer.crop(self, tokens_to_remove)
        else:
            pending.crop(tokens_to_remove)
            super().crop(tokens_to_remove)
            self.compression_history.clear()
