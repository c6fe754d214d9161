"""Checkpoints written by third-party libraries, each with the weights and logits that its library computes."""

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from hf_lowbit import LowBitConfig
from hf_lowbit.kernels import ops
from hf_lowbit.layers import QuantizedLayer

WEIGHT_TOLERANCES = {"gptq_legacy_quantize_config": 4e-4, "bnb_nf4_double_quant": 3e-3}


def get_dequantized_weight(model, key):
    if ".experts." not in key:
        return model.get_submodule(key.removesuffix(".weight")).dequantize()
    return ops.dequantize(model.model.layers[1].mlp.experts.get_packed_weight("down_proj"))[1]


def assert_imports_and_round_trips(directory, output_directory):
    expected_tensors = load_file(directory / "expected.safetensors")
    input_ids = expected_tensors.pop("input_ids")
    expected_logits = expected_tensors.pop("logits")
    model, loading_info = AutoModelForCausalLM.from_pretrained(
        directory, quantization_config=LowBitConfig(), dtype=torch.float32, output_loading_info=True
    )
    assert not any(loading_info.values())
    assert not isinstance(model.lm_head, QuantizedLayer)
    tolerance = WEIGHT_TOLERANCES.get(directory.name, 0)
    for key, weight in expected_tensors.items():
        assert (get_dequantized_weight(model, key) - weight).abs().max() <= tolerance * weight.abs().max()
    logits = model(input_ids).logits
    assert (logits - expected_logits).norm() < 0.04 * expected_logits.norm()
    model.save_pretrained(output_directory)
    assert torch.equal(AutoModelForCausalLM.from_pretrained(output_directory)(input_ids).logits, logits)


@torch.no_grad()
def test_real_checkpoints_match_their_libraries_outputs(shared, tmp_path, subtests):
    directories = [path.parent for path in sorted(shared.glob("checkpoints/*/expected.safetensors"))]
    if not directories:
        pytest.skip("../shared has no checkpoints")
    for directory in directories:
        with subtests.test(directory.name):
            assert_imports_and_round_trips(directory, tmp_path / directory.name)
