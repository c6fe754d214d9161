"""Compiled decoders against eager execution."""

import copy
from functools import partial
from unittest import mock

import pytest
import torch
from transformers import DynamicCache, LogitsProcessorList

from hf_lowbit import LowBitConfig
from hf_lowbit.kernels.cpu import isa
from tests.support.isa import use_isa
from tests.support.models import load_quantized, save_tiny_model
from tests.support.parity import force_eager
from tests.support.runtime import assert_matches_eager, record_eager_matmuls, run_compiled_and_eager
from tests.support.weights import compute_relative_error

EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 48}
MIXED_LAYERS = {"sliding_window": 9, "layer_types": ["sliding_attention", "full_attention"]}
FAMILIES = {
    "llama": {"attention_bias": True, "mlp_bias": True},
    "mistral": {"sliding_window": 9},
    "qwen2": {"use_sliding_window": True, **MIXED_LAYERS},
    "qwen3": {},
    "gemma": {},
    "gemma2": MIXED_LAYERS,
    "gemma3_text": MIXED_LAYERS,
    "phi3": {"partial_rotary_factor": 0.75},
    "glm": {},
    "glm4": {},
    "mixtral": {"num_local_experts": 5},
    "qwen2_moe": {"num_experts": 6, "shared_expert_intermediate_size": 80, **EXPERTS},
    "qwen3_moe": {"num_experts": 6, "norm_topk_prob": True, "mlp_only_layers": [0], **EXPERTS},
}
GREEDY = {"do_sample": False, "max_new_tokens": 6, "min_new_tokens": 6}


def build_model(directory, model_type="llama", config=None, dtype=torch.float32, **options):
    options = {"head_dim": 16, "initializer_range": 0.1, "max_position_embeddings": 2048, **options}
    model = load_quantized(
        save_tiny_model(directory, model_type, **options), config or LowBitConfig("fp16"), dtype=dtype
    )
    for name, parameter in model.named_parameters():
        if (parameter.ndim == 1 and "bias" in name) or "norm" in name:
            parameter.data += 0.3 * torch.randn_like(parameter)
    return model


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return build_model(tmp_path_factory.mktemp("llama"))


def make_ids(*shape):
    return torch.randint(3, 160, shape)


def make_padded_batch(batch, length):
    ids = make_ids(batch, length)
    mask = torch.ones(batch, length, dtype=torch.long)
    mask[0, : length // 2] = 0
    return {"input_ids": ids, "attention_mask": mask}


def generate_logits(model, inputs, **options):
    result = model.generate(**inputs, **GREEDY | options, output_logits=True, return_dict_in_generate=True)
    return torch.stack(result.logits)


@pytest.mark.parametrize("model_type", FAMILIES)
def test_families(model_type, tmp_path):
    model = build_model(tmp_path, model_type, **FAMILIES[model_type])
    ids = make_ids(2, 83)
    short = make_padded_batch(2, 5)
    long = make_padded_batch(3, 40)
    assert_matches_eager(lambda: model(ids).logits)
    assert_matches_eager(lambda: generate_logits(model, short))
    assert_matches_eager(lambda: generate_logits(model, long))


def test_capped_scores(tmp_path):
    model = build_model(tmp_path, "gemma2", attn_logit_softcapping=0.5, query_pre_attn_scalar=4)
    model.set_attn_implementation("eager")
    inputs = make_padded_batch(2, 40)
    assert_matches_eager(lambda: generate_logits(model, inputs))


@pytest.mark.parametrize("instruction_set", isa.list_supported_isas()[1:])
def test_other_instruction_sets(instruction_set, tmp_path):
    with use_isa(instruction_set):
        model = build_model(tmp_path)
        inputs = make_padded_batch(2, 70)
        assert_matches_eager(lambda: generate_logits(model, inputs))


@pytest.mark.parametrize(("heads", "kv_heads", "head_dim"), [(2, 2, 48), (8, 1, 32), (4, 2, 20)])
def test_head_shapes(heads, kv_heads, head_dim, tmp_path):
    model = build_model(tmp_path, num_attention_heads=heads, num_key_value_heads=kv_heads, head_dim=head_dim)
    inputs = make_padded_batch(2, 150)
    assert_matches_eager(lambda: generate_logits(model, inputs))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_four_bits(dtype, tmp_path):
    model = build_model(tmp_path, config=LowBitConfig(), dtype=dtype)
    ids = make_ids(2, 50)
    assert_matches_eager(lambda: model(ids).logits, 0.04)
    assert_matches_eager(lambda: compute_incremental_logits(model, ids), 0.04)


def test_bf16_is_no_further_from_fp32_than_the_eager_path(tmp_path):
    model = build_model(tmp_path, "mistral", dtype=torch.bfloat16, head_dim=32, sliding_window=100)
    inputs = make_padded_batch(2, 151)
    with force_eager():
        exact = copy.deepcopy(model).float()(**inputs).logits[:, 75:]
    actual, eager = run_compiled_and_eager(lambda: model(**inputs).logits[:, 75:])
    assert compute_relative_error(actual, exact) < compute_relative_error(eager, exact)


def compute_incremental_logits(model, ids, chunk_sizes=(30, 1, 4, 15)):
    cache = DynamicCache(config=model.config)
    return torch.cat([model(chunk, cache=cache).logits for chunk in ids.split(chunk_sizes, 1)], 1)


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "linear", "factor": 2.0},
        {"rope_type": "dynamic", "factor": 2.0},
        {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 8},
        {"rope_type": "longrope", "factor": 2.0, "short_factor": [1.0] * 8, "long_factor": [3.0] * 8},
    ],
    ids=lambda rope: rope["rope_type"],
)
def test_rope_scaling(rope, tmp_path):
    rope = {"rope_theta": 100.0, "original_max_position_embeddings": 32, **rope}
    model = build_model(tmp_path, rope_parameters=rope, max_position_embeddings=32)
    inputs = make_padded_batch(2, 30)
    assert_matches_eager(lambda: generate_logits(model, inputs))


def test_long_prompt_is_chunked_and_cache_grows(llama):
    ids = make_ids(1, 1100)
    batch = make_ids(7, 100)
    assert_matches_eager(lambda: compute_incremental_logits(llama, ids, (3, 700, 1, 396)))
    assert_matches_eager(lambda: llama(batch).logits)


@pytest.mark.parametrize(
    "options",
    [
        {"num_beams": 3},
        {"do_sample": True, "top_p": 0.8, "top_k": 0},
        {"do_sample": True, "temperature": 0.7, "num_return_sequences": 2},
        {"repetition_penalty": 1.5, "logits_processor": LogitsProcessorList([lambda ids, scores: scores.roll(1, 1)])},
        {"use_cache": False},
    ],
)
def test_generation_options(options, llama):
    inputs = make_padded_batch(2, 8)
    assert torch.equal(*run_compiled_and_eager(lambda: llama.generate(**inputs, **GREEDY | options)))


@pytest.mark.parametrize("model_type", ["llama", "mistral"])
def test_speculation(model_type, tmp_path):
    model = build_model(tmp_path / "model", model_type, **FAMILIES[model_type])
    ids = make_ids(1, 6).repeat(1, 3)
    draft = load_quantized(tmp_path / "model", dtype=torch.float32)
    options = {"do_sample": False, "max_new_tokens": 20, "min_new_tokens": 20}
    expected = model.generate(ids, **options)
    for method in ({"assistant_model": draft}, {"prompt_lookup_num_tokens": 3}):
        actual, _ = run_compiled_and_eager(partial(model.generate, ids, **options, **method), eager_matmul_count=None)
        assert torch.equal(actual, expected)


def test_cache_passes_between_compiled_and_eager_calls(llama):
    ids = make_ids(2, 30)
    cache = DynamicCache()
    parts = [llama(ids[:, :10], cache=cache).logits]
    with force_eager():
        expected = llama(ids).logits
        parts.append(llama(ids[:, 10:15], cache=cache).logits)
    parts.append(llama(ids[:, 15:20], cache=cache).logits)
    branch = copy.deepcopy(cache)
    llama(make_ids(2, 4), cache=cache)
    parts.append(llama(ids[:, 20:], cache=branch).logits)
    assert compute_relative_error(torch.cat(parts, 1), expected) < 2e-5
    assert cache.get_seq_length() == 24
    assert cache.layers[0].keys.shape == (2, 2, 24, 16)


def test_gradients_and_hooks_run_eagerly(llama):
    model = copy.deepcopy(llama)
    ids = make_ids(1, 6)
    with torch.enable_grad():
        assert model(ids).logits.requires_grad
    hook = mock.Mock(return_value=None)
    with torch.no_grad(), record_eager_matmuls() as names:
        with model.model.layers[1].mlp.down_proj.register_forward_hook(hook):
            model(ids)
        assert hook.call_count == 1
        assert 0 < len(names) <= 4  # the head and one MLP
        names.clear()
        model(ids)
        assert not names


def test_hidden_states_are_compiled(llama):
    ids = make_ids(2, 6)
    assert_matches_eager(lambda: torch.stack(llama(ids, output_hidden_states=True).hidden_states))


def test_changes_to_the_model_are_followed(llama):
    model = copy.deepcopy(llama)
    ids = make_ids(1, 6)
    assert_matches_eager(lambda: model(ids).logits)
    model.model.norm.weight.data = torch.randn(64)
    model.model.layers[0].input_layernorm.weight.data.mul_(2)
    model.model.layers[0].mlp = model.model.layers[1].mlp
    assert_matches_eager(lambda: model(ids).logits)
