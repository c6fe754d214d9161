"""Measure llama.cpp or ik_llama.cpp through `llama-bench` and the executables in its directory."""

import json
import subprocess
import sys
import tempfile
import zlib
from argparse import Namespace
from collections.abc import Callable
from functools import cache, partial
from importlib import import_module
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedConfig

from .generation import BATCH_SIZE, DECODE_LENGTH, LONG_CONTEXT_LENGTH, PROMPT_LENGTH, SHORT_DECODE_LENGTH
from .machine import measure_seconds, run_in_subprocess
from .random_models import make_tokenizer, save_random_model


def _write_float_gguf(source: str, path: Path) -> None:
    """Write Llama `source` to `path` for timing only: it has no tokenizer, and RoPE pairs in Transformers' order."""
    import gguf  # not at module level, because `convert_random_model` needs llama.cpp's own version

    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float16)
    config = model.config
    writer = gguf.GGUFWriter(path, "llama")
    if config.model_type != "llama":
        raise SystemExit(f"--llama-bench requires model_type 'llama', but {source} has {config.model_type!r}")
    writer.add_tokenizer_model("no_vocab")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    name_map = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        values = weight.detach() if weight.ndim > 1 else weight.detach().float()
        writer.add_tensor(name_map.get_name(name, try_suffixes=(".weight",)), values.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def convert_random_model(config: PreTrainedConfig, source_directory: Path, path: Path) -> None:
    """Write a random model of `config` to `path`, in fp16 and without a tokenizer. Call this in a new process.

    `source_directory` is a checkout of llama.cpp, whose converter maps the config and the tensors.
    """
    sys.path[:0] = [str(source_directory), str(source_directory / "gguf-py")]
    conversion = import_module("conversion")
    with tempfile.TemporaryDirectory(dir=path.parent) as checkpoint_directory, torch.inference_mode():
        save_random_model(config, Path(checkpoint_directory))
        make_tokenizer(config.vocab_size).save_pretrained(checkpoint_directory)  # Gemma's converter counts its tokens
        converter_class = conversion.get_model_class(AutoConfig.from_pretrained(checkpoint_directory).architectures[0])
        converter_class.no_mtp = True
        converter = converter_class(Path(checkpoint_directory), import_module("gguf").LlamaFileType.MOSTLY_F16, path)

        def set_vocab() -> None:
            converter.gguf_writer.add_tokenizer_model("no_vocab")
            converter.gguf_writer.add_vocab_size(config.vocab_size)

        converter.set_vocab = set_vocab
        converter.write()


def _run_executable(executable: Path, *options: object) -> subprocess.CompletedProcess[str]:
    with tempfile.TemporaryDirectory() as working_directory:  # ik_llama.cpp writes a log to its working directory
        command = [executable, *map(str, options)]
        return subprocess.run(command, cwd=working_directory, capture_output=True, text=True, check=True)


def quantize_gguf(
    bench_path: Path, write_float_gguf: Callable[[Path], None], gguf_type: str, cache_directory: Path
) -> tuple[Path, dict[str, float]]:
    """Return the GGUF path and its quantization time. The path depends on `bench_path`: forks add tensor types."""
    float_path = cache_directory / "f16.gguf"
    path = cache_directory / f"{gguf_type}-{zlib.crc32(bytes(bench_path)):08x}.gguf"
    if path.exists():
        return path, {}
    partial_path = path.with_suffix(".partial")
    if not float_path.exists():
        write_float_gguf(partial_path)
        partial_path.rename(float_path)
    quantize_seconds = measure_seconds(
        lambda: _run_executable(bench_path.with_name("llama-quantize"), float_path, partial_path, gguf_type)
    )
    return partial_path.rename(path), {"load": quantize_seconds}


def _run_llama_bench(bench_path: Path, path: Path, thread_count: int, repeat_count: int, *options: object) -> float:
    """Return the highest throughput of `repeat_count` runs of the one test that `options` select."""
    common_options = ("-m", path, "-t", thread_count, "-r", repeat_count, "-o", "json")
    output = _run_executable(bench_path, *common_options, *options).stdout
    (row,) = json.loads(output[output.index("[") :])
    return max(row["samples_ts"])


@cache
def _list_repack_choices(bench_path: Path) -> tuple[bool, ...]:
    return (False, True) if "-rtr" in _run_executable(bench_path, "--help").stdout else (False,)


@cache
def _select_options(bench_path: Path, path: Path, thread_count: int, *test_options: object) -> tuple[object, ...]:
    """Return `test_options` with the fastest setting of flash attention and, if supported, of run-time repacking."""
    candidates = [
        (*test_options, "-fa", flash_attention, *("-rtr", 1) * repack)
        for flash_attention in (0, 1)
        for repack in _list_repack_choices(bench_path)
    ]
    options = max(candidates, key=lambda candidate: _run_llama_bench(bench_path, path, thread_count, 1, *candidate))
    print(bench_path, path, "is fastest with", *options, file=sys.stderr)
    return options


def measure_throughputs(
    bench_path: Path, path: Path, arguments: Namespace, prompt_length: int, decode_length: int
) -> dict[str, float]:
    """Return the decode and prefill throughput of the GGUF file `path`, each with its fastest options."""
    tests = {"decode": ("-p", 0, "-n", decode_length)}
    if prompt_length:
        tests["prefill"] = ("-p", prompt_length, "-n", 0)
    metrics = {"size": path.stat().st_size / 2**20}
    for metric_name, test_options in tests.items():
        options = _select_options(bench_path, path, arguments.threads, *test_options)
        metrics[metric_name] = _run_llama_bench(bench_path, path, arguments.threads, arguments.repeats, *options)
    return metrics


def measure_backend(
    bench_path: Path, source: str, gguf_type: str, arguments: Namespace, cache_directory: Path
) -> dict[str, float]:
    """Return the metrics of Llama `source` in `gguf_type`, each the maximum over the options that affect speed."""
    bench_path = bench_path.absolute()
    write_float_gguf = partial(run_in_subprocess, _write_float_gguf, source)
    path, metrics = quantize_gguf(bench_path, write_float_gguf, gguf_type, cache_directory.absolute())
    metrics |= measure_throughputs(bench_path, path, arguments, PROMPT_LENGTH, DECODE_LENGTH)
    batched_bench_path = bench_path.with_name("llama-batched-bench")
    if not (arguments.more and batched_bench_path.exists()):
        return metrics

    def record_maximum(metric_name: str, throughput: float) -> None:
        metrics[metric_name] = max(metrics.get(metric_name, 0), throughput)

    common_options = ("-m", path, "-t", arguments.threads, "-c", LONG_CONTEXT_LENGTH + 512)
    for repack in _list_repack_choices(bench_path):
        for prompt_length, batch_size in ((1, BATCH_SIZE), (LONG_CONTEXT_LENGTH, 1)):
            test_options = ("-npp", prompt_length, "-ntg", SHORT_DECODE_LENGTH, "-npl", batch_size)
            result = _run_executable(batched_bench_path, *common_options, *test_options, *("-rtr",) * repack)
            table_rows = [line for line in (result.stdout + result.stderr).splitlines() if line.startswith("|")]
            cells = table_rows[-1].split("|")
            record_maximum("batch" if batch_size > 1 else "long decode", float(cells[8]))
            if batch_size == 1:
                record_maximum("long prefill", float(cells[6]))
    return metrics
