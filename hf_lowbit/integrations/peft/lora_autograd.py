"""A quantized matmul and its LoRA adapter as one autograd function.

Separately they are a dozen autograd nodes, whose overhead and passes over the activations cost as much as the matmul.
"""

from typing import Any

import torch
from torch import Tensor, nn

from hf_lowbit.formats import BlockedWeight
from hf_lowbit.kernels import ops
from hf_lowbit.kernels.compute_dtype import get_compute_dtype
from hf_lowbit.layers import LowBitLinear
from hf_lowbit.layers.class_swap import Mixin, get_original_class


class FusedLoraMixin(Mixin):
    """Overrides PEFT's `lora.Linear` for one plain adapter in training mode."""

    def forward(self: Any, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        name = None if args or kwargs or not self.training else self._get_single_adapter()
        if name is None or not ops.can_bypass_dispatcher(x.detach()):
            return super().forward(x, *args, **kwargs)
        base = self.base_layer
        down = self.lora_A[name]
        up = self.lora_B[name]
        if not (_is_frozen_linear(base) and _is_plain_factor(down) and _is_plain_factor(up)):
            return super().forward(x)
        dropped = self.lora_dropout[name](x)
        factors = down.weight, up.weight, self.scaling[name]
        return _LoraLinearFunction.apply(
            x, None if dropped is x else dropped, *factors, base.get_packed_weight(), base.bias
        )

    def _get_single_adapter(self: Any) -> str | None:
        names = [name for name in self.active_adapters if name in self.lora_A]
        if len(names) != 1 or self.disable_adapters or self.merged or names[0] in self.lora_variant:
            return None
        return names[0]


def _is_frozen_linear(base: Any) -> bool:
    return (
        get_original_class(base) is LowBitLinear
        and base.observer is None
        and (base.bias is None or not base.bias.requires_grad)
        and _can_skip_call(base)
    )


def _is_plain_factor(factor: Any) -> bool:
    return type(factor) is nn.Linear and factor.bias is None and _can_skip_call(factor)


def _can_skip_call(module: nn.Module) -> bool:
    """Whether no hook or instance-level `forward` depends on `module` being called."""
    hooks = module._forward_pre_hooks, module._forward_hooks, module._backward_pre_hooks, module._backward_hooks
    return not (any(hooks) or "forward" in vars(module) or nn.modules.module._has_any_global_hook())


def _flatten_tokens(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.reshape(-1, x.shape[-1]).to(dtype)


def _accumulate_matmul(total: Tensor, left: Tensor, right: Tensor) -> Tensor:
    return total.addmm_(left, right) if total.dtype == left.dtype else total.add_(left @ right)


class _LoraLinearFunction(torch.autograd.Function):
    """`x @ W.T + bias + scaling * dropped @ down.T @ up.T`. Without dropout, `dropped` is None and x is used."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        dropped: Tensor | None,
        down: Tensor,
        up: Tensor,
        scaling: float,
        weight: BlockedWeight,
        bias: Tensor | None,
    ) -> Tensor:
        output = ops.linear(x, weight, bias)
        lora_input = x if dropped is None else dropped
        dtype = get_compute_dtype(output.dtype if torch.is_autocast_enabled(x.device.type) else down.dtype, x.device)
        with torch.autocast(x.device.type, enabled=False):
            hidden = (_flatten_tokens(lora_input, dtype) @ down.to(dtype).T).mul_(scaling)
            _accumulate_matmul(output.view(-1, len(up)), hidden, up.to(dtype).T)
        ctx.layout = weight.layout
        ctx.scaling = scaling
        ctx.has_dropout = dropped is not None
        ctx.save_for_backward(lora_input, hidden, down, up, weight.data)
        return output.detach()  # as a view, it could not be changed in place

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        lora_input, hidden, down, up, data = ctx.saved_tensors
        needs_x_grad, needs_dropped_grad = ctx.needs_input_grad[:2]
        with torch.autocast(grad.device.type, enabled=False):
            grad_output = _flatten_tokens(grad, hidden.dtype)
            inputs = _flatten_tokens(lora_input, hidden.dtype)
            down = down.to(hidden.dtype)
            if torch.is_grad_enabled():  # a second derivative needs its graph
                hidden = inputs @ down.T * ctx.scaling
            grad_hidden = (grad_output @ up.to(hidden.dtype)).mul_(ctx.scaling)
            grad_x = (
                ops.input_gradient(_flatten_tokens(grad, grad.dtype), BlockedWeight(layout=ctx.layout, data=data))
                if needs_x_grad
                else None
            )
            if grad_x is not None:
                grad_x = (grad_x if ctx.has_dropout else _accumulate_matmul(grad_x, grad_hidden, down)).view(
                    lora_input.shape
                )
            grad_dropped = (grad_hidden @ down).view(lora_input.shape) if needs_dropped_grad else None
            return grad_x, grad_dropped, grad_hidden.T @ inputs, grad_output.T @ hidden, None, None, None
