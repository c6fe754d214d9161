"""One kernel call for the layers that read the same input, such as q, k and v."""

from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_modules

from hf_lowbit.kernels import ops
from hf_lowbit.layers import LowBitLinear
from hf_lowbit.layers.class_swap import Mixin, add_mixin, get_original_class
from hf_lowbit.layers.linear import LINEAR_FORWARD
from hf_lowbit.runtime.offloaded_weights import has_only_accelerate_forward
from hf_lowbit.runtime.provenance import is_unpatched

from .registry import Part

# The parent whose forward is running, and the (input, input version, output) of each child computed ahead of its call.
_scope: ContextVar[tuple["MergingParentMixin", dict[nn.Module, tuple[Tensor, int, Tensor]]] | None]
_scope = ContextVar("merged_outputs", default=None)


@dataclass(frozen=True)
class Merge:
    """Compute the `layers` of each module that matches `parent` together, when the first of them is called.

    Every layer keeps its name and its own weight, and is still called. It returns the precomputed output only if it
    receives the same input tensor, and that tensor has not been modified in place.
    """

    parent: str
    layers: Sequence[str]

    def __call__(self, part: Part) -> None:
        for _, parent in part.find(self.parent):
            names = tuple(name for name in self.layers if _is_quantized_linear(parent._modules.get(name)))
            if len(names) > 1:
                add_mixin(parent, MergingParentMixin, merged_layers=names)
                for name in names:
                    add_mixin(parent.get_submodule(name), MergedLinearMixin)


class MergingParentMixin(Mixin):
    merged_layers: tuple[str, ...]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():  # a compiled graph has no Python overhead between calls
            return super().forward(*args, **kwargs)
        token = _scope.set((self, {}))
        try:
            return super().forward(*args, **kwargs)
        finally:
            _scope.reset(token)

    def unpatch(self) -> None:
        del self.merged_layers
        super().unpatch()


class MergedLinearMixin(Mixin):
    def forward(self, input: Tensor) -> Tensor:
        scope = None if torch.compiler.is_compiling() else _scope.get()
        if scope is None:
            return super().forward(input)
        parent, precomputed = scope
        if self in precomputed:
            source, version, output = precomputed.pop(self)
            return output if source is input and version == _get_version(input) else super().forward(input)
        layers: list[Any] = [parent._modules.get(name) for name in parent.merged_layers]
        if precomputed or self not in layers or torch_modules._global_forward_pre_hooks:
            return super().forward(input)
        version = _get_version(input)
        if not all(map(_can_merge_layer, layers)) or (version < 0 and not _preserves_inputs(parent)):
            return super().forward(input)
        outputs = ops.linear_many(
            input, [layer.get_packed_weight() for layer in layers], [layer.bias for layer in layers]
        )
        precomputed.update({layer: (input, version, output) for layer, output in zip(layers, outputs, strict=True)})
        return precomputed.pop(self)[2]


def _get_version(tensor: Tensor) -> int:
    """The count of in-place writes, or -1 for a tensor from `torch.inference_mode`, which has no such counter."""
    return -1 if tensor.is_inference() else tensor._version


def _preserves_inputs(parent: nn.Module) -> bool:
    """Transformers' own modules never write to the input of their projections."""
    return not torch_modules._global_forward_hooks and is_unpatched(parent)


def _is_quantized_linear(module: nn.Module | None) -> bool:
    return module is not None and get_original_class(module) is LowBitLinear


def _can_merge_layer(layer: Any) -> bool:
    """Hooks, offloading and any other `forward` may change a layer's input, weight or output."""
    return (
        isinstance(layer, MergedLinearMixin)
        and not (layer._forward_pre_hooks or layer._forward_hooks or layer._backward_hooks)
        and ("forward" not in vars(layer) or has_only_accelerate_forward(layer))
        and getattr(type(layer).forward, "__code__", None) is MergedLinearMixin.forward.__code__
        and getattr(super(MergedLinearMixin, layer).forward, "__func__", None) is LINEAR_FORWARD
        and layer.observer is None
        and not getattr(vars(layer).get("_hf_hook"), "offload", False)
    )
