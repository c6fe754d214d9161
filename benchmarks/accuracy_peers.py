"""Load other quantizers' dequantized weights into a float model, and compute their packed size.

The model runs in fp32, so activation quantization adds no error. Each library is imported on first use.
"""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM


def _fake_quantize_bitsandbytes(quant_type: str, weight: Tensor) -> tuple[Tensor, float]:
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    return dequantize_4bit(*quantize_4bit(weight, blocksize=64, quant_type=quant_type)), 4 + 32 / 64


def _fake_quantize_hqq(bits: int, weight: Tensor) -> tuple[Tensor, float]:
    from hqq.core.quantize import Quantizer

    packed, metadata = Quantizer.quantize(weight, nbits=bits, group_size=64, axis=1, round_zero=bits == 4, device="cpu")
    return Quantizer.dequantize(packed, metadata | {"compute_dtype": torch.float32}), bits + 2 * 16 / 64


def _fake_quantize_torchao(bits: int, weight: Tensor) -> tuple[Tensor, float]:
    from torchao.quantization import IntxWeightOnlyConfig, MappingType, PerGroup, quantize_

    layer = nn.Linear(1, 1, bias=False)
    layer.weight = nn.Parameter(weight)
    quantize_(layer, IntxWeightOnlyConfig(getattr(torch, f"int{bits}"), PerGroup(32), MappingType.ASYMMETRIC))
    return layer.weight.dequantize(), bits + (16 + 8) / 32


# Each function quantizes and dequantizes a weight, and returns the result and its bits per weight.
FAKE_QUANTIZERS: dict[str, Callable[[Tensor], tuple[Tensor, float]]] = {
    **{f"bitsandbytes-{quant_type}": partial(_fake_quantize_bitsandbytes, quant_type) for quant_type in ("nf4", "fp4")},
    **{f"hqq-{bits}": partial(_fake_quantize_hqq, bits) for bits in (3, 4)},
    **{f"torchao-int{bits}": partial(_fake_quantize_torchao, bits) for bits in (4, 6)},
}


@torch.no_grad()
def load_peer(model_id: str, setting: str) -> tuple[Any, int]:
    """Return the model and its packed bytes. As under Transformers, the LM head and the embedding count as 16 bits."""
    model = AutoModelForCausalLM.from_pretrained(model_id, dtype=torch.float32)
    total_bits = 16.0 * model.num_parameters()
    for layer in model.base_model.modules():
        if isinstance(layer, nn.Linear):
            dequantized, bits_per_weight = FAKE_QUANTIZERS[setting](layer.weight.detach().clone())
            layer.weight.copy_(dequantized)
            total_bits -= (16 - bits_per_weight) * dequantized.numel()
    return model, round(total_bits / 8)


def load_gguf(path: Path) -> tuple[Any, int]:
    """Return the dequantized model and the byte count of the tensors in `path`, excluding its tokenizer."""
    from gguf import GGUFReader

    model = AutoModelForCausalLM.from_pretrained(path.parent, gguf_file=path.name, dtype=torch.float32)
    return model, sum(int(tensor.n_bytes) for tensor in GGUFReader(path).tensors)
