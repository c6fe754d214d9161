"""A quantized model supports the `PreTrainedModel` API."""

import sys

import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import (
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    PreTrainedTokenizerFast,
    Trainer,
    TrainingArguments,
    pipeline,
)

from hf_lowbit import LowBitConfig, report
from tests.support.checkpoints import get_mapped_file
from tests.support.models import INPUT_IDS, compute_outputs, load_quantized
from tests.support.weights import compute_relative_error

MODULE_NAMES = ["model.embed_tokens", "model.layers.0", "model.layers.1", "model.norm", "model.rotary_emb", "lm_head"]


def make_device_map(*on_disk):
    return {name: "disk" if name in on_disk else "cpu" for name in MODULE_NAMES}


def test_pipeline_matches_generate(float_checkpoint, quantized_checkpoint):
    word_tokenizer = Tokenizer(models.WordLevel({f"w{index}": index for index in range(160)}, unk_token="w0"))
    word_tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=word_tokenizer)
    model = load_quantized(float_checkpoint)
    expected = model.generate(INPUT_IDS, max_new_tokens=4)[0].tolist()
    from_float = {"model": str(float_checkpoint), "model_kwargs": {"quantization_config": LowBitConfig(balance=False)}}
    for source in ({"model": model}, {"model": str(quantized_checkpoint)}, from_float):
        generate = pipeline("text-generation", tokenizer=tokenizer, device="cpu", **source)
        (result,) = generate(tokenizer.decode(INPUT_IDS[0]), max_new_tokens=4, do_sample=False, return_tensors=True)
        assert result["generated_token_ids"] == expected


def test_trainer_trains_a_new_head_and_resumes(float_checkpoint, tmp_path):
    auto = AutoModelForSequenceClassification
    data = [{"input_ids": [5, 6, 10 + label], "labels": label} for label in (0, 1) * 4]
    options = {"learning_rate": 0.02, "max_steps": 6, "save_steps": 3, "use_cpu": True, "report_to": []}
    arguments = TrainingArguments(tmp_path, disable_tqdm=True, **options)
    model = load_quantized(float_checkpoint, auto=auto)
    packed = model.model.layers[0].mlp.up_proj.weight.clone()
    trainer = Trainer(model, arguments, train_dataset=data, eval_dataset=data)
    before = trainer.evaluate()["eval_loss"]
    trainer.train()
    assert trainer.evaluate()["eval_loss"] < before / 2
    assert torch.equal(model.model.layers[0].mlp.up_proj.weight, packed)
    assert torch.equal(compute_outputs(auto.from_pretrained(tmp_path / "checkpoint-6")), compute_outputs(model))
    resumed = load_quantized(float_checkpoint, auto=auto)
    Trainer(resumed, arguments, train_dataset=data).train(resume_from_checkpoint=str(tmp_path / "checkpoint-3"))
    torch.testing.assert_close(resumed.score.weight, model.score.weight, atol=1e-3, rtol=0)


@pytest.mark.parametrize("on_disk", [["model.layers.1"], ["lm_head"], MODULE_NAMES[:3] + MODULE_NAMES[-1:]], ids=len)
@pytest.mark.parametrize("checkpoint", ["float_checkpoint", "tied_checkpoint"])
def test_disk_offload_preserves_logits(checkpoint, on_disk, request, tmp_path):
    directory = request.getfixturevalue(checkpoint)
    config = LowBitConfig(balance=False, optimize_model=False)
    expected = compute_outputs(load_quantized(directory, config))
    options = {"device_map": make_device_map(*on_disk), "offload_folder": tmp_path / "offload"}
    for source in (directory, tmp_path / "saved", tmp_path / "saved"):  # the second saves over the files that it reads
        model = load_quantized(source, config, **options)
        assert any(parameter.is_meta for parameter in model.parameters()) or checkpoint == "tied_checkpoint"
        assert torch.equal(compute_outputs(model), expected)
        with pytest.warns(UserWarning, match="offloaded"):
            model.save_pretrained(tmp_path / "saved", max_shard_size="1GB" if source == directory else "30KB")
        assert torch.equal(compute_outputs(model), expected)
    assert torch.equal(compute_outputs(load_quantized(tmp_path / "saved", config)), expected)


def test_offloaded_model_is_calibrated_and_generates(float_checkpoint, tmp_path):
    model = load_quantized(
        float_checkpoint, LowBitConfig(), device_map=make_device_map("model.layers.0"), offload_folder=tmp_path
    )
    in_memory_model = load_quantized(float_checkpoint, LowBitConfig())
    assert [row.note for row in report(model)] == [row.note for row in report(in_memory_model)]
    assert (
        compute_relative_error(
            compute_outputs(model), compute_outputs(AutoModelForCausalLM.from_pretrained(float_checkpoint))
        )
        < 0.11
    )
    assert model.generate(INPUT_IDS, max_new_tokens=3, min_new_tokens=3).shape == (1, 11)


@pytest.mark.parametrize("is_saved", [False, True])
def test_max_memory_counts_packed_bytes(float_checkpoint, quantized_checkpoint, tmp_path, is_saved):
    in_memory_model = load_quantized(float_checkpoint)
    size = in_memory_model.get_memory_footprint()
    for limit, offloads in ((2 * size, False), (size * 3 // 4, True)):
        options = {"device_map": "auto", "max_memory": {"cpu": limit}, "offload_folder": tmp_path}
        model = load_quantized(quantized_checkpoint if is_saved else float_checkpoint, **options)
        resident_bytes = sum(parameter.nbytes for parameter in model.parameters() if not parameter.is_meta)
        assert 0 < resident_bytes <= limit and (resident_bytes < size * 0.9) == offloads
        assert compute_relative_error(compute_outputs(model), compute_outputs(in_memory_model)) < 0.02


@pytest.mark.parametrize("size", [150, 200])
@pytest.mark.parametrize("checkpoint", ["float_checkpoint", "tied_checkpoint"])
def test_resize_preserves_existing_tokens(checkpoint, size, request, tmp_path):
    model = load_quantized(request.getfixturevalue(checkpoint), LowBitConfig())
    before = compute_outputs(model)
    common_size = min(size, 160)
    assert model.resize_token_embeddings(size).num_embeddings == model.config.vocab_size == size
    assert torch.equal(compute_outputs(model)[..., :common_size], before[..., :common_size])
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == (checkpoint == "tied_checkpoint")
    embedding = model.model.embed_tokens.dequantize()
    assert size < 160 or compute_relative_error(embedding[160:].mean(0), embedding[:160].mean(0)) < 0.1
    ids = torch.tensor([[1, size - 1]])
    model.save_pretrained(tmp_path)
    assert torch.equal(
        compute_outputs(AutoModelForCausalLM.from_pretrained(tmp_path), ids), compute_outputs(model, ids)
    )


def test_casts_preserve_packed_bytes(tied_checkpoint, tmp_path):
    model = load_quantized(tied_checkpoint)
    packed = model.lm_head.get_packed_weight().data.clone()
    expected = compute_outputs(model)
    casts = {torch.float16: model.half, torch.float32: model.float, torch.bfloat16: lambda: model.to(torch.bfloat16)}
    for dtype, cast in casts.items():
        assert cast() is model and compute_outputs(model).dtype == model.dtype == dtype
        assert (
            torch.equal(model.lm_head.get_packed_weight().data, packed)
            and compute_relative_error(compute_outputs(model), expected) < 0.04
        )
    model.save_pretrained(tmp_path)
    assert compute_outputs(AutoModelForCausalLM.from_pretrained(tmp_path)).dtype == torch.bfloat16


def test_untied_embedding_has_low_quantization_error(float_checkpoint):
    embedding = AutoModelForCausalLM.from_pretrained(float_checkpoint).model.embed_tokens.weight
    assert compute_relative_error(load_quantized(float_checkpoint).model.embed_tokens.dequantize(), embedding) < 0.03


@pytest.mark.parametrize("checkpoint", ["float_checkpoint", "tied_checkpoint"])
def test_embedding_qtype_applies_to_embedding_and_tied_head(checkpoint, request):
    rows = report(load_quantized(request.getfixturevalue(checkpoint), LowBitConfig(embedding_qtype="sym_int4")))
    assert rows["model.embed_tokens"].qtype == "sym_int4"
    assert (rows["lm_head"].qtype == "sym_int4") == (checkpoint == "tied_checkpoint")


@pytest.mark.parametrize("device", ["cpu", "disk"])
@pytest.mark.parametrize("is_saved", [False, True])
def test_embedding_device_keeps_embedding_on_cpu(float_checkpoint, quantized_checkpoint, tmp_path, device, is_saved):
    model = load_quantized(
        quantized_checkpoint if is_saved else float_checkpoint, LowBitConfig(balance=False, embedding_device=device)
    )
    embedding = model.model.embed_tokens
    assert torch.equal(compute_outputs(model), compute_outputs(load_quantized(float_checkpoint)))
    if sys.platform == "linux":
        assert bool(get_mapped_file(embedding.weight)) == (is_saved or device == "disk")
    model.save_pretrained(tmp_path / "again")
    assert (tmp_path / "again/model.safetensors").read_bytes() == (
        quantized_checkpoint / "model.safetensors"
    ).read_bytes()
    model.to("meta")
    assert model.lm_head.weight.is_meta and embedding.weight.device.type == "cpu"
    assert embedding(INPUT_IDS).is_meta
    assert model.device.type == model.model.device.type == "meta"  # where `pipeline` and `generate` put the inputs
