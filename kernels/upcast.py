"""Attention and convolutions in fp32, on a CPU that has no instructions for a model's 16-bit floats."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from .compute_dtype import get_compute_dtype

_UPCAST_FUNCTIONS = (
    nn.functional.scaled_dot_product_attention,
    torch.conv1d,
    torch.conv2d,
    torch.conv3d,
    torch.matmul,
    torch.bmm,
)


class _UpcastMode(TorchFunctionMode):
    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if function not in _UPCAST_FUNCTIONS or not args or "out" in (kwargs or ()):
            return function(*args, **kwargs or {})
        float_args, float_kwargs = tree_map_only(
            Tensor, lambda x: x.float() if x.is_floating_point() else x, (args, kwargs or {})
        )
        with torch.autocast("cpu", enabled=False):
            return function(*float_args, **float_kwargs).to(args[0].dtype)


def upcast_if_slow(x: object) -> AbstractContextManager[Any]:
    """Return a context that upcasts attention and convolutions if the dtype of `x` is slow on its device."""
    is_slow = (
        isinstance(x, Tensor) and not torch.compiler.is_compiling() and get_compute_dtype(x.dtype, x.device) != x.dtype
    )
    return _UpcastMode() if is_slow else nullcontext()
