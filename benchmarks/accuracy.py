"""Measure KL divergence against model size, for hf-lowbit and other quantizers, on one language model.

python -m benchmarks.accuracy wikitext-2-test.txt --results kl.json --plot kl.svg --gguf Q4_0.gguf

Pass settings to run only those: sym_int4, bits=4.8, sym_int4,seed=1, sym_int4,dtype=bfloat16, hqq-4.
A setting that is already in the --results file is not measured again.
"""

import argparse
import ast
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from hf_lowbit import LowBitConfig, report
from hf_lowbit.evaluation import compare_predictions, predict_logits, tokenize_windows
from hf_lowbit.formats.qtypes import ALIASES, QTYPES

from .accuracy_peers import FAKE_QUANTIZERS, load_gguf, load_peer
from .accuracy_plot import plot_results

DEFAULT_SETTINGS = [
    *(name for name in QTYPES if name not in ALIASES),
    *("sym_int4,seed=1", "sym_int4,seed=2", "sym_int4,balance=False"),
    *(f"bits={bits}" for bits in (3, 3.8, 4.8, 6)),
    *FAKE_QUANTIZERS,
]
ResultRow = dict[str, Any]


def _parse_value(text: str) -> Any:
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return text


def parse_setting(setting: str, dtype: str = "float32") -> dict[str, Any]:
    """Return `from_pretrained` arguments for `setting`: a comma-separated qtype, dtype and `LowBitConfig` options."""
    parts = [part.partition("=") for part in setting.split(",")]
    options = {name: _parse_value(value) for name, _, value in parts if value}
    qtypes = [name for name, _, value in parts if not value]
    return {"dtype": options.pop("dtype", dtype), "quantization_config": LowBitConfig(*qtypes, **options)}


def load_model(model_id: str, setting: str) -> tuple[Any, ResultRow]:
    if setting.endswith(".gguf") and "calibration=" not in setting:
        model, byte_count = load_gguf(Path(setting))
        return model, {"family": "llama.cpp", "bytes": byte_count}
    if setting in FAKE_QUANTIZERS:
        model, byte_count = load_peer(model_id, setting)
        return model, {"family": setting.split("-")[0], "bytes": byte_count}
    model = AutoModelForCausalLM.from_pretrained(model_id, **parse_setting(setting))
    model_report = report(model)
    return model, {"family": "hf-lowbit", "bytes": model_report.total_bytes, "bits": model_report.bits_per_weight}


class DivergenceEvaluator:
    """Compares a model's predictions on `text` with those of the fp32 model `model_id`."""

    def __init__(self, model_id: str, text: str) -> None:
        self.model_id = model_id
        self.input_ids = tokenize_windows(AutoTokenizer.from_pretrained(model_id), text)
        self.reference = self._predict_reference(self.input_ids)

    def _predict_reference(self, input_ids: torch.Tensor) -> list[torch.Tensor]:
        return list(predict_logits(AutoModelForCausalLM.from_pretrained(self.model_id, dtype=torch.float32), input_ids))

    def measure_divergence(self, model: Any, stepwise: bool = False) -> ResultRow:
        return compare_predictions(
            self.reference, predict_logits(model, self.input_ids, stepwise), self.input_ids
        )._asdict()

    def measure_conditions(self, model: Any) -> Iterator[tuple[str, float]]:
        """Yield the KL divergence on the same tokens as one long context, token by token, and in bf16."""
        concatenated_ids = self.input_ids.view(1, -1)
        yield (
            "long",
            compare_predictions(
                self._predict_reference(concatenated_ids), predict_logits(model, concatenated_ids), concatenated_ids
            ).kl,
        )
        yield "stepwise", self.measure_divergence(model, stepwise=True)["kl"]
        for parameter in model.parameters():  # like `dtype=`, this leaves the RoPE frequencies in fp32
            parameter.data = parameter.data.bfloat16() if parameter.is_floating_point() else parameter.data
        model.get_input_embeddings().bfloat16()
        yield "bf16", self.measure_divergence(model)["kl"]


def format_table(results: dict[str, ResultRow]) -> Iterator[str]:
    yield "| Setting | Bits per weight | MiB | KL | Top-1 agreement | Long, stepwise, bf16 |\n|---|---|---|---|---|---|"
    for setting, row in results.items():
        bits = f"{row['bits']:.2f}" if "bits" in row else ""
        condition_cells = ", ".join(f"{row[key]:.3g}" for key in ("long", "stepwise", "bf16") if key in row)
        metric_cells = f"{row['bytes'] / 2**20:.1f} | {row['kl']:.3g} | {row['agreement']:.0%}"
        yield f"| `{setting}` | {bits} | {metric_cells} | {condition_cells} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path)
    parser.add_argument("settings", nargs="*", default=DEFAULT_SETTINGS)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--gguf", nargs="+", default=[], help="the same model, quantized by llama.cpp")
    parser.add_argument("--conditions", action="store_true", help="also at 2,048 tokens, token by token, and in bf16")
    parser.add_argument("--results", type=Path, help="a JSON file that stores the results for this model and text")
    parser.add_argument("--plot", type=Path)
    arguments = parser.parse_args()

    results = json.loads(arguments.results.read_text()) if arguments.results and arguments.results.exists() else {}
    evaluator = None
    for setting in (*arguments.settings, *arguments.gguf):
        label = Path(setting).stem if setting in arguments.gguf else setting
        if label in results and (not arguments.conditions or "long" in results[label]):
            continue
        evaluator = evaluator or DivergenceEvaluator(arguments.model, arguments.text.read_text(encoding="utf-8-sig"))
        model, row = load_model(arguments.model, setting)
        results[label] = (
            row
            | evaluator.measure_divergence(model)
            | dict(evaluator.measure_conditions(model) if arguments.conditions else ())
        )
        if arguments.results:
            arguments.results.write_text(json.dumps(results, indent=1))
    print(*format_table(results), sep="\n")
    if arguments.plot:
        plot_results(results, arguments.model, arguments.plot)


if __name__ == "__main__":
    main()
