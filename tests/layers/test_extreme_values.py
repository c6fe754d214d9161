"""Extreme values: zeros, subnormals, large magnitudes, NaN and infinity."""

import pytest
import torch
from torch import nn
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

from hf_lowbit import LowBitConfig, quantize
from hf_lowbit.formats import unpack_weight
from hf_lowbit.formats.qtypes import QTYPES
from tests.support.parity import run_forward
from tests.support.pretrained import load_pretrained
from tests.support.weights import compute_relative_error

# One qtype for each distinct encoding.
DISTINCT_QTYPES = sorted({(qtype.encoding, qtype.alternative): name for name, qtype in QTYPES.items()}.values())


@pytest.mark.parametrize("balance", [False, True])
@pytest.mark.parametrize(
    "qtype", ["sym_int4", "asym_int4", "nf4", *(pytest.param(name, marks=pytest.mark.slow) for name in DISTINCT_QTYPES)]
)
@torch.no_grad()
def test_zero_tiny_and_constant_weights_are_preserved(qtype, balance):
    layer = nn.Linear(256, 4, bias=False)
    layer.weight.copy_(torch.tensor([0, 1e-40, 1e-7, 0.5])[:, None])
    layer.weight[:, 7] = 0
    x = torch.cat([torch.zeros(1, 256), torch.rand(2, 256)])
    expected = layer(x)
    quantize(layer, LowBitConfig(qtype, balance=balance))

    unpacked = unpack_weight(*layer.get_packed_weight())
    y = layer(x)
    assert all(field.float().isfinite().all() for field in vars(unpacked).values() if field is not None)
    assert y.isfinite().all() and layer.dequantize().isfinite().all()
    assert not y[0].any() and not y[:, 0].any() and not layer.dequantize()[0].any()
    assert not layer.dequantize()[:, 7].any()
    assert y[:, 1].abs().max() < 1e-30
    for row in (2, 3):  # 1-bit quantization scales the weights by 2 / pi
        assert compute_relative_error(y[:, row], expected[:, row]) < (
            0.25 if layer.layouts["weight"].encoding.bits > 1 else 0.45
        )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize(("weight_scale", "input_scale"), [(1, 1e5), (1e5, 1), (1e-12, 1e25), (1e15, 1e-20)])
@pytest.mark.parametrize("balance", [False, True])
@torch.no_grad()
def test_values_outside_fp16_range_stay_accurate(dtype, weight_scale, input_scale, balance):
    layer = nn.Linear(256, 48, bias=False, dtype=dtype)
    layer.weight.normal_(0, weight_scale)
    x = (input_scale * torch.randn(16, 256)).to(dtype)
    expected = x.double() @ layer.weight.double().T
    quantize(layer, LowBitConfig(balance=balance), example_inputs=x if balance else None)
    for token_count in (1, 16):
        assert compute_relative_error(layer(x[:token_count]), expected[:token_count]) < 0.15


@pytest.mark.parametrize("dtype", [torch.float16, pytest.param(torch.bfloat16, marks=pytest.mark.slow)])
def test_t5_translates_in_half_precision(dtype):
    name = "google-t5/t5-small"
    model = load_pretrained(name, AutoModelForSeq2SeqLM, dtype=dtype)
    tokenizer = AutoTokenizer.from_pretrained(name)
    output_dtypes = []
    with (
        model.encoder.block[5]
        .layer[1]
        .DenseReluDense.wo.register_forward_hook(lambda _, x, y: output_dtypes.append(y.dtype))
    ):
        inputs = tokenizer("translate English to German: The house is wonderful.", return_tensors="pt")
        ids = model.generate(**inputs, max_new_tokens=12)
    assert tokenizer.decode(ids[0], skip_special_tokens=True) == "Das Haus ist wunderbar."
    assert output_dtypes == [torch.float32 if dtype == torch.float16 else dtype]


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("length", [1, 12])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@torch.no_grad()
def test_non_finite_input_affects_only_its_sequence(parity, value, length, dtype):
    model = parity.model.to(dtype)
    inputs = {name: tensor[:, :length] for name, tensor in parity.inputs.items()}
    inputs["inputs_embeds"] = model.get_input_embeddings()(inputs.pop("input_ids"))
    finite_logits = run_forward(model, inputs)
    inputs["inputs_embeds"][0, 0, 5] = value
    actual = run_forward(model, inputs)
    expected = run_forward(parity.reference.to(dtype), inputs)
    assert expected[0].isnan().any()
    assert actual[0, :8].isnan().all()  # the tokens within the sliding window, if there is one
    assert torch.equal(actual[1], finite_logits[1])
