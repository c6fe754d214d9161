import json

import pytest
import torch
from transformers import AutoModelForCausalLM

from benchmarks import architectures, random_models
from benchmarks.family_metrics import VARIANTS, count_bytes_per_token
from benchmarks.shapes import FAMILY_SHAPES, make_family_config
from hf_lowbit import LowBitConfig, report

# The embedding is large enough to be a view of the samples, and its last tile is partial.
DENSE_FIELDS = {
    "hidden_size": 128,
    "intermediate_size": 192,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 64,
    "vocab_size": 4100,
}
MOE_FIELDS = DENSE_FIELDS | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}


def get_layouts(model):
    return {name: module.layouts for name, module in model.named_modules() if hasattr(module, "layouts")}


@pytest.mark.parametrize("is_tied", [False, True])
def test_random_codes_have_default_layouts(tmp_path, is_tied):
    config = make_family_config("qwen3_moe", MOE_FIELDS | {"tie_word_embeddings": is_tied})
    random_models.save_random_model(config, tmp_path)
    expected = AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=LowBitConfig("sym_int4"))
    model = random_models.make_quantized_model(config)
    assert get_layouts(model) == get_layouts(expected)
    assert 0.01 < model.lm_head.dequantize().std() < 0.04


def test_bytes_per_token_count_routed_experts_and_one_embedding_row():
    model = random_models.make_quantized_model(make_family_config("qwen3_moe", MOE_FIELDS))
    model_report = report(model)
    expert_bytes = sum(layer.bytes for layer in model_report if len(layer.shape) == 3)
    unread_bytes = expert_bytes // 2 + model_report["model.embed_tokens"].bytes * 4099 // 4100
    buffer_bytes = sum(buffer.nbytes for buffer in model.buffers())
    assert count_bytes_per_token(model) == model_report.total_bytes - buffer_bytes - unread_bytes


def test_every_family_has_a_valid_config_and_its_own_cache_key():
    configs = [make_family_config(model_type, fields) for model_type, fields in FAMILY_SHAPES.items()]
    assert len(set(map(random_models.compute_checkpoint_key, configs))) == len(FAMILY_SHAPES)


def test_command_measures_each_variant(tmp_path, monkeypatch, capsys):
    pytest.importorskip("peft")
    monkeypatch.setitem(FAMILY_SHAPES, "qwen3", DENSE_FIELDS)
    monkeypatch.setattr(architectures, "run_in_subprocess", lambda function, *arguments: function(*arguments))
    cases = ["qwen3", *(f"qwen3+{variant}" for variant in VARIANTS)]
    options = ["--decode-length", "4", "--prompt-length", "8", "--repeats", "1", "--json"]
    architectures.main([str(tmp_path), "--families", *cases, "--threads", str(torch.get_num_threads()), *options])
    results = json.loads(capsys.readouterr().out)
    assert list(results) == cases
    assert all(row["compiled"] == "yes" and row["utilization"] > 0 for row in results.values())
    assert results["qwen3+lora"]["read MiB"] > results["qwen3"]["read MiB"]
    assert len(list((tmp_path / "qwen3").iterdir())) == 1


def test_ratios_compare_variants_and_peers_with_their_family():
    results = architectures.summarize_rounds(
        {
            "qwen3": [{"decode": decode, "fallback": ""} for decode in (90, 100, 140)],
            "qwen3+lora": [{"decode": 80, "fallback": ""}, {"decode": 80, "fallback": "a hook"}],
            "qwen3: ik Q4_0": [{"decode": 50}],
        }
    )
    assert results == {
        "qwen3": {"decode": 100, "compiled": "yes"},
        "qwen3+lora": {"decode": 80, "compiled": "no: a hook", "decode ratio": 0.8},
        "qwen3: ik Q4_0": {"decode": 50, "decode ratio": 2},
    }


def test_unknown_family_is_rejected(tmp_path, capsys):
    with pytest.raises(SystemExit):
        architectures.main([str(tmp_path), "--families", "qwen3+dora"])
    assert "'qwen3+dora' is not FAMILY or FAMILY+VARIANT" in capsys.readouterr().err
