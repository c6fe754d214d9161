"""The factories of the recurrent kernels. No kernel waits at a barrier."""

from .convolution import make_convolution_kernel
from .delta_rule import make_delta_rule_kernel
from .selective_scan import make_selective_scan_kernel

__all__ = ["make_convolution_kernel", "make_delta_rule_kernel", "make_selective_scan_kernel"]
