"""Tiny random models, and the float models that quantized ones must match."""

import copy

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from hf_lowbit import LowBitConfig

SMOLLM_REPO_ID = "HuggingFaceTB/SmolLM2-135M-Instruct"
INPUT_IDS = torch.tensor([[1, 17, 42, 5, 88, 23, 64, 9]])
SIZES = {
    "vocab_size": 160,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}


def build_tiny_model(model_type="llama", auto=AutoModelForCausalLM, **options):
    torch.manual_seed(0)
    return auto.from_config(AutoConfig.for_model(model_type, **SIZES | options)).eval()


def save_tiny_model(directory, model_type="llama", auto=AutoModelForCausalLM, **options):
    build_tiny_model(model_type, auto, **options).save_pretrained(directory)
    return directory


def load_quantized(directory, config=None, auto=AutoModelForCausalLM, **options):
    """Load with `config`, or by default with round-to-nearest, which is fastest."""
    return auto.from_pretrained(directory, quantization_config=config or LowBitConfig(balance=False), **options)


def make_dequantized_model(model):
    """Return a float copy of the quantized `model`."""
    return copy.deepcopy(model).dequantize()


@torch.no_grad()
def compute_outputs(model, ids=INPUT_IDS):
    """Return the logits, or a base model's hidden states."""
    decoder_inputs = {"decoder_input_ids": ids} if model.config.is_encoder_decoder else {}
    return model(ids, **decoder_inputs)[0]
