"""The matmul microkernel: a few tokens times one or two tiles of weights, accumulated in registers.

One emitter serves decoding, which reads packed codes, and prefill, which reads an unpacked panel. Both add the same
integers and scale them in the same order, so a token's result does not depend on its batch.
"""

import itertools
from collections.abc import Callable, Sequence

from llvmlite import ir
from numba import types

from hf_lowbit.formats import HADAMARD_SIZE

from ..compiler.llvm_builder import (
    BYTES,
    F32,
    FLOATS,
    I32,
    I64,
    LANES,
    Builder,
    Value,
    emit_broadcast,
    emit_fma,
    emit_load,
    emit_loop,
    emit_store,
    emit_transpose,
)
from ..compiler.lowering import target_isa
from ..compiler.scalar_intrinsics import define_intrinsic
from .arguments import ACTIVATION_HEADER_BYTES, BLOCK_INT8, FLOAT, MULTIPLY_PANEL, UNPACK_PANEL, MatmulSpecialization
from .unpack import PackedTile, PanelTile, count_span_vectors, load_descriptor_field

Tile = PackedTile | PanelTile


class _SpanAccumulator:
    """The dot products of one token with the rows of one tile, over one span."""

    def __init__(self, builder: Builder, spec: MatmulSpecialization, initial_value: Value, chain_count: int) -> None:
        self.builder = builder
        self.spec = spec
        self.isa = target_isa.get()
        # Independent sums hide the multiply latency.
        self.chains = [initial_value] + [initial_value.type(None)] * (chain_count - 1)
        self.int16_sum = None
        self.int16_term_count = 0

    def add_product(self, weights: Value, x: Value) -> None:
        builder = self.builder
        isa = self.isa
        max_code = self.spec.max_code
        if self.spec.activation_mode == FLOAT:
            self.chains.append(emit_fma(builder, weights, x, self.chains.pop(0)))
        elif isa.get_int16_sum_limit(max_code):
            self.int16_sum = isa.emit_int16_dot(builder, self.int16_sum, weights, x)
            self.int16_term_count += 1
            if self.int16_term_count == isa.get_int16_sum_limit(max_code):
                self._flush_int16_sum()
        else:
            self.chains.append(isa.emit_int8_dot(builder, self.chains.pop(0), weights, x, max_code))

    def _flush_int16_sum(self) -> None:
        if self.int16_sum is not None:
            self.chains[0] = self.isa.emit_widening_add(self.builder, self.chains[0], self.int16_sum)
        self.int16_sum = None
        self.int16_term_count = 0

    def get_result(self) -> Value:
        self._flush_int16_sum()
        total = self.chains[0]
        is_float = self.spec.activation_mode == FLOAT
        for chain in self.chains[1:]:
            total = (self.builder.fadd if is_float else self.builder.add)(total, chain)
        return total if is_float else self.builder.sitofp(total, FLOATS)


def _emit_multiply(
    builder: Builder,
    spec: MatmulSpecialization,
    descriptor: Value,
    tiles: Sequence[Tile],
    x: Value,
    token_count: int,
    out: Value,
) -> None:
    """Store [token_count][tiles] vectors at `out`, without the weight's row scales or the tokens' scales."""
    is_float = spec.activation_mode == FLOAT
    spans_per_step = tiles[0].spans_per_step
    activation_bytes = load_descriptor_field(builder, descriptor, "activation_bytes")
    token_addresses = [
        builder.add(x, builder.add(builder.mul(activation_bytes, I64(token)), I64(ACTIVATION_HEADER_BYTES)))
        for token in range(token_count)
    ]
    outputs = list(itertools.product(range(token_count), range(len(tiles))))
    vector_count = count_span_vectors(spec)
    chain_count = max(1, (4 if is_float else 2) // len(outputs))

    def add_spans(index: Value, totals: list[Value]) -> list[Value]:
        span_addresses = [
            builder.add(row, builder.mul(index, I64(spans_per_step * spec.span_bytes))) for row in token_addresses
        ]
        totals = list(totals)
        for tile in tiles:
            tile.set_position(index)

        def load_broadcast(token: int, offset: int, value_type: Value = F32) -> Value:
            return emit_broadcast(builder, emit_load(builder, span_addresses[token], value_type, offset))

        for span in range(spans_per_step):
            start = span * spec.span_bytes
            trailer_offset = start + spec.value_bytes
            accumulators = [
                _SpanAccumulator(
                    builder, spec, FLOATS(None) if is_float else load_broadcast(token, trailer_offset, I32), chain_count
                )
                for token, _ in outputs
            ]
            for step in range(vector_count):
                weights = [tile.load_weights(span * vector_count + step) for tile in tiles]
                offset = start + 4 * step
                for output_index, (token, tile_index) in enumerate(outputs):
                    value = (
                        load_broadcast(token, offset)
                        if is_float
                        else builder.bitcast(load_broadcast(token, offset, I32), BYTES)
                    )
                    accumulators[output_index].add_product(weights[tile_index], value)
            for output_index, (token, tile_index) in enumerate(outputs):
                total = accumulators[output_index].get_result()
                scale = tiles[tile_index].load_scale(span)
                if spec.zero_type:
                    total = emit_fma(
                        builder,
                        tiles[tile_index].load_negated_zero(span),
                        load_broadcast(token, trailer_offset + 4),
                        total,
                    )
                if spec.activation_mode == BLOCK_INT8:
                    scale = builder.fmul(scale, load_broadcast(token, start + spec.span_bytes - 4))
                totals[output_index] = emit_fma(builder, total, scale, totals[output_index])
        return totals

    step_count = builder.mul(
        load_descriptor_field(builder, descriptor, "group_count"),
        I64(HADAMARD_SIZE // spec.span_size // spans_per_step),
    )
    for output_index, total in enumerate(emit_loop(builder, step_count, [FLOATS(None)] * len(outputs), add_spans)):
        emit_store(builder, out, total, 64 * output_index)


def _emit_group_loop(
    builder: Builder, descriptor: Value, packed: PackedTile, emit_group: Callable[[Value], None]
) -> None:
    def emit_body(group: Value, _: list[Value]) -> list[Value]:
        packed.set_position(group)
        emit_group(group)
        return []

    emit_loop(builder, load_descriptor_field(builder, descriptor, "group_count"), [], emit_body)


def make_matmul_microkernel(spec: MatmulSpecialization) -> Callable[..., None]:
    """Build `WeightDescriptor.kernel`. `weights` is a packed tile, or for MULTIPLY_PANEL the output of UNPACK_PANEL."""

    @define_intrinsic(types.void)
    def emit_operation(
        builder: Builder, operation: Value, descriptor: Value, weights: Value, x: Value, out: Value
    ) -> None:
        isa = target_isa.get()
        packed = PackedTile(builder, spec, descriptor, weights)
        panel = PanelTile(builder, spec, out)
        for token_count in spec.get_direct_token_counts(isa):
            with builder.if_then(builder.icmp_signed("==", operation, I64(token_count))):
                _emit_multiply(builder, spec, descriptor, [packed], x, token_count, out)
        with builder.if_then(builder.icmp_signed("==", operation, I64(MULTIPLY_PANEL))):
            panel_tile_bytes = load_descriptor_field(builder, descriptor, "panel_tile_bytes")
            tiles = [
                PanelTile(builder, spec, builder.add(weights, builder.mul(panel_tile_bytes, I64(tile_index))))
                for tile_index in range(isa.panel_shape[1])
            ]
            _emit_multiply(builder, spec, descriptor, tiles, x, isa.panel_shape[0], out)
        with builder.if_then(builder.icmp_signed("==", operation, I64(UNPACK_PANEL))):
            _emit_group_loop(builder, descriptor, packed, lambda _: panel.store_group(packed))

    def run_microkernel(operation: int, descriptor: int, weights: int, x: int, out: int) -> None:
        emit_operation(operation, descriptor, weights, x, out)

    return run_microkernel


def make_dequantize_microkernel(spec: MatmulSpecialization) -> Callable[..., None]:
    """Build a kernel that writes a tile's rows as fp32, without undoing the input transform."""
    spec = spec._replace(activation_mode=FLOAT)

    @define_intrinsic(types.void)
    def emit_dequantize(builder: Builder, descriptor: Value, tile: Value, out: Value, stride: Value) -> None:
        packed = PackedTile(builder, spec, descriptor, tile)
        row_scale = emit_load(builder, tile, FLOATS)
        fp8_multiplier = emit_broadcast(
            builder,
            builder.fptrunc(
                builder.bitcast(load_descriptor_field(builder, descriptor, "fp8_multiplier"), ir.DoubleType()), F32
            ),
        )

        def load_column(index: int) -> Value:
            span = index // spec.span_size
            value = packed.load_weights(index)
            if spec.encoding.is_float:
                value = builder.fmul(value, fp8_multiplier)
            if spec.zero_type:
                value = builder.fadd(value, packed.load_negated_zero(span))
            return builder.fmul(value, builder.fmul(packed.load_scale(span), row_scale))

        def store_group(group: Value) -> None:
            start = builder.add(out, builder.mul(group, I64(4 * HADAMARD_SIZE)))
            for first in range(0, HADAMARD_SIZE, LANES):
                for lane, row in enumerate(emit_transpose(builder, [load_column(first + i) for i in range(LANES)])):
                    emit_store(builder, builder.add(start, builder.mul(stride, I64(lane))), row, 4 * first)

        _emit_group_loop(builder, descriptor, packed, store_group)

    def dequantize_tile(descriptor: int, tile: int, out: int, stride: int) -> None:
        emit_dequantize(descriptor, tile, out, stride)

    return dequantize_tile
