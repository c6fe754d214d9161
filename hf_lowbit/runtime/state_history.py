"""Rollback of recurrent states, for speculative decoding.

A call keeps each recurrence's initial state and its inputs. The state after any of its tokens is recomputed from them
if the cache is cropped to that token.
"""

from collections.abc import Callable
from dataclasses import fields, replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from hf_lowbit.kernels import ir
from hf_lowbit.kernels.dispatch import create_runner

from .cache_binding import BoundCache, StateBinding

MAX_RECORDED_TOKENS = 64  # the inputs of a long prompt would take more memory than the model


class _LazyStates(list[Any]):
    """A `recurrent_states_history` whose items may be functions that return the state."""

    def __getitem__(self, index: Any) -> Any:
        item = super().__getitem__(index)
        return item() if isinstance(item, partial) else item


def _copy_operand(graph: ir.Graph, operand: ir.Operand) -> ir.Value:
    value = ir.Value(width=operand.width, dtype=torch.float32)
    graph.nodes.append(ir.Elementwise(outputs=(value,), function="copy", operands=(operand,)))
    return value


def _extract_node(node: ir.RecurrentNode, device: torch.device) -> ir.Graph:
    """Return a graph that takes the operands of `node` as inputs, and only updates its state."""
    graph = ir.Graph(device=device)
    operands: dict[str, Any] = {}
    for field in fields(node):
        if isinstance(operand := getattr(node, field.name), ir.Operand):
            graph.inputs.append(ir.Value(width=operand.width, dtype=torch.float32))
            operands[field.name] = _copy_operand(graph, graph.inputs[-1].select_all()).select_all()
    graph.nodes.append(replace(node, state_index=0, **operands))
    return graph


def _replay_tokens(get_runner: Callable[[], Any], initial: Tensor, inputs: list[Tensor], token_count: int) -> Tensor:
    state = initial.clone()
    if token_count:
        call = ir.Call(
            sequence_count=len(state),
            token_count=token_count,
            inputs=[tensor[:, :token_count] for tensor in inputs],
            caches=[],
            states=[state],
            key_masks=[],
            score_terms=[],
            last_only=False,
        )
        get_runner().run(call)
    return state


class _Recurrence:
    def __init__(self, node: ir.RecurrentNode, graph: ir.Graph) -> None:
        """Add the operands of `node` to the outputs of `graph`."""
        self._node = node
        self._device = graph.device
        first_output = len(graph.outputs)
        graph.outputs += [_copy_operand(graph, operand) for operand in node.list_operands()]
        self.outputs = slice(first_output, len(graph.outputs))

    @cached_property
    def runner(self) -> Any:
        return create_runner(_extract_node(self._node, self._device))


class HistoryRecorder:
    """Runs a graph on a cache whose layers have `record_past` set."""

    def __init__(self, graph: ir.Graph, bindings: list[StateBinding]) -> None:
        self._bindings = bindings
        self._output_count = len(graph.outputs)
        extended = replace(graph, nodes=list(graph.nodes), outputs=list(graph.outputs))
        nodes = {node.state_index: node for node in graph.nodes if isinstance(node, ir.RecurrentNode)}
        self._recurrences = [_Recurrence(nodes[index], extended) for index in range(len(bindings))]
        self._runner = create_runner(extended)

    def run(self, call: ir.Call, bound: BoundCache) -> list[Tensor] | None:
        initial_states = [state.clone() for state in call.states]
        outputs = self._runner.run(call._replace(last_only=False))
        if outputs is None:
            return None
        for layer, binding, recurrence, initial in zip(
            bound.state_layers, self._bindings, self._recurrences, initial_states, strict=True
        ):
            index = binding.state_index
            inputs = outputs[recurrence.outputs]
            if layer.record_past and binding.is_convolution:
                layer.conv_states[index] = torch.cat([layer.conv_states[index], inputs[0].mT.to(binding.dtype)], -1)
            elif layer.record_past:
                replay = partial(_replay_tokens, partial(getattr, recurrence, "runner"), initial, inputs)
                history = [
                    *layer.recurrent_states_history[index],
                    *(partial(replay, n) for n in range(call.token_count)),
                ]
                layer.recurrent_states_history[index] = _LazyStates(history)
        return [tensor[:, -1:] if call.last_only else tensor for tensor in outputs[: self._output_count]]
