"""The rank-1 update of a state block, shared by the delta rule and the selective scan.

A block is a contiguous array of vectors: one for each feature of a key, with one feature of a value in each lane.
"""

import math
from functools import reduce
from typing import Any

from ..compiler.llvm_builder import (
    F32,
    FLOATS,
    I64,
    Builder,
    Value,
    emit_broadcast,
    emit_fma,
    emit_load,
    emit_loop,
    emit_prefetch,
    emit_store,
)
from ..compiler.lowering import target_isa
from ..compiler.scalar_intrinsics import define_intrinsic
from ..compiler.vector_intrinsics import Floats


def make_block_updater(key_size: int, predicts_next_value: bool) -> Any:
    """Build `block = block * decay + outer(key, value)`, which returns `query @ block`.

    It prefetches `64 * key_size` bytes at `prefetch_address`, if that argument is given. With
    `predicts_next_value`, the same pass stores `next_key @ block` in the vector that follows the block.
    """
    unroll_count = math.gcd(key_size, 4)

    @define_intrinsic(Floats)
    def update_block(
        builder: Builder,
        block: Value,
        decay: Value,
        key: Value,
        value: Value,
        query: Value,
        next_key: Value = None,
        prefetch_address: Value = None,
    ) -> Value:
        factors = [query, next_key] if predicts_next_value else [query]
        # Independent sums hide the FMA latency. Without AVX-512, each is already several registers.
        sum_count = (4 if "avx512f" in target_isa.get().required_features else 2) // len(factors)

        def emit_body(index: Value, sums: list[Value]) -> list[Value]:
            vector_offset = builder.mul(index, I64(64 * unroll_count))
            scalar_offset = builder.mul(index, I64(4 * unroll_count))

            def load_broadcast(address: Value, row: int) -> Value:
                return emit_broadcast(builder, emit_load(builder, builder.add(address, scalar_offset), F32, 4 * row))

            rows = builder.add(block, vector_offset)
            for row in range(unroll_count):
                if prefetch_address is not None:
                    emit_prefetch(builder, builder.add(prefetch_address, vector_offset), 64 * row)
                decayed = builder.fmul(emit_load(builder, rows, FLOATS, 64 * row), decay)
                updated = emit_fma(builder, load_broadcast(key, row), value, decayed)
                emit_store(builder, rows, updated, 64 * row)
                for factor_index, factor in enumerate(factors):
                    sum_index = factor_index * sum_count + row % sum_count
                    sums[sum_index] = emit_fma(builder, load_broadcast(factor, row), updated, sums[sum_index])
            return sums

        sums = emit_loop(builder, I64(key_size // unroll_count), [FLOATS(None)] * (sum_count * len(factors)), emit_body)
        if predicts_next_value:
            emit_store(builder, block, reduce(builder.fadd, sums[sum_count:]), 64 * key_size)
        return reduce(builder.fadd, sums[:sum_count])

    return update_block
