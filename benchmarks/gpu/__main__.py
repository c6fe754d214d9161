"""hf-lowbit on a GPU beside bf16 and other 4-bit kernels, on Llama-3.1-8B's shape with random weights.

    python -m benchmarks.gpu
    python -m benchmarks.gpu matmul generate --contenders hf-lowbit bf16

Nothing is downloaded. Each figure is a median, and is printed as a JSON line as soon as it is known. A suite that
raises prints its error and the run continues; the exit status is 1 if hf-lowbit raised or gave a wrong result.
"""

import argparse
import gc
import importlib.metadata
import json
import sys
import time
import traceback

import torch

from hf_lowbit.kernels import dispatch

from . import end_to_end, matmul
from .peers import PEERS, list_installed_peers
from .timing import Result, measure_copy_bandwidth

SUITES = {
    "matmul": matmul.time_block,
    "backward": matmul.time_input_gradient,
    "experts": matmul.time_experts,
    "generate": end_to_end.time_generation,
    "encoder": end_to_end.time_encoder,
    "qlora": end_to_end.time_qlora,
    "candidates": matmul.time_candidates,
}


def parse_arguments(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add_option = parser.add_argument
    add_option("suites", nargs="*", choices=SUITES, help="default: all")
    contenders = ["bf16", "hf-lowbit"]
    add_option("--contenders", nargs="+", choices=[*contenders, *PEERS], default=contenders + list_installed_peers())
    add_option("--qtype", default="sym_int4")
    add_option("--tokens", nargs="+", type=int, default=[1, 16, 64, 256, 2048], help="per matmul")
    add_option("--new-tokens", type=int, default=128, help="per sequence, in generate")
    add_option("--repeats", type=int, default=3)
    add_option("--compile", action="store_true", help="also time the peers' compiled generate, which takes minutes")
    add_option("--device", type=torch.device, default="cuda")
    add_option("--layers", type=int, default=32)
    add_option("--shrink", type=int, default=1, choices=[1, 2, 4, 8, 16], help="divides every size, for a trial run")
    settings = parser.parse_args(arguments)
    if settings.device.type == "cuda" and not torch.cuda.is_available():
        parser.error("torch finds no GPU")
    return settings


def print_result(result: Result) -> None:
    rounded = {key: float(f"{value:.4g}") if isinstance(value, float) else value for key, value in result.items()}
    print(json.dumps(rounded), flush=True)


def run_suite(suite: str, settings: argparse.Namespace) -> bool:
    """Print the results of every contender. Return whether hf-lowbit ran without an error."""
    has_passed = True
    bf16_times = {}
    for contender in settings.contenders:
        torch.manual_seed(0)
        try:
            for result in SUITES[suite](contender, settings):
                if contender == "bf16":
                    bf16_times[result["case"]] = result["us"]
                elif result["case"] in bf16_times:
                    result["speedup over bf16"] = bf16_times[result["case"]] / result["us"]
                print_result({"suite": suite, "contender": contender, **result})
        except Exception as error:  # an unattended run continues with the next contender
            traceback.print_exc()
            print_result({"suite": suite, "contender": contender, "failed": f"{type(error).__name__}: {error}"[:300]})
            has_passed &= contender != "hf-lowbit"
        gc.collect()
        torch.compiler.reset()
    return has_passed


@torch.no_grad()
def main(arguments: list[str] | None = None) -> int:
    start = time.perf_counter()
    settings = parse_arguments(arguments)
    device = torch.empty(0, device=settings.device).device
    print_result(
        {
            "device": torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
            "copy GB/s": measure_copy_bandwidth(settings),
            "backend": dispatch.get_backend(device).NAME,
            **{package: importlib.metadata.version(package) for package in ("torch", "triton", "transformers")},
        }
    )
    failed_suites = [suite for suite in settings.suites or SUITES if not run_suite(suite, settings)]
    print_result({"failed suites": failed_suites, "total seconds": time.perf_counter() - start})
    return int(bool(failed_suites))


if __name__ == "__main__":
    sys.exit(main())
