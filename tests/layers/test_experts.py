import pytest
import torch

from hf_lowbit import LowBitConfig
from hf_lowbit.layers import LowBitExperts, QuantizedLayer
from tests.support.families import build_family
from tests.support.parity import ParityChecker, compute_quantized_fraction, run_forward, use_reference_backend
from tests.support.tiny_models import build_reduced_model, make_model_inputs
from tests.support.weights import compute_relative_error, make_random_weight


def make_expert_inputs(token_count=5):
    return torch.randn(token_count, 64), torch.rand(token_count, 4).topk(2).indices, torch.rand(token_count, 2)


@pytest.mark.parametrize("model_type", ["qwen3_moe", "qwen2_moe", "gpt_oss", "deepseek_v3"])
def test_experts_are_quantized_and_routers_stay_float(model_type, tmp_path):
    parity = ParityChecker(*build_family(model_type), tmp_path)
    mlp, original = (model.model.layers[1].mlp for model in (parity.model, parity.original))
    for name in ("gate_up_proj", "down_proj"):
        assert getattr(mlp.experts, name).nbytes < 0.2 * getattr(original.experts, name).nbytes
        dequantized_weight = getattr(parity.reference.model.layers[1].mlp.experts, name)
        assert compute_relative_error(dequantized_weight, getattr(original.experts, name)) < 0.15
    routers = [module for name, module in mlp.named_children() if name in ("gate", "router", "shared_expert_gate")]
    assert routers and not any(isinstance(router, QuantizedLayer) for router in routers)


@pytest.mark.parametrize(("model_type", "options"), [("llama4_text", {"moe_layers": [0, 1]}), ("jetmoe", {})])
def test_custom_expert_modules_pass_parity_checks(model_type, options, tmp_path):
    original = build_reduced_model(model_type, **options)
    parity = ParityChecker(original, make_model_inputs(original), tmp_path)
    parity.check_all()
    assert compute_quantized_fraction(parity.model, original) > 0.95


@pytest.mark.parametrize("model_type", ["mixtral", "gpt_oss"])
def test_gate_and_up_support_different_permutations(model_type):
    shapes = {"gate_proj": (128, 64), "up_proj": (128, 64), "down_proj": (64, 128)}
    weights = {
        name: make_random_weight(*shape, seed=10 * index, experts=4, permutation=shape[1], inputs="float")
        for index, (name, shape) in enumerate(shapes.items())
    }
    experts = LowBitExperts.from_float(build_reduced_model(model_type).model.layers[0].mlp.experts, weights)
    inputs = make_expert_inputs()
    assert "gate_up_proj" not in experts.state_dict()
    assert compute_relative_error(experts(*inputs), experts.to_float(torch.float32)(*inputs)) < 1e-4


def test_expert_of_another_rank_contributes_zero(tmp_path):
    experts = ParityChecker(*build_family("gpt_oss"), tmp_path).model.model.layers[0].mlp.experts
    x, expert_indices, weights = make_expert_inputs()
    expert_indices[:, 1] = 4
    assert torch.equal(experts(x, expert_indices, weights), experts(x, expert_indices[:, :1], weights[:, :1]))
    assert experts(x[:0], expert_indices[:0], weights[:0]).shape == (0, 64)


def test_router_gradient_matches_float_model(tmp_path):
    parity = ParityChecker(*build_family("gpt_oss"), tmp_path)
    gradients = []
    for model in (parity.model, parity.reference):
        with use_reference_backend():
            model(**parity.inputs, labels=parity.inputs["input_ids"]).loss.backward()
        gradients.append(model.model.layers[0].mlp.router.weight.grad)
    assert compute_relative_error(*gradients) < 1e-3


@pytest.mark.parametrize("model_type", ["qwen2_moe", "t5"])
def test_fullgraph_compile_matches_eager(model_type, tmp_path):
    torch.compiler.reset()
    parity = ParityChecker(*build_family(model_type), tmp_path, LowBitConfig(balance=False))
    compiled = torch.compile(parity.model, fullgraph=True, backend="eager")
    parity.assert_close(
        "compiled", run_forward(compiled, parity.inputs, use_cache=False), run_forward(parity.model, parity.inputs)
    )
