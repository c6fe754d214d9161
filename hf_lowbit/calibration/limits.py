"""Token counts and Hessian rank. They depend only on the model's shape, so the result is independent of timing."""

from collections.abc import Sequence
from dataclasses import dataclass

from hf_lowbit.quantization import FULL_RANK

from .target import QuantizationTarget
from .target_shapes import get_layout


@dataclass(frozen=True)
class CalibrationLimits:
    synthetic_tokens: int  # tokens in a synthetic calibration set
    max_user_tokens: int  # tokens sampled from the user's texts
    gradient_tokens: int  # tokens over which the Fisher information is estimated
    gradient_batch_tokens: int  # tokens in each backward pass
    stage_fractions: tuple[float, float, float]  # of the run time: sampling, Fisher estimation and quantization


def select_hessian_rank(column_count: int, sample_count: int) -> int:
    """Return the rank for error compensation. Below 16 samples per direction, the estimate is mostly noise."""
    return FULL_RANK if 4 * column_count <= sample_count else min(sample_count // 32, 128)


def compute_limits(targets: Sequence[QuantizationTarget], has_bit_budget: bool) -> CalibrationLimits:
    """A named qtype is limited to seconds on two cores. A bit budget uses more tokens."""
    layouts = [get_layout(target) for target in targets]
    multiplies_per_token = sum(layout.rows * layout.columns for layout in layouts)  # with one active expert
    max_columns = max(layout.columns for layout in layouts)
    memory_token_limit = (1 << 25) // max_columns  # one layer's float32 inputs occupy 128 MiB
    default_tokens = max(min(int(3e11) // multiplies_per_token, 2048, 2 * max_columns), 256)
    max_tokens = max(min(16384, memory_token_limit, 8 * max_columns), 256)
    saved_values_per_token = sum(layout.rows + layout.columns for layout in layouts)  # for the backward pass
    return CalibrationLimits(
        synthetic_tokens=max_tokens if has_bit_budget else default_tokens,
        max_user_tokens=max_tokens if has_bit_budget else min(max_tokens, 4 * default_tokens),
        gradient_tokens=min(max_tokens, 2048),
        gradient_batch_tokens=max((1 << 26) // saved_values_per_token, 1),
        stage_fractions=(0.45, 0.15, 0.4) if has_bit_budget else (0.4, 0, 0.6),
    )
