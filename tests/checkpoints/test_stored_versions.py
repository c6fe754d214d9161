"""Stored checkpoints of every format version reproduce the logits of their dequantized models."""

from pathlib import Path

import pytest
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM

import hf_lowbit
from hf_lowbit.formats import FORMAT_VERSION
from tests.support.models import compute_outputs
from tests.support.parity import KERNEL_TOLERANCE, use_reference_backend
from tests.support.weights import ENCODINGS, compute_relative_error

CHECKPOINT_DIRECTORIES = {
    f"{path.parent.name}/{path.name}": path for path in sorted(Path(__file__).parent.glob("v*/*"))
}


def compute_logit_error(directory):
    if (directory / "lowbit.safetensors").exists():
        model = hf_lowbit.load(
            AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(directory)).eval(), directory
        )
    else:
        model = AutoModelForCausalLM.from_pretrained(directory)
    assert hf_lowbit.report(model).bits_per_weight
    expected = load_file(directory / "expected.safetensors")
    return compute_relative_error(compute_outputs(model, expected["ids"]), expected["logits"])


def test_every_encoding_has_a_stored_checkpoint():
    assert CHECKPOINT_DIRECTORIES.keys() >= {f"v{FORMAT_VERSION}/{name}" for name in ENCODINGS}


@pytest.mark.parametrize("name", CHECKPOINT_DIRECTORIES)
def test_reference_backend_matches_stored_logits(name):
    with use_reference_backend():
        assert compute_logit_error(CHECKPOINT_DIRECTORIES[name]) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("name", CHECKPOINT_DIRECTORIES)
def test_optimized_kernels_match_stored_logits(name):
    assert compute_logit_error(CHECKPOINT_DIRECTORIES[name]) < KERNEL_TOLERANCE
