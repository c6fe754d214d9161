"""The shape of a quantization target, available without reading its weight."""

from hf_lowbit.formats import Layout

from .target import QuantizationTarget


def get_layout(target: QuantizationTarget) -> Layout:
    layer, name = target.owners[0]
    return layer.layouts[name]


def count_elements(target: QuantizationTarget) -> int:
    layout = get_layout(target)
    return layout.rows * layout.columns * (layout.experts or 1)
