"""An optimized model follows every change to its code, attributes, tensors and submodules."""

import copy
from contextlib import contextmanager, nullcontext
from functools import wraps
from unittest import mock

import pytest
import torch
from torch import nn
from transformers import AttentionInterface, DynamicCache, activations
from transformers.models.bert import modeling_bert
from transformers.models.cohere import modeling_cohere
from transformers.models.gemma import modeling_gemma
from transformers.models.gpt2 import modeling_gpt2
from transformers.models.llama import modeling_llama
from transformers.models.stablelm import modeling_stablelm

from hf_lowbit import LowBitLinear, model_patches
from hf_lowbit.model_patches import Entry, Fuse, Mixin, add_mixin
from tests.support.weights import compute_relative_error

INPUT_IDS = torch.arange(3, 15)[None]
TOLERANCE = 1e-4


def compute_outputs(model):
    torch.manual_seed(0)
    return model(INPUT_IDS)[0]


def generate_logits(model):
    torch.manual_seed(0)
    options = {"max_new_tokens": 3, "min_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    return torch.stack(model.generate(INPUT_IDS, do_sample=False, pad_token_id=0, **options).logits)


def assert_same_outputs(model, reference):
    assert compute_relative_error(compute_outputs(model), compute_outputs(reference)) < TOLERANCE
    if model.config.model_type != "bert":
        assert compute_relative_error(generate_logits(model), generate_logits(reference)) < TOLERANCE


def halve(function):
    @wraps(function)
    def wrapper(*args, **kwargs):
        output = function(*args, **kwargs)
        return (0.5 * output[0], *output[1:]) if isinstance(output, tuple) else 0.5 * output

    return wrapper


def patch_halved(owner, name):
    return lambda: mock.patch.object(owner, name, halve(getattr(owner, name)))


@contextmanager
def replace_sdpa():
    original = AttentionInterface()["sdpa"]
    AttentionInterface.register("sdpa", halve(original))
    try:
        yield
    finally:
        AttentionInterface.register("sdpa", original)


def patch_inputs(cls):
    forward = cls.forward
    return lambda: mock.patch.object(
        cls, "forward", wraps(forward)(lambda self, input_ids, **kwargs: forward(self, input_ids + 1, **kwargs))
    )


PATCHES = {
    "attention": ("llama", patch_halved(modeling_llama.LlamaAttention, "forward")),
    "mlp": ("llama", patch_halved(modeling_llama.LlamaMLP, "forward")),
    "norm": ("llama", patch_halved(modeling_llama.LlamaRMSNorm, "forward")),
    "norm method": ("gemma", patch_halved(modeling_gemma.GemmaRMSNorm, "_norm")),
    "base model": ("llama", patch_inputs(modeling_llama.LlamaModel)),
    "head model": ("llama", patch_inputs(modeling_llama.LlamaForCausalLM)),
    "rope": ("llama", patch_halved(modeling_llama, "apply_rotary_pos_emb")),
    "nested function": ("llama", lambda: mock.patch.object(modeling_llama, "rotate_half", modeling_cohere.rotate_half)),
    "mask": (
        "llama",
        lambda: mock.patch.object(modeling_llama, "create_causal_mask", lambda **_: torch.zeros(1, 1, 1, 1)),
    ),
    "activation class": ("llama", patch_halved(activations.SiLUActivation, "forward")),
    "torch activation": ("llama", patch_halved(nn.functional, "silu")),
    "torch sdpa": ("llama", patch_halved(nn.functional, "scaled_dot_product_attention")),
    "registry": ("llama", replace_sdpa),
    "cache update": ("llama", patch_halved(DynamicCache, "update")),
    "packed linear": ("llama", patch_halved(LowBitLinear, "forward")),
    "encoder output": ("bert", patch_halved(modeling_bert.BertOutput, "forward")),
    "encoder method": ("bert", patch_halved(modeling_bert.BertLayer, "feed_forward_chunk")),
    "encoder registry": ("bert", replace_sdpa),
    "layer norm": ("bert", patch_halved(nn.functional, "layer_norm")),
    "block": ("gpt2", patch_halved(modeling_gpt2.GPT2Block, "forward")),
    "decoder registry": ("gpt2", replace_sdpa),
}


@pytest.mark.parametrize("name", PATCHES)
@pytest.mark.parametrize("is_warm", [False, True])
def test_monkey_patch_takes_effect(build_pair, name, is_warm):
    model_type, make_patch = PATCHES[name]
    model, reference = build_pair(model_type)
    unpatched = compute_outputs(model if is_warm else reference)
    with make_patch():
        assert compute_relative_error(compute_outputs(reference), unpatched) > 10 * TOLERANCE
        assert_same_outputs(model, reference)
    assert_same_outputs(model, reference)


def set_attribute(path, value):
    def change(model):
        parent, _, name = path.rpartition(".")
        setattr(model.get_submodule(parent), name, copy.deepcopy(value))

    return change


def set_config(name, value):
    return lambda model: setattr(model.config, name, value)


def replace_forward(path):
    def change(model):
        module = model.get_submodule(path)
        module.forward = halve(module.forward)

    return change


def reset_hooks_then_register(model):
    mlp = model.model.layers[0].mlp
    mlp._forward_hooks = type(mlp._forward_hooks)()
    compute_outputs(model)
    mlp.register_forward_hook(lambda module, args, output: -output)


class Halved(Mixin):
    def forward(self, *args, **kwargs):
        return 0.5 * super().forward(*args, **kwargs)


LAYER = "model.layers.0"
BERT_LAYER = "bert.encoder.layer.0"
CHANGES = {
    "scaling": ("llama", set_attribute(f"{LAYER}.self_attn.scaling", 2.0)),
    "epsilon": ("llama", set_attribute(f"{LAYER}.input_layernorm.variance_epsilon", 0.1)),
    "tensor epsilon": ("llama", set_attribute("model.norm.variance_epsilon", torch.linspace(0.1, 9, 64))),
    "unused epsilon": ("llama", set_attribute(f"{LAYER}.input_layernorm.eps", 0.1)),
    "unused window": ("llama", set_attribute(f"{LAYER}.self_attn.sliding_window", 2)),
    "unused norm": ("llama", set_attribute(f"{LAYER}.self_attn.q_norm", modeling_llama.LlamaRMSNorm(16).eval())),
    "is_causal": ("llama", set_attribute(f"{LAYER}.self_attn.is_causal", False)),
    "rope scaling": ("llama", set_attribute("model.rotary_emb.attention_scaling", 1.5)),
    "rope buffer": ("llama", lambda model: model.model.rotary_emb.inv_freq.data.div_(4)),
    "norm weight": ("llama", lambda model: model.model.layers[0].input_layernorm.weight.mul_(2)),
    "packed weight": ("llama", lambda model: model.model.layers[0].mlp.down_proj.weight.mul_(2)),
    "packed head rows": ("llama", lambda model: model.lm_head.weight[:50].zero_()),
    "window": ("mistral", set_config("sliding_window", 3)),
    "layer count": ("llama", set_config("num_hidden_layers", 1)),
    "logit cap": ("gemma2", set_config("final_logit_softcapping", 0.1)),
    "top_k": ("qwen3_moe", set_attribute(f"{LAYER}.mlp.gate.top_k", 1)),
    "activation": ("llama", set_attribute(f"{LAYER}.mlp.act_fn", nn.ReLU().eval())),
    "activation function": ("gemma", set_attribute(f"{LAYER}.mlp.act_fn.act", torch.tanh)),
    "final norm": ("llama", set_attribute("model.norm", nn.Identity().eval())),
    "torch norm": ("gemma", set_attribute("model.norm", nn.RMSNorm(64).eval())),
    "another family's norm": ("llama", set_attribute("model.norm", modeling_gemma.GemmaRMSNorm(64).eval())),
    "mlp": ("llama", set_attribute(f"{LAYER}.mlp", nn.Identity().eval())),
    "head": ("llama", set_attribute("lm_head", nn.Linear(64, 99).eval())),
    "embedding": ("llama", set_attribute("model.embed_tokens", nn.Embedding(999, 64).eval())),
    "mixin": ("llama", lambda model: add_mixin(model.model.layers[0].self_attn.k_proj, Halved)),
    "projection forward": ("llama", replace_forward(f"{LAYER}.self_attn.k_proj")),
    "head forward": ("llama", replace_forward("lm_head")),
    "new hook dictionary": ("llama", reset_hooks_then_register),
    "encoder epsilon": ("bert", set_attribute(f"{BERT_LAYER}.output.LayerNorm.eps", 1.0)),
    "encoder scaling": ("bert", set_attribute(f"{BERT_LAYER}.attention.self.scaling", 2.0)),
    "encoder dropout": ("bert", set_attribute(f"{BERT_LAYER}.output.dropout", nn.ReLU().eval())),
    "encoder method": ("bert", set_attribute(f"{BERT_LAYER}.feed_forward_chunk", lambda x: x.tanh())),
    "parallel residual": ("gpt_neox", set_attribute("gpt_neox.layers.0.use_parallel_residual", False)),
}


@pytest.mark.parametrize("name", CHANGES)
def test_change_after_first_call_takes_effect(build_pair, name):
    model_type, change = CHANGES[name]
    models = build_pair(model_type)
    assert_same_outputs(*models)
    for model in models:
        change(model)
    assert_same_outputs(*models)


def test_layer_types_edited_in_place_take_effect(build_pair):
    models = build_pair("gemma2", sliding_window=3)
    assert_same_outputs(*models)
    for model in models:
        model.config.layer_types[:] = reversed(model.config.layer_types)
    assert_same_outputs(*models)


def test_dropout_of_a_submodule_in_training_mode_takes_effect(build_pair):
    models = build_pair(attention_dropout=0.5)
    assert_same_outputs(*models)
    for model in models:
        model.model.layers[0].self_attn.train()
    assert_same_outputs(*models)


@pytest.mark.parametrize("model_type", ["llama", "bert"])
@pytest.mark.parametrize(("old_qtype", "new_qtype"), [("bf16", "fp16"), ("sym_int8", "fp16")])
def test_load_state_dict_changes_the_layout(build_pair, model_type, old_qtype, new_qtype):
    model, _ = build_pair(model_type, old_qtype)
    _, reference = build_pair(model_type, new_qtype)
    compute_outputs(model)
    model.load_state_dict(reference.state_dict())
    assert_same_outputs(model, reference)


@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        ("granite", {"residual_multiplier": 0.2, "logits_scaling": 3.0}),
        ("smollm3", {"no_rope_layer_interval": 2}),
        ("helium", {}),
        ("seed_oss", {}),
    ],
)
def test_fuse_registered_for_another_model_type_keeps_its_outputs(build_pair, model_type, options):
    model_patches.register(model_type, Entry(speed=[Fuse()]))
    try:
        assert_same_outputs(*build_pair(model_type, **options))
    finally:
        del model_patches.registry._ENTRIES[model_type]


@pytest.mark.parametrize("make_context", [nullcontext, torch.inference_mode])
def test_input_edited_between_merged_projections_takes_effect(build_pair, make_context):
    def forward(self, x):
        gate = self.gate_proj(x)
        return self.down_proj(gate * self.up_proj(x.mul_(2)))

    models = build_pair("stablelm")
    with mock.patch.object(modeling_stablelm.StableLmMLP, "forward", forward), make_context():
        assert_same_outputs(*models)


def test_weight_loaded_by_a_replaced_forward_is_used(build_pair):
    """Offloading libraries leave a layer's parameters invalid outside its own `forward`."""
    model, reference = build_pair("bert")
    layer = model.bert.encoder.layer[0].attention.self.key
    bias = layer.bias.data
    layer.bias.data = torch.full_like(bias, torch.nan)

    def forward(x):
        offloaded = layer.bias.data
        layer.bias.data = bias
        output = type(layer).forward(layer, x)
        layer.bias.data = offloaded
        return output

    layer.forward = forward
    assert_same_outputs(model, reference)
