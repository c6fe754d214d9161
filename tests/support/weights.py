"""Random packed weights, in every category of encoding that the format allows."""

import torch

from hf_lowbit.formats import BlockedWeight, Encoding, Layout, UnpackedWeight, pack_weight
from hf_lowbit.formats.layout import FLOAT_CODES, SCALE_TYPES, ZERO_TYPES


def make_codebook(bits):
    """Return non-uniform values that span the full int8 range."""
    return tuple(round(-128 + 255 * (code / ((1 << bits) - 1)) ** 1.2) for code in range(1 << bits))


ENCODINGS = {
    **{f"uniform{bits}": Encoding(bits=bits) for bits in range(1, 9)},
    **{f"table{bits}": Encoding(bits=bits, codes="table", table=make_codebook(bits)) for bits in range(2, 7)},
    "fixed-zeros": Encoding(bits=4, zero_type="fixed8"),
    "gptq4": Encoding(bits=4, block_size=128, scale_type="fp16", zero_type="int8"),
    "gptq3": Encoding(bits=3, block_size=64, scale_type="bf16", zero_type="int8"),
    "blocks-of-16": Encoding(bits=2, block_size=16, scale_type="fp32", zero_type="fp16"),
    "per-row": Encoding(bits=8, block_size=-1, scale_type=None),
    "per-row-zeros": Encoding(bits=4, block_size=-1, scale_type=None, zero_type="fixed8"),
    "e4m3": Encoding(bits=8, codes="e4m3", block_size=128, scale_type="fp32"),
    "e5m2": Encoding(bits=8, codes="e5m2", block_size=-1, scale_type=None),
    "fp16": Encoding(bits=16, codes="fp16", block_size=-1, scale_type=None),
    "bf16": Encoding(bits=16, codes="bf16", block_size=-1, scale_type=None),
}
EQUALIZED_LAYOUT_FIELDS = {
    "rotation": 64,
    "column_scale": True,
    "inputs": "row",
}  # `Layout` fields of an equalized weight


def make_random_unpacked_weight(layout, seed=0):
    """Return a random `UnpackedWeight` for one matrix of `layout`, with values of the order of 1."""
    generator = torch.Generator().manual_seed(seed)
    encoding = layout.encoding

    def sample_uniform(minimum, maximum, *shape):
        return minimum + (maximum - minimum) * torch.rand(shape, generator=generator)

    if encoding.is_float:
        values = torch.randn(layout.rows, layout.padded_columns, generator=generator).to(FLOAT_CODES[encoding.codes])
        codes = values.view(torch.uint8 if encoding.bits == 8 else torch.int16)
        code_magnitude = 1
    else:
        codes = sample_uniform(0, 1 << encoding.bits, layout.rows, layout.padded_columns).to(torch.uint8)
        code_magnitude = 128 if encoding.table else 1 << (encoding.bits - 1)
    row_scale = sample_uniform(0.5, 1, layout.rows) / (code_magnitude * (127 if encoding.scale_type else 1))
    unpacked = UnpackedWeight(codes=codes, row_scale=row_scale)
    if encoding.scale_type:
        unpacked.scales = sample_uniform(-127, 127, layout.rows, layout.block_count).to(
            SCALE_TYPES[encoding.scale_type]
        )
    if encoding.zero_type:
        zeros = sample_uniform(-code_magnitude, code_magnitude, layout.rows, layout.block_count)
        unpacked.zeros = (zeros / encoding.zero_unit).to(ZERO_TYPES[encoding.zero_type])
    if layout.column_scale:
        unpacked.column_scale = sample_uniform(0.5, 2, layout.padded_columns).bfloat16()
    if layout.permutation:
        indices = torch.randperm(layout.padded_columns, generator=generator).int()
        unpacked.permutation = torch.where(indices < layout.columns, indices, -1)
    return unpacked


def make_random_weight(rows, columns, encoding="uniform4", seed=0, **layout_fields):
    """Return a random `BlockedWeight`. `encoding` is an `Encoding` or a key of `ENCODINGS`."""
    layout = Layout(rows=rows, columns=columns, encoding=ENCODINGS.get(encoding, encoding), **layout_fields)
    matrices = [
        pack_weight(layout, make_random_unpacked_weight(layout, seed + index)) for index in range(layout.experts or 1)
    ]
    return BlockedWeight(layout=layout, data=torch.stack(matrices) if layout.experts else matrices[0])


def compute_relative_error(actual, expected):
    """Return `‖actual - expected‖ / ‖expected‖`, computed in fp64."""
    return ((actual.double() - expected.double()).norm() / expected.double().norm()).item()
