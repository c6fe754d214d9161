"""List a checkpoint's layers, without loading its weights.

It shows each weight's qtype, its size and its quantization method, or why it stayed float.

  hf-lowbit inspect smol-int4
  hf-lowbit inspect me/my-model-small --json
"""

import argparse
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict
from pathlib import Path, PurePosixPath
from typing import Any

from huggingface_hub import HfApi, is_offline_mode
from transformers.utils import CONFIG_NAME, SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, cached_file

from hf_lowbit.checkpoints import metadata, single_file
from hf_lowbit.config import QUANT_METHOD, LowBitConfig, read_json
from hf_lowbit.formats import FormatError
from hf_lowbit.formats.descriptor import has_descriptor_rows
from hf_lowbit.mapped_files import MappedFiles
from hf_lowbit.reporting import LayerReport, Report

from . import model_arguments
from .output import print_json

TensorSizes = dict[str, tuple[tuple[int, ...], int]]  # name: (shape, byte count)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    help_text = "a checkpoint directory, a repository id on the Hub, or a file that hf_lowbit.save wrote"
    parser.add_argument("path", metavar="PATH", type=model_arguments.parse_source, help=help_text)
    model_arguments.add_hub_arguments(parser)


def _resolve_file(source: str, filename: str, hub_options: dict[str, Any]) -> str:
    if (path := cached_file(source, filename, _raise_exceptions_for_missing_entries=False, **hub_options)) is None:
        raise FileNotFoundError(f"Cannot find {PurePosixPath(hub_options['subfolder'], filename)} in {source}.")
    return path


def _read_json_object(path: str) -> dict[str, Any]:
    try:
        return dict(read_json(path))
    except (ValueError, TypeError) as error:
        raise FormatError(f"{path} is not a JSON object: {error}") from error


def _parse_config(fields: dict[str, Any], source: str) -> LowBitConfig:
    quantization = fields.get("quantization_config") or {}
    if (method := quantization.get("quant_method")) != QUANT_METHOD:
        problem = f"was quantized with {method}" if method else "is a float checkpoint"
        raise ValueError(f"{source} {problem}. `hf-lowbit quantize` converts it to an hf-lowbit checkpoint.")
    return LowBitConfig.from_dict(quantization)


def _read_local_sizes(paths: Iterable[str]) -> TensorSizes:
    return {name: (tuple(tensor.shape), tensor.nbytes) for name, tensor in MappedFiles(paths).tensors.items()}


def _read_checkpoint(source: str, hub_options: dict[str, Any]) -> tuple[LowBitConfig, TensorSizes]:
    if Path(source).is_file():
        return single_file.read_module_file(source)[0], _read_local_sizes([source])
    fields = _read_json_object(_resolve_file(source, CONFIG_NAME, hub_options))
    config = _parse_config(fields, source)
    is_local = Path(source).is_dir() or hub_options["local_files_only"] or is_offline_mode()
    api = HfApi(token=hub_options["token"])
    revision = hub_options["revision"]
    subfolder = PurePosixPath(hub_options["subfolder"])

    def has_file(filename: str) -> bool:
        if is_local:
            return bool(cached_file(source, filename, _raise_exceptions_for_missing_entries=False, **hub_options))
        return api.file_exists(source, str(subfolder / filename), revision=revision)

    candidates = filter(has_file, (SAFE_WEIGHTS_NAME, SAFE_WEIGHTS_INDEX_NAME))
    entry_name = fields.get("transformers_weights") or next(candidates, SAFE_WEIGHTS_NAME)
    filenames = {entry_name}
    if entry_name.endswith(".json"):
        filenames = set(_read_json_object(_resolve_file(source, entry_name, hub_options))["weight_map"].values())
    if is_local:
        return config, _read_local_sizes(_resolve_file(source, filename, hub_options) for filename in filenames)
    headers = (
        api.parse_safetensors_file_metadata(source, str(subfolder / name), revision=revision) for name in filenames
    )
    return config, {
        name: (tuple(tensor.shape), tensor.data_offsets[1] - tensor.data_offsets[0])
        for header in headers
        for name, tensor in header.tensors.items()
    }


def _make_sort_key(name: str) -> list[str]:
    """Sort `layers.2` before `layers.10`."""
    return [part.zfill(12) if part.isdecimal() else part for part in name.split(".")]


def _list_layers(fields: Mapping[str, Any], stored: TensorSizes) -> Iterator[LayerReport]:
    packed = metadata.parse_weight_metadata(fields)
    reasons = metadata.parse_skip_reasons(fields)
    ties: dict[str, list[str]] = {}
    names = list(packed)
    for index, name in enumerate(names):  # the names of a tied weight are adjacent, and only one is stored
        if name not in stored:
            nearest = (*reversed(names[:index]), *names[index:])
            stored_name = next((other for other in nearest if other in stored and packed[other] == packed[name]), None)
            if stored_name is None:
                raise FormatError(f"{name!r}: the checkpoint describes this weight, but does not contain it")
            ties.setdefault(stored_name, []).append(name.removesuffix(".weight"))
    for name in sorted(stored, key=_make_sort_key):
        shape, size = stored[name]
        layer = name.removesuffix(".weight")
        if name in packed:
            weight = packed[name]
            layout = weight.layout
            if size != math.prod(shape) or not (shape == layout.shape or has_descriptor_rows(layout, shape)):
                raise FormatError(f"{name!r}: its bytes do not match their description")
            size = layout.nbytes
            shape = ((layout.experts,) if layout.experts else ()) + (layout.rows, layout.columns)
            bits = 8 * size / math.prod(shape)
            tied = tuple(ties.get(name, ()))
            yield LayerReport(
                name=layer, shape=shape, bytes=size, qtype=weight.qtype, bits=bits, note=weight.note, tied=tied
            )
        elif len(shape) > 1:
            yield LayerReport(name=layer, shape=shape, bytes=size, note=reasons.get(name.rpartition(".")[0], ""))


def run_command(options: argparse.Namespace) -> None:
    config, stored = _read_checkpoint(options.path, model_arguments.get_hub_options(options))
    layer_reports = tuple(_list_layers(config.description or {}, stored))
    vector_bytes = sum(size for shape, size in stored.values() if len(shape) < 2)
    summary = Report(layers=layer_reports, total_bytes=vector_bytes + sum(row.bytes for row in layer_reports))
    if options.json:
        layers = [{key: value for key, value in asdict(row).items() if key != "backend"} for row in summary]
        sizes = {"bytes": summary.total_bytes, "bits_per_weight": summary.bits_per_weight}
        print_json({"config": repr(config), **sizes, "layers": layers})
    else:
        print(f"{summary}\nMade with {config!r}")
