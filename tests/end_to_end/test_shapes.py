"""Dimensions that are not multiples of the block size, variable sequence lengths, and padded batches."""

from contextlib import nullcontext

import pytest
import torch
from transformers import AutoTokenizer

from hf_lowbit import LowBitConfig
from tests.support.families import build_family
from tests.support.models import SMOLLM_REPO_ID
from tests.support.parity import ParityChecker, compute_quantized_fraction, force_eager, run_forward
from tests.support.pretrained import load_pretrained
from tests.support.weights import compute_relative_error


@pytest.mark.parametrize("balance", [False, True])
@pytest.mark.parametrize(
    ("model_type", "sizes", "block_size"),
    [
        ("llama", {"hidden_size": 576, "intermediate_size": 200}, 128),
        ("llama", {"hidden_size": 36, "intermediate_size": 37, "head_dim": 6, "vocab_size": 131}, None),
        ("qwen3_moe", {"hidden_size": 36, "moe_intermediate_size": 40, "head_dim": 16}, None),
        ("vit", {"hidden_size": 36, "intermediate_size": 37, "pooler_output_size": 1}, None),
    ],
)
def test_unaligned_dimensions_pass_parity_checks(model_type, sizes, block_size, balance, tmp_path):
    config = LowBitConfig(block_size=block_size, balance=balance)
    parity = ParityChecker(*build_family(model_type, initializer_range=0.04, **sizes), tmp_path, config)
    parity.check_all()
    assert compute_quantized_fraction(parity.model, parity.original) > 0.95


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_fullgraph_compile_matches_eager_for_any_length(build_parity, backend):
    torch.compiler.reset()
    parity = build_parity("llama")
    compiled = torch.compile(parity.model, fullgraph=True, backend=backend)
    for length in (1, 7, 33):
        inputs = {"input_ids": torch.randint(3, 100, (1, length))}
        parity.assert_close(
            f"compiled, {length} tokens", run_forward(compiled, inputs), run_forward(parity.model, inputs)
        )


@pytest.mark.parametrize("execution_context", [nullcontext, force_eager])
@pytest.mark.parametrize("beam_count", [1, 4])
def test_padded_batch_matches_single_prompts(beam_count, execution_context):
    model = load_pretrained(SMOLLM_REPO_ID)
    tokenizer = AutoTokenizer.from_pretrained(SMOLLM_REPO_ID, padding_side="left")
    prompts = [
        "Once upon a",
        "The days of the week are Monday, Tuesday,",
        "Water freezes when it gets cold enough. Ice floats on water, because it is less dense than",
    ]

    def generate(*texts):
        inputs = tokenizer(list(texts), padding=True, return_tensors="pt")
        options = {"do_sample": False, "num_beams": beam_count, "min_new_tokens": 2, "max_new_tokens": 2}
        with execution_context():
            result = model.generate(**inputs, **options, output_logits=True, return_dict_in_generate=True)
        return result.sequences[:, -2:], torch.stack(result.logits, 1)[::beam_count]

    tokens, logits = generate(*prompts)
    for row, prompt in enumerate(prompts):
        single_tokens, single_logits = generate(prompt)
        assert torch.equal(tokens[row], single_tokens[0])
        assert compute_relative_error(logits[row].softmax(-1), single_logits[0].softmax(-1)) < 0.15
    _, other_batch_logits = generate(prompts[0], "12 34 !!! ???", prompts[2].replace("cold", "warm"))
    assert torch.equal(other_batch_logits[0], logits[0])
