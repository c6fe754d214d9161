"""Measure the cost of calibration: the time from a float checkpoint to the first token, and the peak memory.

python -m benchmarks.balancing MODEL [SETTING ...]

Each setting runs in a new process, and the time excludes imports. Run it twice to warm the caches. Linux only.
"""

import argparse
import time

import torch
from transformers import AutoModelForCausalLM

from .accuracy import parse_setting
from .machine import read_memory_mib, run_in_subprocess


def measure_load(model_id: str, setting: str) -> str:
    baseline_mib = read_memory_mib("VmRSS")
    start_time = time.perf_counter()
    model = AutoModelForCausalLM.from_pretrained(model_id, **parse_setting(setting, "auto"))
    model.generate(torch.ones(1, 8, dtype=torch.long), max_new_tokens=1, do_sample=False)
    seconds = time.perf_counter() - start_time
    model_mib = model.get_memory_footprint() / 2**20
    overhead_mib = read_memory_mib("VmHWM") - baseline_mib - model_mib
    return f"| `{setting}` | {seconds:.1f} | {model_mib:,.0f} | {overhead_mib:,.0f} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("settings", nargs="*", default=["sym_int4,balance=False", "sym_int4"])
    arguments = parser.parse_args()
    print("| Setting | Seconds to the first token | Model MiB | Peak overhead MiB |\n|---|---|---|---|")
    for setting in arguments.settings:
        print(run_in_subprocess(measure_load, arguments.model, setting), flush=True)


if __name__ == "__main__":
    main()
