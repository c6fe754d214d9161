"""The matmul by a float weight, against float64."""

import pytest
import torch

from hf_lowbit.kernels.cpu import isa
from hf_lowbit.kernels.cpu.matmul.dense_arguments import DenseArguments
from hf_lowbit.kernels.cpu.native import load_kernel
from hf_lowbit.kernels.cpu.structs import DTYPES
from tests.support.instructions import InstructionRunner, copy_before_guard_page
from tests.support.isa import use_isa

SHAPES = [(1, 1), (16, 512), (600, 4), (530, 16), (37, 12), (150, 64), (33, 275), (5, 530)]


def multiply_dense(x, weight, thread_count=1, is_private=False):
    runner = InstructionRunner(thread_count, is_private)
    weight = copy_before_guard_page(weight)
    arguments = DenseArguments(
        **runner.add_inputs(x=x[None]),
        **runner.add_output(len(x), len(weight)),
        token_count=len(x),
        weight=weight.data_ptr(),
        row_count=weight.shape[0],
        column_count=weight.shape[1],
    )
    return runner.run_kernel(load_kernel("matmul.dense:make_dense_kernel", DTYPES[weight.dtype]), arguments)


@pytest.mark.parametrize("isa_name", isa.list_supported_isas())
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_dense_matmul_matches_float64(isa_name, dtype):
    torch.manual_seed(0)
    with use_isa(isa_name):
        for shape in SHAPES:
            weight = (torch.randn(shape) / shape[1] ** 0.5).to(dtype)
            for token_count, thread_count, is_private in [(1, 1, False), (3, 16, True), (24, 1, False), (41, 5, True)]:
                x = torch.randn(token_count, shape[1])
                actual = multiply_dense(x, weight, thread_count, is_private)
                torch.testing.assert_close(actual, (x.double() @ weight.double().T).float())


@pytest.mark.parametrize("token_count", [1, 20])
def test_nan_weight_affects_only_its_row(token_count):
    weight = torch.ones(20, 4)
    weight[7] = torch.nan
    x = torch.ones(token_count, 4)
    torch.testing.assert_close(multiply_dense(x, weight), x @ weight.T, equal_nan=True)
