"""Measure load time, peak memory and GEMV bandwidth for a GPTQ or AWQ checkpoint of Llama-3.2-1B's shape.

python -m benchmarks.imports DIRECTORY [gptq|awq]

The first run writes the checkpoints, 1 GB each with random codes, to DIRECTORY. Linux only.
"""

import argparse
import time
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import LlamaForCausalLM

from benchmarks.machine import read_memory_mib, run_in_subprocess
from benchmarks.shapes import make_config
from hf_lowbit import LowBitConfig, quantization
from hf_lowbit.formats.qtypes import find_qtype
from hf_lowbit.kernels import ops
from hf_lowbit.layers import QuantizedLayer

GROUP_SIZE = 128
QUANTIZATION_CONFIGS = {
    "gptq": {"quant_method": "gptq", "bits": 4, "group_size": GROUP_SIZE, "desc_act": True, "sym": False},
    "awq": {"quant_method": "awq", "bits": 4, "group_size": GROUP_SIZE, "version": "gemm", "zero_point": True},
}


def make_packed_codes(*shape):
    return torch.randint(-(1 << 31), 1 << 31, shape, dtype=torch.int32)


def write_checkpoint(checkpoint_directory, method):
    config = make_config("1b")
    with torch.device("meta"):
        model = LlamaForCausalLM(config)
    tensors = {}
    for name, parameter in model.named_parameters():
        if not name.endswith("_proj.weight"):
            tensors[name] = torch.full(parameter.shape, 0.02, dtype=torch.bfloat16)
            continue
        out_features, in_features = parameter.shape
        packed = {
            "qweight": make_packed_codes(in_features // 8, out_features)
            if method == "gptq"
            else make_packed_codes(in_features, out_features // 8),
            "qzeros": make_packed_codes(in_features // GROUP_SIZE, out_features // 8),
            "scales": (torch.rand(in_features // GROUP_SIZE, out_features) / 200).half(),
        }
        if method == "gptq":  # a different column permutation in every layer is the slowest case
            packed["g_idx"] = (torch.randperm(in_features) // GROUP_SIZE).int()
        tensors |= {name.removesuffix("weight") + key: tensor for key, tensor in packed.items()}
    config.quantization_config = QUANTIZATION_CONFIGS[method]
    config.save_pretrained(checkpoint_directory)
    save_file(tensors, checkpoint_directory / "model.safetensors")


def measure_gemv_bandwidth(weights):
    """Return the GB/s of one GEMV with each of `weights`, which together far exceed the CPU caches."""
    column_counts = {weight.layout.columns for weight in weights}
    inputs = {column_count: torch.randn(1, column_count) for column_count in column_counts}
    start_time = time.perf_counter()
    for weight in weights:
        ops.linear(inputs[weight.layout.columns], weight)
    return sum(weight.layout.nbytes for weight in weights) / (time.perf_counter() - start_time) / 1e9


@torch.no_grad()
def measure_import(checkpoint_directory, method):
    baseline_mib = read_memory_mib("VmRSS")
    start_time = time.perf_counter()
    model = LlamaForCausalLM.from_pretrained(checkpoint_directory, quantization_config=LowBitConfig())
    seconds = time.perf_counter() - start_time
    model(torch.tensor([[1]]))  # page in the memory-mapped weights
    model_mib = sum(parameter.nbytes for parameter in model.parameters()) / 2**20
    print(f"{method}: loaded in {seconds:.2f} s with {torch.get_num_threads()} threads; model size {model_mib:.0f} MiB")
    overhead_mib = read_memory_mib("VmHWM") - model_mib
    print(f"  peak overhead {overhead_mib:.0f} MiB, including a baseline of {baseline_mib:.0f} MiB before the load")

    imported_weights = [layer.get_packed_weight() for layer in model.modules() if isinstance(layer, QuantizedLayer)]
    shapes = [(weight.layout.rows, weight.layout.columns) for weight in imported_weights]
    templates = {
        shape: quantization.quantize_weight(torch.randn(shape), find_qtype("sym_int4"), balance=True)
        for shape in set(shapes)
    }
    native_weights = [templates[shape]._replace(data=templates[shape].data.clone()) for shape in shapes]
    bandwidths = torch.tensor(
        [[measure_gemv_bandwidth(weights) for weights in (imported_weights, native_weights)] for _ in range(21)]
    )
    imported_rate, native_rate = bandwidths.median(0).values.tolist()
    ratio = imported_rate / native_rate
    print(f"  imported layers {imported_rate:.1f} GB/s, sym_int4 {native_rate:.1f} GB/s: {ratio:.0%}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cache_directory", type=Path)
    parser.add_argument("method", nargs="?", choices=QUANTIZATION_CONFIGS)
    arguments = parser.parse_args()
    for method in [arguments.method] if arguments.method else QUANTIZATION_CONFIGS:
        checkpoint_directory = arguments.cache_directory / method
        for step in (
            [measure_import]
            if (checkpoint_directory / "model.safetensors").exists()
            else [write_checkpoint, measure_import]
        ):
            run_in_subprocess(step, checkpoint_directory, method)  # VmHWM is per process


if __name__ == "__main__":
    main()
