"""Fixtures that provide checkpoint directories of a tiny Llama."""

import shutil

import pytest

from tests.support.models import load_quantized, save_tiny_model


@pytest.fixture(scope="session")
def float_checkpoint(tmp_path_factory):
    """A float checkpoint with an untied `lm_head`."""
    return save_tiny_model(tmp_path_factory.mktemp("llama"), tie_word_embeddings=False)


@pytest.fixture(scope="session")
def tied_checkpoint(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("tied"), tie_word_embeddings=True)


@pytest.fixture(scope="session")
def shared_quantized_checkpoint(float_checkpoint, tmp_path_factory):
    directory = tmp_path_factory.mktemp("saved")
    load_quantized(float_checkpoint).save_pretrained(directory)
    return directory


@pytest.fixture
def quantized_checkpoint(shared_quantized_checkpoint, tmp_path):
    """A quantized copy of `float_checkpoint`, which the test may modify."""
    return shutil.copytree(shared_quantized_checkpoint, tmp_path / "saved")
