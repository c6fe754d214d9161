"""Shard a 4-bit model over three ranks: torchrun --nproc-per-node 3 examples/tensor_parallel.py [MODEL].

The number of ranks must divide the model's `num_key_value_heads`, which is 3 for SmolLM2-135M.
"""

import os
import sys

import torch.distributed as dist
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.distributed import DistributedConfig

from hf_lowbit import LowBitConfig

model_id = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
parallel_config = DistributedConfig(tp_size=int(os.environ["WORLD_SIZE"]))
model = AutoModelForCausalLM.from_pretrained(
    model_id, quantization_config=LowBitConfig(), distributed_config=parallel_config
)

tokenizer = AutoTokenizer.from_pretrained(model_id)
inputs = tokenizer("The capital of France is", return_tensors="pt").to(model.device)
text = tokenizer.decode(model.generate(**inputs, max_new_tokens=12, do_sample=False)[0])
print(f"Rank {dist.get_rank()} uses {model.get_memory_footprint() / 2**20:.0f} MiB: {text!r}")
dist.destroy_process_group()
