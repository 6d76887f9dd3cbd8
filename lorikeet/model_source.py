"""From --model-id to a folder on disk."""

import logging
import os
import re
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import HfApi, constants, errors, hf_hub_download, try_to_load_from_cache

from lorikeet.download_log import progress_display
from lorikeet.errors import LaunchError

logger = logging.getLogger(__name__)

_SMALL_FILES = (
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
    # Unlike Path's methods, these don't raise on an unknown user, an overlong name or a closed folder.
    path = os.path.expanduser(model_id)  # noqa: PTH111
    if os.path.isdir(path):  # noqa: PTH112
        if revision is not None:
            raise LaunchError(f"{model_id} is a folder, which has no revisions; leave out --revision")
        return ModelSource(Path(path).absolute(), None)
    if os.path.isfile(path):  # noqa: PTH113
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
    except errors.OfflineModeIsEnabled as error:
        raise LaunchError(
            f"{model_id} is neither a folder nor in the hub's cache; unset HF_HUB_OFFLINE to download it"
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
        if (cached := _cached(repo, revision)) is None:
            raise
        if not constants.HF_HUB_OFFLINE:
            logger.warning("The hub can't be asked (%s), so the cached copy is used", _cause(error))
        return cached

    names = [file.rfilename for file in info.siblings or ()]
    if "config.json" not in names:
        kind = "an adapter; give its base model as --model-id" if "adapter_config.json" in names else ""
        raise LaunchError(
            f"{repo} is {kind or 'not a transformers model, as it has no config.json; choose another'}"
        )
    weights = [name for name in names if _is_weights(name)]
    if not weights:
        raise LaunchError(f"{repo} has no model.safetensors; choose a model in the safetensors format")
    for name in [name for name in names if name in _SMALL_FILES] + weights:
        if not isinstance(try_to_load_from_cache(repo, name, revision=info.sha), str):
            if name.endswith(".safetensors"):
                logger.info("Downloading %s", name)
            hf_hub_download(repo, name, revision=info.sha, tqdm_class=progress_display())
    # By the revision's name, which tells the cache its commit for when the hub can't be asked. This comes
    # last, so that an interrupted update leaves the name on the older copy, which is whole.
    folder = Path(hf_hub_download(repo, "config.json", revision=revision)).parent
    # A branch can move during a long download.
    return folder if folder.name in (info.sha, revision) else _snapshot(repo, folder.name)


def _cached(repo: str, revision: str) -> Path | None:
    config = try_to_load_from_cache(repo, "config.json", revision=revision)
    if not isinstance(config, str):
        return None
    folder = Path(config).parent
    # Other programs fetch a config or a tokenizer alone.
    return folder if any(_is_weights(file.name) for file in folder.iterdir()) else None


def _is_weights(name: str) -> bool:
    return re.fullmatch(r"model[^/]*\.safetensors(\.index\.json)?", name) is not None


def _cause(error: Exception) -> str:
    if status := getattr(getattr(error, "response", None), "status_code", None):
        return f"the hub answered {status}"
    first_sentence = re.split(r"\.\s|\.$|\n", str(error))[0]
    return first_sentence[:200] or type(error).__name__
