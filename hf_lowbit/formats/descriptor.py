"""The descriptor that follows a weight's bytes in a state dict or a checkpoint, so that they carry their own layout."""

import math
import struct
from collections.abc import Sequence

import torch
from torch import Tensor

from .layout import FormatError, Layout
from .weight import BlockedWeight

MAGIC = b"lowbit\x00\x02"
MAX_DESCRIPTOR_BYTES = 4096
_FOOTER = struct.Struct(f"<I{len(MAGIC)}s")  # the length of the layout's JSON, and MAGIC


def make_descriptor_rows(layout: Layout) -> bytearray:
    """Return the bytes that follow a weight: whole tensor rows, which end with the descriptor of `layout`."""
    text = layout.key.encode()
    descriptor = text + _FOOTER.pack(len(text), MAGIC)
    step = math.lcm(layout.shape[-1], 4)  # whole 32-bit words keep the next tensor of a file aligned
    return bytearray(descriptor.rjust(-(-len(descriptor) // step) * step, b"\0"))


def append_descriptor(weight: BlockedWeight) -> Tensor:
    """Return a 2-D copy of `weight.data` with extra rows, which end with the descriptor of `weight.layout`."""
    layout, data = weight
    trailer = torch.frombuffer(make_descriptor_rows(layout), dtype=torch.uint8).to(data.device)
    return torch.cat([data.view(-1), trailer]).view(-1, layout.shape[-1])


def has_descriptor_rows(layout: Layout, shape: Sequence[int]) -> bool:
    """Return whether a tensor of `shape` has the rows of `layout`, and more."""
    return len(shape) == 2 and shape[1] == layout.shape[-1] and math.prod(shape) > layout.nbytes


def strip_descriptor(layout: Layout, buffer: Tensor) -> BlockedWeight:
    """Return the weight in `buffer`, which may end with a descriptor, as a view. Only the shape is checked."""
    if has_descriptor_rows(layout, buffer.shape) and buffer.is_contiguous():
        buffer = buffer.view(-1)[: layout.nbytes].view(layout.shape)
    weight = BlockedWeight(layout=layout, data=buffer)
    weight.validate_shape()
    return weight


def read_descriptor(buffer: Tensor) -> Layout | None:
    """Return the layout that `buffer` ends with, or None if it has no descriptor."""
    if buffer.dtype != torch.uint8 or buffer.is_meta or buffer.numel() < _FOOTER.size:
        return None
    tail = buffer.detach().reshape(-1)[-MAX_DESCRIPTOR_BYTES:].cpu().numpy().tobytes()
    length, magic = _FOOTER.unpack(tail[-_FOOTER.size :])
    if magic != MAGIC:
        return None
    try:
        return Layout.from_key(tail[: -_FOOTER.size][-length:].decode())
    except (ValueError, RecursionError) as error:
        raise FormatError(f"its layout descriptor is damaged: {error}") from error


def validate_buffer(layout: Layout, buffer: Tensor) -> BlockedWeight:
    """Return the weight in `buffer`. Raise FormatError unless its shape, descriptor and transform match `layout`."""
    weight = strip_descriptor(layout, buffer)
    found_layout = read_descriptor(buffer)
    has_descriptor = found_layout is not None or (buffer.shape != layout.shape and not buffer.is_meta)
    if has_descriptor and found_layout != layout:
        found = found_layout.key if found_layout else "a damaged descriptor"
        raise FormatError(f"it is described as {layout.key}, but its bytes end with {found}")
    weight.validate_structure()
    return weight
