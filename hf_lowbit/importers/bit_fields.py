"""Unpacks bit fields that fill words from the least significant bit up."""

import torch
from torch import Tensor

# By bit width: the fewest bytes that contain a whole number of fields, and a dtype with one byte per such field.
_UNPACKING_UNITS = {2: (1, torch.int32), 3: (3, torch.int64), 4: (1, torch.int16)}


def unpack_bit_fields(words: Tensor, bits: int) -> Tensor:
    """Unpack each row of `words` as one stream of fields of 2, 3, 4 or 8 `bits`, to uint8. Fields can span words."""
    data = words.reshape(-1).contiguous().view(torch.uint8).view(*words.shape[:-1], -1)
    if bits == 8:
        return data
    unit_bytes, wide_dtype = _UNPACKING_UNITS[bits]
    if unit_bytes > 1:
        data = torch.nn.functional.pad(data, (0, -data.shape[-1] % unit_bytes))
    units = data[..., ::unit_bytes].to(wide_dtype)
    for byte_index in range(1, unit_bytes):
        units |= data[..., byte_index::unit_bytes].to(wide_dtype) << 8 * byte_index
    # Split each group of adjacent fields in two and shift the upper half left, until each field has its own byte.
    # These whole-tensor operations on wide integers are several times faster than strided byte writes.
    fields_per_half = wide_dtype.itemsize
    while fields_per_half := fields_per_half // 2:
        half_mask = (1 << fields_per_half * bits) - 1
        mask = sum(half_mask << 8 * byte_index for byte_index in range(0, wide_dtype.itemsize, fields_per_half))
        units.bitwise_or_(units << fields_per_half * (8 - bits)).bitwise_and_(mask)
    return units.view(torch.uint8)


def count_words(field_count: int, bits: int, dtype: torch.dtype = torch.int32) -> int:
    """Return the number of `dtype` words that store `field_count` fields of `bits` bits."""
    return -(-field_count * bits // (8 * dtype.itemsize))
