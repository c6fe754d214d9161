"""Tiny models with outlier channels like those of trained models, accuracy metrics and importance matrix writers."""

import struct

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from hf_lowbit import report
from hf_lowbit.evaluation import compare_predictions, predict_logits
from tests.support.models import build_tiny_model

INPUT_IDS = torch.randint(3, 160, (4, 48), generator=torch.Generator().manual_seed(7))


@torch.no_grad()
def add_outlier_channels(model):
    """Set the weight of every norm to log-normal gains, which creates outlier channels."""
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        if parameter.ndim == 1 and name.endswith("weight"):
            gains = torch.randn(parameter.shape, generator=generator).mul(1.3).exp()
            parameter.copy_(gains / gains.square().mean().sqrt())
    return model


def build_outlier_model(model_type="llama", **options):
    return add_outlier_channels(build_tiny_model(model_type, **{"initializer_range": 0.1} | options))


def compute_kl(reference_directory, model, input_ids=INPUT_IDS):
    reference = AutoModelForCausalLM.from_pretrained(reference_directory)
    return compare_predictions(predict_logits(reference, input_ids), predict_logits(model, input_ids), input_ids).kl


def have_equal_bytes(first, second):
    return all(map(torch.equal, first.state_dict().values(), second.state_dict().values()))


def get_report_notes(model):
    return {row.name: row.note for row in report(model) if row.qtype}


def write_legacy_imatrix(path, entries):
    with open(path, "wb") as file:
        file.write(struct.pack("<i", len(entries)))
        for name, values in entries.items():
            file.write(struct.pack(f"<i{len(name)}sii", len(name), name.encode(), 4, values.size))
            file.write((4 * values).astype("<f4").tobytes())
        file.write(struct.pack("<ii8s", 4, 8, b"text.txt"))
    return path


def write_gguf_imatrix(path, entries):
    import gguf

    writer = gguf.GGUFWriter(path, "")
    writer.add_type("imatrix")
    writer.add_array("imatrix.datasets", ["text.txt"])
    for name, values in entries.items():
        sums = np.atleast_2d(4 * values).astype(np.float32)
        writer.add_tensor(f"{name}.in_sum2", sums)
        writer.add_tensor(f"{name}.counts", np.full((len(sums), 1), 4, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def mutate_bytes(data, rng):
    """Overwrite, delete, insert or truncate at one to three random offsets of `data`."""
    data = bytearray(data)
    for _ in range(rng.randint(1, 3)):
        start = rng.randrange(len(data) + 1)
        size = rng.choice([1, 4, 8])
        integer = rng.choice([0, 1, 4, 9, 2 ** (8 * size - 1), 256**size - 1]).to_bytes(size, "little")
        end = start + size
        edits = [(end, integer), (end, rng.randbytes(size)), (end, b""), (start, integer), (len(data), b"")]
        stop, replacement = rng.choice(edits)
        data[start:stop] = replacement
    return data
