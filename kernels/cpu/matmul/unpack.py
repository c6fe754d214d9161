"""Emits the loads of one column group of a tile, from its packed bytes or from an unpacked panel."""

from hf_lowbit.formats import HADAMARD_SIZE, TILE
from hf_lowbit.kernels.cpu.structs import get_field_offset

from ..compiler.llvm_builder import (
    BYTES,
    FLOATS,
    I16,
    I64,
    INTS,
    Builder,
    Value,
    emit_load,
    emit_prefetch,
    emit_store,
    make_constant,
    make_vector_type,
)
from ..compiler.lowering import target_isa
from ..compiler.vector_intrinsics import emit_float_load
from .arguments import FLOAT, PREFETCH_DISTANCE, MatmulSpecialization, WeightDescriptor


def load_descriptor_field(builder: Builder, descriptor: Value, name: str) -> Value:
    return emit_load(builder, descriptor, I64, get_field_offset(WeightDescriptor, name))


def count_span_vectors(spec: MatmulSpecialization) -> int:
    """Count the vectors of weights in a span. Each is one column of floats, or four columns of bytes."""
    return spec.value_bytes // 4


class PackedTile:
    """A tile in the checkpoint's layout, read one column group at a time."""

    def __init__(self, builder: Builder, spec: MatmulSpecialization, descriptor: Value, tile: Value) -> None:
        self.builder = builder
        self.spec = spec
        self.encoding = spec.encoding
        self.tile = tile
        self.code_offset = spec.get_code_offset(target_isa.get())
        self.spans_per_step = HADAMARD_SIZE // spec.span_size
        self.zeros_address, self.codes_address = (
            builder.add(tile, load_descriptor_field(builder, descriptor, name))
            for name in ("zeros_offset", "codes_offset")
        )
        self.codebook = builder.add(
            emit_load(builder, load_descriptor_field(builder, descriptor, "codebook"), BYTES),
            make_constant(BYTES, self.code_offset),
        )

    def set_position(self, group: Value) -> None:
        builder = self.builder
        encoding = self.encoding
        self.group = group
        self.address = builder.add(self.codes_address, builder.mul(group, I64(128 * encoding.bits)))
        # The prefetches advance evenly through the whole tile, including its scales, and into the next tile.
        stride = round(TILE * HADAMARD_SIZE * encoding.bits_per_weight / 8)
        prefetch_address = builder.add(self.tile, builder.mul(group, I64(stride)))
        for offset in range(0, stride, 64):
            emit_prefetch(builder, prefetch_address, PREFETCH_DISTANCE + offset)

    def _unpack_bytes(self, quad: int) -> Value:
        """Unpack four columns into bytes: each weight plus `code_offset`."""
        builder = self.builder
        encoding = self.encoding
        codes = None
        for plane_bits, shift in encoding.bit_planes:
            index, position = divmod(quad, 8 // plane_bits)
            words = emit_load(builder, self.address, INTS, 128 * shift + 64 * index)
            shift_amount = plane_bits * position - shift
            shifted = builder.bitcast(
                (builder.lshr if shift_amount > 0 else builder.shl)(words, make_constant(INTS, abs(shift_amount))),
                BYTES,
            )
            low_mask = make_constant(BYTES, (1 << shift) - 1)
            codes = (
                shifted
                if codes is None
                else builder.or_(builder.and_(codes, low_mask), builder.and_(shifted, builder.not_(low_mask)))
            )
        if encoding.codes == "table":
            return target_isa.get().emit_codebook_lookup(builder, self.codebook, codes, encoding.bits)
        codes = builder.and_(codes, make_constant(BYTES, (1 << encoding.bits) - 1))
        return builder.sub(codes, make_constant(BYTES, (1 << (encoding.bits - 1)) - self.code_offset))

    def load_weights(self, step: int) -> Value:
        builder = self.builder
        codes = self.encoding.codes
        if self.spec.activation_mode != FLOAT:
            return self._unpack_bytes(step)
        code_bits = 16 if self.encoding.bits == 16 else 8
        index, position = divmod(step, 32 // code_bits)
        is_float = self.encoding.is_float
        words = (
            emit_load(builder, self.address, INTS, 64 * index)
            if is_float
            else builder.bitcast(self._unpack_bytes(index), INTS)
        )
        if codes == "fp16":
            return target_isa.get().emit_fp16_to_fp32(
                builder, builder.trunc(builder.lshr(words, make_constant(INTS, 16 * position)), make_vector_type(I16))
            )
        left_aligned = builder.shl(words, make_constant(INTS, 32 - code_bits * (position + 1)))
        if not is_float:
            return builder.sitofp(builder.ashr(left_aligned, make_constant(INTS, 24)), FLOATS)
        shift_amount, mask = {"bf16": (0, 0xFFFF0000), "e4m3": (4, 0x87F00000), "e5m2": (3, 0x8FE00000)}[codes]
        return builder.bitcast(
            builder.and_(builder.ashr(left_aligned, make_constant(INTS, shift_amount)), make_constant(INTS, mask)),
            FLOATS,
        )

    def _load_block_parameter(self, span: int, start: Value, storage_type: str, item_size: int) -> Value:
        builder = self.builder
        block_size = self.encoding.block_size
        if block_size < 0:
            return emit_float_load(builder, storage_type, start)
        if block_size > HADAMARD_SIZE:
            block = builder.udiv(self.group, I64(block_size // HADAMARD_SIZE))
        else:
            block = builder.add(
                builder.mul(self.group, I64(HADAMARD_SIZE // block_size)), I64(span * self.spec.span_size // block_size)
            )
        return emit_float_load(builder, storage_type, builder.add(start, builder.mul(block, I64(TILE * item_size))))

    def load_scale(self, span: int) -> Value:
        if self.encoding.scale_type is None:
            return make_constant(FLOATS, 1.0)
        start = self.builder.add(self.tile, I64(4 * TILE))
        return self._load_block_parameter(span, start, self.encoding.scale_type, self.encoding.scale_bytes)

    def load_negated_zero(self, span: int) -> Value:
        zero = self._load_block_parameter(
            span, self.zeros_address, str(self.encoding.zero_type), self.encoding.zero_bytes
        )
        return self.builder.fmul(zero, make_constant(FLOATS, -self.encoding.zero_unit))


class PanelTile:
    """An unpacked tile, which is faster when many tokens read it.

    It is read one span at a time: with two, LLVM interleaves them and runs out of registers.
    """

    spans_per_step = 1

    def __init__(self, builder: Builder, spec: MatmulSpecialization, panel: Value) -> None:
        self.builder = builder
        self.spec = spec
        self.panel = panel
        self._scale_offset = 64 * count_span_vectors(spec)

    def set_position(self, span: Value) -> None:
        self.address = self.builder.add(self.panel, self.builder.mul(span, I64(self.spec.panel_span_bytes)))

    def load_weights(self, step: int) -> Value:
        return emit_load(self.builder, self.address, FLOATS if self.spec.activation_mode == FLOAT else BYTES, 64 * step)

    def load_scale(self, span: int) -> Value:
        return emit_load(self.builder, self.address, FLOATS, self._scale_offset)

    def load_negated_zero(self, span: int) -> Value:
        return emit_load(self.builder, self.address, FLOATS, self._scale_offset + 64)

    def store_group(self, packed: PackedTile) -> None:
        """Unpack the current column group of `packed` into the panel."""
        builder = self.builder
        vector_count = count_span_vectors(self.spec)
        for span in range(packed.spans_per_step):
            self.set_position(builder.add(builder.mul(packed.group, I64(packed.spans_per_step)), I64(span)))
            for step in range(vector_count):
                emit_store(builder, self.address, packed.load_weights(span * vector_count + step), 64 * step)
            emit_store(builder, self.address, packed.load_scale(span), self._scale_offset)
            if self.spec.zero_type:
                emit_store(builder, self.address, packed.load_negated_zero(span), self._scale_offset + 64)
