"""GPTQ, as written by auto-gptq, gptqmodel and Optimum."""

from typing import NamedTuple

import torch

from .base import (
    CheckpointError,
    CheckpointReader,
    ConfigMapping,
    ImportedMatrix,
    ModuleTensors,
    count_groups,
    make_group_indices,
    require_config_value,
    require_group_size,
)
from .bit_fields import count_words, unpack_bit_fields
from .gptq_zero_points import ZeroPointUnpacker, select_zero_point_unpacker
from .module_rules import ModuleRules

GPTQ_SUFFIXES = (".qweight", ".qzeros", ".scales", ".g_idx")
_WORD_DTYPES = (torch.int32, torch.int16, torch.int8)


class GptqScheme(NamedTuple):
    bits: int
    group_size: int
    symmetric: bool

    @classmethod
    def from_config(cls, config: ConfigMapping) -> "GptqScheme":
        return cls(
            bits=require_config_value(config, "bits", (2, 3, 4, 8)),
            group_size=require_group_size(config),
            symmetric=require_config_value(config, "sym", bool, default=False),
        )


def read_gptq(module: ModuleTensors, scheme: GptqScheme, unpack_zero_points: ZeroPointUnpacker) -> ImportedMatrix:
    bits = scheme.bits
    qweight = module.require_tensor(".qweight", _WORD_DTYPES, None, None)
    row_count = qweight.shape[1]
    column_count = len(qweight) * 8 * qweight.itemsize // bits
    if ".g_idx" in module:
        column_count = len(module.require_tensor(".g_idx", (torch.int32, torch.int64), None))
        module.require_tensor(".qweight", _WORD_DTYPES, count_words(column_count, bits, qweight.dtype), row_count)
    group_count = count_groups(column_count, scheme.group_size)
    scales = module.require_scales(".scales", group_count, row_count)
    qzeros = module.require_tensor(
        ".qzeros", (qweight.dtype,), group_count, count_words(row_count, bits, qweight.dtype)
    )
    zeros = unpack_zero_points(qzeros, bits)[:, :row_count]
    midpoint = 1 << (bits - 1)
    if scheme.symmetric and (zeros != midpoint).any():
        raise module.make_error(
            ".qzeros",
            f"contains zero points other than {midpoint}, but the config has sym=true; "
            "sym, checkpoint_format or meta.quantizer is wrong",
        )
    if ".g_idx" in module:
        group_indices = module.require_group_indices(".g_idx", column_count, group_count)
    else:
        group_indices = make_group_indices(column_count, scheme.group_size)
    return ImportedMatrix(
        bits=bits,
        read_codes=lambda start, stop: unpack_bit_fields(qweight[:, start:stop].T, bits)[:, :column_count],
        group_indices=group_indices,
        scales=scales.T,
        zeros=zeros.T,
    )


def _parse_dynamic_rule(config: ConfigMapping, dynamic: ConfigMapping, key: str) -> tuple[str, GptqScheme | None]:
    """Return the pattern and scheme of `dynamic[key]`. The scheme is None if the prefix "-:" excludes the modules."""
    if key.startswith("-:"):
        return key.removeprefix("-:"), None
    overrides = require_config_value(dynamic, key, dict, default={})
    return key.removeprefix("+:"), GptqScheme.from_config({**config, **overrides})


class GptqReader(CheckpointReader):
    label = "GPTQ"
    suffixes = GPTQ_SUFFIXES

    def __init__(self, config: ConfigMapping) -> None:
        if config.get("is_marlin_format"):
            raise CheckpointError("Cannot import GPTQ in the Marlin format (is_marlin_format).")
        for key in ("rotation", "adapter"):
            if config.get(key):
                raise CheckpointError(f"Cannot import GPTQ whose config sets {key}.")
        self._default_scheme = GptqScheme.from_config(config)
        self._unpack_zero_points = select_zero_point_unpacker(config, self._default_scheme.bits)
        desc_act = require_config_value(config, "desc_act", bool, default=False)
        self._has_activation_order = desc_act and not config.get("static_groups")
        dynamic = require_config_value(config, "dynamic", dict, default={})
        self._rules = ModuleRules("dynamic", (_parse_dynamic_rule(config, dynamic, key) for key in dynamic))

    def read_weight(self, module: ModuleTensors) -> ImportedMatrix:
        matches = self._rules.find_settings(module.prefix) or [self._default_scheme]
        schemes = [] if None in matches else matches
        matrix = self.read_with_first_valid_scheme(
            module, schemes, lambda scheme: read_gptq(module, scheme, self._unpack_zero_points)
        )
        if self._has_activation_order and matrix.scales.shape[1] > 1 and ".g_idx" not in module:
            raise module.make_error(".g_idx", "is missing, but the config has desc_act=true")
        return matrix
