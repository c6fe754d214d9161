"""The packed weight format, specified in docs/format.md."""

from .layout import FORMAT_VERSION, HADAMARD_SIZE, TILE, Encoding, FormatError, Layout
from .packing import UnpackedWeight, pack_weight, unpack_weight
from .weight import BlockedWeight

__all__ = [
    "FORMAT_VERSION",
    "HADAMARD_SIZE",
    "TILE",
    "BlockedWeight",
    "Encoding",
    "FormatError",
    "Layout",
    "UnpackedWeight",
    "pack_weight",
    "unpack_weight",
]
