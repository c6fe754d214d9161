"""The structs that the launcher shares with the threads of a kernel call."""

from typing import NamedTuple


class ThreadRuntime(NamedTuple):
    """The addresses of the OpenMP and operating system functions that kernels call, and the limit on threads."""

    gomp_parallel: int  # in GCC's OpenMP runtime
    fork_call: int  # in LLVM's and Intel's. If both are 0, kernels run on the calling thread.
    get_thread_index: int
    get_thread_count: int
    thread_entry: int  # the kernel that each OpenMP thread starts in
    max_thread_count: int
    mutex: int
    condition: int  # the condition variable that a thread blocks on after spinning at a barrier
    lock_mutex: int
    unlock_mutex: int
    wait_for_condition: int
    notify_all: int
    get_time: int  # C's `timespec_get`


class LaunchHistory(NamedTuple):
    """The state of `backoff` for one repeated workload, in nanoseconds."""

    serial_time: int = 0  # the estimated duration of a launch on one thread
    credit: int = 0  # the time that several threads have saved, which offsets isolated slow launches
    backoff_time: int = 0  # how much longer the workload runs on one thread


class ThreadTeam(NamedTuple):
    """One kernel call."""

    runtime: int
    kernel: int
    arguments: int
    thread_count: int
    busy_time: int  # nanoseconds that thread 0 spent in the kernel, without its `wait_time`


class WorkerState(NamedTuple):
    """One thread's private state. Every kernel takes its address as the `worker` argument."""

    thread_index: int
    thread_count: int
    team: int
    expected_arrivals: int  # the value of the team's arrival counter that releases the current barrier
    next_task: int  # the index of the task that `claim_next_task` decides next
    claimed_task: int
    prefetch_start: int
    prefetch_stop: int
    wait_time: int  # nanoseconds of long waits at barriers
