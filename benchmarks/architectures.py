"""Measure `generate` in `sym_int4` on each model family, with random weights, against the memory read limit.

    python -m benchmarks.architectures DIRECTORY [--families qwen3 qwen3+lora gemma4]
    python -m benchmarks.architectures DIRECTORY --families qwen3_5 --rounds 3 \\
        --llama-cpp-source PATH/llama.cpp --peer ik PATH/llama-bench Q4_0 IQ4_XS --peer llama.cpp PATH/llama-bench Q4_0

`shapes.FAMILY_SHAPES` has the shapes, and `random_models.make_quantized_model` describes the weights. The first run
writes the checkpoints to DIRECTORY. Each round loads each checkpoint in a new process, and then runs the peers.

decode       Tokens per second of `generate` after a prompt of one token: the best repeat, and the median round.
read limit   The rate at which decode reads parameters, over the rate of `torch.sum` before and after each repeat.
prefill      Tokens per second of `generate` with one new token, or of an encoder's forward pass.
first call   The duration of the first short call minus that of the second: tracing, and compiling uncached kernels.
compiled     `report(model).is_compiled`, after decode and after prefill.
"""

import argparse
import json
import statistics
import sys
from collections import defaultdict
from functools import partial
from pathlib import Path
from typing import Any

from . import llama_cpp
from .family_metrics import VARIANTS, measure_checkpoint
from .generation import DECODE_LENGTH, PROMPT_LENGTH
from .machine import run_in_subprocess
from .random_models import compute_cache_key, compute_checkpoint_key, save_quantized_model
from .shapes import FAMILY_SHAPES, make_family_config
from .tables import format_table

MODEL_TYPES = {model_type.removesuffix("_text"): model_type for model_type in FAMILY_SHAPES}
DEFAULT_CASES = [
    case
    for family in MODEL_TYPES
    for case in (family, *(f"{family}+{variant}" for variant in VARIANTS if family == "qwen3"))
]
_COLUMNS = {  # the heading and the format of each metric
    "decode": ("decode", ",.1f"),
    "utilization": ("read limit", ".0%"),
    "read MiB": ("MiB per token", ",.0f"),
    "prefill": ("prefill", ",.0f"),
    "first call": ("first call s", ".2f"),
    "decode ratio": ("decode ratio", ".2f"),
    "prefill ratio": ("prefill ratio", ".2f"),
    "size": ("file MiB", ",.0f"),
    "compiled": ("compiled", ""),
}


def _parse_case(case: str) -> str:
    family, _, variant = case.partition("+")
    if family not in MODEL_TYPES or variant not in ("", *VARIANTS):
        raise argparse.ArgumentTypeError(
            f"{case!r} is not FAMILY or FAMILY+VARIANT. Families: {', '.join(MODEL_TYPES)}. "
            f"Variants: {', '.join(VARIANTS)}."
        )
    return case


def _parse_arguments(command_line: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.architectures", description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("cache_directory", type=Path)
    parser.add_argument("--families", nargs="+", type=_parse_case, default=DEFAULT_CASES, metavar="FAMILY[+VARIANT]")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--decode-length", type=int, default=DECODE_LENGTH)
    parser.add_argument("--prompt-length", type=int, default=PROMPT_LENGTH, help="of prefill; 0 skips it")
    parser.add_argument("--repeats", type=int, default=2, help="repeats of each measurement in one process")
    parser.add_argument("--rounds", type=int, default=1, help="0 only writes the checkpoints and GGUF files")
    parser.add_argument(
        "--peer",
        nargs="+",
        action="append",
        default=[],
        metavar="ARGUMENT",
        help="a name, the path of a llama-bench with llama-quantize in its directory, and GGUF types",
    )
    parser.add_argument("--llama-cpp-source", type=Path, help="a checkout of llama.cpp, for its GGUF converter")
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args(command_line)
    if any(len(peer) < 3 for peer in arguments.peer):
        parser.error("--peer takes a name, the path of llama-bench and at least one GGUF type")
    if arguments.peer and arguments.llama_cpp_source is None:
        parser.error("--peer requires --llama-cpp-source")
    return arguments


def _prepare_case(case: str, arguments: argparse.Namespace) -> tuple[Path, dict[str, tuple[Path, Path]]]:
    """Write the missing files of `case`. Return its checkpoint, and each peer's llama-bench and GGUF file."""
    family, _, variant = case.partition("+")
    config = make_family_config(MODEL_TYPES[family], FAMILY_SHAPES[MODEL_TYPES[family]])
    family_directory = arguments.cache_directory.absolute() / family
    checkpoint_directory = family_directory / f"sym_int4-{compute_checkpoint_key(config)}"
    if not checkpoint_directory.exists():
        print(f"Writing {checkpoint_directory}", file=sys.stderr)
        run_in_subprocess(save_quantized_model, config, checkpoint_directory)
    peer_paths = {}
    for peer_name, bench_name, *gguf_types in [] if variant else arguments.peer:
        bench_path = Path(bench_name).absolute()
        gguf_directory = family_directory / f"gguf-{compute_cache_key(config)}"
        gguf_directory.mkdir(exist_ok=True)
        convert = partial(run_in_subprocess, llama_cpp.convert_random_model, config, arguments.llama_cpp_source)
        for gguf_type in gguf_types:
            path, _ = llama_cpp.quantize_gguf(bench_path, convert, gguf_type, gguf_directory)
            peer_paths[f"{family}: {peer_name} {gguf_type}"] = bench_path, path
    return checkpoint_directory, peer_paths


def summarize_rounds(samples: dict[str, list[dict[str, Any]]]) -> dict[str, dict[str, Any]]:
    """Return the median of each metric over the rounds in `samples`, and the throughput ratios.

    A variant's ratio is its throughput over its family's. A peer's ratio is the family's throughput over the peer's.
    """
    results: dict[str, dict[str, Any]] = {}
    for name, rounds in samples.items():
        keys = [key for key in rounds[0] if key != "fallback"]
        results[name] = {key: statistics.median(metrics[key] for metrics in rounds) for key in keys}
        if "fallback" in rounds[0]:
            reason = max(metrics["fallback"] for metrics in rounds)
            results[name]["compiled"] = f"no: {reason}" if reason else "yes"
    for name, row in results.items():
        family, is_peer, _ = name.partition(":")
        family_row = results.get(family.partition("+")[0], row)
        for key in ("decode", "prefill"):
            if family_row is not row and key in row:
                row[f"{key} ratio"] = family_row[key] / row[key] if is_peer else row[key] / family_row[key]
    return results


def main(command_line: list[str] | None = None) -> None:
    arguments = _parse_arguments(command_line)
    cases = {case: _prepare_case(case, arguments) for case in arguments.families}
    samples: dict[str, list[dict[str, Any]]] = defaultdict(list)

    def record_metrics(name: str, metrics: dict[str, Any]) -> None:
        print(name, json.dumps(metrics), file=sys.stderr)
        samples[name].append(metrics)

    # A single measurement needs no new process, because this one has not called a model.
    is_single = len(cases) * arguments.rounds == 1
    measure = measure_checkpoint if is_single else partial(run_in_subprocess, measure_checkpoint)
    for _ in range(arguments.rounds):
        for case, (checkpoint_directory, peer_paths) in cases.items():
            record_metrics(case, measure(checkpoint_directory, case.partition("+")[2], arguments))
            for name, paths in peer_paths.items():
                lengths = (arguments.prompt_length, arguments.decode_length)
                record_metrics(name, llama_cpp.measure_throughputs(*paths, arguments, *lengths))
    if results := summarize_rounds(samples):
        print(json.dumps(results, indent=1) if arguments.json else format_table(results, _COLUMNS))


if __name__ == "__main__":
    main()
