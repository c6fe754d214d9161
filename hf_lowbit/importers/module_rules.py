"""Per-module settings, which third-party configs key by untrusted regular expressions."""

import math
import reprlib
import time
from collections.abc import Hashable, Iterable

import regex

from .base import CheckpointError

_MAX_EXPANDED_LENGTH = 1 << 20  # of all patterns, with counted repeats expanded as the regex compiler does
_MAX_REPEATS_PER_PATTERN = 99
# The CPU time limit for all matching is the base plus an increment for each module name.
_BASE_TIMEOUT_SECONDS = 1.0
_TIMEOUT_SECONDS_PER_NAME = 0.005


class ModuleRules[T: Hashable]:
    """Maps module names to settings. Each pattern is matched at the start of the name."""

    def __init__(self, config_key: str, rules: Iterable[tuple[str, T]]) -> None:
        """`rules` are (pattern, setting) pairs. `config_key` names their source in error messages."""
        self._config_key = config_key
        self._remaining_seconds = _BASE_TIMEOUT_SECONDS
        patterns_by_setting: dict[T, list[str]] = {}
        expanded_length = 0
        for pattern, setting in rules:
            repeats = regex.findall(r"\{([\d\s]+)", pattern)
            expanded_length += len(pattern) * math.prod(
                max(1, int("".join(repeat.split())[:9] or 1)) for repeat in repeats[:_MAX_REPEATS_PER_PATTERN]
            )
            if expanded_length > _MAX_EXPANDED_LENGTH or len(repeats) > _MAX_REPEATS_PER_PATTERN:
                raise CheckpointError(f"The patterns in {config_key} are too large, at {reprlib.repr(pattern)}.")
            patterns_by_setting.setdefault(setting, []).append(f"(?:{pattern})")
        try:
            # One expression per distinct setting, because some configs have a pattern for each of 10,000 experts.
            self._expressions = {
                setting: regex.compile("|".join(patterns)) for setting, patterns in patterns_by_setting.items()
            }
        except (regex.error, RecursionError, ValueError, KeyError) as error:
            raise CheckpointError(f"A pattern in {config_key} is not a regular expression: {error}.") from error

    def find_settings(self, module_name: str) -> list[T]:
        """Return all settings that match `module_name`. Their precedence is unknown: config.json has sorted keys."""
        self._remaining_seconds += _TIMEOUT_SECONDS_PER_NAME
        deadline = time.process_time() + self._remaining_seconds
        try:
            return [
                setting
                for setting, expression in self._expressions.items()
                if expression.match(module_name, timeout=max(deadline - time.process_time(), 1e-6))
            ]
        except (TimeoutError, MemoryError) as error:
            message = f"The patterns in {self._config_key} take too long to match {module_name!r}."
            raise CheckpointError(message) from error
        finally:
            self._remaining_seconds = deadline - time.process_time()
