"""The tensors of one run of a program, and the record buffer that describes its arguments on the device.

Kernels read the addresses and lengths of KV caches, masks and recurrent states from that buffer. So one CUDA graph
serves every cache, however it grows.
"""

import array
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from ... import ir
from .expressions import TileFunction

# The sizes are even, so that each record is aligned to 16 bytes.
_HEADER_WORDS = 2  # the status, which a kernel clears if an index is out of range
_CACHE_WORDS = len(ir.KvCacheDescriptor._fields)
_KEY_MASK_WORDS = 2  # the address or 0, and the stride of a sequence
_SCORE_TERM_WORDS = 4  # the address, and the strides of a sequence, a head and a token
_STATE_WORDS = 2  # the address


def pack_records(call: ir.Call, device: torch.device) -> Tensor:
    """Return the record buffer on the host, ready for an asynchronous copy to `device`."""
    words = [1, 0, *chain.from_iterable(call.caches)]
    for mask in call.key_masks:
        words += (0, 0) if mask is None else (mask.data_ptr(), mask.shape[1])
    for term in call.score_terms:
        words += (term.data_ptr(), *(term.stride(axis) * (term.shape[axis] > 1) for axis in range(3)))
    for state in call.states:
        words += (state.data_ptr(), 0)
    records = torch.frombuffer(array.array("q", words), dtype=torch.int64)
    return records.pin_memory() if device.type == "cuda" else records


class Frame:
    """Of `call`, only the sizes and the dtypes are read."""

    def __init__(self, call: ir.Call, records: Tensor) -> None:
        self.call = call
        self.records = records
        self.values: dict[ir.Value, Any] = {}  # each [rows, width], with contiguous features
        self._key_masks_start = _HEADER_WORDS + _CACHE_WORDS * len(call.caches)
        self._score_terms_start = self._key_masks_start + _KEY_MASK_WORDS * len(call.key_masks)
        self._states_start = self._score_terms_start + _SCORE_TERM_WORDS * len(call.score_terms)

    def get_cache_record(self, index: int) -> Tensor:
        return self.records[_HEADER_WORDS + _CACHE_WORDS * index :]

    def get_key_mask_record(self, index: int) -> Tensor:
        return self.records[self._key_masks_start + _KEY_MASK_WORDS * index :]

    def get_score_term_record(self, index: int) -> Tensor:
        return self.records[self._score_terms_start + _SCORE_TERM_WORDS * index :]

    def get_state_record(self, index: int) -> Tensor:
        return self.records[self._states_start + _STATE_WORDS * index :]

    def count_tokens(self, needs_all_tokens: bool) -> int:
        """Return how many tokens of each sequence a step computes."""
        return self.call.token_count if needs_all_tokens or not self.call.last_only else 1

    def allocate_rows(self, width: int, dtype: torch.dtype, token_count: int) -> Tensor:
        return self.records.new_empty((self.call.sequence_count * token_count, width), dtype=dtype)

    def get_rows(self, value: ir.Value, token_count: int) -> Tensor:
        """Return the rows of all tokens, or those of each sequence's last token if `token_count` is 1."""
        rows = self.values[value]
        step = rows.shape[0] // (self.call.sequence_count * token_count)
        return rows if step == 1 else rows[step - 1 :: step]

    def get_operand(self, operand: ir.Operand, token_count: int) -> Tensor:
        rows = self.get_rows(operand.value, token_count)
        return rows if operand.is_whole else rows.narrow(1, operand.index.offset, operand.width)

    def bind_sources(self, function: TileFunction, token_count: int) -> tuple[Any, ...]:
        arguments: list[Any] = [self.records]
        for source in function.sources:
            if isinstance(source, ir.Value):
                rows = self.get_rows(source, token_count)
                arguments += (rows, rows.stride(0))
            else:
                arguments.append(source)
        return tuple(arguments)
