"""Fixtures that provide quantized tiny models of several architectures."""

import copy
from functools import cache

import pytest

from tests.support.families import build_family
from tests.support.parity import ParityChecker

# In order: compiled decoder, eager MoE, encoder, encoder-decoder, compiled MoE, decoder with Conv1D layers.
MODEL_TYPES = [
    "llama",
    "gpt_oss",
    "bert",
    "t5",
    *(pytest.param(name, marks=pytest.mark.slow) for name in ("qwen3_moe", "gpt2")),
]


@pytest.fixture(scope="session")
def build_parity(tmp_path_factory):
    """Return a function that maps `model_type` to a parity checker whose models the test may modify."""
    build_once = cache(lambda model_type: ParityChecker(*build_family(model_type), tmp_path_factory.mktemp(model_type)))
    return lambda model_type: copy.deepcopy(build_once(model_type))


@pytest.fixture(params=MODEL_TYPES)
def parity(request, build_parity):
    return build_parity(request.param)
