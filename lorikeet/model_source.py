"""From --model-id to a folder on disk."""

import logging
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import HfApi, constants, errors, hf_hub_download, snapshot_download

from lorikeet.errors import LaunchError

logger = logging.getLogger(__name__)

_SMALL_FILES = (
    "config.json",
    "generation_config.json",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer_config.json",
)
_LOOKUP_SECONDS = 20.0


@dataclass(frozen=True)
class ModelSource:
    folder: Path
    commit: str | None  # None for a folder of the operator's own


def find_model(model_id: str, revision: str | None) -> ModelSource:
    folder = Path(model_id).expanduser()
    if model_id and folder.is_dir():
        if revision is not None:
            raise LaunchError(f"{model_id} is a folder, which has no revisions; leave out --revision")
        return ModelSource(folder.absolute(), None)
    if folder.is_file():
        raise LaunchError(f"{model_id} is a file; give --model-id the folder that holds config.json")
    try:
        snapshot = _snapshot(model_id, revision or "main")
    except errors.HFValidationError as error:
        raise LaunchError(
            f"{model_id!r} is neither a folder nor a hub id like org/name; check --model-id"
        ) from error
    except errors.GatedRepoError as error:
        raise LaunchError(f"{model_id} is gated; accept its terms on the hub and set HF_TOKEN") from error
    except errors.RepositoryNotFoundError as error:
        raise LaunchError(
            f"{model_id} is neither a folder nor a model on the hub; "
            "check the name, or set HF_TOKEN if it is private"
        ) from error
    except errors.RevisionNotFoundError as error:
        raise LaunchError(
            f"{model_id} has no branch, tag or commit {revision!r}; check --revision"
        ) from error
    except LaunchError:
        raise
    except Exception as error:  # the network, the disk, or whichever HTTP client the library uses
        raise LaunchError(
            f"{model_id} could not be downloaded ({_cause(error)}); "
            "check the name, the network and the disk, or give --model-id a folder"
        ) from error
    return ModelSource(snapshot, snapshot.name)


def _snapshot(repo: str, revision: str) -> Path:
    try:
        info = HfApi().model_info(repo, revision=revision, timeout=_LOOKUP_SECONDS)
    except (errors.HFValidationError, errors.RepositoryNotFoundError, errors.RevisionNotFoundError):
        raise
    except Exception as error:
        try:
            cached = Path(
                snapshot_download(repo, revision=revision, local_files_only=True, allow_patterns=[])
            )
        except errors.LocalEntryNotFoundError:
            raise error from None
        if not constants.HF_HUB_OFFLINE:
            logger.warning("The hub can't be asked (%s), so the cached copy is used", _cause(error))
        return cached

    names = [file.rfilename for file in info.siblings or ()]
    if "config.json" not in names:
        kind = "an adapter; give its base model as --model-id" if "adapter_config.json" in names else ""
        raise LaunchError(
            f"{repo} is {kind or 'not a transformers model, as it has no config.json; choose another'}"
        )
    # By the revision's name once, so that the cache knows the commit when the hub can't be asked.
    folder = Path(hf_hub_download(repo, "config.json", revision=revision)).parent
    for name in names:
        is_weights = name.startswith("model") and name.endswith((".safetensors", ".safetensors.index.json"))
        if (name in _SMALL_FILES or (is_weights and "/" not in name)) and not (folder / name).exists():
            if is_weights:
                logger.info("Downloading %s", name)
            hf_hub_download(repo, name, revision=folder.name)
    return folder


def _cause(error: Exception) -> str:
    status = getattr(getattr(error, "response", None), "status_code", None)
    return (
        f"the hub answered {status}"
        if status
        else str(error).partition("\n")[0][:200] or type(error).__name__
    )
