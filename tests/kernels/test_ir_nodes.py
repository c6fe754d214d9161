"""Each node of the IR, on the runners of both backends, against the reference interpreter."""

import importlib
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from hf_lowbit.kernels import ir
from tests.support.ir_graphs import GraphCase, make_number, select


@pytest.fixture(params=["cpu", "gpu"])
def backend(request):
    """Without a GPU, Triton's interpreter runs the GPU's kernels on the CPU."""
    device = torch.device("cpu")
    if request.param == "gpu":
        pytest.importorskip("triton")
        request.getfixturevalue("fast_interpreter")
        device = torch.device("cuda", 0) if torch.cuda.is_available() else device
    create_runner = importlib.import_module(f"hf_lowbit.kernels.{request.param}.backend").create_runner

    def check_outputs(case, *outputs):
        case.set_outputs(*outputs)
        case.assert_matches_reference(create_runner(case.graph))

    return SimpleNamespace(
        create_case=partial(GraphCase, device), create_runner=create_runner, check_outputs=check_outputs
    )


def test_elementwise_functions(backend):
    case = backend.create_case(1, 1)
    x = case.add_input(4 * torch.randn(1, 1, 37))
    y = case.add_constant(37)
    magnitude = case.apply("abs", x)
    integers = [case.apply("floor", each) for each in (x, y)]
    outputs = [case.apply(name, magnitude if name in ("sqrt", "rsqrt", "log") else x) for name in ir.UNARY_FUNCTIONS]
    outputs += [case.apply(name, *(integers if name in ("le", "eq") else (x, y))) for name in ir.BINARY_FUNCTIONS]
    condition = case.add_input(torch.rand(1, 1, 37) < 0.5)
    outputs.append(case.apply("exp", case.apply("where", condition, x, make_number(-torch.inf, 37))))
    multiples = case.add_input(41 * torch.arange(37).view(1, 1, -1))
    outputs.append(case.apply("floor", case.apply("div", multiples, make_number(41, 37))))
    backend.check_outputs(case, *outputs)


def sample_features(generator, source_width, width):
    """Return a slice, a broadcast, a transposition or arbitrary features."""
    run_length = generator.choice([size for size in range(1, width + 1) if width % size == 0])
    run, position = np.divmod(np.arange(width), run_length)
    steps = generator.integers(0, 3, 2) * generator.choice([1, run_length], 2)
    strided = (generator.integers(source_width) + run * steps[0] + position * steps[1]) % source_width
    return generator.integers(source_width, size=width) if generator.random() < 0.2 else strided


@pytest.mark.parametrize("seed", range(12))
def test_random_rowwise_graph(backend, seed):
    generator = np.random.default_rng(seed)
    case = backend.create_case(*[(1, 1), (2, 2), (3, 1)][seed % 3], last_only=seed % 2 == 1)
    values = [case.add_rows(48), case.add_constant(20), case.add_input(case.make_tensor(1, case.shape[1], 30))]

    def sample_operand(width):
        source = values[-1] if generator.random() < 0.5 else values[generator.integers(len(values))]
        return select(source, sample_features(generator, source.width, width))

    for _ in range(8):
        size = int(generator.choice([1, 3, 8, 12]))
        count = int(generator.choice([1, 2, 5]))
        x = sample_operand(size * count)
        match generator.integers(5):
            case 0:
                result = case.apply(str(generator.choice(["add", "mul", "maximum"])), x, sample_operand(x.width))
            case 1:
                positions = np.arange(count * (size + 4)).reshape(count, -1)
                positions = generator.permuted(positions, axis=1) if generator.random() < 0.3 else positions
                result = case.concatenate([x, sample_operand(4 * count)], np.split(positions, [size], 1))
            case 2:
                function = str(generator.choice(["sum", "max"]))
                result = case.add_node(ir.Reduce, count, function=function, input=x, group_size=size)
            case 3:
                weight, bias = case.make_tensor(2, size)
                parameters = ir.NormParameters(epsilon=0.3, is_centered=seed % 2 == 0, weight=weight, bias=bias)
                result = case.add_node(ir.Norm, x.width, input=x, group_size=size, parameters=parameters)
            case _:
                k = min(size, 3)
                result, _ = case.add_node(ir.TopK, k * count, k * count, input=x, group_size=size, k=k)
        values.append(result)
    backend.check_outputs(case, *values[-4:])


@pytest.mark.parametrize("dtype", ir.FLOAT_DTYPES)
def test_wide_rows(backend, dtype):
    case = backend.create_case(1, 2, dtype)
    x = case.add_rows(2503)
    normalized = case.add_node(ir.Norm, 2503, input=x, group_size=2503, parameters=ir.NormParameters(epsilon=1e-5))
    backend.check_outputs(case, case.apply("add", normalized, select(x, np.arange(2503)[::-1])))


def test_long_chain_of_transposed_reductions(backend):
    """Sinkhorn's iteration, in which each element is read at exponentially many index paths."""
    case = backend.create_case(1, 2)
    x = case.apply("exp", case.add_rows(16))
    for _ in range(8):
        sums = case.add_node(ir.Reduce, 4, function="sum", input=x, group_size=4)
        x = select(case.apply("div", x, select(sums, np.arange(16) // 4)), np.arange(16).reshape(4, 4).T)
    backend.check_outputs(case, case.apply("copy", x))


def test_grouped_router(backend):
    case = backend.create_case()
    scores = case.apply("sigmoid", case.add_rows(24))
    best, _ = case.add_node(ir.TopK, 8, 8, input=scores, group_size=6, k=2)
    sums = case.add_node(ir.Reduce, 4, function="sum", input=best, group_size=2)
    _, groups = case.add_node(ir.TopK, 2, 2, input=sums, group_size=4, k=2)
    flags = case.add_node(ir.Scatter, 4, input=make_number(0, 4), indices=groups, updates=make_number(1, 2))
    masked = case.apply("where", select(flags, np.arange(24) // 6), scores, make_number(-torch.inf, 24))
    _, indices = case.add_node(ir.TopK, 5, 5, input=masked, group_size=24, k=5)
    weights = case.add_node(ir.Gather, 5, input=select(scores, np.arange(24)[::-1]), indices=indices)
    backend.check_outputs(case, case.apply("copy", indices), weights)


def add_indexed_node(case, node_type, indices):
    """Return the output of a node that accepts the indices below 20."""
    if node_type is ir.Gather:
        return case.add_node(ir.Gather, indices.width, input=case.add_constant(20), indices=indices)
    if node_type is ir.Scatter:
        return case.add_node(ir.Scatter, 20, input=case.add_rows(20), indices=indices, updates=case.add_rows(3))
    table = case.make_weight(20, 48, "uniform4") if node_type is ir.Lookup else case.make_tensor(20, 48)
    return case.add_node(node_type, 48 * indices.width, indices=indices, table=table)


@pytest.mark.parametrize("node_type", [ir.Gather, ir.Scatter, ir.DenseLookup, ir.Lookup])
def test_indexed_nodes(backend, node_type):
    case = backend.create_case()
    backend.check_outputs(case, add_indexed_node(case, node_type, case.add_indices(3, 20)))
    if case.graph.device.type == "cpu":  # on a GPU, the assertion would end the process
        for index in (20, -1, 1 << 40):
            case.arguments.inputs[0][1, 0, 2] = index
            assert backend.create_runner(case.graph).run(case.arguments.create_call()) is None


def make_projection(case, row_count, column_count, has_bias=False, **options):
    weight = case.make_weight(row_count, column_count, **options)
    return ir.Projection(weight=weight, bias=case.make_tensor(row_count) if has_bias else None, rows=range(row_count))


@pytest.mark.parametrize("shape", [(1, 1), (2, 5)])
@pytest.mark.parametrize("is_centered", [False, True])
def test_matmul_with_norm(backend, shape, is_centered):
    case = backend.create_case(*shape)
    norm = ir.NormParameters(epsilon=0.1, is_centered=is_centered, weight=case.make_tensor(64), offset=1.0)
    partial_projection = make_projection(case, 48, 64, has_bias=True)._replace(rows=range(16, 40))
    projections = (make_projection(case, 20, 64), partial_projection)
    x = select(case.add_rows(80), np.arange(16, 80))
    backend.check_outputs(case, *case.add_node(ir.Matmul, 20, 24, input=x, projections=projections, norm=norm))


@pytest.mark.parametrize(
    ("gate", "is_one_weight", "is_gate_output"),
    [("silu", False, False), ("gelu_tanh", True, False), ("silu", True, True)],
)
def test_gated_mlp_with_residual(backend, gate, is_one_weight, is_gate_output):
    case = backend.create_case(last_only=is_one_weight)
    x = case.add_rows(32)
    projections = (make_projection(case, 48, 32), make_projection(case, 48, 32, has_bias=True))
    if is_one_weight:
        both = make_projection(case, 96, 32, has_bias=True)
        projections = (both._replace(rows=range(48)), both._replace(rows=range(48, 96)))
    hidden = case.add_node(ir.Matmul, 48, input=x, projections=projections, gate=gate)
    output = case.add_node(ir.Matmul, 32, input=hidden, projections=(make_projection(case, 32, 48),), residual=x)
    backend.check_outputs(case, output, *[hidden] * is_gate_output)


@pytest.mark.parametrize("shape", [(1, 1), (2, 3)])
def test_expert_mlp(backend, shape):
    case = backend.create_case(*shape)
    x = case.add_rows(32)
    indices = case.add_indices(2, 3)
    both = make_projection(case, 32, 32, experts=3)
    projections = (both._replace(rows=range(16)), both._replace(rows=range(16, 32)))
    hidden = case.add_node(ir.Matmul, 32, input=x, projections=projections, gate="silu", expert_indices=indices)
    down = make_projection(case, 32, 16, experts=3)
    backend.check_outputs(case, case.add_node(ir.Matmul, 64, input=hidden, projections=(down,), expert_indices=indices))


@pytest.mark.parametrize(("token_count", "row_count", "column_count"), [(1, 5, 70), (3, 130, 9), (40, 300, 200)])
def test_dense_matmul(backend, token_count, row_count, column_count):
    case = backend.create_case(2, token_count)
    weight = case.make_tensor(row_count, column_count, dtype=torch.bfloat16)
    backend.check_outputs(
        case, case.add_node(ir.DenseMatmul, row_count, input=case.add_rows(column_count), weight=weight)
    )


@pytest.mark.parametrize(("token_count", "row_count"), [(1, 20), (40, 300)])
def test_dense_matmul_of_each_head(backend, token_count, row_count):
    case = backend.create_case(2, token_count)
    heads = np.arange(3 * 80).reshape(3, 80)
    x = case.add_rows(heads.size)
    products = [
        case.add_node(ir.DenseMatmul, row_count, input=select(x, features[:64]), weight=weight)
        for features, weight in zip(heads, case.make_tensor(3, row_count, 64), strict=True)
    ]
    positions = np.arange(3 * (row_count + 16)).reshape(3, -1)
    parts = [*products, select(x, heads[:, 64:])]
    backend.check_outputs(case, case.concatenate(parts, [*positions[:, :-16], positions[:, -16:]]), products[1])


@pytest.mark.parametrize("seed", range(16))
def test_random_attention(backend, seed):
    generator = np.random.default_rng(seed)
    token_count = [1, 3, 19, 1][seed % 4]
    case = backend.create_case(2, token_count, last_only=generator.random() < 0.3)
    kind = ["causal", "bidirectional", "cross", "causal"][seed // 4]
    head_dim = int(generator.choice([16, 48, 16, 272]))
    kv_head_count = int(generator.choice([1, 2]))
    head_count = kv_head_count * int(generator.choice([1, 3]))
    positions = {"start": 2, "stop": 21, "dropped": 5} if kind == "cross" or generator.random() < 0.7 else {}
    slot = case.add_slot(kv_head_count, head_dim, **positions)
    angles = case.add_rows(head_dim // 2)
    tables = [case.apply(name, angles) for name in ("cos", "sin")]
    append = None
    key_count = positions.get("stop", 0) - positions.get("start", 0)
    if kind != "cross":
        keys = case.add_rotated_heads(kv_head_count, head_dim, *tables)
        append = case.add_node(ir.CacheAppend, 1, keys=keys, values=case.add_rows(keys.width), slot=slot)
        key_count += token_count
    # Each query sees a key: its own, or in cross-attention the last one.
    mask = torch.rand(2, positions.get("start", 0) + positions.get("dropped", 0) + key_count) < 0.7
    mask[:, -token_count:] = True
    flags = torch.rand(2, 1, token_count, key_count) < 0.7
    flags[..., -token_count:] |= torch.eye(token_count, dtype=torch.bool)
    case.arguments.key_masks = [None, mask.long().to(case.graph.device)]
    case.arguments.score_terms = [flags.to(case.graph.device), case.make_tensor(1, head_count, token_count, key_count)]
    outputs = [
        case.add_node(
            ir.Attention,
            head_count * head_dim,
            queries=case.add_rotated_heads(head_count, head_dim, *tables),
            slot=slot,
            append=append,
            scaling=0.5 / head_dim**0.5,
            is_causal=kind == "causal",
            window=0 if kind == "cross" else int(generator.choice([0, 2, 17])),
            softcap=float(generator.choice([0, 1.5])),
            sinks=case.make_tensor(head_count) if generator.random() < 0.4 else None,
            key_mask=[None, 0, 1, 1][generator.integers(4)],
            score_terms=[(), (0,), (1,), (0, 1)][generator.integers(4)],
        )
        for _ in range(1 + (seed % 3 == 0))
    ]
    backend.check_outputs(case, *outputs)


@pytest.mark.parametrize(
    ("token_count", "size", "has_state", "dtype"),
    [
        (1, 4, True, torch.bfloat16),
        (2, 4, True, torch.float32),
        (19, 3, True, torch.float32),
        (5, 2, False, torch.float32),
    ],
)
def test_causal_convolution(backend, token_count, size, has_state, dtype):
    case = backend.create_case(2, token_count, dtype)
    output = case.add_node(
        ir.CausalConvolution,
        150,
        input=select(case.add_rows(160), np.arange(3, 153)),
        weight=case.make_tensor(150, 1, size),
        bias=case.make_tensor(150) if size == 4 else None,
        applies_silu=size != 3,
        state_index=case.add_state(150, size, dtype=dtype) if has_state else None,
    )
    backend.check_outputs(case, output)


@pytest.mark.parametrize(("token_count", "has_state"), [(1, True), (5, True), (3, False)])
@pytest.mark.parametrize("node_type", [ir.DeltaRule, ir.SelectiveScan])
def test_linear_recurrence(backend, node_type, token_count, has_state):
    case = backend.create_case(2, token_count, last_only=token_count == 5)
    key_dim = 48
    value_dim = 32
    fields = {
        "queries": case.add_rows(2 * key_dim),
        "keys": case.add_rows(2 * key_dim),
        "log_decay": case.apply("neg", case.apply("softplus", case.add_rows(4))),
    }
    values = case.add_rows(4 * value_dim)
    if node_type is ir.DeltaRule:
        beta = case.apply("sigmoid", case.add_rows(4))
        fields |= {"values": values, "beta": beta, "key_head_count": 2, "normalizes_keys": has_state}
        state_shape = (4, key_dim, value_dim)
    else:
        fields |= {"input": values, "group_count": 2}
        state_shape = (4, value_dim, key_dim)
    state_index = case.add_state(*state_shape) if has_state else None
    backend.check_outputs(case, case.add_node(node_type, values.width, state_index=state_index, **fields))
