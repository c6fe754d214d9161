"""Low-bit weights for Hugging Face Transformers. Importing this package registers its quantizer."""

# These import `transformers.modeling_utils`, which imports TorchDynamo and Triton. They register nothing.
__lazy_modules__ = ["hf_lowbit.api", "hf_lowbit.integrations.transformers.float_export", "hf_lowbit.reporting"]

import importlib
from pathlib import Path
from typing import Any

# With `core.symlinks=false`, Git checks out the links `kernels` and `model_patches` as text files.
# The two subpackages are then imported from the links' targets, which are in the parent directory.
if Path(__file__).with_name("kernels").is_file():
    __path__.append(str(Path(__file__).parents[1]))

from . import triton_guard  # noqa: F401  it must precede Transformers

# isort: split
from .api import load, quantize, quantize_tensor, save
from .config import LowBitConfig
from .formats import BlockedWeight, FormatError
from .integrations import install_integrations
from .integrations.transformers.float_export import export_float
from .kernels.ops import dequantize as dequantize_tensor
from .kernels.ops import linear
from .layers import LowBitEmbedding, LowBitLinear
from .quantizer import LowBitQuantizer
from .reporting import report

__all__ = [
    "BlockedWeight",
    "FormatError",
    "LowBitConfig",
    "LowBitEmbedding",
    "LowBitLinear",
    "LowBitQuantizer",
    "dequantize_tensor",
    "export_float",
    "linear",
    "load",
    "quantize",
    "quantize_tensor",
    "report",
    "save",
]


def __getattr__(name: str) -> Any:
    if name != "model_patches":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(f"{__name__}.{name}")


# The lambda keeps `quantize` lazy.
install_integrations(lambda module, config: quantize(module, config))
