"""NumPy emulation of the inline PTX, following NVIDIA's PTX manual, for Triton's interpreter."""

import ctypes
import re

import numpy as np
import torch
import triton.language as tl
from triton.runtime.interpreter import TensorHandle

_SHARED_WORDS = np.zeros(227 << 8, np.uint32)  # Hopper's limit of 227 KB
_SHARED_BYTES = _SHARED_WORDS.view(np.uint8)
_BARRIERS = {}


def _unpack_bf16x2(word):
    return (word << 16).view(np.float32), (word & 0xFFFF0000).view(np.float32)


def _pack_bf16x2(low, high):
    rounded = torch.from_numpy(np.stack([low, high], -1)).bfloat16().contiguous()
    return rounded.view(torch.uint32).numpy()[..., 0]


def _unpack_fp16x2(word):
    return word.astype(np.uint16).view(np.float16), (word >> 16).astype(np.uint16).view(np.float16)


def _pack_fp16x2(low, high):
    return np.ascontiguousarray(np.stack([low, high], -1), np.float16).view(np.uint32)[..., 0]


def _make_fma(unpack, pack):
    return lambda *pairs: [pack(*(a.astype(np.float64) * b + c for a, b, c in zip(*map(unpack, pairs), strict=True)))]


def _emulate_prmt(a, b, selectors):
    source = b.astype(np.uint64) << 32 | a
    assert not (selectors & 0x8888).any()
    return [sum((source >> (selectors >> 4 * i & 7) * 8 & 0xFF) << 8 * i for i in range(4)).astype(np.uint32)]


def _gather_fragment(word, is_int8=False):
    """Return one register of every thread as [warps, 8, 8] in bfloat16, or [warps, 8, 16] in int8."""
    if is_int8:
        return np.ascontiguousarray(word).view(np.int8).astype(np.int32).reshape(-1, 8, 16)
    return np.stack(_unpack_bf16x2(word), -1).reshape(-1, 8, 8)


def _add_product(accumulators, product):
    """Add `product` [warps, 16, tokens] to the registers that hold it."""
    return [
        accumulator.view(product.dtype) + product[:, i // 2 % 2 * 8 :, i // 4 * 8 :][:, :8, i % 2 : 8 : 2].ravel()
        for i, accumulator in enumerate(accumulators)
    ]


def _emulate_mma(*registers):
    a0, a1, a2, a3, b0, b1 = map(_gather_fragment, registers[:6])
    return _add_product(registers[6:], np.block([[a0, a2], [a1, a3]]) @ np.block([b0, b1]).transpose(0, 2, 1))


def _emulate_wgmma(asm, operands, result_count):
    registers = [*operands[:result_count], *operands]
    pattern = r"base, (\d+); mov.b64 descriptor, {low, 0x40000040};\s+\S+m64n(\d+)k(\d+)\S+ {(.*?)}, {(.*?)}"
    for offset, token_count, depth, *register_lists in re.findall(pattern, asm):
        accumulators, left = ([int(index) for index in re.findall(r"\d+", text)] for text in register_lists)
        is_int8 = depth == "32"
        start = int(registers[-1][0]) + int(offset) % 0x10000 * 16
        address = start + np.arange(int(token_count))[:, None] * 128 + np.arange(32)
        right = _SHARED_BYTES[address ^ (address >> 3 & 0x70)]  # the 128-byte swizzle
        right = right.view(np.int8) if is_int8 else (right.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
        a0, a1, a2, a3 = (_gather_fragment(registers[index], is_int8) for index in left)
        with np.errstate(all="ignore"):  # tokens past the end read uninitialized memory
            sums = _add_product([registers[index] for index in accumulators], np.block([[a0, a2], [a1, a3]]) @ right.T)
        for index, values in zip(accumulators, sums, strict=True):
            registers[index] = values
    return registers[:result_count]


def _emulate_load(addresses, byte_count):
    assert not (addresses % byte_count).any()
    loaded = b"".join(ctypes.string_at(int(address), byte_count).ljust(4, b"\0") for address in addresses)
    return list(np.frombuffer(loaded, np.uint32).reshape(len(addresses), -1).T.copy())


def _emulate_prefetch(address, byte_count):
    assert address % 16 == 0 and byte_count % 16 == 0 and byte_count > 0


def _declare_shared():
    _SHARED_WORDS[:] = 0xFFFFFFFF  # NaN
    return [np.zeros(1, np.uint32)]


def _store_shared(address, *floats):
    assert not (address % 16).any()
    _SHARED_WORDS[address[:, None] // 4 + np.arange(4)] = np.stack(floats, 1)


class EmulatedBarrier:
    """The interpreter runs all threads in lockstep, so a wait that does not return at once would be a deadlock."""

    def __init__(self):
        self.phase = 0
        self.pending_bytes = 0

    def add_pending_bytes(self, byte_count):
        self.pending_bytes += byte_count
        self.phase += self.pending_bytes == 0


def _init_barrier(address, arrival_count):
    assert address % 8 == 0 and arrival_count > 0
    _BARRIERS[address.item()] = EmulatedBarrier()


def _wait_for_barrier(address, parity):
    assert _BARRIERS[address.item()].phase % 2 != parity


def _copy_to_shared(destination, source, byte_count, barrier):
    assert destination % 16 == 0 and source % 16 == 0 and byte_count % 16 == 0
    data = np.frombuffer(ctypes.string_at(source.item(), byte_count.item()), np.uint8)
    _SHARED_BYTES[destination.item() :][: len(data)] = data
    _BARRIERS[barrier.item()].add_pending_bytes(-len(data))


_INSTRUCTIONS = {
    ".shared .align 16": _declare_shared,
    "%dynamic_smem_size": lambda: [np.full(1, len(_SHARED_BYTES) - 16, np.uint32)],
    "st.shared.v4.f32": _store_shared,
    "ld.shared.f32": lambda address: [_SHARED_WORDS[address // 4]],
    "ld.global.v4": lambda address: _emulate_load(address, 16),
    "evict_first.v4": lambda address: _emulate_load(address, 16),
    "evict_first.v2": lambda address: _emulate_load(address, 8),
    "evict_first.b32": lambda address: _emulate_load(address, 4),
    "evict_first.u16": lambda address: _emulate_load(address, 2),
    "lop3.b32 $0, $1, $2, $3, 0xEA": lambda a, b, c: [a & b | c],
    "prmt.b32 $0, $1, $2, $3": _emulate_prmt,
    "cvt.rn.bf16x2.f32 $0, $2, $1": lambda low, high: [_pack_bf16x2(low.view(np.float32), high.view(np.float32))],
    "cvt.rn.f16x2.f32 $0, $2, $1": lambda low, high: [_pack_fp16x2(low.view(np.float32), high.view(np.float32))],
    "fma.rn.bf16x2 $0, $1, $2, $3": _make_fma(_unpack_bf16x2, _pack_bf16x2),
    "fma.rn.f16x2 $0, $1, $2, $3": _make_fma(_unpack_fp16x2, _pack_fp16x2),
    "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32": _emulate_mma,
    "cp.async.bulk.prefetch": _emulate_prefetch,
    "prefetch.global.L2": lambda address: None,
    "griddepcontrol": lambda: None,
    "mbarrier.init": _init_barrier,
    "mbarrier.arrive.shared": lambda address: _BARRIERS[address.item()].add_pending_bytes(0),
    "mbarrier.arrive.expect_tx": lambda address, count: _BARRIERS[address.item()].add_pending_bytes(count.item()),
    "mbarrier.try_wait.parity": _wait_for_barrier,
    "cp.async.bulk.shared": _copy_to_shared,
}


def inline_asm_elementwise(asm, constraints, args, dtype, is_pure, pack):
    dtypes = [dtype] if isinstance(dtype, tl.dtype) else list(dtype)
    args = [arg if isinstance(arg, tl.tensor) else tl.full([], arg, tl.int32) for arg in args]
    values = np.broadcast_arrays(*(arg.handle.data for arg in args))
    words = [value.view(np.uint32) if value.itemsize == 4 else value for value in values]
    if "wgmma" in asm:
        results = _emulate_wgmma(asm, words, len(dtypes))
    else:
        (instruction,) = (function for text, function in _INSTRUCTIONS.items() if text in asm)
        results = instruction(*words) or [np.zeros(1, np.uint32)]
    shape = max((list(arg.shape) for arg in args), key=len, default=[])
    tensors = tuple(
        tl.tensor(
            TensorHandle(result.view(np.float32 if result_type.is_fp32() else np.int32), result_type),
            tl.block_type(result_type, shape) if shape else result_type,
        )
        for result, result_type in zip(results, dtypes, strict=True)
    )
    return tensors[0] if isinstance(dtype, tl.dtype) else tensors
