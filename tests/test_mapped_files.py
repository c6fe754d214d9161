"""Where Transformers would not memory-map a checkpoint, no file is mapped and the model is the same."""

import mmap
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from transformers import AutoModelForCausalLM, modeling_utils

import hf_lowbit
from hf_lowbit import LowBitConfig, mapped_files
from hf_lowbit.formats import FormatError
from tests.support.models import compute_outputs, load_quantized


@pytest.fixture
def mmap_spy():
    with mock.patch("mmap.mmap", wraps=mmap.mmap) as spy:
        yield spy


def count_file_mappings(spy):
    return sum(call.args[0] != -1 for call in spy.call_args_list)


def prevent_mapping(reason, monkeypatch):
    """Return the options for `from_pretrained`."""
    if reason == "windows":
        monkeypatch.setattr(mapped_files, "sys", SimpleNamespace(platform="win32"))
    elif reason == "hf-mount":
        monkeypatch.setattr(modeling_utils, "_is_on_hf_mount", lambda path: True)
    return {"disable_mmap": True} if reason == "argument" else {}


@pytest.mark.parametrize("reason", ["argument", "windows", "hf-mount"])
def test_unmapped_load_gives_same_logits(float_checkpoint, quantized_checkpoint, mmap_spy, monkeypatch, reason):
    expected = compute_outputs(load_quantized(float_checkpoint))
    assert count_file_mappings(mmap_spy) > 0 or sys.platform == "win32"
    mmap_spy.reset_mock()
    options = prevent_mapping(reason, monkeypatch)
    assert torch.equal(compute_outputs(load_quantized(float_checkpoint, **options)), expected)
    assert torch.equal(compute_outputs(AutoModelForCausalLM.from_pretrained(quantized_checkpoint, **options)), expected)
    assert count_file_mappings(mmap_spy) == 0


def test_disk_embedding_honours_disable_mmap(float_checkpoint, mmap_spy):
    model = load_quantized(float_checkpoint, LowBitConfig(balance=False, embedding_device="disk"), disable_mmap=True)
    assert count_file_mappings(mmap_spy) == 0
    assert torch.equal(compute_outputs(model), compute_outputs(load_quantized(float_checkpoint)))


@pytest.mark.parametrize("reason", ["windows", "hf-mount"])
def test_single_file_loads_unmapped(tmp_path, mmap_spy, monkeypatch, reason):
    torch.manual_seed(0)
    layer = hf_lowbit.quantize(nn.Linear(64, 64), LowBitConfig(balance=False))
    hf_lowbit.save(layer, tmp_path)
    prevent_mapping(reason, monkeypatch)
    inputs = torch.randn(2, 64)
    assert torch.equal(hf_lowbit.load(nn.Linear(64, 64), tmp_path)(inputs), layer(inputs))
    assert count_file_mappings(mmap_spy) == 0


def test_unmapped_reader_matches_safetensors_and_rejects_truncation(quantized_checkpoint, monkeypatch):
    prevent_mapping("windows", monkeypatch)
    path = quantized_checkpoint / "model.safetensors"
    torch.testing.assert_close(dict(mapped_files.MappedFiles([path]).tensors), load_file(path), rtol=0, atol=0)
    (quantized_checkpoint / "truncated.safetensors").write_bytes(path.read_bytes()[:-1])
    with pytest.raises(FormatError, match="truncated"):
        mapped_files.MappedFiles([quantized_checkpoint / "truncated.safetensors"])
