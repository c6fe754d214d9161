"""Runs a repeated workload on one thread while other processes make that faster.

When the cores are busy, every launch waits several time slices for its threads to be scheduled, however short its work.
So each launch is compared with an estimate of its duration on one thread. All times are in nanoseconds.
"""

from ..compiler.lowering import inline
from ..compiler.scalar_intrinsics import make_struct_loader, max_int, min_int, write_struct
from .arguments import LaunchHistory

_load_history = make_struct_loader(LaunchHistory)
_MAX_CREDIT = 50_000_000  # also bounds the loss that one launch counts for, in case the process was suspended
_BACKOFF_FACTOR = 16  # time on one thread for each unit of time lost, which bounds the cost of trying threads again


@inline
def is_backing_off(history_address: int) -> bool:
    return history_address != 0 and _load_history(history_address).backoff_time > 0


@inline
def record_launch(history_address: int, elapsed_time: int, busy_time: int, thread_count: int) -> None:
    """Update a `LaunchHistory`. `busy_time` is the part of `elapsed_time` in which the calling thread did not wait."""
    history = _load_history(history_address)
    serial_time = busy_time * thread_count
    credit = history.credit
    backoff_time = max_int(0, history.backoff_time - elapsed_time)
    if thread_count > 1:
        if history.serial_time:  # preemption inflates `busy_time`, so the estimate may only grow gradually
            serial_time = min_int(serial_time, 2 * history.serial_time)
        credit = min_int(_MAX_CREDIT, credit + max_int(-_MAX_CREDIT, serial_time - elapsed_time))
        backoff_time = _BACKOFF_FACTOR * max_int(0, -credit)
    updated = LaunchHistory(serial_time=serial_time, credit=max_int(0, credit), backoff_time=backoff_time)
    write_struct(history_address, 0, updated)
