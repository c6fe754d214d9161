"""Selects the dtype of float matmuls in torch."""

from functools import cache

import torch


@cache
def _cpu_has_bf16() -> bool:
    from .cpu.isa.generic import get_host_features

    # oneDNN also reports support where it only emulates bf16, which is slower than fp32.
    return bool(torch.ops.mkldnn._is_mkldnn_bf16_supported() and get_host_features() & {"avx512bf16", "amx-bf16"})


def get_compute_dtype(dtype: torch.dtype, device: torch.device) -> torch.dtype:
    """Return `dtype`, or fp32 on a CPU without instructions for it, where torch's matmul is many times slower."""
    slow = device.type == "cpu" and (dtype == torch.float16 or (dtype == torch.bfloat16 and not _cpu_has_bf16()))
    return torch.float32 if slow else dtype
