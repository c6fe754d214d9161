"""Regression tests, on pretrained checkpoints, for bugs that users reported in other quantizers.

Each bug also has a fast test on a tiny model.
"""

import copy
import subprocess
import sys

import pytest
import torch
from safetensors import safe_open
from transformers import AutoModelForCausalLM, AutoModelForSpeechSeq2Seq, AutoProcessor

from hf_lowbit import LowBitConfig, LowBitLinear, report
from hf_lowbit.formats.qtypes import QTYPES
from tests.support.models import SMOLLM_REPO_ID, compute_outputs, load_quantized, make_dequantized_model
from tests.support.pretrained import SAMPLE_RATE, load_pretrained, load_speech
from tests.support.weights import compute_relative_error

pytestmark = pytest.mark.slow
GPT2 = "openai-community/gpt2"


def run_python_script(script, *arguments):
    subprocess.run([sys.executable, "-c", script, *map(str, arguments)], check=True, timeout=900)


RELOAD_WHISPER = """
import sys, torch, hf_lowbit
from transformers import AutoModelForSpeechSeq2Seq

audio, tokens, logits, report = torch.load(sys.argv[1] + "/expected.pt")
model = AutoModelForSpeechSeq2Seq.from_pretrained(sys.argv[1])
assert str(hf_lowbit.report(model)) == report
assert torch.equal(model.generate(audio, language="en", max_new_tokens=8), tokens)
with torch.no_grad():
    assert torch.equal(model(audio, decoder_input_ids=tokens).logits, logits)
"""


@torch.no_grad()
def test_whisper_reloads_in_a_new_process(tmp_path):
    name = "openai/whisper-tiny"
    model = load_pretrained(name, AutoModelForSpeechSeq2Seq)
    processor = AutoProcessor.from_pretrained(name)
    audio = processor(load_speech()[:SAMPLE_RATE], sampling_rate=SAMPLE_RATE, return_tensors="pt").input_features
    tokens = model.generate(audio, language="en", max_new_tokens=8)
    assert "weather" in processor.decode(tokens[0])
    model.save_pretrained(tmp_path)
    logits = model(audio, decoder_input_ids=tokens).logits
    torch.save((audio, tokens, logits, str(report(model))), tmp_path / "expected.pt")
    run_python_script(RELOAD_WHISPER, tmp_path)


@pytest.mark.parametrize("name", [SMOLLM_REPO_ID, GPT2])
def test_sharded_reload_preserves_tied_weights(name, tmp_path):
    expected = compute_outputs(load_pretrained(name))
    load_pretrained(name).save_pretrained(tmp_path, max_shard_size="5MB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 5
    model = AutoModelForCausalLM.from_pretrained(tmp_path)
    for _ in range(2):
        assert isinstance(model.lm_head, LowBitLinear) and model.lm_head.weight is model.get_input_embeddings().weight
        assert torch.equal(compute_outputs(model), expected)
        model.tie_weights()


@pytest.mark.parametrize("qtype", QTYPES)
def test_forward_preserves_saved_bytes(qtype, tmp_path):
    model = load_quantized(SMOLLM_REPO_ID, LowBitConfig(qtype, balance=False), num_hidden_layers=1)
    original_state = copy.deepcopy(model.state_dict())
    assert compute_outputs(model).isfinite().all()
    model.save_pretrained(tmp_path)
    with safe_open(tmp_path / "model.safetensors", "pt") as file:
        saved_tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    assert len(saved_tensors) == len(original_state) - 1  # the head is tied
    assert all(
        type(tensor) is torch.Tensor and torch.equal(tensor, original_state[name])
        for name, tensor in saved_tensors.items()
    )


def test_skip_list_does_not_affect_head(tmp_path):
    model = load_quantized(SMOLLM_REPO_ID, LowBitConfig(balance=False, modules_to_not_convert=["q_proj"]))
    model.save_pretrained(tmp_path)
    head = load_quantized(SMOLLM_REPO_ID).lm_head
    for checked_model in (model, AutoModelForCausalLM.from_pretrained(tmp_path)):
        assert all(type(layer.self_attn.q_proj) is torch.nn.Linear for layer in checked_model.model.layers)
        assert torch.equal(checked_model.lm_head.weight, head.weight)
        assert torch.equal(compute_outputs(checked_model), compute_outputs(model))


def test_block_size_need_not_divide_column_count():
    model = load_quantized(SMOLLM_REPO_ID, LowBitConfig(balance=False, block_size=128), dtype=torch.float32)
    assert all(row.qtype for row in report(model))
    assert compute_relative_error(compute_outputs(model), compute_outputs(make_dequantized_model(model))) < 0.05


def test_disk_offload_preserves_logits(tmp_path):
    module_names = [
        "model.embed_tokens",
        "model.norm",
        "model.rotary_emb",
        "lm_head",
        *map("model.layers.{}".format, range(30)),
    ]
    options = {
        "device_map": dict.fromkeys(module_names, "cpu") | {"model.layers.7": "disk"},
        "offload_folder": tmp_path / "o",
    }
    load_pretrained(SMOLLM_REPO_ID).save_pretrained(tmp_path / "saved")
    for source in (SMOLLM_REPO_ID, tmp_path / "saved"):
        model = load_quantized(source, LowBitConfig(), **options)
        assert model.model.layers[7].mlp.up_proj.weight.is_meta
        assert torch.equal(compute_outputs(model), compute_outputs(load_pretrained(SMOLLM_REPO_ID)))


WITHOUT_TRITON = """
import sys
if sys.argv[1] == "absent":
    sys.modules["triton"] = None
else:
    sys.path.insert(0, sys.argv[2])
import torch
from hf_lowbit import LowBitConfig
from transformers import AutoModelForCausalLM

model = AutoModelForCausalLM.from_pretrained("openai-community/gpt2", quantization_config=LowBitConfig(balance=False))
monday_to_wednesday = torch.tensor([[23810, 11, 3431, 11, 3583, 11]])
assert model.generate(monday_to_wednesday, max_new_tokens=1)[0, -1] == 3635
"""


@pytest.mark.parametrize("triton", ["absent", "broken"])
def test_cpu_inference_works_without_triton(triton, tmp_path):
    (tmp_path / "triton.py").write_text("raise AttributeError('no attribute ops')")
    run_python_script(WITHOUT_TRITON, triton, tmp_path)
