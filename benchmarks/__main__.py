"""Compare the throughput, size, load time, peak memory and KL divergence of hf-lowbit and other quantizers.

    python -m benchmarks 1b --peers bf16 bitsandbytes torchao --llama-bench ik=PATH/llama-bench
    python -m benchmarks HuggingFaceTB/SmolLM2-135M-Instruct --text wiki.test.txt --qtypes sym_int4 bits=3.8

Each backend runs in a new process. Throughput is in tokens per second, the maximum over all repeats and rounds.
Peak memory is read from /proc, so this runs on Linux only.
"""

import argparse
import json
import os
import re
import statistics
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from . import generation, llama_cpp
from .machine import measure_peak_rates, run_in_subprocess
from .random_models import save_random_model
from .shapes import SHAPES, make_config
from .tables import format_table


@dataclass(frozen=True, kw_only=True)
class MetricColumn:
    heading: str
    format_spec: str
    aggregate: Callable[[list[float]], float]  # reduces the samples of all rounds to one value


_COLUMNS = {
    "decode": MetricColumn(heading="decode", format_spec=",.1f", aggregate=max),
    "GB/s": MetricColumn(heading="GB/s", format_spec=",.1f", aggregate=max),
    "utilization": MetricColumn(heading="bandwidth utilization", format_spec=",.0%", aggregate=statistics.median),
    "prefill": MetricColumn(heading="prefill 512", format_spec=",.0f", aggregate=max),
    "top-p": MetricColumn(heading="top-p", format_spec=",.1f", aggregate=max),
    "batch": MetricColumn(heading="batch 8", format_spec=",.0f", aggregate=max),
    "long prefill": MetricColumn(heading="prefill 4,096", format_spec=",.0f", aggregate=max),
    "long decode": MetricColumn(heading="decode at 4,096", format_spec=",.1f", aggregate=max),
    "verification": MetricColumn(heading="latency ratio, 4 tokens to 1", format_spec=",.2f", aggregate=min),
    "load": MetricColumn(heading="load s", format_spec=",.1f", aggregate=min),
    "reload": MetricColumn(heading="reload s", format_spec=",.2f", aggregate=min),
    "size": MetricColumn(heading="MiB", format_spec=",.0f", aggregate=min),
    "peak": MetricColumn(heading="peak MiB", format_spec=",.0f", aggregate=max),
    "KL": MetricColumn(heading="KL", format_spec=",.4f", aggregate=max),
}


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks", description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    peers = ["bf16", "bitsandbytes", "torchao"]
    parser.add_argument("model", nargs="?", default="1b", help=f"a model id, directory or shape: {', '.join(SHAPES)}")
    parser.add_argument("--qtypes", nargs="*", default=["sym_int4"], help="qtypes, or bit budgets such as bits=3.8")
    parser.add_argument("--peers", nargs="*", default=peers, choices=peers)
    parser.add_argument(
        "--llama-bench", nargs="*", default=[], metavar="[NAME=]PATH", help="needs llama-quantize in the same directory"
    )
    parser.add_argument("--gguf-types", nargs="+", default=["Q4_0", "IQ4_XS"], help="llama.cpp quantization types")
    parser.add_argument(
        "--more", action="store_true", help="also top-p, batch 8 and a context of 4,096 (with llama-batched-bench)"
    )
    parser.add_argument("--text", type=Path, help="a text file to measure KL divergence on")
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--repeats", type=int, default=3, help="repeats of each measurement in one process")
    parser.add_argument(
        "--rounds", type=int, default=2, help="interleaved runs of hf-lowbit and llama.cpp; later ones reload the model"
    )
    parser.add_argument(
        "--cache-directory", type=Path, help="stores quantized models for later runs to reload (default: temporary)"
    )
    parser.add_argument("--json", action="store_true")
    return parser.parse_args()


def _run_benchmarks(arguments: argparse.Namespace, cache_directory: Path) -> dict[str, dict[str, float]]:
    samples: dict[str, dict[str, list[float]]] = {}

    def record_metrics(backend: str, metrics: dict[str, float]) -> None:
        print(backend, json.dumps(metrics), file=sys.stderr)
        if "decode" in metrics:
            metrics["GB/s"] = metrics["decode"] * metrics["size"] * 2**20 / 1e9
        for key, value in metrics.items():
            samples.setdefault(backend, {}).setdefault(key, []).append(value)

    source = arguments.model
    if source in SHAPES:
        source = str(cache_directory / "bf16")
        if not Path(source).exists():
            run_in_subprocess(save_random_model, make_config(arguments.model), Path(source))
    for peer in arguments.peers:
        record_metrics(peer, run_in_subprocess(generation.measure_backend, peer, source, arguments, None))
    for _ in range(arguments.rounds):
        read_bandwidth, matmul_throughput = run_in_subprocess(measure_peak_rates, arguments.threads)
        record_metrics("peak read bandwidth", {"GB/s": read_bandwidth})
        print(f"int8 matmul: {matmul_throughput:.0f} GMAC/s", file=sys.stderr)
        for qtype in arguments.qtypes:
            metrics = run_in_subprocess(generation.measure_backend, qtype, source, arguments, cache_directory / qtype)
            record_metrics(f"hf-lowbit {qtype}", metrics)
        for entry in arguments.llama_bench:
            label, _, path = entry.rpartition("=")
            for gguf_type in arguments.gguf_types:
                metrics = llama_cpp.measure_backend(Path(path), source, gguf_type, arguments, cache_directory)
                record_metrics(f"{label or 'llama.cpp'} {gguf_type}", metrics)
    return {
        backend: {key: _COLUMNS[key].aggregate(values) for key, values in row.items()}
        for backend, row in samples.items()
    }


def main() -> None:
    arguments = _parse_arguments()
    with tempfile.TemporaryDirectory() as temporary_directory:
        cache_root = arguments.cache_directory or Path(temporary_directory)
        cache_directory = cache_root / re.sub(r"[^\w.-]+", "-", arguments.model)
        cache_directory.mkdir(parents=True, exist_ok=True)
        results = _run_benchmarks(arguments, cache_directory)
    columns = {key: (column.heading, column.format_spec) for key, column in _COLUMNS.items()}
    print(json.dumps(results, indent=1) if arguments.json else format_table(results, columns))


if __name__ == "__main__":
    main()
