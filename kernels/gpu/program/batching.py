"""Merges the dense matmuls of a layer's heads, which latent attention has, into one launch."""

from dataclasses import dataclass, replace

import numpy as np
from torch import Tensor

from ... import ir


@dataclass(eq=False, kw_only=True)
class BatchedDenseMatmul(ir.Node):
    """Matrix `i` of `weights` multiplies the features of `input` from `i * input_step`. The output is all products."""

    input: ir.Operand
    input_step: int
    weights: Tensor


def _continues_batch(batch: list[ir.Node], node: ir.Node) -> bool:
    first = batch[0]
    if not (isinstance(first, ir.DenseMatmul) and isinstance(node, ir.DenseMatmul)):
        return False
    second = batch[1] if len(batch) > 1 else node
    step = second.list_operands()[0].index.offset - first.input.index.offset
    return (
        node.input.value is first.input.value
        and step > 0
        and node.input.index.offset == first.input.index.offset + len(batch) * step
        and (node.weight.shape, node.weight.dtype) == (first.weight.shape, first.weight.dtype)
        and node.weight.untyped_storage().data_ptr() == first.weight.untyped_storage().data_ptr()
        and node.weight.data_ptr() == first.weight.data_ptr() + len(batch) * first.weight.nbytes
        and node.outputs[0].dtype == first.outputs[0].dtype
    )


def _merge_batch(batch: list[ir.DenseMatmul]) -> BatchedDenseMatmul:
    first = batch[0]
    offset = first.input.index.offset
    width = batch[-1].input.index.offset + first.input.width - offset
    weight = first.weight.detach()
    return BatchedDenseMatmul(
        outputs=(ir.Value(width=len(batch) * len(weight), dtype=first.outputs[0].dtype),),
        input=first.input._replace(index=ir.make_range_index(width, offset)),
        input_step=batch[1].input.index.offset - offset,
        weights=weight.as_strided((len(batch), *weight.shape), (weight.numel(), weight.shape[1], 1)),
    )


def _merge_parts(node: ir.Concatenate, slices: dict[ir.Value, ir.Operand]) -> ir.Concatenate:
    """Replace the parts that are `slices` of one value with one part."""
    parts: dict[object, tuple[ir.Value, list[np.ndarray]]] = {}
    for number, ((value, index), positions) in enumerate(zip(node.operands, node.positions, strict=True)):
        source = slices.get(value, value.select_all())
        _, pairs = parts.setdefault(source.value if value in slices else number, (source.value, []))
        pairs.append(np.stack([source.index.array[index.array], positions.array]))
    merged = [(value, np.concatenate(pairs, 1)) for value, pairs in parts.values()]
    return replace(
        node,
        operands=tuple(ir.Operand(value=value, index=ir.make_index(pairs[0])) for value, pairs in merged),
        positions=tuple(ir.make_index(pairs[1]) for _, pairs in merged),
    )


def batch_dense_matmuls(nodes: list[ir.Node]) -> list[ir.Node]:
    """Return `nodes` with one node for each series of dense matmuls on equally spaced inputs and weights."""
    batches: list[list] = []
    for node in nodes:
        if batches and _continues_batch(batches[-1], node):
            batches[-1].append(node)
        else:
            batches.append([node])
    result: list[ir.Node] = []
    slices: dict[ir.Value, ir.Operand] = {}
    for batch in batches:
        node = batch[0]
        if len(batch) > 1:
            result.append(_merge_batch(batch))
            (products,) = result[-1].outputs
            for position, value in enumerate(member.outputs[0] for member in batch):
                index = ir.make_range_index(value.width, position * value.width)
                slices[value] = ir.Operand(value=products, index=index)
                result.append(ir.Elementwise(outputs=(value,), function="copy", operands=(slices[value],)))
        elif isinstance(node, ir.Concatenate) and any(operand.value in slices for operand in node.operands):
            result.append(_merge_parts(node, slices))
        else:
            result.append(node)
    return result
