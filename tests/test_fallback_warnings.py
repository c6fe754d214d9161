"""The test configuration turns a fallback warning into an error, so no test compares a fallback with itself."""

import pytest
import torch

from hf_lowbit.kernels import dispatch


def test_backend_fallback_raises():
    with pytest.raises(UserWarning, match="hpu"):
        dispatch.get_backend(torch.device("hpu"))
