"""The CPU matmul kernels against the reference, on every instruction set that this machine supports."""

import pytest
import torch

from hf_lowbit.formats import BlockedWeight, Layout, pack_weight
from hf_lowbit.kernels import reference
from hf_lowbit.kernels.cpu import backend, isa
from tests.support.isa import use_isa
from tests.support.weights import (
    ENCODINGS,
    EQUALIZED_LAYOUT_FIELDS,
    compute_relative_error,
    make_random_unpacked_weight,
    make_random_weight,
)

BEST_ISA, *OTHER_ISAS = isa.list_supported_isas()
MODES = {"row": EQUALIZED_LAYOUT_FIELDS, "block": {"permutation": 256}, "float": {"inputs": "float"}}
# Together these cases use every operation of an instruction set.
SAMPLE = [("uniform4", "row"), ("table5", "row"), ("gptq4", "block"), ("uniform7", "row"), ("fp16", "float")]
CASES = (
    [(BEST_ISA, encoding, "row") for encoding in ENCODINGS]
    + [(BEST_ISA, encoding, "block") for encoding in ("uniform4", "gptq4", "gptq3", "blocks-of-16", "per-row")]
    + [(BEST_ISA, encoding, "float") for encoding in ("uniform8", "table4", "fixed-zeros")]
    + [(isa_name, *case) for isa_name in OTHER_ISAS for case in SAMPLE]
)


def make_integer_inputs(token_count, columns):
    """Inputs that int8 represents exactly, per token or per block, so that only float rounding error remains."""
    x = torch.randint(-127, 128, (token_count, columns)).float()
    x[:, ::16] = 127
    return x


@pytest.mark.parametrize(("isa_name", "encoding", "mode"), CASES)
def test_matmul_matches_reference(isa_name, encoding, mode):
    with use_isa(isa_name):
        weight = make_random_weight(75, 200, encoding, **MODES[mode])
        bias = torch.randn(75)
        x = torch.randn(41, 200)
        batched = backend.linear(x, weight, bias)
        is_exact = mode == "float" or weight.layout.encoding.is_float
        assert compute_relative_error(batched, reference.linear(x, weight, bias)) < (1e-5 if is_exact else 0.015)
        for token_count in (1, 2, 3, 5, 9):
            torch.testing.assert_close(
                backend.linear(x[:token_count], weight, bias), batched[:token_count], rtol=0, atol=1e-4 * is_exact
            )

        weight = make_random_weight(75, 200, encoding, inputs=mode)
        x = make_integer_inputs(31, 200)
        assert compute_relative_error(backend.linear(x, weight, None), reference.linear(x, weight, None)) < 1e-5


@pytest.mark.parametrize("isa_name", isa.list_supported_isas())
@pytest.mark.parametrize("encoding", ["uniform4", "uniform7", "table5"])
@pytest.mark.parametrize("sign", [1, -1])
def test_extreme_values_do_not_saturate(isa_name, encoding, sign):
    layout = Layout(32, 256, ENCODINGS[encoding], inputs="row")
    parts = make_random_unpacked_weight(layout)
    parts.codes[::2] = (1 << layout.encoding.bits) - 1
    parts.codes[1::2] = 0
    weight = BlockedWeight(layout=layout, data=pack_weight(layout, parts))
    x = torch.full((25, 256), float(sign))
    with use_isa(isa_name):
        assert compute_relative_error(backend.linear(x, weight, None), reference.linear(x, weight, None)) < 1e-5


@pytest.mark.parametrize("isa_name", isa.list_supported_isas())
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_equals_fp32_rounded_once(isa_name, dtype):
    weight = make_random_weight(37, 100, **EQUALIZED_LAYOUT_FIELDS)
    bias = torch.randn(37).to(dtype)
    x = (torch.randn(30, 100) * torch.logspace(-7, 4, 30)[:, None]).to(dtype)
    with use_isa(isa_name):
        for bias_values in (bias, torch.zeros_like(bias)):
            expected = backend.linear(x.float(), weight, bias_values.float()).to(dtype)
            assert torch.equal(backend.linear(x, weight, bias_values), expected)


def test_random_shapes_match_reference():
    for seed in range(60):
        token_count, rows, columns = (
            int(torch.randint(1, limit, ())) for limit in (600 if seed % 10 == 0 else 40, 150, 400)
        )
        weight = make_random_weight(rows, columns, seed=seed, inputs="row")
        x = make_integer_inputs(token_count, columns)
        assert compute_relative_error(backend.linear(x, weight, None), reference.linear(x, weight, None)) < 1e-5


@pytest.mark.parametrize("token_count", [1, 2, 30])
def test_grouped_matmuls_equal_separate_matmuls(token_count):
    first = make_random_weight(40, 130, **EQUALIZED_LAYOUT_FIELDS)
    other = make_random_weight(20, 130, seed=1, **EQUALIZED_LAYOUT_FIELDS)
    weights = [first, first.select_rows(range(3, 30)), other, make_random_weight(17, 130, "e4m3")]
    x = torch.randn(token_count, 130)
    biases = [None, torch.randn(27), None, None]
    for merged, weight, bias in zip(backend.linear_many(x, weights, biases), weights, biases, strict=True):
        assert torch.equal(merged, backend.linear(x, weight, bias))


@pytest.mark.parametrize("token_count", [1, 3, 8, 700])
def test_expert_matmul_matches_reference(token_count):
    weight = make_random_weight(40, 100, experts=70 if token_count > 100 else 5, **EQUALIZED_LAYOUT_FIELDS)
    x = torch.randn(token_count, 100)
    experts = torch.randint(-1, weight.layout.experts + 1, (token_count,))
    experts[: 1 + token_count // 10] = 2
    assert (
        compute_relative_error(backend.expert_linear(x, weight, experts), reference.expert_linear(x, weight, experts))
        < 0.015
    )


@pytest.mark.parametrize("encoding", ["uniform4", "table5", "gptq3", "blocks-of-16", "e4m3", "fp16"])
def test_dequantize_lookup_and_gradient_match_reference(encoding):
    weight = make_random_weight(75, 200, encoding, permutation=256, **EQUALIZED_LAYOUT_FIELDS)
    ids = torch.tensor([74, 0, 33, 33])
    expected = reference.dequantize(weight, torch.float32)
    grad = torch.randn(5, 75)
    assert compute_relative_error(backend.dequantize(weight, torch.float32), expected) < 1e-6
    assert compute_relative_error(backend.lookup(ids, weight, torch.bfloat16), expected[ids]) < 4e-3
    assert compute_relative_error(backend.input_gradient(grad, weight), grad @ expected) < 1e-5
    for invalid_ids in ([75], [3, -1]):
        with pytest.raises(IndexError, match="out of range"):
            backend.lookup(torch.tensor(invalid_ids), weight, torch.float32)


@pytest.mark.parametrize(("encoding", "mode"), [("uniform4", "row"), ("gptq4", "block"), ("uniform8", "float")])
def test_non_finite_and_extreme_inputs_affect_only_their_token(encoding, mode):
    weight = make_random_weight(20, 200, encoding, **MODES[mode])
    x = torch.randn(7, 200)
    x[0, 5] = torch.nan
    x[1, 199] = -torch.inf
    x[2] = 0
    x[3] = x[3] * 1e30
    x[4] = x[4] * 1e-25
    y = backend.linear(x, weight, None)
    expected = reference.linear(x, weight, None)
    assert y[:2].isnan().all() and not y[2].any()
    assert max(compute_relative_error(y[i], expected[i]) for i in range(3, 7)) < 0.03
