"""Bit packing: converts between an `UnpackedWeight` and the bytes of one matrix, `data`."""

from dataclasses import dataclass

import torch
from torch import Tensor

from .layout import HADAMARD_SIZE, SCALE_TYPES, TILE, ZERO_TYPES, Encoding, Layout


@dataclass
class UnpackedWeight:
    """The tensors of one matrix, row-major, in their stored dtypes. A tensor that the layout lacks is None."""

    codes: Tensor  # [rows, padded_columns] uint8, or int16 for 16-bit codes
    row_scale: Tensor  # [rows] fp32
    scales: Tensor | None = None  # [rows, block_count]
    zeros: Tensor | None = None  # [rows, block_count]
    column_scale: Tensor | None = None  # [padded_columns] bf16; multiplies the input
    permutation: Tensor | None = None  # [padded_columns] int32: each stored column's input index, or -1 for padding


def get_transform_views(layout: Layout, data: Tensor) -> tuple[Tensor | None, Tensor | None]:
    """Return the column scales and the permutation as views of `data`."""
    flat_data = data.view(-1)
    return (
        flat_data[: layout.permutation_offset].view(torch.bfloat16) if layout.column_scale else None,
        flat_data[layout.permutation_offset : layout.tiles_offset].view(torch.int32) if layout.permutation else None,
    )


def get_tile_data(layout: Layout, data: Tensor) -> Tensor:
    """Return the tiles as a view of `data`, [tile_count, tile_bytes]."""
    return data.view(-1)[layout.tiles_offset :][: layout.tile_count * layout.tile_bytes].view(layout.tile_count, -1)


def get_tile_views(layout: Layout, data: Tensor) -> dict[str, Tensor]:
    """Return the tiles' sections as views of `data`, each [tile_count, items, TILE]. Codes are 32-bit words."""
    encoding = layout.encoding
    tiles = get_tile_data(layout, data)
    sections = {
        "row_scale": (0, layout.scales_offset, torch.float32),
        "scales": (layout.scales_offset, layout.zeros_offset, SCALE_TYPES.get(encoding.scale_type or "")),
        "zeros": (layout.zeros_offset, layout.codes_offset, ZERO_TYPES.get(encoding.zero_type or "")),
        "codes": (layout.codes_offset, layout.tile_bytes, torch.int32),
    }
    return {
        name: tiles[:, start:stop].view(dtype).unflatten(1, (-1, TILE))
        for name, (start, stop, dtype) in sections.items()
        if dtype is not None
    }


def _make_field_mask(bit_width: int) -> int:
    """Return the mask of the low `bit_width` bits of each byte of a 32-bit word."""
    return 0x01010101 * ((1 << bit_width) - 1)


def pack_codes(encoding: Encoding, codes: Tensor) -> Tensor:
    """Pack `codes` [rows, padded_columns] into 32-bit words [rows, padded_columns * bits / 32].

    A word always contains four consecutive columns, one in each byte. In a 4-bit plane, the low nibbles of the
    first word of every HADAMARD_SIZE columns are columns 0 to 3, and the high nibbles are columns 4 to 7.
    """
    code_quads = codes.contiguous().view(torch.int32)
    if encoding.bits >= 8:
        return code_quads
    packed_planes = []
    for bit_width, shift in encoding.bit_planes:
        plane = code_quads if bit_width == encoding.bits else (code_quads >> shift) & _make_field_mask(bit_width)
        fields = plane.view(len(codes), -1, 2 * bit_width, 8 // bit_width).unbind(-1)
        words = fields[0]
        for index, field in enumerate(fields[1:], 1):
            words = torch.add(words, field, alpha=1 << (index * bit_width))
        packed_planes.append(words)
    return (torch.cat(packed_planes, -1) if len(packed_planes) > 1 else packed_planes[0]).flatten(1)


def unpack_codes(encoding: Encoding, words: Tensor) -> Tensor:
    """The inverse of `pack_codes`."""
    words = words.contiguous()
    if encoding.bits >= 8:
        return words.view(torch.uint8 if encoding.bits == 8 else torch.int16)
    word_groups = words.unflatten(1, (-1, 2 * encoding.bits))
    code_quads = words.new_zeros(*word_groups.shape[:2], HADAMARD_SIZE // 4)
    for bit_width, shift in encoding.bit_planes:
        plane = word_groups[..., 2 * shift : 2 * (shift + bit_width)]
        fields = torch.stack([plane >> bit for bit in range(0, 8, bit_width)], -1).flatten(2)
        code_quads |= (fields & _make_field_mask(bit_width)) << shift
    return code_quads.flatten(1).view(torch.uint8)


def write_rows(layout: Layout, data: Tensor, first_row: int, unpacked: UnpackedWeight) -> None:
    """Write the rows of `unpacked` to `data`, zero-padded to whole tiles. `first_row` must be a multiple of TILE."""
    for name, view in get_tile_views(layout, data).items():
        section = pack_codes(layout.encoding, unpacked.codes) if name == "codes" else getattr(unpacked, name)
        section = section.reshape(len(section), -1)
        if len(section) % TILE:
            section = torch.nn.functional.pad(section, (0, 0, 0, -len(section) % TILE))
        view[first_row // TILE :][: len(section) // TILE] = section.unflatten(0, (-1, TILE)).transpose(1, 2)


def write_transform(layout: Layout, data: Tensor, column_scale: Tensor | None, permutation: Tensor | None) -> None:
    """Write `column_scale` and `permutation` to `data`. Each is ignored if `layout` lacks it."""
    for view, values in zip(get_transform_views(layout, data), (column_scale, permutation), strict=True):
        if view is not None:
            assert values is not None
            view.copy_(values)


def pack_weight(layout: Layout, unpacked: UnpackedWeight) -> Tensor:
    """Return the bytes of one matrix. For expert weights, pack each expert and `torch.stack` the results."""
    data = torch.zeros(layout.shape[-2:], dtype=torch.uint8, device=unpacked.codes.device)
    write_transform(layout, data, unpacked.column_scale, unpacked.permutation)
    write_rows(layout, data, 0, unpacked)
    return data


def unpack_weight(layout: Layout, data: Tensor, rows: Tensor | range | None = None) -> UnpackedWeight:
    """Unpack one matrix. `rows` is a tensor of row indices, a range with step 1, or None for all rows."""
    rows = range(layout.rows) if rows is None else rows

    def read_rows(view: Tensor) -> Tensor:
        if isinstance(rows, Tensor):
            return view[rows // TILE, :, rows % TILE]
        covering_tiles = view[rows.start // TILE : -(-rows.stop // TILE)]
        return covering_tiles.transpose(1, 2).flatten(0, 1)[rows.start % TILE :][: len(rows)]

    sections = {name: read_rows(view) for name, view in get_tile_views(layout, data).items()}
    column_scale, permutation = get_transform_views(layout, data)
    return UnpackedWeight(
        codes=unpack_codes(layout.encoding, sections["codes"]),
        row_scale=sections["row_scale"][:, 0],
        scales=sections.get("scales"),
        zeros=sections.get("zeros"),
        column_scale=column_scale,
        permutation=permutation,
    )
