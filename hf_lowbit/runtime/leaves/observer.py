"""Finds a model's leaves. A leaf runs as written: `sys.monitoring` reports its arguments and its result."""

import inspect
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import CodeType, FrameType
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from transformers import cache_utils, masking_utils
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from hf_lowbit.kernels.ir import UnsupportedGraphError
from hf_lowbit.layers.class_swap import get_original_class

from ..provenance import unwrap_function
from ..tracer import Tag
from . import attention, indexer, key_values, masks, ngram, recurrent, rope
from .recorder import LeafRecorder

_MONITORING_TOOL_IDS = (4, 3)  # those that Python reserves for no kind of tool
_MODELING_LEAVES = {
    "causal_conv1d_forward": recurrent.record_convolution,
    "torch_chunk_gated_delta_rule": recurrent.record_delta_rule,
    "mamba2_chunk_scan": recurrent.record_selective_scan,
}


# Skipping one of these would lose its update of the cache, even if no output depends on it.
_STATEFUL_LEAVES = (
    recurrent.record_convolution,
    ngram.record_dilated_convolution,
    ngram.record_ngram_lookup,
    indexer.record_indexer,
)


class _Leaf(NamedTuple):
    record: Callable[..., None]
    applies: Callable[..., bool] | None = None  # takes the recorder and the arguments. If False, the call is traced


def _find_leaves(modules: list[nn.Module]) -> dict[CodeType, _Leaf]:
    recorders: dict[Any, Callable[..., None]] = {
        masking_utils.sdpa_mask: masks.record_mask,
        masking_utils.eager_mask: masks.record_mask,
        masking_utils.create_recurrent_attention_mask: masks.record_padding,
        masking_utils.create_compression_mask: indexer.record_token_counts,
        masking_utils.build_attention_mask_from_topk: indexer.record_selection_mask,
        cache_utils.Cache.update: key_values.record_cache_update,
        cache_utils.Cache.update_recurrent_state: recurrent.record_state_update,
    }
    attention_functions = [sdpa_attention_forward]
    classes: set[Any] = set(map(get_original_class, modules))
    for namespace in (vars(sys.modules[name]) for name in {cls.__module__ for cls in classes}):
        recorders |= {namespace[name]: record for name, record in _MODELING_LEAVES.items() if name in namespace}
        attention_functions += filter(None, [namespace.get("eager_attention_forward")])
    for cls in classes:
        if cls.__module__.startswith("transformers.") and indexer.is_indexer_forward(unwrap_function(cls.forward)):
            recorders[cls.forward] = indexer.record_indexer
        elif hasattr(cls, "compute_bias") and hasattr(cls, "_relative_position_bucket"):
            recorders[cls.compute_bias] = masks.record_relative_bias
        elif hasattr(cls, "_shift_right_ignore_eos"):
            recorders[cls.forward] = ngram.record_ngram_lookup
        elif hasattr(cls, "_short_conv") and cls.__name__.endswith("PLELayer"):
            recorders[cls._short_conv] = ngram.record_dilated_convolution
    for function in attention_functions:
        recorders[function] = partial(attention.record_attention, function=unwrap_function(function))
    leaves = {unwrap_function(function).__code__: _Leaf(record) for function, record in recorders.items()}
    for cls in classes:
        if hasattr(cls, "expand_kv"):
            leaves[cls.expand_kv.__code__] = _Leaf(key_values.record_latent_expansion, key_values.has_cached_latents)
    for module in filter(rope.has_dynamic_frequencies, modules):
        wrapper: Any = type(module).forward
        while "layer_type" not in wrapper.__code__.co_varnames[:4] and hasattr(wrapper, "__wrapped__"):
            wrapper = wrapper.__wrapped__
        leaves[wrapper.__code__] = _Leaf(rope.record_rope, lambda _, self_, **__: rope.has_dynamic_frequencies(self_))
    return leaves


class _LeafObserver:
    def __init__(self, recorder: LeafRecorder, leaves: dict[CodeType, _Leaf]) -> None:
        self._recorder = recorder
        self._leaves = leaves
        self._thread = threading.get_ident()
        self._frame: FrameType | None = None
        self._arguments: dict[str, Any] = {}

    def enter_leaf(self, code: CodeType, offset: int) -> None:
        if threading.get_ident() == self._thread and not self._recorder.tracer.is_suspended:
            frame = sys._getframe(1)
            count = code.co_argcount + code.co_kwonlyargcount
            count += bool(code.co_flags & inspect.CO_VARARGS) + bool(code.co_flags & inspect.CO_VARKEYWORDS)
            arguments = {"self_" if name == "self" else name: frame.f_locals[name] for name in code.co_varnames[:count]}
            applies = self._leaves[code].applies
            if applies is None or applies(self._recorder, **arguments):
                self._arguments = {
                    name: dict(value) if name == "kwargs" else value for name, value in arguments.items()
                }
                self._frame = frame
                self._recorder.tracer.is_suspended = True

    def leave_leaf(self, code: CodeType, offset: int, result: Any) -> None:
        if sys._getframe(1) is not self._frame:
            return
        self._frame = None
        tracer = self._recorder.tracer
        record = self._leaves[code].record
        try:
            record(self._recorder, result, **self._arguments)
        except UnsupportedGraphError as error:
            if tracer.failure is not None or record in _STATEFUL_LEAVES or result is None:
                raise tracer.fail(str(error)) from None
            for tensor in tree_leaves(result):
                if isinstance(tensor, Tensor):
                    tracer.set_tag(tensor, Tag(reason=str(error)))
        finally:
            tracer.is_suspended = False


@contextmanager
def observe_leaves(recorder: LeafRecorder, modules: list[nn.Module]) -> Iterator[None]:
    """Only one thread at a time may be in this block."""
    monitoring = sys.monitoring
    tool = next((tool for tool in _MONITORING_TOOL_IDS if monitoring.get_tool(tool) is None), None)
    if tool is None:
        raise UnsupportedGraphError(f"other tools use sys.monitoring's ids {_MONITORING_TOOL_IDS}")
    leaves = _find_leaves(modules)
    recorder.latent_layers = {vars(module).get("layer_idx") for module in modules if hasattr(module, "expand_kv")}
    observer = _LeafObserver(recorder, leaves)
    callbacks: dict[int, Any] = {
        monitoring.events.PY_START: observer.enter_leaf,
        monitoring.events.PY_RETURN: observer.leave_leaf,
    }
    monitoring.use_tool_id(tool, "hf-lowbit")
    try:
        for event, callback in callbacks.items():
            monitoring.register_callback(tool, event, callback)
        for code in leaves:
            monitoring.set_local_events(tool, code, sum(callbacks))
        yield
    finally:
        for code in leaves:
            monitoring.set_local_events(tool, code, 0)
        for event in callbacks:
            monitoring.register_callback(tool, event, None)
        monitoring.free_tool_id(tool)
