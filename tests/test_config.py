import codecs
import copy
import json
import pickle

import pytest
import torch
from transformers import AutoModelForCausalLM

from hf_lowbit import LowBitConfig
from hf_lowbit.module_patterns import matches_subtree
from tests.support.checkpoints import edit_config
from tests.support.models import compute_outputs, load_quantized

CUSTOM_CONFIG = LowBitConfig(
    "nf4", block_size=64, modules_to_not_convert=["层"], overrides={"mlp": "q5_k", "down_proj": "fp8"}
)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"qtype": "sym_int44"}, "sym_int4"),
        ({"qtype": 4}, "Unknown qtype 4"),
        ({"qtype": "nf4", "bits": 4}, "not both"),
        ({"bits": float("nan")}, "bits must be a positive"),
        ({"bits": True}, "bits must be a positive"),
        ({"balance": "no"}, "balance must be True or False"),
        ({"block_size": 48}, "block_size must be"),
        ({"seed": -1}, "seed must be"),
        ({"embedding_device": "cuda"}, "embedding_device must be"),
        ({"embedding_qtype": "int88"}, "sym_int8"),
        ({"overrides": ["mlp"]}, "overrides must map"),
        ({"overrides": {"mlp": "nf5"}}, "nf4"),
        ({"modules_to_convert": []}, "nothing would be quantized"),
        ({"modules_to_not_convert": ["a..b"]}, "dotted module names"),
        ({"modules_to_not_convert": [3]}, "dotted module names"),
        ({"calibration": []}, "calibration is empty"),
        ({"calibration": ["text"], "balance": False}, "needs balance=True"),
    ],
)
def test_invalid_value_raises_with_cause(options, message):
    with pytest.raises(ValueError, match=message):
        LowBitConfig(**options)


def test_misspelled_option_error_suggests_closest_name():
    with pytest.raises(TypeError, match=r"no option 'blocksize'.*block_size"):
        LowBitConfig(blocksize=64)


def test_config_survives_json_copy_and_pickle():
    from_json = LowBitConfig.from_dict(json.loads(json.dumps(CUSTOM_CONFIG.to_dict(), sort_keys=True)))
    for restored in (
        from_json,
        copy.deepcopy(CUSTOM_CONFIG),
        pickle.loads(pickle.dumps(CUSTOM_CONFIG)),
        eval(repr(CUSTOM_CONFIG)),
    ):
        assert restored == CUSTOM_CONFIG
        assert list(restored.overrides) == ["mlp", "down_proj"]


def test_calibration_is_never_saved():
    config = LowBitConfig(calibration=(text for text in ["a private text"]))
    assert copy.deepcopy(config).calibration == ["a private text"]
    assert "private" not in config.to_json_string() + repr(config)


@pytest.mark.parametrize(
    ("pattern", "name", "expected"),
    [
        ("layers.1", "model.layers.1.mlp.weight", True),
        ("layers.1", "model.layers.10.mlp.weight", False),
        ("proj", "model.q_proj.weight", False),
        ("*_proj", "model.q_proj.weight", True),
        ("*.down_proj", "model.layers.0.mlp.down_proj.weight", True),
        ("model.*.mlp", "model.layers.0.mlp.weight", True),
        ("model.*.layers", "model.layers.0", False),
        ("mlp.layers", "model.layers.0.mlp", False),
        ("*a" * 400 + "b", "a" * 500, False),  # these two would hang a backtracking matcher
        ("*." * 400 + "b", "a." * 500 + "a", False),
    ],
    ids=lambda value: str(value)[:40],
)
def test_patterns_match_whole_segments(pattern, name, expected):
    assert matches_subtree(pattern, name) == expected


def rewrite_with_bom_and_crlf(path):
    text = json.dumps(json.loads(path.read_bytes()), indent=2, ensure_ascii=False)
    path.write_bytes(codecs.BOM_UTF8 + f"\n{text}\n\n".replace("\n", "\r\n").encode())


def test_config_file_with_bom_and_crlf_loads(tmp_path):
    (tmp_path / "options.json").write_text(CUSTOM_CONFIG.to_json_string().replace('"nf4"', '" NF4 "'))
    rewrite_with_bom_and_crlf(tmp_path / "options.json")
    assert LowBitConfig.from_json_file(tmp_path / "options.json") == CUSTOM_CONFIG


def test_checkpoint_configs_with_bom_and_crlf_load(quantized_checkpoint):
    expected = compute_outputs(AutoModelForCausalLM.from_pretrained(quantized_checkpoint))
    with edit_config(quantized_checkpoint) as config:
        config["quantization_config"]["qtype"] = "SYM_INT4"
    (quantized_checkpoint / "generation_config.json").write_text('{"max_new_tokens": 3}')
    for name in ("config.json", "generation_config.json"):
        rewrite_with_bom_and_crlf(quantized_checkpoint / name)
    model = load_quantized(quantized_checkpoint, LowBitConfig("Sym_Int4"))
    assert torch.equal(compute_outputs(model), expected)
    assert model.generation_config.max_new_tokens == 3


def test_config_is_reusable_across_models(float_checkpoint, tied_checkpoint):
    config = LowBitConfig(balance=False)
    first = load_quantized(float_checkpoint, config)
    assert config == LowBitConfig(balance=False)
    second = load_quantized(tied_checkpoint, first.config.quantization_config)
    assert torch.equal(compute_outputs(second), compute_outputs(load_quantized(tied_checkpoint)))
