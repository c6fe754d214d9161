"""PEFT's adapter layers around quantized layers.

Their forward passes work unchanged. Code that treats the base weight as a float tensor, which is some initializations
and every merge, temporarily receives a float module.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from peft.tuners import lora
from peft.tuners.tuners_utils import BaseTunerLayer, check_adapters_to_merge
from torch import Tensor, nn

from hf_lowbit.integrations.distributed.tensor_parallel import require_unsharded
from hf_lowbit.layers import QuantizedLayer
from hf_lowbit.layers.class_swap import (
    Mixin,
    add_mixin,
    copy_module_as,
    get_original_class,
    replace_module_in_place,
    replace_module_temporarily,
)
from hf_lowbit.layers.experts import QuantizedExperts
from hf_lowbit.layers.float_shapes import make_meta_float_module
from hf_lowbit.layers.low_rank_linear import add_update, supports_update

from .float_editing import edit_as_float
from .lora_autograd import FusedLoraMixin


def create_adapter_layer(
    create_and_replace: Callable[..., None],
    config: Any,
    adapter: str,
    target: Any,
    name: str,
    parent: nn.Module,
    **kwargs: Any,
) -> None:
    """Run a PEFT method's `_create_and_replace`."""
    base = target.get_base_layer() if isinstance(target, BaseTunerLayer) else target
    if not isinstance(base, QuantizedLayer):
        return create_and_replace(config, adapter, target, name, parent, **kwargs)
    if kwargs.get("parameter_name") is None:
        context = edit_as_float(base, lambda: _get_total_rank(getattr(parent, name), [adapter]), lambda: None)
    elif isinstance(base, QuantizedExperts) and kwargs["parameter_name"] in base.layouts:
        context = replace_module_temporarily(base, _make_zero_module(base))
    else:
        raise ValueError(
            f"Of a quantized layer's parameters, only expert weights can be in `target_parameters`, and "
            f"{kwargs['current_key']} is none. Name its layer in `target_modules`."
        )
    with context:
        create_and_replace(config, adapter, target, name, parent, **kwargs)
    add_adapter_mixins(getattr(parent, name))


def add_adapter_mixins(layer: nn.Module) -> None:
    """Make one of PEFT's adapter layers train on, and merge into, a packed base layer."""
    add_mixin(layer, QuantizedExpertsAdapterMixin if isinstance(layer, lora.ParamWrapper) else QuantizedAdapterMixin)
    if get_original_class(layer) is lora.Linear:
        add_mixin(layer, FusedLoraMixin)


def _make_zero_module(layer: QuantizedLayer) -> nn.Module:
    """Return a float module with the shapes, dtype and device of `layer`, whose weights take no memory."""
    module = make_meta_float_module(layer)
    device = next(layer.parameters()).device
    for name, parameter in module.named_parameters(recurse=False):
        if parameter.is_meta:
            zeros = torch.zeros((), dtype=parameter.dtype, device=device).expand(parameter.shape)
            module._parameters[name] = nn.Parameter(zeros, requires_grad=False)
    return module


def _get_total_rank(layer: Any, adapters: list[str]) -> int:
    ranks = getattr(layer, "r", None)
    return sum(ranks.get(adapter, 0) for adapter in adapters) if isinstance(ranks, dict) else 0


class QuantizedAdapterMixin(Mixin):
    """An adapter layer around a quantized layer. Unmerging restores the original bytes."""

    def merge(self: Any, safe_merge: bool = False, adapter_names: list[str] | None = None) -> None:
        base = self.get_base_layer()
        if not isinstance(base, QuantizedLayer):  # DoRA merges and unmerges again within its own merge
            return super().merge(safe_merge, adapter_names)  # type: ignore[misc]
        require_unsharded(base)
        names = check_adapters_to_merge(self, adapter_names)
        previous_adapters = list(self.merged_adapters)
        unmerged = copy_module_as(base, type(base))
        try:
            if supports_update(base) and isinstance(self, lora.Linear) and self._is_plain_lora(names):
                self._merge_factors(base, [name for name in names if name in self.lora_A])
            elif names:
                with edit_as_float(base, lambda: _get_total_rank(self, names), lambda: self._get_row_scales(names)):
                    super().merge(safe_merge, names)  # type: ignore[misc]
        except BaseException:
            replace_module_in_place(base, unmerged)
            self.merged_adapters = previous_adapters
            raise
        if not previous_adapters:
            vars(self)["unmerged_base"] = unmerged  # not as a child, which would be saved

    def unmerge(self: Any) -> None:
        base = self.get_base_layer()
        if not isinstance(base, QuantizedLayer) or not self.merged:
            return super().unmerge()  # type: ignore[misc]
        if "unmerged_base" not in vars(self):  # it was merged before the layer was quantized
            rank = _get_total_rank(self, self.merged_adapters)
            with edit_as_float(base, lambda: rank, lambda: None):
                return super().unmerge()  # type: ignore[misc]
        unmerged_base = vars(self).pop("unmerged_base").to(next(base.parameters()).device)
        if unmerged_base.float_dtype != base.float_dtype:
            unmerged_base.to(base.float_dtype)
        self._restore_base(base, unmerged_base)
        self.merged_adapters.clear()

    def _restore_base(self, base: QuantizedLayer, unmerged: QuantizedLayer) -> None:
        hook_names = ("forward", "_old_forward", "_hf_hook", "_diffusers_hook")  # they may have changed since the merge
        for name in hook_names:
            vars(unmerged).pop(name, None)
        vars(unmerged).update({name: vars(base)[name] for name in hook_names if name in vars(base)})
        replace_module_in_place(base, unmerged)

    def _is_plain_lora(self: Any, names: list[str]) -> bool:
        return not any(name in self.lora_variant or self.lora_bias.get(name) for name in names)

    def _merge_factors(self: Any, base: QuantizedLayer, names: list[str]) -> None:
        for name in names:
            down = self.lora_A[name].weight.detach().clone()
            up = self.lora_B[name].weight.detach() * self.scaling[name]
            if not (down.isfinite().all() and up.isfinite().all()):
                raise ValueError(f"The adapter {name!r} would leave weights that are not finite.")
            add_update(base, down, up)
            self.merged_adapters.append(name)

    def _get_row_scales(self: Any, names: list[str]) -> Tensor | None:
        """Return the factor by which DoRA has just multiplied each row, or None."""
        magnitudes = getattr(self, "lora_magnitude_vector", {})
        row_scales = [
            magnitudes[name].weight / self._caches[f"{name}-weight_norm"] for name in names if name in magnitudes
        ]
        return math.prod(row_scales[1:], start=row_scales[0]).detach().float() if row_scales else None


class QuantizedExpertsAdapterMixin(QuantizedAdapterMixin):
    """LoRA on expert weights. PEFT would add it to a float copy of them; this adds it to each matmul's output."""

    def _restore_base(self: Any, base: QuantizedLayer, unmerged: QuantizedLayer) -> None:
        """The layer's other expert weight has an adapter layer of its own."""
        name = self.parameter_name
        base.set_packed_weight(name, unmerged.get_packed_weight(name))
        base.labels = {**base.labels, name: unmerged.labels.get(name, ("", ""))}

    def get_param(self: Any) -> Tensor:
        base = self.get_base_layer()
        return getattr(_make_zero_module(base) if isinstance(base, QuantizedLayer) else base, self.parameter_name)

    @contextmanager
    def _activate_lora(self: Any, active_adapters: list[str]) -> Iterator[None]:
        base = self.get_base_layer()
        if not isinstance(base, QuantizedLayer):
            with super()._activate_lora(active_adapters):  # type: ignore[misc]
                yield
            return
        outer_observer = base.observer  # the adapter of the layer's other expert weight
        factors = [self.get_delta_factors(name) for name in active_adapters if name in self.lora_A]

        def add_adapter_output(name: str, x: Tensor, y: Tensor, experts: Any) -> None:
            for left, right, scaling in factors if name == self.parameter_name else ():
                first, second = (left, right) if base.transposed else (right.mT, left.mT)
                y += _apply_expert_factors(x, experts, first, second) * scaling
            if outer_observer is not None:
                outer_observer(name, x, y, experts)

        base.observer = add_adapter_output
        try:
            yield
        finally:
            base.observer = outer_observer


def _apply_expert_factors(x: Tensor, experts: Tensor, first: Tensor, second: Tensor) -> Tensor:
    """Row i is `x[i] @ first[e] @ second[e]` for e = experts[i], or zeros if e is out of range."""
    order = experts.argsort()
    *expert_inputs, unrouted = x[order].to(first.dtype).split(experts.bincount(minlength=len(first) + 1).tolist())
    outputs = [inputs @ a @ b for inputs, a, b in zip(expert_inputs, first.unbind(), second.unbind(), strict=True)]
    return torch.cat([*outputs, outputs[0].new_zeros(len(unrouted), second.shape[-1])])[order.argsort()]
