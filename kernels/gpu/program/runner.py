"""Runs a graph on a GPU. A small call replays a CUDA graph, from the second time that its shape occurs."""

import warnings
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ... import ir
from ..specialization import DeviceProperties
from . import cuda_graph
from .builder import GpuProgram
from .frame import pack_records

MAX_ROWS_PER_CHUNK = 4096  # longer inputs are processed in chunks, which bounds the memory of the activations
MAX_GRAPH_TOKENS = 16  # longer inputs seldom occur twice, and keep the device busy without a graph
MAX_GRAPH_ROWS = 512
_MAX_CACHED_GRAPHS = 32
_MAX_CACHED_ROWS = 2 * MAX_GRAPH_ROWS  # each graph keeps its logits


class _GraphKey(NamedTuple):
    sequence_count: int
    token_count: int
    last_only: bool
    stream: int


def _describe_error(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"


class GpuRunner:
    def __init__(self, graph: ir.Graph, gpu: DeviceProperties) -> None:
        self._graph = graph
        self._device = graph.device
        self._program = GpuProgram(graph, gpu)
        self._is_chunkable = graph.is_chunkable
        self._appended_caches = {node.slot.cache_index for node in graph.nodes if isinstance(node, ir.CacheAppend)}
        self._has_indices = any(
            isinstance(node, ir.Lookup | ir.DenseLookup | ir.Gather | ir.Scatter) for node in graph.nodes
        )
        self._has_slow_attention = any(
            isinstance(node, ir.Attention) and (not gpu.has_tensor_cores or node.slot.dtype == torch.float32)
            for node in graph.nodes
        )
        self._can_replay = graph.device.type == cuda_graph.GRAPH_DEVICE_TYPE
        self._captured_graphs: dict[_GraphKey, cuda_graph.CapturedGraph | None] = {}  # the least recently used first
        self._failure: str | None = None

    def find_obstacle(self, sequence_count: int, token_count: int) -> str | None:
        """Return why a call of this size should not run here, or None."""
        if self._has_slow_attention and token_count > MAX_GRAPH_TOKENS:
            return "without tensor cores for its dtype, torch's attention is faster for a prompt"
        return self._failure

    def run(self, call: ir.Call) -> list[Tensor] | None:
        """Return the outputs. As in torch, an index out of range fails a device-side assertion.

        In Triton's interpreter, such an index makes the result None.
        """
        sequence_count, token_count = call[:2]
        if self._can_replay and token_count <= MAX_GRAPH_TOKENS and sequence_count * token_count <= MAX_GRAPH_ROWS:
            stream = torch.cuda.current_stream(self._device).cuda_stream
            with cuda_graph.lock:
                graph = self._find_captured_graph(_GraphKey(sequence_count, token_count, call.last_only, stream), call)
                if graph is not None:
                    outputs = graph.replay(self._list_graph_inputs(call))
                    return outputs if self._check_status(graph.inputs[0]) else None
        return self._launch_or_roll_back(call)

    def _check_status(self, records: Tensor) -> bool:
        if records.is_cpu:
            return bool(records[0])
        if self._has_indices:
            torch._assert_async(records[0], "an index, such as a token id, is out of range")
        return True

    def _list_graph_inputs(self, call: ir.Call) -> list[Tensor]:
        return [pack_records(call, self._device), *call.inputs]

    def _find_captured_graph(self, key: _GraphKey, call: ir.Call) -> cuda_graph.CapturedGraph | None:
        graphs = self._captured_graphs
        is_repeated = key in graphs
        graph = graphs[key] = graphs.pop(key, None)
        if graph is not None:
            return graph
        if is_repeated and cuda_graph.can_capture():
            try:
                graph = graphs[key] = self._capture_graph(call)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:  # a driver may raise anything
                self._can_replay = False
                graphs.clear()
                message = (
                    f"hf-lowbit decodes without CUDA graphs on this GPU, which is slower. {_describe_error(error)}"
                )
                warnings.warn(message, stacklevel=2)
        while (
            len(graphs) > _MAX_CACHED_GRAPHS
            or sum(each.sequence_count * each.token_count for each in graphs if graphs[each]) > _MAX_CACHED_ROWS
        ):
            del graphs[next(iter(graphs))]
        return graph

    def _capture_graph(self, call: ir.Call) -> cuda_graph.CapturedGraph:
        """Capture and verify a graph. Appending to a KV cache is idempotent; the recurrent states used are copies."""
        trial = call._replace(
            inputs=[tensor.expand(call.sequence_count, -1, -1) for tensor in call.inputs],
            states=[state.clone() for state in call.states],
        )
        inputs = self._list_graph_inputs(trial)
        graph = cuda_graph.CapturedGraph(partial(self._program.launch, trial), self._device, inputs)
        for copy, state in zip(trial.states, call.states, strict=True):
            copy.copy_(state)
        for actual, expected in zip(graph.replay(inputs), graph.warm_up_outputs, strict=True):
            if not torch.allclose(actual, expected, rtol=0.02, atol=0.02, equal_nan=True):
                raise RuntimeError("the replay of a CUDA graph differs from the launches that it captured")
        graph.warm_up_outputs.clear()
        return graph

    def _launch_or_roll_back(self, call: ir.Call) -> list[Tensor] | None:
        """If a launch fails, restore the recurrent states, so that eager execution can repeat the call."""
        backups = [state.clone() for state in call.states]
        try:
            return self._launch_chunks(call)
        except Exception as error:  # a compiler may raise anything
            for state, backup in zip(call.states, backups, strict=True):
                state.copy_(backup)
            if isinstance(error, torch.OutOfMemoryError):
                raise
            self._failure = f"a GPU kernel failed with {_describe_error(error)}"
            warnings.warn(f"hf-lowbit runs a module eagerly, which is slower: {self._failure}", stacklevel=2)
            raise ir.UnsupportedGraphError(self._failure) from error

    def _launch_chunk(self, call: ir.Call) -> list[Tensor] | None:
        records = pack_records(call, self._device).to(self._device, non_blocking=True)
        outputs = self._program.launch(call, records, *call.inputs)
        return outputs if self._check_status(records) else None

    def _launch_chunks(self, call: ir.Call) -> list[Tensor] | None:
        sequence_count, token_count = call[:2]
        chunk_count = -(-token_count // max(1, MAX_ROWS_PER_CHUNK // sequence_count))
        if chunk_count == 1 or not self._is_chunkable:
            return self._launch_chunk(call)
        shape = (sequence_count, 1 if call.last_only else token_count)
        outputs = [
            torch.empty((*shape, value.width), dtype=value.dtype, device=self._device) for value in self._graph.outputs
        ]
        chunk_size = -(-token_count // chunk_count)
        for start in range(0, token_count, chunk_size):
            tokens = slice(start, min(start + chunk_size, token_count))
            if (results := self._launch_chunk(self._slice_call(call, tokens))) is None:
                return None
            for output, result in zip(outputs, results, strict=True):
                output[:, slice(1) if call.last_only else tokens] = result
        return outputs

    def _slice_call(self, call: ir.Call, tokens: slice) -> ir.Call:
        return call._replace(
            token_count=tokens.stop - tokens.start,
            inputs=[tensor[:, tokens] for tensor in call.inputs],
            caches=[
                cache._replace(stop=cache.stop + tokens.start) if index in self._appended_caches else cache
                for index, cache in enumerate(call.caches)
            ],
            score_terms=[term[:, :, tokens] if term.shape[2] > 1 else term for term in call.score_terms],
        )
