"""Packed bytes are never paired with another layout."""

import json
import random
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import hf_lowbit
from hf_lowbit import FormatError, LowBitConfig, LowBitLinear
from tests.support.models import build_tiny_model, compute_outputs
from tests.support.weights import compute_relative_error, make_random_weight

VERSION_1 = Path(__file__).parents[1] / "checkpoints" / "v1"


def quantize_model(qtype, seed=0, **options):
    model = build_tiny_model(**options)
    torch.manual_seed(seed)
    for parameter in model.parameters():
        parameter.data *= 1 + 0.5 * torch.randn_like(parameter)
    return hf_lowbit.quantize(model, LowBitConfig(qtype, balance=False))


@pytest.mark.parametrize("qtype", ["sym_int4", "nf4", "sym_int8"])
def test_shards_of_any_qtype_load_one_by_one(qtype, tmp_path):
    source = quantize_model(qtype, seed=1)
    source.save_pretrained(tmp_path / "source", max_shard_size="3KB")
    target = quantize_model("sym_int4")
    compute_outputs(target)
    for path in (tmp_path / "source").glob("*.safetensors"):
        target.load_state_dict(load_file(path), strict=False)
    assert torch.equal(compute_outputs(target), compute_outputs(source))
    target.save_pretrained(tmp_path / "target")
    assert torch.equal(
        compute_outputs(AutoModelForCausalLM.from_pretrained(tmp_path / "target")), compute_outputs(source)
    )


def test_float_state_dict_is_quantized():
    source = build_tiny_model()
    target = quantize_model("sym_int8", seed=1)
    target.load_state_dict(source.state_dict())
    assert compute_relative_error(compute_outputs(target), compute_outputs(source)) < 0.05


def test_bytes_without_a_descriptor_raise_before_any_change():
    target = AutoModelForCausalLM.from_pretrained(VERSION_1 / "uniform4")
    target.load_state_dict(load_file(VERSION_1 / "uniform4" / "model.safetensors"), strict=False)
    before = {key: value.clone() for key, value in target.state_dict().items()}
    state = load_file(VERSION_1 / "table4" / "model.safetensors")
    state = {key: value + 1 if value.is_floating_point() else value for key, value in state.items()}
    with pytest.raises(RuntimeError, match="no layout descriptor"):
        target.load_state_dict(state, strict=False)
    assert all(torch.equal(value, before[key]) for key, value in target.state_dict().items())


@pytest.mark.parametrize(("source_qtype", "target_qtype"), [("nf4", "sym_int4"), (None, "sym_int4"), ("nf4", None)])
def test_saving_a_state_dict_of_another_qtype_raises_and_keeps_the_checkpoint(source_qtype, target_qtype, tmp_path):
    source, target = (quantize_model(qtype) if qtype else build_tiny_model() for qtype in (source_qtype, target_qtype))
    target.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="load_state_dict"):
        target.save_pretrained(tmp_path, state_dict=source.state_dict())
    assert torch.equal(compute_outputs(AutoModelForCausalLM.from_pretrained(tmp_path)), compute_outputs(target))


def test_saving_a_state_dict_of_the_same_qtype_saves_its_weights(tmp_path):
    source = quantize_model("nf4", seed=1)
    quantize_model("nf4").save_pretrained(tmp_path, state_dict=source.state_dict())
    assert torch.equal(compute_outputs(AutoModelForCausalLM.from_pretrained(tmp_path)), compute_outputs(source))


def test_config_of_another_checkpoint_raises(tmp_path):
    quantize_model("nf4").save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    config["quantization_config"] = quantize_model("sym_int4").config.quantization_config.to_dict()
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(FormatError, match="its bytes end with"):
        AutoModelForCausalLM.from_pretrained(tmp_path)


def test_mutated_descriptor_loads_or_raises():
    generator = random.Random(0)
    source = LowBitLinear(make_random_weight(24, 40, "table4"))
    outcomes = set()
    for _ in range(500):
        buffer = source.state_dict()["weight"].clone()
        for _ in range(generator.randint(1, 3)):
            buffer.view(-1)[-generator.randint(1, 330)] = generator.choice([*b'0123456789-.[]{}",e', 0, 255])
        target = LowBitLinear(make_random_weight(24, 40))
        try:
            target.load_state_dict({"weight": buffer})
        except RuntimeError as error:
            assert "weight: " in str(error)
            outcomes.add("raised")
        else:
            assert target.dequantize().shape == (24, 40)
            outcomes.add("loaded")
    assert outcomes == {"raised", "loaded"}
