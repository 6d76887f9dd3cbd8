"""Parses --model-id, which is a folder, a model on the hub or a prefix in S3."""

# Unlike Path's methods, os.path's don't raise on an unknown user, an overlong name or a closed folder.
# ruff: noqa: PTH111, PTH112, PTH113

import logging
import os
from dataclasses import dataclass
from pathlib import Path

from lorikeet_router.errors import LaunchError
from lorikeet_router.storage import checkpoints
from lorikeet_router.storage.files import is_gguf
from lorikeet_router.storage.model_files import gguf_refusal
from lorikeet_router.storage.s3_address import SCHEME, S3Address

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class HubModel:
    repo: str
    revision: str = "main"
    checkpoint: str = ""  # the subfolder `checkpoint-N`, or `latest`


def parse_model_name(model_id: str, revision: str | None) -> Path | HubModel | S3Address:
    if model_id.strip().startswith(SCHEME):
        return _in_s3(model_id.strip(), revision)
    name, _, attached = model_id.strip().partition("@")
    # A folder's name may have an @ in it, or end with a space.
    for text, pinned in ((model_id, revision), (model_id.strip(), revision), (name, revision or attached)):
        path = os.path.expanduser(text)
        if checkpoints.is_folder(path):
            if pinned:
                remedy = "--revision" if revision else f"@{attached}"
                raise LaunchError(f"{text} is a folder, which has no revisions; leave out {remedy}")
            return Path(path).absolute()
        if os.path.isfile(path) and not is_gguf(path):
            raise LaunchError(f"{text} is a file; give --model-id the folder that holds config.json")
    if is_gguf(name) and (os.path.isfile(os.path.expanduser(name)) or name.count("/") > 1):
        raise gguf_refusal(name)
    if attached and revision:
        raise LaunchError(f"{model_id} names a revision, and so does --revision {revision}; leave one out")
    name, checkpoint = name.removeprefix("https://huggingface.co/"), ""
    repo, _, last = name.rstrip("/").rpartition("/")
    if (
        repo.count("/") == 1
        and repo[0] != "/"
        and (last == checkpoints.LATEST or checkpoints.is_checkpoint(last))
    ):
        name, checkpoint = repo, last
    return HubModel(_repo(name), attached.strip("/") or revision or "main", checkpoint)


def _in_s3(name: str, revision: str | None) -> S3Address:
    if revision:
        raise LaunchError(f"{name} is in S3, which has no revisions; leave out --revision")
    if is_gguf(name):
        raise gguf_refusal(name)
    try:
        return S3Address.parse(name)
    except ValueError as error:
        raise LaunchError(f"--model-id: {error}") from None


def _repo(name: str) -> str:
    # A model in a folder shouldn't wait for these imports.
    from huggingface_hub.errors import HFValidationError
    from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

    if "://" in name:
        raise LaunchError(f"{name} is not a folder, on the hub or in S3; copy it to a folder for --model-id")
    parts = [part for part in name.split("/") if part]
    repo = "/".join(parts)
    # /data/phi is a path that has a typo or lacks its volume, and must not become a stranger's model.
    rooted = name.startswith("/")
    try:
        validate_repo_id(name if rooted and (len(parts) != 2 or os.path.isdir(f"/{parts[0]}")) else repo)
    except HFValidationError as error:
        raise LaunchError(
            f"{name!r} is neither a folder nor a hub id like org/name; check --model-id"
        ) from error
    if rooted:
        logger.warning("There is no folder %s, so it is taken for the hub id %s", name, repo)
    return repo
