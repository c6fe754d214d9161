"""Answer a question with SmolLM2-135M-Instruct in 4 bits: python examples/quickstart.py "Why is the sky blue?"."""

import sys

from transformers import AutoModelForCausalLM, AutoTokenizer, TextStreamer

from hf_lowbit import LowBitConfig

MODEL_ID = "HuggingFaceTB/SmolLM2-135M-Instruct"

question = " ".join(sys.argv[1:]) or "What is the capital of France?"
tokenizer = AutoTokenizer.from_pretrained(MODEL_ID)
model = AutoModelForCausalLM.from_pretrained(MODEL_ID, quantization_config=LowBitConfig("sym_int4"))
print(f"{MODEL_ID} uses {model.get_memory_footprint() / 2**20:.0f} MiB.\n\n{question}")

messages = [{"role": "user", "content": question}]
inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
streamer = TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
model.generate(**inputs, max_new_tokens=200, do_sample=False, streamer=streamer)
