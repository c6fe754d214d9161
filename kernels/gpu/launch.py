"""Launches a kernel on a device."""

from typing import Any

import torch
from triton.compiler.compiler import make_backend


def _reserve_shared_memory(compiled_kernel: Any, byte_count: int) -> None:
    """Add `byte_count` bytes to the dynamic shared memory of `compiled_kernel`, once and before its first launch.

    `triton.language` cannot allocate shared memory, and a static allocation in inline PTX is limited to 48 KB.
    """
    if not hasattr(compiled_kernel, "reserved_bytes"):
        total_bytes = compiled_kernel.metadata.shared + byte_count + 1024  # with padding for the alignment
        metadata = compiled_kernel.metadata._replace(shared=total_bytes)
        compiled_kernel.metadata = metadata
        compiled_kernel.packed_metadata = make_backend(metadata.target).pack_metadata(metadata)
        compiled_kernel.reserved_bytes = byte_count


def launch_kernel(
    kernel: Any, grid: tuple[int, ...], *args: Any, max_registers: int = 0, reserved_bytes: int = 0, **constants: Any
) -> None:
    """Run `kernel` on the device of its first argument. Triton by itself would use the current device.

    `reserved_bytes` is the size of the shared memory that the kernel gets from `ptx.get_reserved_shared`.
    """
    nvidia_options = {"launch_pdl": constants.get("USE_PDL"), "maxnreg": max_registers}
    constants |= {name: value for name, value in nvidia_options.items() if value} | {"enable_fp_fusion": True}
    with torch.accelerator.device_index(args[0].device.index):
        compiled_kernel = kernel.warmup(*args, grid=grid, **constants) if reserved_bytes else None
        if compiled_kernel is None:  # Triton's interpreter compiles nothing
            kernel[grid](*args, **constants)
        else:
            _reserve_shared_memory(compiled_kernel, reserved_bytes)
            compiled_kernel[grid](*args, *(constants[name] for name in kernel.arg_names[len(args) :]))
