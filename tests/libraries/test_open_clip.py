"""Real OpenCLIP, with random weights."""

import copy

import open_clip
import pytest
import torch
from safetensors.torch import load_file, save_file

from hf_lowbit import LowBitConfig, load, quantize, report, save
from tests.support.weights import compute_relative_error

pytestmark = pytest.mark.usefixtures("no_grad")


def build_model():
    vision = {"image_size": 32, "patch_size": 8, "width": 64, "head_width": 16, "layers": 2}
    text = {"context_length": 8, "vocab_size": 100, "width": 64, "heads": 4, "layers": 2}
    return open_clip.CLIP(32, vision, text).eval()


@pytest.fixture
def images():
    return torch.randn(4, 3, 32, 32)


@pytest.fixture
def texts():
    return torch.randint(100, (4, 8))


def packed(module):
    return {row.name for row in report(module) if row.qtype}


def test_the_vision_tower_alone(images, texts, tmp_path):
    original = build_model()
    model = quantize(copy.deepcopy(original), LowBitConfig(modules_to_convert=["visual"]), (images, texts))
    names = ("attn.in_proj_weight", "attn.out_proj", "mlp.c_fc", "mlp.c_proj")
    assert packed(model) == {f"visual.transformer.resblocks.{block}.{name}" for block in (0, 1) for name in names}
    assert all("example inputs" in row.note for row in report(model) if row.qtype)
    assert 0 < compute_relative_error(model.encode_image(images), original.encode_image(images)) < 0.1
    assert torch.equal(model.encode_text(texts), original.encode_text(texts))
    save(model, tmp_path / "clip.safetensors")
    with torch.device("meta"):
        empty = build_model()
    for other in (build_model(), empty):
        load(other, tmp_path / "clip.safetensors")
        torch.testing.assert_close(other(images, texts), model(images, texts), rtol=0, atol=0)


def test_the_mlps_alone(images, texts):
    original = build_model()
    model = quantize(copy.deepcopy(original), LowBitConfig(modules_to_convert=["c_fc", "c_proj"]))
    assert len(packed(model)) == 8 and all(".mlp." in name for name in packed(model))
    for actual, expected in zip(model(images, texts), original(images, texts), strict=True):
        assert compute_relative_error(actual, expected) < 0.15


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_both_towers(images, texts, dtype):
    original = build_model().to(dtype)
    model = quantize(copy.deepcopy(original), LowBitConfig("sym_int8", embedding_qtype="sym_int8"))
    inputs = images.to(dtype), texts
    for actual, expected in zip(model(*inputs), original(*inputs), strict=True):
        assert actual.dtype == dtype and compute_relative_error(actual, expected) < 0.03


def test_a_saved_tower_loads_beside_text_weights_from_another_file(images, texts, tmp_path):
    first = build_model()
    second = build_model()
    model = build_model()
    save(quantize(first.visual, example_inputs=images), tmp_path / "visual.safetensors")
    text = {name: tensor for name, tensor in second.state_dict().items() if not name.startswith("visual.")}
    save_file(text, tmp_path / "text.safetensors")
    load(model.visual, tmp_path / "visual.safetensors")
    model.load_state_dict(load_file(tmp_path / "text.safetensors"), strict=False)
    assert torch.equal(model.encode_image(images), first.encode_image(images))
    assert torch.equal(model.encode_text(texts), second.encode_text(texts))
