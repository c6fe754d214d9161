"""Calibration of a whole model on synthetic inputs."""

import copy
import random
import statistics

import numpy as np
import pytest
import torch
from torch import nn

from hf_lowbit import LowBitConfig, quantize, report
from tests.support import tiny_models
from tests.support.models import compute_outputs, load_quantized
from tests.support.outlier_models import (
    add_outlier_channels,
    build_outlier_model,
    compute_kl,
    get_report_notes,
    have_equal_bytes,
)
from tests.support.weights import compute_relative_error

CONFIG_OVERRIDES = {
    "wav2vec2": {"num_feat_extract_layers": 7, "conv_dim": [32] * 7},
    "audio-spectrogram-transformer": {"max_length": 64},
}


@pytest.mark.parametrize("model_type", ["llama", "gpt2"])
def test_calibration_has_lower_kl_than_rtn(model_type, tmp_path):
    build_outlier_model(model_type).save_pretrained(tmp_path)
    calibrated = load_quantized(tmp_path, LowBitConfig())
    rtn = load_quantized(tmp_path)
    assert compute_kl(tmp_path, calibrated) < 0.6 * compute_kl(tmp_path, rtn)
    assert get_report_notes(calibrated).popitem()[1] == "balanced on its own text"
    assert set(get_report_notes(rtn).values()) == {"plain rounding"}


@pytest.mark.parametrize("options", [{}, {"bits": 5.5}])
def test_packed_bytes_depend_only_on_seed(llama, options):
    first = load_quantized(llama, LowBitConfig(**options))
    torch.manual_seed(99)
    assert have_equal_bytes(first, load_quantized(llama, LowBitConfig(**options)))
    assert not have_equal_bytes(first, load_quantized(llama, LowBitConfig(seed=1, **options)))


def test_rng_state_and_training_mode_are_restored():
    def get_rng_states():
        return torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()

    model = build_outlier_model("gpt2").train()
    before = get_rng_states()
    quantize(model, LowBitConfig(bits=6))
    assert get_rng_states() == before
    assert all(module.training for module in model.modules())
    assert all(parameter.grad is None for parameter in model.parameters())


def test_inference_mode_does_not_change_packed_bytes(llama):
    with torch.inference_mode():
        inference_model = load_quantized(llama, LowBitConfig(bits=5.5))
    assert have_equal_bytes(inference_model, load_quantized(llama, LowBitConfig(bits=5.5)))


def test_rtn_runs_no_forward_pass():
    model = build_outlier_model()
    model.model.layers[0].register_forward_pre_hook(lambda *_: pytest.fail("a forward pass ran"))
    assert all(row.qtype for row in report(quantize(model, LowBitConfig(balance=False))))


def test_layers_with_shared_input_share_transform(llama):
    layer = load_quantized(llama, LowBitConfig()).model.layers[0]
    q, k, o = (getattr(layer.self_attn, f"{name}_proj").get_packed_weight() for name in "qko")
    assert q.shares_transform(k) and not q.shares_transform(o)


@pytest.mark.parametrize(
    ("model_type", "label"),
    [
        ("bert", "random tokens"),
        ("t5", "random tokens and its own text"),
        ("vit", "made-up images"),
        ("clip", "made-up images and random tokens"),
        ("whisper", "made-up sound and its own text"),
        ("wav2vec2", "made-up sound"),
        ("audio-spectrogram-transformer", "made-up sound"),
        ("videomae", "made-up images"),
        ("mixtral", "its own text"),
        ("gpt_oss", "its own text"),
    ],
)
def test_synthetic_inputs_reduce_error_for_each_modality(model_type, label):
    model = add_outlier_channels(tiny_models.build_reduced_model(model_type, **CONFIG_OVERRIDES.get(model_type, {})))
    inputs = tiny_models.make_model_inputs(model, 8)
    output_key = "text_embeds" if model_type == "clip" else 0
    if model_type == "audio-spectrogram-transformer":
        inputs = {"input_values": torch.randn(8, 64, 128)}
    calibrated = [quantize(copy.deepcopy(model), LowBitConfig(seed=seed)) for seed in range(3)]
    rtn = quantize(copy.deepcopy(model), LowBitConfig(balance=False))
    embedding_names = {name for name, module in model.named_modules() if isinstance(module, nn.Embedding)}
    assert {note for name, note in get_report_notes(calibrated[0]).items() if name not in embedding_names} == {
        f"balanced on {label}"
    }
    with torch.no_grad():
        expected = model(**inputs)[output_key]
        errors = [compute_relative_error(quantized(**inputs)[output_key], expected) for quantized in (rtn, *calibrated)]
    assert statistics.mean(errors[1:]) < errors[0]  # a few outlier channels dominate, so one seed has a high variance


def test_failing_forward_pass_falls_back_to_weight_statistics():
    model = build_outlier_model()
    expected = compute_outputs(model)
    with model.model.layers[0].register_forward_pre_hook(lambda *_: 1 / 0):
        quantize(model)
    assert (
        get_report_notes(model)["model.layers.0.mlp.up_proj"]
        == "balanced from the weights (calibration failed: ZeroDivisionError)"
    )
    assert report(model)["lm_head"].qtype == "sym_int8"
    assert compute_relative_error(compute_outputs(model), expected) < 0.22


def test_example_inputs_reduce_error_of_plain_module():
    model = nn.Sequential(nn.Linear(128, 128), nn.GELU(), nn.Linear(128, 64))
    gains = torch.randn(128).mul(1.5).exp()
    example_inputs = torch.randn(256, 128) * gains
    held_out = torch.randn(64, 128) * gains
    uncalibrated = quantize(copy.deepcopy(model))
    calibrated = quantize(copy.deepcopy(model), example_inputs=example_inputs)
    assert set(get_report_notes(uncalibrated).values()) == {"balanced from the weights (no example inputs)"}
    assert compute_relative_error(calibrated(held_out), model(held_out)) < 0.7 * compute_relative_error(
        uncalibrated(held_out), model(held_out)
    )


@pytest.mark.parametrize("qtype", ["fp8_e4m3", "fp8_e5m2"])
def test_fp8_works_with_deterministic_algorithms(llama, qtype):
    torch.use_deterministic_algorithms(True)
    try:
        assert compute_kl(llama, load_quantized(llama, LowBitConfig(qtype))) < 0.02
    finally:
        torch.use_deterministic_algorithms(False)
