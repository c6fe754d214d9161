"""A tiny random model, and inputs for it, of almost any type: its default config with reduced sizes."""

import inspect
import re

import torch
import transformers
from transformers import CONFIG_MAPPING, PreTrainedConfig
from transformers.models.auto import modeling_auto as auto

VOCAB_SIZE = 160
TOKEN_COUNT = 12
MAX_PARAMETER_COUNT = 20_000_000
REGULAR_TOKEN_RANGE = (3, 100)  # special tokens lie outside this range

# Each setting whose name matches is lowered to the value. The first match counts.
SIZES = {
    r"(\w+_)?vocab_size(_per_layer_input)?": VOCAB_SIZE,
    r"num_kv_shared_layers|num_nextn_predict_layers|num_mtp_layers": 0,
    r"first_k_dense_replace|n_group|topk_group|n_shared_experts|num_dense_layers|(mamba_)?n_groups": 1,
    r"(num|n)_(?!feat_extract)(\w+_)?(layers?|blocks)|(en|de)coder_layers|depth": 2,
    r"(\w+_)?num_(\w+_)?(key_value|kv)_heads|kv_n_heads|num_query_groups": 2,
    r"(\w+_)?(num|n)_(\w+_)?heads?|\w*attention_heads": 4,
    r"num_experts_per_tok(en)?|moe_top_?k|moe_k|top_k_experts": 2,
    r"(\w+_)?(num|n)_(\w+_)?experts": 4,
    r"qk_(rope|nope)_head_dim|rotary_dim": 8,
    r"(\w+_)?head_(dim|size)|d_kv|d_head|kv_channels|attention_head_dim": 16,
    r"(q|kv|o)_lora_rank|mamba_d_head|mamba_head_?dim": 32,
    r"mamba_d_state|state_size|(mamba_)?chunk_size": 16,
    r"\w*(intermediate_size|intermediate_dim|ffn_dim|ffn_hidden_size|mlp_dim)\w*": 128,
    r"d_ff|n_inner|d_inner|dff|mamba_d_ssm": 128,
    r"\w*(hidden_size|hidden_dim|embed_dim|embedding_size|embedding_dim|projection_dim|proj_dim)": 64,
    r"d_model|n_embd|emb_dim|dim|d_embed|projection_size": 64,
    r"max_position_embeddings|n_positions|max_seq_len|original_max_position_embeddings": 256,
    r"sliding_window": 8,
    r"attn_layer_period": 2,
    r"attn_layer_offset": 1,
}
IMAGE_SIZES = {r"image_size": 32, r"patch_size": 8}
DEPTH_SIZES = {pattern: size for pattern, size in SIZES.items() if size in (VOCAB_SIZE, 0, 1) or "layers?" in pattern}


def _scale_to_head_size(head_size):
    """Return sizes with two heads of `head_size`, for models whose RoPE sections or other defaults assume one."""
    larger = {4: 2, 8: head_size // 2, 16: head_size, 64: 2 * head_size}
    unscaled_terms = ("experts", "window", "state")
    return {
        key: size if any(w in key for w in unscaled_terms) else larger.get(size, size) for key, size in SIZES.items()
    }


# The sets of sizes to try, smallest first.
SIZE_CANDIDATES = (
    SIZES | IMAGE_SIZES,
    SIZES,
    _scale_to_head_size(64) | IMAGE_SIZES,
    _scale_to_head_size(128) | IMAGE_SIZES,
    DEPTH_SIZES,
)
REQUIRED_SETTINGS = (
    "vocab_size",
    "num_experts_per_tok",
    "n_routed_experts",
    "n_shared_experts",
    "head_dim",
)  # may lack a default

_HYBRID = ["linear_attention", "full_attention"]
_CODEC = {"upsample_groups": 64, "num_filters": 8, "codebook_size": 16, "codebook_dim": 16}
_CODEC |= {"vector_quantization_hidden_dimension": 16}
# Settings that the rules above leave inconsistent, or that have no default.
CONFIG_OVERRIDES = {
    "chameleon": {"vocabulary_map": {"<image>": 150}, "vq_config": {"base_channels": 32}},
    "csm": {"codec_config": _CODEC},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}, "ffn_config": {"hidden_size": 64}},
    "emu3": {"vocabulary_map": {"<image>": 150}, "vq_config": {"base_channels": 32}},
    "esm": {"pad_token_id": 1, "mask_token_id": 2},
    "falcon_h1": {"mamba_d_head": 32},
    "granitemoehybrid": {"layer_types": _HYBRID},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "mamba2": {"head_dim": 32},
    "mimi": _CODEC,
    "nemotron": {"num_key_value_heads": 2},
    "nemotron_h": {"layers_block_type": [*_HYBRID, "moe", "mlp"]},
    "recurrent_gemma": {"block_types": ["recurrent", "attention"], "lru_width": 64},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"num_hidden_layers": 3, "layers_block_type": ["hybrid"] * 3, "n_mamba_heads": 2},
    "zamba2": {"attention_head_dim": 32, "kv_channels": 16},
}

_TASKS = (
    auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES,
    auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    auto.MODEL_MAPPING_NAMES,
)
MODEL_TYPES = sorted({model_type for task in _TASKS for model_type in task})


def get_model_class(model_type):
    name = next(task[model_type] for task in _TASKS if model_type in task)
    return getattr(transformers, name if isinstance(name, str) else name[0])


def _find_size_limit(sizes, name):
    return next((size for pattern, size in sizes.items() if re.fullmatch(pattern, name)), None)


def _shrink_config(config, sizes):
    """Return the settings of `config` and its sub-configs, limited to `sizes`."""
    settings = {}
    has_stages = hasattr(config, "depths")  # its lists have an entry for each stage, not for each layer
    depth = None if has_stages else getattr(config, "num_hidden_layers", None)
    special_token_ids = iter(range(REGULAR_TOKEN_RANGE[1], VOCAB_SIZE))
    for name, value in config.to_dict().items():
        inner = vars(config).get(name)
        size = None if has_stages and name == "num_layers" else _find_size_limit(sizes, name)
        if isinstance(inner, PreTrainedConfig):
            settings[name] = _shrink_config(inner, sizes) | {"model_type": inner.model_type}
        elif type(value) is int and re.search(r"token_(id|index)$", name) and value >= REGULAR_TOKEN_RANGE[0]:
            settings[name] = next(special_token_ids, VOCAB_SIZE - 1)
        elif type(value) is int and size is not None:
            settings[name] = min(value, size)
        elif value is None and name in REQUIRED_SETTINGS:
            settings[name] = size
        elif value is None and name == "attn_layer_indices":
            settings[name] = [1]
        elif name == "per_layer_config" and value:  # the second layer becomes the one that differs
            changes = next(iter(value.values())).items()
            settings[name] = {
                1: {k: min(v, _find_size_limit(sizes, k) or v) if type(v) is int else v for k, v in changes}
            }
        elif name == "eos_token_id" and isinstance(value, list):
            settings[name] = 2
        elif name in ("initializer_range", "init_std"):
            settings[name] = 0.1  # at the default, attention is so flat that a model with no RoPE passes
        elif name == "depths" and isinstance(value, list):
            settings[name] = [min(blocks, 1) for blocks in value]
        elif isinstance(value, list) and len(value) == depth and depth > 2 and not name.startswith(("conv_", "out_")):
            settings[name] = [value[0], next((other for other in value if other != value[0]), value[0])]
        elif name.startswith("out_") and isinstance(value, list):
            continue
        elif (
            name == "rope_parameters"
            and isinstance(value, dict)
            and "mrope_section" in value
            and sizes in SIZE_CANDIDATES[:2]
        ):
            settings[name] = value | {"mrope_section": [2, 3, 3]}
        elif name not in ("model_type", "transformers_version", "_name_or_path"):
            settings[name] = value
    if "kv_lora_rank" in settings and settings.get("num_key_value_heads"):  # latent attention has no groups
        settings["num_key_value_heads"] = settings["num_attention_heads"]
        for derived in ("head_dim", "qk_head_dim"):
            settings.pop(derived, None)
    return settings


def _merge_settings(settings, changes):
    inner = {k: _merge_settings(settings[k], v) for k, v in changes.items() if isinstance(settings.get(k), dict) and v}
    return settings | changes | inner


def build_reduced_model(model_type, sizes=SIZE_CANDIDATES[0], model_class=None, **changes):
    config_class = CONFIG_MAPPING[model_type]
    cls = model_class or get_model_class(model_type)
    config = config_class(
        **_merge_settings(_shrink_config(config_class(), sizes), CONFIG_OVERRIDES.get(model_type, {}) | changes)
    )
    if cls.config_class is not config_class and cls.config_class is type(config.get_text_config()):
        config = config.get_text_config()
    with torch.device("meta"):
        parameter_count = sum(parameter.numel() for parameter in cls(config).parameters())
    if parameter_count > MAX_PARAMETER_COUNT:
        raise ValueError(f"{model_type} has {parameter_count:,} parameters; the limit is {MAX_PARAMETER_COUNT:,}")
    torch.manual_seed(0)
    return randomize_zero_parameters(cls(config).eval())


@torch.no_grad()
def randomize_zero_parameters(model):
    """Randomize all-zero parameters, such as biases, so that omitting one changes the output."""
    for parameter in model.parameters():
        if parameter.is_floating_point() and not parameter.any():
            parameter.normal_(0, 0.1)
    return model


def make_model_inputs(model, batch=2):
    """Return token ids if `model` accepts them, and an image or audio if it requires one."""
    generator = torch.Generator().manual_seed(1)
    config = model.config
    forward_parameters = inspect.signature(model.forward).parameters
    main_input_name = model.main_input_name if isinstance(model.main_input_name, str) else model.main_input_name[0]
    inputs = {}

    def sample_noise(*shape):
        return torch.randn(batch, *shape, generator=generator)

    if grid := next((name for name in ("grid_thw", "image_grid_thw") if list(forward_parameters)[1:2] == [name]), None):
        channels = getattr(config, "in_channels", None) or getattr(config, "num_channels", 3)
        patches = sample_noise(16, channels * getattr(config, "temporal_patch_size", 1) * config.patch_size**2)
        return {next(iter(forward_parameters)): patches.flatten(0, 1), grid: torch.tensor([[1, 4, 4]] * batch)}
    if "input_ids" in forward_parameters and (main_input_name == "input_ids" or not config.is_encoder_decoder):
        inputs["input_ids"] = torch.randint(*REGULAR_TOKEN_RANGE, (batch, TOKEN_COUNT), generator=generator)
        if "attention_mask" in forward_parameters:
            inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
        if "bbox" in forward_parameters:
            inputs["bbox"] = torch.randint(100, (batch, TOKEN_COUNT, 4), generator=generator).sort().values
    if "decoder_input_ids" in forward_parameters:
        inputs["decoder_input_ids"] = torch.randint(*REGULAR_TOKEN_RANGE, (batch, TOKEN_COUNT), generator=generator)
    needs_image = getattr(forward_parameters.get("pixel_values"), "default", None) is inspect.Parameter.empty
    if "input_ids" in inputs and model.can_generate() and not needs_image:
        return inputs
    vision = getattr(config, "vision_config", getattr(config, "image_config", config))
    size = getattr(vision, "image_size", None) or 64
    image_shape = (getattr(vision, "num_channels", 3), *((size, size) if isinstance(size, int) else size))
    if "pixel_values" in forward_parameters:
        frames = getattr(vision, "num_frames", None)
        inputs["pixel_values"] = sample_noise(frames, *image_shape) if frames else sample_noise(*image_shape)
    elif "pixel_values_videos" in forward_parameters:
        inputs["pixel_values_videos"] = sample_noise(getattr(vision, "num_frames", 2), *image_shape)
    elif "past_values" in forward_parameters and hasattr(config, "num_input_channels"):
        inputs["past_values"] = sample_noise(config.context_length, config.num_input_channels)
    elif "input_values" in forward_parameters:
        audio_shape = (config.max_length, config.num_mel_bins) if hasattr(config, "frequency_stride") else (4000,)
        inputs["input_values"] = (
            sample_noise(1, *audio_shape) if hasattr(config, "codebook_size") else sample_noise(*audio_shape)
        )
    elif (
        "input_features" in forward_parameters
        and hasattr(config, "max_source_positions")
        and hasattr(config, "num_mel_bins")
    ):
        inputs["input_features"] = sample_noise(config.num_mel_bins, 2 * config.max_source_positions)
    elif "input_features" in forward_parameters:
        names = ("num_mel_bins", "feature_projection_input_dim", "input_feat_per_channel")
        audio = getattr(config, "encoder_config", config)
        inputs["input_features"] = sample_noise(64, next((getattr(audio, n) for n in names if hasattr(audio, n)), 80))
    return inputs
