"""Real timm, with random weights."""

import pytest
import timm
import torch

from hf_lowbit import load, quantize, report, save
from tests.support.weights import compute_relative_error

SMALL = {"img_size": 32, "embed_dim": 64, "depth": 2, "num_heads": 4, "num_classes": 10}


@pytest.mark.parametrize("name", ["vit_tiny_patch16_224", "beit_base_patch16_224"])  # BEiT reads `qkv.weight` itself
def test_a_vision_transformer(name, tmp_path, no_grad):
    model = timm.create_model(name, **SMALL).eval()
    images = torch.randn(8, 3, 32, 32)
    expected = model(images)
    quantize(model, example_inputs=torch.randn(32, 3, 32, 32))
    assert all(row.qtype for row in report(model) if row.name.endswith(("qkv", "attn.proj", "fc1", "fc2")))
    assert 0 < compute_relative_error(model(images), expected) < 0.25
    save(model, tmp_path / "vit.safetensors")
    empty = timm.create_model(name, device="meta", **SMALL).eval()
    assert torch.equal(load(empty, tmp_path / "vit.safetensors")(images), model(images))
