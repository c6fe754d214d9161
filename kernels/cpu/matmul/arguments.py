"""The argument structs of the matmul kernels."""

from typing import NamedTuple

from hf_lowbit.formats import HADAMARD_SIZE, TILE, Encoding, Layout
from hf_lowbit.kernels.cpu.structs import FP32

from ..isa.generic import InstructionSet

ROW_INT8, BLOCK_INT8, FLOAT = range(3)  # activation modes: int8 with a scale per token or per block, or fp32
STORE, ADD, GATE_SILU, GATE_GELU = range(4)  # epilogues: out = y; out + y; silu(out) * y; gelu_tanh(out) * y
# Operations of the microkernel. A positive number multiplies that many tokens directly by the packed codes.
UNPACK_PANEL = -1
MULTIPLY_PANEL = 0
ACTIVATION_HEADER_BYTES = 64  # precede the spans of a token's quantized activations, and start with its scale
PREFETCH_DISTANCE = 8192  # in bytes of weights
MAX_TOKENS_PER_CHUNK = 516  # bounds the memory of quantized activations; a multiple of every `panel_tokens`
PADDING_TOKENS = 16  # the microkernel reads a fixed number of tokens, so it may read past the last one


class MatmulSpecialization(NamedTuple):
    """The compile-time constants of a microkernel. Codebook values are run-time data, so codebooks share kernels."""

    bits: int
    codes: str
    block_size: int
    scale_type: str | None
    zero_type: str | None
    activation_mode: int

    @classmethod
    def from_layout(cls, layout: Layout) -> "MatmulSpecialization":
        encoding = layout.encoding
        modes = {"row": ROW_INT8, "block": BLOCK_INT8, "float": FLOAT}
        return MatmulSpecialization(
            bits=encoding.bits,
            codes=encoding.codes,
            block_size=encoding.block_size,
            scale_type=encoding.scale_type,
            zero_type=encoding.zero_type,
            activation_mode=FLOAT if encoding.is_float else modes[layout.inputs],
        )

    @property
    def encoding(self) -> Encoding:
        codebook = (0,) * (1 << self.bits) if self.codes == "table" else ()
        return Encoding(
            bits=self.bits,
            codes=self.codes,
            table=codebook,
            block_size=self.block_size,
            scale_type=self.scale_type,
            zero_type=self.zero_type,
        )

    @property
    def span_size(self) -> int:
        """The number of columns in a span: those that are summed before a scale is applied."""
        max_size = 32 if self.activation_mode == BLOCK_INT8 else HADAMARD_SIZE
        return min(self.block_size, max_size) if self.block_size > 0 else max_size

    @property
    def max_code(self) -> int:
        """The largest unpacked weight, as an unsigned byte."""
        return 255 if self.codes == "table" else (1 << self.bits) - 1

    def get_code_offset(self, isa: InstructionSet) -> int:
        """Return the offset that makes weights unsigned for `isa`, or 0 if it multiplies signed weights."""
        return (
            0 if self.activation_mode == FLOAT or isa.needs_signed_weights(self.max_code) else (self.max_code + 1) // 2
        )

    @property
    def value_bytes(self) -> int:
        return self.span_size * (4 if self.activation_mode == FLOAT else 1)

    @property
    def span_bytes(self) -> int:
        """The size of one span of quantized activations.

        It contains the values; the int32 initial value of the accumulator, which cancels the code offset; the sum of
        the values, if there are zero points; and the scale, for BLOCK_INT8.
        """
        return self.value_bytes + 4 * (1 + bool(self.zero_type) + (self.activation_mode == BLOCK_INT8))

    @property
    def panel_span_bytes(self) -> int:
        """The size of one unpacked span of a tile: its values, then fp32 scales and zero points."""
        return TILE * (self.value_bytes + 4 * (1 + bool(self.zero_type)))

    def get_direct_token_counts(self, isa: InstructionSet) -> tuple[int, ...]:
        return isa.direct_token_counts[:3] if self.activation_mode == FLOAT else isa.direct_token_counts


class WeightDescriptor(NamedTuple):
    """A `Layout` and its microkernel. Offsets are in bytes."""

    kernel: int
    codebook: int  # address of 64 bytes: the codebook, repeated
    row_count: int
    column_count: int
    group_count: int
    transform_bytes: int
    tiles_offset: int
    tile_bytes: int
    zeros_offset: int
    codes_offset: int
    has_column_scale: int
    permutation_offset: int  # -1 without a permutation
    rotation: int
    activation_mode: int
    span_size: int
    span_bytes: int
    activation_bytes: int  # of one token's quantized activations
    has_zeros: int
    code_offset: int
    max_activation: float  # the largest magnitude of a quantized activation
    fp8_multiplier: float
    activation_key: int  # equal for weights that quantize activations identically, given equal transforms
    max_direct_tokens: int
    panel_tokens: int
    panel_tiles: int
    panel_tile_bytes: int


class MatmulArguments(NamedTuple):
    descriptor: int
    weight: int
    token_count: int
    out: int
    out_stride: int
    out_dtype: int = FP32
    bias: int = 0
    bias_dtype: int = FP32
    epilogue: int = STORE
    expert_bytes: int = 0  # the stride between experts' weights, for `ExpertSortArguments`
    token_indices: int = 0  # address of the int64 indices of the rows of `out` to write; 0 for consecutive rows


class MatmulGroupArguments(NamedTuple):
    """Matmuls that share the input `x`."""

    x: int
    x_stride: int
    x_dtype: int
    matmul_count: int
    scratch: int  # `thread_bytes` for each thread, then the quantized activations
    thread_bytes: int
    thread_count: int
    matmuls: int = 0  # address of the array of `MatmulArguments`; 0 if it directly follows this struct
    fanout: int = 1  # output row i reads input row i // fanout
    next_matmul: int = 0  # address of the `MatmulArguments` that run after this group, for prefetching
    norm: int = 0  # address of the `NormArguments` to apply to `x`, or 0


class DequantizeArguments(NamedTuple):
    """Selects the rows at `ids` (int64), or if `ids` is 0, consecutive rows from `first_row`, a multiple of TILE."""

    kernel: int
    descriptor: int
    weight: int
    ids: int
    first_row: int
    row_count: int
    out: int
    out_dtype: int
    scratch: int
    thread_bytes: int
