"""Measure the time and peak memory from a bf16 checkpoint to the first token in sym_int4, by model size.

    python -m benchmarks.loading 1b 3b 8b

Each load runs in a new process, and the time excludes imports. An unreported first load warms the kernel cache.
The 8b shape takes 16 GB of disk.
"""

import argparse
import tempfile
from pathlib import Path

import torch
import transformers
from transformers import AutoModelForCausalLM

from hf_lowbit import LowBitConfig

from .machine import measure_seconds, read_memory_mib, run_in_subprocess
from .random_models import save_random_model
from .shapes import SHAPES, make_config


def measure_load(checkpoint_directory: Path) -> str:
    transformers.logging.disable_progress_bar()
    models = []
    input_ids = torch.arange(100, 116)[None]

    def generate_first_token() -> None:
        models.append(
            AutoModelForCausalLM.from_pretrained(checkpoint_directory, quantization_config=LowBitConfig("sym_int4"))
        )
        models[0].generate(input_ids, attention_mask=torch.ones_like(input_ids), max_new_tokens=1, pad_token_id=0)

    baseline_mib = read_memory_mib("VmRSS")
    load_seconds = measure_seconds(generate_first_token)
    model_mib = models[0].get_memory_footprint() / 2**20
    parameter_billions = models[0].num_parameters() / 1e9
    overhead_mib = read_memory_mib("VmHWM") - baseline_mib - model_mib
    memory_cells = f"{model_mib:,.0f} | {overhead_mib:,.0f} | {baseline_mib:,.0f}"
    return f"| {checkpoint_directory.name} | {parameter_billions:.2f} | {load_seconds:.1f} | {memory_cells} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shapes", nargs="+", choices=SHAPES)
    parser.add_argument("--cache-directory", type=Path, help="stores the models between runs (default: temporary)")
    arguments = parser.parse_args()
    print("| Shape | Parameters, billions | Seconds | Model MiB | Peak overhead MiB | Baseline MiB |")
    print("|---|--:|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as temporary_directory:
        for index, shape_name in enumerate(["360m", *arguments.shapes]):
            checkpoint_directory = (arguments.cache_directory or Path(temporary_directory)) / shape_name
            if not checkpoint_directory.exists():
                run_in_subprocess(save_random_model, make_config(shape_name), checkpoint_directory)
            row = run_in_subprocess(measure_load, checkpoint_directory)
            if index > 0:
                print(row, flush=True)


if __name__ == "__main__":
    main()
