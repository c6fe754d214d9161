"""Iteration over a weight in chunks of rows, which bounds the resident memory."""

from collections.abc import Callable, Iterator

from torch import Tensor

from hf_lowbit.formats import TILE

ReleaseCallback = Callable[[Tensor], None]  # frees the memory of a chunk of rows after it has been read
CHUNK_SIZE = 1 << 22  # elements per chunk


def iterate_row_chunks(
    matrix: Tensor, release: ReleaseCallback | None, chunk_size: int = CHUNK_SIZE, max_chunks: int = 0
) -> Iterator[tuple[int, Tensor]]:
    """Yield `(first_row, chunk)` for contiguous chunks of whole tiles, of about `chunk_size` elements each.

    If `max_chunks` is not 0, yield at most that many, evenly spaced.
    """
    rows_per_chunk = max(1, chunk_size // (TILE * matrix.shape[1])) * TILE
    first_rows = range(0, len(matrix), rows_per_chunk)
    stride = -(-len(first_rows) // max_chunks) if max_chunks else 1
    for first_row in first_rows[::stride]:
        chunk = matrix[first_row : first_row + rows_per_chunk]
        yield first_row, chunk.detach().contiguous()
        if release is not None:
            release(chunk)
