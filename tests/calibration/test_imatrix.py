"""llama.cpp's importance matrices, in GGUF and the legacy format."""

import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from hf_lowbit import LowBitConfig, quantize
from hf_lowbit.calibration.imatrix import read_entries
from hf_lowbit.calibration.imatrix_mapping import load_importance_matrix
from tests.support.models import load_quantized
from tests.support.outlier_models import (
    build_outlier_model,
    get_report_notes,
    have_equal_bytes,
    mutate_bytes,
    write_gguf_imatrix,
    write_legacy_imatrix,
)

pytest.importorskip("gguf")
COLUMN_COUNTS = dict.fromkeys(["attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up"], 64) | {
    "ffn_down": 96
}
parametrize_formats = pytest.mark.parametrize("write_imatrix", [write_legacy_imatrix, write_gguf_imatrix])


def make_entries(column_counts=COLUMN_COUNTS, layer_count=2):
    return {
        f"blk.{block}.{name}.weight": np.ones(shape)
        for block in range(layer_count)
        for name, shape in column_counts.items()
    }


def test_important_columns_have_lower_error_in_both_formats(llama, tmp_path):
    weighted_entries = make_entries()
    weighted_entries["blk.1.ffn_down.weight"][:8] = 1000
    legacy_model = load_quantized(
        llama, LowBitConfig(calibration=write_legacy_imatrix(tmp_path / "legacy", weighted_entries))
    )
    gguf_model = load_quantized(
        llama, LowBitConfig(calibration=write_gguf_imatrix(tmp_path / "gguf", weighted_entries))
    )
    assert have_equal_bytes(legacy_model, gguf_model)
    assert sum("importance matrix" in note for note in get_report_notes(gguf_model).values()) == 14
    for index, (low, high) in enumerate([(0.7, 1.4), (0, 0.35)]):
        error = (
            gguf_model.model.layers[index].mlp.down_proj.dequantize()
            - build_outlier_model().model.layers[index].mlp.down_proj.weight
        )
        assert low < error[:, :8].norm(dim=0).mean() / error[:, 8:64].norm(dim=0).mean() < high


@parametrize_formats
@pytest.mark.parametrize(
    ("model_type", "column_counts"),
    [
        ("gpt2", {"attn_qkv": 64, "attn_output": 64, "ffn_up": 64, "ffn_down": 256}),
        ("mixtral", {"ffn_up_exps": (8, 64), "ffn_down_exps": (8, 96)}),
    ],
)
def test_entries_match_gpt2_and_moe_layers(write_imatrix, model_type, column_counts, tmp_path):
    model = quantize(
        build_outlier_model(model_type),
        LowBitConfig(calibration=write_imatrix(tmp_path / "matrix", make_entries(column_counts))),
    )
    assert sum("importance matrix" in note for note in get_report_notes(model).values()) == 2 * len(column_counts)


@parametrize_formats
@pytest.mark.parametrize(
    ("content", "message"),
    [
        (make_entries(layer_count=3), "another model: it has 3 layers, and this one has 2"),
        (make_entries(COLUMN_COUNTS | {"ffn_down": 128}), "another model: blk.0.ffn_down.weight has 128 values"),
        (make_entries({"ssm_in": 64}), "another model: none of its entries"),
        (make_entries() | {"blk.0.attn_q.weight": np.full(64, np.nan)}, "corrupt: 'blk.0.attn_q.weight'"),
        ({}, "no entries"),
    ],
)
def test_mismatched_or_corrupt_matrix_raises(llama, write_imatrix, content, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        load_quantized(llama, LowBitConfig(calibration=write_imatrix(tmp_path / "matrix", content)))


def test_unmatched_entries_are_reported_once_and_float_layers_are_not(llama, tmp_path):
    path = write_gguf_imatrix(tmp_path / "matrix", make_entries() | {"blk.1.ssm_in.weight": np.ones(64)})
    with pytest.warns(UserWarning, match="match no layer") as caught:
        load_quantized(llama, LowBitConfig(calibration=path, modules_to_not_convert=["down_proj"]))
    messages = [str(warning.message) for warning in caught if "match no layer" in str(warning.message)]
    assert messages == [f"1 entries of {path} match no layer and are ignored: 'blk.1.ssm_in.weight'"]


def map_entries(tmp_path, config, column_counts, file_entries):
    """Map `file_entries` to a stub model whose weights have `column_counts`, by module name."""
    model = torch.nn.Module()
    model.config = SimpleNamespace(num_hidden_layers=1, **config)
    targets = []
    for name, column_count in column_counts.items():
        layer = SimpleNamespace(layouts={"weight": SimpleNamespace(experts=0, columns=column_count)})
        targets.append(SimpleNamespace(name=name, role="linear", owners=[(layer, "weight")]))
    file_entries = {f"blk.0.{name}.weight": values for name, values in file_entries.items()}
    return load_importance_matrix(write_gguf_imatrix(tmp_path / "matrix", file_entries), model, targets)


@pytest.mark.parametrize(
    ("module", "entry"),
    [
        ("model.layers.0.self_attn.q_b_proj", "attn_q_b"),
        ("model.layers.0.self_attn.k_proj", "attn_qkv"),
        ("model.language_model.layers.0.mlp.shared_experts.down_proj", "ffn_down_shexp"),
        ("model.layers.0.mlp.experts.gate_up_proj", "ffn_gate_up_exps"),
        ("model.layers.0.block_sparse_moe.experts.gate_up_proj", "ffn_gate_exps"),
        ("model.layers.0.linear_attn.in_proj_qkvz", "attn_qkv"),
        ("model.layers.0.shared_mlp.input_linear", "ffn_up_shexp"),
        ("model.layers.0.feed_forward.down_proj", "ffn_down"),
        ("model.layers.0.mixer.in_proj", "ssm_in"),
        ("h.0.mlp.c_proj", "ffn_down"),
    ],
)
def test_entry_maps_to_its_module_and_not_to_the_vision_tower(module, entry, tmp_path):
    column_counts = {module: 8, "model.vision_tower.encoder.layers.0.self_attn.k_proj": 8}
    imatrix = map_entries(tmp_path, {}, column_counts, {entry: np.ones(8)})
    assert list(imatrix.importance) == [module]
    assert not imatrix.unmatched_entries


@pytest.mark.parametrize(
    ("model_type", "module", "entry", "head_order"),
    [
        ("qwen3_5_text", "linear_attn.out_proj", "ssm_out", [0, 5, 1, 6, 2, 7, 3, 8, 4, 9]),
        ("qwen3_5_moe", "linear_attn.out_proj", "ssm_out", [0, 5, 1, 6, 2, 7, 3, 8, 4, 9]),
        ("plamo", "self_attn.o_proj", "attn_output", [0, 5, 1, 6, 2, 7, 3, 8, 4, 9]),
        ("qwen3_5_text", "self_attn.o_proj", "attn_output", range(10)),
        ("qwen3_next", "linear_attn.out_proj", "ssm_out", range(10)),
    ],
)
def test_columns_are_restored_from_the_converters_head_order(model_type, module, entry, head_order, tmp_path):
    config = {
        "model_type": model_type,
        "num_attention_heads": 10,
        "linear_num_key_heads": 2,
        "linear_value_head_dim": 3,
    }
    expected = np.arange(30.0)
    name = f"model.layers.layers.0.{module}" if model_type == "plamo" else f"model.layers.0.{module}"
    imatrix = map_entries(tmp_path, config, {name: 30}, {entry: expected.reshape(10, 3)[list(head_order)].ravel()})
    assert imatrix.importance[name].tolist() == (4 * expected).tolist()


@parametrize_formats
@pytest.mark.parametrize("iteration_count", [500, pytest.param(50_000, marks=pytest.mark.slow)])
def test_mutated_file_loads_or_raises(write_imatrix, iteration_count, tmp_path):
    path = tmp_path / "matrix"
    rng = random.Random(iteration_count)
    error_count = 0
    valid_content = write_imatrix(path, make_entries({"attn_q": 8}, 2)).read_bytes()
    for _ in range(iteration_count):
        path.write_bytes(mutate_bytes(valid_content, rng))
        try:
            tensors = [torch.tensor(values) for values in read_entries(path).values()]
        except ValueError as error:
            assert str(path) in str(error)
            error_count += 1
        else:
            assert all(values.isfinite().all() and (values >= 0).all() for values in tensors)
    assert iteration_count / 4 < error_count < iteration_count
