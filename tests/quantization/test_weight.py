"""Quantization of one weight."""

import pytest
import torch

from hf_lowbit.formats import Encoding, unpack_weight
from hf_lowbit.formats.dequantization import apply_transposed_transform, dequantize_in_stored_basis
from hf_lowbit.formats.packing import write_rows
from hf_lowbit.formats.qtypes import QTYPES, find_qtype
from hf_lowbit.quantization import (
    FULL_RANK,
    FloatMatrix,
    HessianEstimate,
    compute_equalization,
    quantize_provisionally,
    quantize_weight,
)
from hf_lowbit.quantization import weight as weight_module
from hf_lowbit.quantization.rounding import round_rows
from tests.support.weights import compute_relative_error

IPEX_NAMES = """sym_int4 asym_int4 sym_int5 asym_int5 sym_int8 nf3 nf4 fp4 fp6 fp8_e4m3 fp8_e5m2 fp8 torch_fp8
torch_fp8_e4m3 torch_fp8_e5m2 woq_int4 sym_int4_rtn asym_int4_rtn sym_int8_rtn mixed_fp4 mixed_fp8 fp16 bf16"""
LLAMA_CPP_BITS = {
    "q2_k": 2.625, "q4_k": 4.5, "q5_k": 5.5, "q6_k": 6.5625, "fp6_k": 6.5625, "gguf_q4k_s": 4.5, "gguf_q4k_m": 4.8,
    "gguf_iq2_xxs": 2.0625, "gguf_iq2_xs": 2.3125, "gguf_iq1_s": 1.5625, "gguf_iq1_m": 1.75,
}  # fmt: skip


def dequantize_matrix(weight):
    unpacked = unpack_weight(*weight)
    return apply_transposed_transform(
        weight.layout, dequantize_in_stored_basis(weight.layout, unpacked), unpacked.column_scale, None
    )


def make_correlated_inputs(sample_count, column_count):
    """Return activations with outlier channels and 8 dominant principal components."""
    generator = torch.Generator().manual_seed(1)
    channel_scales = torch.randn(column_count, generator=generator).exp()
    components = torch.randn(8, column_count, generator=generator)
    return (torch.randn(sample_count, column_count) + torch.randn(sample_count, 8) @ components) * channel_scales


@pytest.fixture
def enable_torch_rounding(monkeypatch):
    """A function that replaces the CPU rounding kernel with the torch implementation that other devices use."""

    def round_with_torch(options, rows, data, first_row):
        write_rows(options.layout, data, first_row, round_rows(options, rows))

    return lambda: monkeypatch.setattr(weight_module, "write_rounded", round_with_torch)


def test_qtypes_are_the_ipex_llama_cpp_and_integer_names():
    integer_qtypes = {f"{prefix}_int{bits}" for prefix in ("sym", "asym") for bits in range(2, 9)}
    assert {*IPEX_NAMES.split(), *LLAMA_CPP_BITS, *integer_qtypes} == QTYPES.keys()


@pytest.mark.parametrize("qtype", LLAMA_CPP_BITS)
def test_preset_is_no_larger_than_the_llama_cpp_format(qtype):
    layout = quantize_weight(torch.randn(16, 4096), qtype).layout
    assert 8 * layout.tile_bytes / (16 * 4096) <= LLAMA_CPP_BITS[qtype]


@pytest.mark.parametrize("qtype", QTYPES)
def test_qtype_error_is_near_the_bound_for_its_bit_width(qtype, device):
    weight = torch.randn(40, 200, device=device)
    encoding = QTYPES[qtype].encoding
    mantissa_bits = {"e4m3": 3, "e5m2": 2, "fp16": 10, "bf16": 7}.get(encoding.codes)
    # For Gaussian values the error is at least 2**-bits. For floats it is about 0.21 times 2**-mantissa_bits.
    integer_bound = 2**-encoding.bits * (2.4 if encoding.block_size < 0 else 1.75)
    bound = 0.25 * 2**-mantissa_bits if mantissa_bits else integer_bound
    assert compute_relative_error(dequantize_matrix(quantize_weight(weight, qtype)), weight) < bound


def test_rtn_is_as_accurate_as_q4_0():
    gguf = pytest.importorskip("gguf")
    weight = torch.randn(64, 256)
    ggml_type = gguf.GGMLQuantizationType.Q4_0
    q4_0 = torch.from_numpy(gguf.dequantize(gguf.quantize(weight.numpy(), ggml_type), ggml_type))
    assert compute_relative_error(
        dequantize_matrix(quantize_weight(weight, balance=False)), weight
    ) < 1.01 * compute_relative_error(q4_0, weight)


@pytest.mark.parametrize("qtype", ["sym_int4", "asym_int3", "q4_k", "q2_k", "sym_int4_rtn", "gguf_iq2_xxs"])
@pytest.mark.parametrize("rank", [0, 16, FULL_RANK])
def test_cpu_rounding_kernel_matches_torch(qtype, rank, enable_torch_rounding):
    weight = torch.randn(70, 300)
    x = make_correlated_inputs(1500, 300)
    equalizations = [compute_equalization([FloatMatrix(values=weight)], HessianEstimate.from_samples(x), rank)]
    kernel_result = dequantize_matrix(quantize_weight(weight, qtype, balance=equalizations))
    enable_torch_rounding()
    torch_result = dequantize_matrix(quantize_weight(weight, qtype, balance=equalizations))
    kernel_error = compute_relative_error(x @ kernel_result.T, x @ weight.T)
    assert kernel_error == pytest.approx(compute_relative_error(x @ torch_result.T, x @ weight.T), rel=0.02)
    # A tie that the two resolve differently changes the rest of its row.
    assert torch.isclose(kernel_result, torch_result, atol=1e-4).float().mean() > 0.8


def test_equalization_and_error_compensation_each_lower_the_held_out_error(device):
    weight = torch.randn(128, 512).to(device)
    hessian = HessianEstimate.from_samples(make_correlated_inputs(4096, 512).to(device))
    held_out = make_correlated_inputs(512, 512).to(device)
    balance_options = [
        False,
        *([compute_equalization([FloatMatrix(values=weight)], hessian, rank)] for rank in (0, 16, FULL_RANK)),
    ]
    rtn_error, equalized_error, low_rank_error, full_rank_error = (
        compute_relative_error(
            held_out @ dequantize_matrix(quantize_weight(weight, balance=balance)).T, held_out @ weight.T
        )
        for balance in balance_options
    )
    assert equalized_error < 0.75 * rtn_error
    assert low_rank_error < 0.8 * equalized_error
    assert full_rank_error < low_rank_error


@pytest.mark.parametrize("shape", [(40, 100), (3, 40, 100)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_non_contiguous_weight_quantizes_to_the_same_bytes(shape, dtype):
    weight = torch.randn(shape).to(dtype)
    transposed = weight.mT.contiguous().mT
    assert torch.equal(quantize_weight(transposed).data, quantize_weight(weight).data)
    assert torch.equal(
        quantize_provisionally(transposed, Encoding(bits=4)).data, quantize_provisionally(weight, Encoding(bits=4)).data
    )


@pytest.mark.parametrize("use_torch", [False, True])
@pytest.mark.parametrize("qtype", ["sym_int4", "asym_int4", "nf4", "q2_k", "fp8_e4m3", "fp16"])
def test_extreme_weights_stay_finite_and_zeros_stay_zero(qtype, use_torch, enable_torch_rounding):
    if use_torch:
        enable_torch_rounding()
    weight = torch.randn(6, 130) * torch.tensor([0, 1e-40, 1e-7, 1, 1e6, 1e30])[:, None]
    weight[:, 5] = 0
    actual = dequantize_matrix(quantize_weight(weight, qtype))
    assert actual.isfinite().all()
    assert not actual[0].any()
    assert not actual[:, 5].any()
    assert all(compute_relative_error(actual[row], weight[row]) < 0.7 for row in range(2, 6))
    weight[3, 7] = torch.nan
    with pytest.raises(ValueError, match="NaN"):
        quantize_weight(weight, qtype)


def test_column_with_zero_calibration_input_stays_accurate():
    weight = torch.randn(64, 256)
    x = torch.randn(512, 256)
    x[:, ::4] = 0
    assert compute_relative_error(dequantize_matrix(quantize_weight(weight, samples=x))[:, ::4], weight[:, ::4]) < 0.2


def test_mixed_qtype_selects_the_encoding_with_lower_error():
    uniform_weight = torch.rand(32, 256) - 0.5
    heavy_tailed_weight = torch.randn(32, 256) ** 3
    assert quantize_weight(uniform_weight, "mixed_fp4", balance=False).layout.encoding.codes == "uniform"
    assert quantize_weight(heavy_tailed_weight, "mixed_fp4", balance=False).layout.encoding.codes == "table"


def test_block_size_overrides_the_qtype_default():
    assert find_qtype("sym_int4", -1).encoding == QTYPES["sym_int4_rtn"].encoding
    weight = torch.randn(32, 320)
    errors = [
        compute_relative_error(dequantize_matrix(quantize_weight(weight, find_qtype("NF4", block_size))), weight)
        for block_size in (16, 32, 128, -1)
    ]
    assert errors == sorted(errors)
