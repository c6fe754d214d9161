"""A matrix that is stored as several tensors of consecutive rows, and is never concatenated."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from .row_chunks import ReleaseCallback


class RowShards:
    """Supports what `iterate_row_chunks` needs of a matrix. A slice of rows is a copy on the CPU."""

    device = torch.device("cpu")

    def __init__(self, readers: Sequence[Callable[[], Tensor]], release: ReleaseCallback) -> None:
        """Each of `readers` returns one shard. Raise ValueError unless they are float matrices of equal width."""
        self._read_shard = lru_cache(maxsize=1)(lambda index: readers[index]())  # a reader may copy its whole shard
        self._release = release
        shapes: list[torch.Size] = []
        for index in range(len(readers)):
            shard = self._read_shard(index)
            shapes.append(shard.shape)
            if not shard.is_floating_point() or shard.element_size() < 2:
                raise ValueError(f"it is {shard.dtype}, not a float weight")
            if shard.ndim != 2 or shard.shape[1] != shapes[0][1]:
                raise ValueError(f"shard {index} is {list(shard.shape)}, but shard 0 is {list(shapes[0])}")
        self._first_rows = [0, *accumulate(shape[0] for shape in shapes)]
        self.shape = (self._first_rows[-1], shapes[0][1])

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: slice) -> Tensor:
        parts = []
        for index, (start, stop) in enumerate(pairwise(self._first_rows)):
            if start < rows.stop and rows.start < stop:
                part = self._read_shard(index)[max(rows.start - start, 0) : rows.stop - start]
                parts.append(part.to("cpu", copy=True))
                self._release(part)
        return parts[0] if len(parts) == 1 else torch.cat(parts)
