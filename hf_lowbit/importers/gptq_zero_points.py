"""The zero point conventions of the libraries that write GPTQ. docs/importing.md lists them."""

import re
import reprlib
from collections.abc import Callable

import torch
from torch import Tensor

from .base import CheckpointError, ConfigMapping, require_config_value
from .bit_fields import unpack_bit_fields

ZeroPointUnpacker = Callable[[Tensor, int], Tensor]  # maps (qzeros, bits) to uint8 zero points

# By bit width, the constants that gptqmodel subtracts from successive words. The 3-bit ones are not 1 in every field.
_WORD_OFFSETS = {2: (0x55555555,), 3: (0x24924924, 0x92492492, 0x49249249), 4: (0x11111111,), 8: (0x01010101,)}

# The gptqmodel versions at which the convention changed.
_CORRUPT_3_BIT_SINCE = (1, 7, 4)  # the packer lost codes or zero points
_CORRUPT_3_BIT_FIXED_IN = (2, 0, 0)
_AMBIGUOUS_3_BIT_SINCE = (6, 1, 0)  # never released; development builds with this number use either convention
_PER_FIELD_3_BIT_SINCE = (7, 0, 0)
_PER_MODULE_OFFSET_SINCE = (7, 3, 2)  # in earlier versions, the top-level `bits` selects every module's offset


def unpack_v1_zero_points(qzeros: Tensor, bits: int) -> Tensor:
    """Unpack `qzeros` whose fields store the zero point minus one, modulo `2 ** bits`."""
    return (unpack_bit_fields(qzeros, bits) + 1) & ((1 << bits) - 1)


def _add_word_offsets(qzeros: Tensor, bits: int) -> Tensor:
    offsets = torch.tensor(_WORD_OFFSETS[bits], device="cpu").repeat(qzeros.shape[1])[: qzeros.shape[1]]
    return (qzeros.long() + offsets).to(qzeros.dtype)


def _parse_gptqmodel_version(config: ConfigMapping) -> tuple[int, ...] | None:
    """Return the gptqmodel version in `meta.quantizer`, or None if another library wrote the checkpoint."""
    meta = require_config_value(config, "meta", dict, default={})
    if isinstance(meta.get("quantizer"), str):
        quantizers = [meta["quantizer"]]
    else:
        quantizers = require_config_value(meta, "quantizer", list, default=[])
    for quantizer in map(str, quantizers):
        if quantizer.lower().startswith("gptqmodel"):
            match = re.match(r"gptqmodel:v?(\d{1,4})\.(\d{1,4})\.(\d{1,4})", quantizer.lower())
            if not match:
                raise CheckpointError(f"meta.quantizer has no version in {reprlib.repr(quantizer)}.")
            return tuple(map(int, match.groups()))
    return None


def select_zero_point_unpacker(config: ConfigMapping, top_level_bits: int) -> ZeroPointUnpacker:
    """Return the unpacker for the library, version and checkpoint format that `config` names."""
    checkpoint_formats = {
        require_config_value(config, key, ("gptq", "gptq_v2"))
        for key in ("checkpoint_format", "format")
        if config.get(key) is not None
    }
    if len(checkpoint_formats) > 1:
        raise CheckpointError(
            f"checkpoint_format is {config['checkpoint_format']!r}, but format is {config['format']!r}."
        )
    is_v2 = "gptq_v2" in checkpoint_formats
    version = _parse_gptqmodel_version(config)
    if version is None:
        return unpack_bit_fields if is_v2 else unpack_v1_zero_points

    def unpack_zero_points(qzeros: Tensor, bits: int) -> Tensor:
        release = f"gptqmodel {'.'.join(map(str, version))}"
        if bits == 3 and _CORRUPT_3_BIT_SINCE <= version < _CORRUPT_3_BIT_FIXED_IN:
            raise CheckpointError(f"Cannot import 3-bit GPTQ from {release}, which packs it incorrectly.")
        if is_v2:
            return unpack_bit_fields(qzeros, bits)
        offset_bits = bits if version >= _PER_MODULE_OFFSET_SINCE else top_level_bits
        if offset_bits != 3 or version < _AMBIGUOUS_3_BIT_SINCE:
            return unpack_bit_fields(_add_word_offsets(qzeros, offset_bits), bits)
        if version < _PER_FIELD_3_BIT_SINCE or bits != 3 or qzeros.dtype != torch.int32:
            raise CheckpointError(
                f"Cannot determine how {release} stores {bits}-bit zero points in a 3-bit GPTQ checkpoint."
            )
        return unpack_v1_zero_points(qzeros, bits)

    return unpack_zero_points
