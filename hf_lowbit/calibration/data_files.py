"""Read the records of a calibration file: text, JSON, JSON Lines, CSV, TSV, Parquet or Arrow, compressed or not."""

import csv
import importlib
import io
import json
import os
import re
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

TEXT_COLUMNS = ("text", "messages")  # in order of precedence
MAX_DECOMPRESSED_BYTES = 1 << 30
MAX_HEADER_OFFSET = 20  # lines that may precede a CSV header, such as a title

_COMPRESSION_MODULES = {".gz": "gzip", ".bz2": "bz2", ".xz": "lzma", ".zst": "compression.zstd"}
_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_CSV_SUFFIXES = (".csv", ".tsv")
_PARQUET_SUFFIXES = (".parquet", ".pq")
_ARROW_SUFFIXES = (".arrow", ".feather")
_UNSUPPORTED_SUFFIXES = (".xlsx", ".xls", ".ods", ".docx", ".rtf", ".pdf", ".tar", ".tgz", ".pkl", ".pt", ".npy")
KNOWN_SUFFIXES = (
    *(".txt", ".md", ".raw", ".gguf", ".dat", ".imatrix", ".zip"),
    *_COMPRESSION_MODULES,
    *_JSON_SUFFIXES,
    *_CSV_SUFFIXES,
    *_PARQUET_SUFFIXES,
    *_ARROW_SUFFIXES,
    *_UNSUPPORTED_SUFFIXES,
)

_JSON_VALUE_START = re.compile(r"[^ \t\r\n]")
_JSON_RECORD_START = re.compile(r'\s*\[?\s*\{[^{]*?"(text|messages)"\s*:')
_CSV_HEADER = re.compile(r'(?=[^\r\n]*\b(text|messages)\b)[\w"]*([,;\t][\w"]+)+[\r\n]', re.IGNORECASE)


def resolve_file(path: str | os.PathLike[str]) -> Path:
    """Expand `~` in `path`. Raise FileNotFoundError unless it is a file."""
    expanded_path = os.path.expanduser(path)
    if not os.path.isfile(expanded_path):
        raise FileNotFoundError(
            f"The calibration path {os.fspath(path)[:300]!r} is not a file. "
            "Give texts as a list, and a text that resembles a path as a row: {'text': ...}."
        )
    return Path(expanded_path)


def find_text_columns(columns: Iterable[Any]) -> list[Any]:
    """Return the `columns` that match TEXT_COLUMNS, ignoring case and padding, in order of precedence."""
    columns = list(columns)
    text_columns = []
    for name in TEXT_COLUMNS:
        matches = [column for column in columns if str(column).strip().lower() == name]
        if len(matches) > 1:
            raise ValueError(f"the columns {matches} are ambiguous: keep one {name!r} column")
        text_columns += matches
    return text_columns


def require_text_columns(columns: Iterable[Any]) -> list[Any]:
    """Like `find_text_columns`, but raise ValueError if there are none."""
    columns = list(columns)
    if not (text_columns := find_text_columns(columns)):
        raise ValueError(f"expected a 'text' or 'messages' column, but found {columns!r:.300}")
    return text_columns


def read_records(path: Path) -> list[Any]:
    """Return the file's rows, JSON values or whole text. Raise ValueError if it is malformed."""
    name, content = _decompress_file(path)
    suffix = Path(name).suffix.lower()
    if suffix in _UNSUPPORTED_SUFFIXES:
        raise ValueError(f"{suffix} files are not supported: save it as text, CSV, JSON Lines or Parquet")
    if suffix in _PARQUET_SUFFIXES + _ARROW_SUFFIXES:
        return _parse_arrow(content, suffix)
    try:
        text = content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        raise ValueError(f"it is not UTF-8, UTF-16 or UTF-32 text: save it as UTF-8 ({error})") from error
    if suffix in _JSON_SUFFIXES or (suffix not in _CSV_SUFFIXES and _JSON_RECORD_START.match(text)):
        return list(_parse_json(text))
    if suffix in _CSV_SUFFIXES or _CSV_HEADER.match(text[:4096]):
        return _parse_csv(text)
    if "\0" in text:
        raise ValueError("it contains NUL bytes, so it is not text")
    return [text]


def _decompress_file(path: Path) -> tuple[str, bytes]:
    """Return the name and the content of the uncompressed file."""
    suffix = path.suffix.lower()
    if suffix != ".zip" and suffix not in _COMPRESSION_MODULES:
        return path.name, path.read_bytes()
    try:
        with ExitStack() as stack:
            if suffix == ".zip":
                archive = stack.enter_context(zipfile.ZipFile(path))
                names = [name for name in archive.namelist() if not re.search(r"^__MACOSX/|/$", name)]
                if len(names) != 1:
                    raise ValueError(f"expected one file in the archive, but found {names!r:.300}")
                name = names[0]
                file = archive.open(name)
            else:
                name = path.stem
                file = importlib.import_module(_COMPRESSION_MODULES[suffix]).open(path)
            content = stack.enter_context(file).read(MAX_DECOMPRESSED_BYTES + 1)
    except Exception as error:  # the decompressors' exceptions have no other common base class
        raise ValueError(f"{suffix} decompression failed: {error}") from error
    if len(content) > MAX_DECOMPRESSED_BYTES:
        raise ValueError(f"it decompresses to more than {MAX_DECOMPRESSED_BYTES} bytes: pass a subset of it")
    return name, content


def _parse_arrow(content: bytes, suffix: str) -> list[Any]:
    try:
        import pyarrow
        from pyarrow import ipc, parquet
    except ImportError as error:
        raise ImportError(f'Reading a {suffix} file requires pyarrow: pip install "hf-lowbit[parquet]"') from error
    try:
        if suffix in _PARQUET_SUFFIXES:
            file = parquet.ParquetFile(pyarrow.BufferReader(content))
            table = file.read(require_text_columns(file.schema_arrow.names), use_threads=False)
        else:  # Feather is Arrow's file format, and `datasets` writes its stream format
            table = (ipc.open_file if content.startswith(b"ARROW1") else ipc.open_stream)(content).read_all()
        table = table.select(require_text_columns(table.column_names))
        table.validate(full=True)
        return table.to_pylist()
    except (pyarrow.ArrowException, OSError) as error:
        raise ValueError(f"it is not a valid {suffix} file: {error}") from error


def _parse_json(text: str) -> Iterator[Any]:
    """Yield each top-level value. JSON Lines data is often named `.json`, so both formats use this parser."""
    decoder = json.JSONDecoder()
    offset = 0
    while match := _JSON_VALUE_START.search(text, offset):
        try:
            value, offset = decoder.raw_decode(text, match.start())
        except (json.JSONDecodeError, RecursionError) as error:
            raise ValueError(f"invalid JSON: {error}") from error
        yield value


def _find_csv_header(lines: list[str]) -> tuple[int, str]:
    """Return the index of the first line that names a text column, and its delimiter."""
    for index, line in enumerate(lines[: MAX_HEADER_OFFSET + 1]):
        # NUL stands for no delimiter: spreadsheets quote only their locale's delimiter in a single column.
        for delimiter in "\0,;\t|":
            if find_text_columns(next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))):
                return index, delimiter
    raise ValueError(f"expected a header with a 'text' or 'messages' column, but line 1 is {lines[0].strip()!r:.300}")


def _parse_csv(text: str) -> list[Any]:
    if not text.strip():
        return []
    lines = list(io.StringIO(text, newline=""))
    field_size_limit = csv.field_size_limit((1 << 31) - 1)  # the default of 128 KiB rejects long documents
    try:
        header_index, delimiter = _find_csv_header(lines)
        reader = csv.reader(lines[header_index:], delimiter=delimiter, skipinitialspace=True, strict=True)
        records = []
        try:
            header = next(reader)
            indices = {column: header.index(column) for column in require_text_columns(header)}
            for row in reader:
                if any(field.strip() for field in row[len(header) :]):
                    raise csv.Error(f"{len(row)} fields for {len(header)} columns; quote text that has {delimiter!r}")
                if row != header:
                    records.append({name: row[index] if index < len(row) else None for name, index in indices.items()})
        except csv.Error as error:
            raise ValueError(f"invalid CSV in line {header_index + reader.line_num}: {error}") from error
        return records
    finally:
        csv.field_size_limit(field_size_limit)
