"""The barrier, and static and dynamic scheduling. `worker` is the address of the calling thread's `WorkerState`."""

from numba import types

from hf_lowbit.kernels.cpu.structs import get_field_offset

from ..compiler.llvm_builder import I64, Builder, Value, emit_pointer
from ..compiler.lowering import inline, subroutine, target_isa
from ..compiler.scalar_intrinsics import (
    call_address,
    define_intrinsic,
    make_stack_allocator,
    make_struct_loader,
    prefetch,
    read_i32,
    read_i64,
    write_i64,
)
from .arguments import ThreadRuntime, ThreadTeam, WorkerState

_load_worker = make_struct_loader(WorkerState)
_load_team = make_struct_loader(ThreadTeam)
_load_runtime = make_struct_loader(ThreadRuntime)
# Atomic counters that follow the `ThreadTeam` in memory. The barrier's and the scheduler's are in separate cache lines.
_ARRIVAL_COUNTER_OFFSET = 128
_BLOCKED_COUNTER_OFFSET = 136
TASK_COUNTER_OFFSET = 256
_EXPECTED_ARRIVALS_OFFSET = get_field_offset(WorkerState, "expected_arrivals")
_NEXT_TASK_OFFSET = get_field_offset(WorkerState, "next_task")
_CLAIMED_TASK_OFFSET = get_field_offset(WorkerState, "claimed_task")
_PREFETCH_START_OFFSET = get_field_offset(WorkerState, "prefetch_start")
_PREFETCH_STOP_OFFSET = get_field_offset(WorkerState, "prefetch_stop")
_WAIT_TIME_OFFSET = get_field_offset(WorkerState, "wait_time")
_INFINITE_TIMEOUT = 0xFFFFFFFF
_UNTIMED_SPINS = 256  # a shorter wait at a barrier does not read the clock
_TIME_UTC = 1
_allocate_timespec = make_stack_allocator(16)


@define_intrinsic(types.int64, types.int64, types.int64)
def _fetch_add(builder: Builder, address: Value, increment: Value) -> Value:
    return builder.atomic_rmw("add", emit_pointer(builder, address, I64), increment, "seq_cst")


@define_intrinsic(types.int64)
def _load_atomic(builder: Builder, address: Value) -> Value:
    return builder.load_atomic(emit_pointer(builder, address, I64), "seq_cst", 8)


@define_intrinsic(types.void)
def _pause_cpu(builder: Builder) -> None:
    target_isa.get().emit_spin_hint(builder)


@define_intrinsic(types.int64)
def _get_spin_limit(builder: Builder) -> Value:
    return I64(target_isa.get().spin_limit)


@inline
def get_nanoseconds(team: int) -> int:
    timespec = _allocate_timespec()
    call_address(_load_runtime(_load_team(team).runtime).get_time, timespec, _TIME_UTC)
    return read_i64(timespec) * 1_000_000_000 + read_i32(timespec + 8)


@inline
def get_thread_index(worker: int) -> int:
    return _load_worker(worker).thread_index


@inline
def get_thread_count(worker: int) -> int:
    return _load_worker(worker).thread_count


@inline
def get_thread_range(worker: int, item_count: int) -> tuple[int, int]:
    """Return (start, stop) of this thread's equal part of `range(item_count)`."""
    thread_index = get_thread_index(worker)
    thread_count = get_thread_count(worker)
    return item_count * thread_index // thread_count, item_count * (thread_index + 1) // thread_count


@inline
def claim_next_task(worker: int) -> bool:
    """Return whether this thread runs the next task. All threads must call it for the same tasks, in the same order."""
    state = _load_worker(worker)
    if state.claimed_task < state.next_task:
        write_i64(worker + _CLAIMED_TASK_OFFSET, _fetch_add(state.team + TASK_COUNTER_OFFSET, 1))
    write_i64(worker + _NEXT_TASK_OFFSET, state.next_task + 1)
    return _load_worker(worker).claimed_task == state.next_task


@inline
def set_idle_prefetch(worker: int, start: int, stop: int) -> None:
    """Make this thread prefetch the addresses from `start` to `stop` while it waits at barriers."""
    write_i64(worker + _PREFETCH_START_OFFSET, start)
    write_i64(worker + _PREFETCH_STOP_OFFSET, stop)


@inline
def _block_until_released(team: int, expected_arrivals: int) -> None:
    """No wakeup is lost: either the last thread to arrive sees the blocked counter, or this one sees its arrival."""
    runtime = _load_runtime(_load_team(team).runtime)
    call_address(runtime.lock_mutex, runtime.mutex)
    _fetch_add(team + _BLOCKED_COUNTER_OFFSET, 1)
    while _load_atomic(team + _ARRIVAL_COUNTER_OFFSET) < expected_arrivals:
        # Only Windows' function reads the timeout and the flags.
        call_address(runtime.wait_for_condition, runtime.condition, runtime.mutex, _INFINITE_TIMEOUT, 0)
    _fetch_add(team + _BLOCKED_COUNTER_OFFSET, -1)
    call_address(runtime.unlock_mutex, runtime.mutex)


@inline
def _wake_blocked_threads(team: int) -> None:
    runtime = _load_runtime(_load_team(team).runtime)
    # Acquiring the mutex waits for any thread that has read the arrival counter but has not blocked yet.
    call_address(runtime.lock_mutex, runtime.mutex)
    call_address(runtime.unlock_mutex, runtime.mutex)
    call_address(runtime.notify_all, runtime.condition)


@subroutine
def wait_at_barrier(worker: int) -> None:
    """Wait for all threads of the team: spin for at most the instruction set's `spin_limit` iterations, then block.

    A long wait means that another thread has no core. Yielding would not do: on a busy machine it gives a whole time
    slice to another process at every barrier, whereas the scheduler resumes a blocked thread promptly.
    """
    team = _load_worker(worker).team
    expected_arrivals = _load_worker(worker).expected_arrivals + get_thread_count(worker)
    write_i64(worker + _EXPECTED_ARRIVALS_OFFSET, expected_arrivals)
    if _fetch_add(team + _ARRIVAL_COUNTER_OFFSET, 1) + 1 == expected_arrivals:
        if _load_atomic(team + _BLOCKED_COUNTER_OFFSET):
            _wake_blocked_threads(team)
        return
    spin_count = 0
    start_time = 0
    while _load_atomic(team + _ARRIVAL_COUNTER_OFFSET) < expected_arrivals:
        state = _load_worker(worker)
        if state.prefetch_start < state.prefetch_stop:
            for address in range(state.prefetch_start, state.prefetch_start + 512, 64):
                prefetch(address)
            write_i64(worker + _PREFETCH_START_OFFSET, state.prefetch_start + 512)
        elif spin_count < _get_spin_limit():
            spin_count += 1
            if spin_count == _UNTIMED_SPINS:
                start_time = get_nanoseconds(team)
            _pause_cpu()
        else:
            _block_until_released(team, expected_arrivals)
    if start_time:
        write_i64(worker + _WAIT_TIME_OFFSET, _load_worker(worker).wait_time + get_nanoseconds(team) - start_time)
