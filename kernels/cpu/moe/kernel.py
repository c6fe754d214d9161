"""Sorts tokens by expert."""

from collections.abc import Callable

from hf_lowbit.kernels.cpu.structs import FP32, get_field_offset, get_struct_format

from ..compiler.lowering import subroutine
from ..compiler.scalar_intrinsics import (
    make_struct_loader,
    read_i64,
    write_i64,
    write_struct,
    zero_bytes,
)
from ..matmul.arguments import MatmulArguments, MatmulGroupArguments
from .arguments import ExpertSortArguments

_load_sort = make_struct_loader(ExpertSortArguments)
_load_group = make_struct_loader(MatmulGroupArguments)
_load_matmul = make_struct_loader(MatmulArguments)
_MATMUL_COUNT_OFFSET = get_field_offset(MatmulGroupArguments, "matmul_count")
_SORT_BYTES = get_struct_format(ExpertSortArguments).size


@subroutine
def sort_by_expert(arguments: ExpertSortArguments, templates: int) -> None:
    """Counting-sort the tokens, and write the matmuls of each active expert. Ids out of range are skipped."""
    counters = arguments.token_indices + 8 * arguments.token_count
    zero_bytes(counters, 8 * (arguments.expert_count + 1))
    for token in range(arguments.token_count):
        expert = read_i64(arguments.expert_ids + 8 * token)
        if 0 <= expert < arguments.expert_count:
            write_i64(counters + 8 * expert, read_i64(counters + 8 * expert) + 1)
    start = 0
    matmul_count = 0
    matmuls = _load_group(arguments.group).matmuls
    for expert in range(arguments.expert_count):
        token_count = read_i64(counters + 8 * expert)
        write_i64(counters + 8 * expert, start)
        for index in range(arguments.template_count if token_count else 0):
            template = _load_matmul(templates, index)
            weight = template.weight + expert * template.expert_bytes
            token_indices = arguments.token_indices + 8 * start
            write_struct(
                matmuls,
                matmul_count,
                MatmulArguments(
                    descriptor=template.descriptor,
                    weight=weight,
                    token_count=token_count,
                    out=template.out,
                    out_stride=template.out_stride,
                    out_dtype=template.out_dtype,
                    bias=0,
                    bias_dtype=FP32,
                    epilogue=template.epilogue,
                    expert_bytes=0,
                    token_indices=token_indices,
                ),
            )
            matmul_count += 1
        start += token_count
    write_i64(arguments.group + _MATMUL_COUNT_OFFSET, matmul_count)
    for token in range(arguments.token_count):
        expert = read_i64(arguments.expert_ids + 8 * token)
        if 0 <= expert < arguments.expert_count:
            position = read_i64(counters + 8 * expert)
            write_i64(arguments.token_indices + 8 * position, token)
            write_i64(counters + 8 * expert, position + 1)


def make_sort_kernel() -> Callable[..., None]:
    def sort_tokens(arguments_address: int, worker: int) -> None:
        sort_by_expert(_load_sort(arguments_address), arguments_address + _SORT_BYTES)

    return sort_tokens
