"""The argument structs of the instructions that read packed weights."""

from typing import NamedTuple


class MatmulInstruction(NamedTuple):
    """Runs the template `group` on `row_count` rows, at most `chunk_rows` at a time."""

    matmul_kernel: int
    group: int  # address of a `MatmulGroupArguments`, whose `x` may be private
    row_count: int
    chunk_rows: int


class ExpertMatmulInstruction(NamedTuple):
    """Runs the template `group` with the `top_k` experts of each of `row_count` rows."""

    matmul_kernel: int
    group: int
    row_count: int
    expert_indices: int
    expert_indices_stride: int
    top_k: int
    expert_count: int
    scratch: int  # for each thread: two int64 for each routed row, the counters, and the matmuls of all experts
    thread_bytes: int


class LookupInstruction(NamedTuple):
    dequantize_kernel: int
    template: int  # address of a `DequantizeArguments`, whose `scratch` is private
    row_count: int
    indices: int
    indices_stride: int
    index_count: int  # in each row
    table_rows: int
    out_stride: int
    row_bytes: int  # of one row of the table, in the output
