"""Measure one Transformers backend through `from_pretrained` and `generate`, in the calling process."""

import statistics
import time
from argparse import Namespace
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

from .machine import measure_bandwidth_utilization, measure_seconds, read_memory_mib

PROMPT_LENGTH = 512
DECODE_LENGTH = 128
SHORT_DECODE_LENGTH = 32
LONG_CONTEXT_LENGTH = 4096
BATCH_SIZE = 8


def _make_quantization_config(backend: str) -> Any:
    """Import only the library of `backend`, so that no other one patches Transformers or uses memory."""
    if backend == "bf16":
        return None
    if backend == "bitsandbytes":
        import_module("bitsandbytes")
        options = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_compute_dtype": torch.bfloat16}
        return transformers.BitsAndBytesConfig(load_in_4bit=True, **options)
    if backend == "torchao":
        config_class = import_module("torchao.prototype.quantization.int4").PrototypeInt4WeightOnlyConfig
        return transformers.TorchAoConfig(config_class(group_size=32))
    from hf_lowbit import LowBitConfig

    if backend.startswith("bits="):
        return LowBitConfig(bits=float(backend.removeprefix("bits=")))
    return LowBitConfig(backend)


class _TimestampStreamer:
    """Records the time at which `generate` streams the prompt, and then each token."""

    def __init__(self) -> None:
        self.timestamps: list[float] = []

    def put(self, _: object) -> None:
        self.timestamps.append(time.perf_counter())

    def end(self) -> None:
        pass


def generate_tokens(model: Any, prompt_length: int, decode_length: int, batch_size: int = 1, **options: Any) -> None:
    input_ids = torch.randint(100, 4000, (batch_size, prompt_length))
    defaults = {"do_sample": False, "pad_token_id": 0, "min_new_tokens": decode_length, "max_new_tokens": decode_length}
    output_ids = model.generate(input_ids, attention_mask=torch.ones_like(input_ids), **defaults | options)
    if (token_count := output_ids.shape[1] - prompt_length) != decode_length:
        raise RuntimeError(f"generate returned {token_count} new tokens, but decode_length is {decode_length}")


@torch.no_grad()
def _measure_verification_cost(model: Any) -> float:
    """Return the median latency ratio of a 4-token to a 1-token forward pass, as in speculative decoding."""
    input_ids = torch.randint(100, 4000, (1, 64))
    kv_cache = DynamicCache(config=model.config)

    def time_forward(token_count: int) -> float:
        return measure_seconds(lambda: model(input_ids[:, :token_count], None, None, kv_cache))

    time_forward(64)
    return statistics.median(time_forward(4) / time_forward(1) for _ in range(21))


def _measure_throughputs(model: Any, arguments: Namespace, decode_length: int) -> dict[str, float]:
    def measure_throughput(token_count: int, **options: Any) -> float:
        return token_count / measure_seconds(lambda: generate_tokens(model, **options), arguments.repeats)

    metrics = {
        "decode": measure_throughput(decode_length, prompt_length=1, decode_length=decode_length),
        "prefill": measure_throughput(PROMPT_LENGTH, prompt_length=PROMPT_LENGTH, decode_length=1),
    }
    if arguments.more:
        metrics["top-p"] = measure_throughput(
            decode_length, prompt_length=1, decode_length=decode_length, do_sample=True, top_p=0.9, top_k=0
        )
        metrics["batch"] = measure_throughput(
            BATCH_SIZE * SHORT_DECODE_LENGTH, prompt_length=1, decode_length=SHORT_DECODE_LENGTH, batch_size=BATCH_SIZE
        )
        metrics["verification"] = _measure_verification_cost(model)
        streamer = _TimestampStreamer()
        generate_tokens(model, LONG_CONTEXT_LENGTH, SHORT_DECODE_LENGTH + 1, streamer=streamer)
        start_time, first_token_time, *_, last_token_time = streamer.timestamps
        metrics["long prefill"] = LONG_CONTEXT_LENGTH / (first_token_time - start_time)
        metrics["long decode"] = SHORT_DECODE_LENGTH / (last_token_time - first_token_time)
    return metrics


def _measure_kl_divergence(model: Any, source: str, text_path: Path) -> float:
    from hf_lowbit.evaluation import compare_predictions, predict_logits, tokenize_windows

    input_ids = tokenize_windows(AutoTokenizer.from_pretrained(source), text_path.read_text(encoding="utf-8-sig"))
    float_model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    return compare_predictions(predict_logits(float_model, input_ids), predict_logits(model, input_ids), input_ids).kl


def measure_backend(backend: str, source: str, arguments: Namespace, save_directory: Path | None) -> dict[str, float]:
    """Load `source` with `backend` and save it to `save_directory`, or reload `save_directory` if it exists."""
    is_reload = save_directory is not None and save_directory.exists()
    torch.set_num_threads(arguments.threads)
    torch.manual_seed(0)
    transformers.logging.disable_progress_bar()
    config = _make_quantization_config(backend)
    import_module("transformers.models.llama.modeling_llama")  # exclude the import from the load time
    baseline_mib = read_memory_mib("VmRSS")
    start_time = time.perf_counter()
    options = {} if is_reload or config is None else {"quantization_config": config}
    checkpoint = save_directory if is_reload else source
    model = AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.bfloat16, **options)
    generate_tokens(model, 16, 1)
    metrics = {"reload" if is_reload else "load": time.perf_counter() - start_time}
    if not is_reload:
        metrics["peak"] = read_memory_mib("VmHWM") - baseline_mib
    model_bytes = sum(map(_count_tensor_bytes, model.parameters()))
    metrics["size"] = model_bytes / 2**20
    metrics |= _measure_throughputs(model, arguments, DECODE_LENGTH if save_directory else SHORT_DECODE_LENGTH)
    if save_directory:
        metrics["utilization"] = measure_bandwidth_utilization(
            lambda: generate_tokens(model, 1, SHORT_DECODE_LENGTH), SHORT_DECODE_LENGTH * model_bytes
        )
    if save_directory and not is_reload:
        model.save_pretrained(save_directory)
    if arguments.text and not is_reload:
        metrics["KL"] = _measure_kl_divergence(model, source, arguments.text)
    return metrics


def _count_tensor_bytes(tensor: Any) -> int:
    if hasattr(tensor, "__tensor_flatten__"):  # a tensor subclass that wraps several tensors, as in torchao
        return sum(_count_tensor_bytes(getattr(tensor, name)) for name in tensor.__tensor_flatten__()[0])
    quant_state = getattr(tensor, "quant_state", None)  # bitsandbytes stores its scales in this attribute
    return tensor.nbytes + (0 if quant_state is None else quant_state.absmax.nbytes)
