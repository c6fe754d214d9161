"""Measure one quantized checkpoint of `benchmarks.architectures`, in the calling process."""

import os
import shutil
from argparse import Namespace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import AutoConfig

from hf_lowbit import report

from .generation import generate_tokens
from .machine import measure_bandwidth_utilization, measure_seconds
from .random_models import get_auto_class, make_tokenizer

VARIANTS = ("lora", "tokenizer", "stop_strings")
LORA_RANK = 16
_FIRST_PROMPT_LENGTH = 16
_FIRST_DECODE_LENGTH = 4


def count_bytes_per_token(model: Any) -> int:
    """Return the parameter bytes that one decode step reads.

    That is the top-k experts of each MoE layer, one row of each embedding that is not also the LM head, and no vision
    tower. The KV cache and recurrent states are not counted.
    """
    config = model.config.get_text_config()
    head_weight = model.get_output_embeddings().weight
    byte_count = 0
    for name, parameter in model.named_parameters():
        path = name.split(".")
        if "visual" in path:
            continue
        if "experts" in path:
            byte_count += parameter.nbytes * config.num_experts_per_tok // parameter.shape[0]
        elif isinstance(model.get_submodule(".".join(path[:-1])), torch.nn.Embedding) and parameter is not head_weight:
            byte_count += parameter.nbytes // parameter.shape[0]
        else:
            byte_count += parameter.nbytes
    return byte_count


def _apply_variant(model: Any, variant: str) -> tuple[Any, dict[str, Any]]:
    """Return the model to call, and the additional arguments of `generate`."""
    if not variant:
        return model, {}
    if variant == "lora":
        from peft import LoraConfig, get_peft_model

        lora_config = LoraConfig(r=LORA_RANK, target_modules="all-linear", init_lora_weights=False)
        return get_peft_model(model, lora_config).eval(), {}
    options = {"tokenizer": make_tokenizer(model.config.get_text_config().vocab_size)}
    return model, options | ({"stop_strings": ["</stop>"]} if variant == "stop_strings" else {})


def _get_fallback_reason(model: Any) -> str:
    """Return why the last call of `model` was not compiled, or an empty string if it was."""
    model_report = report(model)
    if model_report.is_compiled:
        return ""
    reasons = dict.fromkeys(module.fallback_reason for module in model_report.execution if module.has_eager_layers)
    return "; ".join(filter(None, reasons)) or "no module is compiled"


@torch.no_grad()
def _encode_tokens(model: Any, token_count: int) -> torch.Tensor:
    """Return the logits, or the hidden states of an encoder, for `token_count` random tokens."""
    input_ids = torch.randint(100, 4000, (1, token_count))
    return model(input_ids=input_ids, attention_mask=torch.ones_like(input_ids))[0]


def measure_checkpoint(checkpoint_directory: Path, variant: str, arguments: Namespace) -> dict[str, Any]:
    """Return the metrics of one load of `checkpoint_directory`. `variant` is empty or one of `VARIANTS`."""
    torch.set_num_threads(arguments.threads)
    torch.manual_seed(0)
    transformers.logging.disable_progress_bar()
    auto_class = get_auto_class(AutoConfig.from_pretrained(checkpoint_directory))
    base_model = auto_class.from_pretrained(checkpoint_directory, dtype=torch.bfloat16)
    model, options = _apply_variant(base_model, variant)
    for path in checkpoint_directory.glob("*.safetensors"):  # fill the page cache, so that no call waits for the disk
        with path.open("rb") as file, open(os.devnull, "wb") as null_file:
            shutil.copyfileobj(file, null_file)

    def run_model(prompt_length: int, decode_length: int) -> None:
        if base_model.can_generate():
            generate_tokens(model, prompt_length, decode_length, **options)
        else:
            _encode_tokens(model, prompt_length)

    run_short_call = partial(run_model, _FIRST_PROMPT_LENGTH, _FIRST_DECODE_LENGTH)
    metrics: dict[str, Any] = {"first call": measure_seconds(run_short_call) - measure_seconds(run_short_call)}
    fallback_reasons = []
    if base_model.can_generate():
        run_decode = partial(run_model, 1, arguments.decode_length)
        durations: list[float] = []
        bytes_per_token = count_bytes_per_token(model)
        run_model(1, _FIRST_DECODE_LENGTH)
        metrics["utilization"] = measure_bandwidth_utilization(
            lambda: durations.append(measure_seconds(run_decode)),
            arguments.decode_length * bytes_per_token,
            arguments.repeats,
        )
        metrics["decode"] = arguments.decode_length / min(durations)
        metrics["read MiB"] = bytes_per_token / 2**20
        fallback_reasons.append(_get_fallback_reason(model))
    if arguments.prompt_length:
        run_prefill = partial(run_model, arguments.prompt_length, 1)
        run_prefill()
        metrics["prefill"] = arguments.prompt_length / measure_seconds(run_prefill, arguments.repeats)
        fallback_reasons.append(_get_fallback_reason(model))
    metrics["fallback"] = "; ".join(filter(None, dict.fromkeys(fallback_reasons)))
    if not _encode_tokens(model, _FIRST_PROMPT_LENGTH).isfinite().all():
        raise RuntimeError(f"the outputs of {checkpoint_directory} are not finite")
    return metrics
