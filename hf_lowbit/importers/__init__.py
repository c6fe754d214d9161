"""Readers of third-party quantized checkpoints. This package does not depend on Transformers."""

from collections.abc import Callable

from .auto_round import AutoRoundReader
from .awq import AwqReader
from .base import CheckpointError, CheckpointReader, ConfigMapping, ImportedMatrix, ModuleTensors, require_config_value
from .bitsandbytes import BitsandbytesReader
from .compressed_tensors import CompressedTensorsReader
from .fp8 import BlockFp8Reader
from .gptq import GptqReader
from .mxfp4 import Mxfp4Reader
from .repack import choose_layout, repack_weight

READERS: dict[str, Callable[[ConfigMapping], CheckpointReader]] = {
    "gptq": GptqReader,
    "awq": AwqReader,
    "auto-round": AutoRoundReader,
    "intel/auto-round": AutoRoundReader,
    "compressed-tensors": CompressedTensorsReader,
    "fp8": BlockFp8Reader,
    "mxfp4": Mxfp4Reader,
    "bitsandbytes": BitsandbytesReader,
}


def find_reader(config: ConfigMapping) -> CheckpointReader:
    """Return the reader for a checkpoint's quantization `config`, or raise `CheckpointError`."""
    return READERS[require_config_value(config, "quant_method", READERS)](config)


__all__ = [
    "CheckpointError",
    "CheckpointReader",
    "ImportedMatrix",
    "ModuleTensors",
    "choose_layout",
    "find_reader",
    "repack_weight",
]
