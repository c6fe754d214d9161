"""Each device gets a working backend, and one warning if it is the slow fallback."""

import subprocess
import sys
import warnings
from types import SimpleNamespace

import pytest
import torch

from hf_lowbit.kernels import dispatch, reference

GPU = torch.device("cuda", 0)


@pytest.fixture(autouse=True)
def clear_backend_caches():
    caches = (dispatch.get_backend, dispatch._select_backend, dispatch._warn_fallback)
    for cached in caches:
        cached.cache_clear()
    yield
    for cached in caches:
        cached.cache_clear()


def install_fake_gpu(monkeypatch, capability, self_test=lambda device: None, hip=None):
    fake_backend = SimpleNamespace(self_test=self_test)
    monkeypatch.setitem(sys.modules, "hf_lowbit.kernels.gpu.backend", fake_backend)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setattr(torch.version, "hip", hip)
    return fake_backend


@pytest.mark.parametrize(("capability", "hip"), [((7, 0), None), ((7, 5), None), ((9, 0), None), ((9, 4), "7.0")])
def test_supported_gpu_uses_triton(monkeypatch, recwarn, capability, hip):
    fake_backend = install_fake_gpu(monkeypatch, capability, hip=hip)
    assert dispatch.get_backend(GPU) is fake_backend
    assert dispatch.get_backend_for_dtype(GPU, torch.float64) is reference
    assert not recwarn


def raise_missing_compiler(device):
    raise RuntimeError("Failed to find C compiler")


@pytest.mark.parametrize(("capability", "reason"), [((6, 1), "has 6.1"), ((9, 0), "C compiler")])
def test_unsupported_gpu_uses_reference_and_warns_once(monkeypatch, capability, reason):
    install_fake_gpu(monkeypatch, capability, raise_missing_compiler)
    with warnings.catch_warnings(record=True) as messages:
        warnings.simplefilter("always")
        assert {dispatch.get_backend(torch.device("cuda", index)) for index in (0, 1, 0)} == {reference}
    assert [reason in str(message.message) for message in messages] == [True]


def test_cpu_is_preferred_to_device_without_kernels(monkeypatch):
    install_fake_gpu(monkeypatch, (9, 0))
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 1)
    for accelerator in (None, torch.device("cuda")):
        monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda check_available, a=accelerator: a)
        assert not dispatch.should_prefer_cpu()
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda check_available: torch.device("mps"))
    with pytest.warns(UserWarning, match="not on mps"):
        assert dispatch.should_prefer_cpu()


@pytest.mark.parametrize("broken", [False, True])
def test_missing_or_broken_triton_falls_back_to_reference(tmp_path, broken):
    (tmp_path / "triton.py").write_text("raise AttributeError('no attribute ops')")
    setup = f"sys.path.insert(0, {str(tmp_path)!r})" if broken else "sys.modules['triton'] = None"
    script = f"""
import sys, torch
import hf_lowbit
from hf_lowbit.kernels import dispatch, ops
from tests.support.weights import make_random_weight
for name in [name for name in sys.modules if name.split('.')[0] == 'triton']:  # Transformers may have imported it
    del sys.modules[name]
{setup}
assert dispatch.get_backend(torch.device('xpu', 0)).NAME == 'torch'
assert ops.linear(torch.ones(1, 64), make_random_weight(16, 64)).isfinite().all()
"""
    result = subprocess.run([sys.executable, "-Wdefault:hf-lowbit", "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert result.stderr.count("plain torch") == 1
    assert ("no attribute ops" if broken else "hf-lowbit[gpu]") in result.stderr
