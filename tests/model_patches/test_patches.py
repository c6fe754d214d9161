import copy
import pickle
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch

from hf_lowbit import LowBitConfig, LowBitLinear, model_patches
from hf_lowbit.kernels import ops
from hf_lowbit.layers.class_swap import Mixin
from hf_lowbit.model_patches import Entry, Merge, registry
from hf_lowbit.model_patches.routers import find_routers
from tests.support.families import build_family
from tests.support.parity import ParityChecker, force_eager, run_forward
from tests.support.tiny_models import build_reduced_model, make_model_inputs
from tests.support.weights import compute_relative_error

HALVES = {"*.gate_proj": "sym_int8", "*.up_proj": "sym_int3"}


@pytest.fixture
def parity(tmp_path):
    """A family with merged layers."""
    return ParityChecker(*build_family("stablelm"), tmp_path)


def merged_calls(model, inputs):
    """How many weights each merged call took."""
    with mock.patch.object(ops, "linear_many", wraps=ops.linear_many) as spy, force_eager():
        run_forward(model, inputs)
    return [len(call.args[1]) for call in spy.call_args_list]


@pytest.mark.parametrize(
    ("model_type", "calls"),
    [
        ("stablelm", [3, 2] * 2),
        ("bert", [3] * 2),
        ("t5", [3, 2] * 2 + [3, 2, 2] * 2),
        ("whisper", [3] * 2 + [3, 2] * 2),
        ("deepseek_v3", [2, 2] * 2),
        ("llava", [3] * 2 + [3, 2] * 2),
    ],
)
def test_layers_with_one_input_share_a_call(model_type, calls, tmp_path):
    parity = ParityChecker(*build_family(model_type), tmp_path)
    assert merged_calls(parity.model, parity.inputs) == calls


def test_optimize_model_turns_merging_off(tmp_path):
    parity = ParityChecker(*build_family("stablelm"), tmp_path, LowBitConfig(optimize_model=False))
    assert not merged_calls(parity.model, parity.inputs)


def test_hooks_act_on_merged_layers(parity):
    for model in (parity.model, parity.reference):
        layers = model.model.layers
        layers[0].self_attn.k_proj.register_forward_pre_hook(lambda module, args: args[0].mul_(2))
        layers[1].mlp.up_proj.register_forward_hook(lambda module, args, output: -output)
    parity.check_exact()


def test_a_merged_layer_can_be_called_alone(parity):
    attention = parity.model.model.layers[0].self_attn
    x = torch.randn(3, 64)
    attention.q_proj(x)
    assert not attention.k_proj(x.zero_()).any()


def test_a_wrong_merge_costs_only_time(tmp_path, monkeypatch):
    merge = Merge("encoder_attn", ("q_proj", "k_proj", "v_proj"))  # q reads another input than k and v
    monkeypatch.setitem(registry._ENTRIES, "bart", Entry(speed=(merge,)))
    ParityChecker(*build_family("bart"), tmp_path).check_exact()


def test_threads_do_not_mix_their_products(parity):
    batches = [{"input_ids": torch.randint(3, 100, (1, 6))} for _ in range(24)]
    expected = [run_forward(parity.model, batch) for batch in batches]
    with ThreadPoolExecutor(4) as pool:
        assert all(map(torch.equal, pool.map(lambda batch: run_forward(parity.model, batch), batches), expected))


@pytest.mark.parametrize("model_type", ["stablelm", "gpt_oss", "rwkv", "glm"])
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_is_patched_and_independent(model_type, clone, tmp_path):
    parity = ParityChecker(*build_family(model_type), tmp_path)
    expected = run_forward(parity.model, parity.inputs)
    twin = clone(parity.model)
    parity.model.to("meta")
    assert torch.equal(run_forward(twin, parity.inputs), expected)
    assert [type(module) for module in twin.modules()] == [type(module) for module in parity.model.modules()]


@pytest.mark.parametrize(("model_type", "overrides"), [("stablelm", None), ("gpt_oss", None), ("glm", HALVES)])
def test_dequantize_leaves_no_trace(model_type, overrides, tmp_path):
    parity = ParityChecker(*build_family(model_type), tmp_path, LowBitConfig(overrides=overrides))
    model = parity.model.dequantize()
    assert [type(module) for module in model.modules()] == [type(module) for module in parity.original.modules()]
    assert not any(isinstance(module, Mixin) for module in model.modules())
    torch.testing.assert_close(model.state_dict(), parity.reference.state_dict())


@pytest.mark.parametrize(
    ("model_type", "target", "overrides"), [("stablelm", "k_proj", None), ("phi3", "gate_up_proj", HALVES)]
)
def test_lora_trains_on_patched_layers(model_type, target, overrides, tmp_path):
    peft = pytest.importorskip("peft")
    parity = ParityChecker(*build_family(model_type), tmp_path, LowBitConfig(overrides=overrides))
    gradients = []
    for model in (parity.model, parity.reference):
        torch.manual_seed(0)
        model = peft.get_peft_model(model, peft.LoraConfig(target_modules=[target], init_lora_weights=False))
        model(**parity.inputs, labels=parity.inputs["input_ids"]).loss.backward()
        gradients.append(torch.cat([p.grad.flatten() for p in model.parameters() if p.requires_grad]))
    assert compute_relative_error(*gradients) < 0.08


@pytest.mark.parametrize("model_type", ["phi3", "glm"])
def test_each_half_of_a_fused_projection_takes_its_own_qtype(model_type, tmp_path):
    parity = ParityChecker(*build_family(model_type), tmp_path, LowBitConfig(overrides=HALVES))
    layouts = parity.model.model.layers[1].mlp.gate_up_proj.layouts
    assert {name: layout.encoding.bits for name, layout in layouts.items()} == {"gate_proj": 8, "up_proj": 3}
    gate, expected = (
        model.model.layers[1].mlp.gate_up_proj.weight[:128] for model in (parity.reference, parity.original)
    )
    assert compute_relative_error(gate, expected) < 0.02
    parity.check_all()


def test_a_projection_stays_whole_unless_a_half_is_named(tmp_path):
    parity = ParityChecker(*build_family("phi3"), tmp_path, LowBitConfig(overrides={"mlp.gate_up_proj": "sym_int8"}))
    assert isinstance(parity.model.model.layers[0].mlp.gate_up_proj, LowBitLinear)


def test_registering_an_entry(tmp_path):
    entry = Entry(keep_float={"layers.0.mlp.down_proj": "outliers"}, speed=(Merge("mlp", ("gate_proj", "up_proj")),))
    with mock.patch.dict(registry._ENTRIES):
        model_patches.register("olmo2", entry)
        original = build_reduced_model("olmo2")
        parity = ParityChecker(original, make_model_inputs(original), tmp_path)
    assert [isinstance(layer.mlp.down_proj, LowBitLinear) for layer in parity.model.model.layers] == [False, True]
    assert merged_calls(parity.model, parity.inputs) == [2, 2]
    parity.check_exact()
    with pytest.raises(TypeError, match="Entry"):
        model_patches.register("olmo2", {})


def test_gated_delta_net_of_a_moe_model_is_not_a_router():
    routers = find_routers(build_family("qwen3_5_moe")[0])
    assert {name.rpartition(".")[2] for name in routers} == {"gate", "shared_expert_gate"}
