"""Inline PTX for the NVIDIA instructions that `triton.language` does not expose."""

import triton
import triton.language as tl


@triton.jit
def _emit_pure(code: tl.constexpr, constraints: tl.constexpr, operands):
    return tl.inline_asm_elementwise(code, constraints, operands, tl.int32, is_pure=True, pack=1)


@triton.jit
def mask_and_set(a, b, c):
    """`a & b | c`. The compiler would otherwise emit two instructions."""
    return _emit_pure("lop3.b32 $0, $1, $2, $3, 0xEA;", "=r,r,r,r", (a, b, c))


@triton.jit
def permute_bytes(low, high, selectors):
    return _emit_pure("prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", (low, high, selectors))


@triton.jit
def pack_bf16x2(low, high):
    """Round two floats to bfloat16, and pack them in one 32-bit word."""
    return _emit_pure("cvt.rn.bf16x2.f32 $0, $2, $1;", "=r,r,r", (low, high))


@triton.jit
def unpack_bf16x2(pair):
    """Return the two bfloat16 values of `pair` on a new last axis."""
    return tl.join(pair.to(tl.int16), (pair >> 16).to(tl.int16)).to(tl.bfloat16, bitcast=True)


@triton.jit
def fma_bf16x2(a, b, c):
    return _emit_pure("fma.rn.bf16x2 $0, $1, $2, $3;", "=r,r,r,r", (a, b, c))


@triton.jit
def pack_fp16x2(low, high):
    """Round two floats to fp16, and pack them in one 32-bit word."""
    return _emit_pure("cvt.rn.f16x2.f32 $0, $2, $1;", "=r,r,r", (low, high))


@triton.jit
def fma_fp16x2(a, b, c):
    return _emit_pure("fma.rn.f16x2 $0, $1, $2, $3;", "=r,r,r,r", (a, b, c))


@triton.jit
def mma_bf16(a, b, c):
    """A warp's `a @ b + c`, for `a` 16 x 16 and `b` 16 x 8. Each tensor must have one element per thread."""
    return tl.inline_asm_elementwise(
        "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
        "{$0, $1, $2, $3}, {$4, $5, $6, $7}, {$8, $9}, {$10, $11, $12, $13};",
        "=f,=f,=f,=f,r,r,r,r,r,r,f,f,f,f",
        a + b + c, (tl.float32, tl.float32, tl.float32, tl.float32), is_pure=False, pack=1,
    )  # fmt: skip


@triton.jit
def load_words(address, byte_count: tl.constexpr, is_constant: tl.constexpr):
    """Load 2, 4, 8 or 16 aligned bytes with one instruction. If `is_constant`, equal loads are merged."""
    opcode: tl.constexpr = "ld.global.L1::evict_first" if is_constant else "ld.global"
    if byte_count == 16:
        words = tl.inline_asm_elementwise(
            opcode + ".v4.b32 {$0, $1, $2, $3}, [$4];", "=r,=r,=r,=r,l",
            [address], (tl.int32, tl.int32, tl.int32, tl.int32), is_pure=is_constant, pack=1,
        )  # fmt: skip
    elif byte_count == 8:
        words = tl.inline_asm_elementwise(
            opcode + ".v2.b32 {$0, $1}, [$2];", "=r,=r,l", [address], (tl.int32, tl.int32), is_pure=is_constant, pack=1
        )
    else:
        code: tl.constexpr = opcode + (".b32 $0, [$1];" if byte_count == 4 else ".u16 $0, [$1];")
        words = (tl.inline_asm_elementwise(code, "=r,l", [address], tl.int32, is_pure=is_constant, pack=1),)
    return words


@triton.jit
def allocate_shared(byte_count: tl.constexpr):
    """Return the address of `byte_count` bytes of static shared memory. The limit is 48 KB."""
    code: tl.constexpr = f"{{.shared .align 16 .b8 buffer[{byte_count}]; mov.b32 $0, buffer;}}"
    return tl.inline_asm_elementwise(code, "=r", [], tl.int32, is_pure=False, pack=1)


@triton.jit
def get_reserved_shared(byte_count):
    """Return the address, a multiple of 1,024, of the `reserved_bytes` that `launch_kernel` was given.

    They are at the end of the dynamic shared memory, which follows the kernel's only static allocation.
    """
    size = tl.inline_asm_elementwise("mov.b32 $0, %dynamic_smem_size;", "=r", [], tl.int32, is_pure=True, pack=1)
    return (allocate_shared(16) + 16 + size - byte_count) & -1024


@triton.jit
def store_shared(address, a, b, c, d):
    code: tl.constexpr = "st.shared.v4.f32 [$1], {$2, $3, $4, $5}; // $0"
    tl.inline_asm_elementwise(code, "=r,r,f,f,f,f", [address, a, b, c, d], tl.int32, is_pure=False, pack=1)


@triton.jit
def load_shared(address):
    return tl.inline_asm_elementwise("ld.shared.f32 $0, [$1];", "=f,r", [address], tl.float32, is_pure=False, pack=1)


@triton.jit
def prefetch_l2(address, byte_count):
    """Prefetch into the L2 cache. `address` and `byte_count` must be multiples of 16. Requires Hopper."""
    tl.inline_asm_elementwise(
        "{.reg .pred p; .reg .b32 t; mov.b32 t, %tid.x; setp.eq.s32 p, t, 0; "
        "@p cp.async.bulk.prefetch.L2.global [$1], $2;} // $0",
        "=r,l,r", [address, byte_count], tl.int32, is_pure=False, pack=1,
    )  # fmt: skip


@triton.jit
def prefetch_l2_sector(address):
    """Prefetch the 32 bytes at each thread's `address` into the L2 cache."""
    tl.inline_asm_elementwise("prefetch.global.L2 [$1]; // $0", "=r,l", [address], tl.int32, is_pure=False, pack=1)


@triton.jit
def _emit_control(code: tl.constexpr):
    return tl.inline_asm_elementwise(code + " mov.b32 $0, 0;", "=r", [], tl.int32, is_pure=False, pack=1)


@triton.jit
def wait_for_grid_dependency(USE_PDL: tl.constexpr, launch_early: tl.constexpr = False):
    """With `USE_PDL` a kernel may start before its predecessor ends, and must call this before it reads or writes.

    The next kernel may launch once the wait ends, and prefetches its weights while this kernel runs. With
    `launch_early` it may launch before the wait. Returns 0, as a data dependency for loads that must follow the wait.
    """
    zero = 0
    if USE_PDL and launch_early:
        zero = _emit_control("griddepcontrol.launch_dependents; griddepcontrol.wait;")
    elif USE_PDL:
        zero = _emit_control("griddepcontrol.wait; griddepcontrol.launch_dependents;")
    return zero
