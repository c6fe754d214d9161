"""Quantize OpenCLIP's vision tower only, save it, and load it into a new instance. The weights are random."""

import tempfile

import open_clip
import torch

import hf_lowbit

model = open_clip.create_model("ViT-S-32-alt").eval()  # pass pretrained=... for a trained model
images = torch.randn(4, 3, 224, 224)
with torch.no_grad(), tempfile.TemporaryDirectory() as output_directory:
    checkpoint_path = f"{output_directory}/visual.safetensors"
    expected = model.encode_image(images)
    hf_lowbit.quantize(model.visual, "sym_int4", example_inputs=images)
    hf_lowbit.save(model.visual, checkpoint_path)

    model.visual = hf_lowbit.load(open_clip.create_model("ViT-S-32-alt").visual.eval(), checkpoint_path)
    min_similarity = torch.cosine_similarity(model.encode_image(images), expected).min()
size_mib = hf_lowbit.report(model.visual).total_bytes / 2**20
print(f"Vision tower: {size_mib:.1f} MiB. Cosine similarity to float: {min_similarity:.3f}")
