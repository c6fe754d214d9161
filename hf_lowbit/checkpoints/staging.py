"""Replacing a directory's checkpoint so that it loads as the old or the new model after a crash at any step."""

import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock
from transformers.modeling_utils import _add_variant
from transformers.utils import CONFIG_NAME, SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from hf_lowbit.mapped_files import sync_path

from .variants import STAGING_PREFIX, find_variant_files

_TEMPORARY_NAME = "temporary"


@contextmanager
def create_staging_directory(directory: Path) -> Iterator[Path]:
    """Lock `directory` against other saves, and yield an empty directory inside it."""
    directory.mkdir(parents=True, exist_ok=True)
    lock_path = directory / ".saving.lock"
    with FileLock(lock_path):
        _remove_unreferenced_staging(directory)
        try:
            yield Path(tempfile.mkdtemp(prefix=STAGING_PREFIX, dir=directory))
        finally:
            _remove_unreferenced_staging(directory)
            with suppress(OSError):
                lock_path.unlink()


def _remove_unreferenced_staging(directory: Path) -> None:
    paths = (directory / CONFIG_NAME, *directory.glob("model.safetensors.index*.json"))
    references = b"".join(path.read_bytes() for path in paths if path.is_file())
    for staging in directory.glob(f"{STAGING_PREFIX}*"):
        if os.fsencode(staging.name) not in references:
            shutil.rmtree(staging, ignore_errors=True)


def commit_checkpoint(staging: Path, directory: Path, variant: str | None, has_other_variants: bool) -> None:
    """Move the checkpoint in `staging` into `directory`.

    Only one file can be replaced atomically. So the config first references the staged weights, until they have
    replaced the old ones. That reference would redirect every variant, so with `has_other_variants`, where the old and
    new configs are equivalent, the variant's own index references the staged shards instead.
    """
    index_path = staging / _add_variant(SAFE_WEIGHTS_INDEX_NAME, variant)
    staged_paths = [path for path in staging.iterdir() if path.name != CONFIG_NAME]
    staged_paths.sort(key=lambda path: path == index_path)  # the index follows its shards
    for path in (*staged_paths, staging / CONFIG_NAME, staging):
        sync_path(path)
    if has_other_variants:
        if index_path.exists():
            _write_json_atomically(_make_staging_index(index_path), directory / index_path.name, staging)
    elif (directory / CONFIG_NAME).exists():
        weights_name = _add_variant(SAFE_WEIGHTS_NAME, variant)
        if index_path.exists():
            weights_name = "staged.safetensors.index.json"  # Transformers requires this suffix
            _write_json_atomically(_make_staging_index(index_path), staging / weights_name, staging)
        config = json.loads((staging / CONFIG_NAME).read_bytes())
        config["transformers_weights"] = f"{staging.name}/{weights_name}"
        _write_json_atomically(config, directory / CONFIG_NAME, staging)
    for path in staged_paths:
        if path == index_path:
            sync_path(directory)
        _link_atomically(path, directory / path.name)
    sync_path(directory)
    for filename in find_variant_files(os.listdir(directory), variant):
        if not (staging / filename).exists():
            (directory / filename).unlink()
    sync_path(directory)
    (staging / CONFIG_NAME).replace(directory / CONFIG_NAME)
    sync_path(directory)


def _make_staging_index(index_path: Path) -> dict[str, object]:
    """Return the index with shard paths relative to the staging directory's parent."""
    index = json.loads(index_path.read_bytes())
    weight_map = {name: f"{index_path.parent.name}/{shard}" for name, shard in index["weight_map"].items()}
    return index | {"weight_map": weight_map}


def _write_json_atomically(value: object, target: Path, staging: Path) -> None:
    temporary_path = staging / _TEMPORARY_NAME
    temporary_path.write_text(json.dumps(value, indent=2))
    sync_path(temporary_path)
    temporary_path.replace(target)
    sync_path(target.parent)


def _link_atomically(source: Path, target: Path) -> None:
    temporary_path = source.with_name(_TEMPORARY_NAME)
    try:
        temporary_path.hardlink_to(source)
    except OSError:  # the file system has no hard links
        shutil.copyfile(source, temporary_path)
        sync_path(temporary_path)
    temporary_path.replace(target)
