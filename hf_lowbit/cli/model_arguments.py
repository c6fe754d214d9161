"""The arguments that select, download and quantize a model, and the functions that load it."""

import argparse
import math
import os
from pathlib import Path
from typing import Any

import transformers
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from hf_lowbit.config import DEFAULT_QTYPE, LowBitConfig

_REMOTE_CLASSES = ("AutoModelForCausalLM", "AutoModelForSeq2SeqLM", "AutoModelForImageTextToText", "AutoModel")


def parse_count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number from 1 up, not {text!r}")
    return int(text)


def parse_non_negative_float(text: str) -> float:
    if not 0 <= float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"expected a number from 0 up, not {text!r}")
    return float(text)


def parse_source(text: str) -> str:
    """Expand `~`, and reject a missing path that cannot be a repository id."""
    path = os.path.expanduser(text)
    if not os.path.exists(path) and (os.path.isabs(path) or path.startswith(".") or path.count("/") > 1):
        raise argparse.ArgumentTypeError(f"{text!r} does not exist")
    return path


def add_hub_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("downloading").add_argument
    add("--revision", help="a branch, tag or commit on the Hub")
    add("--subfolder", default="", help="the checkpoint's directory within the repository or directory")
    add("--cache-dir", type=os.path.expanduser, help="the download cache (default: Hugging Face's)")
    add("--local-files-only", action="store_true", help="use the download cache and make no request")
    add("--token", help="a Hub access token (default: HF_TOKEN, or the one from `hf auth login`)")


def get_hub_options(options: argparse.Namespace) -> dict[str, Any]:
    return {
        name: getattr(options, name) for name in ("revision", "subfolder", "cache_dir", "local_files_only", "token")
    }


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", type=parse_source, help="a directory, or a repository id on the Hub")
    add_hub_arguments(parser)
    add = parser.add_argument_group("loading").add_argument
    add("--device", default="auto", help="cpu, cuda, cuda:1 and so on (default: a GPU if there is one)")
    dtypes = ("auto", "bfloat16", "float16", "float32")
    add("--dtype", default="auto", choices=dtypes, help="of activations and float weights (default: the checkpoint's)")
    add("--trust-remote-code", action="store_true", help="run the Python code that comes with the model")


def add_size_arguments(parser: argparse.ArgumentParser) -> Any:
    group = parser.add_argument_group("quantizing")
    add = group.add_mutually_exclusive_group().add_argument
    add("-q", "--qtype", help=f"such as sym_int8, asym_int4, nf4 or fp8 (default: {DEFAULT_QTYPE})")
    add("-b", "--bits", type=float, help="the maximum mean bits per weight; selects a bit width for each layer")
    return group


def _get_load_options(options: argparse.Namespace) -> dict[str, Any]:
    if Path(options.model).is_file():
        raise ValueError(f"{options.model} is a file. Pass the directory that contains the model's config.json.")
    directory = Path(options.model, options.subfolder)
    if Path(options.model).is_dir() and not (directory / "config.json").is_file():
        raise ValueError(f"{directory} contains no config.json, so it is not a Transformers checkpoint.")
    return get_hub_options(options) | {"trust_remote_code": options.trust_remote_code}


def read_config(options: argparse.Namespace) -> Any:
    return AutoConfig.from_pretrained(options.model, **_get_load_options(options))


def find_saved_class(config: Any, trust_remote_code: bool) -> Any:
    """Return the class that saved a checkpoint, so that none of its heads or towers is dropped."""
    name = (config.architectures or [""])[0]
    remote = {auto: path for auto, path in getattr(config, "auto_map", {}).items() if auto.startswith("AutoModel")}
    if remote and trust_remote_code:
        named = [auto for auto, path in remote.items() if path.endswith(f".{name}")]
        preferred = [auto for auto in _REMOTE_CLASSES if auto in (named or remote)]
        return getattr(transformers, (preferred or named or list(remote))[0])
    model_class = getattr(transformers, name, None)
    if isinstance(model_class, type) and issubclass(model_class, transformers.PreTrainedModel):
        return model_class
    is_causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING and ("CausalLM" in name or not name)
    return AutoModelForCausalLM if is_causal else transformers.AutoModel


def read_causal_config(options: argparse.Namespace) -> Any:
    config = read_config(options)
    is_known = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING and not config.is_encoder_decoder
    if not is_known and "AutoModelForCausalLM" not in getattr(config, "auto_map", {}):
        raise ValueError(f"This command needs a causal language model, and {config.model_type} is not one.")
    return config


def load_model(options: argparse.Namespace, config: LowBitConfig | None, cls: Any = AutoModelForCausalLM) -> Any:
    quantization_options = {} if config is None else {"quantization_config": config}
    placement_options = {"device_map": options.device, "dtype": options.dtype}
    return cls.from_pretrained(options.model, **_get_load_options(options), **placement_options, **quantization_options)


def load_tokenizer(options: argparse.Namespace) -> Any:
    tokenizer = AutoTokenizer.from_pretrained(options.model, **_get_load_options(options))
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder):  # what Transformers builds when it finds no files
        raise ValueError(f"{options.model} has no tokenizer files.")
    return tokenizer
