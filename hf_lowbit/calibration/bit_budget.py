"""`bits=`: select a qtype for each weight, such that the mean bits per weight stay within the budget."""

import math
import statistics
from collections.abc import Mapping, Sequence

from hf_lowbit.formats.qtypes import QType, find_qtype
from hf_lowbit.quantization import FloatMatrix, bit_allocation

from .sensitivity import FisherDiagonal
from .target import QuantizationTarget
from .target_shapes import count_elements, get_layout


class BitBudget:
    def __init__(self, targets: Sequence[QuantizationTarget], bits: float) -> None:
        """Raise ValueError if the smallest qtypes of `targets` exceed `bits` per weight."""
        self.free_targets = [target for target in targets if not target.has_fixed_qtype]
        block_sizes = {target.qtype.encoding.block_size for target in self.free_targets}
        block_sizes.discard(find_qtype("sym_int4").encoding.block_size)
        self.candidates = bit_allocation.list_candidate_qtypes(min(block_sizes, default=None))
        element_count = sum(map(count_elements, targets))
        pinned_bytes = sum(_count_bytes(target, target.qtype) for target in targets if target.has_fixed_qtype)
        self.available_bytes = math.floor(bits * element_count / 8) - pinned_bytes
        min_bytes = sum(min(_count_bytes(target, qtype) for qtype in self.candidates) for target in self.free_targets)
        if min_bytes > self.available_bytes:
            min_bits = math.ceil(800 * (min_bytes + pinned_bytes) / element_count) / 100
            raise ValueError(
                f"bits={bits} is an impossible budget for this model: including its scales and the weights with a "
                f"fixed qtype, it requires at least {min_bits} bits per weight."
            )

    def allocate_qtypes(self, fisher: Mapping[str, FisherDiagonal]) -> dict[str, QType]:
        """Return a qtype by weight name. A weight missing from `fisher` gets the median sensitivity per element."""
        if not self.free_targets:
            return {}
        sizes = {target.name: count_elements(target) for target in self.free_targets}
        measured = {
            target.name: _compute_sensitivity(target, fisher[target.name])
            for target in self.free_targets
            if target.name in fisher
        }
        measured = {name: value for name, value in measured.items() if 0 < value < math.inf}
        median = statistics.median([value / sizes[name] for name, value in measured.items()] or [1])
        # The lower bound protects a weight that has almost no effect on this particular calibration set.
        sensitivities = [max(measured.get(name, median * size), median * size / 50) for name, size in sizes.items()]
        layouts = [get_layout(target) for target in self.free_targets]
        qtypes = bit_allocation.allocate_qtypes(layouts, sensitivities, self.candidates, self.available_bytes)
        return dict(zip(sizes, qtypes, strict=True))


def _count_bytes(target: QuantizationTarget, qtype: QType) -> int:
    return bit_allocation.compute_packed_size(get_layout(target), qtype.encoding)


def _compute_sensitivity(target: QuantizationTarget, fisher: FisherDiagonal) -> float:
    embedding_term = 0.0 if fisher.lookups is None else fisher.lookups.sum().item()
    if fisher.columns is None:
        return embedding_term
    weight = target.read_weight()
    if weight.ndim == 2:
        matrix = FloatMatrix(values=weight, release=target.release_pages, row_costs=fisher.rows)
        return embedding_term + bit_allocation.estimate_sensitivity(matrix, fisher.columns)
    return sum(
        bit_allocation.estimate_sensitivity(FloatMatrix(values=expert_weight, release=target.release_pages), columns)
        for expert_weight, columns in zip(weight, fisher.columns, strict=True)
    )
