"""The instructions that read packed weights. Each thread completes its own copy of a template of arguments."""

from collections.abc import Callable

from ...ir import MAX_PROJECTIONS
from ..compiler.lowering import inline
from ..compiler.scalar_intrinsics import (
    call_address,
    copy_bytes,
    make_stack_allocator,
    make_struct_loader,
    min_int,
    read_f32,
    read_i64,
    write_i64,
    zero_bytes,
)
from ..matmul.arguments import DequantizeArguments, MatmulArguments, MatmulGroupArguments
from ..moe.arguments import ExpertSortArguments
from ..moe.kernel import sort_by_expert
from ..parallel.arguments import WorkerState
from ..parallel.synchronization import get_thread_index, get_thread_range, wait_at_barrier
from ..structs import get_field_offset, get_struct_format
from .addressing import check_index, load_call_state, resolve_address
from .packed_arguments import ExpertMatmulInstruction, LookupInstruction, MatmulInstruction

_load_matmul_instruction = make_struct_loader(MatmulInstruction)
_load_expert_instruction = make_struct_loader(ExpertMatmulInstruction)
_load_lookup_instruction = make_struct_loader(LookupInstruction)
_load_group = make_struct_loader(MatmulGroupArguments)
_load_matmul = make_struct_loader(MatmulArguments)
_GROUP_BYTES = get_struct_format(MatmulGroupArguments).size
_MATMUL_BYTES = get_struct_format(MatmulArguments).size
_DEQUANTIZE_BYTES = get_struct_format(DequantizeArguments).size
_WORKER_BYTES = get_struct_format(WorkerState).size
_X_OFFSET = get_field_offset(MatmulGroupArguments, "x")
_MATMULS_OFFSET = get_field_offset(MatmulGroupArguments, "matmuls")
_TOKEN_COUNT_OFFSET = get_field_offset(MatmulArguments, "token_count")
_OUT_OFFSET = get_field_offset(MatmulArguments, "out")
_LOOKUP_IDS_OFFSET = get_field_offset(DequantizeArguments, "ids")
_LOOKUP_OUT_OFFSET = get_field_offset(DequantizeArguments, "out")
_LOOKUP_SCRATCH_OFFSET = get_field_offset(DequantizeArguments, "scratch")
_THREAD_COUNT_OFFSET = get_field_offset(WorkerState, "thread_count")
_allocate_group = make_stack_allocator(_GROUP_BYTES + MAX_PROJECTIONS * _MATMUL_BYTES)
_allocate_lookup = make_stack_allocator(_DEQUANTIZE_BYTES + _WORKER_BYTES + 8)


@inline
def _copy_group(template: int, x: int, matmuls: int, group: int) -> None:
    copy_bytes(group, template, _GROUP_BYTES)
    write_i64(group + _X_OFFSET, x)
    write_i64(group + _MATMULS_OFFSET, matmuls)


def make_matmul_instruction() -> Callable[..., None]:
    def multiply_rows(arguments_address: int, worker: int, call: int) -> None:
        arguments = _load_matmul_instruction(arguments_address)
        template = _load_group(arguments.group)
        x = resolve_address(template.x, load_call_state(call), worker)
        group = _allocate_group()
        for first_row in range(0, arguments.row_count, arguments.chunk_rows):
            if first_row:
                wait_at_barrier(worker)
            _copy_group(arguments.group, x + first_row * template.x_stride, group + _GROUP_BYTES, group)
            for index in range(template.matmul_count):
                matmul = _load_matmul(template.matmuls, index)
                copy = group + _GROUP_BYTES + index * _MATMUL_BYTES
                copy_bytes(copy, template.matmuls + index * _MATMUL_BYTES, _MATMUL_BYTES)
                write_i64(copy + _TOKEN_COUNT_OFFSET, min_int(arguments.chunk_rows, arguments.row_count - first_row))
                write_i64(copy + _OUT_OFFSET, matmul.out + first_row * matmul.out_stride)
            call_address(arguments.matmul_kernel, group, worker)

    return multiply_rows


def make_expert_instruction() -> Callable[..., None]:
    def multiply_experts(arguments_address: int, worker: int, call: int) -> None:
        """Every thread sorts the tokens by expert itself, which takes less time than a barrier."""
        arguments = _load_expert_instruction(arguments_address)
        state = load_call_state(call)
        template = _load_group(arguments.group)
        routed_count = arguments.row_count * arguments.top_k
        expert_ids = arguments.scratch + get_thread_index(worker) * arguments.thread_bytes
        indices = resolve_address(arguments.expert_indices, state, worker)
        for row in range(arguments.row_count):
            for rank in range(arguments.top_k):
                expert = int(read_f32(indices + row * arguments.expert_indices_stride + 4 * rank))
                expert = check_index(expert, arguments.expert_count, call)
                write_i64(expert_ids + 8 * (row * arguments.top_k + rank), expert)
        group = _allocate_group()
        matmuls = expert_ids + 8 * (2 * routed_count + arguments.expert_count + 1)
        _copy_group(arguments.group, resolve_address(template.x, state, worker), matmuls, group)
        sort = ExpertSortArguments(
            expert_ids=expert_ids,
            token_count=routed_count,
            expert_count=arguments.expert_count,
            template_count=template.matmul_count,
            group=group,
            token_indices=expert_ids + 8 * routed_count,
        )
        sort_by_expert(sort, template.matmuls)
        call_address(arguments.matmul_kernel, group, worker)

    return multiply_experts


def make_lookup_instruction() -> Callable[..., None]:
    def look_up_rows(arguments_address: int, worker: int, call: int) -> None:
        arguments = _load_lookup_instruction(arguments_address)
        state = load_call_state(call)
        indices = resolve_address(arguments.indices, state, worker)
        lookup = _allocate_lookup()
        single_worker = lookup + _DEQUANTIZE_BYTES  # a team of one thread
        table_row = single_worker + _WORKER_BYTES
        copy_bytes(lookup, arguments.template, _DEQUANTIZE_BYTES)
        zero_bytes(single_worker, _WORKER_BYTES)
        write_i64(single_worker + _THREAD_COUNT_OFFSET, 1)
        write_i64(lookup + _LOOKUP_IDS_OFFSET, table_row)
        scratch = resolve_address(read_i64(lookup + _LOOKUP_SCRATCH_OFFSET), state, worker)
        write_i64(lookup + _LOOKUP_SCRATCH_OFFSET, scratch)
        out = read_i64(lookup + _LOOKUP_OUT_OFFSET)
        start, stop = get_thread_range(worker, arguments.row_count * arguments.index_count)
        for item in range(start, stop):
            row = item // arguments.index_count
            position = item % arguments.index_count
            index = int(read_f32(indices + row * arguments.indices_stride + 4 * position))
            write_i64(table_row, check_index(index, arguments.table_rows, call))
            write_i64(lookup + _LOOKUP_OUT_OFFSET, out + row * arguments.out_stride + position * arguments.row_bytes)
            call_address(arguments.dequantize_kernel, lookup, single_worker)

    return look_up_rows
