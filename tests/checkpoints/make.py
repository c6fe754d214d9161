"""Add the stored checkpoints that are missing: python -m tests.checkpoints.make.

An existing checkpoint is never regenerated, because it represents files that users have saved.
"""

from functools import partial
from pathlib import Path

import torch
from safetensors.torch import save_file

import hf_lowbit
from hf_lowbit.conversion.placement import assign_packed_weight
from hf_lowbit.formats import FORMAT_VERSION
from hf_lowbit.layers.low_rank_linear import add_update
from hf_lowbit.layers.tied_weights import find_weight_owners
from tests.support.models import build_tiny_model, compute_outputs, make_dequantized_model
from tests.support.weights import ENCODINGS, EQUALIZED_LAYOUT_FIELDS, make_random_weight

OUTPUT_DIRECTORY = Path(__file__).parent / f"v{FORMAT_VERSION}"
IDS = torch.tensor([[1, 17, 4, 5, 19, 3]])
SIZES = {"vocab_size": 20, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
SIZES |= {"num_key_value_heads": 1, "max_position_embeddings": 8, "initializer_range": 0.2}


def build_small_model(model_type="llama", **options):
    return build_tiny_model(model_type, **SIZES | {"intermediate_size": 136, "tie_word_embeddings": True} | options)


def build_with_layout(encoding, permuted=False, **options):
    """Return a model with random codes in `encoding`, which need not belong to a named qtype."""
    config = hf_lowbit.LowBitConfig(balance=False, modules_to_convert=["down_proj", "embed_tokens"])
    model = hf_lowbit.quantize(build_small_model(), config)
    for seed, owners in enumerate(find_weight_owners(model)):
        old = next(iter(owners.values()))[0].layouts["weight"]
        weight = make_random_weight(
            old.rows, old.columns, encoding, seed, permutation=old.padded_columns * permuted, **options
        )
        assign_packed_weight(owners.values(), weight)
        for layer, _ in owners.values():
            layer.labels = {"weight": (encoding, "random codes")}
    return model


def build_quantized(model_type, **options):
    return hf_lowbit.quantize(build_small_model(model_type, **options))


def build_with_split_gate_up():
    model = build_quantized("mixtral", num_local_experts=3, intermediate_size=16)
    experts = model.model.layers[0].mlp.experts
    gate_up_weight = experts.get_packed_weight("gate_up_proj")
    del experts._parameters["gate_up_proj"]
    experts.set_packed_weight("gate_proj", gate_up_weight.select_rows(range(16)))
    experts.set_packed_weight("up_proj", gate_up_weight.select_rows(range(16, 32)))
    return model


def build_with_low_rank_update():
    model = build_with_layout("uniform4")
    add_update(model.model.layers[0].mlp.down_proj, torch.randn(2, 136), torch.randn(16, 2))
    return model


MODEL_BUILDERS = {
    **{name: partial(build_with_layout, name) for name in ENCODINGS},
    "balanced": partial(build_with_layout, "uniform4", **EQUALIZED_LAYOUT_FIELDS),
    "permuted": partial(build_with_layout, "gptq4", permuted=True),
    "balanced-permuted": partial(build_with_layout, "uniform4", permuted=True, **EQUALIZED_LAYOUT_FIELDS),
    "update": build_with_low_rank_update,
    "llama-shards": partial(build_quantized, "llama", intermediate_size=16, tie_word_embeddings=False),
    "llama-one-file": partial(build_quantized, "llama", intermediate_size=16),
    "gpt2": partial(build_quantized, "gpt2"),
    "experts": partial(build_quantized, "mixtral", num_local_experts=3, intermediate_size=16),
    "experts-halves": build_with_split_gate_up,
}

if __name__ == "__main__":
    for name, build in MODEL_BUILDERS.items():
        if not (directory := OUTPUT_DIRECTORY / name).exists():
            model = build()
            if name.endswith("one-file"):
                model.config.save_pretrained(directory)
                hf_lowbit.save(model, directory)
            else:
                model.save_pretrained(directory, max_shard_size="6KB" if name.endswith("shards") else "1GB")
            for file_name in ("README.md", "generation_config.json"):
                (directory / file_name).unlink(missing_ok=True)
            save_file(
                {"ids": IDS, "logits": compute_outputs(make_dequantized_model(model), IDS)},
                directory / "expected.safetensors",
            )
