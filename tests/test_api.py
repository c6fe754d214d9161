"""`quantize`, `save` and `load`, and the functions on one tensor."""

import copy
import pickle

import pytest
import torch
from accelerate import init_empty_weights
from safetensors.torch import save_file
from torch import nn
from torch.nn import functional as F
from transformers import AutoModel, AutoModelForCausalLM

import hf_lowbit
from hf_lowbit import FormatError, LowBitConfig, LowBitLinear, load, quantize, report, save
from hf_lowbit.conversion.convert import dequantize_model
from tests.support.models import build_tiny_model, compute_outputs, load_quantized
from tests.support.parity import force_eager
from tests.support.weights import compute_relative_error

RTN_CONFIG = LowBitConfig(balance=False)


class TwoTowerModel(nn.Module):
    def __init__(self, feature_count=64):
        super().__init__()
        block = nn.TransformerEncoderLayer(feature_count, 4, 96, batch_first=True)
        self.visual = nn.TransformerEncoder(block, 2)
        self.text = nn.Sequential(nn.Linear(feature_count, 40), nn.LayerNorm(40), nn.Linear(40, feature_count))
        self.register_buffer("offset", torch.linspace(0, 1, feature_count), persistent=False)
        self.eval()

    def forward(self, x):
        return self.visual(x) + self.text(x) + self.offset


@pytest.fixture
def x():
    return torch.randn(2, 9, 64)


def make_dequantized_copy(module):
    dequantize_model(module := copy.deepcopy(module))
    return module


@torch.no_grad()
def test_quantize_calibrates_in_place_on_example_inputs(x):
    module = TwoTowerModel()
    expected = module(x)
    assert quantize(module, "sym_int4", example_inputs=x) is module
    assert all(row.qtype == "sym_int4" and "example inputs" in row.note for row in report(module))
    assert compute_relative_error(module(x), expected) < 0.1
    assert compute_relative_error(module(x), make_dequantized_copy(module)(x)) < 0.02


def test_quantize_converts_only_selected_layers(x):
    module = TwoTowerModel()
    before = copy.deepcopy(module.state_dict())
    quantize(module.text[0])
    quantize(module, LowBitConfig(modules_to_convert=["text.2"]))
    changed = [name for name, tensor in module.state_dict().items() if not torch.equal(tensor, before[name])]
    assert changed == ["text.0.weight", "text.2.weight"] and isinstance(module.text[0], LowBitLinear)


@pytest.mark.parametrize("build", ["fresh", "meta", "init_empty_weights"])
@torch.no_grad()
def test_partly_quantized_module_loads_into_new_or_meta_module(x, tmp_path, build):
    module = quantize(TwoTowerModel(), LowBitConfig(modules_to_convert=["visual"]))
    save(module, tmp_path / "towers.safetensors")
    with {"fresh": torch.device("cpu"), "meta": torch.device("meta")}.get(build) or init_empty_weights():
        reloaded = TwoTowerModel()
    load(reloaded, tmp_path / "towers.safetensors")
    assert torch.equal(reloaded(x), module(x)) and report(reloaded) == report(module)
    assert reloaded.text[0].weight.requires_grad


def test_tied_weights_survive_save_and_load(tmp_path):
    def build():
        module = nn.Sequential(nn.Embedding(50, 64), shared := nn.Linear(64, 64), shared, nn.Linear(64, 50))
        module[3].weight = module[0].weight
        return module

    module = quantize(build(), LowBitConfig(embedding_qtype="sym_int8"))
    ids = torch.tensor([3, 49])
    save(module, tmp_path)
    reloaded = load(build(), tmp_path)
    assert reloaded[3].weight is reloaded[0].weight and reloaded[0].get_packed_weight().data.dtype == torch.uint8
    assert torch.equal(reloaded(ids), module(ids))


def test_quantize_matches_from_pretrained(tied_checkpoint, tmp_path):
    model = quantize(AutoModelForCausalLM.from_pretrained(tied_checkpoint))
    assert torch.equal(compute_outputs(model), compute_outputs(load_quantized(tied_checkpoint, LowBitConfig())))
    model.save_pretrained(tmp_path)
    assert torch.equal(compute_outputs(AutoModelForCausalLM.from_pretrained(tmp_path)), compute_outputs(model))
    save(model, tmp_path / "one.safetensors")
    with torch.device("meta"):
        meta_model = build_tiny_model(tie_word_embeddings=True)
    assert torch.equal(compute_outputs(load(meta_model, tmp_path / "one.safetensors")), compute_outputs(model))


@pytest.mark.parametrize("submodule_name", ["model", "model.layers.1", "model.layers.1.mlp.up_proj"])
def test_model_with_quantized_submodule_round_trips(float_checkpoint, tmp_path, submodule_name):
    model = AutoModelForCausalLM.from_pretrained(float_checkpoint)
    quantize(model.get_submodule(submodule_name), RTN_CONFIG)
    model.save_pretrained(tmp_path)
    reloaded = AutoModelForCausalLM.from_pretrained(tmp_path)
    torch.testing.assert_close(compute_outputs(reloaded), compute_outputs(model))
    with force_eager():  # a load compiles the float layers around the submodule too, which round differently
        assert torch.equal(compute_outputs(reloaded), compute_outputs(model))


def test_submodule_of_quantized_model_round_trips(float_checkpoint, tmp_path):
    model = load_quantized(float_checkpoint, LowBitConfig("sym_int8", balance=False))
    model.model.save_pretrained(tmp_path)
    base_model = AutoModel.from_pretrained(tmp_path)
    assert (
        torch.equal(compute_outputs(base_model), compute_outputs(model.model))
        and base_model.config.quantization_config.qtype == "sym_int8"
    )


@pytest.mark.parametrize("failure", ["NaN", "inputs"])
def test_failed_quantize_leaves_module_unchanged(x, failure):
    module = TwoTowerModel()
    if failure == "NaN":
        module.text[2].weight.data[0, 0] = torch.nan
    before = copy.deepcopy(module)
    with pytest.raises(ValueError, match=r"text\.2\.weight" if failure == "NaN" else "failed on the example inputs"):
        quantize(module, example_inputs=x[..., :5])
    assert repr(module) == repr(before)
    torch.testing.assert_close(module(x), before(x), rtol=0, atol=0, equal_nan=True)


def test_invalid_arguments_raise_with_cause(tmp_path):
    save(quantize(TwoTowerModel(), RTN_CONFIG), path := tmp_path / "towers.safetensors")
    save_file({"weight": torch.ones(2)}, tmp_path / "other.safetensors")
    smaller_module = TwoTowerModel(32)
    for call, error, message in [
        (lambda: quantize(torch.ones(2, 2)), TypeError, "quantize_tensor"),
        (lambda: quantize(nn.Conv2d(3, 3, 3)), ValueError, "no float layer"),
        (lambda: quantize(nn.Linear(4, 4, device="meta")), ValueError, "meta device"),
        (lambda: load(smaller_module, path), FormatError, r"64\].*32\]"),
        (lambda: load(TwoTowerModel().text, path), FormatError, "lacks"),
        (lambda: load(load(TwoTowerModel(), path), path), ValueError, "already quantized"),
        (lambda: load(TwoTowerModel(), tmp_path / "other.safetensors"), FormatError, "not written by hf_lowbit.save"),
        (lambda: load(TwoTowerModel(), tmp_path / "absent"), FileNotFoundError, "absent"),
        (lambda: hf_lowbit.quantize_tensor(torch.ones(3)), ValueError, "float matrix"),
    ]:
        with pytest.raises(error, match=message):
            call()
    assert repr(smaller_module) == repr(TwoTowerModel(32))


def test_tensor_functions_match_float_reference(x):
    weight = torch.randn(37, 64)
    bias = torch.randn(37)
    packed = hf_lowbit.quantize_tensor(weight, "sym_int4")
    restored = hf_lowbit.dequantize_tensor(packed)
    assert compute_relative_error(restored, weight) < 0.1
    assert compute_relative_error(hf_lowbit.linear(x, packed, bias), x @ restored.T + bias) < 0.01


@pytest.mark.parametrize(
    "options",
    [{}, {"batch_first": True, "bias": False}, {"kdim": 40, "vdim": 24}, {"add_bias_kv": True, "add_zero_attn": True}],
    ids=str,
)
@pytest.mark.parametrize("need_weights", [False, True])
@torch.no_grad()
def test_multihead_attention_matches_torch(options, need_weights):
    attention = nn.MultiheadAttention(64, 4, **options).eval()
    if attention.in_proj_bias is not None:
        attention.in_proj_bias.normal_()
    reference = make_dequantized_copy(quantize(attention, RTN_CONFIG))
    assert type(reference) is nn.MultiheadAttention
    assert all(row.qtype for row in report(attention) if "proj" in row.name)
    inputs = [
        torch.randn(length, 2, feature_count)
        for length, feature_count in ((5, 64), (7, attention.kdim), (7, attention.vdim))
    ]
    padding = torch.arange(7) >= torch.tensor([[7], [4]])
    batch = [item.transpose(0, 1) for item in inputs] if attention.batch_first else inputs
    for arguments, masks in [
        (batch, {}),
        (batch, {"key_padding_mask": padding, "attn_mask": torch.ones(5, 7, dtype=torch.bool).triu(1)}),
        (batch, {"attn_mask": torch.randn(8, 5, 7), "average_attn_weights": False}),
        ([item[:, 1] for item in inputs], {"key_padding_mask": padding[1]}),
    ]:
        results = (item(*arguments, need_weights=need_weights, **masks) for item in (attention, reference))
        torch.testing.assert_close(*results, rtol=0, atol=0.02)


class BareAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.in_proj_weight = nn.Parameter(torch.randn(192, 64) / 8)
        self.q_proj_weight = None

    def forward(self, x, memory=None):
        if memory is None:
            return F.scaled_dot_product_attention(*F.linear(x, self.in_proj_weight).chunk(3, -1))
        return F.scaled_dot_product_attention(*map(F.linear, (x, memory, memory), self.in_proj_weight.chunk(3)))


class SelfAttention(nn.MultiheadAttention):
    def __init__(self):
        super().__init__(64, 4, batch_first=True)

    def forward(self, x, memory=None):
        memory = x if memory is None else memory
        return super().forward(x, memory, memory)[0]


@torch.no_grad()
def test_chunked_weight_is_calibrated(x):
    (row,) = report(quantize(BareAttention().eval(), example_inputs=(x, -x)))
    assert row.note == "balanced on the example inputs"


@pytest.mark.parametrize("cls", [BareAttention, SelfAttention])
@torch.no_grad()
def test_custom_attention_forward_is_preserved(cls, x, tmp_path):
    attention = quantize(cls().eval(), example_inputs=x)
    assert isinstance(attention, cls) and "in_proj_weight" in attention.layouts
    save(attention, tmp_path)
    for reloaded in (load(cls().eval(), tmp_path), pickle.loads(pickle.dumps(attention))):
        assert torch.equal(reloaded(x), attention(x))
    for arguments in ((x,), (x, -x)):
        assert compute_relative_error(attention(*arguments), make_dequantized_copy(attention)(*arguments)) < 0.03
