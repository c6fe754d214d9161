"""Launches a kernel on PyTorch's OpenMP threads. A second thread pool would compete with them for the cores."""

import ctypes
import math
import os
import sys
import threading
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import torch

from hf_lowbit.kernels.cpu.structs import NativeBuffer

from ..native import load_kernel
from .arguments import LaunchHistory, ThreadRuntime
from .cpu_quota import get_cpu_quota

# The fields of `ThreadRuntime` that are operating system functions, with their POSIX and Windows symbols.
_BLOCKING_FUNCTIONS = {
    "lock_mutex": ("pthread_mutex_lock", "AcquireSRWLockExclusive"),
    "unlock_mutex": ("pthread_mutex_unlock", "ReleaseSRWLockExclusive"),
    "wait_for_condition": ("pthread_cond_wait", "SleepConditionVariableSRW"),
    "notify_all": ("pthread_cond_broadcast", "WakeAllConditionVariable"),
}
_LOCK_BYTES = 128  # at least the size of a mutex and of a condition variable, on every platform


def _get_symbol_address(library: Any, name: str) -> int:
    return ctypes.cast(getattr(library, name, None), ctypes.c_void_p).value or 0  # type: ignore[arg-type]


def _load_openmp() -> Any:
    if sys.platform == "win32":
        return next((ctypes.CDLL(str(file)) for file in Path(torch.__file__).parent.glob("lib/lib*omp*md.dll")), None)
    return ctypes.CDLL(torch._C.__file__)  # a symbol search here also covers the libraries that torch links to


def _count_usable_cores(openmp: Any) -> int:
    """Count the cores that the CPU affinity and the cgroup quota allow.

    OpenMP supplies the affinity: under OMP_PROC_BIND, the calling thread's own mask contains a single core.
    """
    core_count = openmp.omp_get_num_procs() if hasattr(openmp, "omp_get_num_procs") else 1
    return math.ceil(min(core_count, get_cpu_quota()))


@cache
def _get_launcher() -> tuple[Callable[..., None], int, tuple[NativeBuffer, ...]]:
    """Return the native launch function, the address of its `ThreadRuntime`, and the buffers to keep alive."""
    openmp = _load_openmp()
    is_windows = sys.platform == "win32"
    system = ctypes.CDLL("kernel32" if is_windows else None)
    c_library = ctypes.CDLL("ucrtbase" if is_windows else None)
    mutex = NativeBuffer(bytes(_LOCK_BYTES))
    condition = NativeBuffer(bytes(_LOCK_BYTES))
    if not is_windows:  # on Windows, zero bytes are the initial state
        system.pthread_mutex_init(ctypes.c_void_p(mutex.address), None)
        system.pthread_cond_init(ctypes.c_void_p(condition.address), None)
    gomp_parallel = _get_symbol_address(openmp, "GOMP_parallel")
    runtime = ThreadRuntime(
        gomp_parallel=gomp_parallel,
        fork_call=_get_symbol_address(openmp, "__kmpc_fork_call"),
        get_thread_index=_get_symbol_address(openmp, "omp_get_thread_num"),
        get_thread_count=_get_symbol_address(openmp, "omp_get_num_threads"),
        thread_entry=load_kernel("parallel.kernel:make_thread_entry", bool(gomp_parallel)),
        max_thread_count=_count_usable_cores(openmp),
        mutex=mutex.address,
        condition=condition.address,
        get_time=_get_symbol_address(c_library, "_timespec64_get" if is_windows else "timespec_get"),
        **{field: _get_symbol_address(system, names[is_windows]) for field, names in _BLOCKING_FUNCTIONS.items()},
    )
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=_get_launcher.cache_clear)  # another thread may have held `mutex`
        if gomp_parallel:
            # GCC's thread pool does not survive a fork: once it has run, a child would wait forever for its threads.
            os.register_at_fork(after_in_child=lambda: torch.set_num_threads(1))
    signature = ctypes.CFUNCTYPE(
        None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64, ctypes.c_void_p
    )
    buffer = NativeBuffer([runtime])
    return signature(load_kernel("parallel.kernel:make_launcher")), buffer.address, (buffer, mutex, condition)


def create_launch_history() -> NativeBuffer:
    return NativeBuffer([LaunchHistory()])


def launch_kernel(kernel: int, arguments: bytes | int, thread_count: int, history: int = 0) -> None:
    """Call `kernel(arguments, worker)` without the GIL, on at most `thread_count` threads and one per usable core.

    `history` is the address of a `LaunchHistory` shared by launches of similar work, or 0 to never back off.
    """
    launch, runtime_address, _buffers = _get_launcher()
    launch(runtime_address, kernel, arguments, thread_count, history)


class _Workspace(threading.local):
    size = 0
    address = 0
    memory: torch.Tensor


_workspace = _Workspace()


def reserve_workspace(size: int) -> int:
    """Return the address of `size` bytes, aligned to 64, that this Python thread may use until its next call."""
    if size > _workspace.size:
        _workspace.memory = torch.zeros(size, dtype=torch.uint8, device="cpu")
        _workspace.size = size
        _workspace.address = _workspace.memory.data_ptr()
    return _workspace.address
