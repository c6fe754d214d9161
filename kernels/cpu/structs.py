"""Argument structs: named tuples of 64-bit integers and floats, packed into native memory for kernels to read."""

import ctypes
import struct
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch

FP32, BF16, FP16, BOOL, INT32, INT64 = range(6)
DTYPES = {torch.float32: FP32, torch.bfloat16: BF16, torch.float16: FP16}
LOADABLE_DTYPES = DTYPES | {torch.bool: BOOL, torch.int32: INT32, torch.int64: INT64}


@cache
def get_struct_format(struct_type: type) -> struct.Struct:
    return struct.Struct("".join("d" if field is float else "q" for field in struct_type.__annotations__.values()))


def get_field_offset(struct_type: Any, name: str) -> int:
    return 8 * struct_type._fields.index(name)


def pack_structs(*structs: Any) -> bytes:
    return b"".join([get_struct_format(type(fields)).pack(*fields) for fields in structs])  # type: ignore[arg-type]


def align_size(size: int) -> int:
    """Round `size` up to a multiple of 64 bytes, the size of a vector and of a cache line."""
    return (size + 63) & -64


class NativeBuffer:
    """Structs or raw bytes that stay at `address` for the lifetime of this object."""

    def __init__(self, contents: Sequence[Any] | bytes) -> None:
        self._memory = ctypes.create_string_buffer(contents if isinstance(contents, bytes) else pack_structs(*contents))
        self.address = ctypes.addressof(self._memory)

    def write_int64(self, offset: int, value: int) -> None:
        struct.pack_into("q", self._memory, offset, value)
