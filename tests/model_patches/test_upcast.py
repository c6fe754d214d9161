"""On a CPU without bf16 instructions, matmuls are upcast, and results match those of a CPU that has them."""

import pytest
import torch

from hf_lowbit import LowBitConfig, quantize
from hf_lowbit.kernels import compute_dtype
from tests.support.families import build_family
from tests.support.parity import run_forward
from tests.support.weights import compute_relative_error

MATMUL_OPS = ("aten::mm", "aten::addmm", "aten::convolution", "aten::_scaled_dot_product")


def assert_upcast(monkeypatch, action, expected_ops):
    results = {}
    for native in (True, False):
        monkeypatch.setattr(compute_dtype, "_cpu_has_bf16", lambda native=native: native)
        with torch.profiler.profile(record_shapes=True) as profile:
            results[native] = action()
        bf16_events = [event.name for event in profile.events() if "c10::BFloat16" in event.input_dtypes]
        bf16_ops = {op for op in MATMUL_OPS for name in bf16_events if name.startswith(op)}
        assert bf16_ops >= expected_ops if native else not bf16_ops
    assert results[True].dtype == results[False].dtype
    assert compute_relative_error(results[False], results[True]) < 0.03


def test_inference_upcasts_bf16_matmuls(monkeypatch):
    model, inputs = build_family("whisper")
    quantize(model.bfloat16(), LowBitConfig("fp16"))
    inputs = {name: value.bfloat16() if value.is_floating_point() else value for name, value in inputs.items()}
    assert_upcast(monkeypatch, lambda: run_forward(model, inputs), set(MATMUL_OPS[2:]))


@pytest.mark.parametrize("autocast", [False, True])
def test_training_upcasts_bf16_matmuls(monkeypatch, autocast):
    peft = pytest.importorskip("peft")
    model, inputs = build_family("llama")
    model = peft.prepare_model_for_kbit_training(quantize(model.bfloat16(), LowBitConfig("fp16")))
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)).train()

    def compute_gradients():
        model.zero_grad()
        with torch.autocast("cpu", enabled=autocast):
            loss = model(inputs["input_ids"], labels=inputs["input_ids"], use_cache=False).loss
        loss.backward()
        return torch.cat([parameter.grad.flatten() for parameter in model.parameters() if parameter.requires_grad])

    assert_upcast(monkeypatch, compute_gradients, {"aten::mm", "aten::_scaled_dot_product"})
