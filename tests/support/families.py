"""The model types that the parity tests cover: each with the config overrides of its tiny model."""

import torch

from tests.support.tiny_models import build_reduced_model, make_model_inputs

MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}}
QWEN_VISION = {"patch_size": 4, "fullatt_block_indexes": [1], "window_size": 16}
MLLAMA = {
    "text_config": {"cross_attention_layers": [1], "rope_parameters": {"rope_type": "default", "rope_theta": 1e4}},
    "vision_config": {"intermediate_layers_indices": [0], "vision_output_dim": 128},
}

FAMILIES = {
    "bart": {},
    "bert": {},
    "bloom": {"pretraining_tp": 2, "slow_but_exact": True},
    "clip": {},
    "deepseek_v3": {},
    "distilbert": {},
    "gemma": {},
    "gemma2": {},
    "gemma3": {"mm_tokens_per_image": 4, "vision_config": {"vision_use_head": False}},
    "gemma3_text": {},
    "glm": {},
    "glm4": {},
    "gpt2": {},
    "gpt_bigcode": {},
    "gpt_neox": {},
    "gpt_oss": {},
    "llama": {},
    "llava": {"image_seq_length": 16},
    "mamba": {},
    "minicpm3": {},
    "mistral": {},
    "mixtral": {},
    "mllama": MLLAMA,
    "mpt": {},
    "mt5": {},
    "phi": {},
    "phi3": {},
    "qwen2": {},
    "qwen2_5_vl": {"text_config": MROPE, "vision_config": QWEN_VISION},
    "qwen2_audio": {"audio_config": {"max_source_positions": 16, "num_mel_bins": 16}},
    "qwen2_moe": {},
    "qwen2_vl": {"text_config": MROPE, "vision_config": {"patch_size": 4}},
    "qwen3": {},
    "qwen3_moe": {},
    "roberta": {},
    "rwkv": {"rescale_every": 1},
    "stablelm": {},
    "starcoder2": {},
    "t5": {
        "feed_forward_proj": "gated-gelu",
        "is_gated_act": True,
        "dense_act_fn": "gelu_new",
        "decoder_start_token_id": 0,
    },
    "vit": {},
    "whisper": {"max_source_positions": 16, "num_mel_bins": 16, "begin_suppress_tokens": None},
    "xlm-roberta": {},
}
# These have no registry entry.
FAMILIES |= {
    name: {}
    for name in (
        "gemma4",
        "glm4_moe",
        "granite",
        "lfm2",
        "lfm3",
        "ministral3",
        "modernbert",
        "nemotron_h",
        "olmo3",
        "qwen3_5",
        "qwen3_5_text",
        "qwen3_vl",
        "qwen4",
        "smollm3",
    )
}
FAMILIES["qwen3_5_moe"] = {"text_config": {"initializer_range": 0.06}}  # at 0.1, one token amplifies rounding to 7%
FAMILIES["qwen4_moe"] = {
    "text_config": {"ple_layer_ids": [1], "ple_embed_dim": 64, "ngram_vocab_size_base": 50, "eos_token_id": 2}
    | {"number_of_conv_states": 3}
}


def build_family(model_type, **overrides):
    """Return a tiny model and its inputs, which include an image or audio for a multimodal model."""
    model = build_reduced_model(model_type, **FAMILIES[model_type] | overrides)
    inputs = make_model_inputs(model)
    config = model.config
    batch_size = len(next(iter(inputs.values())))

    def add_media(token, token_count, **media):
        ids = torch.cat(
            [inputs["input_ids"][:, :1], torch.full((batch_size, token_count), token), inputs["input_ids"]], 1
        )
        inputs.update(media, input_ids=ids, attention_mask=torch.ones_like(ids))

    if model_type in ("llava", "gemma3"):
        add_media(
            config.image_token_id, 16 if model_type == "llava" else 4, pixel_values=torch.randn(batch_size, 3, 32, 32)
        )
    elif model_type in ("qwen2_vl", "qwen2_5_vl"):
        grid = torch.tensor([[1, 4, 4]] * batch_size)
        add_media(config.image_token_id, 4, pixel_values=torch.randn(batch_size * 16, 96), image_grid_thw=grid)
        inputs["mm_token_type_ids"] = (inputs["input_ids"] == config.image_token_id).int()
    elif model_type == "qwen2_audio":
        mask = torch.ones(batch_size, 32, dtype=torch.long)
        add_media(config.audio_token_id, 8, input_features=torch.randn(batch_size, 16, 32), feature_attention_mask=mask)
    elif model_type == "mllama":
        ratios = torch.ones(batch_size, 1, dtype=torch.long)
        tiles = torch.ones(batch_size, 1, 4, dtype=torch.long)
        pixels = torch.randn(batch_size, 1, 4, 3, 32, 32)
        add_media(config.image_token_id, 1, pixel_values=pixels, aspect_ratio_ids=ratios, aspect_ratio_mask=tiles)
    return model, inputs
