"""The native side of a launch: starts a team of OpenMP threads, each of which calls the kernel."""

from collections.abc import Callable

from llvmlite import ir
from numba import types

from hf_lowbit.kernels.cpu.structs import get_field_offset, get_struct_format

from ..compiler.llvm_builder import I32, I64, Builder, Value
from ..compiler.lowering import inline
from ..compiler.scalar_intrinsics import (
    call_address,
    define_intrinsic,
    make_stack_allocator,
    make_struct_loader,
    max_int,
    min_int,
    write_i32,
    write_i64,
    write_struct,
    zero_bytes,
)
from .arguments import ThreadRuntime, ThreadTeam, WorkerState
from .backoff import is_backing_off, record_launch
from .synchronization import TASK_COUNTER_OFFSET, get_nanoseconds

_load_team = make_struct_loader(ThreadTeam)
_load_runtime = make_struct_loader(ThreadRuntime)
_load_worker = make_struct_loader(WorkerState)
_BUSY_TIME_OFFSET = get_field_offset(ThreadTeam, "busy_time")
_SOURCE_LOCATION_OFFSET = TASK_COUNTER_OFFSET + 64  # of the `ident_t` that `__kmpc_fork_call` requires
_TEAM_BYTES = _SOURCE_LOCATION_OFFSET + 64
_allocate_team = make_stack_allocator(_TEAM_BYTES)
_allocate_worker = make_stack_allocator(get_struct_format(WorkerState).size)


@define_intrinsic(types.void)
def _call_kmpc_fork(builder: Builder, function: Value, location: Value, thread_entry: Value, team: Value) -> None:
    function_type = ir.FunctionType(ir.VoidType(), [I64, I32, I64], var_arg=True)
    builder.call(builder.inttoptr(function, function_type.as_pointer()), [location, I32(1), thread_entry, team])


@inline
def _run_worker(team_address: int, thread_index: int, thread_count: int) -> None:
    team = _load_team(team_address)
    worker = _allocate_worker()
    if thread_index < team.thread_count:
        state = WorkerState(
            thread_index=thread_index,
            thread_count=min_int(thread_count, team.thread_count),
            team=team_address,
            expected_arrivals=0,
            next_task=0,
            claimed_task=-1,
            prefetch_start=0,
            prefetch_stop=0,
            wait_time=0,
        )
        write_struct(worker, 0, state)
        is_timed = thread_index == 0 and thread_count > 1
        start_time = get_nanoseconds(team_address) if is_timed else 0
        call_address(team.kernel, team.arguments, worker)
        if is_timed:
            busy_time = get_nanoseconds(team_address) - start_time - _load_worker(worker).wait_time
            write_i64(team_address + _BUSY_TIME_OFFSET, busy_time)


def make_thread_entry(is_gomp: bool) -> Callable[..., None]:
    @inline
    def join_team(team: int) -> None:
        runtime = _load_runtime(_load_team(team).runtime)
        _run_worker(team, call_address(runtime.get_thread_index), call_address(runtime.get_thread_count))

    def enter_from_gomp(team: int) -> None:
        join_team(team)

    def enter_from_kmpc(global_thread_id: int, bound_thread_id: int, team: int) -> None:
        join_team(team)

    return enter_from_gomp if is_gomp else enter_from_kmpc


def make_launcher() -> Callable[..., None]:
    def launch_team(runtime_address: int, kernel: int, arguments: int, requested_threads: int, history: int) -> None:
        runtime = _load_runtime(runtime_address)
        team = _allocate_team()
        thread_count = min_int(requested_threads, runtime.max_thread_count)
        is_timed = history != 0 and thread_count > 1
        if is_backing_off(history):
            thread_count = 1
        zero_bytes(team, _TEAM_BYTES)
        write_struct(
            team,
            0,
            ThreadTeam(
                runtime=runtime_address, kernel=kernel, arguments=arguments, thread_count=thread_count, busy_time=0
            ),
        )
        start_time = get_nanoseconds(team) if is_timed else 0
        if thread_count > 1 and runtime.gomp_parallel:
            call_address(runtime.gomp_parallel, runtime.thread_entry, team, thread_count, 0)
        elif thread_count > 1 and runtime.fork_call:
            location = team + _SOURCE_LOCATION_OFFSET
            write_i32(location + 4, 2)  # flags = KMP_IDENT_KMPC; there is no source position
            _call_kmpc_fork(runtime.fork_call, location, runtime.thread_entry, team)
        else:
            _run_worker(team, 0, 1)
        if is_timed:
            elapsed_time = max_int(0, get_nanoseconds(team) - start_time)  # the system clock can be set back
            busy_time = _load_team(team).busy_time
            record_launch(history, elapsed_time, busy_time if busy_time > 0 else elapsed_time, thread_count)

    return launch_team
