"""Every Triton matmul against the reference."""

import subprocess
from unittest import mock

import pytest
import torch

from hf_lowbit.kernels import reference
from hf_lowbit.kernels.gpu import backend
from hf_lowbit.kernels.gpu.specialization import get_nvidia_properties
from tests.support.weights import ENCODINGS, EQUALIZED_LAYOUT_FIELDS, compute_relative_error, make_random_weight

# The interpreter truncates to bfloat16 where a GPU rounds, which doubles the error.
TOLERANCE = {torch.float32: 1e-5, torch.float16: 1e-2, torch.bfloat16: 1.5e-2}
TRANSFORMS = {
    "identity": {},
    "hadamard": EQUALIZED_LAYOUT_FIELDS,
    "permuted": {"permutation": 256, **EQUALIZED_LAYOUT_FIELDS},
}


def move_weight(weight, device):
    return weight._replace(data=weight.data.to(device))


def assert_close(actual, expected, dtype=torch.float32):
    assert (actual.shape, actual.dtype) == (expected.shape, dtype)
    assert compute_relative_error(actual.cpu(), expected) < TOLERANCE[dtype]


@pytest.mark.parametrize(
    ("gpu_family", "encoding"),
    [("hopper", name) for name in ENCODINGS]
    + [
        pytest.param(family, name, marks=[] if name in ("uniform4", "table5") else pytest.mark.slow)
        for family in ("ampere", "other")
        for name in ENCODINGS
    ],
)
def test_every_encoding_matches_reference_in_every_kernel(device, tensor_cores, encoding):
    weight = make_random_weight(21, 150, encoding)
    device_weight = move_weight(weight, device)
    x = torch.randn(33, 150).bfloat16()
    expected = reference.linear(x.float(), weight, None)
    assert_close(backend.dequantize(device_weight, torch.float32), reference.dequantize(weight, torch.float32))
    assert_close(backend.linear(x[:1].float().to(device), device_weight, None), expected[:1])
    for token_count in (3, 33):
        actual = backend.linear(x[:token_count].to(device), device_weight, None)
        assert_close(actual, expected[:token_count], torch.bfloat16)


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize(
    ("token_count", "dtype"),
    [(1, torch.bfloat16), (2, torch.float32), (9, torch.float32), (2, torch.float16), (35, torch.bfloat16)],
)
def test_input_transforms_match_reference(device, tensor_cores, use_fused_gemm, transform, token_count, dtype):
    weight = make_random_weight(35, 170, **TRANSFORMS[transform])
    x = torch.randn(token_count, 170).to(dtype)
    bias = torch.randn(35).to(dtype)
    actual = backend.linear(x.to(device), move_weight(weight, device), bias.to(device))
    assert_close(actual, reference.linear(x.float(), weight, bias.float()), dtype)


@pytest.mark.parametrize(("token_count", "dtype"), [(1, torch.float32), (3, torch.bfloat16)])
def test_shared_input_with_different_transforms_matches_reference(device, tensor_cores, token_count, dtype):
    specifications = [(70, "uniform4"), (1, "uniform4"), (16, "table3"), (33, "uniform4"), (17, "uniform4")]
    weights = [
        make_random_weight(rows, 1100, encoding, seed=rows, **EQUALIZED_LAYOUT_FIELDS)
        for rows, encoding in specifications
    ]
    biases = [torch.randn(rows).to(dtype) for rows, _ in specifications[:-1]]
    x = torch.randn(token_count, 1100).to(dtype)
    device_weights = [move_weight(weight, device) for weight in weights]
    actual = backend.linear_many(x.to(device), device_weights, [*(bias.to(device) for bias in biases), None])
    for y, expected in zip(actual, reference.linear_many(x.float(), weights, [*biases, None]), strict=True):
        assert_close(y, expected, dtype)


@pytest.mark.parametrize(("token_count", "columns"), [(9, 2200), (17, 64), (32, 128), (70, 300), (259, 64)])
def test_every_tile_size_matches_reference(device, tensor_cores, use_fused_gemm, token_count, columns):
    weight = make_random_weight(16, columns)
    x = torch.randn(token_count, columns).bfloat16()
    actual = backend.linear(x.to(device), move_weight(weight, device), None)
    assert_close(actual, reference.linear(x.float(), weight, None), torch.bfloat16)


@pytest.mark.parametrize("token_count", [1, 35])
def test_unaligned_weight_matches_reference(device, tensor_cores, use_fused_gemm, token_count):
    weight = make_random_weight(16, 64, **EQUALIZED_LAYOUT_FIELDS)
    x = torch.randn(token_count, 64).bfloat16()
    shifted = torch.nn.functional.pad(weight.data.flatten().to(device), (4, 0))[4:].view(weight.data.shape)
    actual = backend.linear(x.to(device), weight._replace(data=shifted), None)
    assert_close(actual, reference.linear(x.float(), weight, None), torch.bfloat16)


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("token_count", [3, 35])
@pytest.mark.parametrize("value", [float("nan"), float("inf")])
def test_non_finite_input_affects_only_its_token(device, tensor_cores, use_fused_gemm, token_count, value):
    x = torch.randn(token_count, 150).bfloat16()
    x[-1, -1] = value
    y = backend.linear(x.to(device), move_weight(make_random_weight(16, 150, **EQUALIZED_LAYOUT_FIELDS), device), None)
    assert y[:-1].isfinite().all() and not y[-1].isfinite().any()


def test_large_inputs_do_not_overflow(device, tensor_cores):
    weight = make_random_weight(16, 64, **EQUALIZED_LAYOUT_FIELDS)
    x = torch.full((2, 64), 2e4).half()  # rotated, these exceed fp16
    weight.data.view(-1)[weight.layout.tiles_offset :][:64].view(torch.float32).mul_(1e-2)
    for inputs in (x[:1], x, x.bfloat16() * 1e5):
        actual = backend.linear(inputs.to(device), move_weight(weight, device), None)
        assert_close(actual, reference.linear(inputs.float(), weight, None), inputs.dtype)


@pytest.mark.parametrize(("token_count", "dtype"), [(5, torch.float32), (30, torch.float32), (30, torch.bfloat16)])
def test_expert_matmul_matches_reference(device, tensor_cores, use_fused_gemm, token_count, dtype):
    weight = make_random_weight(19, 100, experts=4, permutation=128, **EQUALIZED_LAYOUT_FIELDS)
    x = torch.randn(token_count, 100).to(dtype)
    experts = torch.tensor([3, -1, 0, 4, 1, *[3] * 18, *[0] * 7])[:token_count]  # none for expert 2, two blocks for 3
    actual = backend.expert_linear(x.to(device), move_weight(weight, device), experts.to(device))
    assert_close(actual, reference.expert_linear(x.float(), weight, experts), dtype)
    assert not actual[[1, 3]].any()


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_lookup_matches_reference(device, transform):
    weight = make_random_weight(40, 170, **TRANSFORMS[transform])
    ids = torch.randint(40, (19,))
    actual = backend.lookup(ids.to(device), move_weight(weight, device), torch.float32)
    assert_close(actual, reference.lookup(ids, weight, torch.float32))


@pytest.mark.skipif(torch.cuda.is_available(), reason="a failed assertion would end the CUDA context")
def test_lookup_raises_for_an_id_out_of_range():
    with pytest.raises(RuntimeError, match="out of range"):
        backend.lookup(torch.tensor([40]), make_random_weight(40, 64), torch.float32)


def test_long_input_in_bfloat16_matches_reference(device, tensor_cores):
    weight = make_random_weight(35, 170, "uniform6", **EQUALIZED_LAYOUT_FIELDS)
    x = torch.randn(backend.MAX_GEMM_TOKENS + 1, 170).bfloat16()
    actual = backend.linear(x.to(device), move_weight(weight, device), None)
    assert_close(actual, reference.linear(x.float(), weight, None), torch.bfloat16)


def test_chunked_matmul_and_gradient_match_reference(device, monkeypatch):
    monkeypatch.setattr(backend, "_CHUNK_ELEMENTS", 1)
    weight = make_random_weight(270, 60, **EQUALIZED_LAYOUT_FIELDS)
    x = torch.randn(9, 60)
    bias = torch.randn(270)
    grad = torch.randn(9, 270)
    device_weight = move_weight(weight, device)
    assert_close(backend.linear(x.to(device), device_weight, bias.to(device)), reference.linear(x, weight, bias))
    assert_close(backend.input_gradient(grad.to(device), device_weight), reference.input_gradient(grad, weight))


def test_self_test_detects_wrong_matmul(device, tensor_cores, use_fused_gemm, monkeypatch):
    backend.self_test(device)
    monkeypatch.setattr(backend.gemv, "launch_matmul", lambda problem: problem.outputs[0].zero_())
    with pytest.raises(RuntimeError, match="wrong results"):
        backend.self_test(device)


@pytest.mark.parametrize(
    ("major_version", "error", "remedy"),
    [
        (9, RuntimeError("Failed to find C compiler. Please specify via CC"), "Install a C compiler"),
        (9, subprocess.CalledProcessError(returncode=1, cmd=["gcc", "launcher.c"]), "Python's headers"),
        (7, RuntimeError("PassManager::run failed"), "compute capability 8.0 and newer"),
    ],
)
def test_self_test_names_the_remedy(device, monkeypatch, major_version, error, remedy):
    monkeypatch.setattr(backend, "get_device_properties", lambda device: get_nvidia_properties(major_version, 2))
    monkeypatch.setattr(backend.gemv, "launch_kernel", mock.Mock(side_effect=error))
    with pytest.raises(RuntimeError, match=remedy):
        backend.self_test(device)
