"""The memory image of a program's structs, and its relocation for the sizes and addresses of one call."""

import struct
from collections.abc import Hashable, Mapping
from functools import cache
from typing import Any

import numpy as np


class Affine:
    """`constant + sum(coefficient * symbol)`: a field whose value is known only when the program is called."""

    __slots__ = ("constant", "terms")

    def __init__(self, terms: dict[Hashable, int], constant: int = 0) -> None:
        self.terms = terms
        self.constant = constant

    def __add__(self, other: "Affine | int") -> "Affine":
        if isinstance(other, int):
            return Affine(self.terms, self.constant + other)
        terms = {symbol: self.terms.get(symbol, 0) + other.terms.get(symbol, 0) for symbol in self.terms | other.terms}
        return Affine(terms, self.constant + other.constant)

    def __mul__(self, factor: int) -> "Affine":
        return Affine({symbol: value * factor for symbol, value in self.terms.items()}, self.constant * factor)

    __radd__ = __add__
    __rmul__ = __mul__


def make_symbol(name: Hashable) -> Any:
    """The result is untyped, so that it can fill the `int` fields of a struct."""
    return Affine({name: 1})


IMAGE = make_symbol("image")


@cache
def _find_float_fields(struct_type: type) -> frozenset[int]:
    return frozenset(index for index, field in enumerate(struct_type.__annotations__.values()) if field is float)


class ImageBuilder:
    def __init__(self) -> None:
        self.words: list[Any] = []

    def add_structs(self, *structs: Any) -> Any:
        """Append `structs`, and return the address of the first."""
        address = IMAGE + 8 * len(self.words)
        for fields in structs:
            start = len(self.words)
            self.words += fields
            for index in _find_float_fields(type(fields)):  # type: ignore[arg-type]
                (self.words[start + index],) = struct.unpack("q", struct.pack("d", fields[index]))
        return address


class Image:
    """Immutable. `relocate` writes the fields that depend on symbols into a copy of `words`."""

    def __init__(self, builder: ImageBuilder) -> None:
        sites = [index for index, word in enumerate(builder.words) if type(word) is Affine]
        fields = [builder.words[site] for site in sites]
        self.words = np.array([word.constant if type(word) is Affine else word for word in builder.words], np.int64)
        self._symbols = list(dict.fromkeys(symbol for field in fields for symbol in field.terms))
        numbers = {symbol: number for number, symbol in enumerate(self._symbols)}
        self._sites = np.array(sites)
        self._constants = self.words[self._sites]
        self._first_terms = np.cumsum([0, *(len(field.terms) for field in fields[:-1])])
        self._term_symbols = np.array([numbers[symbol] for field in fields for symbol in field.terms])
        self._coefficients = np.array([value for field in fields for value in field.terms.values()], np.int64)

    def relocate(self, words: np.ndarray, values: Mapping[Hashable, int]) -> None:
        symbol_values = np.array([values[symbol] for symbol in self._symbols], np.int64)
        terms = symbol_values[self._term_symbols] * self._coefficients
        words[self._sites] = np.add.reduceat(terms, self._first_terms) + self._constants
