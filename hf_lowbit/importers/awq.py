"""AWQ, as written by autoawq and llm-awq."""

import torch
from torch import Tensor

from .base import (
    FLOAT_DTYPES,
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

_GEMM_NIBBLE_ORDER = (0, 4, 1, 5, 2, 6, 3, 7)  # the nibble index of each of a word's 8 output features
_WORD_DTYPES = (torch.int32,)
_ACTIVATION_NAMES = ("act", "act_fn", "gelu_impl", "activation_fn")
_DOWN_PROJECTION_NAMES = ("down_proj", "dense_4h_to_h", "c_proj", "fc_out", "fc2")


def _unpack_gemm_words(words: Tensor) -> Tensor:
    """Unpack `words` [n, rows / 8] of the GEMM format to uint8 [rows, n]."""
    words = words.T.contiguous()
    return torch.stack([(words >> 4 * nibble).to(torch.uint8) for nibble in _GEMM_NIBBLE_ORDER], 1).flatten(0, 1) & 15


def read_awq_gemm(module: ModuleTensors, group_size: int) -> ImportedMatrix:
    qweight = module.require_tensor(".qweight", _WORD_DTYPES, None, None)
    column_count, word_count = qweight.shape
    group_count = count_groups(column_count, group_size)
    return ImportedMatrix(
        bits=4,
        read_codes=lambda start, stop: _unpack_gemm_words(qweight[:, start // 8 : stop // 8]),
        group_indices=make_group_indices(column_count, group_size),
        scales=module.require_scales(".scales", group_count, 8 * word_count).T,
        zeros=_unpack_gemm_words(module.require_tensor(".qzeros", _WORD_DTYPES, group_count, word_count)),
    )


def _pad_group_count(group_count: int, group_size: int) -> int:
    """Return the number of groups that the GEMV formats store, padding included."""
    alignment = 8 * {64: 2, 32: 4}.get(group_size, 1)
    return -(-group_count // alignment) * alignment


def _read_gemv(module: ModuleTensors, group_size: int) -> ImportedMatrix:
    qweight = module.require_tensor(".qweight", _WORD_DTYPES, None, None)
    row_count = len(qweight)
    column_count = 8 * qweight.shape[1]
    group_count = count_groups(column_count, group_size)
    padded_group_count = _pad_group_count(group_count, group_size)
    scales = module.require_scales(".scales", row_count, padded_group_count)
    qzeros = module.require_tensor(".qzeros", _WORD_DTYPES, row_count, padded_group_count // 8)
    return ImportedMatrix(
        bits=4,
        read_codes=lambda start, stop: unpack_bit_fields(qweight[start:stop], 4),
        group_indices=make_group_indices(column_count, group_size),
        scales=scales[:, :group_count],
        zeros=unpack_bit_fields(qzeros, 4)[:, :group_count],
    )


def _read_interleaved(module: ModuleTensors, group_size: int) -> ImportedMatrix:
    qweight = module.require_tensor(".qweight", (torch.int16,), None, None)
    row_count = 4 * len(qweight)
    column_count = qweight.shape[1]
    if column_count % 64:
        problem = f"has {column_count} columns, but the interleaved format requires a multiple of 64"
        raise module.make_error(".qweight", problem)
    group_count = count_groups(column_count, group_size)
    padded_group_count = _pad_group_count(group_count, group_size)
    zeros_suffix = ".scaled_zeros" if ".scaled_zeros" in module else ".qzeros"
    scales = module.require_scales(".scales", padded_group_count, row_count)[:group_count].T
    offsets = module.require_tensor(zeros_suffix, FLOAT_DTYPES, padded_group_count, row_count)[:group_count].T.float()
    # Each offset is -scale * zero, rounded to 16 bits, so division and rounding recover the integer.
    unrounded_zeros = torch.where(offsets == 0, 0, -offsets / scales)
    zeros = unrounded_zeros.round().clamp(0, 15)
    if not ((unrounded_zeros - zeros).abs() < 0.1).all():
        raise module.make_error(zeros_suffix, "is not -scale * zero_point for integer zero points from 0 to 15")

    def read_codes(start: int, stop: int) -> Tensor:
        # Axes: row // 4, column // 64, row % 4, column % 64 // 32, column % 8, column % 32 // 8.
        nibbles = unpack_bit_fields(qweight[start // 4 : stop // 4], 4).view(-1, column_count // 64, 4, 2, 8, 4)
        return nibbles.permute(0, 2, 1, 3, 5, 4).reshape(-1, column_count)

    return ImportedMatrix(
        bits=4,
        read_codes=read_codes,
        group_indices=make_group_indices(column_count, group_size),
        scales=scales,
        zeros=zeros.to(torch.uint8),
    )


def _find_scaled_activation(module: ModuleTensors) -> ModuleTensors | None:
    """Return the activation function before `module`, if it has scales.

    AWQ divides an activation's output by the input scales that it cannot fold into a preceding layer.
    """
    parent_name, _, child_name = module.prefix.rpartition(".")
    if child_name in _DOWN_PROJECTION_NAMES:
        for activation_name in _ACTIVATION_NAMES:
            activation = ModuleTensors(tensors=module.tensors, prefix=f"{parent_name}.{activation_name}")
            if ".scales" in activation:
                return activation
    return None


class AwqReader(CheckpointReader):
    label = "AWQ"
    suffixes = (".qweight", ".qzeros", ".scaled_zeros", ".scales")

    def __init__(self, config: ConfigMapping) -> None:
        require_config_value(config, "w_bit" if "w_bit" in config else "bits", (4,))
        self._group_size = require_group_size(config, "q_group_size" if "q_group_size" in config else "group_size")
        version_key = next((key for key in ("version", "format", "checkpoint_format") if config.get(key)), "version")
        self._version = require_config_value(
            config, version_key, ("gemm", "gemv", "gemv_fast", "llm-awq", "llm_awq"), default="gemm"
        )

    def get_consumed_keys(self, module: ModuleTensors) -> list[str]:
        activation = _find_scaled_activation(module)
        return super().get_consumed_keys(module) + ([activation.prefix + ".scales"] if activation else [])

    def read_weight(self, module: ModuleTensors) -> ImportedMatrix:
        # llm-awq's format depends on its release, not on `version`. Only its newest format has `scaled_zeros`.
        if ".scaled_zeros" in module or self._version not in ("gemm", "gemv"):
            matrix = _read_interleaved(module, self._group_size)
        else:
            matrix = (read_awq_gemm if self._version == "gemm" else _read_gemv)(module, self._group_size)
        if activation := _find_scaled_activation(module):
            divisors = activation.require_scales(".scales", matrix.shape[1]).float()
            matrix.input_scale = activation.require_finite(".scales", (1 / divisors).bfloat16())
        return matrix
