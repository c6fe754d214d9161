"""Quantization of a model on a simulated accelerator."""

from functools import partial

import pytest
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map

from hf_lowbit import LowBitConfig, quantize, report
from hf_lowbit.quantization import weight
from tests.support import tiny_models
from tests.support.checkpoints import get_stored_tensor
from tests.support.models import compute_outputs
from tests.support.outlier_models import INPUT_IDS, build_outlier_model, get_report_notes
from tests.support.weights import compute_relative_error

FAKE_DEVICE = torch.device("xpu", 0)
CPU_DEVICES = ("cpu", torch.device("cpu"))
CROSS_DEVICE_OPS = {"to", "cpu", "copy_", "grad", "__set__", "_has_compatible_shallow_copy_type"}


def is_on_device(tensor):
    return getattr(get_stored_tensor(tensor).untyped_storage(), "on_device", False)


def mark_on_device(tensor):
    get_stored_tensor(tensor).untyped_storage().on_device = True
    return tensor


class FakeAcceleratorMode(TorchFunctionMode):
    """Reports marked storages as being on another device, and asserts that no operation mixes them with CPU tensors."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name = func.__name__
        kwargs = kwargs or {}
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        on_device = any(map(is_on_device, tensors))
        if name == "__get__" and on_device and func.__self__.__name__ in ("device", "is_cpu"):
            return FAKE_DEVICE if func.__self__.__name__ == "device" else False
        if name == "register_hook":
            return func(args[0], lambda gradient: self.run_hook(args[1], mark_on_device(gradient)))
        is_indexing = name in ("__getitem__", "__setitem__") and is_on_device(args[0])
        if on_device and name not in CROSS_DEVICE_OPS and not is_indexing:
            assert all(is_on_device(tensor) or not tensor.ndim for tensor in tensors), f"{name} mixes devices"
        devices = [
            leaf
            for leaf in tree_leaves((args, kwargs))
            if isinstance(leaf, torch.device | str) and leaf in (FAKE_DEVICE, *CPU_DEVICES)
        ]
        args, kwargs = tree_map(
            lambda leaf: "cpu" if isinstance(leaf, torch.device) and leaf == FAKE_DEVICE else leaf, (args, kwargs)
        )
        if devices:
            on_device = devices[0] == FAKE_DEVICE
        else:
            on_device = is_on_device(tensors[-1]) if name == "to" else on_device and name != "cpu"
        result = func(*args, **kwargs)
        if name in ("to", "cpu", "as_tensor") and is_on_device(result) != on_device:
            result = result.clone()
        if on_device and name not in ("copy_", "grad"):
            tree_map(lambda leaf: isinstance(leaf, Tensor) and mark_on_device(leaf), result)
        return result

    def run_hook(self, hook, gradient):
        with self:
            return hook(gradient)


@pytest.mark.filterwarnings("ignore:hf-lowbit runs on")
@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        ("llama", {"bits": 5.5}),
        pytest.param("llama", {"calibration": INPUT_IDS}, marks=pytest.mark.slow),
        pytest.param("mixtral", {"bits": 5.5}, marks=pytest.mark.slow),
        ("gpt2", {"qtype": "mixed_fp4", "balance": False}),
        pytest.param("bart", {"qtype": "asym_int4"}, marks=pytest.mark.slow),
    ],
)
def test_model_is_quantized_on_its_device(model_type, options, monkeypatch):
    build_model = (
        tiny_models.build_reduced_model if model_type == "bart" else partial(build_outlier_model, num_hidden_layers=1)
    )
    model = build_model(model_type)
    config = LowBitConfig(**options, optimize_model=False)
    expected = compute_outputs(model, INPUT_IDS)
    cpu_model = quantize(build_model(model_type), config)
    kernel = weight.write_rounded
    monkeypatch.setattr(
        weight, "write_rounded", lambda *args: pytest.fail() if is_on_device(args[1]) else kernel(*args)
    )
    for tensor in (*model.parameters(), *model.buffers()):
        mark_on_device(tensor)
    with FakeAcceleratorMode():
        quantize(model, config)
    assert all(map(is_on_device, model.parameters()))
    assert get_report_notes(model) == get_report_notes(cpu_model)
    if "bits" in options:  # sensitivities were measured
        row_pairs = zip(report(model), report(cpu_model), strict=True)
        assert sum(row.qtype == cpu_row.qtype for row, cpu_row in row_pairs) > 0.6 * len(get_report_notes(model))
    assert compute_relative_error(compute_outputs(model, INPUT_IDS), expected) < 1.25 * compute_relative_error(
        compute_outputs(cpu_model, INPUT_IDS), expected
    )
