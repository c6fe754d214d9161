"""Device properties, and the compile-time constants that describe a packed weight."""

import struct
from dataclasses import dataclass
from functools import cache

import torch

from hf_lowbit.formats import Layout


@dataclass(frozen=True)
class DeviceProperties:
    multiprocessor_count: int = 1
    has_ptx: bool = False  # whether NVIDIA's inline assembly can be used
    has_tensor_cores: bool = False  # whether Triton runs bfloat16 matmuls on tensor cores
    has_int8_matmul: bool = False  # whether `mma` or `wgmma` multiplies int8 matrices at twice the rate of bfloat16
    is_hopper: bool = False  # compute capability 9.x, which has programmatic dependent launch (PDL)


def get_nvidia_properties(major_version: int, multiprocessor_count: int) -> DeviceProperties:
    return DeviceProperties(
        multiprocessor_count=multiprocessor_count,
        has_ptx=True,
        has_tensor_cores=major_version >= 8,
        has_int8_matmul=major_version in (8, 9, 12),
        is_hopper=major_version == 9,
    )


@cache
def get_device_properties(device: torch.device) -> DeviceProperties:
    if device.type == "cpu":  # Triton's interpreter
        return DeviceProperties()
    if device.type == "xpu":
        return DeviceProperties(
            multiprocessor_count=torch.xpu.get_device_properties(device).gpu_subslice_count,
            has_tensor_cores=torch.xpu.is_bf16_supported(including_emulation=False),
        )
    gpu = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        return DeviceProperties(
            multiprocessor_count=gpu.multi_processor_count,
            has_tensor_cores=gpu.gcnArchName.startswith(("gfx90a", "gfx94", "gfx95", "gfx11", "gfx12")),
        )
    return get_nvidia_properties(gpu.major, gpu.multi_processor_count)


@dataclass(frozen=True)
class WeightSpecialization:
    """A `Layout` without its row count, as constants. Weights with equal specializations can share a launch."""

    bits: int
    code_type: str
    codebook_words: tuple[int, ...]  # four entries per word, each biased by 128; at least two words
    block_size: int
    scale_type: str
    zero_type: str
    zero_unit: float
    column_count: int
    stored_columns: int  # including padding
    has_hadamard: bool
    has_column_scale: bool
    has_permutation: bool
    permutation_offset: int
    tiles_offset: int
    scales_offset: int
    zeros_offset: int
    codes_offset: int
    tile_bytes: int
    octet_bytes: int  # bytes loaded to unpack eight weights
    has_ptx: bool


@cache
def specialize_layout(layout: Layout, gpu: DeviceProperties) -> WeightSpecialization:
    encoding = layout.encoding
    codebook = bytes(value + 128 for value in encoding.table).ljust(8, b"\0")
    code_bytes = sum(max(4, bit_width) for bit_width, _ in encoding.bit_planes)
    return WeightSpecialization(
        bits=encoding.bits,
        code_type=encoding.codes,
        codebook_words=struct.unpack(f"<{len(codebook) // 4}i", codebook),
        block_size=layout.block_size,
        scale_type=encoding.scale_type or "",
        zero_type="int8" if encoding.zero_type == "fixed8" else encoding.zero_type or "",
        zero_unit=encoding.zero_unit,
        column_count=layout.columns,
        stored_columns=layout.padded_columns,
        has_hadamard=bool(layout.rotation),
        has_column_scale=layout.column_scale,
        has_permutation=bool(layout.permutation),
        permutation_offset=layout.permutation_offset,
        tiles_offset=layout.tiles_offset,
        scales_offset=layout.scales_offset,
        zeros_offset=layout.zeros_offset,
        codes_offset=layout.codes_offset,
        tile_bytes=layout.tile_bytes,
        octet_bytes=code_bytes + encoding.scale_bytes + encoding.zero_bytes,
        has_ptx=gpu.has_ptx,
    )
