"""The register-level loops of attention, as intrinsics for one `head_dim` and KV cache dtype."""

from typing import Any

from numba import types

from ..compiler.llvm_builder import (
    F32,
    FLOATS,
    I64,
    LANES,
    Builder,
    Value,
    emit_broadcast,
    emit_fma,
    emit_load,
    emit_loop,
    emit_prefetch,
    emit_shuffle,
    emit_store,
)
from ..compiler.lowering import target_isa
from ..compiler.scalar_intrinsics import define_intrinsic
from ..compiler.vector_intrinsics import Floats, emit_float_load


def _offset_address(builder: Builder, address: Value, index: Value, stride: int) -> Value:
    return builder.add(address, builder.mul(index, I64(stride)))


def _load_broadcast(builder: Builder, address: Value, offset: int) -> Value:
    return emit_broadcast(builder, emit_load(builder, address, F32, offset))


def _merge_partial_sums(builder: Builder, first: Value, second: Value, sum_count: int) -> Value:
    """Merge two vectors, in which lane `i` is a term of sum `i % sum_count`, into one with `2 * sum_count` sums."""
    low = [lane - sum_count + LANES if lane & sum_count else lane for lane in range(LANES)]
    return builder.fadd(
        emit_shuffle(builder, first, second, low),
        emit_shuffle(builder, first, second, (lane + sum_count for lane in low)),
    )


def make_decode_intrinsics(head_dim: int, storage_type: str, head_count: int) -> tuple[Any, Any, Any]:
    """Build intrinsics for `head_count` queries of one token. Scores are stored as [key][head]."""
    item_size = 4 if storage_type == "fp32" else 2
    row_bytes = head_dim * item_size
    vector_count = head_dim // LANES
    keys_per_vector = LANES // head_count

    def prefetch_range(builder: Builder, address: Value, byte_count: int) -> None:
        for offset in range(0, byte_count, 64):
            emit_prefetch(builder, address, offset)

    @define_intrinsic(types.void)
    def compute_scores(
        builder: Builder, scores: Value, queries: Value, keys: Value, key_count: Value, prefetch_address: Value
    ) -> None:
        """Score `key_count` keys, rounded up to whole vectors, and prefetch as many rows from `prefetch_address`."""
        query_vectors = [
            [
                emit_load(builder, queries, FLOATS, 4 * head * head_dim + 64 * vector_index)
                for vector_index in range(vector_count)
            ]
            for head in range(head_count)
        ]

        def emit_body(index: Value, _: list[Value]) -> list[Value]:
            key_address = _offset_address(builder, keys, index, keys_per_vector * row_bytes)
            pending: list[Any] = []
            prefetch_range(
                builder,
                _offset_address(builder, prefetch_address, index, keys_per_vector * row_bytes),
                keys_per_vector * row_bytes,
            )
            for key in range(keys_per_vector):
                sums: list[Value] = [None] * head_count
                for vector_index in range(vector_count):
                    key_vector = emit_float_load(
                        builder, storage_type, key_address, key * row_bytes + vector_index * LANES * item_size
                    )
                    sums = [
                        builder.fmul(key_vector, query_vectors[head][vector_index])
                        if vector_index == 0
                        else emit_fma(builder, key_vector, query_vectors[head][vector_index], sums[head])
                        for head in range(head_count)
                    ]
                for value in sums:  # merge as early as possible, to keep few registers live
                    sum_count = 1
                    while pending and pending[-1][0] == sum_count:
                        value = _merge_partial_sums(builder, pending.pop()[1], value, sum_count)
                        sum_count = 2 * sum_count
                    pending.append((sum_count, value))
            emit_store(builder, _offset_address(builder, scores, index, 64), pending[0][1])
            return []

        emit_loop(
            builder, builder.sdiv(builder.add(key_count, I64(keys_per_vector - 1)), I64(keys_per_vector)), [], emit_body
        )

    @define_intrinsic(types.void)
    def accumulate_values(
        builder: Builder,
        out: Value,
        rescale: Value,
        weights: Value,
        values: Value,
        key_count: Value,
        prefetch_address: Value,
    ) -> None:
        """`out = out * rescale + weights @ values` per head. Prefetches `key_count` rows at `prefetch_address`."""
        row_count, column_count = target_isa.get().attention_panel_shape
        vectors_per_pass = max(1, row_count * column_count // head_count)
        for first_vector in range(0, vector_count, vectors_per_pass):
            outputs = [
                (head, vector_index)
                for vector_index in range(first_vector, min(first_vector + vectors_per_pass, vector_count))
                for head in range(head_count)
            ]

            def emit_body(
                key: Value, sums: list[Value], outputs: Any = outputs, first_vector: int = first_vector
            ) -> list[Value]:
                value_address = _offset_address(builder, values, key, row_bytes)
                weight = _offset_address(builder, weights, key, 4 * head_count)
                prefetch_range(
                    builder,
                    _offset_address(builder, prefetch_address, key, row_bytes),
                    0 if first_vector else row_bytes,
                )
                return [
                    emit_fma(
                        builder,
                        emit_float_load(builder, storage_type, value_address, vector_index * LANES * item_size),
                        _load_broadcast(builder, weight, 4 * head),
                        accumulator,
                    )
                    for (head, vector_index), accumulator in zip(outputs, sums, strict=True)
                ]

            offsets = [4 * head * head_dim + 64 * vector_index for head, vector_index in outputs]
            rescaled = [
                builder.fmul(emit_load(builder, out, FLOATS, offset), _load_broadcast(builder, rescale, 4 * head))
                for (head, _), offset in zip(outputs, offsets, strict=True)
            ]
            for offset, accumulator in zip(offsets, emit_loop(builder, key_count, rescaled, emit_body), strict=True):
                emit_store(builder, out, accumulator, offset)

    @define_intrinsic(Floats)
    def rotate_lanes(builder: Builder, x: Value) -> Value:
        """Move the next key's value for the same head into each lane."""
        return emit_shuffle(builder, x, x, ((lane + head_count) % LANES for lane in range(LANES)))

    return compute_scores, accumulate_values, rotate_lanes


def make_prefill_intrinsic(row_stride: int, step_stride: int, accumulate: bool, use_bf16_pairs: bool) -> Any:
    """Build `out[row] (+)= sum(scalars[row, i] * vectors[i] for i in range(count))`, with one query in each lane.

    `out` has the instruction set's `attention_panel_shape`. The strides are those of `scalars`, in bytes.
    With `use_bf16_pairs`, every 32 bits of both operands are two bf16 values, for two terms of the sum.
    """

    @define_intrinsic(types.void)
    def multiply_panel(builder: Builder, out: Value, scalars: Value, vectors: Value, count: Value) -> None:
        row_count, column_count = target_isa.get().attention_panel_shape
        outputs = [(row, vector_index) for row in range(row_count) for vector_index in range(column_count)]
        emit_multiply_add = target_isa.get().emit_bf16_dot if use_bf16_pairs else emit_fma

        def emit_body(i: Value, sums: list[Value]) -> list[Value]:
            scalar_address = _offset_address(builder, scalars, i, step_stride)
            vector_address = _offset_address(builder, vectors, i, 64 * column_count)
            return [
                emit_multiply_add(
                    builder,
                    _load_broadcast(builder, scalar_address, row * row_stride),
                    emit_load(builder, vector_address, FLOATS, 64 * vector_index),
                    accumulator,
                )
                for (row, vector_index), accumulator in zip(outputs, sums, strict=True)
            ]

        start = [
            emit_load(builder, out, FLOATS, 64 * output_index) if accumulate else FLOATS(None)
            for output_index in range(len(outputs))
        ]
        for output_index, accumulator in enumerate(emit_loop(builder, count, start, emit_body)):
            emit_store(builder, out, accumulator, 64 * output_index)

    return multiply_panel
