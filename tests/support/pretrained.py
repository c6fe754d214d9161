"""Pretrained checkpoints, and speech and images for them."""

import wave
from functools import cache
from importlib.metadata import distribution
from pathlib import Path

import numpy as np
from PIL import Image
from transformers import AutoModelForCausalLM

from hf_lowbit import LowBitConfig

SPEECH_TRANSCRIPT = "The weather is cold today, so please close the window."
SAMPLE_RATE = 16000
PHOTOGRAPHS = {
    "summer_palace": ("scikit-learn", "sklearn/datasets/images/china.jpg"),
    "grace_hopper": ("matplotlib", "matplotlib/mpl-data/sample_data/grace_hopper.jpg"),
}


@cache
def load_pretrained(name, auto=AutoModelForCausalLM, **options):
    """Return `name` quantized with the default config. The model is cached, so tests must not modify it."""
    return auto.from_pretrained(name, quantization_config=LowBitConfig(), **options)


def load_speech():
    """Return the waveform of the sample sentence, synthesized by Flite's voice `slt`."""
    with wave.open(str(Path(__file__).with_name("speech.wav"))) as file:
        return np.frombuffer(file.readframes(file.getnframes()), "<i2").astype(np.float32) / 32768


def load_photograph(name):
    """Return the RGB image `PHOTOGRAPHS[name]`, from the sample data of a test dependency."""
    package, path = PHOTOGRAPHS[name]
    return Image.open(distribution(package).locate_file(path)).convert("RGB")
