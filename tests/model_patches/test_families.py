import pytest
import torch

from hf_lowbit import LowBitConfig, model_patches
from hf_lowbit.layers.class_swap import Mixin, add_mixin
from hf_lowbit.model_patches import Entry, registry
from tests.support.families import FAMILIES, build_family
from tests.support.parity import ParityChecker, SwapNearTies, compute_quantized_fraction, force_eager, run_forward
from tests.support.remote_code_stubs import REMOTE_CODE_STUBS
from tests.support.runtime import record_eager_matmuls


def count_matmul_calls(parity):
    """Return the number of eager quantized matmuls in one forward pass."""
    with record_eager_matmuls() as names:
        run_forward(parity.model, parity.inputs)
    return len(names)


@pytest.mark.parametrize("model_type", FAMILIES)
def test_family_passes_parity_checks(model_type, tmp_path):
    parity = ParityChecker(*build_family(model_type), tmp_path)
    parity.check_all()
    assert compute_quantized_fraction(parity.model, parity.original) > 0.95
    if model_type not in ("bloom", "mamba", "rwkv"):  # their attention or recurrence has no native kernel
        compiled_call_count = count_matmul_calls(parity)
        with force_eager():
            assert compiled_call_count < count_matmul_calls(parity)


def test_every_registry_entry_has_a_parity_test():
    covered = set(REMOTE_CODE_STUBS)
    for model_type in FAMILIES:
        model, _ = build_family(model_type)
        covered |= {module.config.model_type for module in model.modules() if hasattr(module, "config")}
    assert set(model_patches.entries) <= covered


class NoRope(Mixin):
    def forward(self, *args, **kwargs):
        cos, sin = super().forward(*args, **kwargs)
        return torch.ones_like(cos), torch.zeros_like(sin)


class ScalesOutput(Mixin):
    def forward(self, x):
        return super().forward(x) * 1.01


class MixesRows(Mixin):
    def forward(self, x):
        return super().forward(x + 0.01 * x.mean(0))


class IgnoresCache(Mixin):
    def forward(self, *args, **kwargs):
        return super().forward(*args, **kwargs | {"cache": None, "past_key_values": None, "attention_mask": None})


class IgnoresPadding(Mixin):
    def forward(self, *args, **kwargs):
        return super().forward(*args, **kwargs | {"attention_mask": None})


@pytest.mark.parametrize(
    ("pattern", "fault", "check", "message"),
    [
        ("rotary_emb", NoRope, ParityChecker.check_optimized_kernels, "against the float model"),
        ("rotary_emb", NoRope, ParityChecker.check_saved, "patched against unpatched"),
        ("k_proj", ScalesOutput, ParityChecker.check_exact, "exact kernels"),
        ("mlp", MixesRows, ParityChecker.check_batch_independence, "another batch"),
        ("self_attn", IgnoresCache, ParityChecker.check_cache, "cached against one pass"),
        ("self_attn", IgnoresPadding, ParityChecker.check_padding, "padded batch"),
    ],
)
def test_parity_check_detects_faulty_patch(pattern, fault, check, message, tmp_path, monkeypatch):
    def apply_fault(part):
        for _, module in part.find(pattern):
            add_mixin(module, fault)

    monkeypatch.setitem(registry._ENTRIES, "llama", Entry(speed=(apply_fault,)))
    with pytest.raises(AssertionError, match=message):
        check(ParityChecker(*build_family("llama"), tmp_path, LowBitConfig(balance=False)))


@pytest.mark.parametrize("token_index", [0, 5, 11])
def test_moe_parity_check_detects_one_wrong_token(token_index, tmp_path):
    parity = ParityChecker(*build_family("mixtral"), tmp_path, LowBitConfig(balance=False))
    expected = run_forward(parity.reference, parity.inputs)
    actual = expected.clone()
    actual[1, token_index] *= 1.1
    with pytest.raises(AssertionError, match="a token's relative error"):
        parity.assert_close("one wrong token", actual, expected, inputs=parity.inputs)


def test_swap_near_ties_changes_only_close_scores():
    scores = torch.tensor([[0.0, 0.5, 0.501, 1.0], [0.0, 0.4, 0.6, 1.0], [1.0, 0.999, 0.5, 0.0]])
    with SwapNearTies({(0, 0), (0, 1), (1, 2)}) as mode:
        assert scores.topk(2).indices.tolist() == [[3, 1], [3, 2], [0, 1]]
        assert scores.argmax(-1).tolist() == [3, 3, 1]
    assert mode.near_ties == {(0, 0), (1, 2)}
