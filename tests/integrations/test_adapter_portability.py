"""Adapters that include base weights, or that exist before quantization, against the float model."""

import copy

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import hf_lowbit
from hf_lowbit import LowBitConfig
from hf_lowbit.layers import QuantizedLayer
from tests.support.models import (
    INPUT_IDS,
    build_tiny_model,
    compute_outputs,
    load_quantized,
    make_dequantized_model,
    save_tiny_model,
)
from tests.support.tokenizer import save_tokenizer
from tests.support.weights import compute_relative_error

peft = pytest.importorskip("peft")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


def add_lora(model, targets=("q_proj",), **options):
    torch.manual_seed(0)
    options = {"r": 4, "lora_alpha": 1, "init_lora_weights": False} | options
    return peft.get_peft_model(model, peft.LoraConfig(target_modules=targets, **options)).eval()


def get_packed_bytes(model):
    layers = [layer for layer in model.modules() if isinstance(layer, QuantizedLayer)]
    return [layer.get_packed_weight().data.numpy().tobytes() for layer in layers]


def load_base(directory, qtype, vocab_size=160):
    config = LowBitConfig(qtype, balance=False, embedding_qtype=qtype)
    model = load_quantized(directory, config) if qtype else AutoModelForCausalLM.from_pretrained(directory)
    model.resize_token_embeddings(vocab_size, mean_resizing=False)
    return model


def load_adapter(model, directory, library):
    if library == "peft":
        return peft.PeftModel.from_pretrained(model, directory)
    model.load_adapter(str(directory))
    return model


@pytest.mark.parametrize("library", ["peft", "transformers"])
@pytest.mark.parametrize("is_tied", [False, True])
@pytest.mark.parametrize(("source", "target"), [(None, "sym_int8"), ("sym_int8", None), ("sym_int8", "sym_int8")])
def test_added_tokens_transfer_between_bases(tmp_path, source, target, is_tied, library):
    directory = save_tiny_model(tmp_path / "float", tie_word_embeddings=is_tied)
    model = add_lora(load_base(directory, source, 163))
    model.save_pretrained(tmp_path / "adapter")
    assert all(
        value.is_floating_point() for value in load_file(tmp_path / "adapter/adapter_model.safetensors").values()
    )
    base = load_base(directory, target, 163)  # its new rows are other random values
    footprint = [len(each) for each in get_packed_bytes(base)]
    loaded = load_adapter(base, tmp_path / "adapter", library)
    input_ids = torch.tensor([[160, 5, 162, 161]])
    assert compute_relative_error(compute_outputs(loaded, input_ids), compute_outputs(model, input_ids)) < 0.03
    assert [len(each) for each in get_packed_bytes(base)] == footprint
    assert target is None or (base.lm_head.weight is base.model.embed_tokens.weight) == is_tied


@pytest.mark.parametrize("library", ["peft", "transformers"])
@pytest.mark.parametrize("is_source_quantized", [False, True])
@pytest.mark.parametrize("qtype", ["sym_int4", "sym_int8"])
def test_a_head_adapter_leaves_the_bytes_unchanged(tmp_path, qtype, is_source_quantized, library):
    directory = save_tiny_model(tmp_path / "float")
    config = LowBitConfig(qtype, embedding_qtype=qtype)
    base = load_quantized(directory, config)
    source = copy.deepcopy(base) if is_source_quantized else load_base(directory, None)
    add_lora(source, ["lm_head"]).save_pretrained(tmp_path / "adapter")
    expected = add_lora(copy.deepcopy(base), ["lm_head"])
    loaded = load_adapter(base, tmp_path / "adapter", library)
    assert get_packed_bytes(loaded) == get_packed_bytes(expected)
    assert torch.equal(compute_outputs(loaded), compute_outputs(expected))


def test_embeddings_that_were_trained_as_floats_take_effect(tmp_path):
    directory = save_tiny_model(tmp_path / "float")
    model = add_lora(load_base(directory, None))
    weight = model.get_input_embeddings().weight
    change = 0.002 * torch.randn_like(weight)
    weight.data += change
    model.save_pretrained(tmp_path / "adapter", save_embedding_layers=True)
    loaded = peft.PeftModel.from_pretrained(load_base(directory, "sym_int4"), tmp_path / "adapter")
    assert (loaded.get_input_embeddings().weight - weight).norm() < 0.2 * change.norm()


def test_a_merged_head_is_saved_with_its_update(tmp_path):
    merged = add_lora(load_base(save_tiny_model(tmp_path), "sym_int4"), ["lm_head"]).merge_and_unload()
    expected_head = make_dequantized_model(merged).lm_head.weight
    model = add_lora(merged, ["lm_head"])
    expected = compute_outputs(model)
    state_dict = peft.get_peft_model_state_dict(model)
    assert not any("update" in key for key in state_dict)
    torch.testing.assert_close(state_dict["base_model.model.lm_head.base_layer.weight"], expected_head)
    peft.set_peft_model_state_dict(model, state_dict, ignore_mismatched_sizes=True)
    assert torch.equal(compute_outputs(model), expected)


def test_transformers_saves_an_adapter_with_floats(tmp_path):
    model = load_base(save_tiny_model(tmp_path / "float", tie_word_embeddings=True), "sym_int8", 163)
    model.add_adapter(peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
    model.save_pretrained(tmp_path / "adapter")
    loaded = load_adapter(load_base(tmp_path / "float", None, 163), tmp_path / "adapter", "transformers")
    assert compute_relative_error(compute_outputs(loaded), compute_outputs(model)) < 0.03


def test_tied_floats_are_rounded_once(tmp_path):
    model = load_base(save_tiny_model(tmp_path, tie_word_embeddings=True), "sym_int8")
    values = torch.randn(160, 64)
    model.load_state_dict({"lm_head.weight": values, "model.embed_tokens.weight": values}, strict=False)
    assert compute_relative_error(model.lm_head.weight, values) < 0.01


@pytest.mark.parametrize("is_tied", [False, True])
def test_trained_tokens_survive_a_merge(tmp_path, is_tied):
    base = load_base(save_tiny_model(tmp_path / "float", tie_word_embeddings=is_tied), "sym_int4")
    model = add_lora(base, trainable_token_indices=[5, 17])
    model(INPUT_IDS, labels=INPUT_IDS).loss.backward()
    rows = base.model.embed_tokens.token_adapter.trainable_tokens_delta["default"]
    change = 0.001 * rows.grad.sign()
    rows.data -= change
    merged = model.merge_and_unload()
    assert (merged.model.embed_tokens.weight[[5, 17]] - rows).norm() < 0.2 * change.norm()
    merged.save_pretrained(tmp_path / "merged")
    assert torch.equal(
        compute_outputs(AutoModelForCausalLM.from_pretrained(tmp_path / "merged")), compute_outputs(merged)
    )


@pytest.mark.parametrize("options", [{}, {"use_dora": True, "modules_to_save": ["lm_head"]}])
def test_quantizing_keeps_adapters_trainable_and_mergeable(options):
    model = add_lora(build_tiny_model(), **options)
    expected = compute_outputs(model)
    trainable = {name: value for name, value in model.named_parameters() if value.requires_grad}
    hf_lowbit.quantize(model, LowBitConfig("sym_int8", embedding_qtype="sym_int8"))
    model(INPUT_IDS, labels=INPUT_IDS).loss.backward()
    assert all(model.get_parameter(name) is value and value.grad is not None for name, value in trainable.items())
    assert compute_relative_error(compute_outputs(model), expected) < 0.03
    packed_bytes = get_packed_bytes(model)
    assert len(packed_bytes) == 16
    model.merge_adapter()
    assert compute_relative_error(compute_outputs(model), expected) < 0.03
    model.unmerge_adapter()
    assert get_packed_bytes(model) == packed_bytes


def test_an_adapter_that_was_merged_before_quantizing_unmerges():
    model = add_lora(build_tiny_model(), lora_alpha=8)
    model.merge_adapter()
    hf_lowbit.quantize(model, LowBitConfig("sym_int8", balance=False))
    model.unmerge_adapter()
    assert compute_relative_error(compute_outputs(model.unload()), compute_outputs(build_tiny_model())) < 0.03


def test_quantizing_keeps_adapters_on_experts():
    base = build_tiny_model("mixtral", num_local_experts=4, num_experts_per_tok=4, head_dim=16)
    model = add_lora(base, target_parameters=["experts.gate_up_proj", "experts.down_proj"])
    expected = compute_outputs(model)
    hf_lowbit.quantize(model, "sym_int8")
    assert compute_relative_error(compute_outputs(model), expected) < 0.03
    assert isinstance(base.model.layers[0].mlp.experts.get_base_layer(), QuantizedLayer)


def test_switching_adapters_keeps_the_base_packed(tmp_path):
    base = load_base(save_tiny_model(tmp_path, tie_word_embeddings=True), "sym_int4").bfloat16()
    expected = get_packed_bytes(base)
    model = add_lora(peft.prepare_model_for_kbit_training(base), modules_to_save=["lm_head"], bias="all")
    model.add_adapter("other", peft.LoraConfig(target_modules=["v_proj"], modules_to_save=["embed_tokens"]))
    with model.disable_adapter():
        compute_outputs(model)
    model.set_adapter("other")
    model.set_requires_grad("default")
    model.delete_adapter("default")
    model.train()(INPUT_IDS, labels=INPUT_IDS).loss.backward()
    assert sorted(get_packed_bytes(model)) == sorted(expected)


def test_a_merged_bf16_model_reloads_to_identical_logits(tmp_path, monkeypatch):
    monkeypatch.setattr("hf_lowbit.kernels.upcast.get_compute_dtype", lambda dtype, device: torch.float32)
    base = load_quantized(save_tiny_model(tmp_path / "float", initializer_range=0.1), dtype=torch.bfloat16)
    merged = add_lora(base, "all-linear").merge_and_unload()
    merged.save_pretrained(tmp_path / "merged")
    input_ids = torch.arange(64)[None]
    reloaded = AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    assert torch.equal(compute_outputs(reloaded, input_ids), compute_outputs(merged, input_ids))


def test_initializers_that_need_float_weights_are_refused(tmp_path):
    model = load_quantized(save_tiny_model(tmp_path))
    expected = compute_outputs(model)
    with pytest.raises(ValueError, match="replace_lora_weights_loftq"):
        add_lora(model, init_lora_weights="loftq", loftq_config=peft.LoftQConfig())
    with pytest.raises(ValueError, match="LoRA-GA"):
        peft.preprocess_loraga(model, peft.LoraConfig(), lambda: None)
    assert torch.equal(compute_outputs(model), expected)


@pytest.mark.parametrize("model_type", ["llama", "gpt2"])
def test_loftq_reduces_the_quantization_error(tmp_path, model_type):
    expected = compute_outputs(build_tiny_model(model_type))
    base = load_quantized(save_tiny_model(tmp_path, model_type))
    model = add_lora(base, "all-linear", r=16, lora_alpha=64, init_lora_weights=True)
    initial = compute_outputs(model)
    peft.replace_lora_weights_loftq(model, callback=lambda model, name: False)
    assert torch.equal(compute_outputs(model), initial)
    peft.replace_lora_weights_loftq(model)
    assert compute_relative_error(compute_outputs(model), expected) < 0.9 * compute_relative_error(initial, expected)


def test_reference_sync_averages_floats_and_keeps_the_bytes(tmp_path):
    callbacks = pytest.importorskip("trl.trainer.callbacks")
    model = load_quantized(save_tiny_model(tmp_path))
    reference = copy.deepcopy(model)
    model.model.norm.weight.data += 1
    callbacks.SyncRefModelCallback._sync_target_model(model, reference, 0.6)
    assert get_packed_bytes(reference) == get_packed_bytes(model)
    torch.testing.assert_close(reference.model.norm.weight.data, torch.full((64,), 1.6))


def test_dpo_without_an_adapter_computes_the_loss_of_the_dequantized_model(tmp_path):
    trl = pytest.importorskip("trl")
    dataset = pytest.importorskip("datasets").Dataset.from_list(
        [{"prompt": "w5 w6", "chosen": " w8", "rejected": " w9"}]
    )
    model = load_quantized(save_tiny_model(tmp_path / "float", initializer_range=0.1))
    reference = copy.deepcopy(model)
    model.model.layers[0].input_layernorm.weight.data += 0.01 * torch.randn(64)
    save_tokenizer(tmp_path, pad_token="w0", eos_token="w2")
    tokenizer = AutoTokenizer.from_pretrained(tmp_path)
    options = trl.DPOConfig(tmp_path, use_cpu=True, bf16=False, beta=1.0)
    losses = []
    for pair in ((model, reference), map(make_dequantized_model, (model, reference))):
        trainer = trl.DPOTrainer(
            *pair, args=options, train_dataset=dataset, eval_dataset=dataset, processing_class=tokenizer
        )
        losses.append(trainer.evaluate()["eval_loss"])
    assert losses[0] == pytest.approx(losses[1], abs=1e-4)


def test_an_offloaded_merged_model_saves(tmp_path):
    device_map = {"model.layers": "disk", "model.embed_tokens": "cpu", "model.norm": "cpu", "lm_head": "cpu"}
    device_map["model.rotary_emb"] = "cpu"
    base = load_quantized(
        save_tiny_model(tmp_path / "float"), device_map=device_map, offload_folder=tmp_path / "offload"
    )
    merged = add_lora(base, "all-linear").merge_and_unload()
    merged.save_pretrained(tmp_path / "merged")
    assert (
        compute_relative_error(
            compute_outputs(AutoModelForCausalLM.from_pretrained(tmp_path / "merged")), compute_outputs(merged)
        )
        < 0.01
    )
