"""The int8 matmuls against integer arithmetic in torch, and the Hopper kernel's tilings against the reference."""

from unittest import mock

import pytest
import torch

from hf_lowbit.formats import Encoding, pack_weight, unpack_weight
from hf_lowbit.formats.dequantization import apply_input_transform, dequantize_in_stored_basis
from hf_lowbit.formats.packing import get_transform_views
from hf_lowbit.kernels import reference
from hf_lowbit.kernels.gpu import backend
from hf_lowbit.kernels.gpu.matmul import activation_quantization, cublas_gemm, gemm, hopper_gemm
from hf_lowbit.kernels.gpu.matmul.problem import MatmulProblem
from hf_lowbit.kernels.gpu.rowwise import Prologue
from hf_lowbit.kernels.gpu.specialization import specialize_layout
from tests.support.weights import ENCODINGS, EQUALIZED_LAYOUT_FIELDS, compute_relative_error, make_random_weight

pytestmark = pytest.mark.usefixtures("tensor_cores")
INT8_ENCODINGS = {
    **{name: ENCODINGS[name] for name in ("uniform1", "uniform2", "uniform3", "uniform4", "table2", "table4")},
    "blocks-of-16": Encoding(bits=4, block_size=16),
    "blocks-of-256": Encoding(bits=3, block_size=256),
    "per-row": Encoding(bits=4, block_size=-1, scale_type=None),
}


@pytest.fixture
def kernel(request, device, tensor_cores):
    """The module with the kernel that the test is parametrized by."""
    gpu = backend.get_device_properties(device)
    if not (gpu.is_hopper if request.param is hopper_gemm else gpu.has_int8_matmul):
        pytest.skip("this GPU does not run the kernel")
    return request.param


def parametrize_kernel(*modules):
    return pytest.mark.parametrize("kernel", modules, indirect=True, ids=lambda module: module.__name__.split(".")[-1])


def launch_in_int8(kernel, problem):
    return kernel.launch_matmul(problem) if kernel is cublas_gemm else kernel.launch_matmul(problem, torch.int8)


def make_problem(device, x, weights, **options):
    """The outputs are fp32, so that their rounding hides no error."""
    gpu = backend.get_device_properties(device)
    return MatmulProblem(
        x=x.to(device),
        spec=specialize_layout(weights[0].layout, gpu),
        gpu=gpu,
        weights=tuple(weight.data.to(device) for weight in weights),
        outputs=tuple(torch.full((len(x), weight.layout.rows), torch.nan, device=device) for weight in weights),
        **options,
    )


def multiply_in_int8(x, weight):
    layout = weight.layout
    encoding = layout.encoding
    unpacked = unpack_weight(*weight)
    max_value = 128 if encoding.table else 2 ** (encoding.bits - 1)
    step = max_value if encoding.scale_type else max_value / 128
    row_scale = unpacked.row_scale
    unpacked.row_scale = torch.ones_like(row_scale)
    values = (dequantize_in_stored_basis(layout, unpacked) / step).round()
    assert values.min() >= -128 and values.max() <= 127
    inputs = apply_input_transform(layout, x, *get_transform_views(*weight))
    token_scale = inputs.abs().amax(1, keepdim=True) / 127
    return ((inputs / token_scale).round().double() @ values.double().T) * token_scale * row_scale * step


@parametrize_kernel(cublas_gemm, hopper_gemm)
@pytest.mark.parametrize("encoding", INT8_ENCODINGS)
def test_int8_matmul_matches_integer_arithmetic(device, kernel, encoding):
    weight = make_random_weight(21, 300, INT8_ENCODINGS[encoding], **EQUALIZED_LAYOUT_FIELDS)
    magnitudes = torch.logspace(-20, 20, 17)[:, None]
    x = torch.randn(17, 300) * magnitudes
    problem = make_problem(device, x, [weight])
    launch_in_int8(kernel, problem)
    actual = problem.outputs[0].cpu() / magnitudes
    errors = sorted(map(compute_relative_error, actual, multiply_in_int8(x, weight) / magnitudes))
    assert errors[-3] < 1e-5 and errors[-1] < 3e-3  # in a rare token, an input near a tie rounds the other way
    assert compute_relative_error(actual, reference.linear(x, weight, None) / magnitudes) < 0.015


@parametrize_kernel(gemm)
def test_most_negative_scale_does_not_overflow(device, kernel):
    weight = make_random_weight(16, 64, **EQUALIZED_LAYOUT_FIELDS)
    unpacked = unpack_weight(*weight)
    unpacked.scales = torch.full_like(unpacked.scales, -128)
    weight = weight._replace(data=pack_weight(weight.layout, unpacked))
    x = torch.randn(2, 64)
    x[1] = 0
    problem = make_problem(device, x, [weight])
    launch_in_int8(kernel, problem)
    assert compute_relative_error(problem.outputs[0].cpu(), reference.linear(x, weight, None)) < 0.02
    assert not problem.outputs[0][1].any()


@parametrize_kernel(gemm, hopper_gemm)
def test_weights_share_an_input_only_if_their_transforms_are_equal(device, kernel):
    first, other, equal = (
        make_random_weight(rows, 2100, seed=rows, **EQUALIZED_LAYOUT_FIELDS) for rows in (20, 17, 33)
    )
    for weight in (other, equal):
        get_transform_views(*weight)[0].copy_(get_transform_views(*first)[0])
    get_transform_views(*other)[0][2099] *= 64
    x = torch.randn(3, 2100)
    problem = make_problem(device, x, [first, other, equal])
    assert activation_quantization.quantize_input(problem, "operand").source_indices.tolist() == [0, 1, 0]
    launch_in_int8(kernel, problem)
    for actual, weight in zip(problem.outputs, (first, other, equal), strict=True):
        assert compute_relative_error(actual.cpu(), multiply_in_int8(x, weight)) < 1e-3


@parametrize_kernel(cublas_gemm)
def test_chunks_of_several_weights_match_integer_arithmetic(device, kernel, monkeypatch):
    monkeypatch.setattr(cublas_gemm, "_CHUNK_ELEMENTS", 1)
    weights = [make_random_weight(rows, 64, seed=rows, **EQUALIZED_LAYOUT_FIELDS) for rows in (270, 1)]
    biases = [torch.randn(weight.layout.rows) for weight in weights]
    x = torch.randn(17, 64)
    problem = make_problem(device, x, weights, biases=tuple(bias.to(device) for bias in biases))
    kernel.launch_matmul(problem)
    for actual, weight, bias in zip(problem.outputs, weights, biases, strict=True):
        assert compute_relative_error(actual.cpu(), multiply_in_int8(x, weight) + bias) < 1e-5


@parametrize_kernel(hopper_gemm)
@pytest.mark.parametrize("encoding", ["uniform7", "table5", "gptq3", "blocks-of-16", "e4m3", "per-row"])
def test_bfloat16_operands_match_reference(device, kernel, encoding):
    weight = make_random_weight(21, 150, encoding)
    x = torch.randn(3, 150)
    problem = make_problem(device, x, [weight])
    kernel.launch_matmul(problem, torch.bfloat16)
    assert compute_relative_error(problem.outputs[0].cpu(), reference.linear(x, weight, None)) < 0.015


@parametrize_kernel(hopper_gemm)
@pytest.mark.parametrize("dtype", [torch.int8, torch.bfloat16])
@pytest.mark.parametrize(
    ("token_count", "column_count", "block_tokens", "lanes", "split_count"),
    [(21, 900, 32, 2, 1), (11, 900, 16, 4, 3), (70, 64, 8, 2, 1)],
)
def test_hopper_tilings_match_reference(
    device, kernel, dtype, token_count, column_count, block_tokens, lanes, split_count
):
    weight = make_random_weight(70, column_count, **EQUALIZED_LAYOUT_FIELDS)
    x = torch.randn(token_count, column_count)
    norm_weight = torch.randn(column_count)
    bias = torch.randn(70)
    residual = torch.randn(token_count, 70)
    prologue = Prologue(name="norm", operand=norm_weight.to(device), epsilon=0.1)
    problem = make_problem(
        device, x, [weight], prologue=prologue, biases=(bias.to(device),), residual=residual.to(device)
    )
    tiling = hopper_gemm.HopperTiling(
        block_rows=32 * lanes,
        block_tokens=block_tokens,
        lanes=lanes,
        stage_count=3,
        prefetch_steps=2,
        split_count=split_count,
    )
    kernel.launch_matmul(problem, dtype, tiling)
    expected = reference.linear(torch.rms_norm(x, (column_count,), norm_weight, 0.1), weight, bias) + residual
    assert compute_relative_error(problem.outputs[0].cpu(), expected) < 0.015


@pytest.mark.parametrize(
    ("encoding", "inputs", "dtype", "uses_int8"),
    [
        ("uniform4", "row", torch.bfloat16, True),
        ("table4", "row", torch.float16, True),
        ("uniform4", "row", torch.float32, False),
        ("uniform4", "block", torch.bfloat16, False),
        ("uniform5", "row", torch.bfloat16, False),
        ("fixed-zeros", "row", torch.bfloat16, False),
    ],
)
def test_int8_is_used_only_where_it_is_accurate(
    device, use_fused_gemm, monkeypatch, encoding, inputs, dtype, uses_int8
):
    if not backend.get_device_properties(device).has_int8_matmul:
        pytest.skip("needs int8 tensor cores")
    launch_matmul = mock.Mock()
    monkeypatch.setattr(backend, "_launch_matmul", launch_matmul)
    weight = make_random_weight(16, 64, encoding, inputs=inputs)
    backend.linear(torch.randn(64, 64).to(device, dtype), weight._replace(data=weight.data.to(device)), None)
    assert any(call.args[1] == torch.int8 for call in launch_matmul.call_args_list) == uses_int8
