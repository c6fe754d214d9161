"""`calibration=`: texts, files and model inputs."""

import shutil
import string

import numpy as np
import pytest
import torch
from tokenizers import Tokenizer, models
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

from hf_lowbit import LowBitConfig, quantization, quantize
from tests.support import tiny_models
from tests.support.models import load_quantized
from tests.support.outlier_models import (
    build_outlier_model,
    compute_kl,
    get_report_notes,
    have_equal_bytes,
    write_legacy_imatrix,
)
from tests.support.tokenizer import save_tokenizer

LINES = ["abc cab bca", "cab abc", "ba ab ca"] * 30
ABC_IDS = torch.randint(3, 6, (8, 32), generator=torch.Generator().manual_seed(0))  # the letters a, b and c


@pytest.fixture(scope="module")
def text_model(llama, tmp_path_factory):
    """The directory of the model, with a character-level tokenizer."""
    model_directory = shutil.copytree(llama, tmp_path_factory.mktemp("tokenized") / "model")
    vocabulary = {letter: 3 + index for index, letter in enumerate(string.ascii_letters + " \r\n\ufeff")}
    PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.BPE(vocabulary, []))).save_pretrained(model_directory)
    return model_directory


def load_calibrated(model_directory, data):
    return load_quantized(model_directory, LowBitConfig(calibration=data))


@pytest.mark.parametrize(
    "data",
    [
        LINES,
        ABC_IDS,
        {"input_ids": ABC_IDS, "labels": ABC_IDS},
        list(ABC_IDS.split(2)),
        [{"input_ids": row, "attention_mask": [1] * 32} for row in ABC_IDS.tolist()],
        [{"text": line, "source": "letters"} for line in LINES],
        ABC_IDS.tolist(),
        ABC_IDS.numpy(),
    ],
    ids=["texts", "tensor", "labelled", "batches", "rows", "text rows", "lists", "array"],
)
def test_calibration_data_reduces_kl_on_its_distribution(text_model, data):
    model = load_calibrated(text_model, data)
    held_out = torch.randint(3, 6, (4, 32))
    assert get_report_notes(model)["lm_head"].startswith("balanced on the calibration")
    assert compute_kl(text_model, model, held_out) < 0.8 * compute_kl(
        text_model, load_quantized(text_model, LowBitConfig()), held_out
    )


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8-sig", "\r\n"), ("utf-8", "\r"), ("utf-16", "\r\n"), ("utf-8", " \n\n")]
)
def test_encoding_and_line_endings_do_not_change_packed_bytes(text_model, tmp_path, encoding, newline):
    path = tmp_path / "my text.txt"
    path.write_bytes((newline.join(LINES) + newline).encode(encoding))
    expected = load_calibrated(text_model, ["\n".join(LINES)])
    assert have_equal_bytes(load_calibrated(text_model, str(path)), expected)
    assert have_equal_bytes(load_calibrated(text_model, [path]), expected)


def test_messages_are_tokenized_with_the_chat_template(tmp_path):
    build_outlier_model().save_pretrained(tmp_path)
    save_tokenizer(tmp_path)
    messages = [{"role": "user", "content": "w10 w11"}, {"role": "assistant", "content": "w12"}]
    expected = load_calibrated(tmp_path, ["w4 w10 w11 w5 w12 w5"] * 50)
    assert have_equal_bytes(load_calibrated(tmp_path, [{"messages": messages}] * 50), expected)


def test_messages_without_a_chat_template_raise(text_model):
    with pytest.raises(ValueError, match="no chat template"):
        load_calibrated(text_model, [{"role": "user", "content": "abc"}])


def test_short_text_is_padded_with_synthetic_tokens(text_model):
    model = load_calibrated(text_model, ["abc"])
    assert get_report_notes(model)["lm_head"] == "balanced on the calibration text and its own text"
    assert compute_kl(text_model, model) < 0.6 * compute_kl(text_model, load_quantized(text_model))


def test_long_text_is_sampled_evenly(text_model):
    model = AutoModelForCausalLM.from_pretrained(text_model)
    observed_ids = []
    model.get_input_embeddings().register_forward_pre_hook(lambda _, args: observed_ids.append(args[0]))
    quantize(model, LowBitConfig(calibration=["a" * 100_000 + "b" * 100_000, "c" * 100_000]))
    assert observed_ids[-1].unique().tolist() == [3, 4, 5] and observed_ids[-1].numel() < 2000


def test_encoder_decoder_uses_labels_as_decoder_input():
    model = quantize(
        tiny_models.build_reduced_model("t5"), LowBitConfig(calibration=[{"input_ids": ABC_IDS, "labels": ABC_IDS}])
    )
    assert get_report_notes(model)["decoder.block.1.layer.0.SelfAttention.q"] == "balanced on the calibration inputs"


@pytest.mark.parametrize("data", [[], ["", " \n"], {}, torch.zeros(0, 8, dtype=torch.long), iter(())])
def test_empty_data_raises(text_model, data):
    with pytest.raises(ValueError, match="empty"):
        load_calibrated(text_model, data)


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"", "empty"), (b"\xef\xbb\xbf\r\n", "empty"), ("café au lait".encode("cp1252"), r"text\.txt: it is not UTF-8")],
)
def test_empty_or_undecodable_file_raises(text_model, tmp_path, content, message):
    (tmp_path / "text.txt").write_bytes(content)
    with pytest.raises(ValueError, match=message):
        load_calibrated(text_model, tmp_path / "text.txt")


def test_invalid_calibration_raises_with_its_cause(llama, tmp_path):
    with pytest.raises(FileNotFoundError, match="Give texts as a list"):
        load_calibrated(llama, "A sentence, where a path belongs.")
    with pytest.raises(ValueError, match=r"failed on the calibration inputs.*out of range"):
        load_calibrated(llama, ABC_IDS + 1000)
    with pytest.raises(ValueError, match="no input_ids parameter"):
        quantize(tiny_models.build_reduced_model("vit"), LowBitConfig(calibration=LINES))
    build_outlier_model("gpt2").save_pretrained(tmp_path)
    for model_directory in (llama, tmp_path):
        with pytest.raises(ValueError, match="need the model's tokenizer"):
            load_calibrated(model_directory, LINES)


def test_invalid_options_raise_before_quantization(llama, tmp_path, monkeypatch):
    monkeypatch.setattr(quantization, "quantize_provisionally", lambda *_, **__: pytest.fail("a weight was quantized"))
    mismatched_imatrix = write_legacy_imatrix(tmp_path / "imatrix", {"blk.6.attn_q.weight": np.ones(64)})
    for options, message in [
        ({"bits": 1}, "impossible budget"),
        ({"calibration": [" "]}, "empty"),
        ({"calibration": tmp_path / "missing"}, "not a file"),
        ({"calibration": mismatched_imatrix}, "another model"),
    ]:
        with pytest.raises((ValueError, FileNotFoundError), match=message):
            load_quantized(llama, LowBitConfig(**options))
