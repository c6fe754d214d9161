"""The capture and replay of CUDA graphs, on a small graph of the IR that has a recurrent state and a KV cache."""

import threading
from unittest import mock

import pytest
import torch

from hf_lowbit.kernels import ir
from hf_lowbit.kernels.gpu import attention, backend
from hf_lowbit.kernels.gpu.program import cuda_graph, runner
from tests.gpu.attention_graph import add_attention_layer
from tests.support.ir_graphs import GraphCase


@pytest.fixture
def case(device, graph_replays):
    case = GraphCase(device, 2, 1)
    state_index = case.add_state(16, 3)
    weight = case.make_tensor(16, 1, 3)
    convolved = case.add_node(
        ir.CausalConvolution,
        16,
        input=case.add_rows(16),
        weight=weight,
        bias=None,
        applies_silu=False,
        state_index=state_index,
    )
    case.arguments.key_masks = [None]
    add_attention_layer(case, 1, 1, 16, {"stop": 4}, key_mask=0)
    case.graph.outputs.append(convolved.value)
    return case


def run_steps(case, gpu_runner, step_count):
    """Each step has new inputs, and a cache, a mask and a state at new addresses."""
    arguments = case.arguments
    for step in range(step_count):
        arguments.inputs = [torch.randn_like(tensor) for tensor in arguments.inputs]
        arguments.states = [state.clone() for state in arguments.states]
        arguments.caches.clear()
        case.add_slot(1, 16, stop=4 + step)
        mask = torch.arange(5 + step, device=case.graph.device).repeat(2, 1)
        arguments.key_masks = [mask if step % 2 else None]
        case.assert_matches_reference(gpu_runner)


def test_one_graph_serves_every_cache_and_updates_a_state_once(case, graph_replays):
    gpu_runner = backend.create_runner(case.graph)
    with torch.inference_mode():
        run_steps(case, gpu_runner, 2)
    run_steps(case, gpu_runner, 2)
    assert graph_replays.call_count == 4  # the first step is not captured, and the second is verified by a replay
    assert len({call.args[0] for call in graph_replays.call_args_list}) == 1


@pytest.mark.parametrize("failure", ["capture", "replay"])
def test_failed_graph_falls_back_with_one_warning(case, monkeypatch, failure):
    if failure == "capture":
        monkeypatch.setattr(torch.cuda, "graph", mock.Mock(side_effect=RuntimeError("not permitted")))
    else:
        replay = cuda_graph.CapturedGraph.replay
        monkeypatch.setattr(cuda_graph.CapturedGraph, "replay", lambda *args: [-x for x in replay(*args)])
    with pytest.warns(UserWarning, match="without CUDA graphs") as messages:
        run_steps(case, backend.create_runner(case.graph), 4)
    assert sum("without CUDA graphs" in str(warning.message) for warning in messages) == 1


def test_failed_kernel_restores_the_state(case, monkeypatch):
    monkeypatch.setattr(attention, "compute_attention", mock.Mock(side_effect=RuntimeError("out of resources")))
    gpu_runner = backend.create_runner(case.graph)
    initial_state = case.arguments.states[0].clone()
    with pytest.warns(UserWarning, match="eagerly"), pytest.raises(ir.UnsupportedGraphError, match="out of resources"):
        gpu_runner.run(case.arguments.create_call())
    assert torch.equal(case.arguments.states[0], initial_state)
    assert "out of resources" in gpu_runner.find_obstacle(2, 1)


def test_no_capture_starts_while_another_thread_generates(case, graph_replays):
    gpu_runner = backend.create_runner(case.graph)
    outputs = []
    thread = threading.Thread(
        target=lambda: outputs.extend(gpu_runner.run(case.arguments.create_call()) for _ in range(2))
    )
    with cuda_graph.register_generation():
        thread.start()
        thread.join()
    assert len(outputs) == 2 and not graph_replays.called
    run_steps(case, gpu_runner, 1)
    assert graph_replays.called


def test_least_recently_used_graph_is_freed(case, graph_replays, monkeypatch):
    monkeypatch.setattr(runner, "_MAX_CACHED_GRAPHS", 1)
    gpu_runner = backend.create_runner(case.graph)
    for last_only, step_count in ((False, 2), (True, 1), (False, 1)):
        case.arguments.last_only = last_only
        run_steps(case, gpu_runner, step_count)
    assert graph_replays.call_count == 2
