"""Reference dequantization of an `UnpackedWeight`, and the transform of its input.

y = T(x) @ V.T    V[r, c] = row_scale[r] * scale[r, block] * (value(code[r, c]) - zero[r, block])
                  T(x)    = hadamard(x[permutation] * column_scale)
"""

import torch
from torch import Tensor

from .layout import FLOAT_CODES, HADAMARD_SIZE, Encoding, Layout
from .packing import UnpackedWeight


def _build_hadamard_matrix() -> Tensor:
    matrix = torch.ones(1, 1, dtype=torch.float32, device="cpu")
    while len(matrix) < HADAMARD_SIZE:
        matrix = torch.cat([torch.cat([matrix, matrix], 1), torch.cat([matrix, -matrix], 1)])
    return matrix / HADAMARD_SIZE**0.5


HADAMARD = _build_hadamard_matrix()  # Sylvester's order; symmetric and orthonormal, so it is its own inverse


def apply_hadamard(x: Tensor) -> Tensor:
    """Apply the Hadamard transform to each HADAMARD_SIZE consecutive values along the last axis of `x`, in fp32."""
    with torch.autocast(x.device.type, enabled=False):
        return (x.float().reshape(-1, HADAMARD_SIZE) @ HADAMARD.to(x.device)).view(x.shape)


def _decode_codes(encoding: Encoding, codes: Tensor) -> Tensor:
    """Return the fp32 value of each code, before scales and zero points are applied."""
    if encoding.is_float:
        return codes.view(FLOAT_CODES[encoding.codes]).float()
    if encoding.table:
        return torch.tensor(encoding.table, dtype=torch.float32, device=codes.device)[codes.int()]
    return codes.float() - (1 << (encoding.bits - 1))


def dequantize_in_stored_basis(layout: Layout, unpacked: UnpackedWeight) -> Tensor:
    """Return V, the weight in its stored basis, as [rows, padded_columns] in fp32."""

    def expand_to_columns(per_block: Tensor) -> Tensor:
        return per_block.float().repeat_interleave(min(layout.block_size, layout.padded_columns), 1)[
            :, : layout.padded_columns
        ]

    values = _decode_codes(layout.encoding, unpacked.codes)
    if unpacked.zeros is not None:
        values = values - expand_to_columns(unpacked.zeros) * layout.encoding.zero_unit
    row_scale = unpacked.row_scale[:, None]
    return values * (row_scale if unpacked.scales is None else expand_to_columns(unpacked.scales * row_scale))


def apply_input_transform(layout: Layout, x: Tensor, column_scale: Tensor | None, permutation: Tensor | None) -> Tensor:
    """Return T(x): map activations [..., columns] to the stored basis, [..., padded_columns] in fp32."""
    if permutation is None:
        x = torch.nn.functional.pad(x.float(), (0, layout.padded_columns - layout.columns))
    else:
        x = torch.nn.functional.pad(x.float(), (1, 0))[..., permutation + 1]
    if column_scale is not None:
        x = x * column_scale
    return apply_hadamard(x) if layout.rotation else x


def apply_transposed_transform(
    layout: Layout, values: Tensor, column_scale: Tensor | None, permutation: Tensor | None
) -> Tensor:
    """Apply the transpose of T: map rows of V, or gradients, from [..., padded_columns] to [..., columns]."""
    if layout.rotation:
        values = apply_hadamard(values)
    if column_scale is not None:
        values = values * column_scale
    if permutation is None:
        return values[..., : layout.columns]
    return values.new_zeros(*values.shape[:-1], layout.columns + 1).index_add_(-1, permutation + 1, values)[..., 1:]
