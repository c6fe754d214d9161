"""The MXFP4 expert weights of gpt-oss."""

import torch
from torch import Tensor

from .base import CheckpointReader, ConfigMapping, ImportedMatrix, ModuleTensors, make_group_indices
from .bit_fields import unpack_bit_fields

_BLOCK_SIZE = 32
_E2M1_MAGNITUDES = (0, 1, 2, 3, 4, 6, 8, 12)  # in units of 0.5
_E2M1_CODEBOOK = (*_E2M1_MAGNITUDES, *(-magnitude for magnitude in _E2M1_MAGNITUDES))


class Mxfp4Reader(CheckpointReader):
    label = "MXFP4"
    suffixes = ("_blocks", "_scales")
    weight_suffix = ""

    def __init__(self, config: ConfigMapping) -> None:
        """The format has no options, so `config` is unused."""

    def read_weight(self, module: ModuleTensors) -> list[ImportedMatrix]:
        blocks = module.require_tensor("_blocks", (torch.uint8,), None, None, None, _BLOCK_SIZE // 2)
        exponents = module.require_tensor("_scales", (torch.uint8,), *blocks.shape[:3])
        scales = module.require_finite("_scales", exponents.view(torch.float8_e8m0fnu).bfloat16())
        group_indices = make_group_indices(_BLOCK_SIZE * blocks.shape[2], _BLOCK_SIZE)

        def build_matrix(expert_data: Tensor, expert_scales: Tensor) -> ImportedMatrix:
            return ImportedMatrix(
                bits=4,
                read_codes=lambda start, stop: unpack_bit_fields(expert_data[start:stop], 4),
                group_indices=group_indices,
                scales=expert_scales,
                code_type="table",
                codebook=_E2M1_CODEBOOK,
                global_scale=0.5,
            )

        return list(map(build_matrix, blocks.flatten(2), scales))
