"""After an interrupted save, the directory loads as the old model or as the new one."""

import errno
import itertools
import os
import shutil
import signal
import stat
import sys
from functools import partial

import pytest
import torch
from torch import nn
from transformers import AutoModelForCausalLM

import hf_lowbit
from hf_lowbit import LowBitConfig
from tests.support.models import compute_outputs, load_quantized

resource = pytest.importorskip("resource")
pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
MUTATION_EVENTS = {"os.rename", "os.remove", "os.link", "os.mkdir", "os.rmdir"}
SHARDED = "30KB"
UNSHARDED = "1GB"


def run_in_child(prepare, save):
    """Return whether `save` finishes in a forked process."""
    if (pid := os.fork()) == 0:
        try:
            prepare()
            save()
            os._exit(0)
        finally:
            os._exit(1)
    return os.waitpid(pid, 0)[1] == 0


def kill_before_mutation(index):
    changes = itertools.count()

    def hook(event, arguments):
        if event in MUTATION_EVENTS and next(changes) == index:
            os.kill(os.getpid(), signal.SIGKILL)

    return lambda: sys.addaudithook(hook)


def limit_file_size(size):
    return lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))


@pytest.fixture(scope="module")
def models(float_checkpoint, tied_checkpoint):
    """Two models that differ in config and weights, so a mix of their files matches neither."""
    return load_quantized(float_checkpoint), load_quantized(tied_checkpoint, LowBitConfig("sym_int8", balance=False))


def identify_saved_model(directory, models, variant=None):
    logits = compute_outputs(AutoModelForCausalLM.from_pretrained(directory, variant=variant))
    return [torch.equal(logits, compute_outputs(model)) for model in models].index(True)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (UNSHARDED, SHARDED),
        *(
            pytest.param(*sizes, marks=pytest.mark.slow)
            for sizes in ((UNSHARDED, UNSHARDED), (SHARDED, UNSHARDED), (SHARDED,) * 2)
        ),
    ],
)
def test_killed_save_loads_as_old_or_new_model(models, tmp_path, before, after):
    old, new = models
    old.save_pretrained(tmp_path / "old", max_shard_size=before)
    model_indices = []
    for step in itertools.count():
        directory = shutil.copytree(tmp_path / "old", tmp_path / str(step))
        finished = run_in_child(
            kill_before_mutation(step), partial(new.save_pretrained, directory, max_shard_size=after)
        )
        model_indices.append(identify_saved_model(directory, models))
        if finished:
            break
    assert model_indices == sorted(model_indices) and model_indices[0] == 0 and model_indices[-1] == 1

    # The next save removes the staging directory, even if the saved model was loaded from it.
    interrupted = tmp_path / str(model_indices.index(1))
    AutoModelForCausalLM.from_pretrained(interrupted).save_pretrained(interrupted, max_shard_size=after)
    assert identify_saved_model(interrupted, models) == 1 and sorted(os.listdir(interrupted)) == sorted(
        os.listdir(directory)
    )


@pytest.mark.parametrize("size", [100, 20_000])
def test_full_disk_leaves_directory_unchanged(models, quantized_checkpoint, size):
    before = {file.name: file.read_bytes() for file in quantized_checkpoint.iterdir()}
    assert not run_in_child(limit_file_size(size), lambda: models[1].save_pretrained(quantized_checkpoint))
    assert {file.name: file.read_bytes() for file in quantized_checkpoint.iterdir()} == before


@pytest.mark.parametrize("size", [UNSHARDED, SHARDED])
def test_mapped_model_survives_overwrite(models, quantized_checkpoint, size):
    mapped = AutoModelForCausalLM.from_pretrained(quantized_checkpoint)
    for index, model in ((0, mapped), (1, models[1])):
        model.save_pretrained(quantized_checkpoint, max_shard_size=size)
        assert identify_saved_model(quantized_checkpoint, models) == index
        assert torch.equal(compute_outputs(mapped), compute_outputs(models[0]))


def test_interrupted_single_file_save_keeps_old_file(tmp_path):
    old, new = (hf_lowbit.quantize(nn.Linear(64, 64), LowBitConfig(balance=False)) for _ in range(2))
    path = tmp_path / "layer.safetensors"
    hf_lowbit.save(old, path)
    mapped = hf_lowbit.load(nn.Linear(64, 64), path)
    for failure in itertools.chain([limit_file_size(1000)], map(kill_before_mutation, itertools.count())):
        finished = run_in_child(failure, lambda: hf_lowbit.save(new, path))
        weight = hf_lowbit.load(nn.Linear(64, 64), path).weight
        assert torch.equal(weight, new.weight) or (torch.equal(weight, old.weight) and not finished)
        if finished:
            break
    assert torch.equal(mapped.weight, old.weight)


@pytest.mark.parametrize("old_shard_size", [UNSHARDED, pytest.param(SHARDED, marks=pytest.mark.slow)])
def test_killed_variant_save_leaves_other_variant_intact(float_checkpoint, tmp_path, old_shard_size):
    versions = [load_quantized(float_checkpoint) for _ in range(3)]
    for index, model in enumerate(versions):
        for name, parameter in model.named_parameters():
            if "norm" in name:
                parameter.data.add_(index / 4)
    old, new, default = versions
    default.save_pretrained(tmp_path / "old")
    old.save_pretrained(tmp_path / "old", variant="tuned", max_shard_size=old_shard_size)
    model_indices = []
    for step in itertools.count():
        directory = shutil.copytree(tmp_path / "old", tmp_path / str(step))
        save = partial(new.save_pretrained, directory, variant="tuned", max_shard_size=SHARDED)
        finished = run_in_child(kill_before_mutation(step), save)
        assert identify_saved_model(directory, versions) == 2
        default.save_pretrained(directory)  # must keep a staging directory that the variant's index references
        model_indices.append(identify_saved_model(directory, versions, "tuned"))
        if finished:
            break
    assert model_indices == sorted(model_indices) and set(model_indices) == {0, 1}


@pytest.mark.parametrize("error_number", [errno.EINVAL, errno.ENOTSUP, errno.EIO])
def test_directory_fsync_error_is_ignored_only_if_unsupported(models, quantized_checkpoint, monkeypatch, error_number):
    def fail_on_directory(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(error_number, os.strerror(error_number))

    monkeypatch.setattr(os, "fsync", fail_on_directory)
    if error_number == errno.EIO:
        with pytest.raises(OSError, match=os.strerror(errno.EIO)):
            models[1].save_pretrained(quantized_checkpoint)
    else:
        models[1].save_pretrained(quantized_checkpoint)
        hf_lowbit.save(models[1], quantized_checkpoint)
    assert identify_saved_model(quantized_checkpoint, models) == (0 if error_number == errno.EIO else 1)
