"""The rules of gathers, scatters and table lookups."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from hf_lowbit.formats import BlockedWeight, Layout
from hf_lowbit.kernels import ir

from ..derived_inputs import HostLookupInput
from ..graph_builder import Codes, GraphBuilder, Placement, drop_repeated_sequences
from .registry import register_rule, require_support
from .weights import find_float_matrix, make_weight


def _select_indexed(tracer: Any, x: Tensor, dim: int, index: Tensor, *others: Codes) -> tuple[list[Any], Placement]:
    """Return the operands of a gather or a scatter along `dim`, with the indices counted over all of a token's runs."""
    builder: GraphBuilder = tracer.builder
    arrays = [np.moveaxis(codes, dim, -1) for codes in (tracer.get_codes(x), tracer.get_codes(index), *others)]
    require_support(arrays[0].shape[:-1] == arrays[1].shape[:-1], "its index covers a part of the tensor")
    operands, placement = builder.select_operands(*arrays)
    if placement.item_count > 1:
        offsets = torch.arange(placement.item_count, device=builder.graph.device) * x.shape[dim]
        (offsets_operand,), _ = builder.select_operands(
            builder.add_constant(offsets.repeat_interleave(index.shape[dim]))
        )
        node = builder.add_node(
            ir.Elementwise, operands[1].width, function="add", operands=(operands[1], offsets_operand)
        )
        node.outputs[0].dtype = torch.int64
        operands[1] = node.outputs[0].select_all()
    return operands, placement


@register_rule("gather")
def _gather_features(tracer: Any, results: list[Tensor], x: Tensor, dim: int, index: Tensor, **_: Any) -> Codes:
    if x.ndim == index.ndim == 2 and dim in (1, -1) and (len(x) == 1 or not x.stride(0)):  # one row for all tokens
        (indices,), placement = tracer.builder.select_operands(tracer.get_codes(index)[..., None])
        (row,), _placement = tracer.builder.select_operands(tracer.get_codes(x)[0])
        node = tracer.builder.add_node(ir.Gather, indices.width, input=row, indices=indices)
        return tracer.builder.place_value(node.outputs[0], placement)[..., 0]
    (source, indices), placement = _select_indexed(tracer, x, dim, index)
    node = tracer.builder.add_node(ir.Gather, indices.width, input=source, indices=indices)
    return np.moveaxis(tracer.builder.place_value(node.outputs[0], placement), -1, dim)


@register_rule("scatter")
def _scatter_features(
    tracer: Any, results: list[Tensor], x: Tensor, dim: int, index: Tensor, source: Any, **options: Any
) -> Codes:
    require_support(
        not options and getattr(source, "shape", index.shape) == index.shape, "it reduces, or has a larger source"
    )
    updates = np.broadcast_to(tracer.get_codes(source), index.shape)
    (base, indices, values), placement = _select_indexed(tracer, x, dim, index, updates)
    node = tracer.builder.add_node(ir.Scatter, base.width, input=base, indices=indices, updates=values)
    return np.moveaxis(tracer.builder.place_value(node.outputs[0], placement), -1, dim)


def _add_lookup(tracer: Any, indices: Tensor, table: Tensor | BlockedWeight, column_count: int) -> Codes:
    builder = tracer.builder
    require_support(
        (len(table) if isinstance(table, Tensor) else table.layout.rows) <= ir.MAX_INTEGER, "its table is too long"
    )
    (codes,) = drop_repeated_sequences(tracer.get_codes(indices))
    is_uniform = bool((codes == codes.flat[0]).all())  # such as the default token types
    (operand,), placement = builder.select_operands(codes.reshape(-1)[:1, None] if is_uniform else codes[..., None])
    if isinstance(table, Tensor):
        node = builder.add_node(ir.DenseLookup, operand.width * column_count, indices=operand, table=table)
    else:
        operand = builder.make_contiguous(operand)
        node = builder.add_node(ir.Lookup, operand.width * column_count, indices=operand, table=table)
    rows = builder.place_value(node.outputs[0], placement)
    return np.broadcast_to(rows[0] if is_uniform else rows, (*indices.shape, column_count))


@register_rule("embedding")
def _look_up_floats(tracer: Any, results: list[Tensor], table: Tensor, indices: Tensor, *_: Any, **__: Any) -> Codes:
    matrix = find_float_matrix(tracer, table).view(len(table), -1)
    return _add_lookup(tracer, indices, matrix, matrix.shape[1]).reshape(results[0].shape)


@register_rule("index")
def _index_tensor(tracer: Any, results: list[Tensor], x: Tensor, indices: list[Any]) -> Codes:
    if all(index is None or tracer.is_literal(index) for index in indices):
        host_indices = [None if index is None else index.cpu() for index in indices]
        return torch.ops.aten.index(torch.from_numpy(tracer.get_codes(x).copy()), host_indices).numpy()
    require_support(len(indices) == 1, "it has several indices")
    return _look_up_floats(tracer, results, x, indices[0])


@register_rule("index_select")
def _select_indices(tracer: Any, results: list[Tensor], x: Tensor, dim: int, index: Tensor) -> Codes:
    return _index_tensor(tracer, results, x, [*[None] * (dim % x.ndim), index])


@register_rule("lookup")
def _look_up_packed(tracer: Any, results: list[Tensor], ids: Tensor, data: Tensor, key: str, dtype: Any) -> Codes:
    if data.is_cpu and tracer.builder.graph.device.type != "cpu":
        is_direct = tracer.input_ids is not None and np.array_equal(*map(tracer.get_codes, (ids, tracer.input_ids)))
        require_support(is_direct, "it computes the indices of a table in host memory")
        table = BlockedWeight(layout=Layout.from_key(key), data=data.detach())
        tracer.derived_inputs.append(HostLookupInput(table=table, dtype=dtype))
        return tracer.builder.add_input(table.layout.columns, dtype)
    weight = make_weight(tracer, data, key)
    return _add_lookup(tracer, ids, weight, weight.layout.columns)
