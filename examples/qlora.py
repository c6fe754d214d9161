"""Fine-tune SmolLM2 in 4 bits on a text file, merge the adapter, and save the result.

    python examples/qlora.py TEXT_FILE OUTPUT_DIRECTORY

Requires `pip install trl peft`.
"""

import sys
from pathlib import Path

from datasets import Dataset
from peft import LoraConfig, prepare_model_for_kbit_training
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import SFTConfig, SFTTrainer

from hf_lowbit import LowBitConfig, export_float

MODEL_ID = "HuggingFaceTB/SmolLM2-135M-Instruct"

if len(sys.argv) != 3:
    sys.exit(__doc__)
text = Path(sys.argv[1]).read_text(encoding="utf-8-sig")
output_directory = Path(sys.argv[2])
output_directory.mkdir(parents=True)
tokenizer = AutoTokenizer.from_pretrained(MODEL_ID)
model = AutoModelForCausalLM.from_pretrained(MODEL_ID, quantization_config=LowBitConfig("sym_int4"))

trainer = SFTTrainer(
    prepare_model_for_kbit_training(model),
    SFTConfig(
        str(output_directory / "checkpoints"),
        max_steps=20,
        max_length=128,
        per_device_train_batch_size=2,
        learning_rate=3e-4,
        use_cpu=model.device.type == "cpu",
    ),
    train_dataset=Dataset.from_dict({"text": [paragraph for paragraph in text.split("\n\n") if paragraph.strip()]}),
    processing_class=tokenizer,
    peft_config=LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM"),
)
trainer.train()

merged_model = trainer.model.merge_and_unload()
merged_model.save_pretrained(output_directory / "packed")
export_float(merged_model, output_directory / "bf16")
for subdirectory in ("packed", "bf16"):
    tokenizer.save_pretrained(output_directory / subdirectory)
