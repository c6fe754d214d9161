"""Tiny models in third-party quantized formats, loaded through `from_pretrained`."""

import json
import warnings

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModel, AutoModelForCausalLM

from hf_lowbit import LowBitConfig
from hf_lowbit.formats import FormatError
from hf_lowbit.layers import QuantizedLayer
from hf_lowbit.layers.quantized_tensor import QuantizedTensor
from tests.support.models import build_tiny_model, compute_outputs, load_quantized, make_dequantized_model
from tests.support.third_party_checkpoints import (
    is_projection,
    make_tensor_factory,
    overwrite_checkpoint,
    save_third_party_checkpoint,
)
from tests.support.third_party_packers import (
    FP8_CONFIG,
    GroupQuantizedMatrix,
    add_key_prefix,
    make_awq_config,
    make_compressed_tensors_config,
    make_fp8_tensors,
    make_gptq_config,
    make_mxfp4_tensors,
)

Q_PROJ = "model.layers.0.self_attn.q_proj"


def load_without_warnings(directory, config=None, **load_options):
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        model, loading_info = load_quantized(
            directory, config or LowBitConfig(), output_loading_info=True, **load_options
        )
    assert not any(loading_info.values())
    return model


def assert_matches_reference(model, reference):
    torch.testing.assert_close(
        dict(make_dequantized_model(model).state_dict()), dict(reference.state_dict()), rtol=0, atol=0
    )
    assert (compute_outputs(model) - compute_outputs(reference)).norm() < 0.04 * compute_outputs(reference).norm()


def assert_round_trips(model, directory):
    model.save_pretrained(directory / "saved", max_shard_size="20KB")
    assert torch.equal(
        compute_outputs(AutoModelForCausalLM.from_pretrained(directory / "saved")), compute_outputs(model)
    )


def get_quantized_module_names(model):
    return {name for name, module in model.named_modules() if isinstance(module, QuantizedLayer)}


@pytest.mark.parametrize(
    ("quantization_config", "make_tensors", "model_options"),
    [
        (None, None, {}),
        (make_gptq_config(group_size=-1), make_tensor_factory(group_size=-1), {"intermediate_size": 160}),
        (
            make_gptq_config(3, 24),
            make_tensor_factory(bits=3, group_size=24),
            {"model_type": "qwen2", "tie_word_embeddings": True},
        ),
        (None, None, {"model_type": "gpt2"}),
        (None, None, {"model_type": "phi3"}),
        (make_awq_config(), make_tensor_factory(GroupQuantizedMatrix.pack_awq_gemm), {}),
        (
            make_awq_config("gemv_fast"),
            make_tensor_factory(GroupQuantizedMatrix.pack_awq_interleaved),
            {"intermediate_size": 128},
        ),
        (
            make_compressed_tensors_config(),
            make_tensor_factory(GroupQuantizedMatrix.pack_compressed_tensors, shuffled=True),
            {"model_type": "mixtral"},
        ),
        (FP8_CONFIG, make_fp8_tensors, {"model_type": "qwen3_moe", "moe_intermediate_size": 160}),
    ],
)
def test_import_is_exact_and_round_trips(tmp_path, quantization_config, make_tensors, model_options):
    reference = save_third_party_checkpoint(tmp_path, quantization_config, make_tensors, **model_options)
    model = load_without_warnings(tmp_path, LowBitConfig("sym_int4") if quantization_config is None else None)
    assert all(
        isinstance(parameter, QuantizedTensor)
        for name, parameter in model.named_parameters()
        if parameter.ndim > 1 and ".0." in name and "gate." not in name
    )
    assert_matches_reference(model, reference)
    assert_round_trips(model, tmp_path)


@pytest.mark.parametrize("shuffled", [False, True])
def test_gate_and_up_experts_are_split_only_if_their_column_orders_differ(tmp_path, shuffled):
    reference = save_third_party_checkpoint(
        tmp_path,
        make_tensors=make_tensor_factory(shuffled=shuffled),
        model_type="mixtral",
        extra_tensors={".bias": torch.zeros(64)},
    )
    model = load_without_warnings(tmp_path)
    assert ("gate_proj" in model.model.layers[0].mlp.experts.layouts) == shuffled
    assert_matches_reference(model, reference)
    assert_round_trips(model, tmp_path)


def test_quantized_routers_and_partly_quantized_experts_are_dequantized(tmp_path):
    reference = save_third_party_checkpoint(
        tmp_path, model_type="mixtral", should_quantize=lambda name: "layers" in name and ".0.w1" not in name
    )
    model = load_without_warnings(tmp_path)
    assert all("self_attn" in name for name in get_quantized_module_names(model))
    assert_matches_reference(model, reference)


def test_gpt_oss_mxfp4_experts_import_exactly(tmp_path):
    reference = build_tiny_model(
        "gpt_oss", num_local_experts=4, num_experts_per_tok=4, head_dim=16, intermediate_size=64
    )
    reference.save_pretrained(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    for name, parameter in reference.named_parameters():
        if parameter.ndim == 3:
            packed_tensors, weight = make_mxfp4_tensors(*tensors.pop(name).mT.shape)
            tensors |= add_key_prefix(name, packed_tensors)
            parameter.data = weight.mT.contiguous()
    overwrite_checkpoint(tmp_path, tensors, quantization_config={"quant_method": "mxfp4"})
    model = load_without_warnings(tmp_path)
    assert get_quantized_module_names(model) == {f"model.layers.{index}.mlp.experts" for index in range(2)}
    assert_matches_reference(model, reference)
    assert_round_trips(model, tmp_path)


@pytest.mark.parametrize("tied", [False, True])
def test_quantized_lm_head_imports_with_float_activations(tmp_path, tied):
    reference = save_third_party_checkpoint(
        tmp_path, should_quantize=lambda name: is_projection(name) or name == "lm_head"
    )
    overwrite_checkpoint(tmp_path, load_file(tmp_path / "model.safetensors"), tie_word_embeddings=tied)
    model = load_without_warnings(tmp_path)
    model.tie_weights()
    assert model.lm_head.layouts["weight"].inputs == "float"
    assert_matches_reference(model, reference)
    assert_round_trips(model, tmp_path)


def test_awq_activation_scales_are_folded_into_the_next_layer(tmp_path):
    reference = save_third_party_checkpoint(
        tmp_path, make_awq_config(), make_tensor_factory(GroupQuantizedMatrix.pack_awq_gemm), "gpt_neox"
    )
    scales = 2.0 ** torch.randint(-2, 3, (96,))
    overwrite_checkpoint(
        tmp_path, load_file(tmp_path / "model.safetensors") | {"gpt_neox.layers.0.mlp.act.scales": scales}
    )
    reference.gpt_neox.layers[0].mlp.dense_4h_to_h.weight.data /= scales
    assert_matches_reference(load_without_warnings(tmp_path), reference)


def test_quantize_config_file_with_bom_and_crlf_is_read(tmp_path):
    reference = save_third_party_checkpoint(tmp_path, {}, extra_tensors={".bias": torch.zeros(64)})
    with pytest.raises(FormatError, match=r"qweight.*quantize_config.json"):
        load_without_warnings(tmp_path)
    config_json = json.dumps({"bits": 4, "group_size": 32, "desc_act": True, "sym": False}, indent=2)
    (tmp_path / "quantize_config.json").write_text(config_json, encoding="utf-8-sig", newline="\r\n")
    (tmp_path / "model.safetensors").rename(tmp_path / "gptq_model-4bit-32g.safetensors")
    model = load_without_warnings(tmp_path)
    assert_matches_reference(model, reference)
    assert_round_trips(model, tmp_path)


@pytest.mark.parametrize(("substring", "replacement"), [(".3.w1.", ".3.w9."), (".experts.", ".specialists.")])
def test_unmatched_expert_keys_raise(tmp_path, substring, replacement):
    save_third_party_checkpoint(tmp_path, model_type="mixtral")
    tensors = load_file(tmp_path / "model.safetensors")
    overwrite_checkpoint(
        tmp_path, {key.replace(substring, replacement): value.clone() for key, value in tensors.items()}
    )
    with pytest.raises(FormatError, match="gate_up_proj"):
        load_without_warnings(tmp_path)


def test_import_supports_base_models_and_disk_offload(tmp_path):
    reference = save_third_party_checkpoint(tmp_path)
    base_model = load_quantized(tmp_path, auto=AutoModel)
    assert torch.equal(base_model.layers[1].mlp.up_proj.dequantize(), reference.model.layers[1].mlp.up_proj.weight)
    cpu_modules = ["model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb", "lm_head"]
    device_map = dict.fromkeys(cpu_modules, "cpu") | {"model.layers.1": "disk"}
    model = load_without_warnings(tmp_path, device_map=device_map, offload_folder=tmp_path / "offload")
    torch.testing.assert_close(
        compute_outputs(model), compute_outputs(load_without_warnings(tmp_path)), rtol=0, atol=0.02
    )


@pytest.mark.parametrize("model_type", ["llama", "gpt2", "mixtral"])
def test_different_bit_width_requantizes_with_a_warning(tmp_path, model_type):
    reference = save_third_party_checkpoint(tmp_path, model_type=model_type)
    with pytest.warns(UserWarning, match="Requantizing"):
        model = load_quantized(tmp_path, LowBitConfig("sym_int8"))
    layers = [model.get_submodule(name) for name in get_quantized_module_names(model)]
    assert {layout.encoding.bits for layer in layers for layout in layer.layouts.values()} == {8}
    assert "lm_head" not in get_quantized_module_names(model)
    for name, weight in make_dequantized_model(model).state_dict().items():
        assert (weight - reference.state_dict()[name]).norm() <= 0.02 * weight.norm()


def test_import_applies_embedding_qtype_and_modules_to_not_convert(tmp_path):
    reference = save_third_party_checkpoint(tmp_path, tie_word_embeddings=True)
    config = LowBitConfig(embedding_qtype="sym_int8", modules_to_not_convert=["q_proj"], balance=False)
    model = load_without_warnings(tmp_path, config)
    assert {"lm_head", "model.embed_tokens"} <= get_quantized_module_names(model)
    assert torch.equal(model.get_submodule(Q_PROJ).weight, reference.get_submodule(Q_PROJ).weight)
    assert torch.equal(model.model.layers[0].mlp.up_proj.dequantize(), reference.model.layers[0].mlp.up_proj.weight)
    assert_round_trips(model, tmp_path)


@pytest.mark.parametrize(
    ("tensor_overrides", "message"),
    [
        ({".bias": torch.ones(64)}, r"q_proj.bias.*no bias"),
        ({".input_scale": torch.ones(1)}, r"q_proj.input_scale.*no part"),
        ({".weight": torch.ones(64, 64)}, "both packed and as floats"),
        ({".qweight": None}, "q_proj.g_idx"),
        ({".qzeros": None}, "q_proj.qzeros"),
        ({".g_idx": None}, "desc_act"),
        (GroupQuantizedMatrix.generate_random(32, 64).pack_gptq(), r"q_proj.*\[32, 64\] in the checkpoint"),
    ],
)
def test_inconsistent_tensor_raises_with_its_key(tmp_path, tensor_overrides, message):
    save_third_party_checkpoint(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors") | {
        Q_PROJ + key: value for key, value in tensor_overrides.items()
    }
    overwrite_checkpoint(tmp_path, {key: value.clone() for key, value in tensors.items() if value is not None})
    with pytest.raises(FormatError, match=message):
        load_without_warnings(tmp_path)


@pytest.mark.parametrize(("quantization_config", "message"), [({"quant_method": "exl2"}, "exl2"), (FP8_CONFIG, "FP8")])
def test_unsupported_or_mismatched_config_raises(tmp_path, quantization_config, message):
    save_third_party_checkpoint(tmp_path, quantization_config)
    with pytest.raises(FormatError, match=message):
        load_without_warnings(tmp_path)


def test_load_without_low_bit_config_is_not_intercepted(tmp_path):
    save_third_party_checkpoint(tmp_path, FP8_CONFIG, make_fp8_tensors)
    model = AutoModelForCausalLM.from_pretrained(tmp_path)
    assert not get_quantized_module_names(model)
