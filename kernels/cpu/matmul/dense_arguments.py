"""The argument struct of the matmul by a float weight."""

from typing import NamedTuple


class DenseArguments(NamedTuple):
    """`out = x @ weight.T`. `x` and `out` are fp32 rows, with strides in bytes."""

    x: int
    x_stride: int
    out: int
    out_stride: int
    token_count: int
    weight: int  # contiguous [row_count, column_count]
    row_count: int
    column_count: int
