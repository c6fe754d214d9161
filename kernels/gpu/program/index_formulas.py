"""Closed forms of index arrays, which spare a generated kernel the loads from a table."""

import math
from functools import lru_cache

import numpy as np

UNUSED = -1  # an entry of an index array whose result is discarded
_MAX_PIECES = 3


def compress_axes(indices: np.ndarray) -> np.ndarray:
    """Shorten to 1 each axis of the 2-D `indices` along which the used entries are equal."""
    for axis in (1, 0):
        largest = indices.max(axis, keepdims=True)
        if ((indices == largest) | (indices == UNUSED)).all():
            indices = largest
    return indices


def separate_axes(indices: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
    """Return vectors such that `indices[i, j] == first[i] + second[j]` for each used entry, or None."""
    is_used = indices != UNUSED
    row = indices[is_used.sum(1).argmax()]
    is_used_in_row = row != UNUSED
    column = np.flatnonzero(is_used_in_row)[row[is_used_in_row].argmin()]
    first = indices[:, column]
    second = np.where(is_used_in_row, row - row[column], UNUSED)
    is_covered = (first != UNUSED)[:, None] & is_used_in_row
    return (first, second) if (~is_used | (is_covered & (indices == first[:, None] + second))).all() else None


def _format_line(slope: int, intercept: int) -> str:
    term = "{0}" if slope == 1 else f"{{0}} * {slope}"
    return str(intercept) if slope == 0 else f"({term} + {intercept})"


def _fit_lines(indices: np.ndarray) -> str | None:
    positions = np.flatnonzero(indices != UNUSED)
    pieces: list[tuple[int, str]] = []
    while len(positions):
        if len(pieces) == _MAX_PIECES:
            return None
        values = indices[positions]
        slope = int((values[1] - values[0]) // (positions[1] - positions[0])) if len(positions) > 1 else 0
        intercept = int(values[0] - slope * positions[0])
        pieces.append((int(positions[0]), _format_line(slope, intercept)))
        misses = np.flatnonzero(values != slope * positions + intercept)
        positions = positions[misses[0] if len(misses) else len(positions) :]
    formula = pieces[0][1]
    for start, line in pieces[1:]:
        formula = f"tl.where({{0}} < {start}, {formula}, {line})"
    return formula


@lru_cache(maxsize=1024)
def _find_formula(data: bytes) -> str | None:
    indices = np.frombuffer(data, dtype=np.int64)
    if (formula := _fit_lines(indices)) is not None:
        return formula
    length = len(indices)
    divisors = [divisor for divisor in range(2, math.isqrt(length) + 1) if length % divisor == 0]
    for period in sorted({*divisors, *(length // divisor for divisor in divisors)}, reverse=True):
        if (vectors := separate_axes(indices.reshape(-1, period))) is not None:
            outer, inner = map(find_formula, vectors)
            if outer is None or inner is None:
                return None
            return f"({outer.format(f'({{0}} // {period})')} + {inner.format(f'({{0}} % {period})')})"
    return None


def find_formula(indices: np.ndarray) -> str | None:
    """Return a Triton expression for `indices[x]`, as a format string with `{0}` for x, or None if there is none."""
    return _find_formula(indices.astype(np.int64, copy=False).tobytes())
