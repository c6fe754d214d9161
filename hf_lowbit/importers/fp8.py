"""FP8 with one scale per 2D block of the matrix, as written by DeepSeek, Qwen and Transformers."""

import torch
from torch import Tensor

from .base import (
    FLOAT_DTYPES,
    CheckpointError,
    CheckpointReader,
    ConfigMapping,
    ImportedMatrix,
    ModuleTensors,
    count_groups,
    make_group_indices,
    require_config_value,
    require_group_size,
)

_E4M3_NAN = 0x7F  # without the sign bit


class BlockFp8Reader(CheckpointReader):
    label = "block FP8"
    suffixes = ("_scale_inv", "")
    weight_suffix = ""

    def __init__(self, config: ConfigMapping) -> None:
        require_config_value(config, "activation_scheme", ("dynamic",), default="dynamic")
        require_config_value(config, "fmt", ("e4m3",), default="e4m3")
        block_shape = require_config_value(config, "weight_block_size", list)
        if len(block_shape) != 2:
            raise CheckpointError(f"weight_block_size must contain 2 integers, not {len(block_shape)}.")
        self._block_rows, self._block_columns = (
            require_group_size({"weight_block_size": size}, "weight_block_size") for size in block_shape
        )

    def read_weight(self, module: ModuleTensors) -> ImportedMatrix | list[ImportedMatrix]:
        weight = module.require_tensor("", (torch.float8_e4m3fn,))
        if weight.ndim not in (2, 3):
            raise module.make_error("", f"has shape {list(weight.shape)}, but must have 2 or 3 dimensions")
        *expert_shape, row_count, column_count = weight.shape
        grid_shape = (count_groups(row_count, self._block_rows), count_groups(column_count, self._block_columns))
        # Despite its name, `scale_inv` multiplies the weight.
        scales = module.require_tensor("_scale_inv", (*FLOAT_DTYPES, torch.float8_e8m0fnu), *expert_shape, *grid_shape)
        scales = module.require_finite("_scale_inv", scales.float())
        row_block_indices = make_group_indices(row_count, self._block_rows)
        group_indices = make_group_indices(column_count, self._block_columns)

        def build_matrix(codes: Tensor, block_scales: Tensor) -> ImportedMatrix:
            def read_codes(start: int, stop: int) -> Tensor:
                if (codes[start:stop] & _E4M3_NAN).max() == _E4M3_NAN:
                    raise module.make_error("", "contains NaN")
                return codes[start:stop]

            return ImportedMatrix(
                bits=8,
                read_codes=read_codes,
                group_indices=group_indices,
                scales=block_scales[row_block_indices],
                code_type="e4m3",
            )

        data = weight.view(torch.uint8)
        return list(map(build_matrix, data, scales)) if expert_shape else build_matrix(data, scales)
