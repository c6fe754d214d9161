"""Measure the peak anonymous memory to quantize, save and reload a model with a very large lookup table. Linux only.

    python -m benchmarks.lookup_table

The model is a small random Qwen4 MoE whose bf16 n-gram table has 40 million rows of 64 columns, in 512 files. It takes
10 GB of disk, in a temporary directory that must not be a RAM disk. Each stage runs in a new process, whose RssAnon,
imports included, this process samples every 2 ms. Each stage generates 8 tokens and looks up 1,000 random rows, which
are compared with the float rows. The reload starts with the checkpoint evicted from the page cache, and the bytes that
its lookups read from disk come from /proc/self/io. The exit status is 1 if a peak exceeds 1.5 GiB.
"""

import argparse
import json
import multiprocessing
import os
import re
import shutil
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM

from hf_lowbit import LowBitConfig, report

MAX_ANONYMOUS_MIB = 1536
SHARD_COUNT = 512
LOOKUP_COUNT = 1000
TABLE_NAME = "model.layers.1.ple.ple_embedding.ngram_embedding"
MODEL_OPTIONS = {
    "vocab_size": 256,
    "hidden_size": 128,
    "num_hidden_layers": 4,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
    "shared_expert_intermediate_size": 64,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
    "hc_lowrank": 16,
    "indexer_head_dim": 32,
    "ple_layer_ids": [2],
    "heads_per_ngram": 1,
    "split_ngram_parts": SHARD_COUNT,
    "make_ngram_vocab_size_divisible_by": SHARD_COUNT,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


def generate_rows(indices: Tensor, row_count: int, column_count: int) -> Tensor:
    """Return rows of the float table. Shard `i` is one Gaussian matrix, rotated by `i` rows."""
    shard_rows = row_count // SHARD_COUNT
    first_shard = torch.randn(shard_rows, column_count, generator=torch.Generator().manual_seed(0)) / 50
    return first_shard[(indices - indices // shard_rows) % shard_rows].bfloat16()


def save_float_model(directory: Path, min_row_count: int, column_count: int) -> None:
    config = AutoConfig.for_model(
        "qwen4_moe_text", ngram_vocab_size_base=min_row_count // 2, ple_embed_dim=2 * column_count, **MODEL_OPTIONS
    )
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    row_count = model.get_submodule(TABLE_NAME).num_embeddings
    model.set_submodule(TABLE_NAME, nn.Embedding(SHARD_COUNT, column_count))
    torch.manual_seed(0)
    model.to_empty(device="cpu").init_weights()
    model.save_pretrained(directory / "float")
    path = directory / "float" / "model.safetensors"
    tensors = {key: tensor.clone() for key, tensor in load_file(path).items() if not key.startswith(TABLE_NAME)}
    path.unlink()
    save_file(tensors, path.with_name("layers.safetensors"))
    weight_map = dict.fromkeys(tensors, "layers.safetensors")
    first_shard = generate_rows(torch.arange(row_count // SHARD_COUNT), row_count, column_count)
    for index in range(SHARD_COUNT):
        key = f"{TABLE_NAME}.shard_{index}.weight"
        weight_map[key] = f"table-{index}.safetensors"
        save_file({key: first_shard.roll(index, 0)}, path.with_name(weight_map[key]))
    path.with_suffix(".safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))


def read_process_counter(process_id: int | str, filename: str, field: str) -> int:
    matches = re.findall(rf"^{field}:\s*(\d+)", Path(f"/proc/{process_id}/{filename}").read_text(), re.MULTILINE)
    return int(matches[0]) if matches else 0  # a process that has exited has no memory fields


def exercise_model(model: Any) -> None:
    model.generate(torch.arange(100, 116)[None], max_new_tokens=8, min_new_tokens=8, pad_token_id=0)
    table = model.get_submodule(TABLE_NAME)
    indices = torch.randint(table.num_embeddings, (LOOKUP_COUNT,), generator=torch.Generator().manual_seed(1))
    initial_bytes = read_process_counter("self", "io", "read_bytes")
    rows = table(indices).float()
    read_kib = (read_process_counter("self", "io", "read_bytes") - initial_bytes) / 1024 / LOOKUP_COUNT
    expected = generate_rows(indices, *table.weight.shape).float()
    max_error = ((rows - expected).norm(dim=1) / expected.norm(dim=1)).max()
    row = report(model)[TABLE_NAME]
    print(f"{row.shape[0]:,} x {row.shape[1]} in {row.qtype}: {row.bytes / 2**20:,.0f} MiB")
    print(f"Largest relative error of a row: {max_error:.3f}. Read from disk per lookup: {read_kib:.1f} KiB")


def quantize_and_save(directory: Path) -> None:
    model = AutoModelForCausalLM.from_pretrained(directory / "float", quantization_config=LowBitConfig("sym_int4"))
    exercise_model(model)
    model.save_pretrained(directory / "quantized")


def reload_model(directory: Path) -> None:
    for path in (directory / "quantized").glob("*.safetensors"):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    exercise_model(AutoModelForCausalLM.from_pretrained(directory / "quantized"))


def run_quietly(function: Callable[..., None], *arguments: Any) -> None:
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    function(*arguments)


def measure_peak_anonymous_mib(function: Callable[..., None], *arguments: Any) -> float:
    process = multiprocessing.get_context("spawn").Process(target=run_quietly, args=(function, *arguments))
    process.start()
    peak_kib = 0
    while process.is_alive():
        peak_kib = max(peak_kib, read_process_counter(process.pid or 0, "status", "RssAnon"))
        time.sleep(0.002)
    if process.exitcode:
        sys.exit(f"{function.__name__} exited with status {process.exitcode}")
    return peak_kib / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, default=40_000_000)
    parser.add_argument("--columns", type=int, default=64)
    parser.add_argument("--directory", type=Path, help="contains the temporary directory (default: the system's)")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.directory) as temporary_directory:
        directory = Path(temporary_directory)
        os.environ["HF_ASSETS_CACHE"] = temporary_directory
        required_bytes = 4 * arguments.rows * max(arguments.columns, 64)
        if shutil.disk_usage(directory).free < required_bytes:
            sys.exit(f"{directory} has less than {required_bytes / 1e9:.0f} GB of free space")
        measure_peak_anonymous_mib(save_float_model, directory, arguments.rows, arguments.columns)
        peaks = []
        for stage in (quantize_and_save, reload_model):
            peaks.append(measure_peak_anonymous_mib(stage, directory))
            print(f"{stage.__name__}: peak anonymous memory {peaks[-1]:,.0f} MiB\n", flush=True)
    sys.exit(max(peaks) > MAX_ANONYMOUS_MIB)


if __name__ == "__main__":
    main()
