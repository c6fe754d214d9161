"""Block scale search and rounding in torch, for any device. The CPU rounding kernel implements the same algorithm."""

from dataclasses import dataclass
from functools import lru_cache

import torch
from torch import Tensor
from torch.nn.functional import pad

from hf_lowbit.formats import HADAMARD_SIZE, Encoding, Layout, UnpackedWeight
from hf_lowbit.formats.dequantization import apply_hadamard
from hf_lowbit.formats.layout import FLOAT_CODES

NOT_FINITE_MESSAGE = "the weight contains NaN or infinity"
MIN_MAGNITUDE = 1e-30  # lower bound of the divisors that normalize a row; smaller rows are not quantized accurately


@dataclass(frozen=True)
class RoundingOptions:
    """The parameters for rounding the rows of one matrix. Rows are independent of each other."""

    layout: Layout
    search: bool  # whether to try several scales per block
    multiplier: Tensor | None = None  # [padded_columns]: the reciprocal of the column scale
    basis: Tensor | None = None  # see ErrorCompensation
    update_matrix: Tensor | None = None  # see ErrorCompensation


def get_compensation_span(encoding: Encoding) -> int:
    """Return the number of columns that are rounded between two error compensation updates."""
    return encoding.block_size if 0 < encoding.block_size <= HADAMARD_SIZE else HADAMARD_SIZE // 2


def get_code_range(encoding: Encoding) -> tuple[int, int]:
    """Return the minimum and maximum value of an integer code, before scaling."""
    midpoint = 1 << (encoding.bits - 1)
    return (min(encoding.table), max(encoding.table)) if encoding.table else (-midpoint, midpoint - 1)


@lru_cache
def list_scale_candidates(encoding: Encoding, search: bool) -> tuple[tuple[float, float], ...]:
    """Return the (scale multiplier, zero point shift) pairs to try for each block.

    The multiplier applies to the block's signed value of largest magnitude or, with zero points, to half its range.
    """
    min_value, max_value = get_code_range(encoding)
    # The block's extreme value maps to between 1 - undershoot and 1 + overshoot times the extreme code value.
    undershoot = min(max(2.0 ** (1 - encoding.bits), 0.08), 0.25)
    overshoot = min(2.2 * 2.0**-encoding.bits, 0.4) * (1 if 0 < encoding.block_size <= HADAMARD_SIZE else 5)

    def list_clip_ratios(ratio_count: int) -> list[float]:
        if not search:
            return [1.0]
        return [1 - undershoot + (undershoot + overshoot) * index / (ratio_count - 1) for index in range(ratio_count)]

    if encoding.zero_type:
        shifts = (-0.3, 0.0, 0.3) if search else (0.0,)
        return tuple(
            (2 / ((max_value - min_value) * ratio), shift) for ratio in list_clip_ratios(5) for shift in shifts
        )
    extremes = sorted((min_value, max_value), key=abs, reverse=True)
    if not (search and encoding.table):
        extremes = extremes[:1]
    return tuple(
        (1 / (extreme * ratio), 0.0) for extreme in extremes for ratio in list_clip_ratios(12 // len(extremes))
    )


@lru_cache
def build_nearest_code_lookup(codebook: tuple[int, ...]) -> Tensor:
    """Return a lookup table with the code nearest to `x` at index `floor(2 * x) + 256`.

    The lookup is exact, because the midpoints between the integers of `codebook` are multiples of 0.5.
    """
    bin_centers = (torch.arange(512, dtype=torch.float32, device="cpu") - 255.5) / 2
    return (bin_centers[:, None] - torch.tensor(codebook, dtype=torch.float32, device="cpu")).abs().argmin(1)


def get_max_scale(options: RoundingOptions) -> float:
    """Return the largest candidate block scale for a row whose largest magnitude is 1."""
    return max(abs(multiplier) for multiplier, _ in list_scale_candidates(options.layout.encoding, options.search))


class _QuantizationGrid:
    """The values that an integer encoding can represent, and the scale search over them."""

    def __init__(self, options: RoundingOptions, device: torch.device) -> None:
        self.encoding = options.layout.encoding
        self.search = options.search
        self.min_value, self.max_value = get_code_range(self.encoding)
        candidate_pairs = torch.tensor(
            list_scale_candidates(self.encoding, self.search), dtype=torch.float32, device=device
        )
        self.scale_multipliers, self.zero_shifts = candidate_pairs.T[..., None, None]
        if self.encoding.table:
            self.code_lookup = build_nearest_code_lookup(self.encoding.table).to(device)
            self.value_lookup = torch.tensor(self.encoding.table, dtype=torch.float32, device=device)[self.code_lookup]

    def round_to_grid(self, block: Tensor, scale: Tensor, zero: Tensor) -> tuple[Tensor, Tensor]:
        """Return the nearest values to `block` in units of `scale`, and their grid indices for `encode_indices`."""
        scaled = torch.addcmul(zero, block, torch.where(scale == 0, 0, 1 / scale)).clamp_(
            self.min_value, self.max_value
        )
        if self.encoding.table:
            indices = scaled.mul_(2).add_(256).int()
            return self.value_lookup[indices] - zero, indices
        return scaled.round_() - zero, scaled

    def encode_indices(self, indices: Tensor) -> Tensor:
        return self.code_lookup[indices] if self.encoding.table else indices - self.min_value

    def search_scale(self, block: Tensor) -> tuple[Tensor, Tensor]:
        """Return the scale and zero point, each [rows, 1], with the least squared error on `block` [rows, columns]."""
        minimum = block.amin(1, keepdim=True).clamp_max(0)
        maximum = block.amax(1, keepdim=True).clamp_min(0)
        has_integer_scales = self.encoding.scale_type is not None
        extent = (maximum - minimum) / 2 if self.encoding.zero_type else maximum.where(maximum > -minimum, minimum)
        scale = self.scale_multipliers * extent
        if has_integer_scales:
            scale = (scale.sign() * (scale.abs() - 0.01).ceil()).clamp(-127, 127)
        zero = torch.zeros_like(scale)
        if self.encoding.zero_type:
            block_center = ((maximum + minimum) / (2 * scale)).nan_to_num(0, 0, 0)
            grid_center = (self.min_value + self.max_value) / 2
            zero_unit = self.encoding.zero_unit
            zero = ((self.zero_shifts + grid_center - block_center) / zero_unit).round().clamp(-128, 127) * zero_unit
        if not self.search:
            return scale[0], zero[0]
        # Refine each candidate with the least-squares scale for its codes.
        values = self.round_to_grid(block, scale, zero)[0]
        scale = ((values * block).sum(2, keepdim=True) / values.square().sum(2, keepdim=True)).nan_to_num(0, 0, 0)
        if has_integer_scales:
            scale = scale.round().clamp(-127, 127)
        best_index = (values * scale - block).square().sum(2, keepdim=True).argmin(0, keepdim=True)
        return scale.gather(0, best_index)[0], zero.gather(0, best_index)[0]


def _cast_to_16_bits(encoding: Encoding, values: Tensor, row_magnitude: Tensor) -> UnpackedWeight:
    """Cast `values` to fp16 or bf16. A row that would overflow is first divided by a power of two."""
    dtype = FLOAT_CODES[encoding.codes]
    row_scale = (row_magnitude / torch.finfo(dtype).max).log2().ceil().clamp_min(0).exp2()
    return UnpackedWeight(codes=(values / row_scale).to(dtype).view(torch.int16), row_scale=row_scale[:, 0])


def _cast_to_fp8(layout: Layout, values: Tensor, row_magnitude: Tensor) -> UnpackedWeight:
    """Cast `values`, in units of `row_magnitude`, to FP8. Each code has an exponent, so no scale search is needed."""
    dtype = FLOAT_CODES[layout.encoding.codes]
    max_code = torch.finfo(dtype).max
    max_magnitude = values.abs().amax(1, keepdim=True).clamp_min(MIN_MAGNITUDE)
    values = values / max_magnitude * max_code
    row_scale = max_magnitude * row_magnitude / max_code
    scales = None
    if layout.encoding.scale_type:
        blocks = pad(values, (0, -layout.padded_columns % layout.block_size)).unflatten(1, (layout.block_count, -1))
        scales = (blocks.abs().amax(2, keepdim=True) * (127 / max_code)).ceil().clamp(1, 127)
        values = (blocks * (127 / scales)).flatten(1)[:, : layout.padded_columns]
        row_scale = row_scale / 127
        scales = scales[..., 0].to(torch.int8)
    codes = values.clamp(-max_code, max_code).to(dtype).view(torch.uint8)
    return UnpackedWeight(codes=codes, row_scale=row_scale[:, 0], scales=scales)


def _round_spans(options: RoundingOptions, grid: _QuantizationGrid, values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Round `values` one span at a time, with any error compensation. Return the codes, scales and zero points."""
    layout = options.layout
    span = get_compensation_span(layout.encoding)
    codes = torch.empty_like(values, dtype=torch.uint8)
    scales = []
    zeros = []
    state = values.new_zeros(len(values), 0 if options.update_matrix is None else options.update_matrix.shape[1])
    for start in range(0, layout.padded_columns, span):
        columns = slice(start, start + span)
        target = values[:, columns]
        if options.update_matrix is not None:
            target = target + state @ options.update_matrix[columns].T
        if start % layout.block_size == 0:
            block = target if span == layout.block_size else values[:, start : start + layout.block_size]
            scale, zero = grid.search_scale(block)
            scales.append(scale)
            zeros.append(zero)
        rounded, indices = grid.round_to_grid(target, scales[-1], zeros[-1])
        codes[:, columns] = grid.encode_indices(indices)
        error = rounded * scales[-1] - values[:, columns]
        if options.basis is not None:
            state += error @ options.basis[columns]
        elif options.update_matrix is not None:
            state[:, columns] = error
    return codes, torch.cat(scales, 1), torch.cat(zeros, 1)


def round_rows(options: RoundingOptions, rows: Tensor) -> UnpackedWeight:
    """Quantize a chunk of float `rows`. Raise `ValueError` if it contains NaN or infinity."""
    layout = options.layout
    encoding = layout.encoding
    values = pad(rows.float(), (0, layout.padded_columns - layout.columns))
    row_magnitude = values.abs().amax(1, keepdim=True).clamp_min(MIN_MAGNITUDE)
    if not row_magnitude.isfinite().all():
        raise ValueError(NOT_FINITE_MESSAGE)
    if encoding.bits == 16:
        return _cast_to_16_bits(encoding, values, row_magnitude)
    values = values / row_magnitude
    if options.multiplier is not None:
        values = apply_hadamard(values * options.multiplier)
    if encoding.is_float:
        return _cast_to_fp8(layout, values, row_magnitude)

    scale_unit = values.abs().amax(1, keepdim=True) * (get_max_scale(options) / 127)
    values = values / scale_unit.clamp_min(MIN_MAGNITUDE)
    grid = _QuantizationGrid(options, rows.device)
    if (
        options.update_matrix is None and layout.block_size <= HADAMARD_SIZE
    ):  # the blocks are independent, so round all at once
        blocks = values.view(-1, layout.block_size)
        scales, zeros = grid.search_scale(blocks)
        codes = grid.encode_indices(grid.round_to_grid(blocks, scales, zeros)[1]).view(values.shape)
    else:
        codes, scales, zeros = _round_spans(options, grid, values)
    scales = scales.view(len(rows), -1)
    zeros = zeros.view(len(rows), -1)
    return UnpackedWeight(
        codes=codes.to(torch.uint8),
        row_scale=(scale_unit * row_magnitude if encoding.scale_type else scale_unit * scales * row_magnitude)[:, 0],
        scales=scales.to(torch.int8) if encoding.scale_type else None,
        zeros=(zeros / encoding.zero_unit).to(torch.int8) if encoding.zero_type else None,
    )
