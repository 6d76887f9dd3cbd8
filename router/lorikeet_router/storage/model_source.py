"""From a model on the hub or in S3 to a folder on disk."""

import logging
import re
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from pathlib import Path

from huggingface_hub import HfApi, constants, errors, hf_hub_download, try_to_load_from_cache

from lorikeet_router.errors import LaunchError
from lorikeet_router.storage import checkpoints
from lorikeet_router.storage import http_client as web
from lorikeet_router.storage.download_log import progress_display
from lorikeet_router.storage.files import is_cut_short
from lorikeet_router.storage.model_bucket import download_model
from lorikeet_router.storage.model_files import (
    ADAPTER_CONFIG,
    CONFIG,
    has_all_weights,
    holds_adapter,
    is_adapter,
    is_complete,
    refuse_a_run,
    refuse_other_kinds,
    small_files,
    weight_files,
)
from lorikeet_router.storage.model_name import HubModel
from lorikeet_router.storage.s3_address import S3Address
from lorikeet_router.storage.transfer import LONGEST_PAUSE_AT_START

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
        return ModelSource(_local(model), None)
    if isinstance(model, S3Address):
        folder = download_model(model, approve)
        return ModelSource(folder, folder.name)
    with _hub_errors_explained(model):
        folder = _snapshot(model, approve)
    return ModelSource(folder, (folder.parent if model.checkpoint else folder).name)


def _local(folder: Path) -> Path:
    """Return the folder, or the highest complete checkpoint if it is a run's `latest`."""
    if not checkpoints.means_latest(folder):
        with suppress(OSError):  # whoever reads its files explains that
            refuse_a_run(str(folder), {path.name for path in folder.iterdir()})
        return folder
    for checkpoint in (folder.parent / name for name in checkpoints.in_folder(folder.parent)):
        names = {path.name for path in checkpoint.glob("*") if not is_cut_short(path)}
        if is_complete(names) and (is_adapter(names) or names.issuperset(weight_files(names, checkpoint))):
            return checkpoint
    raise LaunchError(f"{folder.parent} has no checkpoint with a config and whole weights; wait for one")


def _snapshot(model: HubModel, approve: Approval | None, pauses: int = 2) -> Path:
    repo, revision = model.repo, model.revision
    try:
        info = HfApi().model_info(repo, revision=revision, timeout=_LOOKUP_SECONDS)
    except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError, errors.DisabledRepoError):
        raise
    except Exception as error:
        # Other programs fetch a config or a tokenizer alone.
        if (cached := _cached(model)) and (not approve or has_all_weights(cached) or holds_adapter(cached)):
            if not constants.HF_HUB_OFFLINE:
                logger.warning("The hub can't be asked (%s), so the cached copy is used", _cause(error))
            return cached
        if not isinstance(error, errors.HfHubHTTPError) or error.response.status_code != 429:
            raise
        if not pauses or (wait := web.retry_after(error.response.headers) or 1.0) > LONGEST_PAUSE_AT_START:
            raise
        logger.warning("Waiting %.0f seconds, as the hub's rate limit is used up", wait)
        time.sleep(wait)
        return _snapshot(model, approve, pauses - 1)

    subfolder, names = _checkpoint(model, {file.rfilename for file in info.siblings or ()})
    fetch = partial(hf_hub_download, repo, subfolder=subfolder)
    if is_adapter(names):
        return Path(fetch(ADAPTER_CONFIG, revision=revision)).parent
    refuse_other_kinds(f"{repo}/{subfolder}".rstrip("/"), names)
    folder = Path(fetch(CONFIG, revision=info.sha)).parent
    download = partial(_download, partial(fetch, revision=info.sha), folder)
    download(small_files(names))
    weights = weight_files(names, folder)
    if lacking := [name for name in weights if name not in names]:
        raise LaunchError(f"{repo} lacks {lacking[0]}, which its index names; choose another --revision")
    if approve is None:
        if (older := _cached(model)) and has_all_weights(older):
            return folder  # the revision's name stays on the copy that can be served
    elif not has_all_weights(folder):
        approve(folder)
        download(weights)
    # By the revision's name, which tells the cache its commit for when the hub can't be asked. This comes
    # last, so that an interrupted update leaves the name on the older copy, which is whole.
    named = Path(fetch(CONFIG, revision=revision)).parent
    if named == folder or revision == info.sha:
        return folder
    # A branch can move during a long download.
    return _snapshot(replace(model, revision=(named.parent if subfolder else named).name), approve)


def _checkpoint(model: HubModel, paths: set[str]) -> tuple[str, set[str]]:
    """Return the subfolder of the repository that the model names, and the files in it."""

    def under(subfolder: str) -> set[str]:
        return {path.removeprefix(f"{subfolder}/") for path in paths if path.startswith(f"{subfolder}/")}

    name = model.checkpoint
    if name == checkpoints.LATEST and not under(name):
        name = next((one for one in checkpoints.among(paths) if is_complete(under(one))), name)
    return name, under(name) if name else paths


def _download(fetch: Callable[..., object], folder: Path, names: Iterable[str]) -> None:
    for name in names:
        if not (folder / name).exists():
            if name.endswith((".safetensors", ".bin")):
                logger.info("Downloading %s", name)
            fetch(name, tqdm_class=progress_display())


def _cached(model: HubModel) -> Path | None:
    subfolders = [model.checkpoint]
    if model.checkpoint == checkpoints.LATEST:
        snapshots = Path(constants.HF_HUB_CACHE, f"models--{model.repo.replace('/', '--')}", "snapshots")
        subfolders += checkpoints.among(path.name for path in snapshots.glob("*/*"))
    for subfolder, name in product(subfolders, (CONFIG, ADAPTER_CONFIG)):
        config = try_to_load_from_cache(model.repo, str(Path(subfolder, name)), revision=model.revision)
        if isinstance(config, str):
            return Path(config).parent
    return None


@contextmanager
def _hub_errors_explained(model: HubModel) -> Iterator[None]:
    repo = model.repo
    try:
        yield
    except errors.GatedRepoError as error:
        raise LaunchError(f"{repo} is gated; accept its terms on the hub and set HF_TOKEN") from error
    except errors.DisabledRepoError as error:
        raise LaunchError(f"the hub has disabled {repo}; choose another model") from error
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
    if isinstance(error, ValueError) and "proxy" in str(error):
        return web.BAD_PROXY.partition(";")[0]
    first_sentence = re.split(r"\.\s|\.$|\n", str(error))[0]
    return first_sentence[:200] or type(error).__name__
