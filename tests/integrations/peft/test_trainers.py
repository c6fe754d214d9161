"""The trainers and the data-parallel wrappers that fine-tuning runs in."""

import subprocess
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast

from hf_lowbit import export_float
from hf_lowbit.kernels import ops
from tests.support.models import INPUT_IDS, compute_outputs, load_quantized, save_tiny_model
from tests.support.processes import run_on_ranks

peft = pytest.importorskip("peft")

BATCH = torch.cat([INPUT_IDS, INPUT_IDS.flip(1)])


def make_lora_config(**options):
    return peft.LoraConfig(r=4, target_modules="all-linear", task_type="CAUSAL_LM", **options)


def get_trained_parameters(model):
    parameters = {name: value for name, value in model.named_parameters() if value.requires_grad}
    return {name: value.full_tensor() if hasattr(value, "full_tensor") else value for name, value in parameters.items()}


@pytest.mark.parametrize("options", [{}, {"use_dora": True, "modules_to_save": ["lm_head"]}])
def test_sft_trainer_learns_and_resumes(tmp_path, options):
    trl = pytest.importorskip("trl")
    datasets = pytest.importorskip("datasets")
    save_tiny_model(tmp_path / "float")
    words = Tokenizer(models.WordLevel({f"w{index}": index for index in range(160)}, "w3"))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0", bos_token="w1", eos_token="w2")

    def run(**resuming):
        torch.manual_seed(0)
        settings = {"max_steps": 6, "save_steps": 3, "logging_steps": 1, "learning_rate": 0.01, "bf16": False}
        trainer = trl.SFTTrainer(
            peft.prepare_model_for_kbit_training(load_quantized(tmp_path / "float")),
            trl.SFTConfig(str(tmp_path / "run"), use_cpu=True, report_to=[], **settings),
            train_dataset=datasets.Dataset.from_dict({"input_ids": BATCH.tolist()}),
            processing_class=tokenizer,
            peft_config=make_lora_config(**options),
        )
        trainer.train(**resuming)
        return trainer

    whole = run()
    losses = [entry["loss"] for entry in whole.state.log_history if "loss" in entry]
    assert losses[0] == pytest.approx(load_quantized(tmp_path / "float")(BATCH, labels=BATCH).loss.item(), abs=0.01)
    assert losses[-1] < losses[0] - 0.2
    resumed = run(resume_from_checkpoint=str(tmp_path / "run/checkpoint-3"))
    torch.testing.assert_close(get_trained_parameters(resumed.model), get_trained_parameters(whole.model))


@pytest.mark.parametrize("rows", [slice(0, 32), slice(32, 999), slice(21, 70), slice(-3, None)])
def test_a_chunk_of_the_head_is_dequantized_alone(tmp_path, rows):
    head = load_quantized(save_tiny_model(tmp_path, vocab_size=100)).lm_head
    expected = head.dequantize()[rows]
    with (
        mock.patch.object(ops, "dequantize") as dequantize,
        mock.patch.object(ops, "lookup", wraps=ops.lookup) as lookup,
    ):
        assert torch.equal(head.weight[rows].clone(), expected)
    assert not dequantize.called and len(lookup.call_args.args[0]) == len(expected)


def prepare_model(directory, **options):
    torch.manual_seed(0)
    model = peft.prepare_model_for_kbit_training(load_quantized(directory))
    return peft.get_peft_model(model, make_lora_config(init_lora_weights=False, **options)).train()


def train_two_steps(model, batch):
    optimizer = torch.optim.SGD([value for value in model.parameters() if value.requires_grad], 0.05)
    for _ in range(2):
        model(batch, labels=batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()


def compare_training(directory, options):
    from torch.distributed.fsdp import fully_shard

    def flat(model):
        return torch.cat([value.detach().flatten() for value in get_trained_parameters(model).values()])

    one, replicated, sharded = (prepare_model(directory, **options) for _ in range(3))
    start = flat(one)
    own = BATCH[dist.get_rank()][None]
    train_two_steps(one, BATCH)
    train_two_steps(torch.nn.parallel.DistributedDataParallel(replicated), own)
    for module in (*sharded.get_base_model().model.layers, sharded):
        fully_shard(module)
    layer = sharded.get_base_model().model.layers[0].mlp.up_proj.base_layer
    assert torch.equal(layer.weight, one.get_base_model().model.layers[0].mlp.up_proj.base_layer.weight)
    weight = next(layer.parameters())
    assert weight.dtype == torch.uint8 and abs(2 * len(weight.to_local()) - len(weight)) <= 1
    train_two_steps(sharded, own)
    for model in (replicated, sharded):
        assert (flat(model) - flat(one)).norm() < 0.02 * (flat(one) - start).norm()
    for refused in (sharded.merge_and_unload, lambda: sharded.get_input_embeddings()(INPUT_IDS)):
        with pytest.raises((ValueError, RuntimeError), match="over ranks"):
            refused()


def read_a_sharded_head(directory):
    """As TRL's loss does, outside the head's own hooks."""
    from torch.distributed.fsdp import fully_shard

    def forward(x):
        return x @ head.weight[:100].T

    head = load_quantized(directory).lm_head
    x = torch.randn(3, 64)
    expected = forward(x)
    fully_shard(head)
    assert torch.equal(forward(x), expected)


def compare_all(directory):
    compare_training(directory, {})
    compare_training(directory, {"use_dora": True, "modules_to_save": ["lm_head"]})
    read_a_sharded_head(directory)


def test_ddp_and_fsdp2_take_the_steps_of_one_process(tmp_path):
    run_on_ranks(2, compare_all, save_tiny_model(tmp_path, tie_word_embeddings=True))


RELOAD = """
import sys, torch
from transformers import AutoModelForCausalLM
directory = sys.argv[1]
ids, expected = torch.load(f"{directory}/expected.pt")
plain = AutoModelForCausalLM.from_pretrained(f"{directory}/plain")
assert "hf_lowbit" not in sys.modules and plain.dtype == torch.bfloat16
assert (plain(ids).logits - expected).norm() < 0.03 * expected.norm()
before = set(sys.modules)
import hf_lowbit
assert not {"peft", "trl", "deepspeed"} & (set(sys.modules) - before)
with torch.no_grad():
    assert torch.equal(AutoModelForCausalLM.from_pretrained(f"{directory}/packed")(ids).logits, expected)
import peft
config = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights="pissa")
peft.get_peft_model(AutoModelForCausalLM.from_pretrained(f"{directory}/packed"), config).merge_and_unload()
"""


def test_a_merge_reloads_in_a_new_process(tmp_path):
    model = prepare_model(save_tiny_model(tmp_path / "float")).eval()
    torch.save((INPUT_IDS, compute_outputs(model)), tmp_path / "expected.pt")
    merged = model.merge_and_unload()
    merged.save_pretrained(tmp_path / "packed")
    export_float(merged, tmp_path / "plain")
    subprocess.run([sys.executable, "-c", RELOAD, tmp_path], check=True)
