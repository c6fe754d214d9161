"""compressed-tensors in its pack-quantized format, as written by llm-compressor."""

import re
from typing import NamedTuple

import torch
from torch import Tensor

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
from .module_rules import ModuleRules

_PACKED_FORMAT = "pack-quantized"


class _CompressedTensorsScheme(NamedTuple):
    bits: int
    group_size: int
    symmetric: bool
    has_activation_order: bool


def _parse_scheme(config_group: ConfigMapping) -> _CompressedTensorsScheme:
    for key in ("input_activations", "output_activations"):
        if config_group.get(key):
            raise CheckpointError(f"Cannot import compressed-tensors with quantized activations ({key}).")
    require_config_value(config_group, "format", (_PACKED_FORMAT,), default=_PACKED_FORMAT)
    weight_config = require_config_value(config_group, "weights", dict)
    require_config_value(weight_config, "type", ("int",), default="int")
    is_grouped = require_config_value(weight_config, "strategy", ("group", "channel")) == "group"
    return _CompressedTensorsScheme(
        bits=require_config_value(weight_config, "num_bits", (2, 4, 8)),
        group_size=require_group_size(weight_config) if is_grouped else -1,
        symmetric=require_config_value(weight_config, "symmetric", bool, default=True),
        has_activation_order=is_grouped and weight_config.get("actorder") in (True, "group", "dynamic"),
    )


def _read_zero_points(
    module: ModuleTensors, scheme: _CompressedTensorsScheme, row_count: int, group_count: int
) -> Tensor | None:
    suffix = ".weight_zero_point"
    if scheme.symmetric and suffix not in module:
        return None
    midpoint = 1 << (scheme.bits - 1)
    if module.require_tensor(suffix, (torch.int32, torch.int8)).dtype == torch.int32:
        words = module.require_tensor(suffix, (torch.int32,), count_words(row_count, scheme.bits), group_count)
        zeros = unpack_bit_fields(words.T, scheme.bits)[:, :row_count].T
    else:  # early releases store them signed and unpacked
        unsigned_zeros = module.require_tensor(suffix, (torch.int8,), row_count, group_count).int() + midpoint
        if (unsigned_zeros >> scheme.bits).any():
            raise module.make_error(suffix, f"contains values outside the range {-midpoint} to {midpoint - 1}")
        zeros = unsigned_zeros.to(torch.uint8)
    if scheme.symmetric and (zeros != midpoint).any():
        raise module.make_error(suffix, "is not zero, but the config has symmetric=true")
    return zeros


def _read_matrix(module: ModuleTensors, scheme: _CompressedTensorsScheme) -> ImportedMatrix:
    row_count, column_count = module.require_tensor(".weight_shape", (torch.int64, torch.int32), 2).tolist()
    words = module.require_tensor(".weight_packed", (torch.int32,), row_count, count_words(column_count, scheme.bits))
    group_count = count_groups(column_count, scheme.group_size)
    scales = module.require_scales(".weight_scale", row_count, group_count)
    zeros = _read_zero_points(module, scheme, row_count, group_count)
    index_suffix = ".weight_g_idx"  # filled with -1 when it is unset
    if scheme.has_activation_order or (
        index_suffix in module and (module.require_tensor(index_suffix, (torch.int32,)) != -1).any()
    ):
        group_indices = module.require_group_indices(index_suffix, column_count, group_count)
    else:
        group_indices = make_group_indices(column_count, scheme.group_size)
    return ImportedMatrix(
        bits=scheme.bits,
        read_codes=lambda start, stop: unpack_bit_fields(words[start:stop], scheme.bits)[:, :column_count],
        group_indices=group_indices,
        scales=scales,
        zeros=zeros,
    )


class CompressedTensorsReader(CheckpointReader):
    label = "compressed-tensors"
    suffixes = (".weight_packed", ".weight_scale", ".weight_shape", ".weight_zero_point", ".weight_g_idx")

    def __init__(self, config: ConfigMapping) -> None:
        require_config_value(config, "format", (_PACKED_FORMAT, "mixed-precision"))
        sparsity_config = require_config_value(config, "sparsity_config", dict, default={})
        require_config_value(sparsity_config, "format", ("dense",), default="dense")
        for key in ("transform_config", "kv_cache_scheme"):
            if config.get(key):
                raise CheckpointError(f"Cannot import compressed-tensors with a {key}.")
        config_groups = require_config_value(config, "config_groups", dict)
        self._class_schemes: list[_CompressedTensorsScheme] = []  # of targets that are class names, such as "Linear"
        name_rules = []
        for group_name in config_groups:
            config_group = require_config_value(config_groups, group_name, dict)
            scheme = _parse_scheme(config_group)
            for target in map(str, require_config_value(config_group, "targets", list)):
                if target.isidentifier() and target[0].isupper():
                    self._class_schemes.append(scheme)
                else:
                    name_rules.append((target[3:] if target.startswith("re:") else re.escape(target) + "$", scheme))
        self._rules = ModuleRules("config_groups", name_rules)

    def read_weight(self, module: ModuleTensors) -> ImportedMatrix:
        schemes = self._rules.find_settings(module.prefix) or self._class_schemes
        return self.read_with_first_valid_scheme(module, schemes, lambda scheme: _read_matrix(module, scheme))
