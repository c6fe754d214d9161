"""The methods of `GenerationMixin` that a quantized model overrides."""

from typing import Any

from torch import Tensor
from transformers import DynamicCache, GenerationMixin

from hf_lowbit.kernels.gpu.program.cuda_graph import register_generation
from hf_lowbit.layers.class_swap import Mixin
from hf_lowbit.runtime.compiled_module import module_states, validated_versions
from hf_lowbit.runtime.guards import find_obstacle
from hf_lowbit.runtime.provenance import is_unpatched

from . import decode_loop
from .callbacks import can_stop_late, has_callbacks


def _may_run_user_code(model: Any) -> bool:
    """Whether a forward pass may run a hook or a patch, which could change the model between tokens."""
    if model._forward_hooks or model._forward_pre_hooks:
        return True
    state = module_states.get(model)
    version = state and next((version for version in state.versions if version.guard.is_valid(model)), None)
    return (version.obstacle if version else find_obstacle(model)) is not None


class CompiledGenerationMixin(Mixin):
    def generate(self, *args: Any, **kwargs: Any) -> Any:
        token = validated_versions.set(None if has_callbacks((args, kwargs)) or _may_run_user_code(self) else set())
        try:
            with register_generation(can_stop_late(args, kwargs)):
                return super().generate(*args, **kwargs)  # type: ignore[misc]
        finally:
            validated_versions.reset(token)

    def _sample(
        self,
        input_ids: Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        synced_gpus: bool = False,
        streamer: Any = None,
        **model_kwargs: Any,
    ) -> Any:
        arguments = (input_ids, logits_processor, stopping_criteria, generation_config)
        if validated_versions.get() is not None and has_callbacks((logits_processor, stopping_criteria, streamer)):
            validated_versions.set(None)  # until `generate` resets it
        model: Any = self
        parent = super()
        has_default_loop = all(
            getattr(getattr(parent, name), "__func__", None) is getattr(GenerationMixin, name)
            for name in ("_sample", "_update_model_kwargs_for_generation")
        )
        if (
            has_default_loop
            and input_ids.is_cpu
            and model.device.type == "cpu"
            and not model.config.is_encoder_decoder
            and is_unpatched(self, "_sample")
            and is_unpatched(logits_processor, "__call__")
            and is_unpatched(stopping_criteria, "__call__")
            and not (synced_gpus or generation_config.output_attentions or generation_config.output_hidden_states)
            and model_kwargs["use_cache"]
            and type(model_kwargs.get("cache")) is DynamicCache
        ):
            return decode_loop.sample_tokens(self, *arguments, streamer, model_kwargs)
        return super()._sample(*arguments, synced_gpus, streamer, **model_kwargs)  # type: ignore[misc]
