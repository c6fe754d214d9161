"""Quantizes a matrix to a file, one chunk of rows at a time, so that neither form is ever in memory as a whole."""

from collections.abc import Callable
from dataclasses import replace
from typing import IO, cast

from torch import Tensor

from hf_lowbit.formats import Layout
from hf_lowbit.formats.descriptor import make_descriptor_rows
from hf_lowbit.formats.packing import get_tile_data
from hf_lowbit.formats.qtypes import QType

from .equalization import FloatMatrix
from .row_chunks import iterate_row_chunks
from .row_shards import RowShards
from .weight import plan_quantization


def quantize_to_file(
    shards: RowShards, qtype: QType, file: IO[bytes], *, balance: bool, report_progress: Callable[[float], object]
) -> Layout:
    """Write the bytes that `quantize_weight` would return for the concatenated `shards`, and their descriptor.

    `report_progress` receives the fraction of the rows that each chunk contains.
    """
    matrix = cast(Tensor, shards)
    quantize = plan_quantization([FloatMatrix(values=matrix)], qtype, balance=balance)
    for first_row, chunk in iterate_row_chunks(matrix, release=None):
        chunk_layout, data = quantize(chunk)
        if first_row == 0:
            layout = replace(chunk_layout, rows=len(shards))
            file.write(data.view(-1)[: layout.tiles_offset].numpy().data)
        file.write(get_tile_data(chunk_layout, data).numpy().data)
        report_progress(len(chunk) / len(shards))
    file.seek(layout.nbytes)  # the unused bytes read as zero
    file.write(make_descriptor_rows(layout))
    return layout
