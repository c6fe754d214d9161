"""The leaves of indexed sparse attention, for a sequence within the indexer's budget.

There the indexer selects every key, so attention is dense and causal. The graph only stores the indexer's inputs, from
which `DeferredIndexer` computes its state if that is ever read.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils._pytree import tree_flatten

from hf_lowbit.kernels import ir
from hf_lowbit.kernels.ir import UnsupportedGraphError

from ..cache_binding import KvBinding
from ..graph_builder import PROBE_SEQUENCES, PROBE_TOKENS
from ..indexed_cache import DeferredIndexer
from ..kv_cache import KvLayout
from ..tracer import PaddingTag, Tag
from .masks import MaskTag
from .recorder import LeafRecorder

_SELECTION_FUNCTIONS = {"select_compression_indices", "select_indexer_tokens"}


@dataclass(eq=False)
class TokenCountTag(Tag):
    """The running count of each sequence's tokens that are not padding."""

    key_mask: int | None


@dataclass(eq=False)
class AllKeysTag(Tag):
    """Indices that select every earlier key that is not padding."""

    key_mask: int | None


def is_indexer_forward(function: Any) -> bool:
    code = function.__code__
    return "Indexer." in code.co_qualname and not _SELECTION_FUNCTIONS.isdisjoint(code.co_names)


def record_token_counts(recorder: LeafRecorder, result: Tensor, attention_mask: Any, **options: Any) -> None:
    padding = recorder.tracer.get_tag(attention_mask)
    if options["cu_seq_lens_q"] is not None or not (attention_mask is None or isinstance(padding, PaddingTag)):
        raise UnsupportedGraphError("it computes its own padding mask")
    key_mask = padding.key_mask if isinstance(padding, PaddingTag) else None
    recorder.tracer.set_tag(result, TokenCountTag(reason="it reads its compression mask", key_mask=key_mask))


def record_indexer(
    recorder: LeafRecorder, result: Any, self_: Any, attention_mask: Any, cache: Any, **arguments: Any
) -> None:
    tracer = recorder.tracer
    builder = tracer.builder
    counts = tracer.get_tag(attention_mask)
    budget = getattr(self_, "token_budget", None) or getattr(self_, "index_topk", 0)
    arguments.pop("kwargs", None)
    tensors, structure = tree_flatten(arguments)
    has_token_inputs = all(
        isinstance(tensor, Tensor) and tensor.shape[:-1] == (PROBE_SEQUENCES, PROBE_TOKENS) for tensor in tensors
    )
    if not (isinstance(counts, TokenCountTag) and has_token_inputs and isinstance(result, Tensor) and budget):
        raise tracer.fail("its indexer has unknown inputs")
    recorder.caches.max_length = min(recorder.caches.max_length, budget)
    tracer.set_tag(result, AllKeysTag(reason="it reads the indices of its sparse attention", key_mask=counts.key_mask))
    if cache is None:
        return
    builder.dtype = tensors[0].dtype
    codes = np.concatenate(list(map(tracer.get_codes, tensors)), -1)
    layout = KvLayout(key_dim=codes.shape[-1], value_dim=0, is_latent=True)
    slot = ir.KvSlot(head_count=1, head_dim=layout.head_dim, dtype=builder.dtype)
    operand = builder.select_token_rows(builder.pad_features(codes, slot.head_dim))
    builder.add_node(ir.CacheAppend, 1, slot=slot, keys=operand, values=operand)
    indexer = DeferredIndexer(
        module=self_,
        structure=structure,
        widths=[tensor.shape[2] for tensor in tensors],
        dtypes=[tensor.dtype for tensor in tensors],
        key_mask=counts.key_mask,
    )
    binding = KvBinding(layer_index=self_.layer_idx, is_cross=False, slot=slot, layout=layout, indexer=indexer)
    recorder.caches.add_kv(cache, binding)


def record_selection_mask(recorder: LeafRecorder, result: Tensor, topk_indices: Tensor, **_: Any) -> None:
    tag = recorder.tracer.get_tag(topk_indices)
    if not isinstance(tag, AllKeysTag):
        raise UnsupportedGraphError("it has an indexer with no native kernel")
    recorder.tracer.set_tag(result, MaskTag(reason="it reads an attention mask", is_causal=True, key_mask=tag.key_mask))
