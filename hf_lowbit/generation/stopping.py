"""Skips the stopping criteria on the steps where none of them can be met."""

import math
from typing import Any

from transformers import generation

from .callbacks import get_builtin_type


class StopPrecheck:
    def __init__(self, criteria: Any) -> None:
        self._min_length = math.inf
        self._eos_ids: set[int] = set()
        for criterion in criteria:
            match get_builtin_type(criterion):
                case generation.EosTokenCriteria:
                    self._eos_ids.update(criterion.eos_token_id.flatten().tolist())
                case generation.MaxLengthCriteria:  # it also warns after the model's last position
                    last_position = criterion.max_position_embeddings or math.inf
                    self._min_length = min(self._min_length, criterion.max_length, last_position)
                case _:
                    self._min_length = 0

    def may_stop(self, length: int, tokens: list[int]) -> bool:
        return length >= self._min_length or not self._eos_ids.isdisjoint(tokens)
