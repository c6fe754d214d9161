"""Checkpoints with random weights, in bf16 or in `sym_int4`, written without holding the float model in memory."""

import copy
import json
import math
import zlib
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
import transformers
from huggingface_hub import split_torch_state_dict_into_shards
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models
from transformers import (
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedConfig,
    PreTrainedTokenizerFast,
)
from transformers.initialization import no_init_weights

_SAMPLE_COUNT = 1 << 24
_MIN_VIEW_SIZE = 1 << 19  # elements; a smaller parameter gets the model's own initialization
_CALIBRATION_LENGTH = 16


def get_auto_class(config: PreTrainedConfig) -> Any:
    if "vision_config" in config.sub_configs:
        return AutoModelForImageTextToText
    return AutoModelForCausalLM if type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING else AutoModel


def make_tokenizer(vocab_size: int) -> PreTrainedTokenizerFast:
    """Return a tokenizer that can spell "</stop>", and "abcdef", which `StopStringCriteria` encodes."""
    tokens = ["abcdef", "</", "stop>", *(f" w{index}" for index in range(3, vocab_size))]
    tokenizer = Tokenizer(models.WordLevel({token: index for index, token in enumerate(tokens)}, unk_token="abcdef"))
    tokenizer.decoder = decoders.Fuse()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer)


def _make_empty_model(config: PreTrainedConfig) -> Any:
    """Return a bf16 model whose weights are allocated but never written, so that they are not resident."""
    with no_init_weights():
        model = get_auto_class(config).from_config(copy.deepcopy(config), dtype=torch.bfloat16)
    model.tie_weights()
    return model.eval()


def make_random_model(config: PreTrainedConfig) -> Any:
    """Return a bf16 model whose large parameters are overlapping views of one buffer of Gaussian samples."""
    torch.manual_seed(0)
    model = _make_empty_model(config)
    samples = (config.get_text_config().initializer_range * torch.randn(_SAMPLE_COUNT)).bfloat16()
    for parameter in model.parameters():
        if parameter.numel() >= _MIN_VIEW_SIZE:
            row_stride = _SAMPLE_COUNT // 2 // math.prod(parameter.shape[:-1])
            strides = [row_stride * math.prod(parameter.shape[axis:-1]) for axis in range(1, parameter.ndim)]
            offset = int(torch.randint(_SAMPLE_COUNT // 4, ()))
            parameter.data = samples.as_strided(parameter.shape, [*strides, 1], offset)
            parameter._is_hf_initialized = True
    model.initialize_weights()
    return model


def save_random_model(config: PreTrainedConfig, output_directory: Path) -> None:
    """Write a bf16 checkpoint one shard at a time, so that the model need not fit in memory."""
    model = make_random_model(config)
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(output_directory)
    tensors = {key: tensor for key, tensor in model.state_dict().items() if key not in model.all_tied_weights_keys}
    # Meta tensors, because tensors that share a storage would be assigned to one shard.
    meta_tensors = {
        key: torch.empty(tensor.shape, dtype=tensor.dtype, device="meta") for key, tensor in tensors.items()
    }
    shards = split_torch_state_dict_into_shards(meta_tensors, max_shard_size="1GB")
    for filename, keys in shards.filename_to_tensors.items():
        shard = {key: tensors[key].clone(memory_format=torch.contiguous_format) for key in keys}
        save_file(shard, output_directory / filename, {"format": "pt"})
    if shards.is_sharded:
        index = {"metadata": shards.metadata, "weight_map": shards.tensor_to_filename}
        (output_directory / "model.safetensors.index.json").write_text(json.dumps(index))


def make_quantized_model(config: PreTrainedConfig) -> Any:
    """Return a model with the layouts of `LowBitConfig("sym_int4")` and random codes, in seconds.

    The default pipeline plans, calibrates on random tokens and selects each layout. Only the work that is proportional
    to a matrix's size is replaced: its first tile is quantized, every tile takes the scales of that one, and the codes
    are drawn uniformly. Every weight has its own memory.
    """
    # Imported here, because processes that measure other quantizers import this module.
    import hf_lowbit
    from hf_lowbit.formats import TILE, BlockedWeight
    from hf_lowbit.formats.packing import get_tile_data
    from hf_lowbit.quantization import equalization, weight

    quantize_matrix = weight._quantize_matrix
    compute_column_energy = equalization.compute_column_energy
    bit_generator = np.random.SFC64(0)

    def quantize_first_tile(destination: BlockedWeight, matrix: torch.Tensor, *arguments: Any) -> None:
        layout, data = destination
        tile_layout = replace(layout, rows=min(TILE, layout.rows))
        tile = BlockedWeight(layout=tile_layout, data=data.new_zeros(tile_layout.shape))
        quantize_matrix(tile, matrix[0:TILE], *arguments)
        data.view(-1)[: layout.tiles_offset] = tile.data.view(-1)[: layout.tiles_offset]
        tiles = get_tile_data(layout, data)
        tiles[:, : layout.codes_offset] = get_tile_data(*tile)[:, : layout.codes_offset]
        codes = tiles[:, layout.codes_offset :]
        codes.copy_(torch.from_numpy(bit_generator.random_raw(codes.numel() // 8).view(np.uint8)).view_as(codes))
        if layout.rows % TILE:  # the padding rows of the last tile stay as the quantizer writes them
            last_layout = replace(layout, rows=layout.rows % TILE)
            last_tile = BlockedWeight(layout=last_layout, data=data.new_zeros(last_layout.shape))
            quantize_matrix(last_tile, matrix[layout.rows - last_layout.rows : layout.rows], *arguments)
            tiles[-1] = get_tile_data(*last_tile)[0]

    def compute_first_tile_energy(matrix: Any) -> torch.Tensor:
        return compute_column_energy(matrix._replace(values=matrix.values[0:TILE]))

    model = make_random_model(config)
    input_ids = torch.randint(config.get_text_config().vocab_size, (1, _CALIBRATION_LENGTH))
    with (
        mock.patch.object(weight, "_quantize_matrix", quantize_first_tile),
        mock.patch.object(equalization, "compute_column_energy", compute_first_tile_energy),
    ):
        hf_lowbit.quantize(model, hf_lowbit.LowBitConfig("sym_int4"), example_inputs={"input_ids": input_ids})
    for parameter in model.parameters():
        if type(parameter) is torch.nn.Parameter:  # it stayed float, and may be a view of the samples
            parameter.data = parameter.data.clone(memory_format=torch.contiguous_format)
    return model


def save_quantized_model(config: PreTrainedConfig, output_directory: Path) -> None:
    """Save the result of `make_quantized_model`. `output_directory` exists only once it is complete."""
    transformers.logging.disable_progress_bar()
    partial_directory = output_directory.with_suffix(".partial")
    make_quantized_model(config).save_pretrained(partial_directory)
    partial_directory.rename(output_directory)


def compute_cache_key(config: PreTrainedConfig, *values: object) -> str:
    """Return a checksum of `config` and `values`, for the name of a cached file."""
    return f"{zlib.crc32(repr((config.to_json_string(), *values)).encode()):08x}"


def compute_checkpoint_key(config: PreTrainedConfig) -> str:
    """Return a checksum of `config`, of the format version and of the weights that the default plan quantizes."""
    from hf_lowbit import LowBitConfig, model_patches
    from hf_lowbit.conversion.plan import make_plan
    from hf_lowbit.formats import FORMAT_VERSION

    with torch.device("meta"):
        model = _make_empty_model(config)
    quantization_config = LowBitConfig("sym_int4")
    plan = make_plan(model, quantization_config, model_patches.patch_float_model(model, quantization_config))
    weights = [(weight.name, weight.role, weight.qtype.name) for weight in plan.weights]
    return compute_cache_key(config, FORMAT_VERSION, weights)
