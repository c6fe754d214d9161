"""Timing, memory measurement and the hardware's peak rates."""

import multiprocessing
import re
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch


def run_in_subprocess(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def read_memory_mib(field: str) -> float:
    """Return `field` of /proc/self/status in MiB: "VmRSS" for resident memory, "VmHWM" for its peak. Linux only."""
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def measure_seconds(function: Callable[[], object], repeat_count: int = 1) -> float:
    """Return the minimum duration of `repeat_count` calls of `function`."""

    def time_call() -> float:
        start_time = time.perf_counter()
        function()
        return time.perf_counter() - start_time

    return min(time_call() for _ in range(repeat_count))


def measure_peak_rates(thread_count: int) -> tuple[float, float]:
    """Return the read bandwidth of a sum over 1 GiB in GB/s, and the throughput of torch's int8 matmul in GMAC/s."""
    torch.set_num_threads(thread_count)
    buffer = torch.ones(1 << 28)
    matrix = torch.ones(2048, 2048, dtype=torch.int8)
    read_seconds = measure_seconds(buffer.sum, 15)
    matmul_seconds = measure_seconds(lambda: torch._int_mm(matrix, matrix.T), 15)
    return buffer.nbytes / read_seconds / 1e9, 2048**3 / matmul_seconds / 1e9


def measure_bandwidth_utilization(function: Callable[[], object], byte_count: int, round_count: int = 3) -> float:
    """Return the read rate of `function`, which reads `byte_count` bytes, as a fraction of the rate of `torch.sum`.

    The sums run immediately before and after each call, because a shared host's bandwidth varies within seconds.
    """
    buffer = torch.ones(1 << 28)
    sum_count = max(1, byte_count // buffer.nbytes // 2)

    def time_sums() -> float:
        seconds = measure_seconds(lambda: [buffer.sum() for _ in range(sum_count)])
        return seconds * byte_count / (sum_count * buffer.nbytes)

    timings = [(time_sums(), measure_seconds(function), time_sums()) for _ in range(round_count)]
    return statistics.median((before + after) / 2 / seconds for before, seconds, after in timings)
