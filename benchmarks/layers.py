"""Measure the throughput of single linear layers that `hf_lowbit.quantize` produces.

    python -m benchmarks.layers qtypes   # each qtype relative to sym_int4, on the 1B shape's largest layer
    python -m benchmarks.layers shapes   # speedup over the faster of fp32 and bf16, by shape and token count

The layers run in interleaved rounds, and each figure is the median over the rounds.
"""

import argparse
import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import hf_lowbit
from hf_lowbit.formats.qtypes import ALIASES, QTYPES

from .machine import measure_seconds

_WORKING_SET_BYTES = 300e6  # bytes read per GEMV timing, enough to exceed the CPU caches
_SHAPES = [(576, 1536), (1000, 333), (768, 3072), (4096, 4096), (11008, 4096)]  # (in, out) features
_TOKEN_COUNTS = (1, 8, 64, 2048)


def _quantize_layer(layer: nn.Linear, qtype: str) -> nn.Module:
    calibration_batches = [torch.randn(16, layer.in_features)]
    return hf_lowbit.quantize(
        nn.Sequential(copy.deepcopy(layer)), hf_lowbit.LowBitConfig(qtype, calibration=calibration_batches)
    )[0]


def _count_packed_bytes(layer: Any) -> int:
    return layer.get_packed_weight().data.nbytes


def _run_layers(layers: list[nn.Module], activations: Tensor) -> None:
    for layer in layers:
        layer(activations)


def _time_interleaved(workloads: dict[object, Callable[[], object]], round_count: int) -> dict[object, Tensor]:
    samples = [{key: measure_seconds(workload, 2) for key, workload in workloads.items()} for _ in range(round_count)]
    return {key: torch.tensor([durations[key] for durations in samples]) for key in workloads}


def compare_qtypes(qtype_names: list[str], round_count: int) -> None:
    float_layer = nn.Linear(2048, 8192, bias=False)
    gemv_input = torch.randn(1, 2048)
    gemm_input = torch.randn(512, 2048)

    def replicate_layer(layer: Any) -> list[Any]:
        return [copy.deepcopy(layer) for _ in range(round(_WORKING_SET_BYTES / _count_packed_bytes(layer)))]

    baseline_layer = _quantize_layer(float_layer, "sym_int4")
    print("| qtype | GEMV GB/s | relative to sym_int4 | 512 tokens, relative to sym_int4 |")
    print("| --- | --: | --: | --: |")
    for qtype in qtype_names:
        # Copy the baseline again for each qtype, because older allocations can have lower read bandwidth.
        replicas = {
            "candidate": replicate_layer(_quantize_layer(float_layer, qtype)),
            "baseline": replicate_layer(baseline_layer),
        }
        durations = _time_interleaved(
            {key: partial(_run_layers, layers, gemv_input) for key, layers in replicas.items()}, round_count
        )
        bandwidths = {
            key: len(layers) * _count_packed_bytes(layers[0]) / durations[key] for key, layers in replicas.items()
        }
        gemm_durations = _time_interleaved(
            {key: partial(layers[0], gemm_input) for key, layers in replicas.items()}, round_count // 3 + 1
        )
        gemv_rate = bandwidths["candidate"].median() / 1e9
        gemv_ratio = (bandwidths["candidate"] / bandwidths["baseline"]).median()
        gemm_ratio = (gemm_durations["baseline"] / gemm_durations["candidate"]).median()
        print(f"| `{qtype}` | {gemv_rate:.0f} | {gemv_ratio:.0%} | {gemm_ratio:.0%} |", flush=True)


def compare_shapes(qtype_names: list[str], round_count: int) -> None:
    headings = " | ".join(f"tokens={token_count}" for token_count in _TOKEN_COUNTS)
    print(f"| layer | qtype | {headings} |\n| --- | --- |{' --: |' * len(_TOKEN_COUNTS)}")
    for in_features, out_features in _SHAPES:
        float_layer = nn.Linear(in_features, out_features)
        float_layers = {torch.float32: float_layer, torch.bfloat16: copy.deepcopy(float_layer).bfloat16()}
        layers = float_layers | {qtype: _quantize_layer(float_layer, qtype) for qtype in qtype_names}
        columns = []
        for token_count in _TOKEN_COUNTS:
            activations = torch.randn(token_count, in_features)
            repeat_count = max(1, min(50, int(2e9 / (token_count * in_features * out_features)) // 10))
            layer_inputs = {key: activations if key is torch.float32 else activations.bfloat16() for key in layers}
            durations = _time_interleaved(
                {key: partial(_run_layers, [layers[key]] * repeat_count, layer_inputs[key]) for key in layers},
                round_count,
            )
            columns.append(
                {
                    qtype: (torch.minimum(*map(durations.get, float_layers)) / durations[qtype]).median()
                    for qtype in qtype_names
                }
            )
        for qtype in qtype_names:
            cells = " | ".join(f"{column[qtype]:.1f}x" for column in columns)
            print(f"| {in_features} to {out_features} | `{qtype}` | {cells} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("benchmark", choices=["qtypes", "shapes"])
    parser.add_argument("--qtypes", nargs="+")
    parser.add_argument("--rounds", "--turns", type=int, default=9)
    arguments = parser.parse_args()
    torch.set_grad_enabled(False)
    if arguments.benchmark == "qtypes":
        compare_qtypes(arguments.qtypes or [qtype for qtype in QTYPES if qtype not in ALIASES], arguments.rounds)
    else:
        compare_shapes(arguments.qtypes or ["sym_int4"], arguments.rounds)


if __name__ == "__main__":
    main()
