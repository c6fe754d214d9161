"""Measure the latency of encoders, encoder-decoders and a mixture of experts (MoE), quantized and in float.

    python -m benchmarks.families DIRECTORY [--models bert vit] [--batches 1 32] [--formats bf16 int4/bf16]

The first run writes the quantized models to DIRECTORY. After a warm-up, the formats run in interleaved rounds,
and each figure is the median over the rounds.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import (
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForImageClassification,
    AutoModelForSeq2SeqLM,
    AutoModelForSpeechSeq2Seq,
    GenerationMixin,
    Qwen3MoeConfig,
)

from hf_lowbit import LowBitConfig

# A quantized model computes its norms and attention in the dtype after the slash.
FORMATS = {"fp32": torch.float32, "bf16": torch.bfloat16, "int4/fp32": torch.float32, "int4/bf16": torch.bfloat16}
NEW_TOKEN_COUNT = 32
# Four layers of Qwen3-30B-A3B with half of its experts, and a vocabulary that preserves the LM head's FLOP fraction.
MOE_CONFIG = Qwen3MoeConfig(
    num_hidden_layers=4, num_experts=64, num_experts_per_tok=8, head_dim=128, vocab_size=12800, dtype="bfloat16"
)


def make_input_ids(batch_size: int, sequence_length: int) -> torch.Tensor:
    return torch.randint(1000, 10000, (batch_size, sequence_length), generator=torch.Generator().manual_seed(0))


def make_encoder_workload(sequence_length: int, model: Any, batch_size: int) -> Callable[[], object]:
    input_ids = make_input_ids(batch_size, sequence_length)
    return partial(model, input_ids=input_ids, attention_mask=torch.ones_like(input_ids))


def make_image_workload(model: Any, batch_size: int) -> Callable[[], object]:
    return partial(model, pixel_values=torch.randn(batch_size, 3, 224, 224, dtype=model.dtype))


def make_text_generation_workload(sequence_length: int, model: Any, batch_size: int) -> Callable[[], object]:
    input_ids = make_input_ids(batch_size, sequence_length)
    return bind_generate(model, input_ids=input_ids, attention_mask=torch.ones_like(input_ids))


def make_speech_workload(model: Any, batch_size: int) -> Callable[[], object]:
    return bind_generate(model, input_features=torch.randn(batch_size, 80, 3000, dtype=model.dtype))


def bind_generate(model: Any, **inputs: torch.Tensor) -> Callable[[], object]:
    """Bind `inputs` to `GenerationMixin.generate`, so that every format generates `NEW_TOKEN_COUNT` tokens."""
    options = {
        "do_sample": False,
        "min_new_tokens": NEW_TOKEN_COUNT,
        "max_new_tokens": NEW_TOKEN_COUNT,
        "pad_token_id": 0,
    }
    return partial(GenerationMixin.generate, model, **inputs, **options)


@dataclass(frozen=True, kw_only=True)
class BenchmarkCase:
    source: str | None  # None for random weights in the shape of `MOE_CONFIG`
    auto_class: Any
    make_workload: Callable[[Any, int], Callable[[], object]]


BERT_MODEL_ID = "google-bert/bert-base-uncased"
MINILM_MODEL_ID = "sentence-transformers/all-MiniLM-L6-v2"
CASES = {
    "bert-16": BenchmarkCase(
        source=BERT_MODEL_ID, auto_class=AutoModel, make_workload=partial(make_encoder_workload, 16)
    ),
    "bert-128": BenchmarkCase(
        source=BERT_MODEL_ID, auto_class=AutoModel, make_workload=partial(make_encoder_workload, 128)
    ),
    "minilm-16": BenchmarkCase(
        source=MINILM_MODEL_ID, auto_class=AutoModel, make_workload=partial(make_encoder_workload, 16)
    ),
    "minilm-128": BenchmarkCase(
        source=MINILM_MODEL_ID, auto_class=AutoModel, make_workload=partial(make_encoder_workload, 128)
    ),
    "vit": BenchmarkCase(
        source="google/vit-base-patch16-224",
        auto_class=AutoModelForImageClassification,
        make_workload=make_image_workload,
    ),
    "flan-t5": BenchmarkCase(
        source="google/flan-t5-base",
        auto_class=AutoModelForSeq2SeqLM,
        make_workload=partial(make_text_generation_workload, 64),
    ),
    "whisper": BenchmarkCase(
        source="openai/whisper-small", auto_class=AutoModelForSpeechSeq2Seq, make_workload=make_speech_workload
    ),
    "moe": BenchmarkCase(
        source=None, auto_class=AutoModelForCausalLM, make_workload=partial(make_text_generation_workload, 1)
    ),
}


def load_model(case: BenchmarkCase, format_name: str, cache_directory: Path, experts_implementation: str | None) -> Any:
    source = case.source or cache_directory / "moe"
    if case.source is None and not (cache_directory / "moe" / "config.json").exists():
        case.auto_class.from_config(MOE_CONFIG).save_pretrained(source, save_original_format=False)
    if format_name.startswith("int4"):
        quantized_directory = cache_directory / f"{Path(source).name}-int4"
        if not quantized_directory.exists():
            case.auto_class.from_pretrained(source, quantization_config=LowBitConfig("sym_int4")).save_pretrained(
                quantized_directory
            )
        source = quantized_directory
    return case.auto_class.from_pretrained(
        source, dtype=FORMATS[format_name], experts_implementation=experts_implementation
    )


def measure_median_seconds(workloads: dict[str, Callable[[], object]], seconds: float) -> dict[str, float]:
    """Run `workloads` in interleaved rounds for at least `seconds`, and return the median duration of each."""
    durations: dict[str, list[float]] = {format_name: [] for format_name in workloads}
    end_time = time.perf_counter() + seconds
    while True:
        for format_name, workload in workloads.items():
            start_time = time.perf_counter()
            workload()
            durations[format_name].append(time.perf_counter() - start_time)
        if time.perf_counter() > end_time:
            return {format_name: statistics.median(samples) for format_name, samples in durations.items()}


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cache_directory", type=Path)
    parser.add_argument("--models", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 32])
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=list(FORMATS))
    parser.add_argument("--seconds", type=float, default=10, help="minimum duration of each table row")
    parser.add_argument("--experts", help="Transformers' `experts_implementation`, such as eager")
    arguments = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()

    print(f"Milliseconds on {torch.get_num_threads()} threads, with the speedup over the faster float format.\n")
    print("| Model | Batch |", " | ".join(arguments.formats), "|\n|" + "---|" * (2 + len(arguments.formats)))
    for name in arguments.models:
        case = CASES[name]
        models = {
            format_name: load_model(case, format_name, arguments.cache_directory, arguments.experts)
            for format_name in arguments.formats
        }
        for model in models.values():  # warm-up: compile the kernels and page in the memory-mapped weights
            case.make_workload(model, 1)()
        for batch_size in arguments.batches:
            durations = measure_median_seconds(
                {format_name: case.make_workload(model, batch_size) for format_name, model in models.items()},
                arguments.seconds,
            )
            float_seconds = min(
                (seconds for format_name, seconds in durations.items() if "/" not in format_name), default=None
            )
            cells = [
                f"{1000 * seconds:,.1f}"
                + (f" ({float_seconds / seconds:.2f}x)" if float_seconds and "/" in format_name else "")
                for format_name, seconds in durations.items()
            ]
            print(f"| {name} | {batch_size} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
