"""The kernels on unaligned shapes, with every tensor next to a protected page. An out-of-bounds access segfaults."""

import ctypes
import mmap
import sys

import pytest
import torch
from torch.overrides import TorchFunctionMode

from hf_lowbit import LowBitConfig, quantize
from hf_lowbit.kernels import reference
from hf_lowbit.kernels.cpu import backend
from hf_lowbit.kernels.cpu.parallel import launcher
from hf_lowbit.layers.quantized_tensor import get_packed_storage
from tests.support.families import build_family
from tests.support.models import load_quantized, save_tiny_model
from tests.support.parity import run_forward
from tests.support.weights import EQUALIZED_LAYOUT_FIELDS, compute_relative_error, make_random_weight

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs mprotect")
FACTORIES = (torch.empty, torch.zeros, torch.Tensor.new_empty, torch.Tensor.new_zeros)


class GuardPageMode(TorchFunctionMode):
    """Places each new tensor at the start or at the end of its own memory mapping."""

    def __init__(self, at_end):
        super().__init__()
        self.at_end = at_end

    def copy_tensor(self, tensor):
        if not tensor.numel():
            return tensor
        mapped_bytes = -(-tensor.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
        memory = torch.frombuffer(mmap.mmap(-1, mapped_bytes + 2 * mmap.PAGESIZE), dtype=torch.uint8)
        for page in (0, mmap.PAGESIZE + mapped_bytes):
            address = ctypes.c_void_p(memory.data_ptr() + page)
            assert ctypes.CDLL(None).mprotect(address, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
        start = mmap.PAGESIZE + (mapped_bytes - tensor.nbytes) * self.at_end
        return memory[start : start + tensor.nbytes].view(tensor.dtype).view(tensor.shape).copy_(tensor)

    def move_parameters(self, model):
        for parameter in model.parameters():
            storage = get_packed_storage(parameter)
            tensor = parameter if storage is None else storage.weight.data
            tensor.data = self.copy_tensor(tensor.data)

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        return self.copy_tensor(result) if function in FACTORIES else result


@pytest.fixture(params=[True, False], ids=["after", "before"])
def guard_pages(request, monkeypatch):
    mode = GuardPageMode(request.param)
    mode.reset_workspace = lambda: monkeypatch.setattr(launcher, "_workspace", launcher._Workspace())
    return mode


@pytest.mark.parametrize(("encoding", "mode"), [("uniform4", "row"), ("gptq3", "block"), ("e4m3", "row")])
def test_matmul_and_lookup_stay_in_bounds(encoding, mode, guard_pages):
    for token_count, rows, columns in [(1, 1, 1), (3, 17, 65), (7, 15, 63), (9, 33, 130), (25, 47, 17), (523, 65, 191)]:
        options = EQUALIZED_LAYOUT_FIELDS if mode == "row" else {"permutation": 256}
        weight, expert_weights = (
            make_random_weight(rows, columns, encoding, experts=count, **options) for count in (0, 3)
        )
        x = torch.randn(token_count, columns).bfloat16()
        bias = torch.randn(rows).bfloat16()
        ids = torch.tensor([rows - 1, 0])
        cases = [
            ("linear", x, weight, bias),
            ("expert_linear", x, expert_weights, torch.randint(3, (token_count,))),
            ("lookup", ids, weight, torch.float32),
        ]
        for name, first, packed, last in cases:
            expected = getattr(reference, name)(first, packed, last)
            guarded_weight = packed._replace(data=guard_pages.copy_tensor(packed.data))
            guard_pages.reset_workspace()
            with guard_pages:
                actual = getattr(backend, name)(
                    guard_pages.copy_tensor(first),
                    guarded_weight,
                    guard_pages.copy_tensor(last) if torch.is_tensor(last) else last,
                )
            assert compute_relative_error(actual, expected) < 0.05


@pytest.mark.parametrize(("model_type", "dtype"), [("llama", torch.bfloat16), ("mixtral", torch.float32)])
def test_compiled_decoder_stays_in_bounds(model_type, dtype, guard_pages, tmp_path, monkeypatch):
    sizes = {"hidden_size": 76, "intermediate_size": 80, "vocab_size": 163, "head_dim": 32, "num_local_experts": 3}
    model = load_quantized(save_tiny_model(tmp_path, model_type, **sizes), dtype=dtype)
    monkeypatch.setattr("hf_lowbit.runtime.kv_cache._HEADROOM", 0)  # the KV cache has no spare capacity
    prompts = [torch.randint(3, 163, shape) for shape in ((1, 1), (3, 5), (1, 67), (2, 130))]
    options = {"min_new_tokens": 3, "max_new_tokens": 3}
    expected = [model.generate(ids, **options) for ids in prompts]
    guard_pages.move_parameters(model)
    for ids, tokens in zip(prompts, expected, strict=True):
        guard_pages.reset_workspace()
        with guard_pages:
            assert torch.equal(model.generate(ids, **options), tokens)


@pytest.mark.parametrize("sizes", [{"d_model": 36}, {}], ids=["padded heads", "whole heads"])
def test_compiled_layers_stay_in_bounds(sizes, guard_pages):
    model, _ = build_family("bart", encoder_ffn_dim=37, decoder_ffn_dim=75, **sizes)
    quantize(model, LowBitConfig(balance=False))
    batches = [{"input_ids": torch.randint(3, 100, shape)} for shape in ((1, 1), (3, 5), (5, 131))]
    expected = [run_forward(model, inputs) for inputs in batches]
    guard_pages.move_parameters(model)
    for inputs, logits in zip(batches, expected, strict=True):
        guard_pages.reset_workspace()
        with guard_pages:
            assert compute_relative_error(run_forward(model, inputs), logits) < 0.02


@pytest.mark.parametrize("model_type", ["qwen3_5_text", "nemotron_h", "deepseek_v3", "gpt_oss", "t5"])
def test_compiled_generation_stays_in_bounds(model_type, guard_pages):
    model = quantize(build_family(model_type)[0], LowBitConfig(balance=False))
    prompts = [torch.randint(3, 100, shape) for shape in ((1, 1), (3, 37))]
    options = {"min_new_tokens": 3, "max_new_tokens": 3, "pad_token_id": 0}
    expected = [model.generate(ids, **options) for ids in prompts]
    guard_pages.move_parameters(model)
    for ids, tokens in zip(prompts, expected, strict=True):
        guard_pages.reset_workspace()
        with guard_pages:
            assert torch.equal(model.generate(ids, **options), tokens)
