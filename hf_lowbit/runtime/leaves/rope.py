"""The leaf for RoPE frequencies that depend on the longest position."""

from typing import Any

import numpy as np
from torch import Tensor, nn

from hf_lowbit.kernels.ir import UnsupportedGraphError

from ..derived_inputs import RopeInput
from ..graph_builder import PROBE_SEQUENCES, PROBE_TOKENS
from .recorder import LeafRecorder


def has_dynamic_frequencies(module: Any) -> bool:
    """Whether this is a RoPE module that chooses its frequencies by the length of the input."""
    return any(name in str(vars(module).get("rope_type", "")) for name in ("dynamic", "longrope"))


def record_rope(
    recorder: LeafRecorder, result: Any, self_: nn.Module, x: Tensor, position_ids: Tensor, layer_type: Any, **_: Any
) -> None:
    if not all(tensor.shape[:2] == (PROBE_SEQUENCES, PROBE_TOKENS) and tensor.ndim == 3 for tensor in result):
        raise UnsupportedGraphError("its dynamic RoPE has an unknown shape")
    arguments = () if layer_type is None else (layer_type,)
    get_codes = recorder.tracer.get_codes
    is_same = recorder.position_ids is not None and np.array_equal(
        get_codes(position_ids), get_codes(recorder.position_ids)
    )
    recorder.tracer.derived_inputs.append(
        RopeInput(module=self_, arguments=arguments, dtype=x.dtype, has_callers_positions=is_same)
    )
    for tensor in result:
        recorder.tracer.set_codes(tensor, recorder.tracer.builder.add_input(tensor.shape[2], tensor.dtype))
