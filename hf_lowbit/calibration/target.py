"""The interface between loading and calibration: one weight to quantize."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from hf_lowbit.formats import BlockedWeight
from hf_lowbit.formats.qtypes import QType
from hf_lowbit.layers import QuantizedLayer

LOOKUP_ROLES = ("embedding", "lookup_table")  # no matmul reads these weights


@dataclass
class QuantizationTarget:
    name: str  # the parameter's name in the model
    role: str  # "linear", "experts", "head" (tied to an embedding or not), "embedding" (of tokens), or "lookup_table"
    qtype: QType  # as requested by the config
    has_fixed_qtype: bool  # the user set `qtype` for this weight, so a bit budget or a preset must not change it
    owners: list[tuple[QuantizedLayer, str]]  # (layer, parameter name); several if the weight is tied
    read_weight: Callable[[], Tensor]  # returns the float weight [(experts,) rows, columns], maybe memory-mapped
    release_pages: Callable[[Tensor], None]  # evicts the pages of that weight, or of a chunk of its rows
    set_weight: Callable[[BlockedWeight], None]  # assigns packed bytes to every owner, on its own device
    note: str = ""  # the quantization method, for `report`
