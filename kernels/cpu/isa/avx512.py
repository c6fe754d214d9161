"""AVX-512 with VNNI, without and with VBMI. A vector fills one of the 32 registers."""

from llvmlite import ir

from ..compiler.llvm_builder import BYTES, FLOATS, INTS, LANES, Builder, Value, emit_call, emit_shuffle
from .avx2 import Avx2, Avx2Vnni


class Avx512Vnni(Avx2Vnni):
    name = "avx512_vnni"
    required_features: tuple[str, ...] = (
        *Avx2.required_features,
        "avx512f",
        "avx512bw",
        "avx512dq",
        "avx512vl",
        "avx512vnni",
    )
    direct_token_counts = (1, 2, 4, 8)
    panel_shape = (6, 2)
    attention_panel_shape = (4, 4)

    def emit_int8_dot(self, builder: Builder, accumulator: Value, weights: Value, x: Value, max_code: int) -> Value:
        return emit_call(builder, "llvm.x86.avx512.vpdpbusd.512", INTS, accumulator, weights, x)

    def emit_byte_shuffle(self, builder: Builder, codebook: Value, codes: Value) -> Value:
        codebook_registers = emit_shuffle(builder, codebook, codebook, list(range(16)) * 4)
        return emit_call(builder, "llvm.x86.avx512.pshuf.b.512", BYTES, codebook_registers, codes)


class Avx512Vbmi(Avx512Vnni):
    name = "avx512_vbmi"
    required_features: tuple[str, ...] = (*Avx512Vnni.required_features, "avx512vbmi")

    def emit_codebook_lookup(self, builder: Builder, codebook: Value, codes: Value, bits: int) -> Value:
        return emit_call(builder, "llvm.x86.avx512.permvar.qi.512", BYTES, codebook, codes)


class _BfloatType(ir.Type):
    def _to_string(self) -> str:
        return "bfloat"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _BfloatType)

    def __hash__(self) -> int:
        return hash(_BfloatType)


class Zen4(Avx512Vbmi):
    """AMD cores multiply bf16 pairs as fast as single floats. SSE4a identifies them."""

    name = "zen4"
    required_features = (*Avx512Vbmi.required_features, "avx512bf16", "sse4a")
    has_bf16_dot = True

    def emit_bf16_dot(self, builder: Builder, x: Value, y: Value, accumulator: Value) -> Value:
        pairs = (builder.bitcast(operand, ir.VectorType(_BfloatType(), 2 * LANES)) for operand in (x, y))
        return emit_call(builder, "llvm.x86.avx512bf16.dpbf16ps.512", FLOATS, accumulator, *pairs)
