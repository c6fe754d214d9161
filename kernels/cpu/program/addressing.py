"""Reads the `CallState`, and resolves thread-private addresses, inside kernels."""

from hf_lowbit.kernels.cpu.structs import get_field_offset

from ..compiler.lowering import inline
from ..compiler.scalar_intrinsics import make_struct_loader, write_i64
from ..parallel.synchronization import get_thread_index
from .call_state import CallState

load_call_state = make_struct_loader(CallState)
_INDEX_ERROR_OFFSET = get_field_offset(CallState, "has_index_error")


@inline
def resolve_address(address: int, call: CallState, worker: int) -> int:
    return address + (address & 1) * (get_thread_index(worker) * call.private_stride - 1)


@inline
def check_index(index: int, size: int, call_address: int) -> int:
    """Return `index` if it is in `range(size)`. Otherwise flag the error, and return 0."""
    if 0 <= index < size:
        return index
    write_i64(call_address + _INDEX_ERROR_OFFSET, 1)
    return 0
