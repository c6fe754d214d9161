"""The tilings of the attention kernels, against the reference interpreter. `test_ir_nodes` covers their options."""

import pytest
import torch

from hf_lowbit.kernels.gpu import backend
from hf_lowbit.kernels.gpu.program import runner
from tests.gpu.attention_graph import add_attention_layer
from tests.support.ir_graphs import GraphCase


@pytest.mark.parametrize(
    ("token_count", "dtype", "head_count", "head_dim", "options"),
    [
        (1, torch.float32, 3, 48, {}),
        (1, torch.bfloat16, 20, 16, {"window": 70}),
        (1, torch.bfloat16, 4, 576, {}),
        (4, torch.float16, 2, 32, {"softcap": 1.5}),
        (37, torch.bfloat16, 3, 16, {"window": 9}),
        (70, torch.bfloat16, 2, 16, {"window": 9, "is_causal": False}),
        (25, torch.float32, 1, 80, {}),
    ],
)
@pytest.mark.parametrize("gpu_family", ["hopper", "ampere"])
def test_attention_matches_float64(device, tensor_cores, token_count, dtype, head_count, head_dim, options):
    """With two multiprocessors and one KV head, few tokens split the cache's positions among programs."""
    case = GraphCase(device, 2, token_count, dtype)
    mask = torch.ones(2, 145 + token_count, dtype=torch.int64, device=device)
    mask[0, :100] = 0
    mask[1, 138] = 0
    case.arguments.key_masks = [mask]
    sinks = case.make_tensor(head_count) + 3 if head_count == 3 else None
    positions = {"start": 3, "stop": 140, "dropped": 5}
    add_attention_layer(case, head_count, 1, head_dim, positions, key_mask=0, sinks=sinks, **options)
    case.assert_matches_reference(backend.create_runner(case.graph))


@pytest.mark.parametrize("last_only", [False, True])
def test_chunks_continue_the_cache_and_the_score_terms(device, monkeypatch, last_only):
    monkeypatch.setattr(runner, "MAX_ROWS_PER_CHUNK", 6)
    case = GraphCase(device, 2, 7, last_only=last_only)
    case.arguments.score_terms = [case.make_tensor(2, 1, 7, 11)]
    add_attention_layer(case, 2, 1, 16, {"start": 1, "stop": 5}, score_terms=(0,), window=6)
    case.assert_matches_reference(backend.create_runner(case.graph))
