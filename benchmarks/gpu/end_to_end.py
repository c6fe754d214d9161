"""Times whole models: generation, an encoder's forward pass and QLoRA's training step."""

from argparse import Namespace
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .models import build_bert, build_llama
from .peers import PEERS
from .timing import Result, measure_microseconds


def _make_ids(model: Any, batch_size: int, length: int) -> Tensor:
    return torch.randint(100, model.config.vocab_size, (batch_size, length), device=model.device)


def time_generation(contender: str, settings: Namespace) -> Iterator[Result]:
    """A decoding step is the time of `generate`, minus its time for one new token, over the remaining tokens."""
    if contender in PEERS and not settings.compile:  # their eager steps are bound by Python, as bf16's are
        return
    model = build_llama(contender, settings.layers, settings)
    # With a static cache, Transformers compiles the step and replays it as a CUDA graph.
    cache = "static" if settings.compile and contender != "hf-lowbit" else None
    new_token_count = settings.new_tokens if cache or contender == "hf-lowbit" else min(settings.new_tokens, 16)
    for batch_size, length in ((1, 16), (16, 16), (1, 16384 // settings.shrink**2)):
        ids = _make_ids(model, batch_size, length)
        generate = partial(
            model.generate, ids, attention_mask=torch.ones_like(ids), do_sample=False, cache_implementation=cache
        )
        total = measure_microseconds(partial(generate, max_new_tokens=new_token_count), settings.repeats)
        prefill = measure_microseconds(partial(generate, max_new_tokens=1), settings.repeats)
        step = (total - prefill) / (new_token_count - 1)
        case = f"batch {batch_size}, context {length}"
        yield {"case": f"decode, {case}", "us": step, "tokens/s": 1e6 * batch_size / step}
        yield {"case": f"prefill, {case}", "us": prefill}


def time_encoder(contender: str, settings: Namespace) -> Iterator[Result]:
    if contender in PEERS:
        return
    model = build_bert(contender, settings)
    for batch_size, length in ((1, 128), (64 // settings.shrink, 512 // settings.shrink)):
        forward = partial(model, _make_ids(model, batch_size, length))
        yield {"case": f"batch {batch_size}, length {length}", "us": measure_microseconds(forward, settings.repeats, 3)}


def time_qlora(contender: str, settings: Namespace) -> Iterator[Result]:
    """Time a forward pass, a backward pass and AdamW, with rank-16 adapters on every linear layer of the blocks."""
    if contender not in ("bf16", "hf-lowbit", "bitsandbytes"):
        return
    from peft import LoraConfig, get_peft_model

    is_cuda = settings.device.type == "cuda"
    baseline_bytes = torch.cuda.memory_allocated(settings.device) if is_cuda else 0
    model = build_llama(contender, settings.layers, settings)
    model.is_loaded_in_4bit = contender == "bitsandbytes"  # PEFT selects its adapter layer by this attribute
    model = get_peft_model(model, LoraConfig(r=16, target_modules="all-linear")).train()
    optimizer = torch.optim.AdamW([parameter for parameter in model.parameters() if parameter.requires_grad], 1e-5)
    ids = _make_ids(model, 2, 1024 // settings.shrink)

    def run_step() -> None:
        with torch.enable_grad(), torch.autocast(settings.device.type, torch.bfloat16):
            loss = model(ids, labels=ids, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    if is_cuda:
        torch.cuda.reset_peak_memory_stats(settings.device)
    result: Result = {"case": f"{ids.numel()} tokens", "us": measure_microseconds(run_step, settings.repeats)}
    if is_cuda:
        result["peak GB"] = (torch.cuda.max_memory_allocated(settings.device) - baseline_bytes) / 1e9
    yield result
