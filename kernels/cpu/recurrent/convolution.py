"""The depthwise causal convolution, with one channel in each lane."""

from collections.abc import Callable

from numba import types

from hf_lowbit.kernels.cpu.structs import FP32

from ..compiler.llvm_builder import (
    F32,
    FLOATS,
    LANES,
    Builder,
    Value,
    emit_fma,
    emit_load,
    emit_shuffle,
    emit_store,
    make_vector_type,
)
from ..compiler.lowering import subroutine
from ..compiler.scalar_intrinsics import (
    define_intrinsic,
    make_stack_allocator,
    make_struct_loader,
    min_int,
    prefetch,
    zero_bytes,
)
from ..compiler.vector_intrinsics import Floats, exp, get_item_size, load, load_as, store, store_as
from ..parallel.synchronization import get_thread_range
from ..program.addressing import load_call_state, resolve_address
from .arguments import ConvolutionArguments

_load_arguments = make_struct_loader(ConvolutionArguments)


@subroutine
def _load_values(destination: int, source: int, dtype: int, first_index: int, count: int) -> None:
    """Convert `source[first_index:][:count]` to fp32."""
    for index in range(0, count, 16):
        address = source + (first_index + index) * get_item_size(dtype)
        prefetch(address + 2048)
        store(destination + 4 * index, load_as(dtype, address, count - index))


def make_convolution_kernel(kernel_size: int) -> Callable[..., None]:
    # A block of channels is converted to fp32 on the stack, where it stays in the L1 cache for all tokens.
    block_vectors = max(1, 64 // kernel_size)
    window_bytes = 64 * kernel_size  # of one vector of channels
    allocate_windows = make_stack_allocator(block_vectors * window_bytes)
    allocate_biases = make_stack_allocator(block_vectors * 64)
    element_count = LANES * kernel_size

    def define_transpose(column_count: int) -> Callable[..., None]:
        """Define the in-place transpose of `element_count` floats in rows of `column_count`."""
        order = [index for column in range(column_count) for index in range(column, element_count, column_count)]

        @define_intrinsic(types.void)
        def transpose_window(builder: Builder, address: Value) -> None:
            x = emit_load(builder, address, make_vector_type(F32, element_count))
            emit_store(builder, address, emit_shuffle(builder, x, x, order))

        return transpose_window

    deinterleave_taps = define_transpose(kernel_size)
    interleave_taps = define_transpose(LANES)

    @define_intrinsic(Floats)
    def advance_window(builder: Builder, window: Value, weights: Value, x: Value, result: Value) -> Value:
        """Shift `x` into `window`, and add the products of its taps and `weights` to `result`."""
        taps = [emit_load(builder, window, FLOATS, 64 * tap) for tap in range(1, kernel_size)]
        for tap, value in enumerate([*taps, x]):
            emit_store(builder, window, value, 64 * tap)
            result = emit_fma(builder, value, emit_load(builder, weights, FLOATS, 64 * tap), result)
        return result

    def convolve_rows(arguments_address: int, worker: int, call_address: int) -> None:
        arguments = _load_arguments(arguments_address)
        call = load_call_state(call_address)
        inputs = resolve_address(arguments.x, call, worker)
        weights = allocate_windows()
        windows = allocate_windows()
        biases = allocate_biases()
        zero_bytes(biases, block_vectors * 64)
        zero_bytes(weights, block_vectors * window_bytes)
        zero_bytes(windows, block_vectors * window_bytes)
        row_vectors = (arguments.channel_count + 15) >> 4
        task, stop = get_thread_range(worker, call.sequence_count * row_vectors)
        while task < stop:
            sequence = task // row_vectors
            first_vector = task - sequence * row_vectors
            vector_count = min_int(block_vectors, min_int(stop - task, row_vectors - first_vector))
            task += vector_count
            first_channel = 16 * first_vector
            channel_count = min_int(16 * vector_count, arguments.channel_count - first_channel)
            tap_count = channel_count * kernel_size
            state_index = ((call.first_sequence + sequence) * arguments.channel_count + first_channel) * kernel_size
            _load_values(weights, arguments.weight, arguments.weight_dtype, first_channel * kernel_size, tap_count)
            if arguments.bias:
                _load_values(biases, arguments.bias, arguments.bias_dtype, first_channel, channel_count)
            if arguments.state:
                _load_values(windows, arguments.state, arguments.state_dtype, state_index, tap_count)
            else:
                zero_bytes(windows, vector_count * window_bytes)
            for vector in range(vector_count):
                deinterleave_taps(weights + vector * window_bytes)
                deinterleave_taps(windows + vector * window_bytes)
            for row in range(sequence * call.token_count, (sequence + 1) * call.token_count):
                for vector in range(vector_count):
                    x = inputs + row * arguments.x_stride + 64 * (first_vector + vector)
                    out = arguments.out + row * arguments.out_stride + 64 * (first_vector + vector)
                    if call.token_count > 2:
                        prefetch(x + 2 * arguments.x_stride)
                        prefetch(out + 2 * arguments.out_stride)
                    offset = vector * window_bytes
                    result = advance_window(windows + offset, weights + offset, load(x), load(biases + 64 * vector))
                    if arguments.applies_silu:
                        result = result / (1.0 + exp(0.0 - result))
                    store_as(FP32, out, channel_count - 16 * vector, result)
            if arguments.state:
                for vector in range(vector_count):
                    interleave_taps(windows + vector * window_bytes)
                for index in range(0, tap_count, 16):
                    address = arguments.state + (state_index + index) * get_item_size(arguments.state_dtype)
                    store_as(arguments.state_dtype, address, tap_count - index, load(windows + 4 * index))

    return convolve_rows
