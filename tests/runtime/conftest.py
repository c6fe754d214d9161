import copy
from functools import cache

import pytest
import torch

from hf_lowbit import LowBitConfig, quantize
from tests.support.families import FAMILIES
from tests.support.tiny_models import build_reduced_model


@pytest.fixture(autouse=True)
def disable_gradients():
    with torch.no_grad():
        yield


@pytest.fixture(scope="session")
def build_pair():
    """Return a function that builds an optimized model and the same model with `optimize_model=False`.

    With the default qtype, fp16, no activation is quantized, so only float rounding separates the two.
    """

    @cache
    def build_once(model_type, qtype, options):
        models = []
        for optimize_model in (True, False):
            torch.manual_seed(0)
            model = build_reduced_model(model_type, **FAMILIES.get(model_type, {}) | dict(options))
            models.append(quantize(model, LowBitConfig(qtype, balance=False, optimize_model=optimize_model)))
        return models

    def build(model_type="llama", qtype="fp16", **options):
        return [copy.deepcopy(model) for model in build_once(model_type, qtype, tuple(options.items()))]

    return build
