"""Editing a checkpoint's files."""

import json
from contextlib import contextmanager

from safetensors.torch import load, save_file


@contextmanager
def edit_config(directory):
    config = json.loads((directory / "config.json").read_bytes())
    yield config
    (directory / "config.json").write_text(json.dumps(config))


@contextmanager
def edit_tensors(directory):
    tensors = load((directory / "model.safetensors").read_bytes())
    yield tensors
    save_file(tensors, directory / "model.safetensors", {"format": "pt"})


def get_stored_tensor(tensor):
    """Return the packed bytes of a quantized weight, or any other tensor itself."""
    return tensor.weight_storage.buffer if hasattr(tensor, "weight_storage") else tensor


def get_mapped_file(tensor):
    """Return the file that `tensor` is mapped from, or "" for anonymous memory. Linux only."""
    with open("/proc/self/maps") as maps:
        for line in maps:
            address_range, *fields = line.split(maxsplit=5)
            start, stop = (int(address, 16) for address in address_range.split("-"))
            if start <= get_stored_tensor(tensor).data_ptr() < stop:
                return fields[-1].strip() if fields[-1].startswith("/") else ""
