"""Packers for third-party formats. They follow the formats' specifications and share no code with the importers."""

import json
from dataclasses import dataclass

import numpy as np
import torch

E2M1_CODEBOOK = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
NF4_CODEBOOK = torch.tensor(
    [
        *(-1.0, -0.6961928, -0.5250731, -0.3949175, -0.2844414, -0.1847734, -0.0910500, 0.0),
        *(0.0795803, 0.1609302, 0.2461123, 0.3379152, 0.4407098, 0.5626170, 0.7229568, 1.0),
    ]
)
FP8_CONFIG = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
NF4_CONFIG = {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}


def pack_bit_fields(values, bits, dtype=torch.int32):
    """Pack each row of `values` into `dtype` words, as a little-endian stream of fields of `bits` bits."""
    bit_stream = (values.numpy()[..., None] >> np.arange(bits) & 1).reshape(len(values), -1).astype(np.uint8)
    bit_stream = np.pad(bit_stream, ((0, 0), (0, -bit_stream.shape[1] % (8 * dtype.itemsize))))
    data = np.packbits(bit_stream, axis=1, bitorder="little").reshape(-1)
    return torch.from_numpy(data).view(dtype).view(len(values), -1)


@dataclass
class GroupQuantizedMatrix:
    """A group-quantized matrix. Each `pack_*` method returns its tensors in one format, keyed by suffix."""

    bits: int
    codes: torch.Tensor  # [rows, columns]
    scales: torch.Tensor  # [rows, group_count]
    zeros: torch.Tensor  # [rows, group_count]
    group_indices: torch.Tensor  # [columns]

    @classmethod
    def generate_random(cls, rows, columns, bits=4, group_size=32, symmetric=False, shuffled=False):
        """With `shuffled`, the columns are assigned to groups in random order, as with GPTQ's `desc_act`."""
        group_indices = torch.arange(columns) // (columns if group_size < 0 else group_size)
        shape = (rows, int(group_indices[-1]) + 1)
        scales = ((torch.rand(shape) + 0.5) * 2 / (1 << bits) / columns**0.5).half()
        zeros = torch.full(shape, 1 << (bits - 1)) if symmetric else torch.randint(1 << bits, shape)
        order = torch.randperm(columns) if shuffled else torch.arange(columns)
        codes = torch.randint(1 << bits, (rows, columns))
        return cls(bits=bits, codes=codes, scales=scales, zeros=zeros, group_indices=group_indices[order])

    @property
    def float_weight(self):
        return self.scales.float()[:, self.group_indices] * (self.codes - self.zeros[:, self.group_indices])

    def pack_gptq(self, v2=False, word_offsets=None, dtype=torch.int32):
        """Zero points are stored unchanged with `v2`, minus `word_offsets` per word, or else minus 1 per field."""
        if v2 or word_offsets:
            qzeros = pack_bit_fields(self.zeros.T, self.bits, dtype).long()
            for index, offset in enumerate(word_offsets or ()):
                qzeros[:, index :: len(word_offsets)] -= offset
        else:
            qzeros = pack_bit_fields((self.zeros.T - 1) % (1 << self.bits), self.bits, dtype)
        return {
            ".qweight": pack_bit_fields(self.codes, self.bits, dtype).T,
            ".qzeros": qzeros.to(dtype),
            ".scales": self.scales.T,
            ".g_idx": self.group_indices.int(),
        }

    def pack_awq_gemm(self):
        def pack_nibbles(values):
            return pack_bit_fields(values.T.unflatten(1, (-1, 8))[..., [0, 2, 4, 6, 1, 3, 5, 7]].flatten(1), 4)

        return {".qweight": pack_nibbles(self.codes), ".qzeros": pack_nibbles(self.zeros), ".scales": self.scales.T}

    def _pad_groups(self, values):
        group_size = int((self.group_indices == 0).sum())
        alignment = {32: 32, 64: 16}.get(group_size, 8)
        return torch.nn.functional.pad(values, (0, -values.shape[1] % alignment))

    def pack_awq_gemv(self):
        return {
            ".qweight": pack_bit_fields(self.codes, 4),
            ".qzeros": pack_bit_fields(self._pad_groups(self.zeros), 4),
            ".scales": self._pad_groups(self.scales),
        }

    def pack_awq_interleaved(self, zeros_suffix=".qzeros"):
        row_count, column_count = self.codes.shape
        row = torch.arange(row_count)[:, None]
        column = torch.arange(column_count)
        index_in_32 = 8 * (column % 8 // 2) + 4 * (column % 2) + column % 32 // 8
        nibble_index = 256 * (column // 64) + 64 * (row % 4) + 32 * (column % 64 // 32) + index_in_32
        nibbles = torch.zeros(row_count // 4, 4 * column_count, dtype=torch.long)
        nibbles[row // 4, nibble_index] = self.codes
        return {
            ".qweight": pack_bit_fields(nibbles, 4, torch.int16),
            zeros_suffix: self._pad_groups(-self.scales * self.zeros.half()).T,
            ".scales": self._pad_groups(self.scales).T,
        }

    def pack_compressed_tensors(self):
        return {
            ".weight_packed": pack_bit_fields(self.codes, self.bits),
            ".weight_scale": self.scales,
            ".weight_shape": torch.tensor(self.codes.shape),
            ".weight_zero_point": pack_bit_fields(self.zeros.T, self.bits).T,
            ".weight_g_idx": self.group_indices.int(),
        }


def make_gptq_config(bits=4, group_size=32, gptqmodel_version=None, **overrides):
    meta = {"meta": {"quantizer": [f"gptqmodel:{gptqmodel_version}"]}} if gptqmodel_version else {}
    return {"quant_method": "gptq", "bits": bits, "group_size": group_size, "sym": False, **meta, **overrides}


def make_awq_config(version="gemm", group_size=32):
    return {"quant_method": "awq", "bits": 4, "group_size": group_size, "zero_point": True, "version": version}


def make_compressed_tensors_config(bits=4, group_size=32, **group_overrides):
    strategy = "group" if group_size > 0 else "channel"
    weights = {"num_bits": bits, "group_size": group_size, "strategy": strategy, "symmetric": False, "type": "int"}
    config_groups = {"group_0": {"targets": ["Linear"], "weights": weights, **group_overrides}}
    return {"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": config_groups}


def make_fp8_tensors(rows, columns):
    """Return random block FP8 tensors, keyed by suffix, and their float weight."""
    codes = (100 * torch.randn(rows, columns)).clamp(-448, 448).to(torch.float8_e4m3fn)
    scales = (torch.rand(-(-rows // 128), -(-columns // 128)) + 0.5) / 100 / columns**0.5
    weight = codes.float() * torch.kron(scales, torch.ones(128, 128))[:rows, :columns]
    return {".weight": codes, ".weight_scale_inv": scales}, weight


def make_mxfp4_tensors(experts, rows, columns):
    """Return random MXFP4 tensors, keyed by suffix, and their float weight."""
    codes = torch.randint(16, (experts, rows, columns // 32, 32))
    exponents = torch.randint(120, 124, codes.shape[:3])
    blocks = (codes[..., ::2] | codes[..., 1::2] << 4).to(torch.uint8)
    weight = (E2M1_CODEBOOK[codes] * 2.0 ** (exponents[..., None] - 127)).flatten(2)
    return {"_blocks": blocks, "_scales": exponents.to(torch.uint8)}, weight


def make_nf4_tensors(rows, columns, double_quant=False):
    """Return random bitsandbytes NF4 tensors, keyed by suffix, and their float weight."""
    block_count = -(-rows * columns // 64)
    codes = torch.randint(16, (block_count, 64))
    absmax = torch.rand(block_count) + 0.5
    quant_state = {"shape": [rows, columns], "blocksize": 64}
    tensors = {".weight.quant_map": NF4_CODEBOOK.clone(), ".weight.absmax": absmax}
    if double_quant:
        absmax_codes = torch.randint(256, (block_count,))
        nested_absmax = torch.rand(-(-block_count // 256))
        nested_codebook = torch.linspace(-1, 1, 256)
        absmax = nested_codebook[absmax_codes] * nested_absmax[torch.arange(block_count) // 256] + 1.25
        quant_state |= {"nested_blocksize": 256, "nested_offset": 1.25}
        tensors[".weight.absmax"] = absmax_codes.byte()
        tensors[".weight.nested_absmax"] = nested_absmax
        tensors[".weight.nested_quant_map"] = nested_codebook
    tensors[".weight"] = (codes[:, ::2] << 4 | codes[:, 1::2]).byte().view(-1, 1)[: -(-rows * columns // 2)]
    tensors[".weight.quant_state.bitsandbytes__nf4"] = torch.tensor(list(json.dumps(quant_state).encode())).byte()
    return tensors, (NF4_CODEBOOK[codes] * absmax[:, None]).flatten()[: rows * columns].view(rows, columns)


def add_key_prefix(prefix, tensors):
    return {prefix + suffix: tensor.contiguous() for suffix, tensor in tensors.items()}
