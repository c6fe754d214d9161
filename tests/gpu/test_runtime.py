"""Traced models on the GPU's runner, against eager execution on the reference backend."""

import copy
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
from transformers import DynamicCache, GenerationMixin

from hf_lowbit import LowBitConfig, quantize
from hf_lowbit.generation import decode_loop
from hf_lowbit.kernels import dispatch, reference
from hf_lowbit.kernels.gpu import backend
from hf_lowbit.kernels.gpu.program import runner, steps
from hf_lowbit.runtime import compiled_call, state_history
from hf_lowbit.runtime.compiled_module import module_states
from tests.support.families import FAMILIES
from tests.support.tiny_models import build_reduced_model
from tests.support.weights import compute_relative_error

QUICK_MODEL_TYPES = ("qwen3_5_text", "gpt_oss")
SLOW_MODEL_TYPES = (
    *("llama", "mistral", "qwen2", "qwen3", "gemma", "gemma2", "gemma3_text", "phi3", "glm", "glm4", "mixtral"),
    *("qwen2_moe", "qwen3_moe", "gpt2", "gpt_neox", "phi", "stablelm", "starcoder2", "qwen3_5_moe_text", "gemma4_text"),
    *("lfm2", "smollm3", "olmo3", "granite", "ministral3", "glm4_moe", "deepseek_v3", "nemotron_h"),
    *("gpt_bigcode", "minicpm3", "lfm3", "qwen4_text", "qwen4_moe_text", "qwen3_vl"),
)
SMALL_CONFIG = {"num_attention_heads": 2, "num_key_value_heads": 1, "hidden_size": 32, "intermediate_size": 32}


def run_default_loop(model, *arguments):
    """Replaces the decode loop of the CPU."""
    *arguments, streamer, model_kwargs = arguments
    return GenerationMixin._sample(model, *arguments, streamer=streamer, **model_kwargs)


@pytest.fixture(autouse=True)
def select_backends(monkeypatch, graph_replays):
    """Run graphs on Triton, and eager execution on the reference backend."""
    for module in (compiled_call, state_history):
        monkeypatch.setattr(module, "create_runner", backend.create_runner)
    monkeypatch.setattr(dispatch, "get_backend", lambda device: reference)
    monkeypatch.setattr(decode_loop, "sample_tokens", run_default_loop)
    with torch.no_grad():
        yield


def build_model(device, model_type="llama", dtype=torch.float32, qtype="sym_int4", **changes):
    model = build_reduced_model(model_type, **FAMILIES.get(model_type, {}) | changes).to(dtype)
    return quantize(model, LowBitConfig(qtype, balance=False)).to(device)


@pytest.fixture
def llama_model(device):
    return build_model(device, num_hidden_layers=1, **SMALL_CONFIG)


def make_prompts(model, sequence_count, token_count):
    ids = torch.randint(3, 100, (sequence_count, token_count), device=model.device)
    mask = torch.ones_like(ids)
    mask[1:, : token_count // 2] = 0
    return {"input_ids": ids, "attention_mask": mask}


def generate_logits(model, inputs, token_count, **options):
    options |= {"max_new_tokens": token_count, "min_new_tokens": token_count, "do_sample": False, "pad_token_id": 0}
    return torch.stack(model.generate(**inputs, **options, output_logits=True, return_dict_in_generate=True).logits)


@contextmanager
def run_eagerly():
    with torch.nn.modules.module.register_module_forward_hook(lambda *_: None):
        yield


def assert_matches_eager(model, action, tolerance=1e-4):
    actual = action()
    assert module_states[model].fallback_reason is None
    with run_eagerly():
        assert compute_relative_error(actual, action()) < tolerance


@pytest.mark.parametrize(
    "model_type", [*QUICK_MODEL_TYPES, *(pytest.param(name, marks=pytest.mark.slow) for name in SLOW_MODEL_TYPES)]
)
def test_family_decodes_from_a_captured_graph(device, graph_replays, model_type):
    model = build_model(device, model_type)
    inputs = make_prompts(model, 1, 2)
    assert_matches_eager(model, lambda: generate_logits(model, inputs, 4))
    assert graph_replays.call_count == 3  # the first step is not captured, and the second is verified by a replay


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["bert", "modernbert"])
def test_encoder_matches_eager(device, model_type):
    model = build_model(device, model_type)
    inputs = make_prompts(model, 2, 4)
    assert_matches_eager(model, lambda: model(**inputs)[0][:, 2:])


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["bart", "t5"])
def test_encoder_decoder_matches_eager(device, graph_replays, model_type):
    model = build_model(device, model_type)
    inputs = make_prompts(model, 2, 3)
    actual = generate_logits(model, inputs, 4)
    assert graph_replays.called
    with run_eagerly():
        assert compute_relative_error(actual, generate_logits(model, inputs, 4)) < 1e-4


@pytest.mark.slow
def test_lora_decodes_from_a_captured_graph(llama_model, graph_replays):
    peft = pytest.importorskip("peft")
    llama_model.add_adapter(peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False))
    inputs = make_prompts(llama_model.eval(), 1, 2)
    assert_matches_eager(llama_model, lambda: generate_logits(llama_model, inputs, 3))
    assert graph_replays.called


@pytest.mark.slow
def test_rejected_draft_tokens_are_rolled_back(device):
    model = build_model(device, "qwen3_5_text")
    ids = torch.tensor([[5, 9, 14, 5, 9]], device=device)
    options = {"max_new_tokens": 4, "do_sample": False, "pad_token_id": 0}
    actual = model.generate(ids, **options, prompt_lookup_num_tokens=2)
    assert module_states[model].fallback_reason is None
    with run_eagerly():
        assert torch.equal(actual, model.generate(ids, **options))


def test_decoder_layer_takes_five_steps_and_shares_its_kernels(device):
    model = build_model(device, "qwen3", num_hidden_layers=3, layer_types=["full_attention"] * 3, **SMALL_CONFIG)
    model(**make_prompts(model, 1, 1))
    (compiled,) = module_states[model].versions[0].calls.values()
    program = compiled.runner._program
    layer = [steps.MatmulStep, steps.AttentionStep, *[steps.MatmulStep] * 3]
    assert [type(step) for step in program.steps[-11:-1]] == 2 * layer
    assert len({step.queries.function for step in program.steps if isinstance(step, steps.AttentionStep)}) == 1


def test_one_graph_serves_padding_and_beam_search(llama_model, graph_replays):
    padded = make_prompts(llama_model, 2, 2)
    single = make_prompts(llama_model, 1, 3)
    assert_matches_eager(llama_model, lambda: generate_logits(llama_model, padded, 3))
    assert_matches_eager(llama_model, lambda: generate_logits(llama_model, single, 3, num_beams=2))
    assert graph_replays.call_count >= 3


def test_dynamic_rope_matches_eager(device, graph_replays):
    rope = {"rope_type": "dynamic", "factor": 8.0, "rope_theta": 100.0}
    model = build_model(device, num_hidden_layers=1, rope_parameters=rope, max_position_embeddings=4, **SMALL_CONFIG)
    inputs = make_prompts(model, 1, 2)
    assert_matches_eager(model, lambda: generate_logits(model, inputs, 5))
    assert graph_replays.called


@pytest.mark.parametrize("dtype", [torch.bfloat16, pytest.param(torch.float16, marks=pytest.mark.slow)])
@pytest.mark.parametrize("qtype", ["sym_int4", "sym_int5"])  # in int8, and dequantized
def test_chunked_prefill_matches_eager(device, tensor_cores, monkeypatch, dtype, qtype):
    monkeypatch.setattr(runner, "MAX_ROWS_PER_CHUNK", 24)
    monkeypatch.setattr(backend, "MAX_GEMM_TOKENS", 20)
    monkeypatch.setattr(backend, "MIN_CUBLAS_INT8_TOKENS", 21)
    model = build_model(device, qtype=qtype, dtype=dtype, num_hidden_layers=1, **SMALL_CONFIG)
    inputs = make_prompts(model, 2, 21)
    assert_matches_eager(model, lambda: model(**inputs).logits[:, 10:], 0.04)
    assert_matches_eager(model, lambda: model(**inputs, logits_to_keep=1).logits, 0.04)


def test_compiled_and_eager_calls_share_a_cache(llama_model):
    ids = make_prompts(llama_model, 1, 21)["input_ids"]

    def compute_logits():
        cache = DynamicCache()
        logits = []
        for chunk in ids.split([2, 18, 1], 1):  # in fp32, torch's attention runs the long one
            logits.append(llama_model(chunk, cache=cache).logits)
        return torch.cat(logits, 1)

    assert_matches_eager(llama_model, compute_logits)


@pytest.mark.skipif(torch.cuda.is_available(), reason="the device-side assertion would end the process")
def test_token_id_out_of_range_fails(llama_model):
    ids = torch.tensor([[5]])
    for _ in range(2):
        llama_model(ids)
    with pytest.raises(IndexError):
        llama_model(ids + llama_model.config.vocab_size)


EDITS = {
    "attribute": lambda model, cache: setattr(model.model.norm, "variance_epsilon", 1.0),
    "values in place": lambda model, cache: cache.layers[0].values.mul_(3),
    "reorder": lambda model, cache: cache.reorder_cache(torch.tensor([1, 0], device=model.device)),
}


@pytest.mark.parametrize("name", EDITS)
def test_edit_between_replays_takes_effect(llama_model, graph_replays, name):
    inputs = make_prompts(llama_model, 2, 1)

    def generate_with_edit(model):
        cache = DynamicCache(config=model.config)

        def edit_after_capture(input_ids, scores):
            if input_ids.shape[1] == 3:
                assert graph_replays.called
                EDITS[name](model, cache)
            return scores

        return generate_logits(model, inputs, 4, cache=cache, logits_processor=[edit_after_capture])

    eager_model = copy.deepcopy(llama_model)
    actual = generate_with_edit(llama_model)
    with run_eagerly():
        assert compute_relative_error(actual, generate_with_edit(eager_model)) < 1e-4


def test_deferred_stop_check_drops_the_extra_token(llama_model):
    ids = torch.tensor([[5, 9, 14]], device=llama_model.device)
    options = {"max_new_tokens": 8, "do_sample": False, "no_repeat_ngram_size": 1, "pad_token_id": 0}
    streamer = mock.Mock()
    forward_calls = []
    with run_eagerly():
        expected = llama_model.generate(ids, **options, return_dict_in_generate=True).sequences[:, :8]
        llama_model.register_forward_hook(lambda *_: forward_calls.append(1))
        actual = llama_model.generate(ids, **options, eos_token_id=int(expected[0, -1]), streamer=streamer)
    assert torch.equal(actual, expected)
    streamed = [token for call in streamer.put.call_args_list for token in call.args[0].flatten().tolist()]
    assert streamed == expected[0].tolist() and len(forward_calls) == 5 + 1


def test_processor_sees_no_step_past_the_stop(llama_model):
    lengths = []

    def force_eos_at_length_6(input_ids, scores):
        lengths.append(input_ids.shape[1])
        scores[:, 2] = torch.inf if input_ids.shape[1] == 6 else -torch.inf
        return scores

    options = {"logits_processor": [force_eos_at_length_6], "max_new_tokens": 9, "eos_token_id": 2, "pad_token_id": 0}
    with run_eagerly():
        llama_model.generate(**make_prompts(llama_model, 2, 4), **options)
    assert lengths == [4, 5, 6]
