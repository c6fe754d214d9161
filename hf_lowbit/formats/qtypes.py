"""The named qtypes. Each is an `Encoding` of the one packed format."""

import difflib
from dataclasses import dataclass, replace

from .layout import Encoding

# Optimized together with the scale search on Gaussian blocks of 32, the distribution of Hadamard-rotated weights.
# They are asymmetric because block scales are signed: a block's largest magnitude can always map to the longer side.
GAUSSIAN_CODEBOOKS = {
    1: (-127, 127),
    2: (-128, -45, 17, 87),
    3: (-128, -78, -45, -18, 7, 33, 64, 106),
    4: (-128, -96, -76, -59, -46, -33, -21, -9, 3, 15, 28, 41, 56, 72, 92, 118),
    5: (-128, -117, -99, -88, -78, -69, -60, -53, -45, -39, -32, -26, -20, -14, -9, -4,
        2, 7, 13, 19, 25, 31, 37, 44, 51, 58, 66, 74, 82, 92, 103, 115),
    6: (-128, -123, -110, -102, -96, -91, -86, -81, -76, -72, -68, -64, -61, -56, -53, -49,
        -46, -42, -40, -36, -33, -30, -27, -24, -21, -18, -15, -13, -10, -7, -5, -2,
        0, 3, 7, 9, 12, 15, 18, 21, 24, 27, 30, 33, 36, 39, 42, 45,
        49, 52, 56, 59, 63, 67, 71, 75, 79, 84, 88, 94, 100, 107, 116, 122),
}  # fmt: skip
# Quantiles of the normal distribution with an exact zero, as in QLoRA, in units of 1/127.
_NF3_CODEBOOK = (-127, -68, -31, 0, 23, 48, 79, 127)
_NF4_CODEBOOK = (-127, -88, -67, -50, -36, -23, -12, 0, 10, 20, 31, 43, 56, 71, 92, 127)


@dataclass(frozen=True)
class QType:
    name: str
    encoding: Encoding
    alternative: Encoding | None = None  # for a mixed qtype: each weight uses the encoding with the lower error


def _make_codebook_encoding(codebook: tuple[int, ...]) -> Encoding:
    return Encoding(bits=len(codebook).bit_length() - 1, codes="table", table=codebook)


def _make_minifloat_encoding(exponent_bits: int, mantissa_bits: int) -> Encoding:
    """Return a minifloat without infinities as a codebook, in units of its smallest subnormal. Zero has both signs."""
    mantissa_count = 1 << mantissa_bits
    magnitudes = [
        (mantissa_count + mantissa) << (exponent - 1) if exponent else mantissa
        for exponent in range(1 << exponent_bits)
        for mantissa in range(mantissa_count)
    ]
    return _make_codebook_encoding(tuple(sorted([-magnitude for magnitude in magnitudes] + magnitudes)))


def _make_per_row_encoding(bits: int, codes: str = "uniform", zero_type: str | None = None) -> Encoding:
    return Encoding(bits=bits, codes=codes, block_size=-1, scale_type=None, zero_type=zero_type)


def _replace_block_size(encoding: Encoding, block_size: int) -> Encoding:
    if encoding.bits == 16:  # 16-bit floats have no block scales
        return encoding
    return replace(encoding, block_size=block_size, scale_type=None if block_size == -1 else "int8")


def make_gaussian_encoding(bits: int, block_size: int = 32) -> Encoding:
    """Return the most accurate encoding with `bits` bits for equalized, Hadamard-rotated weights."""
    codebook = GAUSSIAN_CODEBOOKS.get(bits)
    return _replace_block_size(_make_codebook_encoding(codebook) if codebook else Encoding(bits=bits), block_size)


_CANONICAL_QTYPES = [
    *(QType(name=f"sym_int{bits}", encoding=Encoding(bits=bits)) for bits in range(2, 9)),
    *(QType(name=f"asym_int{bits}", encoding=Encoding(bits=bits, zero_type="fixed8")) for bits in range(2, 9)),
    QType(name="sym_int4_rtn", encoding=_make_per_row_encoding(4)),
    QType(name="asym_int4_rtn", encoding=_make_per_row_encoding(4, zero_type="fixed8")),
    QType(name="sym_int8_rtn", encoding=_make_per_row_encoding(8)),
    QType(name="nf3", encoding=_make_codebook_encoding(_NF3_CODEBOOK)),
    QType(name="nf4", encoding=_make_codebook_encoding(_NF4_CODEBOOK)),
    QType(name="fp4", encoding=_make_minifloat_encoding(2, 1)),
    QType(name="fp6", encoding=_make_minifloat_encoding(2, 3)),
    QType(name="fp8_e4m3", encoding=_make_per_row_encoding(8, "e4m3")),
    QType(name="fp8_e5m2", encoding=_make_per_row_encoding(8, "e5m2")),
    QType(name="mixed_fp4", encoding=Encoding(bits=4), alternative=_make_minifloat_encoding(2, 1)),
    QType(name="mixed_fp8", encoding=_make_per_row_encoding(8), alternative=_make_per_row_encoding(8, "e4m3")),
    QType(name="fp16", encoding=_make_per_row_encoding(16, "fp16")),
    QType(name="bf16", encoding=_make_per_row_encoding(16, "bf16")),
    # Presets that are no larger than the llama.cpp formats of the same names.
    QType(name="gguf_iq1_s", encoding=make_gaussian_encoding(1)),
    QType(name="gguf_iq1_m", encoding=make_gaussian_encoding(1, block_size=16)),
    QType(name="gguf_iq2_xxs", encoding=make_gaussian_encoding(2, block_size=256)),
    QType(name="gguf_iq2_xs", encoding=make_gaussian_encoding(2)),
    QType(name="q2_k", encoding=make_gaussian_encoding(2, block_size=16)),
    QType(name="q4_k", encoding=make_gaussian_encoding(4)),
    QType(name="gguf_q4k_m", encoding=make_gaussian_encoding(4, block_size=16)),
    QType(name="q5_k", encoding=make_gaussian_encoding(5)),
    QType(name="q6_k", encoding=make_gaussian_encoding(6)),
]
ALIASES = {
    "woq_int4": "sym_int4",
    "fp8": "fp8_e5m2",
    "torch_fp8": "fp8_e5m2",
    "torch_fp8_e5m2": "fp8_e5m2",
    "torch_fp8_e4m3": "fp8_e4m3",
    "gguf_q4k_s": "q4_k",
    "fp6_k": "q6_k",
}
QTYPES = {qtype.name: qtype for qtype in _CANONICAL_QTYPES}
QTYPES |= {alias: replace(QTYPES[name], name=alias) for alias, name in ALIASES.items()}


def find_qtype(name: str, block_size: int | None = None) -> QType:
    """Look up a qtype by its case-insensitive `name`. `block_size` overrides its default; -1 is one scale per row."""
    normalized_name = name.strip().lower() if isinstance(name, str) else ""
    if normalized_name not in QTYPES:
        suggestions = difflib.get_close_matches(normalized_name, QTYPES, n=5) or list(QTYPES)
        raise ValueError(f"Unknown qtype {name!r}. Did you mean one of: {', '.join(suggestions)}?")
    qtype = QTYPES[normalized_name]
    if block_size is None:
        return qtype
    return QType(
        name=normalized_name,
        encoding=_replace_block_size(qtype.encoding, block_size),
        alternative=qtype.alternative and _replace_block_size(qtype.alternative, block_size),
    )
