"""The model card that a save writes."""

import hashlib
import os
import re
from collections import Counter
from collections.abc import Iterable
from typing import Any

from huggingface_hub import ModelCard, ModelCardData

from hf_lowbit.reporting import report

CARD_NAME = "README.md"
_REPO_ID = re.compile(r"[\w.-]{1,96}/[\w.-]{1,96}", re.ASCII)


def make_card(model: Any) -> bytes:
    return _append_checksum(build_model_card(model))


def is_user_edited_card(content: bytes) -> bool:
    """Whether a person wrote or edited the card. Only a generated card with a valid checksum may be replaced."""
    comment_length = len(_make_checksum_comment(b""))
    return content[-comment_length:] != _make_checksum_comment(content[:-comment_length])


def merge_cards(local_card: bytes, remote_card: bytes | None, tags: Iterable[str]) -> bytes:
    """Return the card to push, with `tags` added. A user-edited `remote_card` takes precedence over `local_card`."""
    if remote_card is None:
        return _add_tags(local_card, list(tags))
    if is_user_edited_card(remote_card):
        return _add_tags(remote_card, list(tags))
    return _add_tags(local_card, [*_get_tags(ModelCard(remote_card.decode())), *tags])


def _get_tags(card: ModelCard) -> list[str]:
    return list(card.data.get("tags") or ())


def _add_tags(content: bytes, tags: list[str]) -> bytes:
    if not tags:
        return content
    is_generated = not is_user_edited_card(content)
    card = ModelCard((content[: -len(_make_checksum_comment(b""))] if is_generated else content).decode("utf-8-sig"))
    if set(tags) <= set(_get_tags(card)):
        return content
    card.data["tags"] = list(dict.fromkeys([*_get_tags(card), *tags]))
    return _append_checksum(card) if is_generated else str(card).encode()


def _append_checksum(card: ModelCard) -> bytes:
    text = str(card).encode()
    return text + _make_checksum_comment(text)


def _make_checksum_comment(text: bytes) -> bytes:
    digest = hashlib.sha256(text).hexdigest()[:16]
    return f"\n<!-- Each save rewrites this card, until someone edits it. {digest} -->\n".encode()


def build_model_card(model: Any) -> ModelCard:
    """Describe how `model` was quantized and how to load it."""
    source = str(model.config.name_or_path)
    base_model = (
        source if _REPO_ID.fullmatch(source) and not os.path.exists(source) else None
    )  # a local path is private
    card_data = ModelCardData(
        library_name="transformers",
        tags=["hf-lowbit", *(model.model_tags or ())],
        base_model=base_model,
        base_model_relation=base_model and "quantized",
    )
    summary = report(model)
    class_name = type(model).__name__
    counts = Counter((row.qtype, row.note) for row in summary.layers if row.qtype is not None)
    table = "\n".join(
        f"| {_format_code(qtype)} | {count} | {_format_code(note)} |" for (qtype, note), count in counts.most_common()
    )
    is_builtin = type(model).__module__.startswith("transformers.")
    loader_class = class_name if is_builtin else model._auto_class or "AutoModel"
    options = "" if is_builtin else ", trust_remote_code=True"
    return ModelCard(f"""---
{card_data.to_yaml()}
---

# {base_model or class_name}, quantized with hf-lowbit

It takes {summary.total_bytes / 2**20:,.1f} MiB, at {summary.bits_per_weight:.2f} bits per quantized weight. It was \
made with {_format_code(repr(model.hf_quantizer.quantization_config))}.

| Qtype | Weights | Quantization method |
|---|---|---|
{table}

## Loading

Install hf-lowbit, and import it before loading.

```python
import hf_lowbit
from transformers import {loader_class}

model = {loader_class}.from_pretrained(path_or_repo_id{options})
```
""")


def _format_code(text: str) -> str:
    """Format untrusted `text` as inline code that cannot inject Markdown."""
    sanitized = "".join(char if char.isprintable() and char not in "`|" else " " for char in text).strip()
    return f"`{sanitized}`" if sanitized else ""
