"""Generate with a tiny model of every causal LM type, compiled and eagerly, and write the table of docs/models.md.

python -m tests.sweep_runtime               # every type; rewrites the table
python -m tests.sweep_runtime llama gpt2    # only these

The exit status is 1 if a type is wrong, fails, or has eager layers although the table lists it as compiled.
"""

import argparse
import logging
import re
import signal
import sys
import warnings
from collections import defaultdict
from contextlib import suppress

import torch
import transformers
from huggingface_hub import constants
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from hf_lowbit import LowBitConfig, quantize, report
from tests.support.parity import force_eager
from tests.support.tiny_models import SIZE_CANDIDATES, build_reduced_model
from tests.support.weights import compute_relative_error
from tests.sweep import CPU_TIMEOUT_SECONDS, DOC_PATH, raise_timeout

TABLE_PATTERN = re.compile(r"(?s)(<!-- Written by `python -m tests.sweep_runtime`. -->\n).*?(<!-- End of table. -->)")
TOLERANCE = 1e-3  # with fp16 weights no activation is quantized
WHOLE = "One graph"
LAYERS = "One graph for each layer"
EAGER = "Some layers eager"
NOT_BUILT = "No tiny float model could generate, so not tried"
OPTIONS = {"do_sample": False, "min_new_tokens": 5, "max_new_tokens": 5, "pad_token_id": 0}


def make_inputs():
    """Three sequences of 13 tokens: both differ from the traced call, and the tiny models' window of 8 is exceeded."""
    input_ids = torch.randint(3, 100, (3, 13), generator=torch.Generator().manual_seed(0))
    return {
        "input_ids": input_ids,
        "attention_mask": torch.arange(13).expand(3, -1).ge(torch.tensor([[3], [0], [0]])).long(),
    }


def build_float_model(model_type):
    for sizes in SIZE_CANDIDATES[:-1]:
        with suppress(Exception):
            model_class = getattr(transformers, MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[model_type])
            changes = {"is_decoder": True} if hasattr(transformers.CONFIG_MAPPING[model_type], "is_decoder") else {}
            signal.setitimer(signal.ITIMER_PROF, CPU_TIMEOUT_SECONDS)
            try:
                model = build_reduced_model(model_type, sizes, model_class=model_class, **changes)
                model.generate(**make_inputs(), **OPTIONS)
                return model
            finally:
                signal.setitimer(signal.ITIMER_PROF, 0)
    return None


def check_model_type(model_type):
    """Return `(outcome, detail)`, where `outcome` is the table row of `model_type`."""
    if (model := build_float_model(model_type)) is None:
        return NOT_BUILT, ""
    options = make_inputs() | OPTIONS | {"output_logits": True, "return_dict_in_generate": True}

    def force_same_tokens(input_ids, scores):
        return torch.full_like(scores, -torch.inf).scatter(1, actual.sequences[:, input_ids.shape[1], None], 0)

    try:
        model = quantize(model, LowBitConfig("fp16", balance=False))
        actual = model.generate(**options)
        status = report(model)
        with force_eager():
            expected = model.generate(**options, logits_processor=[force_same_tokens])
    except Exception as error:
        return "Failed", repr(error)
    error = compute_relative_error(*(torch.stack(result.logits).clamp_min(-1e4) for result in (actual, expected)))
    if not error < TOLERANCE:
        return "Wrong", f"relative error {error:.2g}"
    reasons = dict.fromkeys(module.fallback_reason for module in status.execution if module.fallback_reason)
    return EAGER if not status.is_compiled else LAYERS if reasons else WHOLE, "; ".join(reasons)


def format_table(rows):
    tested_count = sum(len(names) for outcome, names in rows.items() if outcome != NOT_BUILT)
    compiled_count = len(rows[WHOLE] + rows[LAYERS])
    outcomes = [outcome for outcome in (WHOLE, LAYERS, EAGER, "Wrong", "Failed", NOT_BUILT) if rows[outcome]]
    lines = [
        f"With Transformers {transformers.__version__}, {compiled_count} of {tested_count} causal LM types decode "
        f"with no eager layer ({compiled_count / tested_count:.1%}).",
        "",
        "| Decoding step | Count | Model types |",
        "|---|---|---|",
        *(f"| {outcome} | {len(rows[outcome])} | {', '.join(rows[outcome])} |" for outcome in outcomes),
    ]
    return "\n".join(lines)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model_types", nargs="*")
    requested_types = parser.parse_args().model_types
    constants.HF_HUB_OFFLINE = True
    logging.disable()
    transformers.logging.disable_progress_bar()
    warnings.simplefilter("ignore")
    signal.signal(signal.SIGPROF, raise_timeout)

    rows = defaultdict(list)
    for model_type in requested_types or sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES):
        outcome, detail = check_model_type(model_type)
        rows[outcome].append(model_type)
        print(f"{model_type}: {outcome}. {detail:.300}", flush=True)
    text = DOC_PATH.read_text()
    compiled_cells = re.findall(rf"^\| {WHOLE}.*\| (.*) \|$", text, re.MULTILINE)
    regressions = set(rows[EAGER]).intersection(", ".join(compiled_cells).split(", "))
    if regressions or rows["Wrong"] or rows["Failed"]:
        return f"Not compiled: {sorted(regressions)}. Wrong: {rows['Wrong']}. Failed: {rows['Failed']}"
    if not requested_types:
        DOC_PATH.write_text(TABLE_PATTERN.sub(lambda match: f"{match[1]}\n{format_table(rows)}\n\n{match[2]}", text))
    return 0


if __name__ == "__main__":
    sys.exit(main())
