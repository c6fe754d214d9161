"""The one-step LoRA product, against PEFT's own forward on the same layer."""

import pytest
import torch
from torch import nn

import hf_lowbit
from hf_lowbit import LowBitConfig

peft = pytest.importorskip("peft")


def build_lora_layer(dtype=torch.float32, **options):
    model = hf_lowbit.quantize(nn.Sequential(nn.Linear(96, 40, dtype=dtype)), LowBitConfig(balance=False))
    config = peft.LoraConfig(r=4, lora_alpha=12, target_modules=["0"], init_lora_weights=False, **options)
    return peft.get_peft_model(model, config).train().base_model.model[0]


def compute_derivatives(layer, forward, x, order):
    torch.manual_seed(0)
    inputs = [x, *(parameter for parameter in layer.parameters() if parameter.requires_grad)]
    found = [forward(layer, x).mul_(2)]
    for _ in range(order):
        found = torch.autograd.grad(sum(each.float().square().sum() for each in found), inputs, create_graph=True)
    return found


def assert_matches_peft(layer, x, order=1, tolerance=1e-5):
    pairs = (
        compute_derivatives(layer, forward, x, order)
        for forward in (type(layer).forward, peft.tuners.lora.Linear.forward)
    )
    for found, expected in zip(*pairs, strict=True):
        assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
        assert (found - expected).norm() <= tolerance * expected.norm()


@pytest.mark.parametrize("dropout", [0, 0.3])
@pytest.mark.parametrize("order", [0, 1, 2])
@pytest.mark.parametrize(
    ("dtype", "autocast"), [(torch.float32, False), (torch.float32, True), (torch.bfloat16, False)]
)
def test_values_and_derivatives(dtype, autocast, order, dropout):
    layer = build_lora_layer(dtype, lora_dropout=dropout)
    x = torch.randn(5, 2, 96, dtype=dtype).transpose(0, 1).requires_grad_()
    assert "LoraLinearFunction" in layer(x).grad_fn.name()
    with torch.autocast("cpu", enabled=autocast):
        exact = dtype == torch.float32 and not autocast
        assert_matches_peft(layer, x, order, 0.02 if not exact else 1e-5 if order < 2 else 1e-3)


@pytest.mark.parametrize("shape", [(96,), (0, 96), (2, 0, 96)])
def test_odd_batches(shape):
    assert_matches_peft(build_lora_layer(), torch.randn(shape, requires_grad=True))


@pytest.mark.parametrize("options", [{"bias": "all"}, {"lora_bias": True}])
def test_biases_are_trained(options):
    assert_matches_peft(build_lora_layer(**options), torch.randn(3, 96, requires_grad=True))


@pytest.mark.parametrize("part", ["base_layer", "lora_A.default", "lora_B.default"])
def test_hooks_still_run(part):
    layer = build_lora_layer()
    layer.get_submodule(part).register_forward_hook(lambda module, args, output: 3 * output)
    assert_matches_peft(layer, torch.randn(3, 96, requires_grad=True))


def test_it_compiles():
    layer = build_lora_layer()
    x = torch.randn(3, 96, requires_grad=True)
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(*(torch.autograd.grad(each(x).sum(), x) for each in (compiled, layer)))
