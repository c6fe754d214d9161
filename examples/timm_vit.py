"""Quantize a timm ViT and print each layer's qtype and size. The weights are random."""

import timm
import torch

import hf_lowbit

model = timm.create_model("vit_tiny_patch16_224").eval()  # pass pretrained=True for a trained model
images = torch.randn(4, 3, 224, 224)  # calibration inputs: use a few real, preprocessed images for a trained model
hf_lowbit.quantize(model, hf_lowbit.LowBitConfig("sym_int4", overrides={"head": "sym_int8"}), example_inputs=images)
print(hf_lowbit.report(model))
print("Classes:", model(images).argmax(-1).tolist())
