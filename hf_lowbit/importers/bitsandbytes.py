"""The 4-bit formats of bitsandbytes, NF4 and FP4."""

import json
import math
from functools import lru_cache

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
from .bit_fields import unpack_bit_fields


@lru_cache(maxsize=8)
def _quantize_codebook(values: tuple[float, ...]) -> tuple[tuple[int, ...], float]:
    """Return the int8 codebook and the scale whose product best approximates `values`, which are in [-1, 1]."""
    float_codebook = torch.tensor(values, dtype=torch.float64, device="cpu")
    scales = 1 / torch.arange(64, 127.5, 1 / 64, dtype=torch.float64, device="cpu")[:, None]
    codebooks = (float_codebook / scales).round()
    best_index = (codebooks * scales - float_codebook).abs().amax(1).argmin()
    return tuple(codebooks[best_index].int().tolist()), scales[best_index].item()


def _read_absmax(module: ModuleTensors, quant_state: ConfigMapping, block_count: int) -> Tensor:
    """Return the fp32 scale of each block, dequantized if the checkpoint uses double quantization."""
    if "nested_blocksize" not in quant_state:
        return module.require_scales(".absmax", block_count).float()
    nested_block_size = require_group_size(quant_state, "nested_blocksize")
    codes = module.require_tensor(".absmax", (torch.uint8,), block_count)
    nested_absmax = module.require_scales(".nested_absmax", count_groups(block_count, nested_block_size)).float()
    nested_codebook = module.require_scales(".nested_quant_map", 256).float()
    absmax = nested_codebook[codes.int()] * nested_absmax[make_group_indices(block_count, nested_block_size)]
    offset = torch.tensor(require_config_value(quant_state, "nested_offset", float), dtype=torch.float64, device="cpu")
    return module.require_finite(".absmax", absmax + offset.float())


class BitsandbytesReader(CheckpointReader):
    label = "bitsandbytes"
    weight_suffix = ""

    def __init__(self, config: ConfigMapping) -> None:
        if config.get("load_in_8bit"):
            raise CheckpointError("Cannot import bitsandbytes with load_in_8bit: LLM.int8() quantizes activations.")
        quant_type = require_config_value(config, "bnb_4bit_quant_type", ("nf4", "fp4"), default="fp4")
        self._state_suffix = f".quant_state.bitsandbytes__{quant_type}"
        self.suffixes = (".absmax", "", ".quant_map", ".nested_absmax", ".nested_quant_map", self._state_suffix)

    def read_weight(self, module: ModuleTensors) -> ImportedMatrix:
        state_json = module.require_tensor(self._state_suffix, (torch.uint8,), None).numpy().tobytes()
        try:
            quant_state = json.loads(state_json)
            row_count, column_count = (require_group_size({"shape": size}, "shape") for size in quant_state["shape"])
            block_size = require_group_size(quant_state, "blocksize")
        except (ValueError, TypeError, KeyError, RecursionError) as error:
            raise module.make_error(self._state_suffix, f"does not describe a matrix: {error}") from error
        code_count = row_count * column_count
        # `bnb_4bit_quant_storage` can give the packed bytes a float dtype.
        data = module.require_tensor("", (torch.uint8, *FLOAT_DTYPES)).reshape(-1).view(torch.uint8)
        if min(row_count, column_count, block_size) < 0 or len(data) != -(-code_count // 2):
            problem = f"has {len(data)} bytes, but shape is [{row_count}, {column_count}] and blocksize is {block_size}"
            raise module.make_error("", problem)
        float_codebook = module.require_scales(".quant_map", 16)
        if float_codebook.abs().max() > 1:
            raise module.make_error(".quant_map", "contains values outside the range -1 to 1")
        codebook, global_scale = _quantize_codebook(tuple(float_codebook.tolist()))
        # Blocks continue across rows, so the group size must divide both the row length and the block size.
        group_size = math.gcd(column_count, block_size)
        absmax = _read_absmax(module, quant_state, count_groups(code_count, block_size))

        def read_codes(start: int, stop: int) -> Tensor:
            code_pairs = data[start * column_count // 2 : -(-stop * column_count // 2)]
            codes = unpack_bit_fields((code_pairs >> 4) | (code_pairs << 4), 4)  # the high nibble comes first
            return codes[: (stop - start) * column_count].view(-1, column_count)

        return ImportedMatrix(
            bits=4,
            read_codes=read_codes,
            group_indices=make_group_indices(column_count, group_size),
            scales=absmax[make_group_indices(code_count // group_size, block_size // group_size)].view(row_count, -1),
            code_type="table",
            codebook=codebook,
            global_scale=global_scale,
        )
