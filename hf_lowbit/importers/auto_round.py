"""auto-round, which stores GPTQ or AWQ tensors under its own config."""

from .awq import read_awq_gemm
from .base import CheckpointError, CheckpointReader, ConfigMapping, ImportedMatrix, ModuleTensors, require_config_value
from .bit_fields import unpack_bit_fields
from .gptq import GPTQ_SUFFIXES, GptqScheme, read_gptq
from .gptq_zero_points import unpack_v1_zero_points
from .module_rules import ModuleRules

_AWQ_PACKING_FORMAT = "auto_round:auto_awq"
_ZERO_POINT_UNPACKERS = {
    "auto_round:auto_gptq": unpack_v1_zero_points,
    "auto_round:gptqmodel": unpack_bit_fields,
    "auto_round": unpack_bit_fields,
}
_REGEX_CHARACTERS = frozenset("*\\[(|$^+")


def _parse_scheme(config: ConfigMapping) -> GptqScheme | None:
    """Return the scheme in `config`, or None if it describes an unquantized module."""
    if require_config_value(config, "bits", int) >= 16:
        return None
    if require_config_value(config, "act_bits", int, default=16) < 16:
        raise CheckpointError("Cannot import auto-round with quantized activations: act_bits must be at least 16.")
    require_config_value(config, "data_type", ("int", "int_sym", "int_asym"), default="int")
    return GptqScheme.from_config(config)


class AutoRoundReader(CheckpointReader):
    label = "auto-round"
    suffixes = GPTQ_SUFFIXES

    def __init__(self, config: ConfigMapping) -> None:
        # Early releases omit packing_format. With `sym`, `read_gptq` verifies the default against the zero points.
        default_format = "auto_round:auto_gptq" if config.get("sym") else None
        self._packing_format = require_config_value(
            config, "packing_format", (*_ZERO_POINT_UNPACKERS, _AWQ_PACKING_FORMAT), default=default_format
        )
        self._default_scheme = _parse_scheme(config)
        overrides = require_config_value(config, "extra_config", dict, default={})
        self._schemes_by_name = {
            key: _parse_scheme({**config, **require_config_value(overrides, key, dict)}) for key in overrides
        }
        self._rules = ModuleRules(
            "extra_config",
            ((f".*(?:{key})", scheme) for key, scheme in self._schemes_by_name.items() if set(key) & _REGEX_CHARACTERS),
        )

    def read_weight(self, module: ModuleTensors) -> ImportedMatrix:
        if module.prefix in self._schemes_by_name:
            schemes = [self._schemes_by_name[module.prefix]]
        else:
            schemes = self._rules.find_settings(module.prefix) or [self._default_scheme]
        return self.read_with_first_valid_scheme(module, schemes, lambda scheme: self._read_matrix(module, scheme))

    def _read_matrix(self, module: ModuleTensors, scheme: GptqScheme) -> ImportedMatrix:
        if self._packing_format != _AWQ_PACKING_FORMAT:
            return read_gptq(module, scheme, _ZERO_POINT_UNPACKERS[self._packing_format])
        if scheme.bits != 4:
            raise module.make_error(".qweight", f"is in AWQ's 4-bit format, but the config has bits={scheme.bits}")
        return read_awq_gemm(module, scheme.group_size)
