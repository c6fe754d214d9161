"""The entries of model types whose code comes with the checkpoint (`trust_remote_code=True`)."""

from torch import Tensor
from torch.nn import functional as F

from .families import GATE_UP, HEAD, QKV, SPLIT
from .fp16_overflow import Saturate, rescale_inputs
from .last_logits import LastLogits
from .merge import Merge
from .registry import Entry, Part, register
from .split import Split


def normalize_head(part: Part) -> None:
    """Baichuan 2's head scales each row to unit length as it runs. Do it once, before quantization."""
    for name, module in part.find(*HEAD):
        if type(module).__name__ == "NormHead":
            part.plan_overrides.weight_transforms[name] = _normalize_rows


def _normalize_rows(weight: Tensor) -> Tensor:
    return F.normalize(weight.float(), dim=-1)


register(("aquila", "Yi", "deci", "internlm", "minicpm"), Entry(heads=HEAD, speed=(QKV, GATE_UP, LastLogits())))
register(("baichuan", "baichuan_m1"), Entry(heads=HEAD, before=(normalize_head,), speed=(GATE_UP, LastLogits())))
register("qwen", Entry(heads=HEAD, speed=(Merge("mlp", ("w1", "w2")), LastLogits())))
register("phi3_v", Entry(heads=HEAD, before=(SPLIT,), speed=(LastLogits(),)))
register("rwkv5", Entry(heads=("head",), before=(rescale_inputs,), speed=(LastLogits("head"),)))
register(
    ("internlm2", "internlmxcomposer2"),
    Entry(heads=("output",), speed=(Merge("feed_forward", ("w1", "w3")), LastLogits("output"))),
)
# Yuan filters the input of q and k, and not of v.
register("yuan", Entry(heads=HEAD, speed=(Merge("self_attn", ("q_proj", "k_proj")), GATE_UP, LastLogits())))
register(
    "chatglm",
    Entry(heads=("output_layer", "lm_head"), before=(Split("mlp.dense_h_to_4h"),), after=(Saturate("layers.*"),)),
)
# Phixtral's experts are a list of ordinary MLPs, each of which is called with its own tokens.
register(
    "phi-msft",
    Entry(heads=("lm_head.linear",), keep_float={"moe.gate": "it routes tokens to experts"}, speed=(LastLogits(),)),
)

# These give the language model the outer config. It has Llama's module names, but not always Llama's arithmetic.
register(("minicpmv", "minicpmo", "megrezo"), Entry(parts={"llm": "minicpm"}))
register("internvl_chat", Entry(heads=("language_model.lm_head", "language_model.output")))
register("multi_modality", Entry(heads=("language_model.lm_head", "gen_head.vision_head")))
