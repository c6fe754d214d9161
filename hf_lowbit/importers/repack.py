"""Lossless repacking of third-party codes, scales, zero points and group indices into the packed format."""

import math
from collections.abc import Sequence
from functools import reduce

import torch
from torch import Tensor

from hf_lowbit.formats import HADAMARD_SIZE, TILE, BlockedWeight, Encoding, Layout, UnpackedWeight
from hf_lowbit.formats.layout import SCALE_TYPES
from hf_lowbit.formats.packing import write_rows, write_transform

from .base import CheckpointError, ImportedMatrix

_CODES_PER_CHUNK = 1 << 20  # small enough for the intermediate tensors to stay in the CPU cache
_SCALE_TYPE_NAMES = {dtype: name for name, dtype in SCALE_TYPES.items()}


def _round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def _count_padded_columns(group_sizes: Tensor, block_size: int) -> int:
    """Return the number of stored columns when each group except the last is padded to whole blocks."""
    return _round_up(int((-(-group_sizes[:-1] // block_size)).sum()) * block_size + int(group_sizes[-1]), HADAMARD_SIZE)


def _is_block_aligned(group_indices: Tensor, block_size: int) -> bool:
    """Return whether each block of `block_size` consecutive columns belongs to a single group."""
    return torch.equal(group_indices, group_indices[::block_size].repeat_interleave(block_size)[: len(group_indices)])


def _choose_block_size(matrices: Sequence[ImportedMatrix], bits: int, bits_per_block: int) -> tuple[int, int]:
    """Return the block size that stores `matrices` in the fewest bits, and its permutation length (0 for none)."""
    groupings = {matrix.group_indices.numpy().tobytes(): matrix.group_indices for matrix in matrices}.values()
    sizes_by_grouping = [group_indices.unique(return_counts=True)[1] for group_indices in groupings]
    if all(len(group_sizes) == 1 for group_sizes in sizes_by_grouping):
        return -1, 0
    common_divisor = math.gcd(*(size for sizes in sizes_by_grouping for size in sizes[:-1].unique().tolist()))
    max_group_size = max(int(group_sizes.max()) for group_sizes in sizes_by_grouping)
    candidates = []
    for block_size in {
        16,
        32,
        HADAMARD_SIZE,
        _round_up(common_divisor, HADAMARD_SIZE),
        _round_up(max_group_size, HADAMARD_SIZE),
    }:
        is_permuted = not all(_is_block_aligned(group_indices, block_size) for group_indices in groupings)
        if is_permuted:
            padded_columns = max(_count_padded_columns(group_sizes, block_size) for group_sizes in sizes_by_grouping)
        else:
            padded_columns = _round_up(matrices[0].shape[1], HADAMARD_SIZE)
        bits_per_row = padded_columns * bits + -(-padded_columns // block_size) * bits_per_block
        # Ties prefer no permutation, then the larger block.
        candidates.append((bits_per_row, is_permuted, -block_size, padded_columns if is_permuted else 0))
    _, _, negated_block_size, permutation_length = min(candidates)
    return -negated_block_size, permutation_length


def choose_layout(source: ImportedMatrix | Sequence[ImportedMatrix], inputs: str = "block") -> Layout:
    """Return a layout that represents `source`, a matrix or one matrix per expert, exactly. No codes are read."""
    matrices = [source] if isinstance(source, ImportedMatrix) else source
    first = matrices[0]
    for index, matrix in enumerate(matrices):
        if (matrix.shape, matrix.code_type, matrix.codebook) != (first.shape, first.code_type, first.codebook):
            raise CheckpointError(
                f"Expert {index} ({list(matrix.shape)}, {matrix.code_type} codes) differs from expert 0 "
                f"({list(first.shape)}, {first.code_type} codes) in shape, code type or codebook."
            )
    bits = max(matrix.bits for matrix in matrices)
    scale_dtype = reduce(torch.promote_types, (matrix.scales.dtype for matrix in matrices))
    # Kernels are faster without zero points, so those of a symmetric weight are dropped.
    has_zeros = any(
        matrix.zeros is not None and bool((matrix.zeros != 1 << (matrix.bits - 1)).any()) for matrix in matrices
    )
    block_size, permutation_length = _choose_block_size(matrices, bits, 8 * (scale_dtype.itemsize + has_zeros))
    return Layout(
        rows=first.shape[0],
        columns=first.shape[1],
        encoding=Encoding(
            bits=bits,
            codes=first.code_type,
            table=first.codebook,
            block_size=block_size,
            scale_type=_SCALE_TYPE_NAMES[scale_dtype],
            zero_type="int8" if has_zeros else None,
        ),
        column_scale=any(matrix.input_scale is not None for matrix in matrices),
        permutation=permutation_length,
        inputs=inputs,
        experts=0 if isinstance(source, ImportedMatrix) else len(matrices),
    )


def _build_permutation(layout: Layout, group_indices: Tensor) -> Tensor:
    """Return the input index of each stored column, or -1 for padding."""
    permutation = torch.full((layout.padded_columns,), -1, device="cpu")
    column_indices = torch.arange(layout.columns, device="cpu")
    if not layout.permutation:
        permutation[: layout.columns] = column_indices
        return permutation
    group_sizes = group_indices.unique(return_counts=True)[1]
    padding = -group_sizes % layout.block_size
    preceding_padding = (padding.cumsum(0) - padding).repeat_interleave(group_sizes)
    permutation[column_indices + preceding_padding] = group_indices.argsort(stable=True)
    return permutation


def _repack_matrix(matrix: ImportedMatrix, destination: BlockedWeight) -> None:
    """Write `matrix` to `destination.data`, which must be zero-initialized."""
    layout, data = destination
    encoding = layout.encoding
    permutation = _build_permutation(layout, matrix.group_indices)
    # Padding is multiplied by zero inputs, so it can repeat any real column.
    source_columns = permutation.clamp(min=0)
    block_groups = matrix.group_indices[source_columns[:: layout.block_size]]
    column_scale = torch.ones(1, device="cpu") if matrix.input_scale is None else matrix.input_scale[source_columns]
    write_transform(layout, data, column_scale, permutation)
    midpoint = 1 << (matrix.bits - 1)
    scales = matrix.scales[:, block_groups].to(SCALE_TYPES[encoding.scale_type or ""])
    zeros = torch.zeros_like(scales, dtype=torch.int8)
    if encoding.zero_type and matrix.zeros is not None:
        zeros = (matrix.zeros[:, block_groups] - midpoint).view(torch.int8)
    row_scale = torch.full((layout.rows,), matrix.global_scale, dtype=torch.float32, device="cpu")
    rows_per_chunk = max(1, _CODES_PER_CHUNK // (TILE * layout.padded_columns)) * TILE
    for start in range(0, layout.rows, rows_per_chunk):
        stop = min(start + rows_per_chunk, layout.rows)
        codes = matrix.read_codes(start, stop)
        if layout.permutation or layout.padded_columns != layout.columns:
            codes = codes.gather(1, source_columns.expand(len(codes), -1))
        if matrix.bits < encoding.bits:  # another expert of the same weight has a larger bit width
            codes = codes + ((1 << (encoding.bits - 1)) - midpoint)
        chunk = UnpackedWeight(
            codes=codes, row_scale=row_scale[start:stop], scales=scales[start:stop], zeros=zeros[start:stop]
        )
        write_rows(layout, data, start, chunk)


def repack_weight(source: ImportedMatrix | Sequence[ImportedMatrix], layout: Layout | None = None) -> BlockedWeight:
    """Repack `source`, a matrix or one matrix per expert. `layout` defaults to `choose_layout(source)`."""
    layout = layout or choose_layout(source)
    weight = BlockedWeight(layout=layout, data=torch.zeros(layout.shape, dtype=torch.uint8, device="cpu"))
    for matrix, destination in zip(
        [source] if isinstance(source, ImportedMatrix) else source, weight.get_matrices(), strict=True
    ):
        _repack_matrix(matrix, destination)
    return weight
