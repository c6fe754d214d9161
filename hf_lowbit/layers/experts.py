"""Quantized MoE experts. A token's matmuls read only the experts that it is routed to."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor, nn

from hf_lowbit.formats import BlockedWeight
from hf_lowbit.kernels import ops

from .base import QuantizedLayer
from .layer_type import LayerType

_WEIGHT_NAMES = ("gate_up_proj", "up_proj", "down_proj", "weight")


class QuantizedExperts(QuantizedLayer):
    """A module whose weights are [experts, rows, columns], whichever orientation the float module uses."""

    @staticmethod
    def has_transposed_weights(module: nn.Module) -> bool:
        return _is_transposed(module)

    def multiply_experts(self, name: str, x: Tensor, experts: Tensor) -> Tensor:
        y = ops.expert_linear(x, self.get_packed_weight(name), experts)
        if self.observer is not None:
            self.observer(name, x, y, experts)
        return y

    def extra_repr(self) -> str:
        return ", ".join(
            f"{name}={layout.experts}x{layout.rows}x{layout.columns} in {layout.encoding.bits} bits"
            for name, layout in self.layouts.items()
        )


class LowBitExperts(QuantizedExperts):
    """The experts of Transformers' common interface, with its biases, gates and norms.

    `gate_proj` and `up_proj` may replace `gate_up_proj`, for checkpoints that order their inputs differently.
    """

    has_gate: bool
    has_bias: bool
    has_post_expert_norm: bool
    is_concatenated: bool  # or else gate and up rows alternate

    @classmethod
    def from_float(cls, module: nn.Module, weights: Mapping[str, BlockedWeight]) -> Self:
        layer = super().from_float(module, weights)
        if "gate_proj" in weights:
            del layer._parameters["gate_up_proj"]
        return layer

    def to_float(self, dtype: torch.dtype) -> nn.Module:
        module = super().to_float(dtype)
        if "gate_proj" in self.layouts:
            gate, up = (module._parameters.pop(name) for name in ("gate_proj", "up_proj"))
            assert gate is not None and up is not None
            module.gate_up_proj = nn.Parameter(self._join_gate_up(gate.data, up.data, 2 if self.transposed else 1))
        return module

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        token_count, top_k = top_k_index.shape
        experts = top_k_index.reshape(-1)
        x = hidden_states[:, None].expand(-1, top_k, -1).reshape(-1, hidden_states.shape[-1])
        weights = top_k_weights
        clamped_experts = experts
        if (
            self.has_bias or self.has_post_expert_norm
        ):  # an out-of-range index is another rank's expert, and adds nothing
            clamped_experts = experts.clamp(max=self.get_packed_weight("down_proj").layout.experts - 1)
            weights = weights * (clamped_experts == experts).view_as(weights)

        input_name = "gate_up_proj" if self.has_gate else "up_proj"
        if input_name in self._parameters:
            y = self.multiply_experts(input_name, x, experts)
        else:
            y = self._join_gate_up(
                self.multiply_experts("gate_proj", x, experts), self.multiply_experts("up_proj", x, experts), 1
            )
        if self.has_bias:
            y = y + getattr(self, f"{input_name}_bias")[clamped_experts]
        float_class: Any = self.float_class  # its methods read only attributes, which this layer has kept
        y = float_class._apply_gate(self, y) if self.has_gate else self.act_fn(y)  # type: ignore[operator]
        y = self.multiply_experts("down_proj", y, experts)
        if self.has_bias:
            y = y + self.down_proj_bias[clamped_experts]  # type: ignore[index]
        if self.has_post_expert_norm:
            y = float_class._apply_post_expert_norm(self, y, clamped_experts)
        return (y.view(token_count, top_k, y.shape[-1]) * weights[..., None]).sum(1).to(hidden_states.dtype)

    def _join_gate_up(self, gate: Tensor, up: Tensor, dim: int) -> Tensor:
        if self.is_concatenated:
            return torch.cat([gate, up], dim)
        return torch.stack([gate, up], dim + 1).flatten(dim, dim + 1)


class LowBitDenseExperts(QuantizedExperts):
    """Llama 4's experts, each of which receives every token, as zeros unless it was routed there."""

    def forward(self, hidden_states: Tensor) -> Tensor:
        expert_count = self.get_packed_weight("down_proj").layout.experts
        experts = torch.arange(expert_count, device=hidden_states.device).repeat_interleave(
            len(hidden_states) // expert_count
        )
        experts = torch.where(hidden_states.any(-1), experts, expert_count)
        gate, up = self.multiply_experts("gate_up_proj", hidden_states, experts).chunk(2, -1)
        return self.multiply_experts("down_proj", up * self.act_fn(gate), experts)  # type: ignore[operator]


class LowBitSortedExperts(QuantizedExperts):
    """One projection of JetMoE's experts, which receives its tokens sorted by expert."""

    def forward(self, inputs: Tensor, expert_size: list[int]) -> Tensor:
        return self.multiply_experts(
            "weight", inputs, torch.repeat_interleave(torch.as_tensor(expert_size)).to(inputs.device)
        )


def _get_expert_weights(module: nn.Module) -> dict[str, Tensor]:
    return {name: weight for name, weight in module._parameters.items() if weight is not None and name in _WEIGHT_NAMES}


def _is_transposed(module: nn.Module) -> bool:
    return vars(module).get("is_transposed", type(module).__name__ == "Llama4TextExperts")


def _orient_weight(module: nn.Module, name: str, weight: Tensor) -> Tensor:
    return weight.mT if _is_transposed(module) else weight


def _get_shapes(module: nn.Module) -> dict[str, tuple[int, ...]]:
    return {
        name: tuple(_orient_weight(module, name, weight).shape) for name, weight in _get_expert_weights(module).items()
    }


def _has_common_interface(module: nn.Module) -> bool:
    """Whether its class is marked with Transformers' `use_experts_implementation`, which fixes what it computes."""
    if not {"has_gate", "has_bias", "is_transposed", "is_concatenated"} <= vars(module).keys():
        return False
    weights = _get_expert_weights(module)
    names = {"gate_up_proj" if module.has_gate else "up_proj", "down_proj"}
    return weights.keys() == names and all(weight.ndim == 3 for weight in weights.values())


EXPERTS = LayerType(
    role="experts",
    accepts_module=_has_common_interface,
    get_shapes=_get_shapes,
    build_layer=LowBitExperts.from_float,
    orient_weight=_orient_weight,
)
DENSE_EXPERTS = replace(
    EXPERTS,
    accepts_module=lambda module: type(module).__name__ == "Llama4TextExperts",
    build_layer=LowBitDenseExperts.from_float,
)
SORTED_EXPERTS = replace(
    EXPERTS,
    accepts_module=lambda module: type(module).__name__ == "JetMoeParallelExperts",
    build_layer=LowBitSortedExperts.from_float,
)
