"""Models whose own code reads a quantized layer's `weight`."""

import copy
import pickle
from unittest import mock

import pytest
import torch
from accelerate import disk_offload
from safetensors.torch import load_file, save_file
from torch import nn
from torch.nn import functional as F

from hf_lowbit import LowBitLinear
from hf_lowbit.kernels import ops
from tests.support.families import build_family
from tests.support.parity import ParityChecker, run_forward
from tests.support.tiny_models import MODEL_TYPES, build_reduced_model, make_model_inputs
from tests.support.weights import compute_relative_error, make_random_weight


class Reader(nn.Module):
    def __init__(self, use):
        super().__init__()
        self.use = use
        self.layer = LowBitLinear(make_random_weight(24, 40, inputs="float"))

    def forward(self, x):
        return self.use(x, self.layer.weight)


PRODUCTS = {
    "linear": F.linear,
    "bias": lambda x, w: F.linear(x, w, bias=torch.ones(24)),
    "right": lambda x, w: x @ w.T,
    "left": lambda x, w: w @ x.mT,
    "transpose": lambda x, w: torch.matmul(x, w.transpose(0, 1)),
    "cast": lambda x, w: F.linear(x.double(), w.type(torch.float64)),
    "row": lambda x, w: x * w[3, :],
    "rows": lambda x, w: F.linear(x, w[5:19], torch.arange(14.0)),
    "thirds": lambda x, w: torch.cat([F.linear(x * i, part) for i, part in enumerate(w.chunk(3, dim=0), 1)]),
    "split": lambda x, w: F.linear(x, torch.split(w, [17, 7])[1]),
    "indices": lambda x, w: x * w[torch.tensor([3, -1, 0])],
    "embedding": lambda x, w: x * F.embedding(torch.tensor([3, 9, 0]), w),
    "describe": lambda x, w: x.to(w.device, w.dtype) * w.shape[0] / w.size(1) * w.numel(),
}
OTHERS = {
    "slice": lambda x, w: F.linear(x[..., :8], w[:, :8]),
    "untransposed": lambda x, w: x[..., :24] @ w,
    "einsum": lambda x, w: torch.einsum("btc,rc->btr", x, w),
    "chunks": lambda x, w: x @ torch.cat(w.chunk(3)[::-1]).t(),
    "columns": lambda x, w: F.linear(x[..., :20], w.chunk(2, 1)[1]),
    "reshape": lambda x, w: x @ w.data.reshape(40, 24),
    "own copy": lambda x, w: F.linear(x, w.clone().mul_(2)),
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
@pytest.mark.parametrize("name", PRODUCTS | OTHERS)
def test_reads_see_the_float_weight(name, mode):
    model = Reader((PRODUCTS | OTHERS)[name])
    x = torch.randn(2, 3, 40, requires_grad=True)
    expected = model.use(x, model.layer.dequantize())
    with mode(), mock.patch.object(ops, "dequantize", wraps=ops.dequantize) as dequantize:
        actual = model(x)
    assert type(actual) is torch.Tensor and actual.dtype == expected.dtype
    assert compute_relative_error(actual, expected) < 1e-4
    assert dequantize.called == (name in OTHERS and name != "chunks")  # ranges of rows are looked up
    if mode is torch.enable_grad:
        gradients = [torch.autograd.grad(y.square().sum(), x)[0] for y in (actual, expected)]
        assert compute_relative_error(*gradients) < 1e-4


def test_the_dtype_follows_casts_and_copies():
    model = Reader(lambda x, w: w.dtype).to(torch.bfloat16)
    assert (model(None), copy.deepcopy(model).half()(None)) == (torch.bfloat16, torch.float16)


def test_every_accessor_returns_the_float_parameter():
    model = Reader(lambda x, w: w)
    weight = model.layer.weight
    assert (
        model(None) is weight and model.get_parameter("layer.weight") is weight and next(model.parameters()) is weight
    )
    assert isinstance(weight, nn.Parameter) and (weight.shape, weight.dtype) == ((24, 40), torch.float32)
    expected = model.layer.dequantize()
    assert torch.equal(weight, expected) and weight.tolist() == expected.tolist()
    assert (weight.detach().cpu().numpy() == expected.numpy()).all()
    assert torch.equal(weight.half().float(), expected.half().float())
    assert torch.equal(pickle.loads(pickle.dumps(weight[3:9].T)), expected[3:9].T)


def test_the_address_identifies_ties_and_no_serializer_reads_it(tmp_path):
    weight = Reader(None).layer.weight
    other = Reader(None).layer.weight
    assert weight.data_ptr() == weight.data.data_ptr() != other.data_ptr()
    with pytest.raises(RuntimeError, match=r"weight\.clone\(\)"):
        save_file({"weight": weight.detach()}, tmp_path / "weight.safetensors")
    save_file({"weight": weight.half()}, tmp_path / "weight.safetensors")
    assert torch.equal(load_file(tmp_path / "weight.safetensors")["weight"], weight.clone().half())


@pytest.mark.parametrize("name", ["left", "describe", "slice"])
def test_compiles_without_a_break(name):
    torch.compiler.reset()
    model = Reader((PRODUCTS | OTHERS)[name])
    x = torch.randn(2, 3, 40)
    assert compute_relative_error(torch.compile(model, fullgraph=True, backend="aot_eager")(x), model(x)) < 1e-4


def test_an_offloaded_weight_is_fetched(tmp_path):
    model = Reader(PRODUCTS["left"])
    x = torch.randn(2, 3, 40)
    expected = model(x)
    disk_offload(model, tmp_path, execution_device=torch.device("cpu"))
    assert model.layer.weight.is_meta
    assert torch.equal(model(x), expected)


@pytest.mark.parametrize(
    "model_type",
    [
        "chinese_clip",  # zeroes a row of its embedding after every load
        "lfm2_vl",  # resets an nn.MultiheadAttention
        "inkling2_text",  # casts its head to the dtype of the model's parameter while converting it
    ],
)
def test_loading_code_that_touches_weights(model_type, tmp_path):
    if model_type not in MODEL_TYPES:
        pytest.skip("not in this Transformers")
    original = build_reduced_model(model_type)
    parity = ParityChecker(original, make_model_inputs(original), tmp_path)
    parity.check_exact()
    parity.check_saved()


@pytest.mark.parametrize(("model_type", "sizes"), [("swinv2", {"depths": [1], "num_heads": [4]}), ("olmo", {})])
def test_a_dtype_taken_from_the_first_parameter(model_type, sizes, tmp_path):
    """Swin V2 casts a table to that of a small network's, and OLMo keeps no float parameter."""
    original = build_reduced_model(model_type, **sizes)
    parity = ParityChecker(original, make_model_inputs(original), tmp_path)
    parity.check_exact()
    parity.check_saved()
    assert parity.model.bfloat16().dtype == torch.bfloat16
    assert list(parity.model.dequantize().state_dict()) == list(original.state_dict())


def test_rwkv_rescales_without_changing_its_weights(tmp_path):
    parity = ParityChecker(*build_family("rwkv"), tmp_path)
    model = parity.model
    before = copy.deepcopy(parity.model.state_dict())
    for training in (False, True, False):
        model.train(training), parity.reference.train(training)
        parity.check_exact()
    assert all(torch.equal(tensor, before[name]) for name, tensor in model.state_dict().items())
    assert (
        compute_relative_error(
            run_forward(model.dequantize(), parity.inputs), run_forward(parity.reference, parity.inputs)
        )
        < 1e-4
    )
