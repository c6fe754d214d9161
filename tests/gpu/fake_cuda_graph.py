"""Fake CUDA graphs for a machine with no GPU.

A capture runs no kernel, and raises if it reads a value. A replay runs none of the captured Python: only the torch
operations and Triton launches that it made, with the same arguments and on the same memory.
"""

from contextlib import contextmanager, nullcontext
from types import SimpleNamespace
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton.runtime.interpreter import InterpretedFunction

from hf_lowbit.kernels.gpu.program import cuda_graph


class FakeCudaGraph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(op.tags):
            raise RuntimeError(f"{op} is not permitted while a stream is capturing")
        if op is torch.ops.aten.lift_fresh.default:
            raise RuntimeError("a copy from the host is not permitted while a stream is capturing")
        result = op(*args, **(kwargs or {}))
        self.calls.append((op, args, kwargs or {}, result))
        return result

    def replay(self):
        for op, args, kwargs, result in self.calls:
            for captured, replayed in zip(tree_leaves(result), tree_leaves(op(*args, **kwargs)), strict=True):
                if torch.is_tensor(captured) and captured.data_ptr() != replayed.data_ptr():
                    captured.copy_(replayed)


@contextmanager
def _capture_graph(graph, *_):
    run = InterpretedFunction.run

    def record_launch(*args, **kwargs):
        graph.calls.append((run, args, kwargs, None))

    with mock.patch.object(InterpretedFunction, "run", record_launch), graph:
        yield


def patch_cuda_graphs(monkeypatch):
    stream = SimpleNamespace(cuda_stream=0, wait_stream=lambda other: None)
    monkeypatch.setattr(cuda_graph, "GRAPH_DEVICE_TYPE", "cpu")
    monkeypatch.setattr(torch, "Event", mock.Mock())
    for name, fake in {
        "CUDAGraph": FakeCudaGraph,
        "graph": _capture_graph,
        "Stream": lambda device: stream,
        "current_stream": lambda device: stream,
        "current_device": lambda: None,
        "stream": nullcontext,
        "device": nullcontext,
    }.items():
        monkeypatch.setattr(torch.cuda, name, fake)
