"""The `hf-lowbit` commands."""

import io
import json
import shutil
import subprocess
import sys

import pytest
import torch
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer, T5Config

import hf_lowbit
from hf_lowbit.cli import chat, main
from tests.support.fake_hub import serving_hub
from tests.support.models import (
    build_tiny_model,
    compute_outputs,
    load_quantized,
    make_dequantized_model,
    save_tiny_model,
)
from tests.support.tokenizer import CHAT_TEMPLATE, save_tokenizer


@pytest.fixture(scope="module")
def float_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("float")
    save_tiny_model(
        directory, tie_word_embeddings=True, initializer_range=0.2, max_position_embeddings=48, eos_token_id=None
    )
    save_tokenizer(directory)
    (directory / "LICENSE").write_text("terms")
    (directory / "notes.txt").write_text("private")
    return directory


@pytest.fixture(scope="module")
def quantized_directory(float_directory, tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("packed")
    options = ["--no-balance", "--skip", "o_proj", "--override", "down_proj=sym_int8", "--max-shard-size", "30KB"]
    assert main(["quantize", str(float_directory), str(output_directory), "--device", "cpu", *options]) == 0
    return output_directory


@pytest.fixture
def run_cli(capsys):
    def run_cli(*arguments, status=0):
        capsys.readouterr()
        try:
            actual_status = main(list(map(str, arguments)))
        except SystemExit as exit_request:
            actual_status = exit_request.code
        stdout, stderr = capsys.readouterr()
        assert actual_status == status, stderr
        if status:
            return stderr
        return [json.loads(line) for line in stdout.splitlines()] if "--json" in arguments else stdout

    return run_cli


def test_quantize_matches_python_api(float_directory, quantized_directory):
    config = hf_lowbit.LowBitConfig(
        balance=False, modules_to_not_convert=["o_proj"], overrides={"down_proj": "sym_int8"}
    )
    assert torch.equal(
        compute_outputs(AutoModelForCausalLM.from_pretrained(quantized_directory)),
        compute_outputs(load_quantized(float_directory, config)),
    )
    assert AutoTokenizer.from_pretrained(quantized_directory).chat_template == CHAT_TEMPLATE
    assert "import hf_lowbit" in (quantized_directory / "README.md").read_text()
    assert (quantized_directory / "LICENSE").exists() and not (quantized_directory / "notes.txt").exists()


def test_quantize_preserves_model_class(run_cli, tmp_path):
    save_tiny_model(tmp_path / "bert", "bert", AutoModel)
    (result,) = run_cli("quantize", tmp_path / "bert", tmp_path / "out", "--no-balance", "--json")
    assert json.loads((tmp_path / "out/config.json").read_text())["architectures"] == ["BertModel"]
    assert result["files"] == sorted(path.name for path in (tmp_path / "out").iterdir())


def test_output_directory_is_replaced_only_with_overwrite(run_cli, float_directory, quantized_directory, tmp_path):
    output_directory = shutil.copytree(quantized_directory, tmp_path / "out")
    for name in ("README.md", "mine.txt", "added_tokens.json"):
        (output_directory / name).write_text("old")
    before = {path.name: path.read_bytes() for path in output_directory.iterdir()}
    assert "--overwrite" in run_cli("quantize", float_directory, output_directory, status=1)
    assert "would be lost" in run_cli("quantize", output_directory, output_directory / ".", "--overwrite", status=1)
    assert before == {path.name: path.read_bytes() for path in output_directory.iterdir()}
    run_cli("quantize", float_directory, output_directory, "-q", "sym_int8", "--no-balance", "--overwrite")
    assert {row.qtype for row in hf_lowbit.report(AutoModelForCausalLM.from_pretrained(output_directory))} == {
        "sym_int8"
    }
    assert (output_directory / "README.md").read_text() == (output_directory / "mine.txt").read_text() == "old"
    assert not (output_directory / "added_tokens.json").exists()


def test_quantize_downloads_and_pushes(float_directory, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/diary.txt").write_text("private")
    with serving_hub() as hub:
        hub.commits["me/float"] = [{file.name: file.read_bytes() for file in float_directory.iterdir()}]
        options = ["--no-balance", "--overwrite", "--push-to-hub", "me/small", "--private", "--json"]
        command = [sys.executable, "-m", "hf_lowbit", "quantize", "me/float", tmp_path / "out", *options]
        result = json.loads(subprocess.check_output(command, env=hub.environment(tmp_path / "home")))
    _, pushed = hub.commits["me/small"]
    assert sorted(pushed) == result["files"] and hub.private["me/small"]
    assert {"model.safetensors", "tokenizer.json", "LICENSE"} <= pushed.keys() and "diary.txt" not in pushed
    assert b"base_model: me/float" in pushed["README.md"]


def test_inspect_matches_loaded_model(run_cli, quantized_directory, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(quantized_directory)
    hf_lowbit.save(model, tmp_path / "one.safetensors")
    expected = {
        row.name: [list(row.shape), row.bytes, row.qtype, row.note, list(row.tied)] for row in hf_lowbit.report(model)
    }
    for path in (quantized_directory, tmp_path / "one.safetensors"):
        (result,) = run_cli("inspect", path, "--json")
        fields = ("shape", "bytes", "qtype", "note", "tied")
        assert {row["name"]: [row[field] for field in fields] for row in result["layers"]} == expected
        tensors = [*model.parameters(), *(model.buffers() if path.is_file() else ())]
        assert result["bytes"] == sum(tensor.nbytes for tensor in tensors)
    assert "tied to lm_head" in run_cli("inspect", quantized_directory)


def test_chat_keeps_history_until_reset(run_cli, quantized_directory, monkeypatch):
    model = AutoModelForCausalLM.from_pretrained(quantized_directory)
    tokenizer = AutoTokenizer.from_pretrained(quantized_directory)

    def generate_reply(text):
        ids = torch.tensor([tokenizer(text).input_ids])
        return tokenizer.decode(model.generate(ids, max_new_tokens=3, do_sample=False, pad_token_id=159)[0, -3:])

    first = generate_reply("w4 w10 w11 w5")
    options = ("--max-new-tokens", 3, "--temperature", 0, "--device", "cpu")
    monkeypatch.setattr(sys, "stdin", io.StringIO("\ufeffw10 w11\r\n\nw20\n/reset\nw10 w11\n/exit\nw30\n"))
    replies = [result["reply"] for result in run_cli("chat", quantized_directory, *options, "--json")]
    assert replies == [first, generate_reply(f"w4 w10 w11 w5 {first} w4 w20 w5"), first]
    assert run_cli("chat", quantized_directory, *options, "--prompt", "w10 w11") == first + "\n"


def test_chat_truncates_history_to_context_length(run_cli, float_directory, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO(("w9 " * 14 + "\n") * 4))
    results = run_cli("chat", float_directory, "--max-new-tokens", 2, "--temperature", 0.8, "--seed", 1, "--json")
    assert [result["prompt_tokens"] for result in results] == [16, 34, 34, 34]


def test_interactive_chat_continues_after_ctrl_c_and_long_message(run_cli, quantized_directory, monkeypatch):
    put = chat._Streamer.put
    interruptions = [KeyboardInterrupt]

    def put_or_interrupt(streamer, tokens):
        if len(streamer.tokens) == 2 and interruptions:
            raise interruptions.pop()
        put(streamer, tokens)

    monkeypatch.setattr(chat._Streamer, "put", put_or_interrupt)
    monkeypatch.setattr(sys, "stdin", io.StringIO("w9\n" + "w9 " * 60 + "\nw8\n"))
    monkeypatch.setattr(sys.stdin, "isatty", lambda: True, raising=False)
    results = run_cli("chat", quantized_directory, "--max-new-tokens", 4, "--json")
    assert [(result["prompt_tokens"], result["new_tokens"]) for result in results] == [(3, 2), (8, 4)]


def test_compare_measures_kl(run_cli, float_directory, tmp_path):
    ids = torch.randint(6, 160, (2, 12))
    (tmp_path / "text").write_text("\r\n".join(f"w{token}" for token in ids.flatten().tolist()), encoding="utf-8-sig")
    options = ("--text", tmp_path / "text", "--length", 12, "--plot", tmp_path / "plot.svg", "--device", "cpu")
    (comparison,) = run_cli("compare", float_directory, "-q", "sym_int4", "sym_int8", *options, "--json")
    float_result, int4_result, int8_result = comparison["results"]
    assert (
        float_result["kl"] == 0 < int8_result["kl"] < int4_result["kl"]
        and float_result["bytes"] > int8_result["bytes"] > int4_result["bytes"]
    )
    model = make_dequantized_model(load_quantized(float_directory, hf_lowbit.LowBitConfig()))
    p, q = (
        compute_outputs(compared_model, ids).log_softmax(-1)
        for compared_model in (AutoModelForCausalLM.from_pretrained(float_directory), model)
    )
    assert int4_result["kl"] == pytest.approx((p.exp() * (p - q)).sum(-1).mean().item(), rel=0.1)
    assert "sym_int8" in (tmp_path / "plot.svg").read_text()
    assert "--overwrite" in run_cli("compare", float_directory, *options, status=1)


def test_compare_defaults_to_generated_text(run_cli, float_directory):
    _, float_result, int4_result, last_line = run_cli(
        "compare", float_directory, "-q", "sym_int4", "--length", 4, "--windows", 2
    ).splitlines()
    assert (
        float_result.startswith("float")
        and int4_result.endswith("###")
        and "8 tokens of the model's own text" in last_line
    )


def test_invalid_input_prints_one_line_and_writes_nothing(run_cli, float_directory, quantized_directory, tmp_path):
    output_directory = tmp_path / "out"
    truncated_directory = shutil.copytree(quantized_directory, tmp_path / "broken")
    next(truncated_directory.glob("*.safetensors")).write_bytes(b"cut short")
    build_tiny_model().save_pretrained(tmp_path / "no-tokenizer")
    T5Config().save_pretrained(tmp_path / "t5")
    build_tiny_model().save_pretrained(tmp_path / "variant", variant="fp16")
    for arguments, status, cause in [
        (("quantize", float_directory), 2, "OUT"),
        (("quantize", tmp_path / "absent", output_directory), 2, "does not exist"),
        (("quantize", tmp_path, output_directory), 1, "no config.json"),
        (("quantize", float_directory, output_directory, "-q", "sym_in4"), 1, "sym_int4"),
        (("quantize", float_directory, output_directory, "-q", "nf4", "--bits", 4), 2, "not allowed"),
        (("quantize", float_directory, output_directory, "--override", "nf4"), 2, "PATTERN=QTYPE"),
        (("quantize", float_directory, output_directory, "--calibration", tmp_path / "absent"), 1, "does not exist"),
        (("quantize", float_directory, output_directory, "--max-shard-size", "big"), 1, "Unit"),
        (("quantize", float_directory, float_directory / "LICENSE/out"), 1, "not a writable directory"),
        (("quantize", float_directory, tmp_path / "variant", "--overwrite"), 1, "model.fp16.safetensors"),
        (("inspect", float_directory), 1, "float checkpoint"),
        (("inspect", truncated_directory), 1, "truncated"),
        (("chat", tmp_path / "no-tokenizer"), 1, "tokenizer"),
        (("chat", quantized_directory, "--max-new-tokens", 0), 2, "from 1 up"),
        (("chat", quantized_directory, "-q", "nf4", "-p", "w9"), 1, "already quantized"),
        (("chat", tmp_path / "t5"), 1, "causal language model"),
        (("compare", quantized_directory), 1, "already quantized"),
        (("compare", float_directory, "--plot", tmp_path / "plot.doc"), 1, ".png"),
    ]:
        (line,) = run_cli(*arguments, status=status).splitlines()
        assert line.startswith("hf-lowbit: error: ") and cause in line
    assert not output_directory.exists()
    assert "50 tokens" in run_cli("chat", quantized_directory, "-p", "w9 " * 48, status=1)


@pytest.mark.parametrize("command", ["quantize", "chat", "inspect", "compare"])
def test_help_has_an_example(run_cli, command):
    assert f"  hf-lowbit {command} " in run_cli(command, "--help") and command in run_cli()
