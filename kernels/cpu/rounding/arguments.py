"""The argument struct of the rounding kernel."""

from typing import NamedTuple


class RoundingArguments(NamedTuple):
    """The arguments for one chunk of rows. An absent tensor has the address 0."""

    source: int
    dtype: int
    row_count: int
    column_count: int
    padded_columns: int
    multiplier: int
    update_matrix: int
    basis: int
    rank: int
    span_size: int
    bits: int
    block_size: int
    has_integer_scales: int
    zero_unit: float  # 0 without zero points
    min_value: float
    max_value: float
    scale_unit: float  # of the block scales, for a row whose largest value is 1
    min_magnitude: float  # the lower bound of divisors
    candidates: int
    candidate_count: int
    codebook_values: int
    codebook_codes: int
    tiles: int
    tile_bytes: int
    scales_offset: int
    zeros_offset: int
    codes_offset: int
    scratch: int
    failed: int  # address of an int64 that is set to 1 if a value is not finite
