"""The launcher and the barrier, including with more threads than cores."""

import ctypes.util
import math
import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import pytest
import torch

from hf_lowbit.kernels.cpu import backend
from hf_lowbit.kernels.cpu.matmul import plan
from hf_lowbit.kernels.cpu.native import load_kernel
from hf_lowbit.kernels.cpu.parallel import launcher
from hf_lowbit.kernels.cpu.parallel.arguments import LaunchHistory, ThreadRuntime, WorkerState
from hf_lowbit.kernels.cpu.parallel.cpu_quota import get_cpu_quota
from hf_lowbit.kernels.cpu.program.call_state import CallState, ProgramInstruction
from hf_lowbit.kernels.cpu.structs import NativeBuffer, get_struct_format
from tests.support.weights import EQUALIZED_LAYOUT_FIELDS, make_random_weight

KERNEL_TYPE = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's affinity masks and pthreads")


@pytest.fixture(autouse=True)
def fresh_launcher(monkeypatch):
    monkeypatch.setattr(launcher, "_get_launcher", cache(launcher._get_launcher.__wrapped__))


def set_core_count(monkeypatch, core_count):
    monkeypatch.setattr(launcher, "_count_usable_cores", lambda openmp: core_count)


def get_address(callback):
    return ctypes.cast(callback, ctypes.c_void_p).value


def read_struct(struct_type, address):
    return struct_type._make(
        get_struct_format(struct_type).unpack(ctypes.string_at(address, get_struct_format(struct_type).size))
    )


def run_sequence(functions, thread_count, history=0):
    """Call each of `functions` with the `WorkerState` of every thread, with a barrier between functions."""
    callbacks = [
        KERNEL_TYPE(lambda _, worker, function=function: function(read_struct(WorkerState, worker)))
        for function in functions
    ]
    instructions = NativeBuffer(
        [
            ProgramInstruction(kernel=get_address(callback), arguments=0, needs_barrier=index > 0)
            for index, callback in enumerate(callbacks)
        ]
    )
    empty_state = CallState(*[0] * len(CallState._fields))
    state = NativeBuffer([empty_state._replace(instructions=instructions.address, instruction_count=len(callbacks))])
    launcher.launch_kernel(load_kernel("program.interpreter:make_program_kernel"), state.address, thread_count, history)


def replace_runtime_function(name, callback):
    fields = (ctypes.c_int64 * len(ThreadRuntime._fields)).from_address(launcher._get_launcher()[1])
    fields[ThreadRuntime._fields.index(name)] = get_address(callback)


def list_workers(thread_count):
    workers = []
    run_sequence([lambda worker: workers.append((worker.thread_index, worker.thread_count))], thread_count)
    return sorted(workers)


@pytest.mark.parametrize(("requested", "core_count", "expected"), [(8, 3, 3), (2, 3, 2), (8, 1, 1)])
def test_workers_do_not_outnumber_cores(monkeypatch, requested, core_count, expected):
    set_core_count(monkeypatch, core_count)
    assert list_workers(requested) == [(index, expected) for index in range(expected)]


def test_cpu_quota_limits_workers(monkeypatch):
    monkeypatch.setattr(launcher, "get_cpu_quota", lambda: 0.5)
    assert list_workers(8) == [(0, 1)]


@linux_only
def test_affinity_limits_workers():
    def list_workers_on_one_core():
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])  # affects only the calling thread
        return list_workers(8)

    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(list_workers_on_one_core).result() == [(0, 1)]


@pytest.mark.parametrize(
    ("cgroups", "files", "expected"),
    [
        ("0::/\n", {"cpu.max": "150000 100000\n"}, 1.5),
        ("0::/\n", {"cpu.max": "max 100000\n"}, math.inf),
        ("0::/a/b\n", {"a/cpu.max": "200000 100000\n", "a/b/cpu.max": "400000 100000\n", "c/cpu.max": "1 2\n"}, 2),
        ("3:cpu,cpuacct:/docker/a\n", {"cpu/cpu.cfs_quota_us": "300000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 3),
        ("3:cpu:/\n", {"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, math.inf),
        ("0::/\n", {"cpu.max": "100000 0\n"}, math.inf),
        ("0::/\n", {"cpu.max": ""}, math.inf),
        ("malformed", {}, math.inf),
        (None, {}, math.inf),
    ],
)
def test_cpu_quota_is_smallest_of_cgroup_and_ancestors(tmp_path, cgroups, files, expected):
    contents = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    if cgroups is not None:
        contents["proc/self/cgroup"] = cgroups
    for name, text in contents.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert get_cpu_quota(tmp_path) == expected


@linux_only
def test_waiting_thread_blocks_until_last_thread_arrives(monkeypatch):
    set_core_count(monkeypatch, 2)
    is_blocking = threading.Event()
    events = []
    _, runtime_address, _ = launcher._get_launcher()
    wait_for_condition = KERNEL_TYPE(read_struct(ThreadRuntime, runtime_address).wait_for_condition)

    @KERNEL_TYPE
    def report_and_wait(condition, mutex):
        is_blocking.set()
        wait_for_condition(condition, mutex)

    def delay_first_thread(worker):
        if worker.thread_index == 0:
            events.append("blocked" if is_blocking.wait(timeout=60) else "still spinning")

    replace_runtime_function("wait_for_condition", report_and_wait)
    run_sequence([delay_first_thread, lambda worker: events.append("released")], 2)
    assert events == ["blocked", "released", "released"]


def test_workload_backs_off_to_one_thread_while_threads_are_slower(monkeypatch):
    set_core_count(monkeypatch, 2)
    history = launcher.create_launch_history()
    clock_readings = []

    @KERNEL_TYPE
    def get_fake_time(timespec, _):
        (ctypes.c_int64 * 2).from_address(timespec)[:] = [1, clock_readings.pop(0) * 1_000_000]

    def count_threads(delay):
        """Launch 2 ms of work, which two threads finish in 1 ms after waiting `delay` ms to be scheduled."""
        is_serial = read_struct(LaunchHistory, history.address).backoff_time > 0
        clock_readings[:] = [0, 2] if is_serial else [0, delay, delay + 1, delay + 1]
        workers = []
        run_sequence([workers.append], 2, history.address)
        return len(workers)

    replace_runtime_function("get_time", get_fake_time)
    assert [count_threads(delay=0) for _ in range(10)] == [2] * 10
    assert count_threads(delay=11) == 2  # loses the 10 ms that the launches above saved
    assert count_threads(delay=2) == 2  # loses 1 ms more, which starts 16 ms on one thread
    assert [count_threads(delay=0) for _ in range(10)] == [1] * 8 + [2] * 2


def test_barriers_order_concurrent_oversubscribed_teams(monkeypatch):
    set_core_count(monkeypatch, 5)
    launcher._get_launcher()  # so that both teams share one condition variable

    def record_steps(_):
        steps = []
        run_sequence([lambda worker, step=step: steps.append(step) for step in range(100)], 5)
        return steps

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(record_steps, range(2))) == [sorted(list(range(100)) * 5)] * 2


@pytest.mark.parametrize("thread_count", [2, 5])
def test_result_does_not_depend_on_thread_count(monkeypatch, thread_count):
    set_core_count(monkeypatch, thread_count)
    weight = make_random_weight(1000, 512, **EQUALIZED_LAYOUT_FIELDS)
    x = torch.randn(50, 512)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    expected = backend.linear(x, weight, None)
    monkeypatch.setattr(torch, "get_num_threads", lambda: thread_count)
    monkeypatch.setattr(plan, "_plans", {})  # a new plan is not backing off
    for token_count in (1, 4, 50):
        assert torch.equal(backend.linear(x[:token_count], weight, None), expected[:token_count])


def test_kmpc_entry_point_gives_same_result(monkeypatch):
    """torch uses LLVM's or Intel's OpenMP runtime on macOS and Windows."""
    library_name = ctypes.util.find_library("omp") or ctypes.util.find_library("omp5")
    if library_name is None:
        pytest.skip("LLVM's OpenMP runtime is not installed")
    weight = make_random_weight(1000, 512)
    x = torch.randn(50, 512)
    expected = backend.linear(x, weight, None)
    get_symbol_address = launcher._get_symbol_address
    monkeypatch.setattr(launcher, "_load_openmp", lambda: ctypes.CDLL(library_name, os.RTLD_DEEPBIND))
    monkeypatch.setattr(
        launcher,
        "_get_symbol_address",
        lambda library, name: 0 if name == "GOMP_parallel" else get_symbol_address(library, name),
    )
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    launcher._get_launcher.cache_clear()
    assert torch.equal(backend.linear(x, weight, None), expected)
