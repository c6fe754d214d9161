"""Assigns a program's values to addresses in the workspace, and reuses those of values that are no longer needed."""

from typing import Any, NamedTuple

from ..structs import align_size
from .image import make_symbol

MAX_PRIVATE_ROWS = 2  # up to this many rows, every thread runs the row-wise work itself, which saves a barrier

# The workspace contains each thread's private memory, the matmuls' scratch memory, and two arenas of shared rows.
PRIVATE = make_symbol("private")
SCRATCH = make_symbol("scratch")
ALL_ARENA = make_symbol("all_arena")
LAST_ARENA = make_symbol("last_arena")
THREAD_COUNT = make_symbol("thread_count")
SEQUENCE_COUNT = make_symbol("sequence_count")
TOKEN_COUNT = make_symbol("token_count")
ROW_COUNT = make_symbol("row_count")
CHUNK_ROWS = make_symbol("chunk_rows")
PRIVATE_STRIDE = make_symbol("private_stride")


class Arena:
    """A first-fit allocator. A shared arena counts bytes for each row, so its layout suits any number of rows."""

    def __init__(self) -> None:
        self.size = 0
        self._blocks: dict[int, int] = {}

    def allocate(self, size: int) -> int:
        size = max(64, align_size(size))
        offset = 0
        for start in sorted(self._blocks):
            if start - offset >= size:
                break
            offset = start + self._blocks[start]
        self._blocks[offset] = size
        self.size = max(self.size, offset + size)
        return offset

    def free(self, offset: int) -> None:
        del self._blocks[offset]


class Rows(NamedTuple):
    """The fp32 features of a value, one row for each token."""

    address: Any
    stride: Any
    has_all_tokens: bool = True  # or else only the last one of each sequence
    arena: Arena | None = None
    offset: int = 0
    is_shared: bool = False

    def select_tokens(self, has_all_tokens: bool) -> "Rows":
        if has_all_tokens == self.has_all_tokens or not self.stride:
            return self
        return self._replace(address=self.address + (TOKEN_COUNT + -1) * self.stride, stride=TOKEN_COUNT * self.stride)


class Buffers:
    def __init__(self) -> None:
        self.private = Arena()
        self.shared = {True: Arena(), False: Arena()}  # by `has_all_tokens`

    def allocate_private(self, size: int) -> Rows:
        """Return `size` bytes of each thread's own, which all rows reuse."""
        offset = self.private.allocate(size)
        return Rows(address=PRIVATE + (offset + 1), stride=0, arena=self.private, offset=offset)

    def allocate_rows(self, row_bytes: int, has_all_tokens: bool, is_private: bool, is_dense: bool = False) -> Rows:
        """Unless `is_dense`, a row has an odd number of cache lines, which avoids cache set conflicts."""
        stride = row_bytes if is_dense else align_size(row_bytes + 60) | 64
        if is_private:
            rows = self.allocate_private(MAX_PRIVATE_ROWS * stride)
            return rows._replace(stride=stride, has_all_tokens=has_all_tokens)
        arena = self.shared[has_all_tokens]
        offset = arena.allocate(stride)
        address = ALL_ARENA + ROW_COUNT * offset if has_all_tokens else LAST_ARENA + SEQUENCE_COUNT * offset
        return Rows(
            address=address, stride=stride, has_all_tokens=has_all_tokens, arena=arena, offset=offset, is_shared=True
        )

    @staticmethod
    def free(rows: Rows) -> None:
        if rows.arena is not None:
            rows.arena.free(rows.offset)
