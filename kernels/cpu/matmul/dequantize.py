"""Dequantizes rows of a packed weight, for embedding lookups and for whole weights."""

from collections.abc import Callable

from hf_lowbit.formats import HADAMARD_SIZE, TILE

from ..compiler.lowering import inline
from ..compiler.scalar_intrinsics import (
    call_address,
    make_stack_allocator,
    make_struct_loader,
    read_f32,
    read_i32,
    read_i64,
    write_f32,
    zero_bytes,
)
from ..compiler.vector_intrinsics import apply_hadamard, get_item_size, load, load_bf16, store, store_as
from ..parallel.synchronization import get_thread_index, get_thread_range
from .activation_quantization import load_permutation
from .arguments import DequantizeArguments, WeightDescriptor

_load_arguments = make_struct_loader(DequantizeArguments)
_load_descriptor = make_struct_loader(WeightDescriptor)
_allocate_indices = make_stack_allocator(64)


@inline
def _undo_transform(descriptor: WeightDescriptor, weight: int, row: int, scratch_row: int) -> int:
    """Undo the input transform of `row`, in place or into `scratch_row`, and return the result's address."""
    padded_columns = HADAMARD_SIZE * descriptor.group_count
    for column in range(0, padded_columns if descriptor.rotation else 0, HADAMARD_SIZE):
        apply_hadamard(row + 4 * column)
    for column in range(0, padded_columns if descriptor.has_column_scale else 0, 16):
        store(row + 4 * column, load(row + 4 * column) * load_bf16(weight + 2 * column))
    if descriptor.permutation_offset < 0:
        return row
    zero_bytes(scratch_row, 4 * descriptor.column_count)
    indices = _allocate_indices()
    for column in range(0, padded_columns, 16):
        store(indices, load_permutation(descriptor, weight, column))
        for lane in range(16):  # index -1 writes to the padding before `scratch_row`
            write_f32(scratch_row + 4 * read_i32(indices + 4 * lane), read_f32(row + 4 * (column + lane)))
    return scratch_row


def make_dequantize_kernel() -> Callable[..., None]:
    def dequantize_rows(arguments_address: int, worker: int) -> None:
        arguments = _load_arguments(arguments_address)
        descriptor = _load_descriptor(arguments.descriptor)
        tile = arguments.scratch + get_thread_index(worker) * arguments.thread_bytes
        stride = 4 * HADAMARD_SIZE * descriptor.group_count + 64
        item_size = get_item_size(arguments.out_dtype)
        start, stop = get_thread_range(worker, arguments.row_count)
        for output_row in range(start, stop):
            weight_row = read_i64(arguments.ids + 8 * output_row) if arguments.ids else arguments.first_row + output_row
            if arguments.ids or output_row == start or weight_row % TILE == 0:
                call_address(
                    arguments.kernel,
                    arguments.descriptor,
                    arguments.weight + descriptor.tiles_offset + weight_row // TILE * descriptor.tile_bytes,
                    tile,
                    stride,
                )
            row = _undo_transform(
                descriptor, arguments.weight, tile + weight_row % TILE * stride, tile + TILE * stride + 64
            )
            for column in range(0, descriptor.column_count, 16):
                store_as(
                    arguments.out_dtype,
                    arguments.out + (output_row * descriptor.column_count + column) * item_size,
                    descriptor.column_count - column,
                    load(row + 4 * column),
                )

    return dequantize_rows
