"""Allocation of a bit budget (`bits=`)."""

import itertools
import re

import pytest
import torch
from torch import nn
from transformers.utils import logging

from hf_lowbit import LowBitConfig, quantize, report
from hf_lowbit.formats import Encoding, Layout
from hf_lowbit.kernels.ops import dequantize
from hf_lowbit.quantization import bit_allocation, quantize_weight
from tests.support.models import load_quantized
from tests.support.outlier_models import build_outlier_model, compute_kl
from tests.support.weights import compute_relative_error


def test_budget_is_met_with_lower_kl_than_named_qtype(llama):
    named_qtype_model = load_quantized(llama, LowBitConfig())
    bits = report(named_qtype_model).bits_per_weight
    model = load_quantized(llama, LowBitConfig(bits=bits))
    assert bits - 0.05 < report(model).bits_per_weight <= bits
    assert compute_kl(llama, model) < 0.9 * compute_kl(llama, named_qtype_model)


@pytest.mark.parametrize(
    ("model_type", "options"),
    [("llama", {"balance": False}), ("llama", {"overrides": {"q_proj": "sym_int8"}}), ("mixtral", {})],
)
def test_mean_bits_include_every_quantized_weight(model_type, options):
    summary = report(quantize(build_outlier_model(model_type), LowBitConfig(bits=5.5, **options)))
    assert 5 < summary.bits_per_weight <= 5.5
    if "overrides" in options:
        assert summary["model.layers.1.self_attn.q_proj"].qtype == "sym_int8"


def test_more_sensitive_layer_gets_more_bits():
    class WeightedSum(nn.Module):
        def __init__(self):
            super().__init__()
            self.attenuated = nn.Linear(128, 128)
            self.dominant = nn.Linear(128, 128)

        def forward(self, x):
            return self.attenuated(x) / 4 + self.dominant(x)

    model = quantize(WeightedSum(), LowBitConfig(bits=4.7), example_inputs=torch.randn(256, 128))
    assert (
        model.attenuated.get_packed_weight().layout.encoding.bits,
        model.dominant.get_packed_weight().layout.encoding.bits,
    ) == (3, 5)


def test_layer_with_zero_gradient_is_quantized(llama):
    """Attention over one token does not depend on its query or its key."""
    model = load_quantized(llama, LowBitConfig(bits=5.5, calibration=[[5]]))
    assert report(model).bits_per_weight <= 5.5 and compute_kl(llama, model) < 0.1


def test_allocation_is_close_to_exhaustive_search():
    layouts = [Layout(rows=row_count, columns=256, encoding=Encoding(bits=4)) for row_count in (64, 128, 96)]
    sensitivities = [30.0, 1.0, 6.0]
    candidates = bit_allocation.list_candidate_qtypes(32)
    sample = torch.randn(64, 1024)
    squared_errors = {
        qtype: compute_relative_error(dequantize(quantize_weight(sample, qtype)), sample) ** 2 for qtype in candidates
    }
    sizes = [
        {qtype: bit_allocation.compute_packed_size(layout, qtype.encoding) for qtype in candidates}
        for layout in layouts
    ]

    def count_bytes(qtypes):
        return sum(byte_counts[qtype] for byte_counts, qtype in zip(sizes, qtypes, strict=True))

    def compute_loss(qtypes):
        return sum(
            sensitivity * squared_errors[qtype] for sensitivity, qtype in zip(sensitivities, qtypes, strict=True)
        )

    allocated = bit_allocation.allocate_qtypes(layouts, sensitivities, candidates, 44_000)
    min_loss = min(
        compute_loss(qtypes) for qtypes in itertools.product(candidates, repeat=3) if count_bytes(qtypes) <= 44_000
    )
    assert count_bytes(allocated) <= 44_000 and compute_loss(allocated) < 1.1 * min_loss


def test_impossible_budget_raises_with_minimum_bits(llama):
    with pytest.raises(ValueError, match="impossible budget") as caught:
        load_quantized(llama, LowBitConfig(bits=1))
    min_bits = float(re.search(r"at least ([\d.]+) bits", str(caught.value))[1])
    assert report(load_quantized(llama, LowBitConfig(bits=min_bits))).bits_per_weight <= min_bits


def test_progress_bar_shows_remaining_time(llama, capsys):
    was_enabled = logging.is_progress_bar_enabled()
    logging.enable_progress_bar()
    try:
        load_quantized(llama, LowBitConfig(bits=5.5))
    finally:
        if not was_enabled:
            logging.disable_progress_bar()
    assert re.search(r"Quantizing weights: 100%.* \d\d:\d\d left", capsys.readouterr().err)
