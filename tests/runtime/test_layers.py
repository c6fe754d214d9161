"""Compiled encoders, encoder-decoders and multimodal models against eager execution."""

import copy
from functools import partial

import pytest
import torch
from torch import nn
from transformers import DynamicCache, GenerationMixin

from hf_lowbit import LowBitConfig, quantize
from tests.support.families import build_family
from tests.support.parity import run_forward
from tests.support.runtime import assert_matches_eager
from tests.support.weights import compute_relative_error


def build_model(model_type="bert", **sizes):
    model, inputs = build_family(model_type, **sizes)
    for norm in model.modules():
        if type(norm).__name__.endswith("Norm"):
            nn.init.uniform_(norm.weight, 0.5, 1.5)
    return quantize(model, LowBitConfig("fp16", balance=False)), inputs


def check_forward(model, inputs, eager_matmul_count=None, **options):
    assert_matches_eager(partial(run_forward, model, inputs), eager_matmul_count=eager_matmul_count, **options)


def make_padded_batch(batch, length):
    mask = (torch.rand(batch, length) < 0.7).long()
    mask[:, length // 2] = 1
    return {"input_ids": torch.randint(3, 100, (batch, length)), "attention_mask": mask}


@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        *((name, {}) for name in ("bert", "distilbert", "modernbert", "gpt2", "gpt_bigcode", "gpt_neox", "phi")),
        ("gpt_neox", {"use_parallel_residual": False}),
        ("stablelm", {"use_parallel_residual": True}),
        ("starcoder2", {}),
        ("bert", {"is_decoder": True}),
        ("bert", {"hidden_size": 36, "intermediate_size": 37}),
        ("bert", {"attn_implementation": "eager"}),
    ],
)
def test_whole_model_is_compiled(model_type, options):
    check_forward(*build_model(model_type, **options), eager_matmul_count=0)


@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        *((name, {}) for name in ("roberta", "vit", "qwen2_audio", "qwen2_vl", "qwen2_5_vl", "mllama", "clip")),
        *((name, {}) for name in ("bart", "whisper", "t5")),
        ("t5", {"feed_forward_proj": "relu", "is_gated_act": False}),
        ("vit", {"hidden_size": 40, "head_dim": 16}),
    ],
)
def test_parts_are_compiled(model_type, options):
    check_forward(*build_model(model_type, **options))


@pytest.mark.parametrize("model_type", ["bart", "gpt2"])
def test_bf16(model_type):
    model, inputs = build_model(model_type)
    check_forward(model.bfloat16(), inputs, tolerance=0.03)


@pytest.mark.parametrize(("batch", "length"), [(1, 1), (3, 7), (2, 65), (9, 130), (2, 601)])
def test_lengths_and_padding(batch, length):
    model, _ = build_model("bart", max_position_embeddings=601, encoder_ffn_dim=75)
    check_forward(model, make_padded_batch(batch, length))


@pytest.mark.parametrize("options", [{}, {"num_beams": 3}, {"cache_implementation": "static"}, {"use_cache": False}])
@pytest.mark.parametrize("model_type", ["t5", "bart", "gpt2"])
def test_generation(model_type, options):
    model, _ = build_model(model_type)
    options = options | make_padded_batch(3, 9) | {"min_new_tokens": 3, "max_new_tokens": 3, "pad_token_id": 0}
    generate = partial(GenerationMixin.generate, model, **options, output_logits=True, return_dict_in_generate=True)
    assert_matches_eager(lambda: torch.stack(generate().logits), eager_matmul_count=None)


def test_hidden_states_are_recorded():
    model, inputs = build_model("bart")

    def compute_states():
        output = model(**inputs, output_hidden_states=True)
        assert len(output.encoder_hidden_states) == len(output.decoder_hidden_states) == 3
        return torch.stack(output.encoder_hidden_states + output.decoder_hidden_states)

    assert_matches_eager(compute_states, eager_matmul_count=None)


def test_four_dimensional_masks():
    model, inputs = build_model()
    for mask in (torch.ones(2, 1, 12, 12, dtype=torch.bool).tril(), torch.randn(2, 1, 12, 12)):
        check_forward(model, inputs | {"attention_mask": mask}, eager_matmul_count=0)


def test_mismatched_encoder_batch_size_raises():
    model, inputs = build_model("t5")
    with pytest.raises(RuntimeError, match="shape"):
        run_forward(model, inputs | {"decoder_input_ids": inputs["decoder_input_ids"][:1]})


@torch.enable_grad()
@pytest.mark.parametrize("model_type", ["gpt2", "llama"])
def test_gradients_reach_a_prefix_in_the_cache_of_a_frozen_model(model_type):
    model, inputs = build_model(model_type)
    prefix = torch.randn(2, 2, 2, 4 if model_type == "gpt2" else 2, 3, 16, requires_grad=True)

    def compute_gradient():
        logits = model(inputs["input_ids"], cache=DynamicCache([tuple(layer) for layer in prefix])).logits
        return torch.autograd.grad(logits.sum(), prefix)[0]

    expected = compute_gradient()
    model.requires_grad_(False)
    assert compute_relative_error(compute_gradient(), expected) < 2e-5


def test_changes_to_a_layer_take_effect():
    model, inputs = build_model()
    check_forward(model, inputs, eager_matmul_count=0)
    first, second = model.bert.encoder.layer
    with first.output.dense.register_forward_hook(lambda module, args, output: -output):
        check_forward(model, inputs)
    second.output.LayerNorm.bias.data = torch.randn(64)
    first.intermediate = copy.deepcopy(second.intermediate)
    check_forward(model, inputs, eager_matmul_count=0)
    first.output.dropout.train()
    check_forward(model, inputs)
    second.intermediate = nn.Sequential(nn.Linear(64, 128)).eval()
    check_forward(model, inputs)
