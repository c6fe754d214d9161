"""Captures launches as a CUDA graph. Importing this module does not import Triton."""

import gc
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any

import torch
from torch import Tensor

GRAPH_DEVICE_TYPE = "cuda"  # ROCm too

# A graph's inputs and outputs are shared between its callers, and CUDA allows one capture at a time.
lock = threading.Lock()
_generating_threads: list[int] = []
may_defer_stop: ContextVar[bool] = ContextVar("may_defer_stop", default=False)


@contextmanager
def register_generation(can_stop_late: bool = False) -> Iterator[None]:
    """While a graph is captured, torch's sampling fails in other threads. So they start no capture in this block.

    With `can_stop_late`, `generate` may run one step past the stop, to keep the GPU busy while it reads the last token.
    """
    thread = threading.get_ident()
    with lock:
        _generating_threads.append(thread)
    token = may_defer_stop.set(can_stop_late)
    try:
        yield
    finally:
        may_defer_stop.reset(token)
        _generating_threads.remove(thread)


def can_capture() -> bool:
    """The caller must hold `lock` until its capture ends."""
    return set(_generating_threads) <= {threading.get_ident()}


@cache
def _get_capture_stream(device: torch.device) -> Any:
    return torch.cuda.Stream(device)


@contextmanager
def _disable_garbage_collection() -> Iterator[None]:
    """Freeing another graph would invalidate the capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class CapturedGraph:
    """`function` is run once, on `inputs`, and its outputs are `warm_up_outputs`. The capture itself runs nothing."""

    def __init__(self, function: Callable[..., list[Tensor]], device: torch.device, inputs: Sequence[Tensor]) -> None:
        self._graph = torch.cuda.CUDAGraph()
        stream = _get_capture_stream(device)
        with torch.inference_mode(False), torch.no_grad(), torch.cuda.device(device):
            self.inputs = [torch.empty(each.shape, dtype=each.dtype, device=device).copy_(each) for each in inputs]
            stream.wait_stream(torch.cuda.current_stream(device))
            with torch.cuda.stream(stream):
                self.warm_up_outputs = function(*self.inputs)  # what a first use initializes cannot be captured
                with _disable_garbage_collection(), torch.cuda.graph(self._graph, None, stream, "thread_local"):
                    self._outputs = function(*self.inputs)
            torch.cuda.current_stream(device).wait_stream(stream)

    def replay(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        for static_input, tensor in zip(self.inputs, inputs, strict=True):
            static_input.copy_(tensor, non_blocking=True)
        self._graph.replay()
        return [output.clone() for output in self._outputs]
