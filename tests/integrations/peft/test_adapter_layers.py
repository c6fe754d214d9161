"""PEFT on quantized models, against PEFT on the float models that hold the same weights."""

import copy
import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import hf_lowbit
from hf_lowbit import FormatError, LowBitConfig, LowBitLinear, export_float
from hf_lowbit.layers import QuantizedLayer
from tests.support.models import (
    INPUT_IDS,
    SMOLLM_REPO_ID,
    build_tiny_model,
    compute_outputs,
    load_quantized,
    make_dequantized_model,
    save_tiny_model,
)

peft = pytest.importorskip("peft")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

STACKS = ["experts.gate_up_proj", "experts.down_proj"]
MOE = {"num_local_experts": 4, "num_experts_per_tok": 4, "head_dim": 16}


def make_lora_config(targets="all-linear", **options):
    return peft.LoraConfig(r=4, lora_alpha=8, target_modules=targets, **options)


def build_quantized(directory, model_type="llama", config=None, **options):
    return load_quantized(save_tiny_model(directory / "float", model_type, **options), config)


def perturb_adapters(model, size=0.05):
    """Stand in for training."""
    generator = torch.Generator().manual_seed(1)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += size * torch.randn(parameter.shape, generator=generator)
    return model.eval()


def add_adapter(model, config, size=0.05):
    torch.manual_seed(0)
    return perturb_adapters(peft.get_peft_model(model, copy.deepcopy(config)), size)


def compute_distance(values, reference):
    return ((values - reference).float().norm() / reference.float().norm()).item()


def compute_gradients(model):
    torch.manual_seed(0)
    model.train()(INPUT_IDS, labels=INPUT_IDS).loss.backward()
    model.eval()
    return torch.cat([parameter.grad.flatten() for parameter in model.parameters() if parameter.requires_grad])


def get_bit_widths(model):
    layers = [layer for layer in model.base_model.layers.modules() if isinstance(layer, QuantizedLayer)]
    return {layout.encoding.bits for layer in layers for layout in layer.layouts.values()}


CASES = {
    "lora": ("llama", {}, make_lora_config()),
    "dora": ("qwen2", {}, make_lora_config(use_dora=True, lora_dropout=0.1)),
    "conv1d": ("gpt2", {}, make_lora_config(use_dora=True, fan_in_fan_out=True)),
    "bias": ("qwen2", {}, make_lora_config(["q_proj"], lora_bias=True)),
    "pissa": ("llama", {}, make_lora_config(init_lora_weights="pissa")),
    "olora": ("llama", {}, make_lora_config(init_lora_weights="olora")),
    "saved modules": (
        "llama",
        {"tie_word_embeddings": True},
        make_lora_config(["q_proj"], modules_to_save=["lm_head", "mlp"]),
    ),
    "tied head": ("llama", {"tie_word_embeddings": True}, make_lora_config(["lm_head"])),
    "embedding": ("llama", {"tie_word_embeddings": False}, make_lora_config(["embed_tokens", "lm_head"])),
    "experts": ("mixtral", MOE, make_lora_config(["q_proj"], target_parameters=STACKS)),
    "transposed experts": ("gpt_oss", MOE, make_lora_config(["q_proj"], target_parameters=STACKS)),
    "ia3": ("llama", {}, peft.IA3Config()),
    "loha": ("llama", {}, peft.LoHaConfig(r=4, target_modules=["q_proj", "down_proj"])),
}


@pytest.mark.parametrize("case", CASES)
def test_adapters_train_merge_and_reload(tmp_path, case):
    model_type, options, config = CASES[case]
    base = build_quantized(tmp_path, model_type, LowBitConfig(balance=False, embedding_qtype="sym_int8"), **options)
    reference = add_adapter(make_dequantized_model(base), config)
    model = add_adapter(base, config)
    before = compute_outputs(model)
    assert compute_distance(before, compute_outputs(reference)) < 0.02
    assert compute_distance(compute_gradients(model), compute_gradients(reference)) < 0.05

    model.save_pretrained(tmp_path / "adapter")
    base = load_quantized(tmp_path / "float", LowBitConfig(balance=False, embedding_qtype="sym_int8"))
    assert compute_distance(compute_outputs(peft.PeftModel.from_pretrained(base, tmp_path / "adapter")), before) < 0.01

    model.merge_adapter()
    model.unmerge_adapter()
    assert torch.equal(compute_outputs(model), before)
    merged = model.merge_and_unload()
    assert compute_distance(compute_outputs(merged), before) < 0.02
    merged.save_pretrained(tmp_path / "merged")
    assert torch.equal(
        compute_outputs(AutoModelForCausalLM.from_pretrained(tmp_path / "merged")), compute_outputs(merged)
    )

    export_float(merged, tmp_path / "plain", torch.float32, max_shard_size="50KB")
    plain, info = AutoModelForCausalLM.from_pretrained(tmp_path / "plain", output_loading_info=True)
    assert not any(info.values()) and not hasattr(plain.config, "quantization_config")
    assert compute_distance(compute_outputs(plain), compute_outputs(reference)) < 0.02


@pytest.mark.parametrize("options", [{}, {"use_dora": True}, {"init_lora_weights": "pissa"}])
def test_a_merge_keeps_an_update_far_below_one_step(tmp_path, options):
    base = build_quantized(tmp_path)
    floats = make_dequantized_model(base)
    start = copy.deepcopy(floats.state_dict())
    expected = add_adapter(floats, make_lora_config(**options), 1e-3).merge_and_unload().state_dict()
    merged = add_adapter(base, make_lora_config(**options), 1e-3).merge_and_unload()
    assert get_bit_widths(merged) == {4}
    for name, weight in make_dequantized_model(merged).state_dict().items():
        if "_proj" in name:
            assert compute_distance(weight - start[name], expected[name] - start[name]) < 0.01


def test_a_merged_model_is_an_ordinary_one(tmp_path):
    model = add_adapter(build_quantized(tmp_path), make_lora_config(["q_proj", "lm_head"]))
    before = compute_outputs(model)
    merged = model.merge_and_unload()
    assert torch.equal(compute_outputs(merged), before)
    assert isinstance(merged.lm_head, LowBitLinear)
    assert torch.equal(compute_outputs(copy.deepcopy(merged)), before)
    hf_lowbit.save(merged, tmp_path / "one.safetensors")
    assert torch.equal(compute_outputs(hf_lowbit.load(build_tiny_model(), tmp_path / "one.safetensors")), before)
    merged.resize_token_embeddings(170)
    torch.testing.assert_close(compute_outputs(merged)[..., :160], before)
    again = add_adapter(merged, make_lora_config(["q_proj"], use_dora=True))
    before = compute_outputs(again)
    assert compute_distance(compute_outputs(again.merge_and_unload()), before) < 0.02


def test_a_broken_adapter_is_not_merged(tmp_path):
    for options in ({}, {"use_dora": True}):
        base = build_quantized(tmp_path)
        before = compute_outputs(base)
        model = add_adapter(base, make_lora_config(["q_proj"], **options), float("nan"))
        with pytest.raises(ValueError, match="not finite"):
            model.merge_adapter()
        assert torch.equal(compute_outputs(model.unload()), before)


def test_a_checkpoint_that_lacks_its_update_is_refused(tmp_path):
    add_adapter(build_quantized(tmp_path), make_lora_config(["q_proj"])).merge_and_unload().save_pretrained(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    del tensors["model.layers.1.self_attn.q_proj.update_up"]
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, tmp_path / "model.safetensors")
    with pytest.raises(FormatError, match=r"1.self_attn.q_proj.update_up"):
        AutoModelForCausalLM.from_pretrained(tmp_path)


def test_export_is_bf16_keeps_ties_and_overwrites_nothing(tmp_path):
    model = add_adapter(build_quantized(tmp_path, tie_word_embeddings=True), make_lora_config())
    with pytest.raises(TypeError, match="merge_and_unload"):
        export_float(model, tmp_path / "plain")
    merged = model.merge_and_unload()
    with pytest.raises(FileExistsError):
        export_float(merged, tmp_path / "float")
    export_float(merged, tmp_path / "plain")
    expected = make_dequantized_model(merged).bfloat16().state_dict()
    del expected["lm_head.weight"]
    torch.testing.assert_close(load_file(tmp_path / "plain/model.safetensors"), dict(expected), rtol=0, atol=0)
    assert json.loads((tmp_path / "plain/config.json").read_text())["tie_word_embeddings"]


@pytest.mark.parametrize("autocast", [False, True])
def test_bf16_training_with_dropout(tmp_path, autocast):
    base = build_quantized(tmp_path).bfloat16()
    models = [add_adapter(each, make_lora_config(lora_dropout=0.2)) for each in (make_dequantized_model(base), base)]
    with torch.autocast("cpu", enabled=autocast):
        expected, found = map(compute_gradients, models)
    assert compute_distance(found, expected) < 0.05


@pytest.mark.parametrize("reentrant", [False, True])
def test_preparing_turns_on_checkpointing(tmp_path, reentrant):
    expected = compute_gradients(add_adapter(build_quantized(tmp_path), make_lora_config()))
    model = peft.prepare_model_for_kbit_training(build_quantized(tmp_path), True, {"use_reentrant": reentrant})
    assert model.is_gradient_checkpointing
    torch.testing.assert_close(compute_gradients(add_adapter(model, make_lora_config())), expected)


@pytest.mark.parametrize("options", [{}, {"use_dora": True, "lora_dropout": 0.1}])
def test_the_backward_pass_stores_no_float_weight(tmp_path, options):
    model = add_adapter(build_quantized(tmp_path), make_lora_config(["gate_proj", "down_proj"], **options)).train()
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor) or tensor, lambda tensor: tensor):
        model(INPUT_IDS, labels=INPUT_IDS).loss.backward()
    assert any(tensor.dtype == torch.uint8 for tensor in kept)
    shapes = {tuple(sorted(tensor.shape)) for tensor in kept if tensor.is_floating_point()}
    assert not shapes & {(64, 96), (64, 160), (32, 64)}


def test_transformers_own_adapter_calls_and_offloading(tmp_path):
    model = add_adapter(build_quantized(tmp_path), make_lora_config())
    model.save_pretrained(tmp_path / "adapter")
    base = load_quantized(tmp_path / "float")
    base.load_adapter(str(tmp_path / "adapter"))
    assert torch.equal(compute_outputs(base), compute_outputs(model))

    places = dict.fromkeys(["model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb", "lm_head"], "cpu")
    places["model.layers.1"] = "disk"
    base = load_quantized(tmp_path / "float", device_map=places, offload_folder=tmp_path / "offload")
    offloaded = add_adapter(base, make_lora_config())
    assert compute_distance(compute_outputs(offloaded), compute_outputs(model)) < 0.01
    assert compute_distance(compute_outputs(offloaded.merge_and_unload()), compute_outputs(model)) < 0.01


@pytest.mark.slow
def test_smollm_keeps_a_small_merge():
    base = load_quantized(SMOLLM_REPO_ID, dtype=torch.float32)
    untuned = compute_outputs(base)
    model = add_adapter(base, make_lora_config(["q_proj"]), 0.01)
    tuned = compute_outputs(model)
    assert compute_distance(compute_outputs(model.merge_and_unload()), tuned) < 0.1 * compute_distance(untuned, tuned)
