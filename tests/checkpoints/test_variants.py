"""A save never changes the model that another variant in the directory loads as."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from hf_lowbit import LowBitConfig
from tests.support.fake_hub import read_files
from tests.support.models import compute_outputs, load_quantized


@pytest.fixture(scope="module")
def models(float_checkpoint):
    quantized = {
        qtype: load_quantized(float_checkpoint, LowBitConfig(qtype, balance=False)) for qtype in ("sym_int4", "nf4")
    }
    return quantized | {"float": AutoModelForCausalLM.from_pretrained(float_checkpoint)}


def assert_loads_as(directory, variant, model):
    assert torch.equal(
        compute_outputs(AutoModelForCausalLM.from_pretrained(directory, variant=variant)), compute_outputs(model)
    )


@pytest.mark.parametrize(("old", "new"), [("sym_int4", "nf4"), ("float", "nf4"), ("nf4", "float")])
@pytest.mark.parametrize(
    ("old_variant", "new_variant", "shard_size"), [(None, "v1.5", "1GB"), ("a", None, "30KB"), ("a", "a.b", "1GB")]
)
def test_conflicting_save_raises_and_changes_nothing(models, tmp_path, old, new, old_variant, new_variant, shard_size):
    models[old].save_pretrained(tmp_path, variant=old_variant, max_shard_size=shard_size)
    expected = read_files(tmp_path)
    with pytest.raises(ValueError, match=r"another variant.*quantization_config"):
        models[new].save_pretrained(tmp_path, variant=new_variant)
    assert read_files(tmp_path) == expected


def test_variants_with_one_layout_share_a_directory(models, float_checkpoint, tmp_path):
    tuned = load_quantized(float_checkpoint)
    tuned.model.norm.weight.data.mul_(2)
    models["sym_int4"].save_pretrained(tmp_path, max_shard_size="30KB")
    for shard_size in ("1GB", "30KB", "1GB"):
        tuned.save_pretrained(tmp_path, variant="tuned", max_shard_size=shard_size)
        assert_loads_as(tmp_path, None, models["sym_int4"])
        assert_loads_as(tmp_path, "tuned", tuned)
    assert [path.name for path in tmp_path.glob("*tuned*")] == ["model.tuned.safetensors"]
    tuned.config.rms_norm_eps = 0.5
    with pytest.raises(ValueError, match="rms_norm_eps"):
        tuned.save_pretrained(tmp_path, variant="tuned")


def test_only_variant_is_replaced_by_another_qtype(models, tmp_path):
    for qtype, shard_size in (("sym_int4", "1GB"), ("nf4", "30KB")):
        models[qtype].save_pretrained(tmp_path, variant="small", max_shard_size=shard_size)
        assert_loads_as(tmp_path, "small", models[qtype])


def test_float_variants_are_left_to_transformers(models, tmp_path):
    for variant in (None, "copy"):
        models["float"].save_pretrained(tmp_path, variant=variant)
        assert_loads_as(tmp_path, variant, models["float"])
