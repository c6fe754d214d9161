"""Round trips through `save_pretrained` and `from_pretrained`."""

import os
import subprocess
import sys
import textwrap

import pytest
import torch
from huggingface_hub import ModelCard
from safetensors import safe_open
from transformers import AutoModelForCausalLM, AutoModelForSpeechSeq2Seq

from hf_lowbit import LowBitConfig, report
from hf_lowbit.formats.qtypes import QTYPES
from hf_lowbit.layers.quantized_tensor import QuantizedTensor
from tests.support.checkpoints import get_mapped_file
from tests.support.models import INPUT_IDS, compute_outputs, load_quantized, save_tiny_model


@pytest.mark.parametrize("options", [{}, {"max_shard_size": "8KB"}, {"variant": "small", "max_shard_size": "8KB"}])
def test_reload_is_identical_and_memory_mapped(tied_checkpoint, tmp_path, options):
    model = load_quantized(tied_checkpoint)
    model.save_pretrained(tmp_path, **options)
    assert (len(list(tmp_path.glob("*.safetensors"))) > 3) == bool(options)
    assert not list(tmp_path.glob(".*"))
    reloaded = AutoModelForCausalLM.from_pretrained(tmp_path, variant=options.get("variant"))
    assert torch.equal(compute_outputs(reloaded), compute_outputs(model))
    assert torch.equal(reloaded.generate(INPUT_IDS, max_new_tokens=4), model.generate(INPUT_IDS, max_new_tokens=4))
    if sys.platform == "linux":
        for name, parameter in reloaded.named_parameters():
            assert not isinstance(parameter, QuantizedTensor) or get_mapped_file(parameter).startswith(str(tmp_path)), (
                name
            )


def test_generate_preserves_saved_bytes(float_checkpoint, quantized_checkpoint, tmp_path):
    for model in (load_quantized(float_checkpoint), AutoModelForCausalLM.from_pretrained(quantized_checkpoint)):
        model.generate(INPUT_IDS, max_new_tokens=2)
        model.save_pretrained(tmp_path / "again")
        for name in ("model.safetensors", "config.json"):
            assert (tmp_path / "again" / name).read_bytes() == (quantized_checkpoint / name).read_bytes()


@pytest.mark.slow
@pytest.mark.parametrize("qtype", QTYPES)
def test_every_qtype_saves_as_plain_tensors(tied_checkpoint, tmp_path, qtype):
    model = load_quantized(tied_checkpoint, LowBitConfig(qtype, balance=False))
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    expected = compute_outputs(model)
    model.save_pretrained(tmp_path)
    with safe_open(tmp_path / "model.safetensors", "pt") as file:
        assert all(torch.equal(file.get_tensor(name), before[name]) for name in file.keys())  # noqa: SIM118
    assert torch.equal(compute_outputs(AutoModelForCausalLM.from_pretrained(tmp_path)), expected)


def test_reload_accepts_another_dtype(quantized_checkpoint):
    model = AutoModelForCausalLM.from_pretrained(quantized_checkpoint, dtype=torch.bfloat16)
    assert torch.equal(
        model.lm_head.get_packed_weight().data,
        AutoModelForCausalLM.from_pretrained(quantized_checkpoint).lm_head.get_packed_weight().data,
    )
    assert compute_outputs(model).dtype == torch.bfloat16


def test_new_process_loads_only_after_import(quantized_checkpoint, tmp_path):
    sizes = {"decoder_layers": 1, "decoder_attention_heads": 4, "encoder_ffn_dim": 96, "decoder_ffn_dim": 96}
    sizes |= {"max_source_positions": 16, "decoder_start_token_id": 1, "begin_suppress_tokens": None}
    directory = save_tiny_model(tmp_path / "float", "whisper", AutoModelForSpeechSeq2Seq, **sizes)
    whisper = load_quantized(directory, auto=AutoModelForSpeechSeq2Seq)
    audio = torch.randn(1, 80, 32)
    tokens = whisper.generate(audio, max_new_tokens=4)
    logits = whisper(audio, decoder_input_ids=INPUT_IDS).logits
    whisper.save_pretrained(tmp_path / "whisper")
    torch.save((audio, INPUT_IDS, tokens, logits, repr(report(whisper).layers)), tmp_path / "expected.pt")
    script = """
        import sys, pytest, torch
        from transformers import AutoModel, AutoModelForCausalLM, AutoModelForSpeechSeq2Seq

        llama, whisper, expected = sys.argv[1:]
        for auto, folder in ((AutoModelForCausalLM, llama), (AutoModel, llama), (AutoModelForSpeechSeq2Seq, whisper)):
            with pytest.raises(RuntimeError, match="mismatch"):
                auto.from_pretrained(folder)
        import hf_lowbit

        audio, ids, tokens, logits, report = torch.load(expected)
        model = AutoModelForSpeechSeq2Seq.from_pretrained(whisper)
        assert repr(hf_lowbit.report(model).layers) == report
        assert torch.equal(model(audio, decoder_input_ids=ids).logits, logits)
        assert torch.equal(model.generate(audio, max_new_tokens=4), tokens)
    """
    arguments = map(os.fspath, (quantized_checkpoint, tmp_path / "whisper", tmp_path / "expected.pt"))
    subprocess.run([sys.executable, "-c", textwrap.dedent(script), *arguments], check=True, timeout=900)


def test_model_card_has_config_and_runnable_snippet(float_checkpoint, quantized_checkpoint):
    card = ModelCard.load(quantized_checkpoint / "README.md")
    assert "hf-lowbit" in card.data.tags and "LowBitConfig(qtype='sym_int4', balance=False)" in card.text
    assert not any(os.fsencode(float_checkpoint) in file.read_bytes() for file in quantized_checkpoint.iterdir())
    namespace = {"path_or_repo_id": quantized_checkpoint}
    exec(card.text.split("```python")[1].split("```")[0], namespace)
    assert torch.equal(compute_outputs(namespace["model"]), compute_outputs(load_quantized(float_checkpoint)))


def test_user_card_and_files_are_preserved(float_checkpoint, quantized_checkpoint):
    for name in ("README.md", "tokenizer.json", "model.other.safetensors"):
        (quantized_checkpoint / name).write_text("mine")
    load_quantized(float_checkpoint).save_pretrained(quantized_checkpoint, max_shard_size="8KB")
    assert {file.name for file in quantized_checkpoint.iterdir() if file.read_bytes() == b"mine"} == {
        "README.md",
        "tokenizer.json",
        "model.other.safetensors",
    }


def test_generated_card_is_updated_until_edited(float_checkpoint, quantized_checkpoint):
    load_quantized(float_checkpoint, LowBitConfig("sym_int8", balance=False)).save_pretrained(quantized_checkpoint)
    assert "sym_int4" not in (quantized_checkpoint / "README.md").read_text()
    (quantized_checkpoint / "README.md").write_text(
        edited := (quantized_checkpoint / "README.md").read_text() + "A note of mine."
    )
    load_quantized(float_checkpoint).save_pretrained(quantized_checkpoint)
    assert (quantized_checkpoint / "README.md").read_text() == edited
