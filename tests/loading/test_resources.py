"""Memory, file descriptors, threads and global state during and after a load."""

import gc
import os
import subprocess
import sys
import threading
import weakref
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

from hf_lowbit import LowBitConfig, LowBitLinear, quantize
from tests.support.models import INPUT_IDS, build_tiny_model, compute_outputs, load_quantized

requires_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def interrupt_at_install(monkeypatch, call_index):
    """Raise `KeyboardInterrupt` on call `call_index` that sets a layer's packed weight."""
    install = LowBitLinear.set_packed_weight
    calls = iter(range(1000))

    def install_or_interrupt(*args):
        if next(calls) == call_index:
            raise KeyboardInterrupt
        install(*args)

    monkeypatch.setattr(LowBitLinear, "set_packed_weight", install_or_interrupt)


@pytest.mark.parametrize("call_index", [3, 20, 35], ids=["building", "reading", "quantizing"])
def test_interrupted_load_restores_global_state(float_checkpoint, monkeypatch, call_index):
    expected = compute_outputs(load_quantized(float_checkpoint, LowBitConfig()))
    state = torch.get_rng_state()
    interrupt_at_install(monkeypatch, call_index)
    with pytest.raises(KeyboardInterrupt):
        load_quantized(float_checkpoint, LowBitConfig())
    assert torch.is_grad_enabled() and torch.equal(torch.get_rng_state(), state)
    assert not torch.nn.Linear(1, 1).weight.is_meta
    assert torch.equal(compute_outputs(load_quantized(float_checkpoint, LowBitConfig())), expected)


@pytest.mark.parametrize("call_index", [3, 20])
def test_interrupted_quantize_leaves_float_module(monkeypatch, call_index):
    model = build_tiny_model()
    interrupt_at_install(monkeypatch, call_index)
    with pytest.raises(KeyboardInterrupt):
        quantize(model)
    assert torch.equal(compute_outputs(model), compute_outputs(build_tiny_model()))


@pytest.mark.parametrize("is_saved", [False, True])
def test_deleted_model_is_freed_without_garbage_collection(float_checkpoint, quantized_checkpoint, is_saved):
    def load_and_generate():
        model = load_quantized(quantized_checkpoint if is_saved else float_checkpoint, LowBitConfig())
        model.generate(INPUT_IDS, max_new_tokens=2)
        return [weakref.ref(parameter) for parameter in model.parameters()]

    load_and_generate()  # compiling kernels creates reference cycles
    gc.disable()
    try:
        assert not any(parameter() is not None for parameter in load_and_generate())
    finally:
        gc.enable()


@requires_linux
@pytest.mark.parametrize("load_count", [4, pytest.param(50, marks=pytest.mark.slow)])
def test_repeated_loads_do_not_leak(float_checkpoint, quantized_checkpoint, load_count):
    def measure_resources(iteration_count):
        parameters = []
        for _ in range(iteration_count):
            for model in (
                load_quantized(float_checkpoint, LowBitConfig()),
                AutoModelForCausalLM.from_pretrained(quantized_checkpoint),
            ):
                model.generate(INPUT_IDS, max_new_tokens=2)
                parameters += map(weakref.ref, model.parameters())
        del model
        gc.collect()
        assert not any(parameter() is not None for parameter in parameters)
        assert str(quantized_checkpoint) not in Path("/proc/self/maps").read_text()
        del parameters
        resident_bytes = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
        return len(gc.get_objects()), len(os.listdir("/proc/self/fd")), threading.active_count(), resident_bytes

    before = measure_resources(2)
    after = measure_resources(load_count)
    growth = [final - initial for initial, final in zip(before, after, strict=True)]
    assert all(increase <= limit for increase, limit in zip(growth, (100, 0, 4, 32 << 20), strict=True)), growth


PEAK_MEMORY_SCRIPT = """
import re, sys, torch
from transformers import AutoModelForCausalLM
from hf_lowbit import LowBitConfig

def read_status_bytes(name):
    return 1024 * int(re.search(name + r":\\s+(\\d+)", open("/proc/self/status").read())[1])

AutoModelForCausalLM.from_pretrained(sys.argv[1], quantization_config=LowBitConfig(), dtype=torch.bfloat16)
open("/proc/self/clear_refs", "w").write("5")  # resets the peak, to exclude kernel compilation
before = read_status_bytes("VmRSS")
model = AutoModelForCausalLM.from_pretrained(sys.argv[2], quantization_config=LowBitConfig())
print(read_status_bytes("VmHWM") - before - model.get_memory_footprint())
"""


@requires_linux
@pytest.mark.slow
def test_peak_memory_excludes_float_model(float_checkpoint, tmp_path):
    model = build_tiny_model(num_hidden_layers=24, hidden_size=1024, intermediate_size=4096, dtype=torch.bfloat16)
    model.save_pretrained(tmp_path)
    result = subprocess.run(
        [sys.executable, "-c", PEAK_MEMORY_SCRIPT, float_checkpoint, tmp_path], check=True, stdout=subprocess.PIPE
    )
    assert int(result.stdout) < model.get_memory_footprint() / 3
