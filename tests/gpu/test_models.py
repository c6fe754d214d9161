"""Whole models on the GPU."""

import copy

import pytest
import torch

from hf_lowbit import LowBitConfig, dequantize_tensor, quantization
from hf_lowbit.formats.qtypes import QTYPES
from tests.support.models import INPUT_IDS, compute_outputs, load_quantized, make_dequantized_model, save_tiny_model
from tests.support.weights import compute_relative_error

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize("qtype", ["sym_int4", "asym_int3", "nf4"])
def test_rounding_is_as_accurate_as_the_cpu_kernel(device, qtype):
    weight = torch.randn(64, 200)
    x = torch.randn(512, 20) @ torch.randn(20, 200) + torch.randn(512, 200)

    def measure_error(**options):
        quantized = quantization.quantize_weight(weight, qtype, samples=x, **options)
        assert quantized.data.device == options.get("device", weight.device)
        return compute_relative_error(x @ dequantize_tensor(quantized).cpu().T, x @ weight.T)

    assert measure_error(device=device) == pytest.approx(measure_error(), rel=0.02)


def test_torch_compile_has_no_graph_break(device, tmp_path):
    model = load_quantized(save_tiny_model(tmp_path), device_map=device)
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    float_model = make_dequantized_model(model)
    for ids in (INPUT_IDS[:, :1].to(device), INPUT_IDS.to(device)):
        assert compute_relative_error(compute_outputs(compiled, ids), compute_outputs(float_model, ids)) < 0.05


@pytest.mark.parametrize("qtype", sorted({qtype.encoding: name for name, qtype in QTYPES.items()}.values()))
def test_checkpoint_runs_on_cpu_and_gpu(device, tmp_path, qtype):
    quantized = load_quantized(save_tiny_model(tmp_path / "float"), LowBitConfig(qtype), device_map=device)
    quantized.save_pretrained(tmp_path / "packed")
    loaded = type(quantized).from_pretrained(tmp_path / "packed")
    expected = compute_outputs(make_dequantized_model(loaded))
    ids = INPUT_IDS.to(device)
    for model in (quantized, copy.deepcopy(loaded).to(device)):
        assert compute_relative_error(compute_outputs(model, ids).cpu(), expected) < 1e-3
    assert compute_relative_error(compute_outputs(loaded), expected) < 0.05
