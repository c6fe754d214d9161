"""Small stubs of models whose code comes with the checkpoint.

Each has the real model's `model_type`, module names and weight access patterns, around one simple
attention and no cache. They test the entries, not the real code.
"""

from dataclasses import dataclass, replace
from functools import cache

import torch
from torch import nn
from torch.nn import functional as F
from transformers import GenerationMixin, PreTrainedConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutputWithPast

from tests.support.tiny_models import VOCAB_SIZE

HIDDEN_SIZE = 64
INTERMEDIATE_SIZE = 96


@dataclass(frozen=True)
class ModuleNames:
    layers: str = "model.layers"
    attention: str = "self_attn"
    qkv: tuple = ("q_proj", "k_proj", "v_proj")
    out: str = "o_proj"
    mlp: str = "mlp"
    up: tuple = ("gate_proj", "up_proj")
    down: str = "down_proj"
    head: str = "lm_head"
    tower: str = ""  # a vision model beside the language model
    quirk: str = ""

    def nest_under(self, outer, tower):
        return replace(self, layers=f"{outer}.{self.layers}", head=f"{outer}.{self.head}", tower=tower)


LLAMA = ModuleNames()
BAICHUAN = ModuleNames(qkv=("W_pack",), quirk="normalized head")
INTERNLM2 = ModuleNames(
    layers="model.layers",
    attention="attention",
    qkv=("wqkv",),
    out="wo",
    mlp="feed_forward",
    up=("w1", "w3"),
    down="w2",
    head="output",
)
REMOTE_CODE_STUBS = {
    **dict.fromkeys(("aquila", "Yi", "deci", "internlm", "minicpm"), LLAMA),
    **dict.fromkeys(("baichuan", "baichuan_m1"), BAICHUAN),
    **dict.fromkeys(("minicpmv", "minicpmo", "megrezo"), LLAMA.nest_under("llm", "vpm")),
    "internlm2": INTERNLM2,
    "internlmxcomposer2": replace(INTERNLM2, tower="vit", quirk="partial lora"),
    "internvl_chat": INTERNLM2.nest_under("language_model", "vision_model"),
    "multi_modality": LLAMA.nest_under("language_model", "vision_model"),
    "phi3_v": ModuleNames(qkv=("qkv_proj",), up=("gate_up_proj",), tower="model.vision_embed_tokens"),
    "qwen": ModuleNames(
        layers="transformer.h",
        attention="attn",
        qkv=("c_attn",),
        out="c_proj",
        mlp="mlp",
        up=("w1", "w2"),
        down="c_proj",
    ),
    "yuan": ModuleNames(quirk="filtered queries"),
    "chatglm": ModuleNames(
        layers="transformer.encoder.layers",
        attention="self_attention",
        qkv=("query_key_value",),
        out="dense",
        mlp="mlp",
        up=("dense_h_to_4h",),
        down="dense_4h_to_h",
        head="transformer.output_layer",
    ),
    "phi-msft": ModuleNames(
        layers="transformer.h",
        attention="mixer",
        qkv=("Wqkv",),
        out="out_proj",
        mlp="moe",
        up=("fc1",),
        down="fc2",
        head="lm_head.linear",
    ),
    "rwkv5": ModuleNames(
        layers="rwkv.blocks",
        attention="attention",
        qkv=("receptance", "key", "value"),
        out="output",
        mlp="feed_forward",
        up=("key", "receptance"),
        down="value",
        head="head",
        quirk="rescaling",
    ),
}


class NormHead(nn.Module):
    def __init__(self, columns, rows, bias):
        super().__init__()
        self.weight = nn.Parameter(torch.empty(rows, columns))

    def forward(self, x):
        self.weight.data = F.normalize(self.weight)
        return F.linear(x, self.weight)


class PartialLora(nn.Linear):
    def __init__(self, columns, rows):
        super().__init__(columns, rows)
        self.Plora_A = nn.Linear(columns, 16, bias=False)
        self.Plora_B = nn.Linear(16, rows, bias=False)

    def forward(self, x, im_mask=None):
        return super().forward(x) + self.Plora_B(self.Plora_A(x))


class Projections(nn.Module):
    """One fused layer or several, then a function of their outputs, then one more layer."""

    def __init__(self, first, count, width, last, quirk):
        super().__init__()
        self.first = first
        self.count = count
        self.last = last
        self.quirk = quirk
        linear = PartialLora if quirk == "partial lora" else nn.Linear
        for name in first:
            self.add_module(name, linear(HIDDEN_SIZE, count * width // len(first)))
        self.add_module(last, nn.Linear(width, HIDDEN_SIZE, bias=False))

    def forward(self, x, mask=None):
        filtered = x.tanh() if self.quirk == "filtered queries" else x
        outputs = [getattr(self, name)(filtered if name in ("q_proj", "k_proj") else x) for name in self.first]
        chunks = torch.cat(outputs, -1).chunk(self.count, -1)
        inner = F.silu(chunks[0]) * chunks[1] if mask is None else F.scaled_dot_product_attention(*chunks, mask)
        return getattr(self, self.last)(inner)


class Phixtral(nn.Module):
    def __init__(self, make_expert):
        super().__init__()
        self.mlp = nn.ModuleList(make_expert() for _ in range(3))
        self.gate = nn.Linear(HIDDEN_SIZE, 3, bias=False)

    def forward(self, x):
        expert_indices = self.gate(x).argmax(-1)
        output = torch.empty_like(x)
        for index, expert in enumerate(self.mlp):
            output[expert_indices == index] = expert(x[expert_indices == index])  # may select no token
        return output


class Block(nn.Module):
    def __init__(self, names):
        super().__init__()
        self.names = names

        def build_mlp():
            return Projections(names.up, 2, INTERMEDIATE_SIZE, names.down, names.quirk)

        self.add_module(names.attention, Projections(names.qkv, 3, HIDDEN_SIZE, names.out, names.quirk))
        self.add_module(names.mlp, Phixtral(build_mlp) if names.mlp == "moe" else build_mlp())

    def forward(self, x, mask):
        x = x + getattr(self, self.names.attention)(F.rms_norm(x, (HIDDEN_SIZE,)), mask)
        return (x + getattr(self, self.names.mlp)(F.rms_norm(x, (HIDDEN_SIZE,))),)


class Rwkv5(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.config = config
        self.layers_are_rescaled = False

    def _rescale_layers(self):
        for index, block in enumerate(self.blocks):
            for layer in (block.attention.output, block.feed_forward.value):
                layer.weight.data.div_(2 ** (index // self.config.rescale_every))
        self.layers_are_rescaled = True


class StubModel(PreTrainedModel, GenerationMixin):
    names: ModuleNames

    def __init__(self, config):
        super().__init__(config)
        names = self.names
        self.tokens = nn.Embedding(VOCAB_SIZE, HIDDEN_SIZE)
        if names.quirk == "rescaling":
            self.rwkv = Rwkv5(config)
        self._add_module_at(names.layers, nn.ModuleList(Block(names) for _ in range(2)))
        self._add_module_at(
            names.head, (NormHead if names.quirk == "normalized head" else nn.Linear)(HIDDEN_SIZE, VOCAB_SIZE, False)
        )
        if names.tower:
            self._add_module_at(
                names.tower, nn.Sequential(nn.Linear(48, HIDDEN_SIZE), nn.GELU(), nn.Linear(HIDDEN_SIZE, HIDDEN_SIZE))
            )
        self.post_init()

    def _add_module_at(self, path, module):
        parent = self
        (*outer, name) = path.split(".")
        for step in outer:
            if not hasattr(parent, step):
                parent.add_module(step, nn.Module())
            parent = getattr(parent, step)
        parent.add_module(name, module)

    def get_input_embeddings(self):
        return self.tokens

    def get_output_embeddings(self):
        return None  # so that only the entry can name the head

    def prepare_inputs_for_generation(self, input_ids, attention_mask=None, pixel_values=None, **kwargs):
        return {"input_ids": input_ids, "attention_mask": attention_mask, "pixel_values": pixel_values}

    def forward(self, input_ids, attention_mask=None, pixel_values=None, return_dict=True, output_hidden_states=False):
        x = self.tokens(input_ids)
        length = input_ids.shape[1]
        if pixel_values is not None:
            x = x + self.get_submodule(self.names.tower)(pixel_values)[:, None]
        mask = torch.ones(length, length, dtype=torch.bool).tril()
        if attention_mask is not None:
            mask = mask & attention_mask.bool()[:, None] | torch.eye(length, dtype=torch.bool)
        rescales = self.names.quirk == "rescaling"
        if rescales and not self.rwkv.layers_are_rescaled:
            self.rwkv._rescale_layers()
        for block in self.get_submodule(self.names.layers):
            x = block(x, mask)[0] / (2 if rescales else 1)
        return CausalLMOutputWithPast(logits=self.get_submodule(self.names.head)(F.rms_norm(x, (HIDDEN_SIZE,))))


@cache
def _build_classes(model_type):
    config_class = type("StubConfig", (PreTrainedConfig,), {"model_type": model_type})
    members = {"config_class": config_class, "names": REMOTE_CODE_STUBS[model_type], "__module__": __name__}
    return config_class, type("StubForCausalLM", (StubModel,), members)


def build_stub(model_type):
    """Return the stub of `model_type` and its inputs."""
    config_class, model_class = _build_classes(model_type)
    model = model_class(
        config_class(vocab_size=VOCAB_SIZE, num_hidden_layers=2, rescale_every=1, use_cache=False)
    ).eval()
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=0.1)
    ids = torch.randint(3, VOCAB_SIZE, (2, 12))
    image = {"pixel_values": torch.randn(2, 48)} if model.names.tower else {}
    return model, {"input_ids": ids, "attention_mask": torch.ones_like(ids), **image}
