"""The packed format, against a reference decoder that is based only on docs/format.md."""

import struct

import pytest
import torch

from hf_lowbit.formats import Encoding, FormatError, Layout, pack_weight, unpack_weight
from hf_lowbit.formats.packing import get_transform_views
from hf_lowbit.kernels import reference
from tests.support.weights import (
    ENCODINGS,
    EQUALIZED_LAYOUT_FIELDS,
    compute_relative_error,
    make_random_unpacked_weight,
    make_random_weight,
)

TYPE_SIZES = {None: 0, "int8": 1, "fixed8": 1, "fp16": 2, "bf16": 2, "fp32": 4}
STRUCT_FORMATS = {"int8": "b", "fixed8": "b", "fp16": "<e", "fp32": "<f", "int32": "<i"}


def read_number(data, type_name, offset):
    if type_name == "bf16":
        return struct.unpack("<f", b"\0\0" + data[offset : offset + 2])[0]
    if type_name == "e5m2":
        return struct.unpack("<e", b"\0" + data[offset : offset + 1])[0]
    if type_name == "e4m3":
        sign = (-1) ** (data[offset] >> 7)
        exponent = data[offset] >> 3 & 15
        fraction = (data[offset] & 7) / 8
        return sign * (2.0 ** (exponent - 7) * (1 + fraction) if exponent else fraction / 64)
    return struct.unpack_from(STRUCT_FORMATS[type_name], data, offset)[0]


def read_code_value(description, data, row_codes_offset, column):
    """Return the unscaled value in `column` of the row whose first word of codes is at `row_codes_offset`."""
    bits = description["bits"]
    group_index, column_in_group = divmod(column, 64)
    group_offset = row_codes_offset + group_index * 128 * bits
    if description["codes"] not in ("uniform", "table"):
        vector_index, byte_index = divmod(column_in_group * bits // 8, 4)
        return read_number(data, description["codes"], group_offset + 64 * vector_index + byte_index)
    code = 0
    shift = 0
    for plane_bits in (8, 4, 2, 1):
        if bits & plane_bits:
            vector_index, field_index = divmod(column_in_group // 4, 8 // plane_bits)
            byte = data[group_offset + 128 * shift + 64 * vector_index + column_in_group % 4]
            code |= (byte >> plane_bits * field_index & (1 << plane_bits) - 1) << shift
            shift += plane_bits
    return description["table"][code] if description["table"] else code - 2 ** (bits - 1)


def decode_by_specification(description, data):
    """Decode the float weight one element at a time, from its JSON `description` and the bytes `data`."""
    bits = description["bits"]
    scale_type = description["scale_type"]
    zero_type = description["zero_type"]
    padded_columns = description["permutation"] or (description["columns"] + 63) // 64 * 64
    block_size = padded_columns if description["block_size"] == -1 else description["block_size"]
    block_count = (padded_columns + block_size - 1) // block_size
    permutation_offset = 2 * padded_columns * description["column_scale"]
    tiles_offset = permutation_offset + 4 * description["permutation"]
    zeros_offset = 64 + 16 * block_count * TYPE_SIZES[scale_type]
    codes_offset = zeros_offset + 16 * block_count * TYPE_SIZES[zero_type]
    weight = torch.zeros(description["rows"], description["columns"], dtype=torch.float64)
    hadamard = torch.tensor([[(-1) ** (i & j).bit_count() / 8 for j in range(64)] for i in range(64)]).double()
    for row in range(description["rows"]):
        tile_index, lane = divmod(row, 16)
        tile_offset = tiles_offset + tile_index * (codes_offset + 2 * bits * padded_columns)
        values = torch.empty(padded_columns, dtype=torch.float64)
        for column in range(padded_columns):
            value = read_code_value(description, data, tile_offset + codes_offset + 4 * lane, column)
            item_index = 16 * (column // block_size) + lane
            if zero_type:
                zero = read_number(data, zero_type, tile_offset + zeros_offset + item_index * TYPE_SIZES[zero_type])
                value -= zero * (2.0 ** (bits - 8) if zero_type == "fixed8" else 1)
            if scale_type:
                value *= read_number(data, scale_type, tile_offset + 64 + item_index * TYPE_SIZES[scale_type])
            values[column] = value * read_number(data, "fp32", tile_offset + 4 * lane)
        if description["rotation"]:
            values = (values.view(-1, 64) @ hadamard).flatten()
        for column in range(padded_columns):
            input_index = column
            if description["permutation"]:
                input_index = read_number(data, "int32", permutation_offset + 4 * column)
            column_scale = read_number(data, "bf16", 2 * column) if description["column_scale"] else 1
            if 0 <= input_index < description["columns"]:
                weight[row, input_index] = values[column] * column_scale
    return weight


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize(
    "layout_fields", [{}, EQUALIZED_LAYOUT_FIELDS | {"permutation": 192}], ids=["untransformed", "transformed"]
)
def test_packed_bytes_match_the_specification(encoding, layout_fields):
    weight = make_random_weight(19, 150, encoding, **layout_fields)
    expected = decode_by_specification(weight.layout.to_dict(), weight.data.numpy().tobytes())
    assert compute_relative_error(reference.dequantize(weight, torch.float32), expected) < 1e-6
    x = torch.randn(3, 150, generator=torch.Generator().manual_seed(0))
    assert compute_relative_error(reference.linear(x, weight, None), x.double() @ expected.T) < 1e-5


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_unpack_inverts_pack(encoding):
    for seed, (rows, columns) in enumerate(torch.randint(1, 300, (5, 2), generator=torch.Generator().manual_seed(1))):
        layout = Layout(rows=int(rows), columns=int(columns), encoding=ENCODINGS[encoding], **EQUALIZED_LAYOUT_FIELDS)
        assert Layout.from_key(layout.key) == layout
        expected = make_random_unpacked_weight(layout, seed)
        for name, tensor in vars(unpack_weight(layout, pack_weight(layout, expected))).items():
            assert tensor is getattr(expected, name) is None or torch.equal(tensor, getattr(expected, name)), name


@pytest.mark.parametrize("shard_count", [2, 3])
@pytest.mark.parametrize("encoding", ["uniform4", "table5", "gptq4", "per-row-zeros"])
@pytest.mark.parametrize(
    "layout_fields",
    [{}, EQUALIZED_LAYOUT_FIELDS, {"permutation": 1088}],
    ids=["untransformed", "equalized", "permuted"],
)
def test_row_and_column_shards_reproduce_the_full_output(shard_count, encoding, layout_fields):
    weight = make_random_weight(1056, 1056, encoding, **layout_fields)
    shard_size = 1056 // shard_count
    bounds = [(start, start + shard_size) for start in range(0, 1056, shard_size)]
    x = torch.randn(2, 1056, generator=torch.Generator().manual_seed(0))
    expected = reference.linear(x, weight, None)
    row_outputs = [reference.linear(x, weight.select_rows(range(start, stop)), None) for start, stop in bounds]
    column_outputs = [
        reference.linear(x[:, start:stop], weight.select_columns(start, stop), None) for start, stop in bounds
    ]
    assert compute_relative_error(torch.cat(row_outputs, 1), expected) < 1e-5
    assert compute_relative_error(sum(column_outputs), expected) < 1e-5


def test_layout_serializes_to_the_checkpoint_keys():
    encoding = Encoding(bits=1, codes="table", table=(-3, 5), block_size=16, scale_type="fp16", zero_type="int8")
    layout = Layout(
        rows=5, columns=70, encoding=encoding, rotation=64, column_scale=True, permutation=128, inputs="row", experts=3
    )
    description = {
        "rows": 5,
        "columns": 70,
        "rotation": 64,
        "column_scale": True,
        "permutation": 128,
        "inputs": "row",
        "experts": 3,
        "bits": 1,
        "codes": "table",
        "table": [-3, 5],
        "block_size": 16,
        "scale_type": "fp16",
        "zero_type": "int8",
    }
    assert layout.to_dict() == description
    assert Layout.from_dict(description) == layout


def test_packed_shape_is_never_the_float_shape():
    for columns in range(1, 200):
        assert Layout(rows=64, columns=columns, encoding=Encoding(bits=4)).shape != (64, columns)


@pytest.mark.parametrize(
    "overrides",
    [{"bits": 9}, {"rows": -1}, {"rows": 2.0}, {"block_size": 48}, {"table": [1]}, {"rotation": 3}, {"x": 1}],
)
def test_invalid_description_raises(overrides):
    with pytest.raises(FormatError):
        Layout.from_dict(Layout(rows=16, columns=64, encoding=Encoding(bits=4)).to_dict() | overrides)


@pytest.mark.parametrize("index", [64, -2, "duplicate"])
def test_invalid_permutation_raises(index):
    weight = make_random_weight(16, 64, permutation=64)
    weight.validate_structure()
    permutation = get_transform_views(*weight)[1]
    permutation[0] = permutation[1] if index == "duplicate" else index
    with pytest.raises(FormatError, match="permutation"):
        weight.validate_structure()
