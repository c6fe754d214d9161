"""The options of a quantized model."""

import copy
import difflib
import inspect
import json
import math
import os
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import Any

from torch import Tensor
from transformers.quantizers.auto import register_quantization_config
from transformers.utils.quantization_config import QuantizationConfigMixin

from .formats import FORMAT_VERSION, FormatError
from .formats.qtypes import find_qtype
from .module_patterns import validate_patterns

QUANT_METHOD = "lowbit"
DEFAULT_QTYPE = "sym_int4"
RUNTIME_OPTIONS = ("optimize_model", "embedding_device")  # they do not affect the weights, and are not saved


@register_quantization_config(QUANT_METHOD)
class LowBitConfig(QuantizationConfigMixin):
    """How to quantize a model. docs/usage.md has the details.

    Args:
        qtype: The name of a qtype, in any case. The default is "sym_int4".
        bits: In place of a qtype, the most bits per weight on average; bit widths are then chosen per layer.
        balance: Calibrate the model while it loads, and quantize each weight for its inputs. False rounds to nearest.
        block_size: Weights per scale, in place of the qtype's own: 16, 32, a multiple of 64, or -1 for a row.
        seed: Seeds the synthetic calibration data.
        modules_to_not_convert: Patterns of modules that stay float.
        modules_to_convert: Patterns of the only modules that are quantized.
        overrides: A qtype for each pattern. Where several match, the last wins.
        mixed_precision: Give the output head more bits than the rest.
        embedding_qtype: The qtype of token embeddings, and of a head that is tied to them.
        embedding_device: "cpu" or "disk" keeps token embeddings and lookup tables there, wherever the model is.
            "model" moves them with the model. By default only the largest lookup tables stay on disk.
        calibration: Texts, model inputs, or the path of a llama.cpp importance matrix. It is never saved.
        optimize_model: False gives quantized layers alone, with no compiled graphs or other speed patches.
    """

    def __init__(
        self,
        qtype: str | None = None,
        *,
        bits: float | None = None,
        balance: bool = True,
        block_size: int | None = None,
        seed: int = 0,
        modules_to_not_convert: Iterable[str] | None = None,
        modules_to_convert: Iterable[str] | None = None,
        overrides: Mapping[str, str] | None = None,
        mixed_precision: bool = True,
        embedding_qtype: str | None = None,
        embedding_device: str | None = None,
        calibration: Any = None,
        optimize_model: bool = True,
        **unknown: Any,
    ) -> None:
        for name in unknown:
            suggestions = difflib.get_close_matches(name, _DEFAULTS, cutoff=0.5) or _DEFAULTS
            raise TypeError(f"LowBitConfig has no option {name!r}. Did you mean one of: {', '.join(suggestions)}?")
        for name, flag in (
            ("balance", balance),
            ("mixed_precision", mixed_precision),
            ("optimize_model", optimize_model),
        ):
            _require_option(isinstance(flag, bool), f"{name} must be True or False, not {flag!r}")
        _require_option(
            type(seed) is int and 0 <= seed < 1 << 63, f"seed must be a whole number from 0 up, not {seed!r}"
        )
        _require_option(
            embedding_device in (None, "cpu", "disk", "model"),
            f"embedding_device must be None, 'cpu', 'disk' or 'model', not {embedding_device!r}",
        )
        if bits is not None:
            _require_option(qtype is None, f"Give a qtype or bits, not both: got {qtype!r} and bits={bits!r}")
            is_number = isinstance(bits, int | float) and not isinstance(bits, bool)
            _require_option(is_number and 0 < bits < math.inf, f"bits must be a positive number, not {bits!r}")
        _require_option(
            overrides is None or isinstance(overrides, Mapping),
            f"overrides must map module patterns to qtypes, not {overrides!r}",
        )
        _require_option(balance or calibration is None, "calibration data needs balance=True")

        self.quant_method = QUANT_METHOD
        self.qtype_given = qtype is not None
        qtype_name = find_qtype(DEFAULT_QTYPE if qtype is None else qtype, block_size).name
        self.qtype = qtype_name if bits is None else None
        self.bits = bits
        self.balance = balance
        self.block_size = block_size
        self.seed = seed
        self.modules_to_not_convert = validate_patterns("modules_to_not_convert", modules_to_not_convert)
        self.modules_to_convert = validate_patterns("modules_to_convert", modules_to_convert)
        _require_option(self.modules_to_convert != [], "modules_to_convert is empty, so nothing would be quantized")
        validate_patterns("overrides", overrides)
        self.overrides = {key: find_qtype(name, block_size).name for key, name in (overrides or {}).items()} or None
        self.mixed_precision = mixed_precision
        self.embedding_qtype = None if embedding_qtype is None else find_qtype(embedding_qtype, block_size).name
        self.embedding_device = embedding_device
        self.calibration = _normalize_calibration(calibration)
        self.optimize_model = optimize_model
        self.description: dict[str, Any] | None = None  # of a quantized model's weights: see checkpoints/metadata.py

    def to_dict(self) -> dict[str, Any]:
        """Return the `quantization_config` of config.json."""
        options = {name: getattr(self, name) for name in _SAVED_OPTIONS}
        if self.overrides:  # `config.json` is written with sorted keys, and their order matters
            options["overrides"] = [list(pair) for pair in self.overrides.items()]
        fields = {"quant_method": QUANT_METHOD, "format_version": FORMAT_VERSION} | options
        return copy.deepcopy(fields | (self.description or {}))

    def __iter__(self) -> Iterator[tuple[str, Any]]:
        yield from self.to_dict().items()

    def __repr__(self) -> str:
        options = self._get_non_default_options() | ({"qtype": self.qtype} if self.qtype else {})
        return f"LowBitConfig({', '.join(f'{name}={options[name]!r}' for name in _DEFAULTS if name in options)})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, LowBitConfig) and self.to_dict() == other.to_dict()

    @classmethod
    def from_dict(cls, config_dict: Mapping[str, Any], return_unused_kwargs: bool = False, **kwargs: Any) -> Any:
        _require_option(
            isinstance(config_dict, Mapping), f"A config maps options to values, unlike {config_dict!r:.200}"
        )
        fields = {name: value for name, value in config_dict.items() if name != "quant_method"}
        version = fields.pop("format_version", None if "weights" in fields else FORMAT_VERSION)
        if type(version) is not int or not 1 <= version <= FORMAT_VERSION:
            raise FormatError(
                f"The checkpoint has format version {version!r}, and this hf-lowbit reads 1 to {FORMAT_VERSION}. "
                "A newer checkpoint needs a newer hf-lowbit."
            )
        description: dict[str, Any] = {
            name: fields.pop(name) for name in ("weights", "float_modules") if name in fields
        }
        _require_option(fields.get("calibration") is None, "calibration cannot come from a saved config")
        if isinstance(pairs := fields.get("overrides"), list):
            validate_patterns(
                "overrides", [pair[0] if isinstance(pair, list) and len(pair) == 2 else None for pair in pairs]
            )
            fields["overrides"] = dict(pairs)
        try:
            config = cls(**fields | {name: kwargs.pop(name) for name in _DEFAULTS if name in kwargs})
        except TypeError as error:
            raise FormatError(f"Invalid quantization config: {error}") from error
        config.description = description or None
        return (config, kwargs) if return_unused_kwargs else config

    @classmethod
    def from_json_file(cls, path: str | os.PathLike[str]) -> "LowBitConfig":
        """Read the options from a JSON file, such as one from `to_json_file`."""
        return cls.from_dict(read_json(path))

    def merge_runtime_options(self, requested: "LowBitConfig | None") -> "LowBitConfig":
        """Return this saved config with the runtime options of `requested`, whose other options must not conflict."""
        merged = copy.copy(self)
        if requested is None:
            return merged
        if not isinstance(requested, LowBitConfig):
            raise ValueError(
                f"The checkpoint was saved with {self!r} and cannot load with a {type(requested).__name__}."
            )
        for name, value in requested._get_non_default_options().items():
            if name not in RUNTIME_OPTIONS and value != getattr(self, name):
                raise ValueError(
                    f"The checkpoint is already quantized with {self!r}, which conflicts in {name} with the "
                    f"{requested!r} that was passed. Load it with no quantization_config, or quantize the float model."
                )
        for name in RUNTIME_OPTIONS:
            setattr(merged, name, getattr(requested, name))
        return merged

    def _get_non_default_options(self) -> dict[str, Any]:
        """Return the options that differ from their defaults."""
        options = {name: getattr(self, name) for name in (*_SAVED_OPTIONS, *RUNTIME_OPTIONS)}
        options["qtype"] = self.qtype if self.qtype_given else None
        return {name: value for name, value in options.items() if value != _DEFAULTS[name]}


_DEFAULTS = {
    name: parameter.default
    for name, parameter in inspect.signature(LowBitConfig.__init__).parameters.items()
    if parameter.default is not parameter.empty
}
_SAVED_OPTIONS = [name for name in _DEFAULTS if name not in (*RUNTIME_OPTIONS, "calibration")]


def read_json(path: str | os.PathLike[str]) -> Any:
    """Parse a JSON file, with or without a byte order mark."""
    return json.loads(Path(path).read_bytes())


def _require_option(condition: bool, message: str) -> None:
    if not condition:
        raise ValueError(message)


MAX_STREAMED_SAMPLES = 20_000  # items read from a calibration iterable that has no length, and may be infinite


def _normalize_calibration(calibration: Any) -> Any:
    """Return `calibration` in a form that survives `copy.deepcopy`, which Transformers applies to the config."""
    is_table = hasattr(calibration, "column_names") or hasattr(calibration, "columns")
    if calibration is None or is_table or isinstance(calibration, str | os.PathLike | Mapping | Tensor):
        return calibration
    is_iterable = isinstance(calibration, Iterable) and not isinstance(calibration, bytes | bytearray)
    _require_option(is_iterable, f"calibration must be texts, model inputs or a path: {calibration!r:.200}")
    if hasattr(calibration, "readline"):  # an open file: its lines are samples only if its format is plain text
        name = getattr(calibration, "name", None)
        if isinstance(name, str) and os.path.isfile(name) and not name.lower().endswith(".txt"):
            return os.path.abspath(name)
    if hasattr(calibration, "dropna"):  # a pandas Series
        calibration = calibration.dropna()
    elif hasattr(calibration, "to_pylist"):  # an Arrow array
        calibration = calibration.to_pylist()
    samples = list(calibration if hasattr(calibration, "__len__") else islice(calibration, MAX_STREAMED_SAMPLES))
    _require_option(bool(samples), "calibration is empty")
    return samples
