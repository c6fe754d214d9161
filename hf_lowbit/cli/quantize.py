"""Quantize a model and save it.

MODEL may be a float checkpoint, or a third-party one such as GPTQ or AWQ. OUT gets the weights, the config,
the tokenizer and a model card.

  hf-lowbit quantize HuggingFaceTB/SmolLM2-135M-Instruct smol-int4
  hf-lowbit quantize ./my-model my-model-small --bits 3.8 --push-to-hub me/my-model-small
"""

import argparse
import os
import time
from pathlib import Path, PurePosixPath

from huggingface_hub import HfApi, snapshot_download, split_torch_state_dict_into_shards
from huggingface_hub.utils import validate_repo_id

from hf_lowbit.checkpoints.hub import upload_checkpoint
from hf_lowbit.checkpoints.model_card import CARD_NAME
from hf_lowbit.checkpoints.variants import find_other_variant_files, find_variant_files
from hf_lowbit.config import LowBitConfig
from hf_lowbit.reporting import report

from . import model_arguments
from .output import print_json, print_status

# Only these are copied from MODEL, and pushed. A training run's directory also contains private files.
_PREPROCESSING = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "tekken.json"),
    *("vocab.json", "vocab.txt", "merges.txt", "normalizer.json", "tokenizer.model*", "*piece*.model", "*.tiktoken"),
    *("*.spm", "*processor_config.json", "chat_template.*", "additional_chat_templates/*.jinja"),
)
_CODE = ("tokenization_*.py", "*processing_*.py", "feature_extraction_*.py")
_LICENSES = ("LICENSE*", "NOTICE*", "USE_POLICY*")
_METADATA = ("config.json", "generation_config.json", CARD_NAME)


def _parse_override(text: str) -> tuple[str, str]:
    pattern, _, qtype = text.rpartition("=")
    if not pattern:
        raise argparse.ArgumentTypeError(f"expected PATTERN=QTYPE, not {text!r}")
    return pattern, qtype


def add_arguments(parser: argparse.ArgumentParser) -> None:
    model_arguments.add_model_arguments(parser)
    parser.add_argument("out", metavar="OUT", type=lambda text: Path(text).expanduser(), help="the output directory")
    add = model_arguments.add_size_arguments(parser).add_argument
    add(
        "--block-size", type=int, metavar="N", help="weights under one scale: 16, 32, a multiple of 64, or -1 for a row"
    )
    add("--no-balance", dest="balance", action="store_false", help="round to nearest: faster, less accurate")
    add("--calibration", metavar="FILE", type=Path, help="text, JSON, CSV or Parquet file, or importance matrix")
    add("--skip", action="append", metavar="PATTERN", help="modules that stay float; may be repeated")
    add("--only", action="append", metavar="PATTERN", help="the only modules to quantize; may be repeated")
    add("--override", action="append", metavar="PATTERN=QTYPE", type=_parse_override, help="may be repeated")
    add("--embedding-qtype", metavar="QTYPE", help="of the token embeddings, and of a head tied to them")
    add("--seed", type=int, default=0, help="the random seed for self-calibration")
    add = parser.add_argument_group("saving").add_argument
    add("--overwrite", action="store_true", help="replace the checkpoint in OUT; its card and other files stay")
    add("--max-shard-size", default="50GB", metavar="SIZE", help="of one file of weights (default: 50GB)")
    add("--push-to-hub", metavar="REPO", help="also upload OUT's checkpoint to this repository")
    add("--private", action="store_true", help="if REPO is new, make it private")


def _validate_destination(options: argparse.Namespace) -> None:
    """Raise before the model is loaded if the save or the push cannot succeed."""
    out = options.out
    nearest = next(path for path in (out.absolute(), *out.absolute().parents) if path.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise ValueError(f"{nearest} is not a writable directory.")
    model_directory = Path(options.model, options.subfolder)
    if out.exists() and model_directory.exists() and out.samefile(model_directory):
        raise ValueError("OUT is MODEL's own directory, and the original would be lost. Choose another.")
    if out.exists() and any(out.iterdir()) and not options.overwrite:
        raise ValueError(f"{out} is not empty. Choose another directory, or pass --overwrite.")
    if out.exists() and (variant_files := find_other_variant_files(os.listdir(out), None)):
        raise ValueError(
            f"{out} contains the weight variant {min(variant_files)}, which needs the current config.json."
        )
    if options.private and not options.push_to_hub:
        raise ValueError("--private needs --push-to-hub.")
    if options.push_to_hub:
        validate_repo_id(options.push_to_hub)
        HfApi(token=options.token).whoami()


def _find_files(directory: Path, patterns: tuple[str, ...]) -> set[str]:
    paths = (path for pattern in patterns for path in directory.glob(pattern))
    return {path.relative_to(directory).as_posix() for path in paths if path.is_file()}


def _fetch_auxiliary_files(options: argparse.Namespace) -> dict[str, Path]:
    """Return MODEL's tokenizer, processor and license files by name. A license may also be above `--subfolder`."""
    patterns = _PREPROCESSING + _CODE + _LICENSES
    hub_options = model_arguments.get_hub_options(options)
    subfolder = PurePosixPath(hub_options.pop("subfolder"))
    root = Path(options.model)
    if not root.is_dir():
        allow_patterns = [*_LICENSES, *(str(subfolder / pattern) for pattern in patterns)]
        root = Path(snapshot_download(options.model, allow_patterns=allow_patterns, **hub_options))
    licenses = {name: root / name for name in _find_files(root, _LICENSES)}
    return licenses | {name: root / subfolder / name for name in _find_files(root / subfolder, patterns)}


def _copy_auxiliary_files(source_paths: dict[str, Path], output_directory: Path) -> None:
    """Copy the bytes, because loading and saving a tokenizer can change it."""
    if any(PurePosixPath(name).match(pattern) for name in source_paths for pattern in _PREPROCESSING):
        for name in _find_files(output_directory, _PREPROCESSING) - source_paths.keys():
            (output_directory / name).unlink()  # it would be loaded together with the new tokenizer's files
    for name in source_paths.keys() - _find_files(output_directory, _LICENSES):
        content = source_paths[name].read_bytes()
        target = output_directory / name
        target.parent.mkdir(exist_ok=True)
        target.unlink(missing_ok=True)  # it may be a link to another model's file
        target.write_bytes(content)


def run_command(options: argparse.Namespace) -> None:
    config = LowBitConfig(
        options.qtype,
        bits=options.bits,
        balance=options.balance,
        block_size=options.block_size,
        seed=options.seed,
        modules_to_not_convert=options.skip,
        modules_to_convert=options.only,
        overrides=dict(options.override or ()),
        embedding_qtype=options.embedding_qtype,
        calibration=options.calibration,
    )
    if options.calibration and not options.calibration.is_file():
        raise ValueError(f"The calibration file {options.calibration} does not exist.")
    split_torch_state_dict_into_shards({}, max_shard_size=options.max_shard_size)  # raises on an invalid size
    _validate_destination(options)
    start_time = time.perf_counter()
    out = options.out
    cls = model_arguments.find_saved_class(model_arguments.read_config(options), options.trust_remote_code)
    auxiliary_files = _fetch_auxiliary_files(options)
    model = model_arguments.load_model(options, config, cls)
    old_mtimes = {path.name: path.stat().st_mtime_ns for path in out.glob("*.py")}
    model.save_pretrained(out, max_shard_size=options.max_shard_size)
    code_files = {path.name for path in out.glob("*.py") if old_mtimes.get(path.name) != path.stat().st_mtime_ns}
    _copy_auxiliary_files(auxiliary_files, out)
    filenames = {
        *auxiliary_files,
        *code_files,
        *_find_files(out, _METADATA),
        *find_variant_files(os.listdir(out), None),
    }

    summary = report(model)
    seconds = time.perf_counter() - start_time
    url = None
    if options.push_to_hub:
        print_status(f"Saved to {out}. Uploading to {options.push_to_hub}.")
        push_options = {"token": options.token, "private": options.private or None}
        url = upload_checkpoint(
            out, filenames, options.push_to_hub, commit_message="Upload model", **push_options
        ).commit_url
    if options.json:
        sizes = {"bytes": summary.total_bytes, "bits_per_weight": summary.bits_per_weight}
        print_json({"out": str(out), **sizes, "seconds": seconds, "files": sorted(filenames), "commit": url})
    else:
        size = f"{summary.total_bytes / 2**20:,.1f} MiB, {summary.bits_per_weight:.2f} bits per quantized weight"
        print(f"Saved to {out} in {seconds:.0f} s: {size}." + (f"\nPushed: {url}" if url else ""))
