"""Measure a language model's size, accuracy and speed in several qtypes.

KL is how far the predictions for the next token are from the float model's, in nats: 0 is identical.
It is measured on --text, or else on text that the float model writes. One model is in memory at a time.

  hf-lowbit compare HuggingFaceTB/SmolLM2-135M-Instruct
  hf-lowbit compare ./my-model --qtypes sym_int4 nf4 --bits 3.8 --text notes.txt --plot compare.png
"""

import argparse
import gc
import math
import time
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.utils.logging import tqdm

from hf_lowbit.calibration.synthetic_text import sample_continuation, sample_random_tokens
from hf_lowbit.config import LowBitConfig
from hf_lowbit.evaluation import compare_predictions, predict_logits, tokenize_windows
from hf_lowbit.reporting import format_table, report

from . import model_arguments
from .output import print_json, print_status

_QTYPES = ("sym_int3", "sym_int4", "sym_int5", "sym_int8")
_TEXT_SEED = 1  # differs from the default calibration seed
_NEW_TOKEN_COUNT = 32
_REPEAT_COUNT = 3
_BAR_WIDTH = 24


class ComparisonRow(NamedTuple):
    name: str
    bytes: int
    bits_per_weight: float
    kl: float
    agreement: float
    perplexity: float
    prefill_tokens_per_second: float
    decode_tokens_per_second: float


def add_arguments(parser: argparse.ArgumentParser) -> None:
    model_arguments.add_model_arguments(parser)
    add = parser.add_argument_group("comparing").add_argument
    add("-q", "--qtypes", nargs="+", default=[], metavar="QTYPE", help=f"default, without --bits: {' '.join(_QTYPES)}")
    add("-b", "--bits", nargs="+", default=[], type=float, help="budgets in bits per weight")
    add("--text", metavar="FILE", type=Path, help="a UTF-8 text, whose start is measured on")
    add(
        "--windows",
        type=model_arguments.parse_count,
        default=8,
        metavar="N",
        help="number of text windows (default: 8)",
    )
    add("--length", type=model_arguments.parse_count, default=256, metavar="N", help="tokens per window (default: 256)")
    add("--plot", metavar="FILE", type=Path, help="draw KL and speed against size, as .png, .svg or .pdf")
    add("--overwrite", action="store_true", help="replace the plot's file if it exists")


def _generate_text(model: Any, window_count: int, length: int) -> Tensor:
    generator = torch.Generator().manual_seed(_TEXT_SEED)
    start = sample_random_tokens(model, (window_count, 1), generator)
    with tqdm(total=length - 1, desc="Writing text", unit="token") as bar:
        return sample_continuation(model, start, length, model.device, generator, lambda fraction: bar.update())


def _measure_call_rate(model: Any, prompt: Tensor, new_token_count: int) -> float:
    """Return the best rate of `generate` calls per second. The first call also compiles kernels."""
    prompt = prompt.to(model.device)
    durations = []
    lengths = {"min_new_tokens": new_token_count, "max_new_tokens": new_token_count, "max_length": None}
    for _ in range(_REPEAT_COUNT):
        start = time.perf_counter()
        model.generate(
            prompt, attention_mask=torch.ones_like(prompt), do_sample=False, num_beams=1, pad_token_id=0, **lengths
        ).cpu()
        durations.append(time.perf_counter() - start)
    return 1 / min(durations)


def _measure_model(name: str, model: Any, ids: Tensor, reference: list[Tensor]) -> ComparisonRow:
    """The first model that is measured becomes the `reference`."""
    logits = tqdm(predict_logits(model, ids), total=len(ids), desc=f"Measuring {name}", unit="window")
    if not reference:
        reference += logits
        logits = reference
    metrics = compare_predictions(reference, logits, ids)
    summary = report(model)
    new_token_count = min(_NEW_TOKEN_COUNT, ids.shape[1] - 1)
    return ComparisonRow(
        name=name,
        bytes=summary.total_bytes,
        bits_per_weight=summary.bits_per_weight or 8 * model.dtype.itemsize,
        kl=metrics.kl,
        agreement=metrics.agreement,
        perplexity=metrics.perplexity,
        prefill_tokens_per_second=(ids.shape[1] - 1) * _measure_call_rate(model, ids[:1, 1:], 1),
        decode_tokens_per_second=new_token_count * _measure_call_rate(model, ids[:1, :1], new_token_count),
    )


def _format_table(rows: Sequence[ComparisonRow]) -> str:
    max_kl = max(row.kl for row in rows if math.isfinite(row.kl) or row is rows[0])
    cells: list[tuple[str, ...]] = [
        ("", "MiB", "bits", "KL", "same top token", "perplexity", "prefill/s", "decode/s", "KL, to scale")
    ]
    for name, size, bits, kl, agreement, perplexity, prefill, decode in rows:
        bar = "#" * round(_BAR_WIDTH * kl / max_kl) if 0 < kl <= max_kl else ""
        figures = f"{size / 2**20:,.1f} {bits:.2f} {kl:.4f} {agreement:.1%} {perplexity:.2f} {prefill:.0f} {decode:.1f}"
        cells.append((name, *figures.split(), bar))
    return format_table(cells)


def _validate_plot_path(path: Path, overwrite: bool) -> None:
    if find_spec("matplotlib") is None:
        raise ValueError('--plot needs matplotlib. Install it with `pip install "hf-lowbit[plot]"`.')
    if path.suffix.lower() not in (".png", ".svg", ".pdf") or not path.parent.is_dir() or path.is_dir():
        raise ValueError(f"--plot takes a .png, .svg or .pdf file in an existing directory, not {path}.")
    if path.exists() and not overwrite:
        raise ValueError(f"{path} exists. Choose another name, or pass --overwrite.")


def _save_plot(rows: Sequence[ComparisonRow], title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 4), layout="constrained")
    figure.suptitle(title, parse_math=False)
    accuracy, speed = figure.subplots(1, 2)
    accuracy.set(yscale="log", ylabel="KL from the float model (lower is better)")
    speed.set(ylabel="decoded tokens per second")
    for index, row in enumerate(rows):
        for axes, value in ((accuracy, row.kl), (speed, row.decode_tokens_per_second)):
            if 0 < value < math.inf:
                axes.plot(row.bytes / 2**20, value, "o", color=f"C{index}")
                axes.annotate(row.name, (row.bytes / 2**20, value), (5, 5), textcoords="offset points")
            axes.set(xlabel="MiB", xmargin=0.2, ymargin=0.15)
            axes.grid(alpha=0.3)
    figure.savefig(path, dpi=150)


@torch.no_grad()
def run_command(options: argparse.Namespace) -> None:
    configs = {name: LowBitConfig(name) for name in options.qtypes or (() if options.bits else _QTYPES)}
    configs |= {f"bits={bits:g}": LowBitConfig(bits=bits) for bits in options.bits}
    if options.plot:
        _validate_plot_path(options.plot, options.overwrite)
    model_config = model_arguments.read_causal_config(options)
    if getattr(model_config, "quantization_config", None):
        raise ValueError(f"{options.model} is already quantized. `compare` needs the float model to compare with.")
    length = min(options.length, getattr(model_config.get_text_config(), "max_position_embeddings", options.length))
    if length < 2:
        raise ValueError("--length must be at least 2.")
    ids = None
    if options.text:
        ids = tokenize_windows(
            model_arguments.load_tokenizer(options), options.text.read_text("utf-8-sig"), options.windows, length
        )

    rows: list[ComparisonRow] = []
    reference: list[Tensor] = []
    for name, config in {"float": None, **configs}.items():
        model = model_arguments.load_model(options, config)
        ids = _generate_text(model, options.windows, length) if ids is None else ids
        rows.append(_measure_model(name, model, ids, reference))
        del model
        gc.collect()

    assert ids is not None
    text = str(options.text or "the model's own text")
    if options.json:
        results = [{k: None if v != v or v == math.inf else v for k, v in row._asdict().items()} for row in rows]
        print_json({"model": options.model, "text": text, "tokens": ids.numel(), "results": results})
    else:
        print(f"{_format_table(rows)}\nOn {ids.numel():,} tokens of {text}. Speeds are tokens per second.")
    if options.plot:
        _save_plot(rows, options.model, options.plot)
        print_status(f"The plot is in {options.plot}.")
