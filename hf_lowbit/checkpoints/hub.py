"""Uploading a saved checkpoint to the Hub in one commit."""

import tempfile
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path
from typing import Any

from huggingface_hub import CommitInfo, CommitOperationAdd, CommitOperationDelete, HfApi
from huggingface_hub.errors import HfHubHTTPError, RevisionNotFoundError
from transformers.utils import CONFIG_NAME

from . import variants
from .model_card import CARD_NAME, merge_cards


@dataclass
class RemoteCheckpoint:
    """The files of a repository at the revision that a push builds on."""

    api: HfApi
    repo_id: str
    revision: str | None

    def __post_init__(self) -> None:
        try:
            self.filenames = set(self.api.list_repo_files(self.repo_id, revision=self.revision))
        except RevisionNotFoundError:  # a new branch starts from the default branch
            self.revision = None
            self.filenames = set(self.api.list_repo_files(self.repo_id))

    def read_file(self, filename: str) -> bytes | None:
        """Bypass the user's cache, from which a connection error would yield an outdated copy."""
        if filename not in self.filenames:
            return None
        with tempfile.TemporaryDirectory() as cache_directory:
            path = self.api.hf_hub_download(self.repo_id, filename, revision=self.revision, cache_dir=cache_directory)
            return Path(path).read_bytes()

    def validate_variants(self, variant: str | None, new_config: dict[str, Any] | None) -> None:
        if other_files := variants.find_other_variant_files(self.filenames, variant):
            old_config = variants.parse_config(self.read_file(CONFIG_NAME))
            variants.validate_shared_config(old_config, new_config, other_files, self.repo_id)


def _create_branch(api: HfApi, repo_id: str, branch: str, create_pr: bool) -> None:
    try:
        api.create_branch(repo_id, branch=branch, exist_ok=True)
    except HfHubHTTPError as error:
        # A pull request against an existing branch needs no write access.
        if not (create_pr and error.response.status_code == HTTPStatus.FORBIDDEN):
            raise


def upload_checkpoint(
    directory: Path,
    filenames: Collection[str],
    repo_id: str,
    *,
    commit_message: str,
    commit_description: str | None = None,
    token: str | bool | None = None,
    revision: str | None = None,
    create_pr: bool = False,
    tags: Iterable[str] = (),
    variant: str | None = None,
    **repository_options: Any,
) -> CommitInfo:
    """Commit `filenames` from `directory`, and delete the weight files of `variant` that they supersede.

    `repository_options`, such as `private`, are passed to `create_repo`.
    """
    api = HfApi(token=token)
    repo_id = api.create_repo(repo_id, exist_ok=True, **repository_options).repo_id
    remote = RemoteCheckpoint(api=api, repo_id=repo_id, revision=revision)
    remote.validate_variants(variant, variants.read_config(directory))
    operations: list[CommitOperationAdd | CommitOperationDelete] = [
        CommitOperationAdd(name, directory / name) for name in sorted(filenames) if name != CARD_NAME
    ]
    # An old unsharded file would be loaded instead of new shards.
    stale_files = variants.find_variant_files(remote.filenames, variant).difference(filenames)
    operations += map(CommitOperationDelete, sorted(stale_files))
    remote_card = remote.read_file(CARD_NAME)
    card = merge_cards((directory / CARD_NAME).read_bytes(), remote_card, tags)
    if card != remote_card:
        operations.append(CommitOperationAdd(CARD_NAME, card))
    if revision is not None and not revision.startswith("refs/pr/"):
        _create_branch(api, repo_id, revision, create_pr)
    return api.create_commit(
        repo_id,
        operations,
        commit_message=commit_message,
        commit_description=commit_description,
        revision=revision,
        create_pr=create_pr,
    )
