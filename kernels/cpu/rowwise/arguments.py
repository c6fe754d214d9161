"""The argument structs of the row-wise kernels."""

from typing import NamedTuple

from ..structs import FP32


class NormArguments(NamedTuple):
    """The fields of `ir.NormParameters`. An absent tensor has the address 0."""

    epsilon: float
    is_centered: int
    weight: int
    dtype: int
    offset: float
    bias: int = 0
    bias_dtype: int = FP32


class RowOperation(NamedTuple):
    """One pass over a token's features, as `run_count` runs of `run_length`.

    Feature i of run r of operand x in row t is at `x + t * x_stride + r * x_run_stride + i * x_step`, in bytes. A step
    is 4, or 0 to broadcast. `table` and `size` are specific to the kernel.
    """

    kernel: int  # called as kernel(address of this struct, row, private offset, address of the `CallState`)
    run_count: int
    run_length: int
    out: int
    out_stride: int
    out_run_stride: int
    x: int
    x_stride: int
    x_run_stride: int = 0
    x_step: int = 4
    y: int = 0
    y_stride: int = 0
    y_run_stride: int = 0
    y_step: int = 4
    z: int = 0
    z_stride: int = 0
    z_run_stride: int = 0
    z_step: int = 4
    table: int = 0
    size: int = 0


class RowwiseArguments(NamedTuple):
    operations: int
    operation_count: int
    row_count: int
    is_private: int  # every thread computes every row, into its private memory, so that no barrier is needed
