"""`save_pretrained` and `push_to_hub` of a quantized Transformers model."""

import inspect
import os
import tempfile
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi

from hf_lowbit.conversion.embedding_offload import enable_table_readahead
from hf_lowbit.conversion.placement import map_offloaded_tensors, tie_offloaded_weights
from hf_lowbit.layers.class_swap import Mixin

from . import variants
from .hub import upload_checkpoint
from .model_card import CARD_NAME, is_user_edited_card, make_card
from .staging import commit_checkpoint, create_staging_directory

# Transformers passes the extra keyword arguments of `save_pretrained` to `create_repo`.
_PUSH_OPTIONS = {"commit_message", "commit_description", "revision", "create_pr", "tags"}
_PUSH_OPTIONS |= inspect.signature(HfApi.create_repo).parameters.keys() - {"exist_ok"}


def save_pretrained(
    model: Any,
    save_directory: str | os.PathLike[str],
    is_main_process: bool = True,
    state_dict: dict[str, Any] | None = None,
    push_to_hub: bool = False,
    max_shard_size: int | str = "50GB",
    variant: str | None = None,
    token: str | bool | None = None,
    *args: Any,
    **kwargs: Any,
) -> None:
    """Transformers' `save_pretrained`, made atomic: after a failure, the directory loads as the old or new model."""

    def write_files(output_directory: str | os.PathLike[str], push: bool) -> None:
        model.hf_quantizer.state_to_save = state_dict
        try:
            super(Mixin, model).save_pretrained(
                output_directory, is_main_process, None, push, max_shard_size, variant, token, *args, **kwargs
            )
        finally:
            model.hf_quantizer.state_to_save = None

    if getattr(model, "_hf_peft_config_loaded", False) or not model.should_save_on_this_rank(is_main_process):
        write_files(save_directory, push=push_to_hub)  # writes only the adapter, or nothing
        return _wait_for_ranks(model)
    directory = Path(save_directory)
    default_repo_id = Path(os.path.abspath(directory)).name
    push_options: dict[str, Any] = {"repo_id": default_repo_id, "token": token, "variant": variant}
    push_options |= {name: kwargs.pop(name) for name in _PUSH_OPTIONS & kwargs.keys()}
    with create_staging_directory(directory) as staging:
        tie_offloaded_weights(model)
        with enable_table_readahead(model):
            write_files(staging, push=False)
        other_files = variants.validate_directory(directory, variant, variants.read_config(staging))
        card_path = directory / CARD_NAME
        if not (card_path.exists() and is_user_edited_card(card_path.read_bytes())):
            (staging / CARD_NAME).write_bytes(make_card(model))
        filenames = os.listdir(staging)
        map_offloaded_tensors(model, directory)
        commit_checkpoint(staging, directory, variant, has_other_variants=bool(other_files))
    if push_to_hub:
        _upload_model(model, directory, filenames, **push_options)
    _wait_for_ranks(model)


def _wait_for_ranks(model: Any) -> None:
    """Transformers' own barrier precedes `commit_checkpoint`."""
    model.barrier_after_gathered_checkpoint_save(getattr(model.config, "distributed_config", None))


def push_to_hub(
    model: Any,
    repo_id: str,
    *,
    commit_message: str | None = None,
    commit_description: str | None = None,
    private: bool | None = None,
    token: bool | str | None = None,
    revision: str | None = None,
    create_pr: bool = False,
    max_shard_size: int | str = "50GB",
    tags: list[str] | str | None = None,
) -> Any:
    """Transformers' `push_to_hub`, with our model card as the default, and with superseded weight files deleted."""
    options: dict[str, Any] = {
        "commit_message": commit_message,
        "commit_description": commit_description,
        "private": private,
        "token": token,
        "revision": revision,
        "create_pr": create_pr,
        "tags": tags or [],
    }
    if getattr(model, "_hf_peft_config_loaded", False):
        return super(Mixin, model).push_to_hub(repo_id, max_shard_size=max_shard_size, **options)
    with tempfile.TemporaryDirectory() as directory:
        save_pretrained(model, directory, max_shard_size=max_shard_size)
        filenames = os.listdir(directory)  # empty on a rank that does not save
        return _upload_model(model, Path(directory), filenames, repo_id, **options) if filenames else None


def _upload_model(
    model: Any,
    directory: Path,
    filenames: list[str],
    repo_id: str,
    commit_message: str | None = None,
    tags: list[str] | str | None = None,
    **options: Any,
) -> Any:
    """Upload with Transformers' default commit message, and with `model.model_tags` added to `tags`."""
    class_name = type(model).__name__
    if commit_message is None:
        commit_message = "Upload model" if "Model" in class_name else f"Upload {class_name}"
    all_tags = [*(model.model_tags or ()), *([tags] if isinstance(tags, str) else tags or ())]
    return upload_checkpoint(directory, filenames, repo_id, commit_message=commit_message, tags=all_tags, **options)
