"""Selects the backend for a device. Numba and Triton are imported only when a device needs them."""

import importlib
import warnings
from functools import cache
from types import ModuleType
from typing import Any

import torch

from . import ir, reference

MIN_COMPUTE_CAPABILITY = (7, 0)  # Volta


def _load_gpu_backend(device: torch.device) -> ModuleType:
    if device.type not in ("cuda", "xpu"):
        raise RuntimeError("there are kernels only for CPUs and for NVIDIA, AMD and Intel GPUs")
    if device.type == "cuda" and torch.version.hip is None:
        major, minor = torch.cuda.get_device_capability(device)
        if (major, minor) < MIN_COMPUTE_CAPABILITY:
            raise RuntimeError(f"Triton needs compute capability 7.0 or newer, and this GPU has {major}.{minor}")
    module = importlib.import_module(".gpu.backend", __package__)
    module.self_test(device)
    return module


@cache
def _select_backend(device: torch.device) -> tuple[ModuleType, str | None]:
    """Return the backend, and the reason if it is a fallback to `reference`."""
    if device.type == "cpu":
        return importlib.import_module(".cpu.backend", __package__), None
    if device.type == "meta":
        return reference, None
    try:
        return _load_gpu_backend(device), None
    except Exception as error:  # a broken Triton raises anything, from its import to its first launch
        remedy = ' Install Triton with `pip install "hf-lowbit[gpu]"`.' if isinstance(error, ImportError) else ""
        return reference, f"{type(error).__name__}: {error}.{remedy}"


@cache
def _warn_fallback(device_type: str, reason: str) -> None:
    warnings.warn(f"hf-lowbit runs on {device_type} in plain torch, which is much slower. {reason}", stacklevel=2)


@cache
def get_backend(device: torch.device) -> ModuleType:
    """Return a module with the functions of `reference`."""
    module, reason = _select_backend(device)
    if reason is not None:
        _warn_fallback(device.type, reason)
    return module


def get_backend_for_dtype(device: torch.device, dtype: torch.dtype) -> ModuleType:
    """Return the backend of `device`, or `reference` for float64, which the kernels do not support."""
    return reference if dtype is torch.float64 else get_backend(device)


def create_runner(graph: ir.Graph) -> Any:
    """Return the object that runs `graph` on its device, or raise UnsupportedGraphError."""
    backend = get_backend(graph.device)
    if not hasattr(backend, "create_runner"):
        raise ir.UnsupportedGraphError(f"there are no compiled kernels for {graph.device}")
    return backend.create_runner(graph)


def should_prefer_cpu() -> bool:
    """Return whether no accelerator device has kernels, in which case an automatic device map should use the CPU."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None:
        return False
    devices = [torch.device(accelerator.type, index) for index in range(torch.accelerator.device_count())]
    reasons = [_select_backend(device)[1] for device in devices]
    if not reasons or None in reasons:
        return False
    warnings.warn(f"hf-lowbit places the model on the CPU, not on {accelerator.type}. {reasons[0]}", stacklevel=2)
    return True
