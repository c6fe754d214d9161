"""Large lookup tables: streaming quantization, memory mapping and placement."""

import errno
import io
import json
import os
import re
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from huggingface_hub import cached_assets_path
from safetensors.torch import load_file, save_file
from torch import nn
from transformers import AutoModelForCausalLM
from transformers.distributed import DistributedConfig

import hf_lowbit
from hf_lowbit import LowBitConfig, quantize, report
from hf_lowbit.conversion import embedding_offload, lookup_tables, table_quantization
from hf_lowbit.formats import BlockedWeight, Encoding, FormatError, Layout
from hf_lowbit.formats.descriptor import append_descriptor
from hf_lowbit.formats.packing import get_tile_data
from hf_lowbit.formats.qtypes import find_qtype
from hf_lowbit.kernels import ops
from hf_lowbit.mapped_files import map_temporary_file
from hf_lowbit.quantization import quantize_weight
from hf_lowbit.quantization.row_shards import RowShards
from hf_lowbit.quantization.streaming import quantize_to_file
from tests.support.models import build_tiny_model, compute_outputs, load_quantized, make_dequantized_model
from tests.support.processes import run_on_ranks

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

MODELS = {
    "qwen4_moe_text": {
        "head_dim": 32,
        "num_hidden_layers": 4,
        "num_experts": 2,
        "num_experts_per_tok": 1,
        "moe_intermediate_size": 64,
        "shared_expert_intermediate_size": 64,
        "linear_key_head_dim": 16,
        "linear_value_head_dim": 16,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 2,
        "hc_lowrank": 16,
        "indexer_head_dim": 32,
        "ple_layer_ids": [2],
        "ple_embed_dim": 256,
        "heads_per_ngram": 1,
        "ngram_vocab_size_base": 17000,
        "split_ngram_parts": 32,
    },
    "gemma4_text": {
        "head_dim": 32,
        "vocab_size_per_layer_input": 34000,
        "hidden_size_per_layer_input": 64,
        "pad_token_id": 3,
    },
}
TABLE_NAMES = {
    "qwen4_moe_text": "model.layers.1.ple.ple_embedding.ngram_embedding",
    "gemma4_text": "model.embed_tokens_per_layer",
}


@pytest.fixture(autouse=True)
def map_small_tables(monkeypatch, tmp_path):
    monkeypatch.setattr(lookup_tables, "MIN_MAPPED_TABLE_SIZE", lookup_tables.MIN_TABLE_SIZE)
    monkeypatch.setattr(
        embedding_offload, "cached_assets_path", partial(cached_assets_path, assets_dir=tmp_path / "assets")
    )


@pytest.fixture(scope="module", params=MODELS)
def checkpoint(request, tmp_path_factory):
    directory = tmp_path_factory.mktemp(request.param)
    build_tiny_model(request.param, **MODELS[request.param]).save_pretrained(directory)
    return directory


def get_table(model):
    return model.get_submodule(TABLE_NAMES[model.config.model_type])


def find_mapping(table):
    """Return the file that backs `table`, or "" for anonymous memory, and the flags of its mapping."""
    address = table.get_packed_weight().data.data_ptr()
    pattern = r"^(\w+)-(\w+)(?: \S+){4} *(.*)\n(?:.*\n)*?VmFlags:(.*)"
    for start, stop, path, flags in re.findall(pattern, Path("/proc/self/smaps").read_text(), re.MULTILINE):
        if int(start, 16) <= address < int(stop, 16):
            return path if path.startswith("/") else "", flags.split()
    raise AssertionError("the table is in no mapping")


@pytest.mark.parametrize("balance", [False, True])
@pytest.mark.parametrize("qtype", ["sym_int6", "asym_int4", "mixed_fp4", "bf16"])
def test_streamed_bytes_equal_whole_quantization(qtype, balance):
    matrix = torch.randn(4203, 1001).bfloat16()  # two chunks, a partial tile and a partial group
    matrix[:, 5] = 0
    matrix[:-1, 7] = 0
    shards = RowShards([part.clone for part in matrix.split([7, 0, 4100, 1, 95])], release=lambda part: None)
    file = io.BytesIO()
    fractions = []
    layout = quantize_to_file(shards, find_qtype(qtype), file, balance=balance, report_progress=fractions.append)
    expected = quantize_weight(matrix, qtype, balance=balance)
    assert layout == expected.layout and len(fractions) == 2
    assert file.getvalue() == append_descriptor(expected).numpy().tobytes()


def test_table_is_mapped_from_load_to_reload(checkpoint, tmp_path):
    float_table = get_table(AutoModelForCausalLM.from_pretrained(checkpoint))
    model = load_quantized(checkpoint)
    table = get_table(model)
    assert report(model)[TABLE_NAMES[model.config.model_type]].qtype == "sym_int6"
    assert (table.num_embeddings, table.padding_idx) == (float_table.num_embeddings, float_table.padding_idx)
    ids = torch.arange(0, table.num_embeddings, 7)
    errors = (table(ids) - float_table(ids)).norm(dim=1)
    assert (errors <= 0.05 * float_table(ids).norm(dim=1)).all()
    expected = compute_outputs(model)
    torch.testing.assert_close(expected, compute_outputs(make_dequantized_model(model)), atol=0.03, rtol=0)

    model.save_pretrained(tmp_path / "saved")
    reloaded = AutoModelForCausalLM.from_pretrained(tmp_path / "saved")
    assert torch.equal(compute_outputs(reloaded), expected)
    for layer, directory in ((table, "assets"), (get_table(reloaded), "saved")):
        path, flags = find_mapping(layer)
        assert path.startswith(str(tmp_path / directory)) and "rr" in flags  # rr: no readahead


def test_table_shards_are_never_concatenated(checkpoint, monkeypatch):
    concatenate = torch.cat
    sizes = [0]

    def record_size(*args, **kwargs):
        result = concatenate(*args, **kwargs)
        sizes.append(result.numel())
        return result

    monkeypatch.setattr(torch, "cat", record_size)
    table = get_table(load_quantized(checkpoint))
    assert max(sizes) < table.weight.numel()


@pytest.mark.parametrize("is_saved", [False, True])
@pytest.mark.parametrize(
    ("embedding_device", "options", "is_mapped", "device_type"),
    [
        (None, {}, True, "cpu"),
        ("disk", {}, True, "cpu"),
        ("cpu", {}, False, "cpu"),
        ("model", {}, True, "meta"),
        (None, {"disable_mmap": True}, False, "cpu"),
    ],
)
def test_table_placement(checkpoint, tmp_path, is_saved, embedding_device, options, is_mapped, device_type):
    expected_model = load_quantized(checkpoint)
    expected_model.save_pretrained(tmp_path / "saved")
    config = LowBitConfig(balance=False, embedding_device=embedding_device)
    model = load_quantized(tmp_path / "saved" if is_saved else checkpoint, config, **options)
    assert torch.equal(compute_outputs(model), compute_outputs(expected_model))
    assert bool(find_mapping(get_table(model))[0]) == is_mapped
    model.to("meta")
    assert get_table(model).weight.device.type == device_type and model.device.type == "meta"


@pytest.mark.parametrize("is_saved", [False, True])
def test_table_stays_on_host_under_device_map(checkpoint, tmp_path, is_saved, device):
    expected_model = load_quantized(checkpoint)
    expected_model.save_pretrained(tmp_path / "saved")
    children = [f"model.{name}" for name, _ in expected_model.model.named_children()]
    offloaded = ("model.layers", "model.embed_tokens_per_layer")
    offloading_map = {name: "disk" if name in offloaded else str(device) for name in [*children, "lm_head"]}
    for index, device_map in enumerate([{"": str(device)}, offloading_map]):
        source = tmp_path / "saved" if is_saved else checkpoint
        model = load_quantized(source, device_map=device_map, offload_folder=tmp_path / "offload")
        ids = torch.arange(4, 12)[None]
        outputs = compute_outputs(model, ids.to(device)).cpu()
        torch.testing.assert_close(outputs, compute_outputs(expected_model, ids), atol=0.03, rtol=0)
        assert find_mapping(get_table(model))[0].startswith(str(tmp_path / ("saved" if is_saved else "assets")))
        model.save_pretrained(tmp_path / str(index))
        reloaded_table = get_table(AutoModelForCausalLM.from_pretrained(tmp_path / str(index)))
        assert torch.equal(reloaded_table.dequantize(), get_table(expected_model).dequantize())


def test_calibrated_load_matches_in_memory_table(checkpoint):
    config = LowBitConfig(embedding_qtype="nf4", modules_to_convert=[*TABLE_NAMES.values(), "q_proj"])
    with pytest.warns(UserWarning, match="no module"):
        loaded = get_table(load_quantized(checkpoint, config))
        in_memory = get_table(quantize(AutoModelForCausalLM.from_pretrained(checkpoint), config))
    assert loaded.labels == in_memory.labels == {"weight": ("nf4", "balanced from the weights")}
    assert torch.equal(loaded.dequantize(), in_memory.dequantize()) and find_mapping(in_memory)[0]


def test_resize_changes_only_per_layer_table(checkpoint):
    model = load_quantized(checkpoint)
    initial_rows = get_table(model).dequantize()
    model.resize_token_embeddings(170, mean_resizing=False)
    is_resized = model.config.model_type == "gemma4_text"
    assert torch.equal(get_table(model).dequantize(), initial_rows[:170] if is_resized else initial_rows)
    assert bool(find_mapping(get_table(model))[0]) != is_resized
    assert compute_outputs(model).shape[-1] == 170


def test_float_table_stays_float_on_reload(checkpoint, tmp_path):
    name = TABLE_NAMES[checkpoint.name.rstrip("0123456789")]
    model = load_quantized(checkpoint, LowBitConfig(balance=False, modules_to_not_convert=[name]))
    model.save_pretrained(tmp_path / "saved")
    reloaded = AutoModelForCausalLM.from_pretrained(tmp_path / "saved")
    assert report(reloaded)[name].qtype is None and torch.equal(compute_outputs(reloaded), compute_outputs(model))


def compare_on_rank(directory):
    lookup_tables.MIN_MAPPED_TABLE_SIZE = lookup_tables.MIN_TABLE_SIZE
    expected = compute_outputs(AutoModelForCausalLM.from_pretrained(directory / "saved"))
    model = AutoModelForCausalLM.from_pretrained(directory / "saved", distributed_config=DistributedConfig(tp_size=2))
    torch.testing.assert_close(compute_outputs(model), expected, atol=0.03, rtol=0)
    assert find_mapping(get_table(model))[0].startswith(str(directory / "saved"))
    model.save_pretrained(directory / "gathered")
    assert torch.equal(compute_outputs(AutoModelForCausalLM.from_pretrained(directory / "gathered")), expected)


@pytest.mark.slow
def test_every_rank_maps_whole_table(checkpoint, tmp_path):
    load_quantized(checkpoint).save_pretrained(tmp_path / "saved")
    run_on_ranks(2, compare_on_rank, tmp_path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda shard: shard[:-1], "in the checkpoint and"),
        (lambda shard: shard[:, :-1], "shard 3 is"),
        (lambda shard: shard.flatten(), "shard 3 is"),
        (lambda shard: shard.to(torch.int8), "not a float weight"),
        (lambda shard: shard * torch.nan, "Cannot quantize .*ngram_embedding"),
    ],
)
@pytest.mark.parametrize("checkpoint", ["qwen4_moe_text"], indirect=True)
def test_invalid_shard_raises(checkpoint, tmp_path, change, message):
    tensors = load_file(checkpoint / "model.safetensors")
    key = TABLE_NAMES["qwen4_moe_text"] + ".shard_3.weight"
    save_file(tensors | {key: change(tensors[key]).contiguous()}, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_bytes((checkpoint / "config.json").read_bytes())
    with pytest.raises(ValueError, match=message):
        load_quantized(tmp_path)


def build_plain_module():
    shapes = {"table": (1 << 15, 128), "positions": (1 << 12, 1024), "narrow": (1 << 20, 4), "tied": (1 << 15, 128)}
    module = nn.ModuleDict({name: nn.Embedding(*shape) for name, shape in shapes.items()})
    module["head"] = nn.Linear(128, 1 << 15, bias=False)
    module["head"].weight = module["tied"].weight
    module["linear"] = nn.Linear(128, 128)
    return module


def test_plain_module_maps_only_large_untied_table(tmp_path):
    module = quantize(build_plain_module(), LowBitConfig(balance=False))
    assert {row.name for row in report(module) if row.qtype} == {"table", "linear"}
    hf_lowbit.save(module, tmp_path / "module.safetensors")
    with torch.device("meta"):
        empty_module = build_plain_module()
    table = hf_lowbit.load(empty_module, tmp_path / "module.safetensors")["table"]
    assert find_mapping(table)[0] == str(tmp_path / "module.safetensors")
    assert torch.equal(table.dequantize(), module["table"].dequantize())


def test_full_disk_leaves_float_module(monkeypatch):
    def raise_disk_full(*args, **kwargs):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(table_quantization, "quantize_to_file", raise_disk_full)
    module = build_plain_module()
    with pytest.raises(OSError, match="HF_ASSETS_CACHE"):
        quantize(module, LowBitConfig(balance=False))
    assert type(module["table"]) is nn.Embedding and type(module["linear"]) is nn.Linear


def test_lookup_reaches_last_row_of_format(tmp_path):
    tile = quantize_weight(torch.randn(16, 64), "sym_int2", balance=False)
    layout = Layout(rows=1 << 30, columns=64, encoding=tile.layout.encoding)
    with open(tmp_path / "sparse", "w+b") as file:
        file.truncate(layout.nbytes)
        file.seek((layout.tile_count - 1) * layout.tile_bytes)
        file.write(get_tile_data(*tile).numpy().data)
        weight = BlockedWeight(layout=layout, data=map_temporary_file(file).view(layout.shape))
    ids = torch.arange(layout.rows - 16, layout.rows)
    assert torch.equal(ops.lookup(ids, weight, torch.float32), ops.dequantize(tile))
    with pytest.raises(FormatError, match="rows must be"):
        Layout(rows=layout.rows + 1, columns=64, encoding=Encoding(bits=2))


@pytest.mark.skipif(sys.version_info < (3, 13), reason="needs mmap.MAP_NORESERVE")
def test_checkpoint_larger_than_memory_loads(checkpoint, tmp_path):
    expected_model = load_quantized(checkpoint)
    expected_model.save_pretrained(tmp_path / "saved", max_shard_size="1MB")
    byte_count = 4 * os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    header = json.dumps({"unused": {"dtype": "U8", "shape": [byte_count], "data_offsets": [0, byte_count]}}).encode()
    with open(tmp_path / "saved/sparse.safetensors", "wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.truncate(8 + len(header) + byte_count)
    index_path = tmp_path / "saved/model.safetensors.index.json"
    index = json.loads(index_path.read_text())
    index["weight_map"]["unused"] = "sparse.safetensors"
    index_path.write_text(json.dumps(index))
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "saved")
    assert torch.equal(compute_outputs(model), compute_outputs(expected_model))
