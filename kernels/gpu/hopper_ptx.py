"""Inline PTX for Hopper's bulk copies, their barriers (`mbarrier`) and warpgroup matmuls (`wgmma`)."""

import triton
import triton.language as tl


@triton.jit
def _emit_statement(code: tl.constexpr, constraints: tl.constexpr, operands):
    """Emit `code`, whose operands start at $1. It may use the predicates `first_thread`, `first_lane` and `ready`."""
    declarations: tl.constexpr = (
        "{.reg .pred first_thread, first_lane, ready; .reg .b32 thread; mov.b32 thread, %tid.x; "
        "setp.eq.s32 first_thread, thread, 0; and.b32 thread, thread, 31; setp.eq.s32 first_lane, thread, 0; "
    )
    tl.inline_asm_elementwise(
        declarations + code + "} // $0", "=r," + constraints, operands, tl.int32, is_pure=False, pack=1
    )


@triton.jit
def init_barrier(barrier, arrival_count):
    """The program must synchronize between this and the first use of `barrier`, 8 bytes of shared memory."""
    code: tl.constexpr = "@first_thread mbarrier.init.shared::cta.b64 [$1], $2; fence.proxy.async.shared::cta;"
    _emit_statement(code, "r,r", [barrier, arrival_count])


@triton.jit
def arrive_at_barrier(barrier):
    """Count one arrival for each warp."""
    _emit_statement("@first_lane mbarrier.arrive.shared::cta.b64 _, [$1];", "r", [barrier])


@triton.jit
def expect_bytes(barrier, byte_count):
    """Count one arrival, and make the phase wait for `byte_count` bytes of bulk copies."""
    _emit_statement(
        "@first_thread mbarrier.arrive.expect_tx.shared::cta.b64 _, [$1], $2;", "r,r", [barrier, byte_count]
    )


@triton.jit
def wait_for_barrier(barrier, parity):
    """Wait until the phase with this `parity` has completed. On a new barrier, a wait for parity 1 returns at once."""
    code: tl.constexpr = "retry: mbarrier.try_wait.parity.shared::cta.b64 ready, [$1], $2; @!ready bra.uni retry;"
    _emit_statement(code, "r,r", [barrier, parity])


@triton.jit
def copy_to_shared(destination, source, byte_count, barrier):
    """Start a bulk copy that reports to `barrier`. The addresses and `byte_count` must be multiples of 16."""
    code: tl.constexpr = (
        "@first_thread cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [$1], [$2], $3, [$4];"
    )
    _emit_statement(code, "r,l,r,r", [destination, source, byte_count, barrier])


@triton.constexpr_function
def _format_wgmma(is_int8, token_count, accumulator_count, fragment_count):
    """Return the PTX of `accumulate_wgmma`. Its operands are the results, the accumulators, `left` and `address`."""

    def format_registers(first, count):
        return "{" + ", ".join(f"${index}" for index in range(first, first + count)) + "}"

    opcode = f"wgmma.mma_async.sync.aligned.m64n{token_count}" + ("k32.s32.s8.s8" if is_int8 else "k16.f32.bf16.bf16")
    options = "1" if is_int8 else "1, 1, 1, 0"
    group_size = token_count // 2
    group_count = accumulator_count // group_size
    # A descriptor has the address / 16 in its low word. Its high word selects 1,024 bytes per 8 tokens and the swizzle.
    lines = [
        "{.reg .b32 base, low; .reg .b64 descriptor;",
        f"shr.u32 base, ${2 * accumulator_count + fragment_count}, 4;",
    ]
    lines.append("and.b32 base, base, 0x3FFF; wgmma.fence.sync.aligned;")
    for index in range(fragment_count // 4):
        k, group = divmod(index, group_count)
        offset = k // 4 * token_count * 128 + k % 4 * 32
        lines.append(f"add.s32 low, base, {0x10000 + offset // 16}; mov.b64 descriptor, {{low, 0x40000040}};")
        left = format_registers(2 * accumulator_count + 4 * index, 4)
        lines.append(f"{opcode} {format_registers(group * group_size, group_size)}, {left}, descriptor, {options};")
    return "\n".join([*lines, "wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;}"])


@triton.constexpr_function
def _format_wgmma_constraints(is_int8, accumulator_count, fragment_count):
    results = ["=r" if is_int8 else "=f"] * accumulator_count
    return ",".join([*results, *map(str, range(accumulator_count)), *"r" * (fragment_count + 1)])


@triton.jit
def accumulate_wgmma(accumulators, left, address, TOKEN_COUNT: tl.constexpr):
    """Return `accumulators + left @ right` for each warpgroup, once it is complete. Tensors are per-thread.

    `accumulators` is [row groups, TOKEN_COUNT / 2] registers, for 64 rows per group: int32 for int8 operands, or fp32
    for bfloat16. `left` is [32-byte slices of a row, row groups, 4] registers. `right` is in shared memory at
    `address`, a multiple of 1,024, as [128-byte segments, TOKEN_COUNT, 128 bytes] with the 128-byte swizzle.
    """
    is_int8: tl.constexpr = accumulators[0].dtype == tl.int32
    return tl.inline_asm_elementwise(
        _format_wgmma(is_int8, TOKEN_COUNT, len(accumulators), len(left)),
        _format_wgmma_constraints(is_int8, len(accumulators), len(left)),
        accumulators + left + (address,),
        [accumulator.dtype for accumulator in accumulators], is_pure=False, pack=1,
    )  # fmt: skip
