"""Timers for eager calls and for CUDA graphs."""

import statistics
import time
from argparse import Namespace
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

Result = dict[str, Any]  # has at least "case" and "us", the time in microseconds


def measure_microseconds(function: Callable[[], object], repeat_count: int, call_count: int = 1) -> float:
    """Return the median time of one call. A first round, which compiles kernels and captures graphs, is left out."""

    def measure_round() -> float:
        start = time.perf_counter()
        for _ in range(call_count):
            function()
        if torch.accelerator.is_available():
            torch.accelerator.synchronize()
        return 1e6 * (time.perf_counter() - start) / call_count

    measure_round()
    return statistics.median(measure_round() for _ in range(repeat_count))


def measure_graph_microseconds(function: Callable[[], object], settings: Namespace) -> float:
    """Return the time of `function` as a CUDA graph, without Python's overhead. Other devices call it eagerly."""
    if settings.device.type != "cuda":
        return measure_microseconds(function, settings.repeats)
    function()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        function()
    return measure_microseconds(graph.replay, settings.repeats, 20)


def measure_copy_bandwidth(settings: Namespace) -> float:
    """Return the GB/s of a large copy, counting the bytes read and written."""
    source = torch.randn((1 << 28) // settings.shrink**2, device=settings.device)
    copy = partial(torch.empty_like(source).copy_, source)
    return 2 * source.nbytes / measure_microseconds(copy, settings.repeats, 10) / 1e3
