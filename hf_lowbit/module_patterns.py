"""Patterns of module names. They match whole dotted segments, so `layers.1` never matches `layers.10`."""

from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Any

MAX_PATTERN_LENGTH = 1000


def join_name(module_name: str, name: str) -> str:
    return f"{module_name}.{name}" if module_name else name


def validate_patterns(option: str, patterns: Any) -> list[str] | None:
    """Return `patterns`, the value of `option`, as a list. Raise ValueError if one is not a dotted name."""
    if patterns is None:
        return None
    if isinstance(patterns, str) or not isinstance(patterns, Iterable):
        patterns = [patterns]
    pattern_list = list(patterns)
    for pattern in pattern_list:
        if not isinstance(pattern, str) or len(pattern) > MAX_PATTERN_LENGTH or not all(pattern.split(".")):
            raise ValueError(f"{option} takes dotted module names such as 'mlp.down_proj', not {pattern!r:.200}")
    return sorted(pattern_list) if isinstance(patterns, set | frozenset) else pattern_list


def matches_subtree(pattern: str, name: str) -> bool:
    """Whether `pattern` matches the module or parameter `name`, or one of its ancestors."""
    return bool(_find_match_ends(pattern, name))


def matches_exactly(pattern: str, name: str) -> bool:
    """Whether `pattern` matches `name` itself, without a trailing wildcard."""
    return name.count(".") + 1 in _find_match_ends(pattern, name) and not pattern.endswith("*")


def matches_suffix(pattern: str, name: str) -> bool:
    """Whether `pattern` matches the last segments of `name`, one for one. This is the syntax of an `Entry`."""
    return name.count(".") + 1 in _find_match_ends(pattern, name, wildcard_spans_segments=False)


def _find_match_ends(pattern: str, name: str, wildcard_spans_segments: bool = True) -> set[int]:
    """Return each segment count of `name` at which a match can end.

    With `wildcard_spans_segments`, a lone `*` matches one or more segments.
    """
    segments = name.split(".")
    ends = set(range(len(segments)))
    for pattern_segment in pattern.split("."):
        if pattern_segment == "*" and wildcard_spans_segments:
            ends = set(range(min(ends) + 1, len(segments) + 1))
        else:
            ends = {end + 1 for end in ends if end < len(segments) and fnmatchcase(segments[end], pattern_segment)}
        if not ends:
            break
    return ends
