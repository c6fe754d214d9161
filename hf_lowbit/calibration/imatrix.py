"""Read llama.cpp's importance matrices: the mean square of each layer's inputs, in GGUF or the legacy binary format."""

import codecs
import os
import struct
from pathlib import Path
from typing import Any

import numpy as np

from .data_files import resolve_file


def is_imatrix(calibration: Any) -> bool:
    """Whether `calibration` is the path of an importance matrix. Raise FileNotFoundError for a missing file."""
    if not isinstance(calibration, str | os.PathLike):
        return False
    with open(resolve_file(calibration), "rb") as file:
        header = file.read(8)
    # The legacy format has no magic number. It starts with two small int32: the entry count and a name's length.
    is_legacy = header[2:4] == b"\0\0" and not any(header[6:]) and not header.startswith(codecs.BOM_UTF32_LE)
    return header.startswith(b"GGUF") or is_legacy


def import_gguf() -> Any:
    try:
        import gguf
    except ImportError as error:
        raise ImportError('An importance matrix needs the gguf package: pip install "hf-lowbit[imatrix]"') from error
    return gguf


def _parse_legacy_entries(data: bytes) -> dict[str, np.ndarray]:
    entries = {}
    offset = 4
    for _ in range(struct.unpack_from("<I", data)[0]):
        (name_length,) = struct.unpack_from("<I", data, offset)
        name, _, value_count = struct.unpack_from(f"<{name_length}sII", data, offset + 4)
        entries[name.decode()] = np.frombuffer(data, "<f4", value_count, offset + 12 + name_length)
        offset += 12 + name_length + 4 * value_count
    return entries


def _read_gguf_entries(path: Path) -> dict[str, np.ndarray]:
    class BoundsCheckedReader(import_gguf().GGUFReader):  # type: ignore[misc]
        def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> np.ndarray:
            values = super()._get(offset, dtype, count, override_order)
            if len(values) != count:  # GGUFReader would iterate over a corrupt array length, up to 2**64 times
                raise ValueError(f"unexpected end of file at offset {offset}")
            return values

    sums = [tensor for tensor in BoundsCheckedReader(path).tensors if tensor.name.endswith(".in_sum2")]
    if any(tensor.data.dtype != "<f4" for tensor in sums):
        raise ValueError("its in_sum2 tensors are not float32")
    return {tensor.name.removesuffix(".in_sum2"): tensor.data for tensor in sums}


def read_entries(path: Path) -> dict[str, np.ndarray]:
    """Return the entries by llama.cpp's tensor name. Each has an arbitrary scale factor, which has no effect."""
    try:
        with open(path, "rb") as file, np.errstate(over="raise"):
            entries = _read_gguf_entries(path) if file.read(4) == b"GGUF" else _parse_legacy_entries(path.read_bytes())
    except (struct.error, ValueError, LookupError, ArithmeticError, RecursionError) as error:
        raise ValueError(f"{path} is truncated or is not an importance matrix: {error}") from error
    if not entries:
        raise ValueError(f"{path} is not an importance matrix: it has no entries")
    for name, values in entries.items():
        if not (np.isfinite(values) & (values >= 0)).all():
            raise ValueError(f"{path} is corrupt: {name!r} has values that are negative or not finite")
    return entries
