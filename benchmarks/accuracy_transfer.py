"""Compare calibration with round-to-nearest for each model type, on inputs unlike the calibration data.

python -m benchmarks.accuracy_transfer wikitext-2-test.txt --speech *.wav [--models gpt2 ...]

The photographs are the samples of scikit-learn and Matplotlib. Speech files must be 16-bit mono at 16 kHz.
"""
# ruff: noqa: RUF001

import argparse
import inspect
import textwrap
import wave
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from hf_lowbit.evaluation import compare_predictions, tokenize_windows

from .accuracy import parse_setting
from .accuracy_embeddings import MINILM_MODEL_ID

MODELS = {  # model id: (auto class, maximum sequence length or 0 if the input is not text)
    "HuggingFaceTB/SmolLM2-135M-Instruct": (transformers.AutoModelForCausalLM, 2048),
    "openai-community/gpt2": (transformers.AutoModelForCausalLM, 1024),
    "google/flan-t5-small": (transformers.AutoModelForSeq2SeqLM, 512),
    "google-bert/bert-base-uncased": (transformers.AutoModelForMaskedLM, 512),
    MINILM_MODEL_ID: (transformers.AutoModel, 512),
    "google/vit-base-patch16-224": (transformers.AutoModelForImageClassification, 0),
    "openai/whisper-tiny": (transformers.AutoModelForSpeechSeq2Seq, 0),
}
MULTILINGUAL_TEXTS = {  # model-written
    "German": "Als der Zug am frühen Morgen den Bahnhof verließ, lag über den Feldern noch dichter Nebel. Die meisten "
    "Reisenden schliefen oder lasen Zeitung, nur ein kleines Mädchen zählte laut die Brücken. Ihr Großvater hatte "
    "vierzig Jahre lang bei der Eisenbahn gearbeitet und kannte jede Weiche der Strecke. Er erklärte ihr, warum die "
    "Schienen im Sommer länger werden und weshalb man früher an jeder dritten Station Wasser nachfüllen musste. Gegen "
    "Mittag erreichten sie die Küste, wo der Wind so stark wehte, dass die Fähre nicht ablegen konnte.",
    "Russian": "Зимой в нашем городе темнеет рано, и после работы люди спешат домой. Старая библиотека на берегу "
    "реки остаётся открытой до девяти часов. Туда приходят студенты, которые готовятся к экзаменам, и пенсионеры, "
    "которым хочется поговорить. В прошлом году здание отремонтировали, а на втором этаже открыли небольшой музей. "
    "Теперь там можно увидеть карты, письма и фотографии первых жителей.",
    "Chinese": "每年春天，村里的人都会上山采茶。天还没有亮，他们就背着竹篮出发了。新鲜的茶叶必须在当天炒好，"
    "否则味道就会变苦。老人们说，最好的茶长在有雾的地方，因为那里的阳光比较柔和。近几年，越来越多的年轻人从城市回到家乡，"
    "在网上出售自己种的茶叶。他们还修了一条新路，让游客可以开车到山顶看日出。",
}
LabelledInputs = Iterator[tuple[str, list[dict[str, Any]]]]


def make_text_inputs(model_id: str, model: Any, english_text: str, max_length: int) -> LabelledInputs:
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_id)
    token_windows = {
        "English": tokenize_windows(tokenizer, english_text, 2, 254),
        "code": tokenize_windows(tokenizer, inspect.getsource(textwrap), 2, 254),
        "long": tokenize_windows(tokenizer, english_text, 1, max_length - 2),
        **{language: tokenize_windows(tokenizer, text, 1, 254) for language, text in MULTILINGUAL_TEXTS.items()},
    }
    for label, sequences in token_windows.items():
        batches = []
        for token_ids in sequences.tolist():
            if model.config.is_encoder_decoder:  # the first half is the encoder input, the second the decoder input
                encoder_ids = torch.tensor([[*token_ids[: len(token_ids) // 2], tokenizer.eos_token_id]])
                decoder_ids = torch.tensor([[0, *token_ids[len(token_ids) // 2 :]]])
                batches.append({"input_ids": encoder_ids, "decoder_input_ids": decoder_ids})
            elif model.can_generate():
                batches.append({"input_ids": torch.tensor([token_ids])})
            else:
                tokens = torch.tensor([[tokenizer.cls_token_id, *token_ids, tokenizer.sep_token_id]])
                if model.get_output_embeddings() is not None:
                    tokens[0, 3:-1:7] = tokenizer.mask_token_id
                batches.append({"input_ids": tokens, "output_hidden_states": True})
        yield label, batches


def make_image_inputs(model_id: str) -> LabelledInputs:
    from matplotlib import cbook, image
    from sklearn.datasets import load_sample_images

    portrait = image.imread(cbook.get_sample_data("grace_hopper.jpg", asfileobj=False))
    photos = [*load_sample_images().images, portrait]
    processor = transformers.ViTImageProcessorPil.from_pretrained(model_id)
    yield "photographs", [dict(processor(photo, return_tensors="pt")) for photo in photos]


def make_speech_inputs(model_id: str, model: Any, paths: list[Path]) -> LabelledInputs:
    """Yield inputs whose `decoder_input_ids` are the transcript of the float `model`."""
    extractor = transformers.AutoFeatureExtractor.from_pretrained(model_id)
    batches = []
    for path in paths:
        with wave.open(str(path)) as file:
            waveform = np.frombuffer(file.readframes(file.getnframes()), "<i2") / 32768
            features = extractor(waveform, sampling_rate=file.getframerate(), return_tensors="pt").input_features
        transcript_ids = model.generate(features, language="en", return_dict_in_generate=True).sequences
        batches.append({"input_features": features, "decoder_input_ids": transcript_ids[:, :-1]})
    if batches:
        yield "speech", batches


def compute_kl_divergence(expected: list[Any], actual: list[Any]) -> float:
    expected_logits = torch.cat([output.logits.flatten(0, -2) for output in expected])
    actual_logits = torch.cat([output.logits.flatten(0, -2) for output in actual])
    return compare_predictions(
        [expected_logits], [actual_logits], torch.zeros(1, len(expected_logits), dtype=torch.long)
    ).kl


def compute_cosine_distance(expected: list[Any], actual: list[Any]) -> float:
    """Return the mean cosine distance between the last hidden states of `expected` and `actual`, per token."""
    states = (torch.cat([output.hidden_states[-1][0] for output in outputs]) for outputs in (expected, actual))
    return 1 - torch.cosine_similarity(*states).mean().item()


# (model output key, printed name, function)
METRICS = (("logits", "KL", compute_kl_divergence), ("hidden_states", "cosine distance", compute_cosine_distance))


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path)
    parser.add_argument("--speech", nargs="+", type=Path, default=[])
    parser.add_argument("--models", nargs="+", default=[""], help="substrings of the model ids")
    parser.add_argument("--settings", nargs="+", default=["sym_int4,balance=False", "sym_int4"])
    arguments = parser.parse_args()

    print(f"| Model | Input | Metric | {' | '.join(arguments.settings)} |")
    print("|" + "---|" * (3 + len(arguments.settings)))
    for model_id, (auto_class, max_length) in MODELS.items():
        if not any(substring in model_id for substring in arguments.models):
            continue
        float_model = auto_class.from_pretrained(model_id, dtype=torch.float32)
        quantized_models = [
            auto_class.from_pretrained(model_id, **parse_setting(setting)) for setting in arguments.settings
        ]
        if max_length:
            labelled_inputs = make_text_inputs(
                model_id, float_model, arguments.text.read_text(encoding="utf-8-sig"), max_length
            )
        else:
            labelled_inputs = (
                make_speech_inputs(model_id, float_model, arguments.speech)
                if float_model.can_generate()
                else make_image_inputs(model_id)
            )
        for label, batches in labelled_inputs:
            expected, *actual_outputs = (
                [model(**batch) for batch in batches] for model in (float_model, *quantized_models)
            )
            for key, metric_name, compute_metric in METRICS:
                if key in expected[0]:
                    errors = " | ".join(f"{compute_metric(expected, actual):.3g}" for actual in actual_outputs)
                    short_name = model_id.split("/")[1]
                    print(f"| {short_name} | {label} | {metric_name} | {errors} |", flush=True)


if __name__ == "__main__":
    main()
