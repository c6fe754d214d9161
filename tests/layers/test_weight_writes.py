"""A write to a quantized weight takes effect, or raises and changes nothing. The reference is a float tensor."""

import copy

import pytest
import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

import hf_lowbit
from hf_lowbit import LowBitConfig, LowBitLinear
from tests.support.models import build_tiny_model
from tests.support.weights import ENCODINGS, compute_relative_error, make_random_weight

ROW_COUNT = 40
COLUMN_COUNT = 96
INPUT_IDS = torch.arange(3, 15)[None]


def quantize_layer(module, qtype="sym_int6"):
    return hf_lowbit.quantize(module, LowBitConfig(qtype, mixed_precision=False))


def draw_values(*shape):
    return 0.05 * torch.randn(shape, generator=torch.Generator().manual_seed(1))


ROW_WRITES = {
    "zero": lambda w: w.data[3].zero_(),
    "assign": lambda w: w.data.__setitem__(17, draw_values(w.shape[1])),
    "copy_row": lambda w: w.data.__setitem__(20, w[5].clone()),
    "slice": lambda w: w.__setitem__(slice(-3, None), w[:-3].mean(0)),
    "indices": lambda w: w.__setitem__([2, 33], draw_values(2, w.shape[1]).to(w.dtype)),
    "index_copy": lambda w: w.index_copy_(0, torch.tensor([9]), draw_values(1, w.shape[1]).to(w.dtype)),
    "add": lambda w: w[7:9].add_(draw_values(2, w.shape[1])),
    "transposed_view": lambda w: w.T.chunk(4, 1)[1].mul_(-3),
    "flat_view": lambda w: w.view(-1)[: w.shape[1]].fill_(0.05),
}
WHOLE_WRITES = {
    "scale": lambda w: w.mul_(0.25),
    "copy": lambda w: w.copy_(draw_values(*w.shape)),
    "set_data": lambda w: setattr(w, "data", draw_values(*w.shape).to(w.dtype)),
    "initializer": lambda w: nn.init.constant_(w, 0.5),
    "out": lambda w: torch.add(w, draw_values(*w.shape), out=w),
    "foreach": lambda w: torch._foreach_mul_([w], 2.0),
    "clamp": lambda w: w.data.clamp_(-0.01, 0.01),
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", ROW_WRITES | WHOLE_WRITES)
def test_write_matches_float_and_keeps_other_rows(name, dtype, mode):
    layer = quantize_layer(nn.Linear(COLUMN_COUNT, ROW_COUNT, bias=False).to(dtype))
    layout = layer.get_packed_weight().layout
    before = layer.weight.clone()
    expected = before.clone()
    with mode():
        for weight in (expected, layer.weight):
            (ROW_WRITES | WHOLE_WRITES)[name](weight)
    actual = layer.dequantize(dtype)
    is_changed = (expected != before).any(1)
    assert torch.equal(actual[~is_changed], before[~is_changed]) and layer.get_packed_weight().layout == layout
    assert ((actual - expected).norm(dim=1) <= 0.05 * expected.norm(dim=1)).all()
    x = torch.randn(4, COLUMN_COUNT, dtype=dtype)
    assert compute_relative_error(layer(x), x @ expected.T) < 0.05


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_rows_of_every_encoding_can_be_replaced(encoding):
    layer = LowBitLinear(make_random_weight(ROW_COUNT, COLUMN_COUNT, encoding, permutation=128))
    before = layer.dequantize()
    values = draw_values(COLUMN_COUNT)
    layer.weight[18] = values
    after = layer.dequantize()
    assert torch.equal(after[:18], before[:18]) and torch.equal(after[19:], before[19:])
    assert compute_relative_error(after[18], values) < max(
        2.0 ** (1 - layer.get_packed_weight().layout.encoding.bits) * 1.3, 0.07
    )


def test_transposed_weights_and_experts_can_be_written():
    experts = hf_lowbit.quantize(build_tiny_model("mixtral"), "sym_int8").model.layers[0].mlp.experts
    for weight in (quantize_layer(Conv1D(ROW_COUNT, COLUMN_COUNT)).weight, experts.down_proj):
        expected = weight.clone()
        for target in (weight, expected):
            target[1] = draw_values(*weight.shape[1:]) * 10
        assert compute_relative_error(weight, expected) < 0.05


def test_small_change_widens_the_weight_and_takes_effect():
    layer = quantize_layer(nn.Linear(COLUMN_COUNT, ROW_COUNT), "sym_int4")
    before = layer.weight.clone()
    change = 0.05 * draw_values(ROW_COUNT, COLUMN_COUNT)
    layer.weight.data += change
    assert compute_relative_error(layer.weight - before, change) < 0.2
    assert hf_lowbit.report(layer).layers[0].qtype == "sym_int8"


REFUSED_WRITES = {
    "tiny_change": lambda w: w.add_(1e-4 * draw_values(*w.shape) * 10),
    "tiny_row_change": lambda w: w[3].add_(0.01 * draw_values(w.shape[1])),
    "nan": lambda w: w[3].fill_(torch.nan),
    "bytes": lambda w: setattr(w, "data", torch.zeros(w.shape, dtype=torch.uint8)),
    "transpose_in_place": lambda w: w.t_(),
    "zero_column": lambda w: w[3].fill_(1.0),
}


@pytest.mark.parametrize("name", REFUSED_WRITES)
def test_write_that_cannot_take_effect_raises_and_changes_nothing(name):
    module = nn.Linear(COLUMN_COUNT, ROW_COUNT)
    module.weight.data[:, 5] = 0
    layer = quantize_layer(module, "sym_int4")
    before = layer.dequantize()
    with pytest.raises(RuntimeError, match="Cannot write to this quantized weight"):
        REFUSED_WRITES[name](layer.weight)
    assert torch.equal(layer.dequantize(), before) and torch.equal(layer.weight, before)


def test_copies_are_independent_and_views_follow_writes():
    layer = quantize_layer(nn.Linear(COLUMN_COUNT, ROW_COUNT))
    layer.weight[0] = 0  # later writes are in place
    before = layer.dequantize()
    row = layer.weight[4]
    cast = layer.weight.double()
    clone = copy.deepcopy(layer)
    state = layer.state_dict()
    layer.weight[4] = 0
    assert not row.any() and torch.equal(cast, before.double()) and torch.equal(clone.weight, before)
    cast += 1e-6
    assert torch.equal(cast, before.double() + 1e-6) and not layer.weight[4].any()
    layer.load_state_dict(state)
    assert torch.equal(layer.weight, before)
    backup = layer.weight.data
    layer.weight.data = torch.ones_like(before)
    layer.weight.data = backup
    assert torch.equal(layer.weight, before)


def test_concatenated_rows_can_be_assigned_to_data():
    embedding = hf_lowbit.quantize(nn.Embedding(ROW_COUNT, COLUMN_COUNT), "sym_int8")
    expected = torch.cat([embedding.weight.data, torch.randn(3, COLUMN_COUNT)])
    embedding.weight.data = expected
    actual = embedding(torch.arange(ROW_COUNT + 3))
    assert (
        torch.equal(actual[:ROW_COUNT], expected[:ROW_COUNT])
        and compute_relative_error(actual[-3:], expected[-3:]) < 0.02
    )


def test_moving_average_of_equal_models_changes_nothing():
    model = hf_lowbit.quantize(build_tiny_model().bfloat16())
    average = copy.deepcopy(model)
    for target, source in zip(average.parameters(), model.parameters(), strict=True):
        target.data.mul_(0.4).add_(source.data, alpha=0.6)
    assert average.get_memory_footprint() == model.get_memory_footprint()
    assert compute_relative_error(average.lm_head.dequantize(), model.lm_head.dequantize()) < 1e-5


@pytest.mark.parametrize("is_tied", [False, True])
def test_added_token_can_be_set_and_trained_and_saved(is_tied, tmp_path):
    model = hf_lowbit.quantize(build_tiny_model(tie_word_embeddings=is_tied))
    token = model.config.vocab_size
    model.resize_token_embeddings(token + 1)
    model(INPUT_IDS)
    weight = model.get_input_embeddings().weight
    weight.data[token] = weight[5]
    with torch.no_grad():
        assert (
            compute_relative_error(*(model(torch.tensor([[index]])).logits[..., :token] for index in (token, 5))) < 0.1
        )
    optimizer = torch.optim.Adam([weight.requires_grad_()], 1e-2)
    input_ids = torch.tensor([[token, 7, token, 7]])
    losses = []
    for _ in range(4):
        losses.append(model(input_ids, labels=input_ids).loss)
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    assert losses[-1] < losses[0] and (model.lm_head.weight is weight) == is_tied
    model.save_pretrained(tmp_path)
    with torch.no_grad():
        assert torch.equal(type(model).from_pretrained(tmp_path)(input_ids).logits, model(input_ids).logits)


def test_assigned_float_parameter_replaces_the_weight():
    model = hf_lowbit.quantize(build_tiny_model())
    reference = copy.deepcopy(model).dequantize()
    with torch.no_grad():
        model(INPUT_IDS)
        parameter = nn.Parameter(torch.randn(model.model.layers[0].self_attn.k_proj.weight.shape))
        for each in (model, reference):
            each.model.layers[0].self_attn.k_proj.weight = parameter
        assert model.model.layers[0].self_attn.k_proj.weight is parameter
        assert compute_relative_error(model(INPUT_IDS).logits, reference(INPUT_IDS).logits) < 0.03
