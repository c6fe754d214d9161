"""Makes `generate` read the stop condition one step late, so that Python prepares a step while the GPU runs the last.

Transformers does that by itself on Apple's GPUs, and for a model that `torch.compile` has compiled.
"""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from wrapt import wrap_function_wrapper

from hf_lowbit.kernels.gpu.program import cuda_graph


def _check_support(is_supported: Callable[..., bool], _: None, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """The deferred check waits for an event of the current device, and would roll back a cache that is returned."""
    if cuda_graph.may_defer_stop.get() and len(args) > 2:
        device, cache, is_cache_returned, *others = args
        is_current = device.type == cuda_graph.GRAPH_DEVICE_TYPE and device.index == torch.cuda.current_device()
        if is_current and not is_cache_returned:
            args = (torch.device("mps"), cache, is_cache_returned, *others)
    return is_supported(*args, **kwargs)


def patch_stop_check(module: ModuleType) -> None:
    wrap_function_wrapper(module, "DeferredStopCheck.is_supported", _check_support)
