"""The leaves that carry a state from token to token."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from hf_lowbit.kernels import ir
from hf_lowbit.kernels.ir import UnsupportedGraphError

from ..cache_binding import StateBinding
from ..derived_inputs import PromptInput
from ..tracer import Tag
from .recorder import LeafRecorder


@dataclass(eq=False)
class StateTag(Tag):
    """The final state of a recurrence."""

    node: ir.RecurrentNode


def record_convolution(
    recorder: LeafRecorder,
    result: Tensor,
    conv1d: Any,
    hidden_states: Tensor,
    cache: Any,
    layer_idx: int,
    **options: Any,
) -> None:
    activation = options.get("activation")
    weight = recorder.tracer.find_module_tensor(conv1d.weight)
    is_plain = conv1d.dilation == (1,) and options["kwargs"].get("dilation", 1) == 1
    if activation not in (None, "silu", "swish") or not is_plain or weight is None or not weight.is_contiguous():
        raise recorder.tracer.fail(f"its convolution has dilation {conv1d.dilation} and activation {activation}")
    node = recorder.tracer.builder.add_node(
        ir.CausalConvolution,
        len(weight),
        input=recorder.select_rows(hidden_states.mT),
        weight=weight,
        bias=None if conv1d.bias is None else conv1d.bias.detach(),
        applies_silu=activation is not None,
    )
    recorder.set_output(result.transpose(1, 2), node)
    if cache is not None:
        binding = StateBinding(
            layer_index=layer_idx,
            state_index=options.get("state_idx", 0),
            is_convolution=True,
            shape=(len(weight), weight.shape[-1]),
            dtype=hidden_states.dtype,
        )
        node.state_index = recorder.caches.add_state(cache, binding)


def record_delta_rule(
    recorder: LeafRecorder, result: Any, query: Tensor, key: Tensor, value: Tensor, **options: Any
) -> None:
    if options["initial_state"] is not None or any(
        isinstance(each, Tensor) and name.startswith("cu_") for name, each in options["kwargs"].items()
    ):
        raise UnsupportedGraphError("its recurrence has an initial state of its own, or packed sequences")
    node = recorder.tracer.builder.add_node(
        ir.DeltaRule,
        math.prod(value.shape[2:]),
        queries=recorder.select_rows(query),
        keys=recorder.select_rows(key),
        values=recorder.select_rows(value),
        log_decay=recorder.select_rows(options["g"]),
        beta=recorder.select_rows(options["beta"]),
        key_head_count=key.shape[2],
        normalizes_keys=bool(options["use_qk_l2norm_in_kernel"]),
    )
    if node.log_decay.width != value.shape[2]:
        raise UnsupportedGraphError("its decay differs within a head")
    recorder.set_output(result[0], node)
    if result[1] is not None:
        recorder.tracer.set_tag(result[1], StateTag(reason="it computes with a recurrent state", node=node))


def record_selective_scan(
    recorder: LeafRecorder, result: Any, hidden_states: Tensor, dt: Tensor, **options: Any
) -> None:
    if options["initial_states"] is not None or options["kwargs"].get("z") is not None:
        raise UnsupportedGraphError("its recurrence has an initial state of its own, or a gate")
    builder = recorder.tracer.builder
    get_codes = recorder.tracer.get_codes
    builder.dtype = torch.float32
    step = get_codes(dt)
    step = step if options["dt_bias"] is None else builder.apply("add", step, get_codes(options["dt_bias"]))
    step = builder.apply("softplus", step) if options["dt_softplus"] else step
    # Transformers clamps the step in a prompt, and not in a decoding step.
    limits = tuple(options["dt_limit"])
    if limits != (0.0, math.inf):
        recorder.tracer.derived_inputs.append(PromptInput())
        clamped = builder.apply("minimum", builder.apply("maximum", step, limits[0]), limits[1])
        step = builder.apply("where", builder.add_input(1, torch.int64), clamped, step)
    x = get_codes(hidden_states)
    node = builder.add_node(
        ir.SelectiveScan,
        math.prod(hidden_states.shape[2:]),
        input=builder.select_token_rows(builder.apply("mul", x, step[..., None])),
        log_decay=builder.select_token_rows(builder.apply("mul", step, get_codes(options["A"]))),
        keys=recorder.select_rows(options["B"]),
        queries=recorder.select_rows(options["C"]),
        group_count=options["B"].shape[2],
    )
    output, *states = result if isinstance(result, tuple) else (result,)
    codes = recorder.set_output(output, node)
    if options["D"] is not None:
        skipped = builder.apply("mul", x, get_codes(options["D"])[..., None])
        recorder.tracer.set_codes(output, builder.apply("add", codes.reshape(x.shape), skipped).reshape(output.shape))
    for state in states:
        recorder.tracer.set_tag(state, StateTag(reason="it computes with a recurrent state", node=node))


def record_state_update(
    recorder: LeafRecorder, result: Any, self_: Any, recurrent_states: Any, layer_idx: int, state_idx: int, **_: Any
) -> None:
    tag = recorder.tracer.get_tag(recurrent_states)
    if not isinstance(tag, StateTag) or recurrent_states.dtype != torch.float32:
        raise recorder.tracer.fail(tag.reason if tag else "it has a recurrence with no native kernel")
    binding = StateBinding(
        layer_index=layer_idx,
        state_index=state_idx,
        is_convolution=False,
        shape=tuple(recurrent_states.shape[1:]),
        dtype=torch.float32,
    )
    tag.node.state_index = recorder.caches.add_state(self_, binding)
    recorder.tracer.set_tag(result, Tag(reason=tag.reason))
