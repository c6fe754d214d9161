"""Published model shapes with random weights. Speed does not depend on the values, and nothing is downloaded."""

import copy
from typing import Any

from transformers import AutoConfig, LlamaConfig, PreTrainedConfig

_FIELDS = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
SHAPES = {  # the values of `_FIELDS`, then `vocab_size`
    "360m": (960, 2560, 32, 15, 5, 49152),  # SmolLM2-360M
    "0.5b": (896, 4864, 24, 14, 2, 151936),  # Qwen2.5-0.5B
    "1b": (2048, 8192, 16, 32, 8, 128256),  # Llama-3.2-1B
    "3b": (3072, 8192, 28, 24, 8, 128256),  # Llama-3.2-3B
    "8b": (4096, 14336, 32, 32, 8, 128256),  # Llama-3.1-8B
}


def make_config(shape_name: str) -> LlamaConfig:
    *sizes, vocab_size = SHAPES[shape_name]
    options = {"tie_word_embeddings": shape_name != "8b", "max_position_embeddings": 8192, "dtype": "bfloat16"}
    return LlamaConfig(**dict(zip(_FIELDS, sizes, strict=True)), vocab_size=vocab_size, **options)


def _make_widths(*sizes: int, head_dim: int, vocab_size: int, is_tied: bool = True) -> dict[str, Any]:
    """Return config fields. `sizes` are the values of `_FIELDS`."""
    fields = dict(zip(_FIELDS, sizes, strict=True))
    return fields | {"head_dim": head_dim, "vocab_size": vocab_size, "tie_word_embeddings": is_tied}


def _make_layer_types(layer_count: int, period: int, common_type: str) -> list[str]:
    return [common_type if (index + 1) % period else "full_attention" for index in range(layer_count)]


_QWEN3_600M = _make_widths(1024, 3072, 28, 16, 8, head_dim=128, vocab_size=151936)
_QWEN3_600M_WITHOUT_HEAD_DIM = {key: value for key, value in _QWEN3_600M.items() if key != "head_dim"}
_QWEN3_5_800M = _make_widths(1024, 3584, 24, 8, 2, head_dim=256, vocab_size=248320) | {"linear_num_value_heads": 16}
# 8 of the 40 layers of Qwen3.5-35B-A3B, and of Transformers' default Qwen4 MoE.
_QWEN_MOE = {"num_hidden_layers": 8, "vocab_size": 49664, "num_experts": 64}
_MOONLIGHT = {
    "hidden_size": 2048,
    "intermediate_size": 11264,
    "moe_intermediate_size": 1408,
    "num_hidden_layers": 6,
    "num_attention_heads": 16,
    "vocab_size": 36352,
    "n_routed_experts": 32,
    "n_shared_experts": 2,
    "num_experts_per_tok": 6,
    "first_k_dense_replace": 1,
}

# The config fields of each model type, where they differ from Transformers' defaults.
#
# A family that has no model of hidden size 2,048 or less takes the widths of a small model of another family, because
# wider layers would hide the overhead per layer. Where layers are dropped, the vocabulary shrinks by the same factor,
# so that the LM head keeps its fraction of the bytes. An MoE has at most 64 experts, and its published top-k.
FAMILY_SHAPES: dict[str, dict[str, Any]] = {
    "llama": _make_widths(2048, 8192, 8, 32, 8, head_dim=64, vocab_size=64128),  # half of Llama-3.2-1B
    "qwen3": _QWEN3_600M,
    "qwen3_5_text": _QWEN3_5_800M,
    "qwen3_5_moe_text": _QWEN_MOE,
    "qwen4_text": _QWEN3_5_800M | {"indexer_n_heads": 4},
    "qwen4_moe_text": _QWEN_MOE | {"ple_layer_ids": [2], "ngram_vocab_size_base": 20000},
    # 10 of the 35 layers of Gemma 4 E2B.
    "gemma4_text": _make_widths(1536, 6144, 10, 8, 1, head_dim=256, vocab_size=74880)
    | {
        "layer_types": _make_layer_types(10, 5, "sliding_attention"),
        "num_kv_shared_layers": 5,
        "use_double_wide_mlp": True,
        "vocab_size_per_layer_input": 74880,
        "final_logit_softcapping": 30.0,
    },
    # gpt-oss-20b, with its hidden size and expert width reduced from 2,880.
    "gpt_oss": _make_widths(1024, 1024, 24, 16, 2, head_dim=64, vocab_size=65536, is_tied=False)
    | {"num_local_experts": 32},
    # LFM2-700M.
    "lfm2": _make_widths(1536, 10240, 16, 24, 8, head_dim=64, vocab_size=65536)
    | {"full_attn_idxs": [2, 5, 8, 10, 12, 14]},
    "lfm3": {"num_hidden_layers": 8, "vocab_size": 42624},  # a third of LFM3-1.7B
    "smollm3": _QWEN3_600M,
    "olmo3": _QWEN3_600M,
    "granite": _QWEN3_600M
    | {"embedding_multiplier": 12.0, "attention_multiplier": 2**-7, "residual_multiplier": 0.22, "logits_scaling": 8.0},
    "ministral3": _QWEN3_600M,
    "glm4_moe": _MOONLIGHT | {"num_key_value_heads": 4, "head_dim": 128, "attention_bias": True, "use_qk_norm": True},
    # 6 of the 27 layers of Moonlight-16B-A3B, with DeepSeek-V3's low-rank queries and expert groups.
    "deepseek_v3": _MOONLIGHT | {"num_key_value_heads": 16, "q_lora_rank": 768},
    "qwen3_vl": {
        "text_config": _QWEN3_600M
        | {"rope_parameters": {"rope_type": "default", "rope_theta": 5e6, "mrope_section": [24, 20, 20]}},
        "vision_config": {"depth": 1, "out_hidden_size": 1024, "deepstack_visual_indexes": [0]},
        "tie_word_embeddings": True,
    },
    # Nemotron-H's ratio of layer types, with the mixer widths of Mamba2-370M.
    "nemotron_h": {
        "hidden_size": 1024,
        "intermediate_size": 4096,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "mamba_num_heads": 32,
        "layers_block_type": (["linear_attention", "mlp"] * 3 + ["linear_attention", "full_attention", "mlp"]) * 6,
    },
    "cohere2": _QWEN3_600M_WITHOUT_HEAD_DIM,
    "exaone4": _QWEN3_600M,
    "apertus": _QWEN3_600M,
    "modernbert": {},  # ModernBERT-base
}


def make_family_config(model_type: str, fields: dict[str, Any]) -> PreTrainedConfig:
    """Return a bf16 config of `model_type` with `fields`, whose special tokens are in any vocabulary."""
    token_ids = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    return AutoConfig.for_model(model_type, **copy.deepcopy(fields) | token_ids, dtype="bfloat16")
