import contextlib
import os
from unittest import mock

from hf_lowbit.kernels.cpu import isa, native
from hf_lowbit.kernels.cpu.matmul import plan


@contextlib.contextmanager
def use_isa(name):
    """Run the CPU kernels of one instruction set, as HF_LOWBIT_ISA does for a whole process."""

    def clear_caches():
        isa.get_current_isa.cache_clear()
        native.load_kernel.cache_clear()

    with mock.patch.dict(os.environ, HF_LOWBIT_ISA=name), mock.patch.object(plan, "_plans", {}):
        clear_caches()
        try:
            yield
        finally:
            clear_caches()
