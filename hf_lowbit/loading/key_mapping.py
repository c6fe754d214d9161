"""Maps a checkpoint's keys to a model's parameters, with Transformers' renamings and converters."""

import copy
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from transformers.core_model_loading import (
    Concatenate,
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)

from hf_lowbit.mapped_files import MappedFiles


@dataclass(eq=False)
class ParameterSource:
    """One tensor of a checkpoint, or several that a converter merges or splits."""

    name: str  # of the first parameter that it provides
    converter: Any = None
    keys: dict[str, str | None] = field(default_factory=dict)  # each with the converter's pattern that it matched
    renamed_keys: list[str] = field(default_factory=list)  # after renamings, before converters

    @property
    def targets(self) -> list[str]:
        patterns = self.converter.target_patterns if self.converter else [self.name]
        return [self.name.replace(patterns[0], pattern) for pattern in patterns]

    def get_row_shard_keys(self) -> list[str]:
        """Return the keys of the tensors whose rows, in this order, are the parameter's. Empty if it needs more."""
        if self.converter is None:
            return list(self.keys)[:1]
        operation, *others = self.converter.operations
        if others or type(operation) is not Concatenate or operation.dim != 0:
            return []
        return sorted(self.keys, key=lambda key: self.converter.source_patterns.index(self.keys[key]))

    def read_parameters(self, files: MappedFiles, model: Any) -> dict[str, Tensor]:
        """Return the parameters by name, in the checkpoint's dtype."""
        if self.converter is None:
            return {self.name: files.tensors[next(iter(self.keys))]}
        converter = copy.deepcopy(self.converter)
        for key, pattern in self.keys.items():
            converter.add_tensor(self.name, key, pattern, files.tensors[key])
        converted = converter.convert(self.name, model=model, config=model.config)
        for key in self.keys:
            files.release_pages(files.tensors[key])
        return {name: value[0] if isinstance(value, list) else value for name, value in converted.items()}


def find_parameter_sources(model: Any, keys: Iterable[str], conversions: list[Any]) -> dict[str, ParameterSource]:
    """Return the source of each parameter or buffer of `model` that the checkpoint's `keys` provide."""
    sources: dict[str, ParameterSource] = {}
    for key, renamed_key, name, converter, pattern in _resolve_keys(model, keys, conversions):
        source = sources.setdefault(name, ParameterSource(name=name, converter=converter))
        source.keys[key] = pattern
        source.renamed_keys.append(renamed_key)
    return {target: source for source in sources.values() for target in source.targets}


def _resolve_keys(
    model: Any, keys: Iterable[str], conversions: list[Any]
) -> Iterator[tuple[str, str, str, Any, str | None]]:
    conversions = copy.deepcopy(conversions)  # matching mutates them
    renamings = [conversion for conversion in conversions if isinstance(conversion, WeightRenaming)]
    converters = [conversion for conversion in conversions if isinstance(conversion, WeightConverter)]
    converters_by_pattern = {pattern: conversion for conversion in converters for pattern in conversion.source_patterns}
    state = model.state_dict()
    prefix = model.base_model_prefix
    for key in sorted(keys, key=dot_natural_key):
        renamed_key, _ = rename_source_key(key, renamings, [])
        name, pattern = rename_source_key(renamed_key, [], converters, prefix, state)
        if name not in state and key in state:
            name, pattern = rename_source_key(key, [], [], prefix, state)
        if name in state:
            yield key, renamed_key, name, converters_by_pattern.get(pattern), pattern
