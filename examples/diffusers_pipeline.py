"""Quantize a whole Diffusers pipeline: python examples/diffusers_pipeline.py [MODEL PROMPT].

With no arguments it runs a small DiT with random weights, so nothing is downloaded.
"""

import sys

from diffusers import AutoencoderKL, DDIMScheduler, DiffusionPipeline, DiTPipeline, DiTTransformer2DModel

import hf_lowbit

if len(sys.argv) > 1:
    pipeline = DiffusionPipeline.from_pretrained(sys.argv[1])
    inputs = {"prompt": " ".join(sys.argv[2:])}
else:
    transformer = DiTTransformer2DModel(num_attention_heads=2, out_channels=4, num_layers=2, sample_size=16)
    pipeline = DiTPipeline(transformer.eval(), AutoencoderKL().eval(), DDIMScheduler())
    inputs = {"class_labels": [207], "num_inference_steps": 4}

float_bytes = hf_lowbit.report(pipeline).total_bytes
hf_lowbit.quantize(pipeline, "sym_int4", example_inputs=inputs | {"num_inference_steps": 4})
quantized_bytes = hf_lowbit.report(pipeline).total_bytes
print(f"Float: {float_bytes / 2**20:,.1f} MiB. Quantized: {quantized_bytes / 2**20:,.1f} MiB.")
pipeline(**inputs).images[0].save("image.png")
