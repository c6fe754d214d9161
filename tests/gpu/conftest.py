from pathlib import Path
from unittest import mock

import pytest
import torch

pytest.importorskip("triton")


def pytest_collection_modifyitems(items):
    """A fallback to eager execution warns. As an error, it cannot make a test compare eager with eager."""
    for item in items:
        if Path(__file__).parent in item.path.parents:
            item.add_marker(pytest.mark.filterwarnings("error:hf-lowbit"))


@pytest.fixture(autouse=True)
def device(fast_interpreter):
    """The GPU, or else the CPU, where tests/conftest.py enables Triton's interpreter."""
    return torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")


@pytest.fixture
def graph_replays(device, monkeypatch):
    """Return a mock that records each replay of a CUDA graph. Without a GPU, the graphs are fakes."""
    from hf_lowbit.kernels.gpu.program.cuda_graph import CapturedGraph

    if device.type == "cpu":
        from tests.gpu.fake_cuda_graph import patch_cuda_graphs

        patch_cuda_graphs(monkeypatch)
    replays = mock.Mock(side_effect=CapturedGraph.replay)
    monkeypatch.setattr(CapturedGraph, "replay", lambda *args: replays(*args))
    return replays


@pytest.fixture
def gpu_family():
    """Selects the kernels of `tensor_cores`: "hopper", "ampere", or "other" for those without inline assembly."""
    return "hopper"


@pytest.fixture(params=[False, True], ids=["default", "fused"])
def use_fused_gemm(request, monkeypatch):
    """Runs a test with and without HF_LOWBIT_FUSED_GEMM. The int8 GEMM of cuBLAS starts at 35 tokens."""
    monkeypatch.setattr("hf_lowbit.kernels.gpu.backend.USE_FUSED_GEMM", request.param)
    monkeypatch.setattr("hf_lowbit.kernels.gpu.backend.MIN_CUBLAS_INT8_TOKENS", 35)
    return request.param


@pytest.fixture
def tensor_cores(device, gpu_family, monkeypatch):
    """Make the interpreter take the code paths of a GPU with tensor cores and two multiprocessors."""
    from hf_lowbit.kernels.gpu import backend
    from hf_lowbit.kernels.gpu.specialization import DeviceProperties, get_nvidia_properties

    if device.type == "cpu" or gpu_family != "hopper":
        gpu = {
            "hopper": get_nvidia_properties(major_version=9, multiprocessor_count=2),
            "ampere": get_nvidia_properties(major_version=8, multiprocessor_count=2),
            "other": DeviceProperties(multiprocessor_count=2, has_tensor_cores=True),
        }[gpu_family]
        monkeypatch.setattr(backend, "get_device_properties", lambda device: gpu)
    if device.type != "cpu":
        return
    import numpy as np
    import triton.language as tl
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    from tests.gpu import emulated_ptx

    def upcast_operand(operand):
        """The interpreter stores bfloat16 as integers, and would multiply those."""
        if operand.dtype != tl.bfloat16:
            return operand
        return TensorHandle((operand.data.astype(np.uint32) << 16).view(np.float32), tl.float32)

    original_dot = InterpreterBuilder.create_dot

    def create_dot(builder, left, right, *args):
        return original_dot(builder, upcast_operand(left), upcast_operand(right), *args)

    monkeypatch.setattr(InterpreterBuilder, "create_dot", create_dot)
    monkeypatch.setattr(tl, "inline_asm_elementwise", emulated_ptx.inline_asm_elementwise)
