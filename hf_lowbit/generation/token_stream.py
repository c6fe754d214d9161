"""Consecutive decoding steps on the CPU, each one native call whose arguments are prepared once."""

from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle
from transformers import GenerationMixin

from hf_lowbit.kernels.ir import UnsupportedGraphError
from hf_lowbit.runtime import call_signature as signature
from hf_lowbit.runtime.cache_binding import describe_cache
from hf_lowbit.runtime.compiled_module import CompiledModuleMixin, find_mode_obstacle, module_states
from hf_lowbit.runtime.derived_inputs import RopeInput
from hf_lowbit.runtime.offloaded_weights import has_only_accelerate_forward
from hf_lowbit.runtime.provenance import is_unpatched


def _is_called_plainly(model: Any) -> bool:
    """Whether a step is nothing but Transformers' default inputs and the compiled `forward`."""
    has_other_forward = "forward" in vars(model) and not has_only_accelerate_forward(model)
    if model._forward_hooks or model._forward_pre_hooks or has_other_forward:
        return False
    classes = [cls for cls in type(model).__mro__ if "_lowbit_base" not in vars(cls)]
    forward_class = next(cls for cls in classes if "forward" in vars(cls))
    inputs_class = next(cls for cls in classes if "prepare_inputs_for_generation" in vars(cls))
    is_plain = (
        forward_class is CompiledModuleMixin and module_states.is_registered(model) and inputs_class is GenerationMixin
    )
    return is_plain and is_unpatched(model, "prepare_inputs_for_generation") and is_unpatched(model, "__call__")


class TokenStream:
    """It keeps alive every tensor that its launch addresses."""

    def __init__(self, model: Any, inputs: dict[str, Any], mask: Tensor | None, step_count: int) -> None:
        """`inputs` are those of the first step, and `mask` covers all `step_count` steps."""
        input_ids = inputs.get("input_ids")
        if input_ids is None or not _is_called_plainly(model) or find_mode_obstacle(model, input_ids):
            raise UnsupportedGraphError("a step runs more than the compiled forward pass")
        if inputs.get("logits_to_keep") == 1:
            inputs = inputs | {"logits_to_keep": 0}
        compiled = model.find_compiled_call(inputs, 0, input_ids)
        names = [name for name, each in compiled.descriptions.items() if type(each) is signature.TokenInput]
        read_names = {name for index, name in enumerate(names) if index not in compiled.unread_inputs}
        if not read_names <= {"input_ids", "position_ids"} or len(compiled.graph.outputs) != 1:
            raise UnsupportedGraphError("a step has inputs other than its tokens and their positions")
        sequence_count = len(input_ids)
        call, context, self._bound = compiled.prepare_call(inputs, sequence_count, 1, False, spare_count=step_count - 1)
        self._cache = context.cache
        if len(call.key_masks) > 1 or call.score_terms or not self._has_own_windows(compiled.attention_windows):
            raise UnsupportedGraphError("a step has masks other than its padding")
        has_rope_input = any(isinstance(derived, RopeInput) for derived in compiled.derived_inputs)
        if has_rope_input and context.position_ids is not None and context.position_ids.ndim != 2:
            raise UnsupportedGraphError("its dynamic RoPE has several positions for each token")
        if self._bound.records_past:
            raise UnsupportedGraphError("the cache records past states")
        key_masks = [None if mask is None else mask.bool().long().contiguous() for _ in call.key_masks]
        tensors = [torch.empty(sequence_count, 1, value.width, dtype=value.dtype) for value in compiled.graph.inputs]
        for tensor, source in zip(tensors, call.inputs, strict=False):
            tensor.copy_(source)
        self._derived_tensors = tensors[len(call.inputs) :]
        compiled.caches.store_masks(self._bound, key_masks)
        call = call._replace(inputs=tensors, key_masks=key_masks)
        if (prepared := compiled.runner.prepare_steps(call)) is None:
            raise UnsupportedGraphError("the batch is too large")
        self._launch, (logits,) = prepared
        self._logits = logits[:, 0]
        self._model = model
        self._compiled = compiled
        self._version = module_states[model].versions[0]
        self._states = call.states
        self._buffers = [(layer.buffer, layer.stop) for layer in self._bound.kv_layers]
        self._layers = list(self._cache.layers)
        named = dict(zip(names, tensors, strict=False))
        self._context = context._replace(
            input_ids=named["input_ids"][..., 0],
            position_ids=named["position_ids"][..., 0] if "position_ids" in named else None,
        )
        self._input_ids = named["input_ids"].numpy()[:, 0, 0]
        self._positions = named["position_ids"].numpy() if "position_ids" in named else None
        self._has_varying_inputs = any(derived.varies_between_steps for derived in compiled.derived_inputs)
        self._step_count = step_count
        self._next_hook_id = RemovableHandle.next_id
        self.token_count = 0
        self._cached_count = 0
        module_states[model].fallback_reason = None

    def _has_own_windows(self, windows: set[tuple[int | None, int]]) -> bool:
        """The cache's first visible row is fixed for all steps, so the attention's window must hide older rows."""
        for cache_index, window in windows:
            layer = None if cache_index is None else self._bound.kv_layers[cache_index]
            if layer is None or (layer.is_sliding and not 0 < window <= layer.sliding_window):
                return False
        return True

    def can_continue(self) -> bool:
        is_same_setup = (
            self._next_hook_id == RemovableHandle.next_id and self._launch.thread_count == torch.get_num_threads()
        )
        return is_same_setup and self.token_count < self._step_count

    def is_unchanged(self) -> bool:
        """Whether the caller's code has left the model and the cache as they were after the last step."""
        try:
            describe_cache(self._cache)
        except UnsupportedGraphError:
            return False
        is_same_cache = self._cache.layers == self._layers and all(
            layer.buffer is buffer and not layer.is_exposed and layer.stop == stop + self.token_count
            for layer, (buffer, stop) in zip(self._bound.kv_layers, self._buffers, strict=True)
        )
        is_same_state = all(
            (layer.conv_states if binding.is_convolution else layer.recurrent_states)[binding.state_index] is state
            and layer.has_previous_state[binding.state_index]
            and not layer.record_past
            for layer, binding, state in zip(
                self._bound.state_layers, self._compiled.caches.state_bindings, self._states, strict=True
            )
        )
        model = self._model
        is_same_model = self._version.is_valid(model) and _is_called_plainly(model)
        return is_same_cache and is_same_state and is_same_model and not find_mode_obstacle(model, self._logits)

    def compute_logits(self, tokens: list[int]) -> Tensor | None:
        """Return the logits after `tokens`, which the next call overwrites, or None if a token is out of range."""
        self._input_ids[:] = tokens
        if self._has_varying_inputs or not self.token_count:
            sources = (
                tensor for each in self._compiled.derived_inputs for tensor in each.compute_inputs(self._context)
            )
            for tensor, source in zip(self._derived_tensors, sources, strict=True):
                tensor.copy_(source)
        if not self._launch.launch(self.token_count):
            return None
        if self._positions is not None:
            self._positions += 1
        self.token_count += 1
        if self._has_varying_inputs:
            self._context = self._context._replace(past_length=self._context.past_length + 1)
        return self._logits

    def update_cache(self) -> None:
        """Make the cache's lengths include every step so far. Call this before any other code reads the cache."""
        if self.token_count > self._cached_count:
            self._compiled.caches.advance_layers(self._bound, self.token_count - self._cached_count)
            self._cached_count = self.token_count
