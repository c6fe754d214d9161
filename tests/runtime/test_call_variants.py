"""Calls whose result depends on something that the probe of a trace does not show."""

import gc
import weakref

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import InstructBlipQFormerConfig, InstructBlipQFormerModel

from hf_lowbit import LowBitConfig, quantize
from tests.support.families import build_family
from tests.support.parity import force_eager
from tests.support.runtime import assert_matches_eager, record_eager_matmuls
from tests.support.tiny_models import build_reduced_model

TOLERANCE = 1e-4
INPUT_IDS = torch.randint(3, 100, (3, 64), generator=torch.Generator().manual_seed(0))


def quantize_to_fp16(model):
    return quantize(model.eval(), LowBitConfig("fp16", balance=False))


def test_base_model_ignores_logits_to_keep(build_pair):
    model, _ = build_pair()
    assert model.model(INPUT_IDS, logits_to_keep=1).last_hidden_state.shape[:2] == INPUT_IDS.shape
    assert_matches_eager(lambda: model.model(INPUT_IDS, logits_to_keep=1).last_hidden_state, TOLERANCE)


def test_trace_restores_submodules_that_a_short_input_replaces():
    model = quantize_to_fp16(build_reduced_model("big_bird", block_size=4, num_random_blocks=1))
    modules = list(model.modules())
    assert_matches_eager(lambda: model(INPUT_IDS).logits, TOLERANCE, eager_matmul_count=None)
    assert list(model.modules()) == modules


def test_tokens_after_a_fixed_index_use_their_own_layers():
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "encoder_hidden_size": 64, "intermediate_size": 128, "vocab_size": 160}
    config = InstructBlipQFormerConfig(**sizes, num_hidden_layers=2, num_attention_heads=4, initializer_range=0.1)
    model = quantize_to_fp16(InstructBlipQFormerModel(config))
    inputs = {"query_embeds": torch.randn(3, 8, 64), "encoder_hidden_states": torch.randn(3, 5, 64)}
    assert_matches_eager(lambda: model(INPUT_IDS, **inputs).last_hidden_state, TOLERANCE, eager_matmul_count=None)


def test_default_mask_hides_pad_tokens():
    encoder = quantize_to_fp16(build_reduced_model("t5gemma")).get_encoder()
    input_ids = INPUT_IDS[:, :12].clone()
    input_ids[:, -3:] = encoder.config.pad_token_id
    assert_matches_eager(lambda: encoder(input_ids).last_hidden_state, TOLERANCE, eager_matmul_count=None)


def test_model_that_returns_its_mask_is_called_without_one():
    model = quantize_to_fp16(build_family("qwen2_audio")[0])
    assert_matches_eager(lambda: model(INPUT_IDS).logits, TOLERANCE, eager_matmul_count=None)
    assert model(INPUT_IDS).attention_mask is None


def test_default_positions_continue_after_an_image():
    vision_config = {"patch_size": 4, "out_hidden_size": 64, "deepstack_visual_indexes": [0]}
    model = quantize_to_fp16(build_reduced_model("qwen3_vl", vision_config=vision_config))
    input_ids = INPUT_IDS[:1, :20].clone()
    input_ids[:, 2:18] = model.config.image_token_id
    image = {
        "pixel_values": torch.randn(64, 96, generator=torch.Generator().manual_seed(0)),
        "image_grid_thw": torch.tensor([[1, 8, 8]]),
        "mm_token_type_ids": (input_ids == model.config.image_token_id).int(),
    }

    def compute_next_logits():
        return model(INPUT_IDS[:1, :1], cache=model(input_ids, **image).cache).logits

    assert_matches_eager(compute_next_logits, TOLERANCE, eager_matmul_count=None)


def test_default_positions_that_restart_at_zero():
    model = quantize_to_fp16(build_reduced_model("bamba"))

    def compute_next_logits():
        return model(INPUT_IDS[:, :1], cache=model(INPUT_IDS[:, :9]).cache).logits

    assert_matches_eager(compute_next_logits, TOLERANCE, eager_matmul_count=None)


def test_decoding_attends_to_a_cached_image():
    original, inputs = build_family("mllama")
    model = quantize_to_fp16(original)
    options = {"max_new_tokens": 3, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    assert_matches_eager(
        lambda: torch.stack(model.generate(**inputs, **options).logits), TOLERANCE, eager_matmul_count=None
    )


def test_short_padding_mask_raises_as_in_eager_execution():
    model = quantize_to_fp16(build_reduced_model("mamba2"))
    mask = torch.tensor([[0, 1, 1]] * 3)
    with force_eager(), pytest.raises(RuntimeError, match="must match"):
        model(INPUT_IDS, attention_mask=mask)
    with pytest.raises(RuntimeError, match="must match"):
        model(INPUT_IDS, attention_mask=mask)


@pytest.mark.parametrize("model_type", ["llama", "qwen3_5_text"])
def test_deleted_model_is_freed_without_the_cycle_collector(build_pair, model_type):
    model, _ = build_pair(model_type)
    references = [weakref.ref(each) for each in (*model.modules(), *model.parameters())]
    gc.disable()
    try:
        model(INPUT_IDS, labels=INPUT_IDS)  # the outermost trace fails
        model.generate(INPUT_IDS, max_new_tokens=2)
        del model
        assert not any(reference() is not None for reference in references)
    finally:
        gc.enable()


def test_deleted_model_is_freed_although_a_hook_refers_to_it(build_pair):
    model, _ = build_pair()
    model.model.layers[0].mlp.register_forward_hook(lambda *_, owner=model: None)
    model(INPUT_IDS)
    reference = weakref.ref(model)
    del model
    gc.collect()
    assert reference() is None


def test_mtp_layers_load_from_the_float_checkpoint(tmp_path, monkeypatch):
    original = build_reduced_model("glm4_moe", num_nextn_predict_layers=1, num_mtp_layers=1)
    original.save_pretrained(tmp_path)
    monkeypatch.setattr(type(original), "_keys_to_ignore_on_load_unexpected", [r"model\.layers\.2.*"])
    tensors = load_file(tmp_path / "model.safetensors")
    tensors |= {name.replace("layers.1.", "layers.2."): x.clone() for name, x in tensors.items() if "layers.1." in name}
    tensors |= {f"model.layers.2.{name}.weight": torch.ones(64) for name in ("enorm", "hnorm", "shared_head.norm")}
    tensors["model.layers.2.eh_proj.weight"] = torch.eye(64, 128)
    save_file(tensors, tmp_path / "model.safetensors")
    model = type(original).from_pretrained(tmp_path, quantization_config=LowBitConfig("fp16", balance=False))
    options = {"input_ids": INPUT_IDS[:1, :9], "do_sample": False, "min_new_tokens": 10, "max_new_tokens": 10}
    expected = model.generate(**options)
    with record_eager_matmuls() as names:
        assert torch.equal(model.generate(**options, use_mtp=True), expected)
    assert 0 < len(names) <= 10  # the output head, for each draft
