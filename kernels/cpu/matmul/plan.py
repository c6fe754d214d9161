"""The microkernels and scratch sizes of each weight layout, computed once."""

from collections.abc import Sequence
from functools import cached_property

from hf_lowbit.formats import HADAMARD_SIZE, TILE, Layout
from hf_lowbit.kernels.cpu.structs import NativeBuffer, align_size

from ..isa import get_current_isa
from ..native import load_kernel
from ..parallel.launcher import create_launch_history
from .arguments import ACTIVATION_HEADER_BYTES, FLOAT, PADDING_TOKENS, MatmulSpecialization, WeightDescriptor

# An FP8 code shifted into the fields of an fp32 is smaller than its value by this factor.
_FP8_MULTIPLIERS = {"e4m3": 2.0**120, "e5m2": 2.0**112}
_plans: dict[str, "MatmulPlan"] = {}
_activation_keys: dict[tuple[object, ...], object] = {}


class MatmulPlan:
    """Keeps a `WeightDescriptor` at a fixed address. It covers `rows` of `layout`, which start at a tile boundary."""

    def __init__(self, layout: Layout, rows: range) -> None:
        spec = MatmulSpecialization.from_layout(layout)
        isa = get_current_isa()
        codebook = layout.encoding.table or (0,)
        span_count = layout.padded_columns // spec.span_size
        self._spec = spec
        self.launch_history = create_launch_history()  # of single-token matmuls
        self._codebook = NativeBuffer(bytes(value & 255 for value in codebook) * (64 // len(codebook)))
        code_offset = spec.get_code_offset(isa)
        fp8_multiplier = _FP8_MULTIPLIERS.get(spec.codes)
        quantization = (spec.activation_mode, spec.span_size, spec.span_bytes, code_offset, fp8_multiplier)
        transform = (layout.columns, layout.rotation, layout.column_scale, layout.permutation)
        descriptor = WeightDescriptor(
            kernel=load_kernel("matmul.microkernel:make_matmul_microkernel", spec),
            codebook=self._codebook.address,
            row_count=len(rows),
            column_count=layout.columns,
            group_count=layout.padded_columns // HADAMARD_SIZE,
            transform_bytes=layout.tiles_offset,
            tiles_offset=layout.tiles_offset + rows.start // TILE * layout.tile_bytes,
            tile_bytes=layout.tile_bytes,
            zeros_offset=layout.zeros_offset,
            codes_offset=layout.codes_offset,
            has_column_scale=layout.column_scale,
            permutation_offset=layout.permutation_offset if layout.permutation else -1,
            rotation=layout.rotation,
            activation_mode=spec.activation_mode,
            span_size=spec.span_size,
            span_bytes=spec.span_bytes,
            activation_bytes=align_size(ACTIVATION_HEADER_BYTES + span_count * spec.span_bytes),
            has_zeros=bool(spec.zero_type),
            code_offset=code_offset,
            max_activation=127.0 if spec.activation_mode != FLOAT else 2.0**100 if fp8_multiplier else 1.0,
            fp8_multiplier=fp8_multiplier or 1.0,
            activation_key=id(_activation_keys.setdefault((quantization, transform), object())),
            max_direct_tokens=max(spec.get_direct_token_counts(isa)),
            panel_tokens=isa.panel_shape[0],
            panel_tiles=isa.panel_shape[1],
            panel_tile_bytes=span_count * spec.panel_span_bytes,
        )
        self._descriptor = NativeBuffer([descriptor])
        self.address = self._descriptor.address
        self.activation_bytes = descriptor.activation_bytes
        # A thread's scratch has two regions: one token in fp32, then a panel or a few tokens' quantized activations.
        token_bytes = 4 * (layout.columns + layout.padded_columns) + 2 * HADAMARD_SIZE * 4
        panel_bytes = max(descriptor.panel_tiles * descriptor.panel_tile_bytes, PADDING_TOKENS * self.activation_bytes)
        self.region_bytes = align_size(token_bytes), align_size(panel_bytes)
        self.thread_bytes = sum(self.region_bytes)
        self.dequantize_thread_bytes = align_size(TILE * (4 * layout.padded_columns + 64) + 4 * layout.columns + 128)

    @cached_property
    def dequantize_kernel(self) -> int:
        spec = self._spec._replace(activation_mode=FLOAT)
        return load_kernel("matmul.microkernel:make_dequantize_microkernel", spec)


def get_plan(layout: Layout) -> MatmulPlan:
    return _plans.get(layout.key) or _plans.setdefault(layout.key, MatmulPlan(layout, range(layout.rows)))


def get_thread_bytes(plans: Sequence[MatmulPlan]) -> int:
    """Return `MatmulGroupArguments.thread_bytes` for a group of these `plans`."""
    return sum(map(max, zip(*(plan.region_bytes for plan in plans), strict=True)))
