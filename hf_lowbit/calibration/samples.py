"""Classify the value of `calibration=` as texts and conversations, or as model inputs."""

import json
import math
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from hf_lowbit.config import MAX_STREAMED_SAMPLES

from .data_files import KNOWN_SUFFIXES, find_text_columns, read_records, require_text_columns, resolve_file
from .imatrix import is_imatrix

Conversation = list[dict[str, Any]]  # chat messages, each with a "role"

_PATH_PREFIX = re.compile(r"(~|\.{0,2}|[A-Za-z]:)[/\\][\w.\\]")
_PATH_SYNTAX = re.compile(r"[\w.*~:-]*([/\\][\w.*-]*)+|[\w.*-]+\.[A-Za-z]\w{0,7}", re.ASCII)


@dataclass
class TextSamples:
    """The non-empty texts and conversations of the calibration data."""

    texts: list[str] = field(default_factory=list)
    conversations: list[Conversation] = field(default_factory=list)

    def add_records(self, records: list[Any]) -> None:
        """Add texts, conversations, rows or lists of those. A list of messages is one conversation."""
        if records and all(map(_is_message, records)):
            self._add_messages(records)
            return
        for index, record in enumerate(records):
            try:
                self._add_record(record)
            except ValueError as error:
                if len(records) == 1:
                    raise
                raise ValueError(f"record {index + 1}: {error}") from error

    def add_file(self, path: Path) -> None:
        try:
            if is_imatrix(path):
                raise ValueError("pass an importance matrix as calibration=path, not in a list")
            self.add_records(read_records(path))
        except (ValueError, RecursionError) as error:
            raise ValueError(f"Cannot read the calibration file {path}: {error}") from error

    def _add_record(self, record: Any) -> None:
        if isinstance(record, list | np.ndarray):
            self.add_records(list(record))
        elif not isinstance(record, Mapping):
            self._add_text(record)
        elif columns := [column for column in require_text_columns(record) if not _is_missing(record[column])]:
            value = record[columns[0]]
            if isinstance(value, Mapping) and all(str(key).isdigit() for key in value):  # DataFrame.to_json's default
                value = list(value.values())
            if columns[0].strip().lower() == "messages":
                self._add_messages(value)
            else:
                for text in value if isinstance(value, list | tuple | np.ndarray) else [value]:
                    self._add_text(text)

    def _add_text(self, text: Any) -> None:
        """Add `text` without its byte order mark, blank lines and trailing whitespace."""
        if _is_missing(text):
            return
        if not isinstance(text, str):
            raise ValueError(f"expected a text, but found the {type(text).__name__} {text!r:.100}")
        text.encode()  # raises for a lone surrogate, which tokenizers reject
        if text := "\n".join(filter(None, map(str.rstrip, text.removeprefix("\ufeff").splitlines()))):
            self.texts.append(text)

    def _add_messages(self, messages: Any) -> None:
        """Add one conversation, or a column of conversations."""
        if isinstance(messages, str):  # a CSV field
            try:
                messages = json.loads(messages)
            except json.JSONDecodeError as error:
                raise ValueError(f"'messages' is a string that is not JSON: {messages!r:.100}") from error
        is_sequence = isinstance(messages, list | tuple | np.ndarray)
        if is_sequence and all(isinstance(item, list | np.ndarray) or _is_missing(item) for item in messages):
            for conversation in messages:
                if not _is_missing(conversation):
                    self._add_messages(conversation)
        elif is_sequence and all(map(_is_message, messages)):
            # Arrow fills absent fields with None, and chat templates test which fields are present.
            self.conversations.append(
                [
                    {key: value for key, value in message.items() if value is not None or key == "content"}
                    for message in messages
                ]
            )
        else:
            raise ValueError(f"'messages' must be a list of dicts with 'role' and 'content', not {messages!r:.200}")


def _is_missing(value: Any) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value)) or (isinstance(value, str) and not value)


def _is_message(value: Any) -> bool:
    return isinstance(value, Mapping) and "role" in value and ("content" in value or "tool_calls" in value)


def _is_numeric_array(value: Any) -> bool:
    return isinstance(value, Tensor) or (isinstance(value, np.ndarray) and value.dtype.kind in "biufc")


def _iterate_leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, Mapping | list | tuple | np.ndarray) and not _is_numeric_array(value):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _iterate_leaves(item)
    else:
        yield value


def _is_model_input(item: Any) -> bool:
    if isinstance(item, str | os.PathLike) or _is_missing(item):
        return False
    if isinstance(item, Mapping):
        if "input_ids" in item:
            return True
        if columns := find_text_columns(item):
            return _is_numeric_array(item[columns[0]])  # OpenCLIP's `text` argument is a tensor
    elif not isinstance(item, list | np.ndarray):
        return True
    leaves = list(_iterate_leaves(item))
    return any(map(_is_numeric_array, leaves)) or not any(isinstance(leaf, str) or _is_missing(leaf) for leaf in leaves)


def _is_file_name(text: str) -> bool:
    """Whether `text` is an existing file's path, or a short string that ends in a data file's suffix."""
    if len(text) > 4096 or "\n" in text or "://" in text:
        return False
    is_short = len(text.split()) <= 4 or bool(_PATH_PREFIX.match(text))
    if is_short and text.strip().lower().endswith(KNOWN_SUFFIXES):
        return True
    return any(character in text for character in "./\\") and os.path.isfile(os.path.expanduser(text))


def _may_be_path(text: str) -> bool:
    if len(text) > 4096 or "\n" in text:
        return False
    return bool(_is_file_name(text) or _PATH_PREFIX.match(text) or _PATH_SYNTAX.fullmatch(text) or os.path.exists(text))


def _convert_path_strings(items: list[Any]) -> list[Any]:
    """Convert the strings in `items` to paths if all resemble paths. Raise ValueError for paths among texts."""
    strings = [item for item in items if isinstance(item, str) and item]
    if all(map(_may_be_path, strings)):
        return [resolve_file(item) if isinstance(item, str) and item else item for item in items]
    if file_name := next(filter(_is_file_name, strings), None):
        raise ValueError(
            f"calibration is ambiguous: {file_name!r} resembles a path, but other items are texts or mistyped paths. "
            "Give files as pathlib.Path objects, or texts as rows: {'text': ...}."
        )
    return items


def _get_column_names(data: Any) -> list[Any] | None:
    """Return the columns of a `datasets`, Arrow, pandas or Polars table, or None for any other object."""
    columns = getattr(data, "column_names", getattr(data, "columns", None))
    return None if columns is None or isinstance(data, Mapping) else list(columns)


def _list_items(data: Any) -> list[Any]:
    """Return the rows of a table or of a data set's only split, or the items of an iterable."""
    if isinstance(data, Mapping) and data and all(hasattr(split, "column_names") for split in data.values()):
        if len(data) > 1:
            raise ValueError(f"calibration is ambiguous: it has the splits {list(data)}. Pass one of them.")
        data = next(iter(data.values()))
    if isinstance(data, str | os.PathLike):
        return [resolve_file(data)]
    if isinstance(data, Tensor | Mapping):
        return [data]
    columns = _get_column_names(data) or []
    text_columns = [] if "input_ids" in columns else find_text_columns(columns)
    if text_columns and hasattr(data, "select_columns"):  # `datasets` would decode the images of other columns
        data = data.select_columns(text_columns)
    elif hasattr(data, "to_pylist"):
        return data.to_pylist()
    elif hasattr(data, "to_dicts"):
        return data.to_dicts()
    elif hasattr(data, "itertuples"):
        return data.to_dict("records")
    return list(data if hasattr(data, "__len__") else islice(data, MAX_STREAMED_SAMPLES))


def load_samples(data: Any) -> TextSamples | list[Any]:
    """Return the texts and conversations in `data`, or a list of model inputs with one item for each call."""
    items = _list_items(data)
    is_model_input = list(map(_is_model_input, items))
    if items and all(is_model_input):
        return items
    if any(is_model_input):
        index = is_model_input.index(True)
        raise ValueError(f"calibration mixes texts with other data: item {index} is {items[index]!r:.100}")
    items = _convert_path_strings(items)
    samples = TextSamples()
    try:
        samples.add_records([item for item in items if not isinstance(item, os.PathLike)])
    except ValueError as error:
        raise ValueError(f"Cannot read the calibration data: {error}") from error
    for item in items:
        if isinstance(item, os.PathLike):
            samples.add_file(resolve_file(item))
    if not samples.texts and not samples.conversations:
        raise ValueError("the calibration data is empty")
    return samples
