"""Runs a list of `RowOperation`s on each token. Intermediate rows stay in the thread's L1 cache.

Each operation is a small kernel of its own, so a new model compiles nothing but the operations that none used before.
"""

import inspect
import math
from collections.abc import Callable
from typing import Any

from ..compiler.lowering import inline
from ..compiler.scalar_intrinsics import (
    call_address,
    make_struct_loader,
    read_f32,
    read_i32,
    read_i64,
    read_u8,
    write_f32,
)
from ..compiler.vector_intrinsics import (
    broadcast,
    get_item_size,
    get_lane_indices,
    load,
    load_as,
    maximum,
    reduce_max,
    reduce_sum,
    store,
    store_as,
    where,
)
from ..parallel.synchronization import get_thread_range
from ..program.addressing import check_index, load_call_state, resolve_address
from ..structs import BOOL, FP32, INT32, INT64, get_struct_format
from .arguments import RowOperation, RowwiseArguments
from .functions import FUNCTIONS
from .norm import load_normalized_row

_load_arguments = make_struct_loader(RowwiseArguments)
_load_operation = make_struct_loader(RowOperation)
_OPERATION_BYTES = get_struct_format(RowOperation).size


def make_rowwise_kernel() -> Callable[..., None]:
    def run_operations(arguments_address: int, worker: int, call: int) -> None:
        arguments = _load_arguments(arguments_address)
        private_offset = resolve_address(1, load_call_state(call), worker) - 1
        start, stop = get_thread_range(worker, arguments.row_count)
        if arguments.is_private:
            start = 0
            stop = arguments.row_count
        for row in range(start, stop):
            for index in range(arguments.operation_count):
                operation = arguments.operations + index * _OPERATION_BYTES
                call_address(read_i64(operation), operation, row, private_offset, call)

    return run_operations


@inline
def _locate_row(address: int, stride: int, row: int, private_offset: int) -> int:
    return address + (address & 1) * private_offset + row * stride


@inline
def _load_operand(address: int, step: int, column: int) -> Any:
    return load(address + 4 * column) if step else broadcast(read_f32(address))


def make_elementwise_kernel(name: str) -> Callable[..., None]:
    function = inline(FUNCTIONS[name])
    operand_count = len(inspect.signature(FUNCTIONS[name]).parameters)

    def evaluate_unary(operation: RowOperation, x: int, y: int, z: int, column: int) -> Any:
        return function(_load_operand(x, operation.x_step, column))

    def evaluate_binary(operation: RowOperation, x: int, y: int, z: int, column: int) -> Any:
        return function(_load_operand(x, operation.x_step, column), _load_operand(y, operation.y_step, column))

    def evaluate_ternary(operation: RowOperation, x: int, y: int, z: int, column: int) -> Any:
        return function(
            _load_operand(x, operation.x_step, column),
            _load_operand(y, operation.y_step, column),
            _load_operand(z, operation.z_step, column),
        )

    evaluate = inline((evaluate_unary, evaluate_binary, evaluate_ternary)[operand_count - 1])

    def apply_function(address: int, row: int, private_offset: int, call: int) -> None:
        operation = _load_operation(address)
        out = _locate_row(operation.out, operation.out_stride, row, private_offset)
        x = _locate_row(operation.x, operation.x_stride, row, private_offset)
        y = _locate_row(operation.y, operation.y_stride, row, private_offset)
        z = _locate_row(operation.z, operation.z_stride, row, private_offset)
        for _ in range(operation.run_count):
            for column in range(0, operation.run_length, 16):
                store_as(FP32, out + 4 * column, operation.run_length - column, evaluate(operation, x, y, z, column))
            out += operation.out_run_stride
            x += operation.x_run_stride
            y += operation.y_run_stride
            z += operation.z_run_stride

    return apply_function


def make_load_kernel(dtype: int) -> Callable[..., None]:
    """`out = x[:run_length]`, where `x` is a tensor of `dtype`, past whose end nothing is read."""

    def load_floats(address: int, row: int, private_offset: int, call: int) -> None:
        operation = _load_operation(address)
        out = _locate_row(operation.out, operation.out_stride, row, private_offset)
        x = operation.x + row * operation.x_stride
        for column in range(0, operation.run_length, 16):
            store(out + 4 * column, load_as(dtype, x + get_item_size(dtype) * column, operation.run_length - column))

    def load_integers(address: int, row: int, private_offset: int, call: int) -> None:
        operation = _load_operation(address)
        out = _locate_row(operation.out, operation.out_stride, row, private_offset)
        x = operation.x + row * operation.x_stride
        for i in range(operation.run_length):
            value = read_i64(x + 8 * i) if dtype == INT64 else read_i32(x + 4 * i) if dtype == INT32 else read_u8(x + i)
            write_f32(out + 4 * i, value)

    return load_integers if dtype in (BOOL, INT32, INT64) else load_floats


def make_store_kernel(dtype: int) -> Callable[..., None]:
    """`out = x[:run_length]`, where `out` is a tensor of `dtype`. If `size` is not 0, only the first thread stores."""

    def store_floats(address: int, row: int, private_offset: int, call: int) -> None:
        operation = _load_operation(address)
        out = operation.out + row * operation.out_stride
        x = _locate_row(operation.x, operation.x_stride, row, private_offset)
        for column in range(0, 0 if operation.size and private_offset > 0 else operation.run_length, 16):
            store_as(dtype, out + get_item_size(dtype) * column, operation.run_length - column, load(x + 4 * column))

    return store_floats


def make_move_kernel() -> Callable[..., None]:
    """`out[i] = x[j]` for each of the `run_length` int32 pairs (i, j) at `table`."""

    def move_features(address: int, row: int, private_offset: int, call: int) -> None:
        operation = _load_operation(address)
        out = _locate_row(operation.out, operation.out_stride, row, private_offset)
        x = _locate_row(operation.x, operation.x_stride, row, private_offset)
        for pair in range(operation.table, operation.table + 8 * operation.run_length, 8):
            write_f32(out + 4 * read_i32(pair), read_f32(x + 4 * read_i32(pair + 4)))

    return move_features


def make_reduce_kernel(name: str) -> Callable[..., None]:
    is_sum = name == "sum"
    identity = 0.0 if is_sum else -math.inf

    def reduce_runs(address: int, row: int, private_offset: int, call: int) -> None:
        operation = _load_operation(address)
        out = _locate_row(operation.out, operation.out_stride, row, private_offset)
        x = _locate_row(operation.x, operation.x_stride, row, private_offset)
        for run in range(operation.run_count):
            total = broadcast(identity)
            for column in range(0, operation.run_length, 16):
                value = where(get_lane_indices() < operation.run_length - column, load(x + 4 * column), identity)
                total = total + value if is_sum else where(value == value, maximum(value, total), value)
            write_f32(out + 4 * run, reduce_sum(total) if is_sum else reduce_max(total))
            x += operation.x_run_stride

    return reduce_runs


def make_norm_kernel() -> Callable[..., None]:
    """`table` is the address of the `NormArguments`. A run may overwrite the padding of the row's last vector."""

    def normalize_runs(address: int, row: int, private_offset: int, call: int) -> None:
        operation = _load_operation(address)
        out = _locate_row(operation.out, operation.out_stride, row, private_offset)
        x = _locate_row(operation.x, operation.x_stride, row, private_offset)
        for run in range(operation.run_count):
            load_normalized_row(
                x + run * operation.x_run_stride,
                FP32,
                operation.run_length,
                operation.table,
                out + run * operation.out_run_stride,
            )

    return normalize_runs


def make_top_k_kernel() -> Callable[..., None]:
    """Write the `size` largest features of each run of `x` to `out`, and their indices to `y`. NaN is the largest."""

    def select_top_k(address: int, row: int, private_offset: int, call: int) -> None:
        operation = _load_operation(address)
        out = _locate_row(operation.out, operation.out_stride, row, private_offset)
        x = _locate_row(operation.x, operation.x_stride, row, private_offset)
        indices = _locate_row(operation.y, operation.y_stride, row, private_offset)
        for _ in range(operation.run_count):
            for index in range(operation.run_length):  # an insertion sort into the first `size` positions
                value = read_f32(x + 4 * index)
                rank = index if index < operation.size else operation.size
                while rank > 0 and not value <= read_f32(out + 4 * rank - 4):
                    if rank < operation.size:
                        write_f32(out + 4 * rank, read_f32(out + 4 * rank - 4))
                        write_f32(indices + 4 * rank, read_f32(indices + 4 * rank - 4))
                    rank -= 1
                if rank < operation.size:
                    write_f32(out + 4 * rank, value)
                    write_f32(indices + 4 * rank, index)
            x += operation.x_run_stride
            out += 4 * operation.size
            indices += 4 * operation.size

    return select_top_k


def make_index_kernel(is_scatter: bool) -> Callable[..., None]:
    """`out[y[i]] = x[i]` if `is_scatter`, else `out[i] = x[y[i]]`. The indices must be below `size`."""

    def move_by_index(address: int, row: int, private_offset: int, call: int) -> None:
        operation = _load_operation(address)
        out = _locate_row(operation.out, operation.out_stride, row, private_offset)
        x = _locate_row(operation.x, operation.x_stride, row, private_offset)
        indices = _locate_row(operation.y, operation.y_stride, row, private_offset)
        for i in range(operation.run_length):
            index = check_index(int(read_f32(indices + 4 * i)), operation.size, call)
            write_f32(out + 4 * (index if is_scatter else i), read_f32(x + 4 * (i if is_scatter else index)))

    return move_by_index


def make_dense_lookup_kernel(dtype: int) -> Callable[..., None]:
    """Run r of `out` is row `x[r]` of the `size` rows of `dtype` at `table`."""

    def look_up_rows(address: int, row: int, private_offset: int, call: int) -> None:
        operation = _load_operation(address)
        out = _locate_row(operation.out, operation.out_stride, row, private_offset)
        indices = _locate_row(operation.x, operation.x_stride, row, private_offset)
        item_size = get_item_size(dtype)
        for run in range(operation.run_count):
            index = check_index(int(read_f32(indices + 4 * run)), operation.size, call)
            source = operation.table + index * operation.run_length * item_size
            for column in range(0, operation.run_length, 16):
                count = operation.run_length - column
                store_as(FP32, out + 4 * column, count, load_as(dtype, source + item_size * column, count))
            out += operation.out_run_stride

    return look_up_rows
