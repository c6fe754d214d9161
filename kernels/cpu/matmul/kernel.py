"""Runs a group of matmuls on all threads: activation quantization, scheduling of tiles, and epilogues."""

from collections.abc import Callable
from typing import Any

from hf_lowbit.formats import HADAMARD_SIZE, TILE
from hf_lowbit.kernels.cpu.structs import FP32, get_struct_format

from ..compiler.lowering import inline, subroutine
from ..compiler.scalar_intrinsics import (
    call_address,
    make_stack_allocator,
    make_struct_loader,
    max_int,
    min_int,
    prefetch,
    read_f32,
    read_i64,
)
from ..compiler.vector_intrinsics import (
    broadcast_ints,
    exp,
    fma,
    get_item_size,
    load,
    load_as,
    load_ints,
    reduce_max,
    store_as,
)
from ..parallel.synchronization import (
    claim_next_task,
    get_thread_count,
    get_thread_index,
    get_thread_range,
    set_idle_prefetch,
    wait_at_barrier,
)
from .activation_quantization import quantize_activations
from .arguments import (
    ADD,
    GATE_GELU,
    GATE_SILU,
    MULTIPLY_PANEL,
    PREFETCH_DISTANCE,
    STORE,
    UNPACK_PANEL,
    MatmulArguments,
    MatmulGroupArguments,
    WeightDescriptor,
)

_load_group = make_struct_loader(MatmulGroupArguments)
_load_matmul = make_struct_loader(MatmulArguments)
_load_descriptor = make_struct_loader(WeightDescriptor)
_GROUP_BYTES = get_struct_format(MatmulGroupArguments).size
_MATMUL_BYTES = get_struct_format(MatmulArguments).size
_MIN_PANEL_TOKENS = 24  # from this many tokens, unpacking the weights into a panel is faster
_MAX_PRIVATE_TOKENS = 3  # up to this many, each thread quantizes every token, which is faster than a barrier
_MIN_TASK_BYTES = 1 << 15  # of weights in a dynamically scheduled task
_MAX_IDLE_PREFETCH_BYTES = 1 << 18  # for a thread that waits at a barrier
_allocate_accumulators = make_stack_allocator(64 * 16)


@inline
def _get_output_row(matmul: MatmulArguments, token: int) -> int:
    return read_i64(matmul.token_indices + 8 * token) if matmul.token_indices else token


@inline
def _store_output(epilogue: int, dtype: int, out: int, lane_count: int, y: Any) -> None:
    if epilogue != STORE:
        previous = load_as(dtype, out, lane_count)
        if epilogue == ADD:
            y += previous
        else:  # SiLU and tanh GELU are both g * sigmoid(f(g))
            exponent = (
                previous * fma(previous * previous, -0.0713548163, -1.5957691216)
                if epilogue == GATE_GELU
                else 0.0 - previous
            )
            y *= previous / (1.0 + exp(exponent))
    store_as(dtype, out, lane_count, y)


@inline
def _finish_tile(
    matmul: MatmulArguments,
    descriptor: WeightDescriptor,
    x: int,
    first_token: int,
    token_count: int,
    tile: int,
    accumulators: int,
    token_stride: int,
) -> None:
    """Scale one tile's `accumulators`, add the bias, and store the outputs of `token_count` tokens."""
    lane_count = descriptor.row_count - TILE * tile
    offset = TILE * tile * get_item_size(matmul.out_dtype)
    row_scale = load(matmul.weight + descriptor.tiles_offset + tile * descriptor.tile_bytes)
    for token in range(first_token, first_token + token_count):
        y = (
            load(accumulators + (token - first_token) * token_stride)
            * row_scale
            * read_f32(x + token * descriptor.activation_bytes)
        )
        if matmul.bias:
            y += load_as(matmul.bias_dtype, matmul.bias + TILE * tile * get_item_size(matmul.bias_dtype), lane_count)
        _store_output(
            matmul.epilogue,
            matmul.out_dtype,
            matmul.out + _get_output_row(matmul, token) * matmul.out_stride + offset,
            lane_count,
            y,
        )


@subroutine
def _multiply_panel_fp32(matmul_address: int, x: int, tile: int, panel: int, token_count: int) -> None:
    """Multiply by a full panel, for consecutive fp32 outputs and no bias. Avoids the branches of `_finish_tile`."""
    matmul = _load_matmul(matmul_address)
    accumulators = _allocate_accumulators()
    descriptor = _load_descriptor(matmul.descriptor)
    out = matmul.out + 4 * TILE * tile
    scales = matmul.weight + descriptor.tiles_offset + tile * descriptor.tile_bytes
    for first_token in range(0, token_count, descriptor.panel_tokens):
        # The outputs may be in another core's cache, or only in memory.
        for token in range(first_token, first_token + descriptor.panel_tokens):
            prefetch(out + token * matmul.out_stride)
            prefetch(out + token * matmul.out_stride + 4 * TILE * (descriptor.panel_tiles - 1))
        call_address(
            descriptor.kernel,
            MULTIPLY_PANEL,
            matmul.descriptor,
            panel,
            x + first_token * descriptor.activation_bytes,
            accumulators,
        )
        for panel_tile in range(descriptor.panel_tiles):
            row_scale = load(scales + panel_tile * descriptor.tile_bytes)
            for token in range(descriptor.panel_tokens):
                y = (
                    load(accumulators + 64 * (token * descriptor.panel_tiles + panel_tile))
                    * row_scale
                    * read_f32(x + (first_token + token) * descriptor.activation_bytes)
                )
                _store_output(
                    matmul.epilogue,
                    FP32,
                    out + (first_token + token) * matmul.out_stride + 4 * TILE * panel_tile,
                    TILE,
                    y,
                )


@subroutine
def _multiply_tiles(matmul_address: int, x: int, start: int, stop: int, panel: int) -> None:
    """Compute tiles `start` to `stop` of one matmul, whose quantized activations are at `x`."""
    matmul = _load_matmul(matmul_address)
    accumulators = _allocate_accumulators()
    descriptor = _load_descriptor(matmul.descriptor)
    tiles_address = matmul.weight + descriptor.tiles_offset
    panel_token_count = (
        matmul.token_count - matmul.token_count % descriptor.panel_tokens
        if matmul.token_count >= _MIN_PANEL_TOKENS
        else 0
    )
    is_dense_fp32 = (
        panel_token_count > 0 and matmul.out_dtype == FP32 and matmul.token_indices == 0 and matmul.bias == 0
    )
    for offset in range(0, PREFETCH_DISTANCE if start < stop else 0, 64):
        prefetch(tiles_address + start * descriptor.tile_bytes + offset)
    while start < stop:
        tile_count = min_int(descriptor.panel_tiles, stop - start)
        for panel_tile in range(tile_count if panel_token_count else 0):
            call_address(
                descriptor.kernel,
                UNPACK_PANEL,
                matmul.descriptor,
                tiles_address + (start + panel_tile) * descriptor.tile_bytes,
                0,
                panel + panel_tile * descriptor.panel_tile_bytes,
            )
        first_token = 0
        if (
            is_dense_fp32
            and tile_count == descriptor.panel_tiles
            and TILE * (start + tile_count) <= descriptor.row_count
        ):
            _multiply_panel_fp32(matmul_address, x, start, panel, panel_token_count)
            first_token = panel_token_count
        while first_token < matmul.token_count:
            token_count = (
                descriptor.panel_tokens
                if first_token < panel_token_count
                else min_int(matmul.token_count - first_token, descriptor.max_direct_tokens)
            )
            if first_token < panel_token_count:
                # The outputs may be in another core's cache, or only in memory.
                for token in range(first_token, first_token + token_count):
                    for tile_index in range(start, start + tile_count):
                        prefetch(
                            matmul.out
                            + _get_output_row(matmul, token) * matmul.out_stride
                            + TILE * tile_index * get_item_size(matmul.out_dtype)
                        )
                call_address(
                    descriptor.kernel,
                    MULTIPLY_PANEL,
                    matmul.descriptor,
                    panel,
                    x + first_token * descriptor.activation_bytes,
                    accumulators,
                )
            else:
                operation = token_count if token_count <= 2 else 4 if token_count <= 4 else 8
                for panel_tile in range(tile_count):
                    tile = tiles_address + (start + panel_tile) * descriptor.tile_bytes
                    call_address(
                        descriptor.kernel,
                        operation,
                        matmul.descriptor,
                        tile,
                        x + first_token * descriptor.activation_bytes,
                        accumulators + 512 * panel_tile,
                    )
            token_stride = 64 * descriptor.panel_tiles if first_token < panel_token_count else 64
            tile_stride = 64 if first_token < panel_token_count else 512
            for panel_tile in range(tile_count):
                _finish_tile(
                    matmul,
                    descriptor,
                    x,
                    first_token,
                    token_count,
                    start + panel_tile,
                    accumulators + panel_tile * tile_stride,
                    token_stride,
                )
            first_token += token_count
        start += tile_count


@inline
def _multiply_range(matmul_address: int, x: int, gate_x: int, tile_range: tuple[int, int], panel: int) -> None:
    if _load_matmul(matmul_address).epilogue >= GATE_SILU:
        _multiply_tiles(matmul_address - _MATMUL_BYTES, gate_x, tile_range[0], tile_range[1], panel)
    _multiply_tiles(matmul_address, x, tile_range[0], tile_range[1], panel)


@subroutine
def _shares_activations(matmuls: int, index: int) -> bool:
    """Return whether matmul `index` can reuse the quantized activations of the previous one."""
    if index == 0:
        return False
    matmul = _load_matmul(matmuls, index)
    previous = _load_matmul(matmuls, index - 1)
    descriptor = _load_descriptor(matmul.descriptor)
    if (
        descriptor.activation_key != _load_descriptor(previous.descriptor).activation_key
        or matmul.token_indices != previous.token_indices
        or matmul.token_count != previous.token_count
    ):
        return False
    differences = broadcast_ints(0)
    for offset in range(0, descriptor.transform_bytes, 64):
        differences |= load_ints(matmul.weight + offset) ^ load_ints(previous.weight + offset)
    return reduce_max((differences | differences >> 16) & 0xFFFF) == 0


@inline
def _count_tiles(descriptor: WeightDescriptor) -> int:
    return (descriptor.row_count + TILE - 1) // TILE


@inline
def _get_task_tile_count(descriptor: WeightDescriptor, worker: int) -> int:
    return 1 + max_int(
        _MIN_TASK_BYTES // descriptor.tile_bytes, _count_tiles(descriptor) // (32 * get_thread_count(worker))
    )


@inline
def _get_static_tile_count(descriptor: WeightDescriptor, worker: int) -> int:
    """Return how many tiles are divided equally among the threads when decoding. The rest are claimed dynamically."""
    tile_count = _count_tiles(descriptor)
    thread_count = get_thread_count(worker)
    return (
        tile_count - tile_count // 4
        if thread_count > 1 and tile_count >= 6 * _get_task_tile_count(descriptor, worker) * thread_count
        else tile_count
    )


@inline
def _prefetch_weights(matmul_address: int, worker: int) -> None:
    """Start prefetching the weights that this thread reads first in the matmul at `matmul_address`."""
    matmul = _load_matmul(matmul_address)
    descriptor = _load_descriptor(matmul.descriptor)
    first_tile, stop_tile = get_thread_range(worker, _get_static_tile_count(descriptor, worker))
    start = matmul.weight + descriptor.tiles_offset + first_tile * descriptor.tile_bytes
    set_idle_prefetch(
        worker,
        start + PREFETCH_DISTANCE,
        start + min_int(_MAX_IDLE_PREFETCH_BYTES, (stop_tile - first_tile) * descriptor.tile_bytes),
    )
    for offset in range(0, min_int(descriptor.transform_bytes, 2048), 64):
        prefetch(matmul.weight + offset)
    for offset in range(0, PREFETCH_DISTANCE, 64):
        prefetch(start + offset)


def make_matmul_kernel() -> Callable[..., None]:
    def run_matmul_group(arguments: int, worker: int) -> None:
        group = _load_group(arguments)
        matmuls = group.matmuls if group.matmuls else arguments + _GROUP_BYTES
        thread_scratch = group.scratch + get_thread_index(worker) * group.thread_bytes

        total_tokens = 0
        row_floats = 0
        for index in range(group.matmul_count):
            matmul = _load_matmul(matmuls, index)
            descriptor = _load_descriptor(matmul.descriptor)
            total_tokens += matmul.token_count
            row_floats = max_int(row_floats, descriptor.column_count + HADAMARD_SIZE * descriptor.group_count)
        panel = thread_scratch + (4 * row_floats + 8 * HADAMARD_SIZE & -64)
        is_private = total_tokens <= _MAX_PRIVATE_TOKENS
        activations = panel if is_private else group.scratch + group.thread_count * group.thread_bytes

        x = activations
        owner_thread = 0
        shared_mask = 0  # bit i is set if matmul i reuses the previous matmul's activations
        for index in range(group.matmul_count):
            if index < 63 and _shares_activations(matmuls, index):
                shared_mask |= 1 << index
                continue
            matmul = _load_matmul(matmuls, index)
            descriptor = _load_descriptor(matmul.descriptor)
            if is_private:
                start = 0
                stop = matmul.token_count
            elif matmul.token_count == 1:
                owner_thread = (owner_thread + 1) % get_thread_count(worker)
                start = 0
                stop = int(owner_thread == get_thread_index(worker))
            else:
                start, stop = get_thread_range(worker, matmul.token_count)
            for token in range(start, stop):
                if token + 1 < stop:  # other cores wrote the next token
                    next_input = group.x + _get_output_row(matmul, token + 1) // group.fanout * group.x_stride
                    for address in range(
                        next_input,
                        next_input + min_int(4096, descriptor.column_count * get_item_size(group.x_dtype)),
                        64,
                    ):
                        prefetch(address)
                quantize_activations(
                    group,
                    descriptor,
                    matmul.weight,
                    group.x + _get_output_row(matmul, token) // group.fanout * group.x_stride,
                    thread_scratch,
                    x + token * descriptor.activation_bytes,
                )
            x += matmul.token_count * descriptor.activation_bytes
        if not is_private:
            wait_at_barrier(worker)

        # A gated matmul reads the previous one's output, so one thread computes the same tiles of both.
        x = activations
        next_x = activations
        gate_x = activations
        for index in range(group.matmul_count):
            matmul = _load_matmul(matmuls, index)
            matmul_address = matmuls + index * _MATMUL_BYTES
            descriptor = _load_descriptor(matmul.descriptor)
            if index >= 63 or not shared_mask >> index & 1:
                x = next_x
                next_x += matmul.token_count * descriptor.activation_bytes
            if index + 1 < group.matmul_count and _load_matmul(matmuls, index + 1).epilogue >= GATE_SILU:
                gate_x = x
                continue
            # In decoding, each thread reads one contiguous range of weights. The last tiles of a large weight, and
            # all tiles in prefill, are scheduled dynamically, because cores differ in speed.
            tile_count = _count_tiles(descriptor)
            thread_count = get_thread_count(worker)
            if matmul.token_count >= _MIN_PANEL_TOKENS:
                static_tile_count = 0
                task_tile_count = descriptor.panel_tiles * (2 if tile_count > 32 * thread_count else 1)
            else:
                static_tile_count = _get_static_tile_count(descriptor, worker)
                task_tile_count = _get_task_tile_count(descriptor, worker)
            _multiply_range(matmul_address, x, gate_x, get_thread_range(worker, static_tile_count), panel)
            for start in range(static_tile_count, tile_count, task_tile_count):
                if claim_next_task(worker):
                    _multiply_range(
                        matmul_address, x, gate_x, (start, min_int(tile_count, start + task_tile_count)), panel
                    )
        if group.next_matmul:
            _prefetch_weights(group.next_matmul, worker)

    return run_matmul_group
