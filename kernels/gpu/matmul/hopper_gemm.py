"""Matmul for a batch of tokens on Hopper, with `wgmma`, in int8 or bfloat16.

With `tl.dot`, all of a program's warps unpack and then all multiply, so the tensor cores idle during the unpacking.
This kernel is written per thread, and its warpgroups never wait for each other within a step: one unpacks weights in
registers while another multiplies. Bulk copies bring the inputs into a ring of stages in shared memory.
Thread `4 * group + t` of a warp has the LANES rows from `LANES * group`, and chunk t of a step.
"""

import torch
import triton
import triton.language as tl

from .. import hopper_ptx, ptx
from ..launch import launch_kernel
from .activation_quantization import prepare_input
from .epilogue import add_bias_and_residual
from .hopper_tiling import HopperTiling, select_tiling
from .input_transform import STEP_COLUMNS, count_padded_columns, count_steps
from .problem import MatmulProblem, locate_row_block, select_item
from .split_k import allocate_partial_sums, reduce_splits
from .unpack import get_operand_scale, load_octet, load_row_scales, unpack_bf16_pairs, unpack_int8_quads

_GROUP_BLOCKS = 8  # token blocks that run together, so that they read a weight from memory once


@triton.jit
def _load_weights(weight, tile, lane, chunk, LANES: tl.constexpr, SPEC: tl.constexpr):
    """Return [row][octet]. A chunk past the end repeats the last one."""
    chunk = tl.minimum(chunk, SPEC.stored_columns // 32 - 1)
    octets = ()  # type: tuple
    for row in tl.static_range(LANES):
        octets += ([load_octet(weight, (tile, lane, row, LANES), chunk, index, SPEC) for index in (0, 1, 2, 3)],)
    return octets


@triton.jit
def _prefetch_weights(weight, tile, thread, step, LANES: tl.constexpr, SPEC: tl.constexpr):
    """Prefetch the codes and scales of `step` into the L2 cache. `64 / LANES` threads share a tile."""
    tile_address = weight + SPEC.tiles_offset + tile.to(tl.int64) * SPEC.tile_bytes
    step_bytes: tl.constexpr = 2 * STEP_COLUMNS * SPEC.bits
    for first_byte in tl.static_range(0, step_bytes, 2048 // LANES):
        offset = SPEC.codes_offset + step * step_bytes + first_byte + thread % (64 // LANES) * 32
        ptx.prefetch_l2_sector(tile_address + tl.minimum(offset, SPEC.tile_bytes - 1))
    if SPEC.scale_type == "int8" and SPEC.block_size == 32:
        offset = SPEC.scales_offset + tl.minimum(step * 64 + thread % 2 * 32, SPEC.stored_columns // 2)
        ptx.prefetch_l2_sector(tile_address + offset)


@triton.jit
def _unpack_fragments(octets, dtype: tl.constexpr, SPEC: tl.constexpr):
    """Return the `left` operand of `accumulate_wgmma`."""
    fragments = ()  # type: tuple
    for index in tl.static_range(4):
        rows = ()  # type: tuple
        for row in tl.static_range(len(octets)):
            if dtype == tl.int8:
                rows += (unpack_int8_quads(octets[row][index], index, row, SPEC),)
            else:
                rows += (unpack_bf16_pairs(octets[row][index], index, row, SPEC),)
        for word in tl.static_range(0, len(rows[0]), 2):
            for row in tl.static_range(0, len(rows), 2):
                fragments += (rows[row][word], rows[row + 1][word], rows[row][word + 1], rows[row + 1][word + 1])
    return fragments


@triton.jit
def _copy_step(ring, source, step, index, token_count, valid_tokens, BLOCK_M: tl.constexpr, STAGES: tl.constexpr):
    """Start the copy of the inputs of `step`, the program's step number `index`, to its stage."""
    stages, full_barriers = ring
    segment_count: tl.constexpr = source.dtype.element_ty.primitive_bitwidth // 8
    barrier = full_barriers + index % STAGES * 8
    hopper_ptx.expect_bytes(barrier, segment_count * valid_tokens * 128)
    for segment in tl.static_range(segment_count):
        destination = stages + (index % STAGES * segment_count + segment) * (BLOCK_M * 128)
        offset = (step * segment_count + segment).to(tl.int64) * token_count * (128 // segment_count)
        hopper_ptx.copy_to_shared(destination, source + offset, valid_tokens * 128, barrier)


@triton.jit
def _join_rows(values):
    """Return per-thread `values` for 2 or 4 consecutive rows as [threads, rows]."""
    if len(values) == 2:
        joined = tl.join(values[0], values[1])
    else:
        joined = tl.reshape(tl.join(tl.join(values[0], values[2]), tl.join(values[1], values[3])), (values[0].numel, 4))
    return joined


@triton.jit(do_not_specialize=["token_count", "steps_per_split", "prefetch_steps"])
def hopper_gemm_kernel(
    inputs, token_scales, source_indices, token_count, weights, row_counts, outputs, biases, residual, partial_sums,
    steps_per_split, prefetch_steps,
    SPEC: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, LANES: tl.constexpr, STAGES: tl.constexpr,
    LOAD_DEPTH: tl.constexpr, USE_PDL: tl.constexpr,
):  # fmt: skip
    """A program multiplies BLOCK_N weight rows by BLOCK_M tokens, over `steps_per_split` steps."""
    dtype: tl.constexpr = inputs.dtype.element_ty
    warp_count: tl.constexpr = BLOCK_N // (8 * LANES)
    stage_bytes: tl.constexpr = BLOCK_M * STEP_COLUMNS * dtype.primitive_bitwidth // 8
    group_count = tl.cdiv(token_count, BLOCK_M * tl.num_programs(0))
    split = tl.program_id(2) // group_count
    first_token = (tl.program_id(2) % group_count * tl.num_programs(0) + tl.program_id(0)) * BLOCK_M
    if first_token >= token_count:
        return
    weight_index, first_row = locate_row_block(tl.program_id(1), row_counts, BLOCK_N)
    weight = select_item(weights, weight_index)
    row_count = select_item(row_counts, weight_index)
    first_step = split * steps_per_split
    step_count = tl.minimum(steps_per_split, count_padded_columns(SPEC) // STEP_COLUMNS - first_step)
    thread = tl.arange(0, 32 * warp_count)
    block_row = thread // 4 * LANES
    tile = tl.minimum((first_row + block_row) // 16, (row_count - 1) // 16)
    lane = block_row % 16
    for index in range(tl.minimum(prefetch_steps, step_count)):
        _prefetch_weights(weight, tile, thread, first_step + index, LANES, SPEC)

    stages = ptx.get_reserved_shared(STAGES * (stage_bytes + 16))
    full_barriers = stages + STAGES * stage_bytes
    empty_barriers = full_barriers + STAGES * 8
    for stage in tl.static_range(STAGES):
        hopper_ptx.init_barrier(full_barriers + stage * 8, 1)
        hopper_ptx.init_barrier(empty_barriers + stage * 8, warp_count)
    tl.debug_barrier()
    tile += ptx.wait_for_grid_dependency(USE_PDL)

    first_chunk = first_step * 4 + thread % 4
    loaded_steps = ()  # type: tuple
    for i in tl.static_range(LOAD_DEPTH):
        loaded_steps += (_load_weights(weight, tile, lane, first_chunk + i * 4, LANES, SPEC),)
    source_index = weight_index
    if source_indices is not None and len(weights) > 1:
        source_index = tl.load(source_indices + weight_index)
    first_input = source_index.to(tl.int64) * token_count
    segment_size: tl.constexpr = 1024 // dtype.primitive_bitwidth
    source = inputs + first_input * count_padded_columns(SPEC) + first_token.to(tl.int64) * segment_size
    valid_tokens = tl.minimum(BLOCK_M, token_count - first_token)
    ring = (stages, full_barriers)
    for index in range(tl.minimum(STAGES - 1, step_count)):
        _copy_step(ring, source, first_step + index, index, token_count, valid_tokens, BLOCK_M, STAGES)
    accumulators = ()  # type: tuple
    for _ in tl.static_range(BLOCK_M * LANES // 4):
        accumulators += (tl.zeros(thread.shape, tl.int32 if dtype == tl.int8 else tl.float32),)
    for first_index in range(0, step_count, LOAD_DEPTH):
        next_steps = ()  # type: tuple
        for i in tl.static_range(LOAD_DEPTH):
            index = first_index + i
            fragments = _unpack_fragments(loaded_steps[i], dtype, SPEC)
            next_steps += (_load_weights(weight, tile, lane, first_chunk + (index + LOAD_DEPTH) * 4, LANES, SPEC),)
            if prefetch_steps > 0 and index + prefetch_steps < step_count:
                _prefetch_weights(weight, tile, thread, first_step + index + prefetch_steps, LANES, SPEC)
            if i == 0 or index < step_count:
                hopper_ptx.wait_for_barrier(full_barriers + index % STAGES * 8, index // STAGES % 2)
                stage_address = stages + index % STAGES * stage_bytes
                accumulators = hopper_ptx.accumulate_wgmma(accumulators, fragments, stage_address, BLOCK_M)
                hopper_ptx.arrive_at_barrier(empty_barriers + index % STAGES * 8)
            # Refill the stage of the previous step, so that another warpgroup may be one step behind.
            refill = index + STAGES - 1
            if refill < step_count:
                hopper_ptx.wait_for_barrier(empty_barriers + refill % STAGES * 8, (refill // STAGES + 1) % 2)
                _copy_step(ring, source, first_step + refill, refill, token_count, valid_tokens, BLOCK_M, STAGES)
        loaded_steps = next_steps

    # The epilogue: the accumulators are [row pair][eight tokens][row of the pair][token of the thread].
    row_scales = ()  # type: tuple
    for i in tl.static_range(LANES):
        row_scales += (load_row_scales(weight, (tile, lane, i, LANES), SPEC).to(tl.float32, bitcast=True),)
    row_scale = _join_rows(row_scales) * get_operand_scale(dtype, SPEC)
    row = first_row + block_row[:, None] + tl.arange(0, LANES)[None, :]
    if partial_sums is not None:
        row_stride = tl.num_programs(1) * BLOCK_N
        output = partial_sums + (split * token_count + first_token).to(tl.int64) * row_stride
        output += tl.program_id(1) * BLOCK_N - first_row
        row_mask = row >= 0
    else:
        row_stride = row_count
        output = select_item(outputs, weight_index) + first_token.to(tl.int64) * row_count
        row_mask = row < row_count
        if residual is not None:
            residual += first_token.to(tl.int64) * row_count
    # The compiler cannot move a load before a store that may alias it, so each batch of stores follows its loads.
    results = ()  # type: tuple
    for i in tl.static_range(BLOCK_M // 4):
        token = thread % 4 * 2 + (i // 2 * 8 + i % 2)
        sums = ()  # type: tuple
        for j in tl.static_range(LANES):
            sums += (accumulators[j // 2 * (BLOCK_M // 2) + i // 2 * 4 + j % 2 * 2 + i % 2],)
        y = _join_rows(sums).to(tl.float32) * row_scale
        if token_scales is not None:
            y *= tl.load(token_scales + first_input + first_token + token, token < valid_tokens, 0.0)[:, None]
        token_offset = (token * row_stride)[:, None]
        mask = row_mask & (token < valid_tokens)[:, None]
        if partial_sums is None:
            y = add_bias_and_residual(y, biases, residual, weight_index, token_offset, row, mask)
        results += ((output + (token_offset + row), y.to(output.dtype.element_ty), mask),)
        if len(results) == 16 or i == BLOCK_M // 4 - 1:
            for j in tl.static_range(len(results)):
                tl.store(results[j][0], results[j][1], results[j][2])
            results = ()


def supports_problem(problem: MatmulProblem) -> bool:
    return problem.gpu.is_hopper and problem.has_aligned_weights and problem.spec.bits <= 8


def launch_matmul(problem: MatmulProblem, dtype: torch.dtype, tiling: HopperTiling | None = None) -> None:
    """Multiply operands of `dtype`, and accumulate in int32 for int8 or in fp32 for bfloat16."""
    tiling = tiling or select_tiling(problem, dtype)
    token_count = len(problem.x)
    token_block_count = -(-token_count // tiling.block_tokens)
    group_count = -(-token_block_count // _GROUP_BLOCKS)
    step_count = count_steps(problem)
    steps_per_split = -(-step_count // tiling.split_count)
    split_count = -(-step_count // steps_per_split)
    partial_sums = allocate_partial_sums(problem, split_count, tiling.block_rows)
    launch_kernel(
        hopper_gemm_kernel,
        (-(-token_block_count // group_count), problem.count_row_blocks(tiling.block_rows), split_count * group_count),
        *prepare_input(problem, dtype, "swizzled"), token_count,
        problem.weights, problem.row_counts, problem.outputs, problem.biases, problem.residual,
        partial_sums, steps_per_split, tiling.prefetch_steps,
        SPEC=problem.spec, BLOCK_M=tiling.block_tokens, BLOCK_N=tiling.block_rows, LANES=tiling.lanes,
        STAGES=tiling.stage_count, LOAD_DEPTH=tiling.load_depth, USE_PDL=True,
        num_warps=tiling.block_rows // (8 * tiling.lanes), num_stages=1, max_registers=tiling.max_registers,
        reserved_bytes=tiling.stage_count * (tiling.block_tokens * STEP_COLUMNS.value * dtype.itemsize + 16),
    )  # fmt: skip
    if partial_sums is not None:
        reduce_splits(problem, partial_sums)
