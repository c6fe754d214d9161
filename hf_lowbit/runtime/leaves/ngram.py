"""The leaves of Qwen4's per-layer n-gram embedding."""

from typing import Any

from torch import Tensor

from hf_lowbit.kernels import ir

from ..cache_binding import StateBinding
from ..derived_inputs import DilatedWeight, NgramInput, PaddingInput
from .recorder import LeafRecorder

_CONVOLUTION_STATE_INDEX = 1


def record_ngram_lookup(recorder: LeafRecorder, result: Tensor, self_: Any, input_ids: Tensor, **options: Any) -> None:
    tracer = recorder.tracer
    if options["kwargs"].get("seq_idx") is not None:
        raise tracer.fail("its n-grams are of packed sequences")
    if options["cache"] is not None:
        recorder.caches.check_cache(options["cache"])
    key_mask = next((each.key_mask for each in recorder.tracer.derived_inputs if isinstance(each, PaddingInput)), None)
    recorder.tracer.derived_inputs.append(NgramInput(module=self_, key_mask=key_mask, probe_ids=input_ids.clone()))
    tracer.set_codes(result, tracer.builder.add_input(result.shape[2], result.dtype))


def record_dilated_convolution(
    recorder: LeafRecorder, result: Tensor, self_: Any, hidden_states: Tensor, cache: Any, **_: Any
) -> None:
    convolution = self_.conv1d
    source = convolution.weight.detach()
    weight = source.new_zeros(len(source), 1, self_.short_conv_state_len + 1)
    recorder.tracer.derived_inputs.append(DilatedWeight(source=source, taps=weight[..., :: convolution.dilation[0]]))
    node = recorder.tracer.builder.add_node(
        ir.CausalConvolution,
        len(weight),
        input=recorder.select_rows(hidden_states),
        weight=weight,
        bias=None if convolution.bias is None else convolution.bias.detach(),
        applies_silu=True,
    )
    recorder.set_output(result, node)
    if cache is not None:
        binding = StateBinding(
            layer_index=self_.layer_idx,
            state_index=_CONVOLUTION_STATE_INDEX,
            is_convolution=True,
            shape=(len(weight), self_.short_conv_state_len),
            dtype=hidden_states.dtype,
            padding=1,
        )
        node.state_index = recorder.caches.add_state(cache, binding)
