"""The base class of checkpoint readers, their input and output types, and config validation."""

import reprlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from hf_lowbit.formats import FormatError
from hf_lowbit.formats.layout import MAX_DIMENSION

FLOAT_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
ConfigMapping = Mapping[str, Any]


class CheckpointError(FormatError):
    """A third-party checkpoint has an unsupported format, or tensors that do not match its config."""


@dataclass(kw_only=True)
class ImportedMatrix:
    """One third-party weight: `W[r, c] = global_scale * scales[r, g] * (value(code[r, c]) - zeros[r, g])`.

    `g` is `group_indices[c]`. The value of a "uniform" code is the unsigned code itself, as in all supported formats.
    """

    bits: int
    read_codes: Callable[[int, int], Tensor]  # rows `start:stop` as uint8; `start` is a multiple of TILE
    group_indices: Tensor  # [columns] int64
    scales: Tensor  # [rows, group_count]
    zeros: Tensor | None = None  # [rows, group_count] uint8; None means the midpoint, 2 ** (bits - 1)
    code_type: str = "uniform"  # a value of `Encoding.codes`
    codebook: tuple[int, ...] = ()
    global_scale: float = 1.0
    input_scale: Tensor | None = None  # [columns]; multiplies the input

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.scales), len(self.group_indices)


def require_config_value(config: ConfigMapping, key: str, allowed: Collection[Any] | type, default: Any = None) -> Any:
    """Return `config[key]`, or `default` if it is missing or None.

    Raise `CheckpointError` unless the value is an instance of the type `allowed`, or an element of the collection
    `allowed`. A string is lowercased before it is compared with a collection.
    """
    value = default if config.get(key) is None else config[key]
    if isinstance(allowed, type):
        if isinstance(value, allowed) and isinstance(value, bool) == (allowed is bool):
            return value
        expected = f"a value of type {allowed.__name__}"
    else:
        value = value.lower() if isinstance(value, str) else value
        if any(type(value) is type(choice) and value == choice for choice in allowed):
            return value
        expected = " or ".join(map(repr, allowed))
    raise CheckpointError(f"Cannot import a checkpoint whose {key} is {reprlib.repr(value)}: expected {expected}.")


def require_group_size(config: ConfigMapping, key: str = "group_size") -> int:
    """Return `config[key]`, validated as a number of columns per scale, or -1 for one scale per row."""
    group_size: int = require_config_value(config, key, int)
    if group_size != -1 and not 0 < group_size <= MAX_DIMENSION:
        raise CheckpointError(f"{key} must be -1 or from 1 to {MAX_DIMENSION}, not {reprlib.repr(group_size)}.")
    return group_size


def count_groups(column_count: int, group_size: int) -> int:
    return 1 if group_size < 0 else -(-column_count // group_size)


def make_group_indices(column_count: int, group_size: int) -> Tensor:
    """Return the group index of each column, for groups of consecutive columns."""
    return torch.arange(column_count, device="cpu") // (column_count if group_size < 0 else group_size)


@dataclass(frozen=True)
class ModuleTensors:
    """The tensors of a checkpoint whose keys start with `prefix`. Each `require_*` method raises `CheckpointError`."""

    tensors: Mapping[str, Tensor]
    prefix: str

    def __contains__(self, suffix: str) -> bool:
        return self.prefix + suffix in self.tensors

    def make_error(self, suffix: str, problem: str) -> CheckpointError:
        return CheckpointError(f"Tensor {self.prefix + suffix!r} {problem}.")

    def require_tensor(self, suffix: str, dtypes: Collection[torch.dtype], *shape: int | None) -> Tensor:
        """Return the non-empty tensor `prefix + suffix`, validated against `dtypes` and, if given, `shape`.

        None in `shape` matches any length.
        """
        if suffix not in self:
            raise self.make_error(suffix, "is missing from the checkpoint")
        tensor = self.tensors[self.prefix + suffix]
        if tensor.dtype not in dtypes:
            expected_dtypes = " or ".join(map(str, dtypes))
            raise self.make_error(suffix, f"has dtype {tensor.dtype}, but the config requires {expected_dtypes}")
        shape_matches = tensor.ndim == len(shape) and all(
            expected in (None, actual) for expected, actual in zip(shape, tensor.shape, strict=True)
        )
        if not tensor.numel() or (shape and not shape_matches):
            expected_shape = ", ".join("n" if length is None else str(length) for length in shape or (None,))
            raise self.make_error(suffix, f"has shape {list(tensor.shape)}, but the config requires [{expected_shape}]")
        return tensor

    def require_finite(self, suffix: str, values: Tensor) -> Tensor:
        """Return `values`, which derive from the tensor `prefix + suffix`, if all are finite."""
        if not values.isfinite().all():
            raise self.make_error(suffix, "contains NaN or infinity")
        return values

    def require_scales(self, suffix: str, *shape: int | None) -> Tensor:
        return self.require_finite(suffix, self.require_tensor(suffix, FLOAT_DTYPES, *shape))

    def require_group_indices(self, suffix: str, column_count: int, group_count: int) -> Tensor:
        group_indices = self.require_tensor(suffix, (torch.int32, torch.int64), column_count).long()
        if group_indices.min() < 0 or group_indices.max() >= group_count:
            raise self.make_error(suffix, f"contains a group index outside the range 0 to {group_count - 1}")
        return group_indices


class CheckpointReader(ABC):
    """Reads one third-party format. The constructor validates the config, and `read_weight` a module's tensors."""

    label: str  # the format's name in messages
    suffixes: tuple[str, ...]  # of a module's tensor keys; the first identifies a quantized module
    weight_suffix = ".weight"  # appended to a module's prefix, it forms the key of the float weight

    def find_prefixes(self, keys: Collection[str]) -> list[str]:
        """Return the prefix of each quantized module among the checkpoint's `keys`."""
        return [key.removesuffix(self.suffixes[0]) for key in keys if key.endswith(self.suffixes[0])]

    def get_consumed_keys(self, module: ModuleTensors) -> list[str]:
        """Return the keys of the tensors that `read_weight` replaces."""
        return [module.prefix + suffix for suffix in self.suffixes if suffix in module]

    def read_with_first_valid_scheme[T](
        self, module: ModuleTensors, schemes: Iterable[T | None], read_with_scheme: Callable[[T], ImportedMatrix]
    ) -> ImportedMatrix:
        """Return the result for the first of `schemes` that matches the tensors of `module`.

        Several rules of a config can apply to one module. A scheme of None means unquantized, and is skipped.
        """
        errors = []
        for scheme in filter(None, schemes):
            try:
                return read_with_scheme(scheme)
            except CheckpointError as error:
                errors.append(error)
        if errors:
            raise errors[0]
        raise module.make_error(self.suffixes[0], "is packed, but the config excludes its module from quantization")

    @abstractmethod
    def read_weight(self, module: ModuleTensors) -> ImportedMatrix | list[ImportedMatrix]:
        """Return the matrix of `module`, or one matrix per expert. Codes are read lazily, by `read_codes`."""
