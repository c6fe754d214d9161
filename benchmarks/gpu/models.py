"""Models with random weights. One layer is quantized and then copied, since the values do not affect the speed."""

import copy
from argparse import Namespace
from functools import cache
from typing import Any

import torch
from torch import nn
from transformers import AutoModel, AutoModelForCausalLM, BertConfig, LlamaConfig

import hf_lowbit

from .peers import PEERS


@cache
def _build_one_layer_llama(qtype: str | None, shrink: int, device: torch.device) -> Any:
    if qtype is not None:
        return hf_lowbit.quantize(copy.deepcopy(_build_one_layer_llama(None, shrink, device)), qtype).cpu()
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "vocab_size": 128256, "num_attention_heads": 32}
    config = LlamaConfig(
        **{name: size // shrink for name, size in sizes.items()},
        num_hidden_layers=1,
        num_key_value_heads=max(8 // shrink, 1),
        max_position_embeddings=131072,
        eos_token_id=None,
    )
    with device:
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval().requires_grad_(False)


def build_llama(contender: str, layer_count: int, settings: Namespace) -> Any:
    """Return Llama-3.1-8B's shape with `layer_count` layers. A peer keeps the head in bf16, as Transformers does."""
    qtype = settings.qtype if contender == "hf-lowbit" else None
    model = copy.deepcopy(_build_one_layer_llama(qtype, settings.shrink, settings.device)).to(settings.device)
    template = model.model.layers.pop(0)
    model.config.num_hidden_layers = layer_count
    for index in range(layer_count):
        layer = copy.deepcopy(template, {id(model.config): model.config})
        layer.self_attn.layer_idx = index
        if contender in PEERS:
            for path in [path for path, module in layer.named_modules() if isinstance(module, nn.Linear)]:
                layer.set_submodule(path, PEERS[contender](layer.get_submodule(path).weight.detach()))
        model.model.layers.append(layer)
    return model


def build_bert(contender: str, settings: Namespace) -> Any:
    """Return BERT-large's shape."""
    sizes = {"hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 16}
    config = BertConfig(**{name: size // settings.shrink for name, size in sizes.items()}, num_hidden_layers=1)
    with settings.device:
        model = AutoModel.from_config(config, dtype=torch.bfloat16).eval().requires_grad_(False)
    if contender == "hf-lowbit":
        hf_lowbit.quantize(model, settings.qtype)
    model.config.num_hidden_layers = min(24, settings.layers)
    for _ in range(1, model.config.num_hidden_layers):
        model.encoder.layer.append(copy.deepcopy(model.encoder.layer[0], {id(model.config): model.config}))
    return model
