"""The entries of the model types that come with Transformers."""

from .fp16_overflow import Saturate, rescale_inputs
from .merge import Merge
from .registry import Entry, register
from .split import Split
from .upcast import upcast_convolutions

QKV = Merge("self_attn", ("q_proj", "k_proj", "v_proj"))
GATE_UP = Merge("mlp", ("gate_proj", "up_proj"))
LATENT_QKV = Merge("self_attn", ("q_proj", "q_a_proj", "kv_a_proj_with_mqa"))  # a model has one of the first two
HEAD = ("lm_head",)
SPLIT = Split("mlp.gate_up_proj")

# Decoders. `Merge` speeds up eager execution; a compiled graph groups its matmuls by itself.
register(
    (
        *("llama", "mistral", "qwen2", "qwen3", "qwen3_moe", "gemma", "gemma2", "gemma3_text", "stablelm"),
        *("qwen2_vl_text", "qwen2_5_vl_text"),
    ),
    Entry(heads=HEAD, speed=(QKV, GATE_UP)),
)
register(("phi", "starcoder2", "gpt_oss", "mixtral"), Entry(heads=HEAD, speed=(QKV,)))
register("phi3", Entry(heads=HEAD, before=(SPLIT,)))
register(("glm", "glm4"), Entry(heads=HEAD, before=(SPLIT,), after=(Saturate("layers.*"),), speed=(QKV,)))
register("minicpm3", Entry(heads=HEAD, speed=(LATENT_QKV, GATE_UP)))
register("mllama_text_model", Entry(heads=HEAD, speed=(QKV, GATE_UP, Merge("cross_attn", ("k_proj", "v_proj")))))
register(("gpt2", "gpt_bigcode", "bloom", "mpt", "mamba"), Entry(heads=HEAD))
register("gpt_neox", Entry(heads=("lm_head", "embed_out")))
register("rwkv", Entry(heads=("head",), before=(rescale_inputs,)))
register("qwen2_moe", Entry(heads=HEAD, speed=(QKV, GATE_UP, Merge("shared_expert", GATE_UP.layers))))
register("deepseek_v3", Entry(heads=HEAD, speed=(LATENT_QKV, GATE_UP, Merge("shared_experts", GATE_UP.layers))))

# Encoders, and encoders with decoders
BERT_QKV = (Merge("attention.self", ("query", "key", "value")), Merge("crossattention.self", ("key", "value")))
CROSS_KV = Merge("encoder_attn", ("k_proj", "v_proj"))
T5_MERGES = (
    Merge("SelfAttention", ("q", "k", "v")),
    Merge("EncDecAttention", ("k", "v")),
    Merge("DenseReluDense", ("wi_0", "wi_1")),
)
register(("bert", "roberta", "xlm-roberta"), Entry(speed=BERT_QKV))
register("distilbert", Entry(speed=(Merge("attention", ("q_lin", "k_lin", "v_lin")),)))
register("vit", Entry(speed=(Merge("attention", QKV.layers), upcast_convolutions)))
register("bart", Entry(speed=(QKV, CROSS_KV)))
register("whisper", Entry(speed=(QKV, CROSS_KV, upcast_convolutions)))
register(("t5", "mt5"), Entry(heads=HEAD, speed=T5_MERGES))

# Multimodal models. Each language, vision and audio model inside one is patched by the entry of its own type.
register(("llava", "mllama", "gemma3", "qwen2_vl", "qwen2_5_vl", "qwen2_audio"), Entry(heads=HEAD))
register(("clip", "qwen2_vl_vision"), Entry())
register(
    ("clip_text_model", "clip_vision_model", "siglip_vision_model", "qwen2_audio_encoder"),
    Entry(speed=(QKV, upcast_convolutions)),
)
register("mllama_vision_model", Entry(speed=(QKV,)))
register("qwen2_5_vl_vision", Entry(speed=(GATE_UP,)))
