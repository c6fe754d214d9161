"""Compare QLoRA on hf-lowbit and bitsandbytes: steps per second, and validation loss before and after training.

python -m benchmarks.training [--steps 12]

Both use the same hyperparameters and batches. The text is Python's language reference, from `pydoc_data`.
Their steps are interleaved, so that background load affects both equally.
"""

import argparse
import statistics
import time
from pydoc_data.topics import topics

import torch
from peft import LoraConfig, get_peft_model, prepare_model_for_kbit_training
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

from hf_lowbit import LowBitConfig


class TrainingRun:
    def __init__(self, model_id, config, arguments):
        model = AutoModelForCausalLM.from_pretrained(model_id, quantization_config=config, dtype=torch.bfloat16)
        model = prepare_model_for_kbit_training(model, arguments.checkpointing)
        torch.manual_seed(0)
        self.model = get_peft_model(model, LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"))
        self.optimizer = torch.optim.AdamW(
            [parameter for parameter in self.model.parameters() if parameter.requires_grad], 3e-4, fused=True
        )
        self.autocast = arguments.autocast
        self.step_durations = []

    def compute_loss(self, batch):
        with torch.autocast("cpu", torch.bfloat16, enabled=self.autocast):
            return self.model(batch, labels=batch, use_cache=False).loss

    def train_step(self, batch):
        self.model.train()
        start_time = time.perf_counter()
        self.compute_loss(batch).backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.step_durations.append(time.perf_counter() - start_time)

    def compute_validation_loss(self, batches):
        # Use training mode, which has no dropout here: `eval()` makes bitsandbytes repack weights for inference only.
        with torch.no_grad():
            self.model.train()
            return statistics.mean(self.compute_loss(batch).item() for batch in batches)


def make_batches(tokenizer, texts, batch_shape, batch_count):
    batch_size, sequence_length = batch_shape
    token_ids = torch.tensor(tokenizer("\n\n".join(texts), verbose=False).input_ids)
    windows = token_ids[: len(token_ids) // sequence_length * sequence_length].view(-1, sequence_length)
    permutation = torch.randperm(len(windows), generator=torch.Generator().manual_seed(0))
    return windows[permutation].split(batch_size)[:batch_count]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--quantized", help="a saved hf-lowbit copy of the model, to skip quantizing it")
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--shape", type=int, nargs=2, default=(2, 128), metavar=("BATCH", "TOKENS"))
    parser.add_argument("--checkpointing", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--autocast", action=argparse.BooleanOptionalAction, default=True, help="like `bf16=True`")
    parser.add_argument("--compute", choices=["bfloat16", "float32"], default="bfloat16", help="bnb_4bit_compute_dtype")
    arguments = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    # Topics overlap, so deduplicate the paragraphs. The last 10% are the validation set.
    paragraphs = list(
        dict.fromkeys(paragraph for _, text in sorted(topics.items()) for paragraph in text.split("\n\n"))
    )
    split_index = len(paragraphs) * 9 // 10
    training_batches = make_batches(tokenizer, paragraphs[:split_index], arguments.shape, arguments.steps)
    validation_batches = make_batches(tokenizer, paragraphs[split_index:], arguments.shape, 6)
    nf4_config = BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=arguments.compute
    )
    runs = {
        "hf-lowbit sym_int4": TrainingRun(arguments.quantized or arguments.model, LowBitConfig(), arguments),
        "bitsandbytes nf4": TrainingRun(arguments.model, nf4_config, arguments),
    }
    initial_losses = {name: run.compute_validation_loss(validation_batches) for name, run in runs.items()}
    for batch in training_batches:
        for run in runs.values():
            run.train_step(batch)
    for name, run in runs.items():
        throughput = 1 / statistics.median(run.step_durations)
        final_loss = run.compute_validation_loss(validation_batches)
        print(f"{name:20} {throughput:.2f} steps/s, validation loss {initial_losses[name]:.3f} -> {final_loss:.3f}")
    lowbit_seconds, nf4_seconds = (statistics.median(run.step_durations) for run in runs.values())
    print(f"{nf4_seconds / lowbit_seconds:.2f} times the throughput, with {torch.get_num_threads()} threads")


if __name__ == "__main__":
    main()
