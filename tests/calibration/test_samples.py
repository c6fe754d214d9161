"""Calibration data in each supported container and file format."""

import copy
import csv
import gzip
import itertools
import json
import random
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch

from hf_lowbit import LowBitConfig
from hf_lowbit.calibration import data_files
from hf_lowbit.calibration.samples import TextSamples, load_samples
from tests.support.outlier_models import mutate_bytes

pandas = pytest.importorskip("pandas")
pyarrow = pytest.importorskip("pyarrow")
datasets = pytest.importorskip("datasets")

TEXTS = ["Поезд ушёл, и всё; тихо.", 'She said "no",\nthen\tleft.', "今日は良い天気ですね。", "NA", "007"]
FRAME = pandas.DataFrame({"id": range(len(TEXTS) + 1), "text": [*TEXTS, None]})
MESSAGES = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello", "name": "bot"}]
WRITERS = {
    "a.jsonl": lambda path: FRAME.to_json(path, orient="records", lines=True),
    "lines.json.gz": lambda path: FRAME.to_json(path, orient="records", lines=True),
    "lines.txt": lambda path: FRAME.to_json(path, orient="records", lines=True),
    "records.JSON": lambda path: FRAME.to_json(path, orient="records", indent=2),
    "columns.json": FRAME.to_json,
    "strings.json": lambda path: path.write_text(json.dumps(TEXTS, ensure_ascii=False), "utf-16"),
    "a.csv": FRAME.to_csv,
    "excel.csv": lambda path: FRAME.to_csv(path, sep=";", encoding="utf-8-sig", lineterminator="\r\n"),
    "excel.txt": lambda path: FRAME.to_csv(path, sep="\t", encoding="utf-16", index=False),
    "title.csv": lambda path: path.write_text("Export,\n\n" + FRAME.to_csv(header=["ID", " Text "]), "utf-32"),
    "single.csv": lambda path: FRAME[["text"]].to_csv(path, sep="|", index=False),
    "a.tsv.bz2": lambda path: FRAME.to_csv(path, sep="\t"),
    "a.csv.xz": FRAME.to_csv,
    "a.csv.zip": FRAME.to_csv,
    "a.jsonl.zst": lambda path: path.write_bytes(pyarrow.compress(FRAME.to_json().encode(), "zstd", asbytes=True)),
    "a.parquet": FRAME.to_parquet,
    "a.feather": FRAME.to_feather,
}


def load_via_config(data):
    return load_samples(copy.deepcopy(LowBitConfig(calibration=data)).calibration)


@pytest.mark.parametrize("name", WRITERS)
def test_file_yields_its_text_column(name, tmp_path):
    path = tmp_path / name
    WRITERS[name](path)
    for data in (path, str(path), [path], [str(path)]):
        assert load_via_config(data) == TextSamples(texts=TEXTS)


def test_open_file_is_parsed_by_its_format(tmp_path):
    FRAME.to_csv(tmp_path / "a.csv")
    with open(tmp_path / "a.csv", encoding="utf-8") as file:
        assert load_via_config(file).texts == TEXTS


@pytest.mark.parametrize(
    "convert",
    [
        lambda frame: frame,
        lambda frame: frame.iloc[:, 1],
        lambda frame: frame.iloc[:, 1].convert_dtypes(),
        lambda frame: frame.iloc[:, 1].to_numpy(),
        lambda frame: frame.to_dict("records"),
        lambda frame: frame.to_dict("list"),
        pyarrow.table,
        lambda frame: pyarrow.table(frame)[1],
        datasets.Dataset.from_pandas,
        lambda frame: datasets.Dataset.from_pandas(frame)[:],
        lambda frame: datasets.Dataset.from_pandas(frame)[frame.columns[1]],
        lambda frame: datasets.Dataset.from_pandas(frame).to_iterable_dataset(),
        lambda frame: datasets.DatasetDict(train=datasets.Dataset.from_pandas(frame)),
    ],
)
def test_container_yields_its_texts_or_conversations(convert):
    assert load_via_config(convert(FRAME)) == TextSamples(texts=TEXTS)
    frame = pandas.DataFrame({"id": [0, 1], "messages": [MESSAGES, MESSAGES[:1]]})
    assert load_via_config(convert(frame)) == TextSamples(conversations=[MESSAGES, MESSAGES[:1]])


def test_messages_are_read_from_lists_and_files(tmp_path):
    frame = pandas.DataFrame({"messages": [MESSAGES]})
    frame.to_json(tmp_path / "a.jsonl", orient="records", lines=True)
    frame.to_parquet(tmp_path / "a.parquet")
    frame.map(json.dumps).to_csv(tmp_path / "a.csv")
    for data in (MESSAGES, {"messages": MESSAGES}, pandas.read_parquet(tmp_path / "a.parquet"), *tmp_path.iterdir()):
        assert load_via_config(data) == TextSamples(conversations=[MESSAGES])


def test_infinite_generator_is_truncated():
    assert len(load_via_config(itertools.repeat("a b")).texts) == 20_000


def test_model_inputs_are_not_read_as_text():
    for item in ({"text": torch.ones(2)}, {"input_ids": [1], "text": "a"}, {"x": np.ones(2), "mode": "a"}, [1, 2]):
        assert load_samples([item])[0] is item


@pytest.mark.parametrize(
    "path", ["absent.txt", "my absent file.csv", "data/absent", "absent.jsnol", r"C:\My Data\absent", "data/*.jsonl"]
)
def test_mistyped_path_raises(path):
    for data in (path, [path], [Path(path)], [__file__, path]):
        with pytest.raises(FileNotFoundError, match="is not a file"):
            load_via_config(data)


def test_texts_that_mention_paths_stay_texts():
    texts = ["and/or", "https://example.org/a.json", "The results are all stored in results.csv"]
    assert load_via_config(texts).texts == texts
    assert load_via_config([{"text": "notes.txt"}]).texts == ["notes.txt"]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (["A sentence.", "notes.txt"], "ambiguous: 'notes.txt'"),
        (["A sentence.", torch.ones(2)], "mixes texts with other data: item 1"),
        (FRAME.rename(columns={"text": "body"}), r"found \['id', 'body'\]"),
        ([{"text": "a"}, {"body": "b"}], "record 2: expected a 'text' or 'messages' column"),
        ([{"text": "a", "Text": "b"}], "ambiguous"),
        ([{"text": 3}], "found the int 3"),
        ([{"messages": [{"from": "human", "value": "Hi"}]}], "'role' and 'content'"),
        (datasets.DatasetDict(dict.fromkeys("ab", datasets.Dataset.from_pandas(FRAME))), r"splits \['a', 'b'\]"),
        (b"A sentence.", "must be texts"),
    ],
)
def test_ambiguous_data_raises(data, message):
    with pytest.raises(ValueError, match=message):
        load_via_config(data)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b'{"text": "a"}\n{"text": }', "invalid JSON.*line 2"),
        ("a.json", b"[" * 200_000, "invalid JSON"),
        ("a.json", b'["\\ud800"]', "surrogates"),
        ("a.csv", b"id,body\n1,a", "line 1 is 'id,body'"),
        ("a.csv", b"id,text\n1,a, b", "line 2: 3 fields for 2 columns"),
        ("a.csv", b'id,text\n1,"a\n2,b', "invalid CSV"),
        ("a.csv", b"text,text\na,b", "ambiguous"),
        ("a.parquet", b"text", "not a valid .parquet"),
        ("a.xlsx", b"PK", "not supported"),
        ("a.bin", b"abcdef\0", "NUL bytes"),
        ("a.gguf", b"GGUF", "not in a list"),
        ("a.txt.gz", gzip.compress(bytes(2000)), "more than 1000 bytes"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_malformed_file_raises_with_its_path(name, content, message, tmp_path, monkeypatch):
    monkeypatch.setattr(data_files, "MAX_DECOMPRESSED_BYTES", 1000)
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=f"{name}: .*{message}"):
        load_via_config([tmp_path / name])


def test_archive_with_several_files_raises(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("a.txt", "a")
        archive.writestr("b.txt", "b")
    with pytest.raises(ValueError, match="expected one file"):
        load_via_config(tmp_path / "a.zip")


def test_long_csv_field_is_read_and_the_global_limit_is_restored(tmp_path):
    limit = csv.field_size_limit()
    (tmp_path / "a.csv").write_text("id,text\n1," + "a" * 200_000)
    assert load_via_config(tmp_path / "a.csv").texts == ["a" * 200_000]
    assert csv.field_size_limit() == limit


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize("iteration_count", [100, pytest.param(2000, marks=pytest.mark.slow)])
def test_mutated_file_loads_or_raises(name, iteration_count, tmp_path):
    path = tmp_path / name
    WRITERS[name](path)
    content = path.read_bytes()
    rng = random.Random(iteration_count)
    for _ in range(iteration_count):
        path.write_bytes(mutate_bytes(content, rng))
        try:
            samples = load_samples(path)
        except ValueError as error:
            assert str(path) in str(error) or "is empty" in str(error)
        else:
            assert samples.texts and all(isinstance(text, str) and text.encode() for text in samples.texts)
