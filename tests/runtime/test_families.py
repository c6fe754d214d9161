"""Families that have no registry entry are compiled, and match eager execution in every way of calling them."""

import logging
from collections import Counter
from functools import partial

import peft
import pytest
import torch
from torch import nn
from transformers import DynamicCache

from hf_lowbit import LowBitConfig, quantize, report
from hf_lowbit.kernels import ir
from hf_lowbit.runtime.compiled_module import module_states
from tests.support.parity import force_eager
from tests.support.runtime import assert_matches_eager, run_compiled_and_eager
from tests.support.tiny_models import build_reduced_model

STATEFUL_FAMILIES = [
    "qwen3_5_text",
    "qwen3_5_moe",
    "qwen4",
    "qwen4_moe",
    "lfm2",
    "lfm3",
    "nemotron_h",
    "deepseek_v3",
    "falcon_h1",
    "deepseek_v32",
]
DECODER_FAMILIES = [
    *STATEFUL_FAMILIES,
    *(
        "qwen3_5",
        "gemma4",
        "gpt_oss",
        "smollm3",
        "olmo3",
        "granite",
        "ministral3",
        "glm4_moe",
        "qwen3_vl",
        "minicpm3",
        "deepseek_v2",
    ),
]
TOLERANCE = 1e-4
INPUT_IDS = torch.randint(3, 100, (3, 70), generator=torch.Generator().manual_seed(0))


def generate_logits(model, input_ids, **options):
    options = {"min_new_tokens": 6, "max_new_tokens": 6, "do_sample": False, "pad_token_id": 0} | options
    output = model.generate(input_ids=input_ids, **options, output_logits=True, return_dict_in_generate=True)
    return torch.stack(output.logits)


@pytest.mark.parametrize("model_type", DECODER_FAMILIES)
def test_generation_matches_eager(build_pair, model_type):
    model, _ = build_pair(model_type)
    mask = torch.ones_like(INPUT_IDS)
    mask[0, :33] = 0
    assert_matches_eager(lambda: generate_logits(model, INPUT_IDS, attention_mask=mask), TOLERANCE)
    assert_matches_eager(lambda: generate_logits(model, INPUT_IDS[:1, :1]), TOLERANCE)


@pytest.mark.parametrize("model_type", STATEFUL_FAMILIES)
def test_cache_passes_between_compiled_and_eager_calls(build_pair, model_type):
    model, _ = build_pair(model_type)

    def compute_logits():
        cache = DynamicCache(config=model.config)
        parts = []
        for index, chunk in enumerate(INPUT_IDS[:, :30].split([2, 1, 7, 1, 1, 9, 9], 1)):
            hook = force_eager()
            if index % 3 != 1:
                hook.remove()
            parts.append(model(chunk, cache=cache).logits)
            hook.remove()
        return torch.cat(parts, 1)

    assert_matches_eager(compute_logits, TOLERANCE, eager_matmul_count=None)


@pytest.mark.parametrize("model_type", STATEFUL_FAMILIES)
def test_beam_search_matches_eager(build_pair, model_type):
    model, _ = build_pair(model_type)
    eager_count = None if "indexer" in str(model) else 0  # reordering the cache runs the indexer
    assert_matches_eager(lambda: generate_logits(model, INPUT_IDS[:2, :9], num_beams=3), TOLERANCE, eager_count)


@pytest.mark.parametrize("model_type", STATEFUL_FAMILIES)
def test_rejected_draft_tokens_are_rolled_back(build_pair, model_type):
    model, _ = build_pair(model_type)
    draft, _ = build_pair(model_type, "sym_int3")
    draft.generation_config.assistant_confidence_threshold = 0.0
    options = {"input_ids": INPUT_IDS[:1, :6].repeat(1, 3), "min_new_tokens": 20, "max_new_tokens": 20}
    expected = model.generate(**options, do_sample=False)
    for method in ({"assistant_model": draft}, {"prompt_lookup_num_tokens": 3}):
        assert torch.equal(model.generate(**options, **method, do_sample=False), expected)
        assert report(model).is_compiled


@pytest.mark.parametrize(
    ("model_type", "options"), [("qwen4", {"indexer_budget": 16}), ("deepseek_v32", {"index_topk": 16})]
)
def test_generation_continues_past_the_indexer_budget(model_type, options):
    changes = {"text_config": options} if model_type == "qwen4" else options
    model = quantize(build_reduced_model(model_type, **changes), LowBitConfig("fp16", balance=False))
    mask = torch.ones(2, 9, dtype=torch.int64)
    mask[0, :3] = 0
    generate = partial(
        generate_logits, model, INPUT_IDS[:2, :9], attention_mask=mask, min_new_tokens=20, max_new_tokens=20
    )
    assert_matches_eager(generate, TOLERANCE, eager_matmul_count=None)


def test_latent_attention_follows_a_write_to_its_projection(build_pair):
    model, _ = build_pair("deepseek_v3")
    for _ in range(3):
        assert_matches_eager(lambda: generate_logits(model, INPUT_IDS[:1, :9]), TOLERANCE)
        model.model.layers[0].self_attn.kv_b_proj.weight.mul_(2)


@pytest.mark.parametrize("model_type", ["qwen3", "qwen3_5_text"])
def test_lora_stays_compiled_when_switched_disabled_or_merged(build_pair, model_type):
    base, _ = build_pair(model_type)
    config = peft.LoraConfig(r=16, target_modules="all-linear", init_lora_weights=False, task_type="CAUSAL_LM")
    model = peft.get_peft_model(base, config)
    model.add_adapter("other", config)
    model.eval()

    def compute_logits():
        actual, expected = run_compiled_and_eager(lambda: generate_logits(model, INPUT_IDS[:2, :9]))
        torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-3)
        return actual[0]

    first = compute_logits()
    with model.disable_adapter():
        assert not torch.allclose(compute_logits(), first, atol=1e-2)
    model.set_adapter("other")
    second = compute_logits()
    assert not torch.allclose(second, first, atol=1e-2)
    model = model.merge_and_unload()
    torch.testing.assert_close(compute_logits(), second, rtol=1e-2, atol=1e-2)


def test_input_gradient_hook_matters_only_with_gradients(build_pair):
    model, _ = build_pair()
    model.requires_grad_(False).enable_input_require_grads()
    assert_matches_eager(lambda: generate_logits(model, INPUT_IDS[:1, :9]), TOLERANCE)
    with torch.enable_grad():
        assert model(INPUT_IDS).logits.requires_grad


def test_ignored_argument_stays_compiled(build_pair):
    model, _ = build_pair()
    assert_matches_eager(lambda: model(INPUT_IDS, tokenizer=object(), unknown=torch.ones(3)).logits, TOLERANCE)


def test_llama_layer_has_four_matmul_nodes(build_pair):
    model, _ = build_pair(num_hidden_layers=3)
    model(INPUT_IDS)
    (compiled,) = module_states[model].versions[0].calls.values()
    counts = Counter(map(type, compiled.graph.nodes))
    assert (counts[ir.Matmul], counts[ir.Attention], counts[ir.Norm]) == (3 * 4 + 1, 3, 0)


def test_report_names_the_operation_and_the_fallback_is_logged_once(build_pair, caplog):
    model, _ = build_pair()
    assert report(model).is_compiled
    model.model.layers[1].mlp.act_fn = nn.Hardshrink().eval()
    with caplog.at_level(logging.WARNING, "hf_lowbit"):
        for token_count in (3, 4):
            model(INPUT_IDS[:, :token_count])
    assert ["hardshrink" in message for message in caplog.messages] == [True]
    status = report(model)
    assert not status.is_compiled
    reasons = {module.name: module.fallback_reason for module in status.execution}
    assert reasons["model.layers.0"] is reasons["model.layers.1.self_attn"] is None
    assert "hardshrink" in reasons["model.layers.1.mlp"]
    assert "hardshrink" in repr(status)
