"""Speculative decoding: a 4-bit draft model proposes tokens, and the 8-bit target model verifies them."""

from transformers import AutoModelForCausalLM, AutoTokenizer

from hf_lowbit import LowBitConfig

MODEL_ID = "HuggingFaceTB/SmolLM2-135M-Instruct"

tokenizer = AutoTokenizer.from_pretrained(MODEL_ID)
model = AutoModelForCausalLM.from_pretrained(MODEL_ID, quantization_config=LowBitConfig("sym_int8"))
draft_model = AutoModelForCausalLM.from_pretrained(MODEL_ID, quantization_config=LowBitConfig("sym_int4"))

messages = [{"role": "user", "content": "Write a Python function that reverses a string."}]
inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
# Prompt lookup needs no draft model.
for speculation_options in ({"assistant_model": draft_model}, {"prompt_lookup_num_tokens": 3}):
    output_ids = model.generate(**inputs, **speculation_options, max_new_tokens=60, do_sample=False)
    print(tokenizer.decode(output_ids[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True), end="\n\n")
