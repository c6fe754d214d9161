"""`BlockedWeight`: a packed tensor with its layout, its validation and its slices."""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from .layout import HADAMARD_SIZE, TILE, FormatError, Layout
from .packing import get_tile_data, get_transform_views, pack_weight, unpack_weight


def _get_transform_signature(layout: Layout) -> tuple[int, int, bool, int]:
    return layout.columns, layout.rotation, layout.column_scale, layout.permutation


class BlockedWeight(NamedTuple):
    layout: Layout
    data: Tensor  # uint8, of `layout.shape`

    def get_expert(self, index: int) -> "BlockedWeight":
        """Return the matrix of expert `index`, as a view of `data`."""
        return BlockedWeight(layout=replace(self.layout, experts=0), data=self.data[index])

    def get_matrices(self) -> list["BlockedWeight"]:
        """Return each expert's matrix, or `[self]` for a weight without experts."""
        return [self.get_expert(index) for index in range(self.layout.experts)] or [self]

    @staticmethod
    def stack_experts(matrices: list["BlockedWeight"]) -> "BlockedWeight":
        """Copy `matrices`, which must have equal layouts, into one weight with an expert axis."""
        layout = matrices[0].layout
        for index, matrix in enumerate(matrices):
            if matrix.layout != layout:
                raise FormatError(f"expert {index} has layout {matrix.layout.key}, but expert 0 has {layout.key}")
        data = torch.stack([matrix.data for matrix in matrices])
        return BlockedWeight(layout=replace(layout, experts=len(matrices)), data=data)

    def validate_shape(self) -> None:
        """Raise `FormatError` unless `data` is a contiguous uint8 tensor of `layout.shape`."""
        layout, data = self
        if data.dtype != torch.uint8 or data.shape != layout.shape or not data.is_contiguous():
            raise FormatError(
                f"a {layout.rows} x {layout.columns} weight of {layout.encoding.bits} bits requires a contiguous uint8 "
                f"tensor of shape {list(layout.shape)}, but got {data.dtype} of shape {list(data.shape)}"
            )

    def validate_structure(self) -> None:
        """Raise `FormatError` unless the shape and the input transform are valid.

        No tile is read, so the tiles of a memory-mapped file are not paged in.
        """
        self.validate_shape()
        if self.data.is_meta:
            return
        for layout, data in self.get_matrices():
            column_scale, permutation = get_transform_views(layout, data)
            if column_scale is not None and not column_scale.isfinite().all():
                raise FormatError("column_scale contains values that are not finite")
            if permutation is not None:
                indices = permutation[permutation != -1]
                if ((indices < 0) | (indices >= layout.columns)).any() or len(indices.unique()) != len(indices):
                    raise FormatError(f"permutation must contain only -1 and unique indices below {layout.columns}")

    def shares_transform(self, other: "BlockedWeight") -> bool:
        """Return whether this matrix and `other` have the same input transform."""
        if _get_transform_signature(self.layout) != _get_transform_signature(other.layout):
            return False
        transform_bytes = self.layout.tiles_offset
        return torch.equal(self.data.view(-1)[:transform_bytes], other.data.view(-1)[:transform_bytes])

    def select_rows(self, rows: Tensor | range) -> "BlockedWeight":
        """Return a lossless copy that contains only `rows`."""
        if self.layout.experts:
            return BlockedWeight.stack_experts([matrix.select_rows(rows) for matrix in self.get_matrices()])
        layout = replace(self.layout, rows=len(rows))
        return BlockedWeight(layout=layout, data=pack_weight(layout, unpack_weight(self.layout, self.data, rows)))

    def select_tiles(self, start: int, stop: int) -> "BlockedWeight":
        """Copy tiles `start:stop` of one matrix without unpacking them. `stop` may exceed the tile count."""
        layout = replace(self.layout, rows=min(TILE * stop, self.layout.rows) - TILE * start)
        data = self.data.new_zeros(layout.shape)
        data.view(-1)[: layout.tiles_offset] = self.data.view(-1)[: layout.tiles_offset]
        get_tile_data(layout, data).copy_(get_tile_data(*self)[start:stop])
        return BlockedWeight(layout=layout, data=data)

    def select_columns(self, start: int, stop: int) -> "BlockedWeight":
        """Return a copy whose input is `x[..., start:stop]`. The outputs of adjacent slices sum to the full output.

        The copy keeps every block and Hadamard group that reads those inputs. Their other inputs are read as zero.
        """
        if self.layout.experts:
            return BlockedWeight.stack_experts([matrix.select_columns(start, stop) for matrix in self.get_matrices()])
        full_layout = self.layout
        unpacked = unpack_weight(*self)
        if unpacked.permutation is None:
            alignment = max(HADAMARD_SIZE, full_layout.encoding.block_size)
            stored_start = start // alignment * alignment
            stored_stop = min(-(-stop // alignment) * alignment, full_layout.padded_columns)
            input_indices = torch.arange(stored_start, stored_stop, dtype=torch.int32, device=self.data.device)
        else:
            stored_start = 0
            stored_stop = full_layout.padded_columns
            input_indices = unpacked.permutation
        is_in_order = (
            not full_layout.permutation
            and stored_start == start
            and stored_stop - stop < HADAMARD_SIZE
            and stop in (stored_stop, full_layout.columns)
        )
        layout = replace(
            full_layout, columns=stop - start, permutation=0 if is_in_order else stored_stop - stored_start
        )
        block_range = slice(stored_start // full_layout.block_size, -(-stored_stop // full_layout.block_size))
        unpacked.codes = unpacked.codes[:, stored_start:stored_stop]
        if unpacked.scales is not None:
            unpacked.scales = unpacked.scales[:, block_range]
        if unpacked.zeros is not None:
            unpacked.zeros = unpacked.zeros[:, block_range]
        if unpacked.column_scale is not None:
            unpacked.column_scale = unpacked.column_scale[stored_start:stored_stop]
        unpacked.permutation = torch.where((input_indices >= start) & (input_indices < stop), input_indices - start, -1)
        return BlockedWeight(layout=layout, data=pack_weight(layout, unpacked))
