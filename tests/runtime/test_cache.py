"""The KV cache of an optimized model behaves as Transformers' own, and takes comparable memory."""

import copy
import pickle

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

from tests.support.weights import compute_relative_error

INPUT_IDS = torch.arange(3, 27).view(2, 12)
MODELS = [("llama", {}), ("mistral", {"sliding_window": 6})]


def copy_layers(cache):
    branch = copy.copy(cache)
    branch.layers = [copy.copy(layer) for layer in cache.layers]
    return branch


def share_tensors(cache):
    branch = copy.deepcopy(cache)
    for target, source in zip(branch.layers, cache.layers, strict=True):
        target.keys = source.keys
        target.values = source.values
    return branch


def reload_pickle(cache):
    return pickle.loads(pickle.dumps(cache))


def count_storage_bytes(cache):
    storages = [tensor.untyped_storage() for layer in cache.layers for tensor in (layer.keys, layer.values)]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


@pytest.mark.parametrize("copy_cache", [copy_layers, share_tensors, copy.deepcopy, reload_pickle])
@pytest.mark.parametrize(("model_type", "options"), MODELS)
def test_copies_of_a_cache_are_independent(build_pair, model_type, options, copy_cache):
    def compute_logits(model):
        prefix = model(INPUT_IDS[:, :8]).cache
        caches = [prefix, copy_cache(prefix), copy_cache(prefix)]
        for index, cache in enumerate(caches):
            model(INPUT_IDS[:, index : index + 2], cache=cache)
        return torch.stack([model(INPUT_IDS[:, :1], cache=cache).logits for cache in caches])

    assert compute_relative_error(*map(compute_logits, build_pair(model_type, **options))) < 1e-4


def test_keys_read_before_crop_keep_their_values(build_pair):
    model, _ = build_pair()
    cache = model(INPUT_IDS).cache
    keys = cache.layers[0].keys
    expected = keys.clone()
    cache.crop(-4)
    model(INPUT_IDS[:, :4], cache=cache)
    assert torch.equal(keys, expected)


def test_keys_read_before_a_later_token_do_not_alias_the_cache(build_pair):
    def compute_logits(model):
        cache = model(INPUT_IDS).cache
        keys = cache.layers[0].keys
        model(INPUT_IDS[:, :1], cache=cache)
        keys.zero_()
        return model(INPUT_IDS[:, :1], cache=cache).logits

    assert compute_relative_error(*map(compute_logits, build_pair())) < 1e-4


def test_cache_memory_is_proportional_to_its_length(build_pair):
    input_ids = torch.randint(3, 100, (32, 8))
    actual, expected = (model(input_ids).cache for model in build_pair())
    assert count_storage_bytes(actual) < 2 * count_storage_bytes(expected)
    assert count_storage_bytes(copy.deepcopy(actual)) == count_storage_bytes(expected)
    assert len(pickle.dumps(actual)) < 1.1 * len(pickle.dumps(expected))


def test_max_new_tokens_does_not_size_the_cache(build_pair):
    def generate_cache(model):
        def stop(input_ids, scores):
            return torch.full((len(input_ids),), input_ids.shape[1] == 20)

        options = {"max_new_tokens": 200, "min_new_tokens": 200, "return_dict_in_generate": True, "pad_token_id": 0}
        return model.generate(INPUT_IDS.repeat(8, 1), stopping_criteria=[stop], **options).cache

    actual, expected = map(generate_cache, build_pair())
    assert count_storage_bytes(actual) < 3 * count_storage_bytes(expected)


def measure_peak_bytes(function):
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        function()
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    return torch.tensor([event.nbytes() for event in sorted(events, key=lambda e: e.start_ns())]).cumsum(0).max()


@pytest.mark.parametrize("shape", [(8, 100), (1, 600)])
def test_use_cache_false_keeps_no_cache(build_pair, shape):
    model, reference = build_pair(num_hidden_layers=24, max_position_embeddings=600)
    input_ids = torch.randint(3, 100, shape)
    assert compute_relative_error(model(input_ids, use_cache=False)[0], reference(input_ids, use_cache=False)[0]) < 1e-3
    expected = measure_peak_bytes(lambda: reference.model(input_ids, use_cache=False))
    assert measure_peak_bytes(lambda: model.model(input_ids, use_cache=False)) < 1.5 * expected
