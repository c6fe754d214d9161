"""KL divergence, top-1 agreement and perplexity."""

from types import SimpleNamespace

import pytest
import torch
from torch.distributions import Categorical, kl_divergence

from hf_lowbit.evaluation import compare_predictions, predict_logits, tokenize_windows
from tests.support.models import build_tiny_model


def tokenize_characters(text, **tokenizer_options):
    return SimpleNamespace(input_ids=[ord(character) for character in text])


def test_metrics_match_torch_and_transformers():
    reference_model = build_tiny_model(initializer_range=0.2)
    model = build_tiny_model(initializer_range=0.17)
    input_ids = torch.randint(160, (3, 70))
    actual = compare_predictions(
        predict_logits(reference_model, input_ids), predict_logits(model, input_ids), input_ids
    )
    reference_output = reference_model(input_ids, labels=input_ids)
    output = model(input_ids, labels=input_ids)
    kl = kl_divergence(Categorical(logits=reference_output.logits), Categorical(logits=output.logits))
    agreement = (reference_output.logits.argmax(-1) == output.logits.argmax(-1)).float()
    expected = [kl.mean(), agreement.mean(), output.loss.exp(), reference_output.loss.exp()]
    assert actual == pytest.approx([metric.item() for metric in expected], rel=1e-4)
    assert actual.kl > 0.01


def test_stepwise_logits_match_a_single_forward_pass():
    model = build_tiny_model()
    input_ids = torch.randint(160, (2, 9))
    torch.testing.assert_close(
        list(predict_logits(model, input_ids, stepwise=True)), list(predict_logits(model, input_ids))
    )


def test_kl_ignores_zero_probability_tokens_and_propagates_nan():
    logits = torch.tensor([[[0, 1, -torch.inf]] * 2])
    input_ids = torch.tensor([[0, 1]])
    assert compare_predictions(logits, logits, input_ids).kl == 0
    assert torch.tensor(compare_predictions(logits, logits * torch.nan, input_ids).kl).isnan()


def test_windows_cover_the_start_of_the_text():
    token_ids = tokenize_windows(tokenize_characters, "abcdefg", window_count=2, window_length=3)
    assert token_ids.tolist() == [[97, 98, 99], [100, 101, 102]]
    assert tokenize_windows(tokenize_characters, "abcde", window_count=8, window_length=2).shape == (2, 2)
    assert tokenize_windows(tokenize_characters, "abc").shape == (1, 3)
    with pytest.raises(ValueError, match="too short"):
        tokenize_windows(tokenize_characters, "a")
