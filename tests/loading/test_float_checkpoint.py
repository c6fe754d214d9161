"""Quantizing a float checkpoint with `from_pretrained`."""

import random
import shutil

import pytest
import torch
from torch import nn
from transformers import (
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForMaskedLM,
    AutoModelForSeq2SeqLM,
    AutoModelForSequenceClassification,
    AutoModelForTokenClassification,
    LlamaForCausalLM,
)
from transformers.utils import logging

from hf_lowbit import LowBitConfig, LowBitEmbedding, LowBitLinear, report
from tests.support.checkpoints import edit_tensors
from tests.support.models import (
    INPUT_IDS,
    build_tiny_model,
    compute_outputs,
    load_quantized,
    make_dequantized_model,
    save_tiny_model,
)
from tests.support.weights import compute_relative_error


def make_rtn_config(*args, **options):
    return LowBitConfig(*args, balance=False, **options)


def get_qtypes(model):
    return {name: row.qtype for row in report(model) for name in (row.name, *row.tied)}


@pytest.mark.parametrize(
    ("model_type", "auto", "max_error"),
    [
        ("llama", AutoModelForCausalLM, 0.11),
        ("gpt2", AutoModelForCausalLM, 0.08),
        ("bert", AutoModelForMaskedLM, 0.095),
        ("t5", AutoModelForSeq2SeqLM, 0.23),
    ],
)
def test_model_is_accurate_and_reloads_exactly(model_type, auto, max_error, tmp_path):
    directory = save_tiny_model(
        tmp_path / "float", model_type, auto, **{"d_ff": 96, "d_kv": 16} if model_type == "t5" else {}
    )
    original = auto.from_pretrained(directory)
    model = load_quantized(directory, LowBitConfig("sym_int4"), auto)
    assert compute_relative_error(compute_outputs(model), compute_outputs(original)) < max_error
    assert compute_relative_error(compute_outputs(model), compute_outputs(make_dequantized_model(model))) < 0.02
    model.save_pretrained(tmp_path / "saved")
    reloaded = auto.from_pretrained(tmp_path / "saved")
    assert torch.equal(compute_outputs(reloaded), compute_outputs(model))
    assert report(reloaded) == report(model)
    reloaded.tie_weights()
    assert reloaded.get_output_embeddings().weight is reloaded.get_input_embeddings().weight or model_type == "llama"
    assert torch.equal(compute_outputs(reloaded), compute_outputs(model))


def test_calibration_is_seeded_and_preserves_rng_state(float_checkpoint):
    torch_state = torch.get_rng_state()
    python_state = random.getstate()
    first = load_quantized(float_checkpoint, LowBitConfig()).state_dict()
    assert torch.equal(torch.get_rng_state(), torch_state) and random.getstate() == python_state
    torch.manual_seed(1)
    torch.testing.assert_close(load_quantized(float_checkpoint, LowBitConfig()).state_dict(), first, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_outputs_have_requested_dtype(float_checkpoint, dtype):
    model = load_quantized(float_checkpoint, dtype=dtype)
    assert model.dtype == next(nn.Sequential(model).parameters()).dtype == compute_outputs(model).dtype == dtype
    assert torch.equal(
        model.lm_head.get_packed_weight().data, load_quantized(float_checkpoint).lm_head.get_packed_weight().data
    )
    assert compute_relative_error(compute_outputs(model), compute_outputs(load_quantized(float_checkpoint))) < 0.04


@pytest.mark.parametrize("checkpoint_format", ["shards", "bin", "state_dict"])
def test_checkpoint_format_does_not_change_packed_bytes(float_checkpoint, checkpoint_format, tmp_path):
    original = AutoModelForCausalLM.from_pretrained(float_checkpoint)
    if checkpoint_format == "state_dict":
        model = LlamaForCausalLM.from_pretrained(
            None, config=original.config, state_dict=original.state_dict(), quantization_config=make_rtn_config()
        )
    else:
        if checkpoint_format == "shards":
            original.save_pretrained(tmp_path, max_shard_size="40KB")
        else:
            original.config.save_pretrained(tmp_path)
            torch.save(original.state_dict(), tmp_path / "pytorch_model.bin")
        model = load_quantized(tmp_path)
    torch.testing.assert_close(model.state_dict(), load_quantized(float_checkpoint).state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("checkpoint", ["float_checkpoint", "tied_checkpoint"])
def test_mixed_precision_gives_head_more_bits(checkpoint, request):
    directory = request.getfixturevalue(checkpoint)
    assert report(load_quantized(directory))["lm_head"].bits > 6
    assert get_qtypes(load_quantized(directory, make_rtn_config(mixed_precision=False)))["lm_head"] == "sym_int4"


def test_tied_head_is_one_tensor_and_counted_once(tied_checkpoint):
    model = load_quantized(tied_checkpoint)
    assert isinstance(model.lm_head, LowBitLinear) and isinstance(model.model.embed_tokens, LowBitEmbedding)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    weight_bytes = sum(row.bytes for row in report(model))
    assert weight_bytes < model.get_memory_footprint() == report(model).total_bytes < weight_bytes + 2000
    assert (
        model.get_memory_footprint() < AutoModelForCausalLM.from_pretrained(tied_checkpoint).get_memory_footprint() / 5
    )


def test_num_parameters_matches_float_model(tied_checkpoint):
    model = load_quantized(tied_checkpoint)
    original = AutoModelForCausalLM.from_pretrained(tied_checkpoint)
    for options in ({}, {"exclude_embeddings": True}):
        assert model.num_parameters(**options) == original.num_parameters(**options)
    assert model.num_parameters(only_trainable=True) == 5 * 64


def test_weights_that_differ_in_checkpoint_are_not_tied(tied_checkpoint, tmp_path):
    directory = shutil.copytree(tied_checkpoint, tmp_path / "float")
    with edit_tensors(directory) as tensors:
        head = -tensors["model.embed_tokens.weight"]
        tensors["lm_head.weight"] = head
    model = load_quantized(directory)
    assert compute_relative_error(model.lm_head.dequantize(), head) < 0.02
    model.save_pretrained(tmp_path / "saved")
    assert torch.equal(
        compute_outputs(AutoModelForCausalLM.from_pretrained(tmp_path / "saved")), compute_outputs(model)
    )


@pytest.mark.parametrize("is_saved", [False, True])
@pytest.mark.parametrize("auto", [AutoModel, AutoModelForSequenceClassification, AutoModelForTokenClassification])
def test_other_auto_classes_load_causal_lm_checkpoint(float_checkpoint, quantized_checkpoint, auto, is_saved):
    model = auto.from_pretrained(quantized_checkpoint) if is_saved else load_quantized(float_checkpoint, auto=auto)
    assert torch.equal(compute_outputs(model.base_model), compute_outputs(load_quantized(float_checkpoint).model))
    if auto is not AutoModel:
        assert type(model.score) is nn.Linear and 0 < model.score.weight.std() < 0.1
        model(INPUT_IDS).logits.sum().backward()
        assert model.score.weight.grad.any()


@pytest.mark.parametrize("checkpoint", ["float_checkpoint", "tied_checkpoint"])
def test_saved_base_model_loads_with_head(checkpoint, request, tmp_path):
    directory = request.getfixturevalue(checkpoint)
    load_quantized(directory, auto=AutoModel).save_pretrained(tmp_path)
    model = AutoModelForCausalLM.from_pretrained(tmp_path)
    if checkpoint == "tied_checkpoint":
        assert torch.equal(compute_outputs(model), compute_outputs(load_quantized(directory)))
    else:
        assert type(model.lm_head) is nn.Linear and model.lm_head.weight.requires_grad
        assert torch.equal(compute_outputs(model.model), compute_outputs(load_quantized(directory).model))


def test_mismatched_head_is_reinitialized(tmp_path):
    auto = AutoModelForSequenceClassification
    directory = save_tiny_model(tmp_path / "float", "bert", auto, num_labels=2)
    load_quantized(directory, auto=auto).save_pretrained(tmp_path / "saved")
    for source in (directory, tmp_path / "saved"):
        model = load_quantized(source, auto=auto, num_labels=5, ignore_mismatched_sizes=True)
        assert model(INPUT_IDS).logits.shape == (1, 5) and model.classifier.weight.requires_grad
        with pytest.raises((RuntimeError, ValueError), match=r"mismatched_sizes|classifier"):
            load_quantized(source, auto=auto, num_labels=5)


def test_skip_list_affects_only_listed_modules(float_checkpoint, tmp_path):
    model = load_quantized(float_checkpoint, make_rtn_config(modules_to_not_convert=["q_proj"]))
    model.save_pretrained(tmp_path)
    expected = {
        name: None if "q_proj" in name else qtype
        for name, qtype in get_qtypes(load_quantized(float_checkpoint)).items()
    }
    name = "model.layers.1.self_attn.q_proj"
    for item in (model, AutoModelForCausalLM.from_pretrained(tmp_path)):
        assert get_qtypes(item) == expected
        assert "modules_to_not_convert" in report(item)[name].note
        assert torch.equal(item.get_submodule(name).weight, build_tiny_model().get_submodule(name).weight)


def test_skipped_tied_head_stays_tied(tied_checkpoint):
    model = load_quantized(tied_checkpoint, make_rtn_config(modules_to_not_convert=["lm_head"]))
    assert model.lm_head.weight is model.model.embed_tokens.weight and model.lm_head.weight.is_floating_point()


def test_allow_lists_skip_lists_and_overrides_combine(float_checkpoint):
    overrides = {"mlp": "nf4", "*.down_proj": "sym_int8"}
    config = make_rtn_config(modules_to_convert=["layers.1"], modules_to_not_convert=["self_attn"], overrides=overrides)
    assert {name: qtype for name, qtype in get_qtypes(load_quantized(float_checkpoint, config)).items() if qtype} == {
        "model.layers.1.mlp.gate_proj": "nf4",
        "model.layers.1.mlp.up_proj": "nf4",
        "model.layers.1.mlp.down_proj": "sym_int8",
    }


def test_unmatched_pattern_is_reported(float_checkpoint):
    with pytest.warns(UserWarning, match="'layers.10'"):
        load_quantized(float_checkpoint, make_rtn_config(modules_to_not_convert=["layers.1", "layers.10"]))
    with pytest.raises(ValueError, match="'proj'"):
        load_quantized(float_checkpoint, make_rtn_config(modules_to_convert=["proj"]))


def test_dequantize_restores_float_modules(tied_checkpoint, tmp_path):
    model = load_quantized(tied_checkpoint)
    weight = model.model.layers[0].mlp.up_proj.dequantize()
    model.dequantize()
    assert [type(item) for item in model.modules()] == [type(item) for item in build_tiny_model().modules()]
    assert torch.equal(model.model.layers[0].mlp.up_proj.weight, weight)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    model.save_pretrained(tmp_path)
    assert "lowbit" not in (tmp_path / "config.json").read_text()
    assert torch.equal(compute_outputs(AutoModelForCausalLM.from_pretrained(tmp_path)), compute_outputs(model))


@pytest.mark.parametrize("enabled", [True, False])
def test_progress_bar_follows_transformers_setting(float_checkpoint, capsys, monkeypatch, enabled):
    monkeypatch.setattr(logging, "_tqdm_active", enabled)
    load_quantized(float_checkpoint)
    assert ("Quantizing weights: 100%" in capsys.readouterr().err) == enabled
