"""Tensor parallelism on CPU ranks, against the same model in one process."""

import copy

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM
from transformers.distributed import DistributedConfig

from hf_lowbit import LowBitConfig, export_float, quantization
from hf_lowbit.importers import ModuleTensors, find_reader, repack_weight
from hf_lowbit.integrations.distributed.shards import Shard, join_shards
from hf_lowbit.kernels import ops
from hf_lowbit.layers import QuantizedLayer
from hf_lowbit.layers.low_rank_linear import add_update
from tests.support.models import INPUT_IDS, compute_outputs, save_tiny_model
from tests.support.processes import run_on_ranks
from tests.support.third_party_checkpoints import save_third_party_checkpoint
from tests.support.third_party_packers import GroupQuantizedMatrix, add_key_prefix, make_gptq_config

# Six heads go to two ranks and to three. A half of 576 cuts a group of 64, and a half of 162 cuts a tile.
WIDE = {"hidden_size": 384, "intermediate_size": 576, "num_attention_heads": 6, "num_key_value_heads": 6}
WIDE |= {"vocab_size": 162, "num_hidden_layers": 1}


def shuffled(rows, columns):
    tensors = add_key_prefix("m", GroupQuantizedMatrix.generate_random(rows, columns, shuffled=True).pack_gptq())
    return repack_weight(find_reader(make_gptq_config(desc_act=True)).read_weight(ModuleTensors(tensors, "m")))


@pytest.mark.parametrize("gathering", [False, True])
@pytest.mark.parametrize("kind", ["sym_int4", "asym_int4_rtn", "shuffled"])
def test_shares_add_up_and_join(kind, gathering):
    weight = shuffled(40, 288) if kind == "shuffled" else quantization.quantize_weight(torch.randn(40, 288), kind)
    whole = ops.dequantize(weight)
    by_rows = [Shard(weight.layout, rows=tuple(range(start, 40, 2))) for start in range(2)]
    by_columns = [
        Shard(weight.layout, columns=range(96 * rank, 96 * rank + 96), group_position=(rank, 3) if gathering else None)
        for rank in range(3)
    ]
    for shares in (by_rows, by_columns):
        pieces = [(share, share.slice_weight(weight)) for share in shares]
        total = torch.zeros_like(whole)
        for share, piece in pieces:
            columns = (
                slice(None)
                if share.gathers_inputs or not share.columns
                else slice(share.columns[0], share.columns.stop)
            )
            total[list(share.rows or range(40)), columns] += ops.dequantize(piece)
        torch.testing.assert_close(total, whole)
        assert join_shards(pieces).layout == weight.layout and torch.equal(ops.dequantize(join_shards(pieces)), whole)


def packed_bytes(model):
    layers = [layer for layer in model.model.layers.modules() if isinstance(layer, QuantizedLayer)]
    return sum(
        layer.get_packed_weight(name).data.untyped_storage().nbytes() for layer in layers for name in layer.layouts
    )


def input_gradient(model):
    embeds = torch.linspace(-1, 1, 8 * model.config.hidden_size).view(1, 8, -1).sin().requires_grad_()
    return torch.autograd.grad(model(inputs_embeds=embeds, labels=INPUT_IDS).loss, embeds)[0]


def load(directory, config, **options):
    return AutoModelForCausalLM.from_pretrained(
        directory, **options, **{"quantization_config": config} if config else {}
    )


def compare(directory, cases):
    count = dist.get_world_size()
    for name, config in cases.items():
        one = load(directory / name, config)
        # Later releases of Transformers split a mixture by experts, earlier ones each expert by its width.
        sizes = {"ep_size": count} if name == "experts" and hasattr(DistributedConfig(), "ep_size") else {}
        spread = load(directory / name, config, distributed_config=DistributedConfig(tp_size=count, **sizes))
        for measure in (compute_outputs, input_gradient):
            assert (measure(spread) - measure(one)).norm() < 0.02 * measure(one).norm(), (name, measure)
        size = sum(
            layout.nbytes for layer in one.model.layers.modules() for layout in getattr(layer, "layouts", {}).values()
        )
        assert packed_bytes(spread) < 1.15 * size / count, name
        assert spread.generate(INPUT_IDS, max_new_tokens=3, min_new_tokens=3).shape == (1, 11)
        before = compute_outputs(spread)
        spread.save_pretrained(directory / f"{name}-from-{count}")
        assert torch.equal(compute_outputs(spread), before), name
        assert torch.equal(compute_outputs(load(directory / f"{name}-from-{count}", None)), compute_outputs(one)), name
        if isinstance(spread.model.embed_tokens, QuantizedLayer):
            with pytest.raises(IndexError):
                spread(torch.tensor([[1000]]))
    for refused in (spread.dequantize, lambda: export_float(spread, directory / "plain")):
        with pytest.raises(ValueError, match="spread over ranks"):
            refused()
    dist.barrier()


def test_two_ranks_match_one_and_what_they_save_loads_on_three(tmp_path):
    save_tiny_model(tmp_path / "float", "qwen2", tie_word_embeddings=True, **WIDE)
    save_third_party_checkpoint(tmp_path / "gptq", **WIDE)
    save_third_party_checkpoint(tmp_path / "experts", model_type="mixtral", **WIDE | {"intermediate_size": 256})
    merged = load(tmp_path / "gptq", LowBitConfig())
    for layer in (merged.model.layers[0].mlp.down_proj, merged.model.layers[0].self_attn.v_proj):
        add_update(layer, torch.randn(4, layer.in_features) / 9, torch.randn(layer.out_features, 4) / 9)
    merged.save_pretrained(tmp_path / "merged")
    cases = {"float": LowBitConfig(), "gptq": LowBitConfig(), "experts": LowBitConfig(), "merged": None}
    run_on_ranks(2, compare, tmp_path, cases)
    assert "lm_head.weight" not in load_file(tmp_path / "float-from-2/model.safetensors")
    run_on_ranks(3, compare, tmp_path, {"float-from-2": None, "merged-from-2": None})


def compare_other_plans(directory):
    compare(directory, {"phi3": LowBitConfig(balance=False), "gemma2": LowBitConfig(balance=False)})
    kinds = [("gemma2", {"fsdp_size": 2})]
    if hasattr(DistributedConfig(), "ep_size"):
        kinds.append(("gpt_oss", {"tp_size": 2, "ep_size": 2}))
    for name, sizes in kinds:
        one = load(directory / name, LowBitConfig(balance=False))
        spread = load(directory / name, LowBitConfig(balance=False), distributed_config=DistributedConfig(**sizes))
        assert (compute_outputs(spread) - compute_outputs(one)).norm() < 0.02 * compute_outputs(one).norm(), name
        spread.save_pretrained(directory / f"{name}-saved")
        assert torch.equal(compute_outputs(load(directory / f"{name}-saved", None)), compute_outputs(one)), name


def test_other_plans(tmp_path):
    for model_type in ("phi3", "gemma2"):
        save_tiny_model(tmp_path / model_type, model_type, head_dim=64, **WIDE)
    save_tiny_model(tmp_path / "gpt_oss", "gpt_oss", num_local_experts=4, num_experts_per_tok=4, head_dim=16)
    run_on_ranks(2, compare_other_plans, tmp_path)


def compare_autotp(directory):
    import deepspeed

    import hf_lowbit

    def split(model):
        return deepspeed.init_inference(model, tensor_parallel={"tp_size": 2}, dtype=torch.float32).module

    for name in ("float", "gptq"):
        one = load(directory / name, LowBitConfig())
        spread = split(copy.deepcopy(one))
        assert type(spread.model.layers[0].mlp.down_proj).__name__ == "LowBitLinearAllreduce"
        assert (compute_outputs(spread) - compute_outputs(one)).norm() < 0.02 * compute_outputs(one).norm(), name
        assert packed_bytes(spread) < 0.6 * packed_bytes(one), name

    floats = load(directory / "float", None)
    expected = compute_outputs(floats)
    quantized = load(directory / "float", LowBitConfig())
    spread = hf_lowbit.quantize(split(floats))
    assert all(row.qtype for row in hf_lowbit.report(spread) if "_proj" in row.name or "lm_head" in row.name)
    assert packed_bytes(spread) < 0.6 * packed_bytes(quantized)
    assert (compute_outputs(spread) - expected).norm() < 1.3 * (compute_outputs(quantized) - expected).norm()
    assert spread.generate(INPUT_IDS, max_new_tokens=3, min_new_tokens=3).shape == (1, 11)


@pytest.mark.slow  # DeepSpeed compiles its shared-memory collectives on first use
def test_deepspeed_before_and_after_quantizing(tmp_path):
    pytest.importorskip("deepspeed")
    save_tiny_model(tmp_path / "float", "qwen2", **WIDE)
    save_third_party_checkpoint(tmp_path / "gptq", **WIDE)
    run_on_ranks(2, compare_autotp, tmp_path)
