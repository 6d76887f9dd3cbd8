"""From a model on the hub or in S3 to a folder on disk."""

import logging
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from huggingface_hub import HfApi, constants, errors, hf_hub_download, try_to_load_from_cache

from lorikeet.download_log import progress_display
from lorikeet.errors import LaunchError
from lorikeet.model_bucket import download_model
from lorikeet.model_files import (
    ADAPTER_CONFIG,
    CONFIG,
    has_all_weights,
    holds_adapter,
    is_adapter,
    refuse_other_kinds,
    small_files,
    weight_files,
)
from lorikeet.model_name import HubModel
from lorikeet_router.s3_address import S3Address

logger = logging.getLogger(__name__)

_LOOKUP_SECONDS = 20.0

# Is shown the folder with the small files before any weights are downloaded, and raises to prevent that.
Approval = Callable[[Path], None]


@dataclass(frozen=True)
class ModelSource:
    folder: Path
    commit: str | None  # in S3, the files' version; None for a folder of the operator's own


def find_model(model: Path | HubModel | S3Address, approve: Approval | None) -> ModelSource:
    """Without `approve`, the weights aren't wanted. Of an adapter, only the config is fetched."""
    if isinstance(model, Path):
        return ModelSource(model, None)
    if isinstance(model, S3Address):
        folder = download_model(model, approve)
        return ModelSource(folder, folder.name)
    with _hub_errors_explained(model):
        snapshot = _snapshot(model, approve)
    return ModelSource(snapshot, snapshot.name)


def _snapshot(model: HubModel, approve: Approval | None) -> Path:
    repo, revision = model.repo, model.revision
    try:
        info = HfApi().model_info(repo, revision=revision, timeout=_LOOKUP_SECONDS)
    except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError):
        raise
    except Exception as error:
        # Other programs fetch a config or a tokenizer alone.
        if (cached := _cached(model)) is None or (
            approve and not (has_all_weights(cached) or holds_adapter(cached))
        ):
            raise
        if not constants.HF_HUB_OFFLINE:
            logger.warning("The hub can't be asked (%s), so the cached copy is used", _cause(error))
        return cached

    names = {file.rfilename for file in info.siblings or ()}
    if is_adapter(names):
        return Path(hf_hub_download(repo, ADAPTER_CONFIG, revision=revision)).parent
    refuse_other_kinds(repo, names)
    folder = Path(hf_hub_download(repo, CONFIG, revision=info.sha)).parent
    _download(repo, folder, small_files(names))
    weights = weight_files(names, folder)
    if lacking := [name for name in weights if name not in names]:
        raise LaunchError(f"{repo} lacks {lacking[0]}, which its index names; choose another --revision")
    if approve is None:
        if (older := _cached(model)) and has_all_weights(older):
            return folder  # the revision's name stays on the copy that can be served
    elif not has_all_weights(folder):
        approve(folder)
        _download(repo, folder, weights)
    # By the revision's name, which tells the cache its commit for when the hub can't be asked. This comes
    # last, so that an interrupted update leaves the name on the older copy, which is whole.
    named = Path(hf_hub_download(repo, CONFIG, revision=revision)).parent
    # A branch can move during a long download.
    return (
        folder
        if folder.name in (named.name, revision)
        else _snapshot(replace(model, revision=named.name), approve)
    )


def _download(repo: str, snapshot: Path, names: Iterable[str]) -> None:
    for name in names:
        if not (snapshot / name).exists():
            if name.endswith((".safetensors", ".bin")):
                logger.info("Downloading %s", name)
            hf_hub_download(repo, name, revision=snapshot.name, tqdm_class=progress_display())


def _cached(model: HubModel) -> Path | None:
    for name in (CONFIG, ADAPTER_CONFIG):
        if isinstance(config := try_to_load_from_cache(model.repo, name, revision=model.revision), str):
            return Path(config).parent
    return None


@contextmanager
def _hub_errors_explained(model: HubModel) -> Iterator[None]:
    repo = model.repo
    try:
        yield
    except errors.GatedRepoError as error:
        raise LaunchError(f"{repo} is gated; accept its terms on the hub and set HF_TOKEN") from error
    except errors.RepositoryNotFoundError as error:
        raise LaunchError(
            f"{repo} is neither a folder nor a model on the hub; "
            "check the name, or set HF_TOKEN if it is private"
        ) from error
    except errors.RevisionNotFoundError as error:
        raise LaunchError(
            f"{repo} has no branch, tag or commit {model.revision!r}; check --revision"
        ) from error
    except errors.OfflineModeIsEnabled as error:
        raise LaunchError(
            f"{repo} is neither a folder nor whole in the hub's cache; unset HF_HUB_OFFLINE to download it"
        ) from error
    except LaunchError:
        raise
    except Exception as error:  # the network, the disk, or whichever HTTP client the library uses
        raise LaunchError(
            f"{repo} could not be downloaded ({_cause(error)}); "
            "check the name, the network and the disk, or give --model-id a folder"
        ) from error


def _cause(error: Exception) -> str:
    if status := getattr(getattr(error, "response", None), "status_code", None):
        return f"the hub answered {status}"
    first_sentence = re.split(r"\.\s|\.$|\n", str(error))[0]
    return first_sentence[:200] or type(error).__name__
