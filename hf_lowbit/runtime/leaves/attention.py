"""The attention leaf."""

import inspect
import math
from typing import Any

from torch import Tensor
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from hf_lowbit.kernels import ir
from hf_lowbit.kernels.ir import UnsupportedGraphError

from ..graph_builder import PROBE_TOKENS
from ..tracer import Tag, Tracer
from .attention_check import check_attention_function
from .key_values import find_kv_source
from .latent_attention import absorb_queries, expand_outputs
from .masks import MaskTag
from .recorder import LeafRecorder

# Keyword arguments that the attention functions receive and do not read.
_UNREAD_OPTIONS = ("position_ids", "cache_position", "s_aux", "indices")


def _check_tensor_options(tracer: Tracer, function: Any, options: dict[str, Any]) -> None:
    for name, option in options.items():
        if isinstance(option, Tensor) and name not in (*_UNREAD_OPTIONS, "position_bias"):
            is_unused = type(tracer.get_tag(option)) is Tag or name.endswith("_ids")
            if name in inspect.signature(function).parameters or not is_unused:
                raise UnsupportedGraphError(f"its attention takes the tensor {name}")


def _describe_mask(
    tracer: Tracer, mask: Tensor | None, bias: Tensor | None, is_sdpa: bool, is_causal: bool
) -> dict[str, Any]:
    """Return the fields of `ir.Attention` that select the keys. `is_causal` applies if there is no `mask`."""
    tag = MaskTag(reason="", is_causal=is_sdpa and is_causal) if mask is None else tracer.get_tag(mask)
    if not isinstance(tag, MaskTag) or (mask is not None and mask.shape[2:] != (PROBE_TOKENS, PROBE_TOKENS)):
        raise UnsupportedGraphError(tag.reason if tag else "it computes its own attention mask")
    if tag.is_optional and tag.is_causal != is_causal and is_sdpa:
        raise UnsupportedGraphError("its is_causal contradicts its attention mask")
    terms = [] if tag.score_term is None else [tag.score_term]
    if bias is not None and not (tracer.is_literal(bias) and not bias.any()):
        if (term := getattr(tracer.get_tag(bias), "score_term", None)) is None:
            raise UnsupportedGraphError("it computes a position bias")
        terms.append(term)
    return {"is_causal": tag.is_causal, "window": tag.window, "key_mask": tag.key_mask, "score_terms": tuple(terms)}


def record_attention(recorder: LeafRecorder, result: Any, function: Any, module: Any, **arguments: Any) -> None:
    tracer = recorder.tracer
    builder = tracer.builder
    query, key, value, mask = list(arguments.values())[:4]
    options = dict(list(arguments.items())[4:])
    options |= options.pop("kwargs", {})
    _check_tensor_options(tracer, function, options)
    is_sdpa = function is sdpa_attention_forward
    is_causal = getattr(module, "is_causal", True) if options.get("is_causal") is None else options["is_causal"]
    masking = _describe_mask(tracer, mask, options.get("position_bias"), is_sdpa, bool(is_causal))
    slot, append, projection = find_kv_source(recorder, key, value)
    is_positional = masking["is_causal"] or masking["window"]
    if query.shape[3] != key.shape[3] or query.shape[1] % key.shape[1] or (append is None and is_positional):
        raise UnsupportedGraphError(f"its queries {list(query.shape)} do not match its keys {list(key.shape)}")
    sinks = None if is_sdpa else options.get("s_aux")
    if sinks is not None and (sinks := tracer.find_module_tensor(sinks)) is None:
        raise UnsupportedGraphError("it computes its attention sinks")
    scaling = options.get("scaling")
    settings: dict[str, Any] = {
        "scaling": 1 / math.sqrt(query.shape[3]) if scaling is None else float(scaling),
        "softcap": float(options.get("softcap") or 0.0),
        "sinks": sinks,
    }
    check_attention_function(function, module, query, key, value, options, **settings)
    builder.dtype = query.dtype
    queries = tracer.get_codes(query.transpose(1, 2))
    queries = queries if projection is None else absorb_queries(builder, queries, projection)
    operand = builder.select_token_rows(builder.pad_features(queries, slot.head_dim))
    node = builder.add_node(
        ir.Attention, operand.width, queries=operand, slot=slot, append=append, **masking, **settings
    )
    codes = builder.place_token_rows(node.outputs[0]).reshape(*queries.shape[:3], slot.head_dim)
    codes = codes[..., : value.shape[3]] if projection is None else expand_outputs(builder, codes, projection)
    tracer.set_codes(result[0], codes.reshape(result[0].shape))
    if result[1] is not None:
        tracer.set_tag(result[1], Tag(reason="it returns the attention weights"))
