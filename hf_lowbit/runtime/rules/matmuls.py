"""The rules of float and quantized matmuls."""

from typing import Any

from torch import Tensor

from hf_lowbit.kernels import ir

from ..graph_builder import Codes, Placement
from .registry import register_rule, require_support
from .weights import find_float_matrix, make_weight

_MAX_UNROLLED_PRODUCT = 8  # terms in each sum of a batched matmul


def _select_matmul_input(tracer: Any, x: Tensor) -> tuple[ir.Operand, Placement]:
    (operand,), placement = tracer.builder.select_operands(tracer.get_codes(x))
    require_support(placement.item_count == 1, "it multiplies several vectors of each token")
    return tracer.builder.make_contiguous(operand), placement


@register_rule("mm")
def _multiply_floats(tracer: Any, results: list[Tensor], x: Tensor, weight: Tensor) -> Codes:
    matrix = find_float_matrix(tracer, weight.T)
    operand, placement = _select_matmul_input(tracer, x)
    node = tracer.builder.add_node(ir.DenseMatmul, len(matrix), input=operand, weight=matrix)
    return tracer.builder.place_value(node.outputs[0], placement)


@register_rule("bmm")
def _multiply_small_matrices(tracer: Any, results: list[Tensor], x: Tensor, y: Tensor) -> Codes:
    require_support(x.shape[2] <= _MAX_UNROLLED_PRODUCT, "it has no native kernel")
    products = tracer.builder.apply("mul", tracer.get_codes(x)[..., None], tracer.get_codes(y)[:, None])
    return tracer.builder.reduce("sum", products, [2])[:, :, 0]


@register_rule("addmm")
def _multiply_and_add(
    tracer: Any, results: list[Tensor], bias: Tensor, x: Tensor, weight: Tensor, **scales: Any
) -> Codes:
    require_support(set(scales.values()) <= {1}, "it scales its terms")
    return tracer.builder.apply("add", _multiply_floats(tracer, results, x, weight), tracer.get_codes(bias))


@register_rule("linear_many")
def _multiply_packed(
    tracer: Any, results: list[Tensor], x: Tensor, data: list[Tensor], keys: str, biases: list[Tensor]
) -> list[Codes]:
    builder = tracer.builder
    operand, placement = _select_matmul_input(tracer, x)
    outputs = []
    for packed, key, bias in zip(data, keys.splitlines(), biases, strict=True):
        weight = make_weight(tracer, packed, key)
        own_bias = tracer.find_module_tensor(bias) if bias.numel() else None
        is_fused = own_bias is not None and own_bias.is_contiguous() and own_bias.dtype in ir.FLOAT_DTYPES
        projection = ir.Projection(weight=weight, bias=own_bias if is_fused else None, rows=range(weight.layout.rows))
        node = builder.add_node(ir.Matmul, weight.layout.rows, input=operand, projections=(projection,))
        codes = builder.place_value(node.outputs[0], placement)
        outputs.append(builder.apply("add", codes, tracer.get_codes(bias)) if bias.numel() and not is_fused else codes)
    return outputs


@register_rule("expert_linear")
def _multiply_experts(tracer: Any, results: list[Tensor], x: Tensor, data: Tensor, key: str, experts: Tensor) -> Codes:
    builder = tracer.builder
    weight = make_weight(tracer, data, key)
    (operand, indices), placement = builder.select_operands(tracer.get_codes(x), tracer.get_codes(experts)[:, None])
    vectors = operand.index.array.reshape(indices.width, -1)
    if (vectors == vectors[0]).all():
        operand = builder.make_contiguous(operand._replace(index=ir.make_index(vectors[0])))
    else:
        operand = builder.make_contiguous(operand, must_be_whole=True)
    node = builder.add_node(
        ir.Matmul,
        indices.width * weight.layout.rows,
        input=operand,
        projections=(ir.Projection(weight=weight, bias=None, rows=range(weight.layout.rows)),),
        expert_indices=builder.make_contiguous(indices),
    )
    return builder.place_value(node.outputs[0], placement)
