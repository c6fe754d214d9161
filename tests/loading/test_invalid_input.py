"""Corrupt checkpoints and conflicting options raise an error that names the cause, before any matmul runs."""

import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from hf_lowbit import FormatError, LowBitConfig, report
from hf_lowbit.checkpoints.model_card import build_model_card
from hf_lowbit.formats import FORMAT_VERSION
from tests.support.checkpoints import edit_config, edit_tensors
from tests.support.models import load_quantized

WEIGHT_NAME = "model.layers.1.mlp.up_proj.weight"


def get_weight_metadata(config, name=WEIGHT_NAME):
    return next(entry for entry in config["quantization_config"]["weights"] if name in entry["names"])


@pytest.mark.parametrize("balance", [False, True])
@pytest.mark.parametrize("value", [float("nan"), float("inf")])
def test_non_finite_weight_raises(float_checkpoint, tmp_path, value, balance):
    directory = shutil.copytree(float_checkpoint, tmp_path / "float")
    with edit_tensors(directory) as tensors:
        tensors[WEIGHT_NAME][70, 3] = value
    with pytest.raises(ValueError, match=f"{WEIGHT_NAME}.*(NaN|finite)"):
        load_quantized(directory, LowBitConfig(balance=balance))


def test_float_weight_with_wrong_shape_raises(float_checkpoint, tmp_path):
    directory = shutil.copytree(float_checkpoint, tmp_path / "float")
    with edit_tensors(directory) as tensors:
        tensors[WEIGHT_NAME] = tensors[WEIGHT_NAME][:50].clone()
    with pytest.raises((RuntimeError, ValueError), match=f"mismatched_sizes|{WEIGHT_NAME}"):
        load_quantized(directory)


@pytest.mark.parametrize("byte_count", [0, 5, 300, -1])
@pytest.mark.parametrize("is_saved", [False, True])
def test_truncated_file_raises(float_checkpoint, quantized_checkpoint, tmp_path, byte_count, is_saved):
    file = (
        quantized_checkpoint if is_saved else shutil.copytree(float_checkpoint, tmp_path / "float")
    ) / "model.safetensors"
    file.write_bytes(file.read_bytes()[:byte_count])
    with pytest.raises(FormatError, match=r"model\.safetensors is truncated"):
        load_quantized(file.parent)


@pytest.mark.parametrize("passed_config", [None, LowBitConfig()])
def test_newer_format_version_raises(quantized_checkpoint, passed_config):
    with edit_config(quantized_checkpoint) as config:
        config["quantization_config"] |= {"format_version": FORMAT_VERSION + 1, "an_option_of_the_future": 1}
    with pytest.raises(FormatError, match=rf"format version {FORMAT_VERSION + 1}.*newer hf-lowbit"):
        AutoModelForCausalLM.from_pretrained(
            quantized_checkpoint, **{"quantization_config": passed_config} if passed_config else {}
        )


@pytest.mark.parametrize("change", [{"bits": 8}, {"rows": 1 << 24}, {"block_size": 16}, {"bits": 0}, {"experts": 2}])
def test_metadata_inconsistent_with_bytes_raises(quantized_checkpoint, change):
    with edit_config(quantized_checkpoint) as config:
        get_weight_metadata(config)["layout"] |= change
    with pytest.raises(FormatError, match=r"mlp\.\w+_proj\.weight"):
        AutoModelForCausalLM.from_pretrained(quantized_checkpoint)


@pytest.mark.parametrize("corruption", ["short", "float", "missing", "undescribed", "gone"])
def test_bytes_inconsistent_with_metadata_raise(quantized_checkpoint, corruption):
    with edit_tensors(quantized_checkpoint) as tensors, edit_config(quantized_checkpoint) as config:
        if corruption in ("short", "float"):
            tensors[WEIGHT_NAME] = (
                tensors[WEIGHT_NAME][:-1].clone() if corruption == "short" else tensors[WEIGHT_NAME].float()
            )
        if corruption in ("missing", "gone"):
            del tensors[WEIGHT_NAME]
        if corruption in ("undescribed", "gone"):
            get_weight_metadata(config)["names"].remove(WEIGHT_NAME)
    if corruption == "gone":  # as in a float checkpoint, a weight with no tensor and no metadata is a missing key
        _, info = AutoModelForCausalLM.from_pretrained(quantized_checkpoint, output_loading_info=True)
        assert set(info["missing_keys"]) == {WEIGHT_NAME}
        return
    with pytest.raises(FormatError, match=WEIGHT_NAME):
        AutoModelForCausalLM.from_pretrained(quantized_checkpoint)


@pytest.mark.parametrize("field", ["weights", "the whole config"])
def test_packed_bytes_without_metadata_raise(quantized_checkpoint, field):
    with edit_config(quantized_checkpoint) as config:
        config["quantization_config"].pop(field, None) or config.pop("quantization_config")
    with pytest.raises(FormatError, match=r"packed bytes.*no description"):
        load_quantized(quantized_checkpoint)


def test_conflicting_config_error_names_both(float_checkpoint, tmp_path):
    load_quantized(float_checkpoint, LowBitConfig("sym_int8", balance=False)).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"sym_int8.*sym_int4"):
        load_quantized(tmp_path, LowBitConfig("sym_int4"))
    with pytest.raises(ValueError, match=r"LowBitConfig.*BitsAndBytesConfig"):
        load_quantized(tmp_path, BitsAndBytesConfig(load_in_8bit=True))
    assert report(load_quantized(tmp_path, LowBitConfig(optimize_model=False)))["lm_head"].qtype == "sym_int8"


def test_quantized_checkpoint_is_never_unpickled(quantized_checkpoint, monkeypatch):
    with edit_tensors(quantized_checkpoint) as tensors:
        torch.save(tensors, quantized_checkpoint / "pytorch_model.bin")
    (quantized_checkpoint / "model.safetensors").unlink()
    monkeypatch.setattr(torch, "load", lambda *args, **kwargs: pytest.fail("unpickled"))
    with pytest.raises(FormatError, match="safetensors"):
        AutoModelForCausalLM.from_pretrained(quantized_checkpoint)


def test_calibration_path_in_checkpoint_raises(quantized_checkpoint):
    with edit_config(quantized_checkpoint) as config:
        config["quantization_config"]["calibration"] = str(quantized_checkpoint / "config.json")
    with pytest.raises(ValueError, match="calibration cannot come from"):
        AutoModelForCausalLM.from_pretrained(quantized_checkpoint)


def test_checkpoint_labels_are_escaped(quantized_checkpoint):
    markup = "`\x1b[2J\n# <script>| [link](target)\u202e{{ 7 * 7 }}"
    with edit_config(quantized_checkpoint) as config:
        get_weight_metadata(config).update(qtype=markup, note=markup)
        config["quantization_config"]["modules_to_not_convert"] = [markup]
    model = AutoModelForCausalLM.from_pretrained(quantized_checkpoint)
    report_text = str(report(model))
    card = build_model_card(model).text
    assert len(report_text.splitlines()) == len(report(model)) + 3  # a heading, the total, and the execution
    assert all(char.isprintable() or char == "\n" for char in report_text + card)
    outside_code = "".join(card.split("`")[::2])
    assert "<script>" in card and "<script>" not in outside_code and "[link]" not in outside_code
