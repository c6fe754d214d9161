"""Quantize a tiny model of every type that Transformers has, and write the support table of docs/models.md.

python -m tests.sweep                   # every type; rewrites the table
python -m tests.sweep --journal FILE    # the same, but skips the types that FILE records as completed
python -m tests.sweep llama bert        # only these, with tracebacks
"""

import argparse
import gc
import json
import resource
import signal
import sys
import tempfile
import time
import traceback
import warnings
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

import transformers
from huggingface_hub import constants

from hf_lowbit import LowBitConfig, model_patches
from tests.support.families import FAMILIES, build_family
from tests.support.parity import (
    REFERENCE_TOLERANCE,
    ParityChecker,
    compute_quantized_fraction,
    compute_unmasked_error,
    run_forward,
)
from tests.support.tiny_models import (
    MODEL_TYPES,
    SIZE_CANDIDATES,
    build_reduced_model,
    get_model_class,
    make_model_inputs,
)

DOC_PATH = Path(__file__).parents[1] / "docs" / "models.md"
TABLE_MARKER = "<!-- Written by `python -m tests.sweep`. -->"
CPU_TIMEOUT_SECONDS = 2
MAX_MEMORY_BYTES = 6 << 30  # limits for building and running one float model
SENSITIVE = "Exact with float activations; the random model amplifies their rounding to 8 bits past 5%"
NOT_BUILT = "No tiny float model could be built and run, so not tried"


def raise_timeout(*_):
    raise TimeoutError


def build_float_model(model_type, directory):
    """Return a saved and reloaded float model with its inputs, or the reason why none could be built."""
    with suppress(Exception):
        get_model_class(model_type)  # imports the model before the timeout starts
    reasons = []
    for sizes in SIZE_CANDIDATES:
        signal.setitimer(signal.ITIMER_PROF, CPU_TIMEOUT_SECONDS)
        try:
            model, inputs = (
                build_family(model_type) if model_type in FAMILIES else (build_reduced_model(model_type, sizes), None)
            )
            inputs = inputs or make_model_inputs(model)
            model.save_pretrained(directory)  # first, since RWKV changes its weights when it runs
            output = run_forward(model, inputs)
            if output.isnan().any() or not output.any():
                raise ValueError("its output is NaN or zero")
            if (
                compute_unmasked_error(run_forward(type(model).from_pretrained(directory), inputs), output)
                < REFERENCE_TOLERANCE
            ):
                return type(model).from_pretrained(directory), inputs
            return "the float model changes when it is saved and loaded"
        except Exception as error:
            reasons.append(f"{error!r:.140} in {traceback.extract_tb(error.__traceback__)[-1].name}")
        finally:
            signal.setitimer(signal.ITIMER_PROF, 0)
    return reasons[0]


def can_reference_generate(parity):
    """Return whether the float model can generate from `parity.inputs`."""
    try:
        return parity.generate(parity.inputs, parity.reference, output_hidden_states=True)[1].isfinite().any()
    except Exception:
        return False


def check_float_activations(original, inputs, directory):
    """With fp16 weights the same patches and graphs run, but no activation is quantized."""
    parity = ParityChecker(original, inputs, directory, LowBitConfig("fp16"))
    outputs = (run_forward(model, inputs) for model in (parity.model, parity.reference))
    parity.assert_close("with float activations", *outputs, REFERENCE_TOLERANCE)


def check_model_type(model_type, verbose):
    """Return `(outcome, detail)`, where `outcome` is the table row of `model_type`."""
    with tempfile.TemporaryDirectory() as name:
        if isinstance(built := build_float_model(model_type, Path(name) / "float"), str):
            return NOT_BUILT, built
        try:
            parity = ParityChecker(*built, Path(name))
            parity.check_exact()
            if parity.model.can_generate() and can_reference_generate(parity):
                parity.check_exact_steps()
            quantized_fraction = compute_quantized_fraction(parity.model, parity.original)
            try:
                parity.check_saved()
                parity.check_optimized_kernels()
            except AssertionError as error:
                if not str(error).startswith(("patched against unpatched", "against the float model")):
                    raise
                check_float_activations(*built, Path(name))
                return SENSITIVE, str(error)
        except Exception as error:
            if verbose:
                traceback.print_exc()
            if isinstance(error, AssertionError):
                return "Wrong", str(error)
            return "Refused, naming the layer" if "modules_to_not_convert" in str(error) else "Failed", repr(error)
    if quantized_fraction < 0.8:
        return "Passed, with under 80% of its matrices quantized", f"{quantized_fraction:.0%}"
    return "Passed, with an entry" if model_type in model_patches.entries else "Passed, with no entry", ""


def format_table(results):
    rows = defaultdict(list)
    for model_type, (outcome, _) in sorted(results.items()):
        rows[outcome].append(model_type)
    tested_count = len(results) - len(rows[NOT_BUILT])
    passed_count = sum(len(names) for outcome, names in rows.items() if outcome.startswith("Passed"))
    order = sorted(rows, key=lambda outcome: (outcome == NOT_BUILT, not outcome.startswith("Passed"), outcome))
    lines = [
        f"With Transformers {transformers.__version__}, {passed_count} of {tested_count} types pass "
        f"({passed_count / tested_count:.1%}).",
        "",
        "| Result | Count | Model types |",
        "|---|---|---|",
        *(f"| {outcome} | {len(rows[outcome])} | {', '.join(rows[outcome])} |" for outcome in order),
    ]
    return "\n".join(lines)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model_types", nargs="*")
    parser.add_argument("--journal", type=Path)
    arguments = parser.parse_args()
    journal = arguments.journal
    requested_types = arguments.model_types

    constants.HF_HUB_OFFLINE = True  # some default configs name a backbone on the Hub
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    warnings.simplefilter("ignore")
    signal.signal(signal.SIGPROF, raise_timeout)
    resource.setrlimit(resource.RLIMIT_DATA, (MAX_MEMORY_BYTES, MAX_MEMORY_BYTES))

    results = json.loads(journal.read_text()) if journal and journal.exists() else {}
    completed_types = {name for name, (outcome, _) in results.items() if outcome.startswith(("Passed", NOT_BUILT))}
    gc.freeze()
    for model_type in requested_types or [name for name in MODEL_TYPES if name not in completed_types]:
        start = time.process_time()
        outcome, detail = check_model_type(model_type, verbose=bool(requested_types))
        results[model_type] = (outcome, detail)
        print(f"{model_type} ({time.process_time() - start:.1f} s): {outcome}. {detail:.300}", flush=True)
        if journal:
            journal.write_text(json.dumps(results, indent=0))
    if results.keys() >= set(MODEL_TYPES):
        DOC_PATH.write_text(
            f"{DOC_PATH.read_text().partition(TABLE_MARKER)[0]}{TABLE_MARKER}\n\n{format_table(results)}\n"
        )
    return any(outcome in ("Wrong", "Failed") for outcome, _ in results.values())


if __name__ == "__main__":
    sys.exit(main())
