"""Code that runs between tokens may read and edit the KV cache and the model."""

from unittest import mock

import pytest
import torch
from tokenizers import Tokenizer, decoders, models
from torch import nn
from transformers import DynamicCache, PreTrainedTokenizerFast, TopKLogitsWarper

from tests.support.weights import compute_relative_error

INPUT_IDS = torch.arange(3, 19).view(2, 8)
OPTIONS = {
    "max_new_tokens": 8,
    "min_new_tokens": 8,
    "do_sample": False,
    "pad_token_id": 0,
    "output_logits": True,
    "return_dict_in_generate": True,
}


def reverse_keys(model, cache):
    for layer in cache.layers:
        layer.keys = layer.keys.flip(2)


def replace_layer(model, cache):
    cache.layers[0] = DynamicCache([(cache.layers[0].values, cache.layers[0].keys)]).layers[0]


EDITS = {
    "reorder": lambda model, cache: cache.reorder_cache(torch.tensor([1, 0])),
    "assign keys": reverse_keys,
    "edit values in place": lambda model, cache: cache.layers[1].values.mul_(0.5),
    "replace cache layer": replace_layer,
    "attribute": lambda model, cache: setattr(model.model.layers[0].self_attn, "scaling", 2.0),
    "rope buffer": lambda model, cache: model.model.rotary_emb.inv_freq.div_(4),
    "replace norm": lambda model, cache: setattr(model.model, "norm", nn.Identity().eval()),
    "replace head": lambda model, cache: setattr(model, "lm_head", nn.Sequential(model.lm_head, nn.Tanh()).eval()),
    "swap norm data": lambda model, cache: setattr(model.model.norm.weight, "data", torch.linspace(0, 2, 64)),
}


class Streamer:
    def __init__(self, callback):
        self.callback = callback

    def put(self, tokens):
        self.callback()

    def end(self):
        pass


def generate_with_callback(model, cache, trigger, callback):
    def process(input_ids, scores):
        callback()
        return scores

    def stop(input_ids, scores):
        callback()
        return torch.zeros(len(input_ids), dtype=torch.bool)

    options = {
        "processor": {"logits_processor": [process]},
        "criterion": {"stopping_criteria": [stop]},
        "streamer": {"streamer": Streamer(callback)},
    }
    if trigger == "hook":
        model.register_forward_hook(lambda *_: callback())
    return torch.stack(model.generate(INPUT_IDS, cache=cache, **options.get(trigger, {}), **OPTIONS).logits)


@pytest.mark.parametrize("trigger", ["processor", "criterion", "streamer", "hook"])
@pytest.mark.parametrize("name", EDITS)
def test_edit_between_tokens_takes_effect(build_pair, name, trigger):
    def generate(model):
        cache = DynamicCache(config=model.config)

        def edit():
            if cache.get_seq_length() == 11:
                EDITS[name](model, cache)

        return generate_with_callback(model, cache, trigger, edit)

    model, reference = build_pair()
    unedited = torch.stack(reference.generate(INPUT_IDS, **OPTIONS).logits)
    expected = generate(reference)
    assert compute_relative_error(expected, unedited) > 1e-3
    assert compute_relative_error(generate(model), expected) < 1e-4


@pytest.mark.parametrize(("model_type", "options"), [("llama", {}), ("mistral", {"sliding_window": 10})])
def test_cache_is_up_to_date_between_tokens(build_pair, model_type, options):
    def record(model):
        cache = DynamicCache(config=model.config)
        records = []
        generate_with_callback(
            model, cache, "processor", lambda: records.append((cache.get_seq_length(), cache.layers[1].keys))
        )
        return records

    actual, expected = map(record, build_pair(model_type, **options))
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-4)


def test_token_edited_by_a_criterion_is_the_next_input(build_pair):
    def stop(input_ids, scores):
        input_ids[:, -1] = 7
        return torch.zeros(len(input_ids), dtype=torch.bool)

    actual, expected = (model.generate(INPUT_IDS, stopping_criteria=[stop], **OPTIONS) for model in build_pair())
    assert compute_relative_error(torch.stack(actual.logits), torch.stack(expected.logits)) < 1e-4


def test_patched_builtin_processor_is_called(build_pair):
    model, _ = build_pair()
    only_token_5 = torch.full((2, model.config.vocab_size), -torch.inf).index_fill(1, torch.tensor(5), 0)
    with mock.patch.object(TopKLogitsWarper, "__call__", lambda self, input_ids, scores: only_token_5):
        sequences = model.generate(INPUT_IDS, **OPTIONS | {"do_sample": True, "top_k": 9}).sequences
    assert (sequences[:, 8:] == 5).all()


def test_stop_strings_keep_the_fast_path(build_pair):
    model, reference = build_pair()
    vocabulary = {f"w{index}": index for index in range(model.config.vocab_size)} | {"abcdef": model.config.vocab_size}
    backend = Tokenizer(models.WordLevel(vocabulary, unk_token="abcdef"))
    backend.decoder = decoders.Fuse()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend)
    options = OPTIONS | {"tokenizer": tokenizer, "stop_strings": ["w9w9w9"]}
    expected = torch.stack(model.generate(INPUT_IDS, **OPTIONS).logits)
    unfused = torch.stack(reference.generate(INPUT_IDS, **options).logits)
    actual = torch.stack(model.generate(INPUT_IDS, **options).logits)
    assert torch.equal(actual, expected)
    assert not torch.equal(actual, unfused)  # the two paths round differently
