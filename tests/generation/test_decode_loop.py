"""The decode loop against Transformers' own, over the same kernels. The results must be bitwise equal."""

import copy
from contextlib import nullcontext
from functools import partial
from unittest import mock

import pytest
import torch
from transformers import DynamicCache, TopKLogitsWarper, TopPLogitsWarper

from hf_lowbit.generation import decode_loop
from hf_lowbit.generation.sampling import optimize_processor, select_tokens
from hf_lowbit.generation.token_stream import TokenStream
from tests.support.models import load_quantized, save_tiny_model
from tests.support.runtime import use_transformers_loop

IDS = torch.tensor([[0, 0, 9, 33, 71], [5, 17, 42, 8, 120]])
PADDED = {"input_ids": IDS, "attention_mask": (IDS > 0).long()}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    directory = save_tiny_model(tmp_path_factory.mktemp("loop"), "mistral", initializer_range=0.1, sliding_window=12)
    return load_quantized(directory, dtype=torch.bfloat16)


@pytest.fixture(autouse=True)
def stable_sort(monkeypatch):
    """Transformers' top-p does not say which of several equal scores it drops."""
    monkeypatch.setattr(torch, "sort", partial(torch.sort, stable=True))


class Collector:
    def __init__(self):
        self.items = []

    def put(self, tokens):
        self.items.append(tokens.tolist())

    def end(self):
        self.items.append("end")


def compare_loops(model, make_options, streamed=True):
    results = []
    for select_loop in (nullcontext, use_transformers_loop):
        torch.manual_seed(3)
        streamer = Collector()
        options = {"max_new_tokens": 20, "output_scores": True, "output_logits": True, **make_options()}
        with (
            select_loop(),
            mock.patch.object(decode_loop, "_MAX_STREAM_LENGTH", 7),
            mock.patch.object(
                TokenStream, "compute_logits", autospec=True, side_effect=TokenStream.compute_logits
            ) as step,
        ):
            out = model.generate(**options, streamer=streamer, return_dict_in_generate=True)
        assert step.called == (streamed and not results)
        cache = next(value for value in out.values() if isinstance(value, DynamicCache))
        results.append((out.sequences, out.scores, out.logits, cache.get_seq_length(), cache.layers[1].values))
        results.append((streamer.items, torch.get_rng_state().tolist()))
    torch.testing.assert_close(results[0], results[2], rtol=0, atol=0)
    assert results[1] == results[3]
    return results[0][0]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"min_new_tokens": 8, "eos_token_id": list(range(20, 160))},
        {"eos_token_id": list(range(2, 30))},
        {"do_sample": True, "temperature": 0.8, "top_k": 20, "top_p": 0.9},
        {"do_sample": True, "top_k": 0, "top_p": 0.5, "min_p": 0.05, "num_return_sequences": 2},
        {"repetition_penalty": 1.3, "no_repeat_ngram_size": 2},
        {"stopping_criteria": [lambda ids, scores: ids[:, -1] % 7 == 0]},
        {"prefill_chunk_size": 2},
    ],
)
def test_options(model, options):
    compare_loops(model, lambda: PADDED | options)


def test_other_inputs(model):
    compare_loops(model, lambda: {"input_ids": IDS[1:]})
    compare_loops(model, lambda: {"inputs_embeds": model.get_input_embeddings()(IDS[1:])})
    compare_loops(model, lambda: {"input_ids": IDS[1:], "guidance_scale": 2.0})  # its processor calls the model

    def continued():
        cache = DynamicCache(config=model.config)
        ids = model.generate(IDS[1:], max_new_tokens=1, cache=cache)
        return {"input_ids": torch.cat([ids, IDS[1:]], 1), "cache": cache}

    compare_loops(model, continued)


def test_hook_registered_between_tokens_is_called(model):
    model = copy.deepcopy(model)
    handles = []

    def steer(ids, scores):
        if ids.shape[1] == 9:
            handles.append(model.lm_head.register_forward_hook(lambda module, x, y: y.flip(-1)))
        if ids.shape[1] == 14:
            handles.pop().remove()
        return scores

    steered = compare_loops(model, lambda: PADDED | {"logits_processor": [steer], "min_new_tokens": 20})
    assert not torch.equal(steered, compare_loops(model, lambda: PADDED | {"min_new_tokens": 20}))


def test_a_padding_token_outside_the_vocabulary_is_an_error(model):
    first = model.generate(**PADDED, max_new_tokens=3)[0, -1].item()
    with pytest.raises(IndexError, match="out of range"):
        model.generate(**PADDED, max_new_tokens=9, eos_token_id=first, pad_token_id=999)


@pytest.mark.parametrize(
    "processor", [TopKLogitsWarper(40), TopKLogitsWarper(9000), *map(TopPLogitsWarper, (0, 0.3, 0.97))]
)
def test_optimized_processors_break_ties_identically(processor):
    scores = (torch.randn(6, 3000) * torch.logspace(-1, 1, 6)[:, None]).bfloat16().float()
    scores[1, 50:] = -torch.inf
    assert torch.equal(optimize_processor(processor)(IDS, scores.clone()), processor(IDS, scores))


def test_a_seed_draws_what_multinomial_draws():
    scores = torch.randn(200, 3001) * torch.logspace(-1, 2, 200)[:, None]
    scores[::2, 50:] = -torch.inf
    with torch.random.fork_rng():
        expected = torch.multinomial(scores.softmax(-1), 1).view(-1).tolist()
        following = torch.rand(1)
    assert select_tokens(scores, True) == expected
    assert torch.rand(1) == following


@pytest.mark.parametrize("row", [[0.0, torch.nan], [0.0, torch.inf], [-torch.inf, -torch.inf]])
def test_scores_that_give_no_distribution_are_an_error(row):
    with pytest.raises(RuntimeError, match="Cannot sample"):
        select_tokens(torch.tensor([[0.0, 1.0], row]), True)
