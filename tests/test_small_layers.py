"""A layer that quantization would make larger stays float."""

import pytest
import torch
from torch import nn

from hf_lowbit import LowBitConfig, LowBitLinear, load, quantize, report, save


def build_module(dtype=torch.bfloat16):
    shapes = {"wide": (256, 256), "gate": (256, 2), "narrow": (16, 256)}
    return nn.ModuleDict({name: nn.Linear(*shape, dtype=dtype) for name, shape in shapes.items()})


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("options", [{}, {"balance": False}, {"qtype": "sym_int8"}, {"bits": 6}])
def test_no_tensor_grows(options, dtype):
    float_state = build_module(dtype).state_dict()
    module = quantize(build_module(dtype), LowBitConfig(**options))
    assert all(tensor.nbytes <= float_state[name].nbytes for name, tensor in module.state_dict().items())
    assert isinstance(module["wide"], LowBitLinear)


def test_report_gives_reason():
    rows = report(quantize(build_module()))
    assert [row.name for row in rows if row.note == "it would be larger when quantized"] == ["gate", "narrow"]


@pytest.mark.parametrize(
    "options", [{"overrides": {"gate": "sym_int8"}}, {"modules_to_convert": ["gate", "wide"]}, {"qtype": "fp16"}]
)
def test_requested_small_layer_is_quantized(options):
    assert isinstance(quantize(build_module(), LowBitConfig(**options))["gate"], LowBitLinear)


def test_quantized_small_layer_reloads(tmp_path):
    module = quantize(build_module(), LowBitConfig(overrides={"gate": "sym_int4"}))
    save(module, tmp_path)
    reloaded = load(build_module(), tmp_path)
    assert torch.equal(reloaded["gate"].dequantize(), module["gate"].dequantize())
    assert type(reloaded["narrow"]) is nn.Linear


def test_single_small_layer_is_quantized():
    assert isinstance(quantize(nn.Linear(3, 2)), LowBitLinear)
