"""Compares compiled with eager execution."""

from contextlib import contextmanager
from unittest import mock

import torch
from transformers import GenerationMixin

from hf_lowbit.generation import decode_loop
from hf_lowbit.kernels import ops
from hf_lowbit.runtime.tracing import is_probing

from .parity import force_eager
from .weights import compute_relative_error

FLOAT_TOLERANCE = 2e-5  # with fp16 weights no activation is quantized, so only float rounding differs


@contextmanager
def record_eager_matmuls():
    """Yield a list that gets one item for each quantized matmul outside a compiled graph."""
    names = []

    def wrap_function(name):
        function = getattr(ops, name)

        def record_call(*args, **kwargs):
            if not is_probing.get():
                names.append(name)
            return function(*args, **kwargs)

        return record_call

    with mock.patch.multiple(ops, **{name: wrap_function(name) for name in ("linear", "linear_many", "expert_linear")}):
        yield names


def use_transformers_loop():
    def sample_tokens(model, ids, processors, criteria, config, streamer, arguments):
        return GenerationMixin._sample(model, ids, processors, criteria, config, False, streamer, **arguments)

    return mock.patch.object(decode_loop, "sample_tokens", sample_tokens)


@torch.no_grad()
def run_compiled_and_eager(action, eager_matmul_count=0):
    """Return both results of `action`. With `eager_matmul_count=None`, only some of its matmuls must be compiled."""
    results = []
    counts = []
    with record_eager_matmuls() as names:
        torch.manual_seed(1)
        results.append(action())
        counts.append(len(names))
    with record_eager_matmuls() as names, force_eager(), use_transformers_loop():
        torch.manual_seed(1)
        results.append(action())
        counts.append(len(names))
    assert counts[0] < counts[1]
    assert eager_matmul_count in (None, counts[0])
    return results


def assert_matches_eager(action, tolerance=FLOAT_TOLERANCE, eager_matmul_count=0):
    assert compute_relative_error(*run_compiled_and_eager(action, eager_matmul_count)) < tolerance
