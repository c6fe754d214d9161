"""Pretrained checkpoints, quantized with the default config, on their own tasks."""

import pytest
import torch
from torch.nn import functional as F
from transformers import (
    AutoModel,
    AutoModelForImageClassification,
    AutoModelForMaskedLM,
    AutoModelForSeq2SeqLM,
    AutoModelForSpeechSeq2Seq,
    AutoProcessor,
    AutoTokenizer,
    pipeline,
)

from hf_lowbit.layers.quantized_tensor import QuantizedTensor
from tests.support.models import SMOLLM_REPO_ID
from tests.support.pretrained import SAMPLE_RATE, SPEECH_TRANSCRIPT, load_photograph, load_pretrained, load_speech


def build_pipeline(task, name, *auto, **components):
    model = load_pretrained(name, *auto)
    assert (
        sum(p.nbytes for p in model.parameters() if isinstance(p, QuantizedTensor))
        > 0.75 * model.get_memory_footprint()
    )
    return pipeline(task, model=model, **components or {"tokenizer": AutoTokenizer.from_pretrained(name)})


def test_smollm2_answers_question():
    chat = [{"role": "user", "content": "What is the capital of France?"}]
    (result,) = build_pipeline("text-generation", SMOLLM_REPO_ID)(chat, max_new_tokens=12, do_sample=False)
    assert "Paris" in result["generated_text"][-1]["content"]


def test_gpt2_continues_sequence():
    prompt = "Monday, Tuesday, Wednesday,"
    (result,) = build_pipeline("text-generation", "openai-community/gpt2")(prompt, max_new_tokens=3, do_sample=False)
    assert result["generated_text"] == f"{prompt} Thursday, Friday"


@pytest.mark.parametrize(
    ("prompt", "answer"),
    [
        ("Is this review positive or negative? Review: a dreadful film, and I hated every minute.", "negative"),
        ("Answer the question. Anna keeps her keys in the kitchen. Where does Anna keep her keys?", "kitchen"),
        ("Translate to German: The house is small.", "Haus"),
    ],
)
def test_flan_t5_follows_instructions(prompt, answer):
    name = "google/flan-t5-small"
    tokenizer = AutoTokenizer.from_pretrained(name)
    ids = load_pretrained(name, AutoModelForSeq2SeqLM).generate(
        **tokenizer(prompt, return_tensors="pt"), max_new_tokens=12
    )
    assert answer in tokenizer.decode(ids[0])


def test_bert_fills_masks():
    fill = build_pipeline("fill-mask", "google-bert/bert-base-uncased", AutoModelForMaskedLM)
    results = fill(["The capital of Italy is [MASK].", "She drank a [MASK] of coffee."], batch_size=2, top_k=1)
    assert [result[0]["token_str"] for result in results] == ["rome", "cup"]


@torch.no_grad()
def test_minilm_finds_paraphrases():
    name = "sentence-transformers/all-MiniLM-L6-v2"
    queries = ["A man is playing a guitar.", "How do I reset my password?", "The stock market fell sharply."]
    answers = ["Someone strums an instrument.", "I can't log in to my account.", "Share prices dropped today."]
    inputs = AutoTokenizer.from_pretrained(name)(queries + answers, padding=True, return_tensors="pt")
    actual, expected = (
        F.normalize((model(**inputs).last_hidden_state * inputs.attention_mask[..., None]).sum(1))
        for model in (load_pretrained(name, AutoModel), AutoModel.from_pretrained(name))
    )
    assert (actual[:3] @ actual[3:].T).argmax(1).tolist() == [0, 1, 2]
    assert (actual * expected).sum(1).min() > 0.97


def test_vit_classifies_photographs():
    name = "google/vit-base-patch16-224"
    processor = AutoProcessor.from_pretrained(name)
    classify = build_pipeline("image-classification", name, AutoModelForImageClassification, image_processor=processor)
    palace, portrait = classify([load_photograph("summer_palace"), load_photograph("grace_hopper")], top_k=1)
    assert palace[0]["label"] == "palace"
    assert portrait[0]["label"] == "military uniform"


def test_whisper_transcribes_speech():
    name = "openai/whisper-tiny"
    processor = AutoProcessor.from_pretrained(name)
    inputs = processor(load_speech(), sampling_rate=SAMPLE_RATE, return_tensors="pt")
    ids = load_pretrained(name, AutoModelForSpeechSeq2Seq).generate(**inputs, language="en", max_new_tokens=24)
    transcript = processor.decode(ids[0], skip_special_tokens=True)
    assert transcript.replace(",", "").strip() == SPEECH_TRANSCRIPT.replace(",", "")
