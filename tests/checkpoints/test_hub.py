"""Pushing to and loading from a mock Hub. `execute` runs code in a client process whose only endpoint is the mock."""

import json
import os

import pytest
import torch
from huggingface_hub import ModelCard
from safetensors.torch import load, save

from tests.support.fake_hub import CONTRIBUTOR_TOKEN, OWNER_TOKEN, read_files, serving_hub, start_client
from tests.support.tokenizer import save_tokenizer

USER_CARD = b"---\nlicense: mit\n---\nMy own words.\n"
SETUP = """
import copy, pickle, torch
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaForCausalLM
from hf_lowbit import LowBitConfig, quantize
from hf_lowbit.cli import main
from hf_lowbit.load_options import get_hub_options

def load(source, qtype=None, **options):
    if qtype:
        options["quantization_config"] = LowBitConfig(qtype, balance=False)
    return LlamaForCausalLM.from_pretrained(source, **options)

def assert_same_logits(actual, expected):
    input_ids = torch.tensor([[1, 17, 42]])
    assert torch.equal(actual(input_ids).logits, expected(input_ids).logits)

int4 = load("me/float", "sym_int4")
nf4 = load("me/float", "nf4")
"""


@pytest.fixture(scope="module")
def hub(float_checkpoint):
    with serving_hub() as server:
        server.commits["me/float"] = [read_files(float_checkpoint)]
        yield server


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("home")


@pytest.fixture(scope="module")
def execute(hub, home):
    with start_client(hub, home) as execute_code:
        execute_code(SETUP)
        yield execute_code


def parse_card(files):
    return ModelCard(files["README.md"].decode())


def add_private_checkpoint(hub, repo_id, files, cache_directory):
    """Publish `files` so that only the returned options find them."""
    hub.commits[repo_id] = [{"LICENSE": b"terms"}]
    hub.branches[repo_id, "dev"] = [{"LICENSE": b"terms"} | {f"nested/{name}": data for name, data in files.items()}]
    hub.owner_only.add(repo_id)
    return {"token": OWNER_TOKEN, "revision": "dev", "subfolder": "nested", "cache_dir": cache_directory}


def test_push_replaces_weights_and_generated_card(hub, execute):
    execute('nf4.push_to_hub("me/small", private=True, tags="tiny"); assert_same_logits(load("me/small"), nf4)')
    execute('int4.push_to_hub("me/small", max_shard_size="30KB"); assert_same_logits(load("me/small"), int4)')
    _, unsharded, sharded = hub.commits["me/small"]
    assert hub.private["me/small"] and "model.safetensors" in unsharded and "model.safetensors" not in sharded
    card = parse_card(sharded)
    assert card.data.base_model == "me/float" and "qtype='sym_int4'" in card.text and "tiny" in card.data.tags


def test_card_written_on_hub_is_kept(hub, execute, tmp_path):
    hub.commits["me/written"] = [{"README.md": USER_CARD, "tokenizer.json": b"{}"}]
    (tmp_path / "notes.txt").write_text("private")
    execute('int4.push_to_hub("me/written")')
    assert hub.commits["me/written"][-1]["README.md"] == USER_CARD

    push = 'int4.save_pretrained(directory, push_to_hub=True, repo_id="me/written", tags=["tiny"])'
    execute(push, directory=tmp_path)
    files = hub.commits["me/written"][-1]
    card = parse_card(files)
    assert (card.data.license, card.data.tags, card.text.strip()) == ("mit", ["tiny"], "My own words.")
    assert "tokenizer.json" in files and "notes.txt" not in files

    edited_card = files["README.md"] + b"A later edit.\n"
    hub.commits["me/written"].append(files | {"README.md": edited_card})
    (tmp_path / "README.md").write_text("A local card.")
    execute(push, directory=tmp_path)
    assert hub.commits["me/written"][-1]["README.md"] == edited_card
    assert (tmp_path / "README.md").read_text() == "A local card."


def test_local_card_replaces_generated_card(hub, execute, tmp_path):
    (tmp_path / "README.md").write_bytes(USER_CARD)
    execute('int4.push_to_hub("me/local")')
    execute('int4.save_pretrained(directory, push_to_hub=True, repo_id="me/local")', directory=tmp_path)
    assert parse_card(hub.commits["me/local"][-1]).text.strip() == "My own words."


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("defaults", {}),
        ("message", {"commit_message": "Summary", "commit_description": "Details", "private": True}),
        ("new-branch", {"revision": "feature/new"}),
        ("branch", {"revision": "dev", "tags": ["tiny"]}),
        ("pull-request", {"create_pr": True}),
        ("branch-pull-request", {"revision": "dev", "create_pr": True, "token": CONTRIBUTOR_TOKEN}),
        ("existing-pull-request", {"revision": "refs/pr/7"}),
    ],
)
def test_push_matches_transformers(hub, execute, name, options):
    results = []
    for index, model in enumerate(('load("me/float")', 'load("me/float", "sym_int4")')):
        repo_id = f"me/{name}-{index}"
        hub.commits[repo_id] = [{"README.md": USER_CARD}]
        hub.branches |= {(repo_id, branch): [{"README.md": USER_CARD, branch: b""}] for branch in ("dev", "refs/pr/7")}
        code = f'model = {model}; model.add_model_tags("trained"); info = model.push_to_hub(repo_id, **options)'
        execute(f'{code}; assert bool(info.pr_url) == ("create_pr" in options)', repo_id=repo_id, options=options)
        histories = {branch: history for (owner, branch), history in hub.branches.items() if owner == repo_id}
        histories["main"] = hub.commits[repo_id]
        heads = {branch: (sorted(history[-1]), history[-1]["README.md"]) for branch, history in histories.items()}
        results.append((heads, hub.commit_headers[repo_id], hub.private[repo_id]))
    assert results[1] == results[0]


def test_save_passes_options_to_create_repo(hub, execute, tmp_path):
    hub.owner_only.add("me/named")
    options = {"token": OWNER_TOKEN, "private": True, "resource_group_id": "team", "create_pr": True}
    execute("int4.save_pretrained(path, push_to_hub=True, **options)", path=f"{tmp_path}/named/", options=options)
    assert hub.private["me/named"] and hub.create_requests["me/named"]["resourceGroupId"] == "team"
    assert hub.commits["me/named"] == [{}] and "model.safetensors" in hub.branches["me/named", "refs/pr/1"][-1]


def test_push_protects_other_variants(hub, execute, tmp_path):
    push = '{}.save_pretrained(directory, push_to_hub=True, repo_id="me/variants", **options)'
    execute(push.format("nf4"), directory=tmp_path / "whole", options={"variant": "small"})
    execute('nf4.push_to_hub("me/variants")')
    execute(push.format("nf4"), directory=tmp_path / "shards", options={"variant": "small", "max_shard_size": "30KB"})
    assert "model.small.safetensors" not in hub.commits["me/variants"][-1]
    commit_count = len(hub.commits["me/variants"])
    for index, model in enumerate(("int4", 'load("me/float")')):
        for code in (f'{model}.push_to_hub("me/variants")', push.format(model)):
            with pytest.raises(RuntimeError, match="ValueError: me/variants contains weights of another variant"):
                execute(code, directory=tmp_path / str(index), options={"variant": "other"})
    assert len(hub.commits["me/variants"]) == commit_count
    execute('for variant in (None, "small"): assert_same_logits(load("me/variants", variant=variant), nf4)')


def test_legacy_config_is_fetched_with_hub_options(hub, execute, home, float_checkpoint, tmp_path):
    files = read_files(float_checkpoint)
    tensors = load(files["model.safetensors"])
    prefix = "model.layers.0.self_attn.q_proj"
    row_count, column_count = tensors.pop(f"{prefix}.weight").shape
    tensors[f"{prefix}.qweight"] = torch.full((column_count // 8, row_count), 0x33333333, dtype=torch.int32)
    tensors[f"{prefix}.qzeros"] = torch.full((column_count // 32, row_count // 8), 0x77777777, dtype=torch.int32)
    tensors[f"{prefix}.scales"] = torch.full((column_count // 32, row_count), 0.25, dtype=torch.float16)
    files["model.safetensors"] = save(tensors)
    files["quantize_config.json"] = json.dumps({"bits": 4, "group_size": 32, "sym": True}).encode()
    options = add_private_checkpoint(hub, "me/gptq", files, tmp_path)
    code = f'weight = load("me/gptq", "sym_int4", **options).dequantize().get_parameter("{prefix}.weight")'
    code += "; assert (weight == (3 - 8) * 0.25).all()"
    execute(code, options=options)
    assert not list(home.glob("hub/*gptq*"))

    hub.requested_paths.clear()
    execute(code, options=options | {"local_files_only": True})
    next(tmp_path.glob("*/snapshots/*/nested/quantize_config.json")).unlink()
    with pytest.raises(RuntimeError, match=r"CheckpointError.*quantize_config.json"):
        execute(code, options=options | {"local_files_only": True})
    assert hub.requested_paths == []


def test_loaded_model_provides_hub_options_and_pickles_no_token(hub, execute, home, float_checkpoint, tmp_path):
    save_tokenizer(tmp_path / "tokenizer")
    files = read_files(float_checkpoint) | read_files(tmp_path / "tokenizer")
    options = add_private_checkpoint(hub, "me/text", files, tmp_path / "cache")
    execute('model = copy.deepcopy(load("me/text", **options))', options=options)
    execute('assert AutoTokenizer.from_pretrained("me/text", **get_hub_options(model))("w9").input_ids == [9]')
    execute('assert options["token"].encode() not in pickle.dumps(model)')
    assert not list(home.glob("hub/*text*"))


def test_command_line_honours_hub_options(hub, execute, home, float_checkpoint, tmp_path):
    save_tokenizer(tmp_path / "tokenizer")
    files = read_files(float_checkpoint) | read_files(tmp_path / "tokenizer")
    options = add_private_checkpoint(hub, "me/source", files, tmp_path / "cache")
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()] + ["--traceback"]
    for name, extra_flags in (("online", []), ("offline", ["--local-files-only"])):
        hub.requested_paths.clear()
        arguments = ["quantize", "me/source", tmp_path / name, "--no-balance", "--device=cpu", *flags, *extra_flags]
        execute("assert main(arguments) == 0", arguments=arguments)
        assert {"model.safetensors", "tokenizer.json", "LICENSE"} <= set(os.listdir(tmp_path / name))
    assert hub.requested_paths == []

    add_private_checkpoint(hub, "me/inspected", read_files(tmp_path / "online"), tmp_path / "cache")
    execute('assert main(["inspect", "me/inspected", *flags]) == 0', flags=flags)
    execute('load("me/inspected", **options)', options=options)
    hub.requested_paths.clear()
    execute('assert main(["inspect", "me/inspected", "--local-files-only", *flags]) == 0', flags=flags)
    assert hub.requested_paths == []
    assert not [*home.glob("hub/*source*"), *home.glob("hub/*inspected*")]
