"""Measure the cosine similarity and nearest-neighbour recall of a quantized sentence-embedding model.

python -m benchmarks.accuracy_embeddings wikitext-2-test.txt [SETTING ...]
"""

import argparse
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModel, AutoTokenizer

from hf_lowbit import report

from .accuracy import parse_setting

MINILM_MODEL_ID = "sentence-transformers/all-MiniLM-L6-v2"
DEFAULT_SETTINGS = ["sym_int4,balance=False", "sym_int4", "sym_int5", "q5_k", "sym_int6", "sym_int8"]
DEFAULT_SETTINGS += [f"bits={bits}" for bits in (5, 5.5, 6)]
SENTENCE_COUNT = 1000


@torch.no_grad()
def embed_texts(model: Any, tokenizer: Any, texts: list[str]) -> Tensor:
    """Return the mean-pooled, L2-normalized embedding of each of `texts`."""
    pooled_batches = []
    for start in range(0, len(texts), 32):
        batch = tokenizer(texts[start : start + 32], padding=True, truncation=True, return_tensors="pt")
        pooled_batches.append((model(**batch).last_hidden_state * batch.attention_mask[..., None]).sum(1))
    return torch.nn.functional.normalize(torch.cat(pooled_batches))


def find_neighbours(embeddings: Tensor) -> Tensor:
    return (embeddings @ embeddings.T).fill_diagonal_(-2).topk(10).indices


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path)
    parser.add_argument("settings", nargs="*", default=DEFAULT_SETTINGS)
    parser.add_argument("--model", default=MINILM_MODEL_ID)
    arguments = parser.parse_args()

    sentences = arguments.text.read_text(encoding="utf-8-sig").replace("\n", " . ").split(" . ")
    unique_sentences = list(dict.fromkeys(sentence for sentence in sentences if 8 <= len(sentence.split()) <= 40))
    texts = sorted(unique_sentences[:SENTENCE_COUNT], key=len)
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    expected = embed_texts(AutoModel.from_pretrained(arguments.model, dtype=torch.float32), tokenizer, texts)
    print("| Setting | Bits per weight | MiB | Cosine | Recall@10 |\n|---|---|---|---|---|")
    for setting in arguments.settings:
        model = AutoModel.from_pretrained(arguments.model, **parse_setting(setting))
        actual = embed_texts(model, tokenizer, texts)
        model_report = report(model)
        recall = (find_neighbours(expected)[:, :, None] == find_neighbours(actual)[:, None]).any(2).float().mean()
        cosine = (expected * actual).sum(1).mean()
        size_cells = f"{model_report.bits_per_weight:.2f} | {model_report.total_bytes / 2**20:.1f}"
        print(f"| `{setting}` | {size_cells} | {cosine:.4f} | {recall:.3f} |", flush=True)


if __name__ == "__main__":
    main()
