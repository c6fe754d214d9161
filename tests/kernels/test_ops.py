"""The ops behave like torch's own, on every backend."""

import pytest
import torch
from torch.nn import functional as F

from hf_lowbit.formats import BlockedWeight, FormatError
from hf_lowbit.kernels import ops, reference
from tests.support.weights import compute_relative_error, make_random_weight

OPTIONS = {"rotation": 64, "column_scale": True, "inputs": "float"}


def make_weight(rows, device="cpu", **options):
    """Return a packed weight of 70 columns, and its dequantized values."""
    weight = make_random_weight(rows, 70, seed=rows, **OPTIONS, **options)
    dense = torch.stack([reference.dequantize(matrix, torch.float32) for matrix in weight.get_matrices()]).squeeze(0)
    return weight._replace(data=weight.data.to(device)), dense.to(device)


def assert_outputs_and_gradients_match(output, expected_output, inputs):
    assert compute_relative_error(output, expected_output) < 1e-4
    grad_output = torch.randn_like(output)
    for actual, expected in zip(
        *(torch.autograd.grad(y, inputs, grad_output) for y in (output, expected_output)), strict=True
    ):
        assert compute_relative_error(actual, expected) < 1e-4


@pytest.mark.parametrize("compiled", [False, True])
def test_gradients_reach_input_and_bias(device, compiled):
    (a, dense_a) = make_weight(20, device)
    (b, dense_b) = make_weight(33, device)
    (expert_weights, dense_experts) = make_weight(9, device, experts=3)
    bias = torch.randn(20, device=device, requires_grad=True)

    def compute_matmuls(x, experts):
        routed = ops.expert_linear(x[0], expert_weights, experts)[None]
        return torch.cat([ops.linear(x, a, bias), *ops.linear_many(x, [b, a], [None, bias]), routed], -1)

    function = torch.compile(compute_matmuls, fullgraph=True, backend="aot_eager") if compiled else compute_matmuls
    for length in (1, 7):
        x = torch.randn(1, length, 70, device=device, requires_grad=True)
        experts = torch.arange(length, device=device) % 3
        routed = torch.einsum("nrc,bnc->bnr", dense_experts[experts], x)
        expected = torch.cat([F.linear(x, dense_a, bias), x @ dense_b.T, F.linear(x, dense_a, bias), routed], -1)
        assert_outputs_and_gradients_match(function(x, experts), expected, (x, bias))


def test_lookup_and_dequantize_compile(device):
    weight, dense = make_weight(20, device)
    ids = torch.tensor([[3, 19]], dtype=torch.int32, device=device)
    function = torch.compile(
        lambda ids: (ops.lookup(ids, weight, torch.float32), ops.dequantize(weight)), fullgraph=True, backend="eager"
    )
    rows, dequantized = function(ids)
    assert compute_relative_error(rows, dense[ids]) < 1e-5
    assert compute_relative_error(dequantized, dense) < 1e-5


def test_backward_saves_only_packed_bytes_and_is_differentiable():
    (weight, dense) = make_weight(20)
    saved = []
    x = torch.randn(2, 70, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.dtype) or t, lambda t: t):
        y = ops.linear(x, weight)
    assert saved == [torch.uint8]
    gradients = (torch.autograd.grad(out.square().sum(), x, create_graph=True)[0] for out in (y, x @ dense.T))
    assert_outputs_and_gradients_match(*gradients, (x,))


def test_bias_gets_gradient_when_input_needs_none():
    bias = torch.zeros(20, requires_grad=True)
    ops.linear(torch.randn(3, 70), make_weight(20)[0], bias).relu_().add(1).sum().backward()
    assert 0 < bias.grad.max() <= 3


def test_linear_accepts_strided_inputs_float64_and_autocast(device):
    weight, dense = make_weight(20, device)
    x = torch.randn(70, 3, 2, device=device).permute(2, 1, 0)
    bias = torch.randn(40, device=device)[::2]
    expected = F.linear(x, dense, bias)
    with torch.inference_mode():
        assert compute_relative_error(ops.linear(x, weight, bias), expected) < 1e-4
    assert compute_relative_error(ops.linear(x[0, 0], weight, bias), expected[0, 0]) < 1e-4
    assert ops.linear(x.double(), weight, bias).dtype == torch.float64
    with torch.autocast(device.type, torch.bfloat16):
        y = ops.linear(x, weight, bias)
    assert y.dtype == torch.bfloat16
    assert compute_relative_error(y, expected) < 2e-2


def test_empty_and_meta_inputs_return_expected_shapes():
    weight, _ = make_weight(20)
    x = torch.empty(2, 0, 70, requires_grad=True)
    y = ops.linear(x, weight)
    assert y.shape == (2, 0, 20)
    assert torch.autograd.grad(y.sum(), x)[0].shape == x.shape
    assert ops.lookup(torch.empty(0, 3, dtype=torch.long), weight, torch.half).shape == (0, 3, 70)
    meta = weight._replace(data=weight.data.to("meta"))
    assert ops.linear(torch.empty(5, 70, device="meta"), meta).shape == (5, 20)
    assert ops.dequantize(meta).shape == (20, 70)


def test_invalid_arguments_raise():
    (weight, _) = make_weight(20)
    (expert_weights, _) = make_weight(9, experts=3)
    x = torch.randn(2, 70)
    for call, error, message in [
        (lambda: ops.linear(x[:, :64], weight), RuntimeError, "width 70"),
        (lambda: ops.linear(x.long(), weight), TypeError, "int64"),
        (lambda: ops.linear(x.to("meta"), weight), RuntimeError, "is on cpu"),
        (lambda: ops.linear(x, weight, torch.zeros(19)), RuntimeError, "bias"),
        (lambda: ops.linear(x, BlockedWeight(layout=weight.layout, data=weight.data[:16])), FormatError, "shape"),
        (lambda: ops.linear(x, expert_weights), ValueError, "one matrix"),
        (
            lambda: ops.linear_many(x, [weight, make_random_weight(16, 64)], [None, None]),
            RuntimeError,
            "share an input",
        ),
        (lambda: ops.expert_linear(x, expert_weights, torch.tensor([0])), RuntimeError, "one expert for each row"),
        (lambda: ops.lookup(torch.tensor([1.0]), weight, torch.float32), TypeError, "token ids"),
    ]:
        with pytest.raises(error, match=message):
            call()
