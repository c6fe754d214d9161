"""`Encoding` and `Layout`, which describe a packed weight's bytes, and their JSON form."""

import json
import math
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import torch

FORMAT_VERSION = 2
TILE = 16  # rows per tile, one in each 32-bit lane of a 64-byte vector
HADAMARD_SIZE = 64  # columns per Hadamard transform; also the unit in which columns are packed, padded and sliced
MAX_DIMENSION = 1 << 24  # upper limit of a weight's column and expert counts
MAX_ROWS = 1 << 30  # GPU kernels compute row indices in int32

FLOAT_CODES = {"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2, "fp16": torch.float16, "bf16": torch.bfloat16}
SCALE_TYPES = {"int8": torch.int8, "fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32}
ZERO_TYPES = {"int8": torch.int8, "fixed8": torch.int8, "fp16": torch.float16}
INPUT_MODES = ("row", "block", "float")

_CODE_TYPES = ("uniform", "table", *FLOAT_CODES)


class FormatError(ValueError):
    """The description of a packed weight is invalid, or its tensor does not match that description."""


def _is_int_in_range(value: object, minimum: int, maximum: int) -> bool:
    return type(value) is int and minimum <= value <= maximum


@dataclass(frozen=True)
class Encoding:
    """The number format of a weight, independent of its shape: `scale * (value(code) - zero)`."""

    bits: int
    codes: str = "uniform"  # "uniform": code - 2**(bits - 1); "table": table[code]; or a key of FLOAT_CODES
    table: tuple[int, ...] = ()  # the codebook
    block_size: int = 32  # columns per scale and zero point; -1 is the whole row
    scale_type: str | None = "int8"
    zero_type: str | None = None

    def __post_init__(self) -> None:
        if self.codes not in _CODE_TYPES:
            raise FormatError(f"codes must be one of {_CODE_TYPES}, not {self.codes!r}")
        max_integer_bits = 6 if self.codes == "table" else 8
        max_bits = 8 * FLOAT_CODES[self.codes].itemsize if self.is_float else max_integer_bits
        min_bits = max_bits if self.is_float else 1
        if not _is_int_in_range(self.bits, min_bits, max_bits):
            expected = max_bits if self.is_float else f"from {min_bits} to {max_bits}"
            raise FormatError(f"bits must be {expected} for codes={self.codes!r}, not {self.bits!r}")
        codebook_size = 1 << self.bits if self.codes == "table" else 0
        if len(self.table) != codebook_size or not all(_is_int_in_range(value, -128, 127) for value in self.table):
            raise FormatError(
                f"table must contain {codebook_size} int8 values for bits={self.bits} and codes={self.codes!r}"
            )
        block_size = self.block_size
        if not _is_int_in_range(block_size, -1, MAX_DIMENSION) or not (
            block_size in (-1, 16, 32) or (block_size > 0 and block_size % HADAMARD_SIZE == 0)
        ):
            raise FormatError(
                f"block_size must be 16, 32, a multiple of {HADAMARD_SIZE}, or -1 (per row), not {block_size!r}"
            )
        if self.scale_type not in (None, *SCALE_TYPES):
            raise FormatError(f"scale_type must be one of {(None, *SCALE_TYPES)}, not {self.scale_type!r}")
        if self.zero_type not in (None, *ZERO_TYPES):
            raise FormatError(f"zero_type must be one of {(None, *ZERO_TYPES)}, not {self.zero_type!r}")
        if self.is_float and self.zero_type:
            raise FormatError(f"zero_type must be None for codes={self.codes!r}, not {self.zero_type!r}")

    @property
    def is_float(self) -> bool:
        return self.codes in FLOAT_CODES

    @property
    def bit_planes(self) -> tuple[tuple[int, int], ...]:
        """The (bit width, shift) of each bit plane, lowest bits first: 7 bits are ((4, 0), (2, 4), (1, 6))."""
        bit_widths = [bit_width for bit_width in (16, 8, 4, 2, 1) if self.bits & bit_width]
        return tuple((bit_width, sum(bit_widths[:index])) for index, bit_width in enumerate(bit_widths))

    @property
    def zero_unit(self) -> float:
        """The multiplier of a stored zero point. "fixed8" divides the range of the codes into 256 steps."""
        return 2.0 ** (self.bits - 8) if self.zero_type == "fixed8" else 1.0

    @property
    def scale_bytes(self) -> int:
        return SCALE_TYPES[self.scale_type].itemsize if self.scale_type else 0

    @property
    def zero_bytes(self) -> int:
        return ZERO_TYPES[self.zero_type].itemsize if self.zero_type else 0

    @property
    def bits_per_weight(self) -> float:
        """Counts codes, block scales and zero points, but not per-row and per-column data."""
        return self.bits + (8 * (self.scale_bytes + self.zero_bytes) / self.block_size if self.block_size > 0 else 0)


@dataclass(frozen=True)
class Layout:
    """The full description of one packed matrix [rows, columns], or of `experts` such matrices in one tensor."""

    rows: int
    columns: int
    encoding: Encoding
    rotation: int = 0  # size of the Hadamard transform: 0 or HADAMARD_SIZE
    column_scale: bool = False
    permutation: int = 0  # its length, a multiple of HADAMARD_SIZE; 0 when columns are stored in order
    inputs: str = "block"  # coarsest activation quantization allowed: int8 per "row" or per "block" of 32, or "float"
    experts: int = 0

    def __post_init__(self) -> None:
        for name, value, minimum, maximum in (
            ("rows", self.rows, 1, MAX_ROWS),
            ("columns", self.columns, 1, MAX_DIMENSION),
            ("experts", self.experts, 0, MAX_DIMENSION),
            ("permutation", self.permutation, 0, MAX_DIMENSION),
        ):
            if not _is_int_in_range(value, minimum, maximum):
                raise FormatError(f"{name} must be from {minimum} to {maximum}, not {value!r}")
        if self.permutation % HADAMARD_SIZE:
            raise FormatError(f"permutation must be a multiple of {HADAMARD_SIZE}, not {self.permutation}")
        if self.rotation not in (0, HADAMARD_SIZE):
            raise FormatError(f"rotation must be 0 or {HADAMARD_SIZE}, not {self.rotation!r}")
        if type(self.column_scale) is not bool:
            raise FormatError(f"column_scale must be true or false, not {self.column_scale!r}")
        if self.inputs not in INPUT_MODES:
            raise FormatError(f"inputs must be one of {INPUT_MODES}, not {self.inputs!r}")
        # Evaluate the cached properties here, because torch.compile cannot trace their first access.
        _ = self.key
        _ = self.shape

    @cached_property
    def padded_columns(self) -> int:
        """The number of stored columns, padding included."""
        return self.permutation or -(-self.columns // HADAMARD_SIZE) * HADAMARD_SIZE

    @property
    def tile_count(self) -> int:
        return -(-self.rows // TILE)

    @property
    def block_size(self) -> int:
        return self.padded_columns if self.encoding.block_size < 0 else self.encoding.block_size

    @property
    def block_count(self) -> int:
        """The number of blocks per row. The last block may be partial."""
        return -(-self.padded_columns // self.block_size)

    # Byte offsets within a matrix, which is [column scales][permutation][tile 0][tile 1]...

    @property
    def permutation_offset(self) -> int:
        return 2 * self.padded_columns * self.column_scale

    @property
    def tiles_offset(self) -> int:
        return self.permutation_offset + 4 * self.permutation

    # Byte offsets within a tile, which is [row scales][block scales][zero points][codes].

    @property
    def scales_offset(self) -> int:
        return 4 * TILE

    @property
    def zeros_offset(self) -> int:
        return self.scales_offset + TILE * self.block_count * self.encoding.scale_bytes

    @property
    def codes_offset(self) -> int:
        return self.zeros_offset + TILE * self.block_count * self.encoding.zero_bytes

    @property
    def tile_bytes(self) -> int:
        return self.codes_offset + TILE * self.padded_columns * self.encoding.bits // 8

    @cached_property
    def shape(self) -> tuple[int, ...]:
        """The shape of the uint8 tensor.

        It has `rows` rows for code that reads `weight.shape[0]`, but a tensor row does not contain one weight row.
        """
        alignment = 4 // math.gcd(self.rows, 4)  # whole 32-bit words keep the next tensor of a file aligned
        row_bytes = -(-(self.tiles_offset + self.tile_count * self.tile_bytes) // (self.rows * alignment)) * alignment
        if row_bytes == self.columns:  # a loader that does not support the format must report a shape mismatch
            row_bytes += alignment
        return (self.experts, self.rows, row_bytes) if self.experts else (self.rows, row_bytes)

    @property
    def expert_bytes(self) -> int:
        """The stride between experts, in bytes."""
        return self.rows * self.shape[-1]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape)

    def to_dict(self) -> dict[str, Any]:
        """Return the JSON form. Its keys are part of the checkpoint format, whatever the fields are named."""
        return {
            "rows": self.rows,
            "columns": self.columns,
            "rotation": self.rotation,
            "column_scale": self.column_scale,
            "permutation": self.permutation,
            "inputs": self.inputs,
            "experts": self.experts,
            "bits": self.encoding.bits,
            "codes": self.encoding.codes,
            "table": list(self.encoding.table),
            "block_size": self.encoding.block_size,
            "scale_type": self.encoding.scale_type,
            "zero_type": self.encoding.zero_type,
        }

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> "Layout":
        """Parse the result of `to_dict`. Raise `FormatError` for a missing key, an unknown key or an invalid value."""
        try:
            remaining = dict(fields)
            layout = cls(
                rows=remaining.pop("rows"),
                columns=remaining.pop("columns"),
                rotation=remaining.pop("rotation", 0),
                column_scale=remaining.pop("column_scale", False),
                permutation=remaining.pop("permutation", 0),
                inputs=remaining.pop("inputs", "block"),
                experts=remaining.pop("experts", 0),
                encoding=Encoding(
                    bits=remaining.pop("bits"),
                    codes=remaining.pop("codes"),
                    table=tuple(remaining.pop("table")),
                    block_size=remaining.pop("block_size"),
                    scale_type=remaining.pop("scale_type"),
                    zero_type=remaining.pop("zero_type"),
                ),
            )
        except KeyError as error:
            raise FormatError(f"invalid description of a packed weight: missing key {error}") from error
        except (TypeError, ValueError) as error:
            raise FormatError(f"invalid description of a packed weight: {error}") from error
        if remaining:
            raise FormatError(f"invalid description of a packed weight: unknown key {next(iter(remaining))!r}")
        return layout

    @cached_property
    def key(self) -> str:
        """The layout as a JSON string, which caches its hash and can be an argument of a `torch.library` op."""
        return json.dumps(self.to_dict())

    @staticmethod
    @lru_cache(maxsize=4096)
    def from_key(key: str) -> "Layout":
        return Layout.from_dict(json.loads(key))
