"""Shard a 4-bit model with DeepSpeed's AutoTP: torchrun --nproc-per-node 3 examples/deepspeed_autotp.py [MODEL]."""

import os
import sys

import deepspeed
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from hf_lowbit import LowBitConfig

os.environ.setdefault("LOCAL_SIZE", os.environ["LOCAL_WORLD_SIZE"])  # DeepSpeed crashes on CPUs without it
model_id = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
model = AutoModelForCausalLM.from_pretrained(model_id, quantization_config=LowBitConfig())
parallel_config = {"tp_size": int(os.environ["WORLD_SIZE"])}
model = deepspeed.init_inference(model, tensor_parallel=parallel_config, dtype=torch.bfloat16).module

tokenizer = AutoTokenizer.from_pretrained(model_id)
inputs = tokenizer("The capital of France is", return_tensors="pt").to(model.device)
text = tokenizer.decode(model.generate(**inputs, max_new_tokens=12, do_sample=False)[0])
print(f"Rank {os.environ['RANK']} uses {model.get_memory_footprint() / 2**20:.0f} MiB: {text!r}")
