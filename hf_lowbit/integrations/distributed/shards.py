"""Slices a packed weight into one shard for each rank, and joins shards, without requantizing."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from hf_lowbit.formats import HADAMARD_SIZE, BlockedWeight, Layout, pack_weight, unpack_weight


@dataclass(frozen=True)
class Shard:
    """The part of a weight that one rank stores. None selects a whole axis."""

    full_layout: Layout
    experts: tuple[int, ...] | None = None
    rows: tuple[int, ...] | None = None
    columns: range | None = None  # the input features that this rank receives
    group_position: tuple[int, int] | None = None  # (rank, size) in the group that splits inputs, if it can gather them

    @property
    def gathers_inputs(self) -> bool:
        """With act-order each block mixes all ranks' inputs, so a rank stores whole blocks and reads every input."""
        return bool(
            self.full_layout.permutation
            and self.columns
            and self.group_position
            and self._chunk_count >= self.group_position[1]
        )

    @property
    def _chunk_size(self) -> int:
        return max(HADAMARD_SIZE, self.full_layout.encoding.block_size)

    @property
    def _chunk_count(self) -> int:
        return -(-self.full_layout.padded_columns // self._chunk_size)

    @property
    def first_stored_column(self) -> int:
        if self.gathers_inputs and self.group_position:
            return self._chunk_count * self.group_position[0] // self.group_position[1] * self._chunk_size
        if self.columns is None or self.full_layout.permutation:
            return 0
        return self.columns.start // self._chunk_size * self._chunk_size

    def slice_weight(self, weight: BlockedWeight) -> BlockedWeight:
        """Return a copy of this shard of `weight`."""
        if self.full_layout.experts:
            matrices = [weight.get_expert(index) for index in self.experts or range(self.full_layout.experts)]
            return BlockedWeight.stack_experts([self._slice_matrix(matrix) for matrix in matrices])
        return self._slice_matrix(weight)

    def _slice_matrix(self, weight: BlockedWeight) -> BlockedWeight:
        if self.rows is not None:
            weight = weight.select_rows(torch.tensor(self.rows, device=weight.data.device))
        if self.columns is None:
            return weight
        if not (self.gathers_inputs and self.group_position):
            return weight.select_columns(self.columns.start, self.columns.stop)
        stop = min(
            self._chunk_count * (self.group_position[0] + 1) // self.group_position[1] * self._chunk_size,
            self.full_layout.padded_columns,
        )
        unpacked = unpack_weight(*weight)
        for name, column_slice in _get_column_slices(self.full_layout, self.first_stored_column, stop).items():
            if (values := getattr(unpacked, name)) is not None:
                setattr(unpacked, name, values[..., column_slice])
        layout = replace(weight.layout, permutation=stop - self.first_stored_column)
        return BlockedWeight(layout=layout, data=pack_weight(layout, unpacked))


def _get_column_slices(layout: Layout, start: int, stop: int) -> dict[str, slice]:
    """Return the slice of each `UnpackedWeight` field's last axis for the stored columns `start` to `stop`."""
    columns = slice(start, stop)
    blocks = slice(start // layout.block_size, -(-stop // layout.block_size))
    return {"codes": columns, "scales": blocks, "zeros": blocks, "column_scale": columns, "permutation": columns}


def join_shards(shards: Sequence[tuple[Shard, BlockedWeight]]) -> BlockedWeight:
    """Return the whole weight from `shards` that cover it."""
    full_layout = shards[0][0].full_layout
    by_matrix: dict[int, list[tuple[Shard, BlockedWeight]]] = {}
    for shard, weight in shards:
        for index, matrix in zip(shard.experts or range(full_layout.experts or 1), weight.get_matrices(), strict=True):
            by_matrix.setdefault(index, []).append((shard, matrix))
    matrices = [
        _join_matrix(replace(full_layout, experts=0), by_matrix[index]) for index in range(full_layout.experts or 1)
    ]
    return BlockedWeight.stack_experts(matrices) if full_layout.experts else matrices[0]


def _join_matrix(layout: Layout, shards: Sequence[tuple[Shard, BlockedWeight]]) -> BlockedWeight:
    joined = unpack_weight(layout, torch.zeros(layout.shape, dtype=torch.uint8))
    if joined.permutation is not None:
        joined.permutation.fill_(-1)
    for shard, weight in shards:
        unpacked = unpack_weight(*weight)
        rows = slice(None) if shard.rows is None else torch.tensor(shard.rows)
        joined.row_scale[rows] = unpacked.row_scale
        start = shard.first_stored_column
        for name, column_slice in _get_column_slices(layout, start, start + weight.layout.padded_columns).items():
            target = getattr(joined, name)
            values = getattr(unpacked, name)
            if target is None:
                continue
            if name == "permutation":  # a rank marks the inputs of others with -1, and counts from its own first
                offset = 0 if shard.gathers_inputs or shard.columns is None else shard.columns.start
                target[column_slice] = torch.where(values < 0, target[column_slice], values + offset)
            else:
                target[(rows, column_slice) if values.ndim == 2 else column_slice] = values
    return BlockedWeight(layout=layout, data=pack_weight(layout, joined))


class _AllReduceSum(torch.autograd.Function):
    """An all-reduce whose result each rank uses for its own part of the output."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Any) -> Tensor:
        ctx.group = group
        total = x.clone(memory_format=torch.contiguous_format)
        torch.distributed.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _AllReduceSum.apply(grad, ctx.group), None


def gather_shard_inputs(shard: Shard, x: Tensor, group: Any) -> Tensor:
    """Return the inputs that `shard` reads, given this rank's inputs `x`."""
    if not (shard.gathers_inputs and shard.columns):
        return x
    return _AllReduceSum.apply(
        torch.nn.functional.pad(x, (shard.columns.start, shard.full_layout.columns - shard.columns.stop)), group
    )


def to_shard_indices(indices: Tensor, size: int) -> tuple[int, ...] | None:
    """Return row or expert `indices` as a field of `Shard`."""
    if not len(indices):
        raise ValueError(f"A quantized weight's {size} rows or experts are too few to give each rank some.")
    return None if len(indices) == size else tuple(indices.tolist())


def to_shard_columns(indices: Tensor, size: int) -> range | None:
    columns = indices.tolist()
    if not columns or columns != list(range(columns[0], columns[-1] + 1)):
        raise ValueError(
            f"A quantized weight's {size} inputs can be split only into one contiguous range for each rank."
        )
    return None if len(columns) == size else range(columns[0], columns[-1] + 1)
