"""Unpacks the codes of every encoding to floats.

The unit is an octet: eight consecutive columns of a row, which are one word of a 4-bit plane and never span two
blocks. It is addressed by its `chunk` of 32 columns and its `index` in that chunk, which may be a constant. A quad is
a word with four codes, one per byte. `row` is a pair of tensors (tile, lane), kept separate so that the compiler sees
that lanes are contiguous and loads four at once. A per-thread kernel passes (tile, lane, lane_offset, lane_count)
for row `lane + lane_offset`, where `lane` is a multiple of `lane_count`, which is 2 or 4. `SPEC` is the weight's
`WeightSpecialization`.
"""

import triton
import triton.language as tl

from .. import ptx


@triton.jit
def _load_item(weight, section_offset: tl.constexpr, row, index, dtype: tl.constexpr, SPEC: tl.constexpr):
    """Load item `index` of `row`, from the section of its tile that starts at byte `section_offset`.

    A per-thread kernel gets the 32-bit word that contains the item.
    """
    item_size: tl.constexpr = dtype.primitive_bitwidth // 8
    section = weight.to(tl.pointer_type(dtype)) + (SPEC.tiles_offset + section_offset) // item_size
    address = section + (row[0].to(tl.int64) * (SPEC.tile_bytes // item_size) + row[1]) + index * 16
    if len(address.shape) == 3 and item_size == 1:  # Triton does not pipeline a load with too few bytes per thread
        item = tl.split(tl.load(address[:, :, :, None] + tl.zeros((1, 1, 1, 2), tl.int32)))[0]
    elif len(row) == 2:
        item = tl.load(address, eviction_policy="evict_first")
    else:
        item = ptx.load_words(address, item_size * row[3], True)[row[2] * item_size // 4]
    return item


@triton.constexpr_function
def _get_dtype(type_name):
    return {"int8": tl.int8, "fp16": tl.float16, "bf16": tl.bfloat16, "fp32": tl.float32}[type_name]


@triton.jit
def _upcast_item(item, lane_offset: tl.constexpr, dtype: tl.constexpr):
    """Convert a result of `_load_item` to fp32. `lane_offset` is None unless the kernel is per-thread."""
    if lane_offset is not None:
        bits: tl.constexpr = dtype.primitive_bitwidth
        word = item >> (lane_offset * bits % 32)
        item = word.to(tl.int32 if bits == 32 else tl.int16 if bits == 16 else tl.int8).to(dtype, bitcast=True)
    return item.to(tl.float32)


@triton.jit
def load_octet(weight, row, chunk, index, SPEC: tl.constexpr):
    """Return an octet's words (one per bit plane, or its 8-bit or 16-bit codes), and its stored scale and zero point.

    Nothing is computed from the loaded values, so the loads can stay in flight until the octet is unpacked.
    """
    words = ()  # type: tuple
    if SPEC.bits >= 8:
        for i in tl.static_range(tl.constexpr(SPEC.bits // 4)):
            word_index = chunk * SPEC.bits + (index * (SPEC.bits // 4) + i)
            words += (_load_item(weight, SPEC.codes_offset, row, word_index, tl.int32, SPEC),)
    else:
        for i in tl.static_range(3):
            if SPEC.bits & (4 >> i):
                if SPEC.bits != 4 >> i:
                    first_word = (chunk >> 1) * (2 * SPEC.bits) + (chunk & 1) * (4 >> i)
                else:
                    first_word = chunk * SPEC.bits
                word_index = first_word + (2 * (SPEC.bits & -(8 >> i)) + (index >> i))
                words += (_load_item(weight, SPEC.codes_offset, row, word_index, tl.int32, SPEC),)
    block = 2 * chunk + index // 2 if SPEC.block_size == 16 else chunk // (SPEC.block_size // 32)
    scale = tl.full(words[0].shape, 1.0, tl.float32)
    zero = tl.zeros(words[0].shape, tl.float32)
    if SPEC.scale_type != "":
        scale = _load_item(weight, SPEC.scales_offset, row, block, _get_dtype(SPEC.scale_type), SPEC)
    if SPEC.zero_type != "":
        zero = _load_item(weight, SPEC.zeros_offset, row, block, _get_dtype(SPEC.zero_type), SPEC)
    return words, scale, zero


@triton.jit
def _upcast_octet(octet, lane_offset: tl.constexpr, SPEC: tl.constexpr):
    """Return the words of `octet`, with its scale and zero point in fp32."""
    words, scale, zero = octet
    if SPEC.scale_type != "":
        scale = _upcast_item(scale, lane_offset, _get_dtype(SPEC.scale_type))
    if SPEC.zero_type != "":
        zero = _upcast_item(zero, lane_offset, _get_dtype(SPEC.zero_type)) * SPEC.zero_unit
    return words, scale, zero


@triton.jit
def _extract_field(word, shift: tl.constexpr, bits: tl.constexpr, bias: tl.constexpr, has_ptx: tl.constexpr):
    """Return `bits` bits of `word` from bit `shift`, minus `bias`, as a float.

    The bits stay in the mantissa, under an exponent that gives their lowest bit the value 1. That takes one logic
    operation and an exact subtraction; an integer conversion has an eighth of the throughput of either.
    """
    low_bit: tl.constexpr = shift % 16
    source = word >> (shift - low_bit)
    mask = ((1 << bits) - 1) << low_bit
    exponent = (150 - low_bit) << 23
    float_bits = ptx.mask_and_set(source, mask, exponent) if has_ptx else (source & mask) | exponent
    return float_bits.to(tl.float32, bitcast=True) - ((1 << (23 - low_bit)) + bias) * 1.0


@triton.jit
def _add_plane(quads, word, index, bit_width: tl.constexpr, shift: tl.constexpr):
    word = word >> ((index & (4 // bit_width - 1)) * (2 * bit_width))
    mask: tl.constexpr = 0x01010101 * ((1 << bit_width) - 1)
    return ((word & mask) << shift) | quads[0], (((word >> bit_width) & mask) << shift) | quads[1]


@triton.jit
def _select_bytes(low, high, selectors, has_ptx: tl.constexpr):
    """Return the four bytes of (`low`, `high`) that the lowest four nibbles of `selectors` index."""
    if has_ptx:
        selected = ptx.permute_bytes(low, high, selectors)
    else:
        selected = tl.zeros_like(low)
        for i in tl.static_range(4):
            nibble = selectors >> (4 * i)
            selected |= ((tl.where((nibble & 4) == 0, low, high) >> ((nibble & 3) * 8)) & 0xFF) << (8 * i)
    return selected


@triton.jit
def _select_entries(selectors, first_word: tl.constexpr, bits: tl.constexpr, SPEC: tl.constexpr):
    """Look up the low `bits` of four codes, in the part of the codebook that starts at `first_word`."""
    if bits <= 3:
        zeros = tl.zeros_like(selectors[0])
        low = zeros + SPEC.codebook_words[first_word]
        high = zeros + SPEC.codebook_words[first_word + 1]
    else:
        low = _select_entries(selectors, first_word, bits - 1, SPEC)
        high = _select_entries(selectors, first_word + (1 << (bits - 3)), bits - 1, SPEC)
    return _select_bytes(low, high, selectors[bits - 3 if bits > 3 else 0], SPEC.has_ptx)


@triton.jit
def _look_up_codebook(quads, SPEC: tl.constexpr):
    """Map two quads of codes to quads of codebook entries. The codebook is held in registers.

    A code's lowest three bits select among eight entries, and each higher bit between two such selections.
    """
    low, high = quads
    low_nibbles = (low & 0x0F0F0F0F) | (high & 0x0F0F0F0F) << 4
    high_nibbles = (low >> 4) & 0x0F0F0F0F | high & 0x70707070
    halves = [bit & 0x44444444 | 0x32103210 for bit in (low_nibbles >> 1, high_nibbles << 2, high_nibbles << 1)]
    selectors = (low_nibbles & 0x77777777, halves[0], halves[1], halves[2])
    front = _select_entries(selectors, 0, SPEC.bits, SPEC)
    back = _select_entries([selector >> 16 for selector in selectors], 0, SPEC.bits, SPEC)
    even = tl.full(low.shape, 0x6420, tl.int32)
    return _select_bytes(front, back, even, SPEC.has_ptx), _select_bytes(front, back, even + 0x1111, SPEC.has_ptx)


@triton.jit
def _upcast_fp16_bits(bits):
    return bits.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def _unpack_value(word, shift: tl.constexpr, SPEC: tl.constexpr):
    """Return the value of the code at bit `shift`. FP8 is upcast with bit operations, which every GPU supports."""
    if SPEC.code_type == "uniform":
        value = _extract_field(word, shift, SPEC.bits, 1 << (SPEC.bits - 1), SPEC.has_ptx)
    elif SPEC.code_type == "table":
        value = _extract_field(word, shift, 8, 128, SPEC.has_ptx)
    elif SPEC.code_type == "e4m3":
        value = _upcast_fp16_bits((((word >> shift) & 0x7F) << 7) | (((word >> shift) & 0x80) << 8)) * 256.0
    elif SPEC.code_type == "e5m2":
        value = _upcast_fp16_bits((word >> shift) << 8)
    elif SPEC.code_type == "fp16":
        value = _upcast_fp16_bits(word >> shift)
    else:
        value = ((word >> shift) << 16).to(tl.float32, bitcast=True)
    return value


@triton.jit
def _unpack_codes(words, index, SPEC: tl.constexpr):
    """Return an octet's codes or codebook entries as two quads. 4-bit integers and 16-bit floats stay packed."""
    codes = words
    if SPEC.bits < 8 and (SPEC.bits != 4 or SPEC.code_type == "table"):
        codes = (0, 0)
        if SPEC.bits & 4:
            codes = _add_plane(codes, words[0], index, 4, 0)
        if SPEC.bits & 2:
            codes = _add_plane(codes, words[SPEC.bits // 4], index, 2, SPEC.bits & 4)
        if SPEC.bits & 1:
            codes = _add_plane(codes, words[len(words) - 1], index, 1, SPEC.bits & 6)
        if SPEC.code_type == "table":
            codes = _look_up_codebook(codes, SPEC)
    return codes


@triton.jit
def _unpack_column(words, index: tl.constexpr, SPEC: tl.constexpr):
    """Return the value of column `index` of an octet."""
    per_word: tl.constexpr = 8 // len(words)
    shift: tl.constexpr = index % 4 * 8 + index // 4 * 4 if per_word == 8 else index % per_word * (32 // per_word)
    return _unpack_value(words[index // per_word], shift, SPEC)


@triton.jit
def _join_four(items):
    return tl.join(tl.join(items[0], items[2]), tl.join(items[1], items[3]))


@triton.jit
def load_octet_values(weight, row, octet, BLOCK_K: tl.constexpr, SPEC: tl.constexpr):
    """Return `value(code) - zero` as [..., 8] and the block scale as [...], both in fp32.

    Rows are read BLOCK_K columns at a time. An octet past the end repeats the last one, so that no load needs a mask.
    """
    if SPEC.stored_columns % BLOCK_K != 0:
        octet = tl.minimum(octet, SPEC.stored_columns // 8 - 1)
    words, scale, zero = _upcast_octet(load_octet(weight, row, octet >> 2, octet & 3, SPEC), None, SPEC)
    codes = _unpack_codes(words, octet & 3, SPEC)
    even = _join_four([_unpack_column(codes, i, SPEC) for i in (0, 2, 4, 6)])
    odd = _join_four([_unpack_column(codes, i, SPEC) for i in (1, 3, 5, 7)])
    return tl.reshape(tl.join(even, odd), (even.shape[0], even.shape[1], 8)) - zero[:, :, None], scale


@triton.jit
def _scale_pair(pair, exponent: tl.constexpr):
    """Multiply both values of `pair` by `2 ** exponent`."""
    return ptx.fma_bf16x2(pair, tl.full(pair.shape, ((127 + exponent) << 7) * 0x10001, tl.int32), tl.zeros_like(pair))


@triton.jit
def unpack_bf16_pairs(octet, index: tl.constexpr, lane_offset: tl.constexpr, SPEC: tl.constexpr):
    """Return columns (0, 2), (1, 3), (4, 6) and (5, 7) of `octet` as bfloat16 pairs, over `get_operand_scale`.

    A byte n is also the bfloat16 `n * 2 ** -133`, so one multiply-add converts, centers and scales two codes.
    """
    words, scale, zero = _upcast_octet(octet, lane_offset, SPEC)
    codes = _unpack_codes(words, index, SPEC)
    if SPEC.code_type == "uniform" or SPEC.code_type == "table":
        scales = ptx.pack_bf16x2(scale, scale)
        center = (
            (zero + (128.0 if SPEC.code_type == "table" else 2.0 ** (SPEC.bits - 1)))
            * -(2.0**-33)
            * (scales << 16).to(tl.float32, bitcast=True)
        )
        step = _scale_pair(scales, 100)
        base = ptx.pack_bf16x2(center, center)
        mask: tl.constexpr = 0x000F000F if len(codes) == 1 else 0x00FF00FF
        high_mask: tl.constexpr = mask << 4 if len(codes) == 1 else mask
        high = codes[len(codes) - 1]
        high_step = _scale_pair(scales, 96) if len(codes) == 1 else step
        pairs = [
            ptx.fma_bf16x2(codes[0] & mask, step, base),
            ptx.fma_bf16x2((codes[0] >> 8) & mask, step, base),
            ptx.fma_bf16x2(high & high_mask, high_step, base),
            ptx.fma_bf16x2((high >> 8) & high_mask, high_step, base),
        ]
    else:
        pairs = [
            ptx.pack_bf16x2(_unpack_column(codes, i, SPEC) * scale, _unpack_column(codes, i + 2, SPEC) * scale)
            for i in (0, 1, 4, 5)
        ]
    return pairs


@triton.jit
def _broadcast_fp16_pair(reference, bits: tl.constexpr):
    return tl.full(reference.shape, bits * 0x10001, tl.uint32).to(tl.int32, bitcast=True)


@triton.jit
def _scale_quad(codes, mask: tl.constexpr, scales, exponent: tl.constexpr):
    """Return `round(scale * (code * 2 ** exponent - 1))` for the four codes under `mask` and `mask << 8`, as a quad.

    A byte n is also the subnormal fp16 `n * 2 ** -24`. One multiply-add scales two codes, and rounds the results to
    integers because they are subnormal too. With 256 added, a result's low byte is its two's complement.
    """
    step = ptx.fma_fp16x2(scales, _broadcast_fp16_pair(scales, (15 + exponent) << 10), tl.zeros_like(scales))
    base = ptx.fma_fp16x2(scales, _broadcast_fp16_pair(scales, 0x8001), _broadcast_fp16_pair(scales, 256))
    even = ptx.fma_fp16x2(codes & mask, step, base)
    odd = ptx.fma_fp16x2((codes >> 8) & mask, step, base)
    return ptx.permute_bytes(even, odd, tl.full(even.shape, 0x6240, tl.int32))


@triton.jit
def unpack_int8_quads(octet, index: tl.constexpr, lane_offset: tl.constexpr, SPEC: tl.constexpr):
    """Return columns 0 to 3 and 4 to 7 of `octet` as two quads of int8, divided by `get_operand_scale` and rounded."""
    words, scale, _ = _upcast_octet(octet, lane_offset, SPEC)
    codes = _unpack_codes(words, index, SPEC)
    # A stored scale of -128 would overflow int8 with the most negative code.
    scale = tl.maximum(scale, -127.0) if SPEC.scale_type != "" else scale * 128.0
    scales = ptx.pack_fp16x2(scale, scale)
    exponent: tl.constexpr = -7 if SPEC.code_type == "table" else 1 - SPEC.bits
    if len(codes) == 1:
        quads = [_scale_quad(codes[0], 0x000F000F << shift, scales, exponent - shift) for shift in (0, 4)]
    else:
        quads = [_scale_quad(quad, 0x00FF00FF, scales, exponent) for quad in codes]
    return quads


@triton.jit
def get_operand_scale(dtype: tl.constexpr, SPEC: tl.constexpr):
    """Return the factor that `unpack_int8_quads` or `unpack_bf16_pairs` divides its results by."""
    max_value: tl.constexpr = 128.0 if SPEC.code_type == "table" else 2.0 ** (SPEC.bits - 1)
    int8_scale: tl.constexpr = max_value if SPEC.scale_type != "" else max_value / 128
    bf16_scale: tl.constexpr = 2.0**33 if SPEC.code_type == "uniform" or SPEC.code_type == "table" else 1.0
    return int8_scale if dtype == tl.int8 else bf16_scale


@triton.jit
def _unpack_operand(octet, index: tl.constexpr, dtype: tl.constexpr, SPEC: tl.constexpr):
    """Return the values of `octet` on new last axes: first the position in a word, then the word."""
    if dtype == tl.int8:
        quads = unpack_int8_quads(octet, index, None, SPEC)
        low, high = [_join_four([(quad >> shift).to(tl.int8) for shift in (0, 8, 16, 24)]) for quad in quads]
        values = tl.join(low, high)
    else:
        values = _join_four([ptx.unpack_bf16x2(pair) for pair in unpack_bf16_pairs(octet, index, None, SPEC)])
    return values


@triton.jit
def load_operand_rows(
    weight, first_row, row_count, start, dtype: tl.constexpr, BLOCK_N: tl.constexpr, SPEC: tl.constexpr
):
    """Return [BLOCK_N, 128] in int8 or bfloat16, divided by `get_operand_scale`.

    The columns are ordered [octet of a chunk, word, chunk, position in the word], so that each thread of `tl.dot`
    gets whole chunks.
    """
    tile = tl.minimum(first_row // 16 + tl.arange(0, BLOCK_N // 16), (row_count - 1) // 16)[:, None, None]
    row = (tile, tl.max_contiguous(tl.arange(0, 16), 4)[None, None, :])
    chunk = tl.minimum(start // 32 + tl.arange(0, 4), SPEC.stored_columns // 32 - 1)[None, :, None]
    octets = [load_octet(weight, row, chunk, index, SPEC) for index in (0, 1, 2, 3)]
    values = _join_four([_unpack_operand(octets[index], index, dtype, SPEC) for index in (0, 1, 2, 3)])
    per_word: tl.constexpr = 32 // dtype.primitive_bitwidth
    values = tl.reshape(values, (BLOCK_N // 16, 4, 16, per_word, 8 // per_word, 4))
    return tl.reshape(tl.permute(values, (0, 2, 5, 4, 1, 3)), (BLOCK_N, 128))


@triton.jit
def load_stored_rows(weight, row, start, BLOCK_K: tl.constexpr, SPEC: tl.constexpr):
    """Return [rows, BLOCK_K] in fp32, from stored column `start`, without the row scales."""
    tile, lane = row
    octet = (start // 8 + tl.arange(0, BLOCK_K // 8))[None, :]
    values, scale = load_octet_values(weight, (tile[:, None], lane[:, None]), octet, BLOCK_K, SPEC)
    return tl.reshape(values * scale[:, :, None], (tile.shape[0], BLOCK_K))


@triton.jit
def load_row_scales(weight, row, SPEC: tl.constexpr):
    return _load_item(weight, 0, row, 0, tl.float32, SPEC)


@triton.jit
def get_clamped_rows(first_row, row_count, BLOCK_N: tl.constexpr):
    """Return (tile, lane) of BLOCK_N rows from `first_row`, a multiple of 16. Tiles past the end repeat the last."""
    index = tl.arange(0, BLOCK_N)
    # Four lanes per thread coalesce a warp's loads. With a contiguity of 16, the compiler gives a thread all 16.
    return tl.minimum(first_row // 16 + index // 16, (row_count - 1) // 16), tl.max_contiguous(index % 16, 4)
