"""Downloads a base model from the hub or S3, unless it is cached.

Hub models go through the hub's own client, so that they share its cache with other programs.
"""

import asyncio
import fcntl
import io
import logging
import re
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi, constants, errors, hf_hub_download, try_to_load_from_cache
from tqdm import tqdm

from lorikeet_router.errors import AdapterError, LaunchError
from lorikeet_router.storage import checkpoints
from lorikeet_router.storage import http_client as web
from lorikeet_router.storage.files import (
    ADAPTER_CONFIG,
    MODEL_CONFIG,
    MODEL_WEIGHTS,
    TOKENIZER_EXTRAS,
    is_complete,
    metadata_files,
)
from lorikeet_router.storage.hub import cache_root
from lorikeet_router.storage.location import digest, version_of
from lorikeet_router.storage.model_files import (
    has_all_weights,
    holds_adapter,
    is_adapter,
    reject_training_run,
    require_model,
    weight_files,
)
from lorikeet_router.storage.model_name import HubModel
from lorikeet_router.storage.model_source import Approval, ModelSource
from lorikeet_router.storage.s3 import S3Client, endpoint
from lorikeet_router.storage.s3_address import S3Address
from lorikeet_router.storage.transfer import RATE_WINDOW_SECONDS, save, waiting_out_rate_limits, with_retries

logger = logging.getLogger(__name__)

LOCK_SECONDS = 360.0  # longer than a rate limit that the holder of the lock may be waiting out
_LOOKUP_SECONDS = 20.0
_SECONDS_BETWEEN_LINES = 5.0  # of progress in the log


def download_model(model: HubModel | S3Address, approve: Approval | None) -> ModelSource:
    if isinstance(model, S3Address):
        with _s3_errors_explained(model), waiting_out_rate_limits():
            folder = _from_s3(model, approve)
        return ModelSource(folder, folder.name)
    with _hub_errors_explained(model):
        folder = _from_hub(model, approve)
    return ModelSource(folder, (folder.parent if model.checkpoint else folder).name)


def _from_s3(address: S3Address, approve: Approval | None) -> Path:
    """Download to a folder that is named by the files' version."""
    client = S3Client()
    listing = partial(client.list_checkpoint, address, TOKENIZER_EXTRAS, is_complete)
    address, page = asyncio.run(with_retries(listing))
    files = page.by_name
    reject_training_run(str(address), [*files, *page.folders])
    if not files:
        raise LaunchError(f"{address} has no objects; give --model-id the prefix that holds config.json")
    if is_adapter(files):
        metadata, approve = [ADAPTER_CONFIG], None
    else:
        require_model(str(address), files)
        metadata = metadata_files(files)
    # The index has yet to be downloaded, so the version covers every file that it could name.
    weights = [name for name in files if name in MODEL_WEIGHTS or name.endswith((".safetensors", ".bin"))]
    version = version_of(files[name] for name in sorted({*metadata, *weights}))
    folder = cache_root() / "models" / digest([address, endpoint()]) / version
    folder.mkdir(parents=True, exist_ok=True)
    draft = folder.with_suffix(".partial")

    def download(names: Iterable[str]) -> None:
        for name in (name for name in names if not (folder / name).exists()):
            if name not in files:
                raise LaunchError(f"{address} lacks {name}, which its index names; upload it")
            # Servers that start together share the work.
            with _locked(folder.with_suffix(".lock"), lambda: [draft]):
                if not (folder / name).exists():
                    logger.info("Downloading %s", name)
                    asyncio.run(save(partial(client.read, address, files[name]), files[name], draft))
                    (folder / name).parent.mkdir(exist_ok=True)
                    draft.rename(folder / name)

    download(metadata)
    if approve is not None and not has_all_weights(folder):
        approve(folder)
        download(weight_files(files, folder))
    return folder


@contextmanager
def _locked(path: Path, drafts: Callable[[], Iterable[Path]]) -> Iterator[None]:
    """Take the lock. Its holder is waited for as long as one of the unfinished files is being written."""
    progress, deadline = None, time.monotonic() + LOCK_SECONDS
    with path.open("ab") as lock:
        while True:
            with suppress(BlockingIOError):
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            with suppress(FileNotFoundError):
                if (written_at := {one.stat().st_mtime_ns for one in drafts()}) != progress:
                    progress, deadline = written_at, time.monotonic() + LOCK_SECONDS
            if time.monotonic() > deadline:
                raise LaunchError(
                    f"another process has held {path} for {LOCK_SECONDS:g} seconds and downloaded nothing; "
                    "end it, or give another --huggingface-hub-cache"
                )
            time.sleep(0.1)
        yield


@contextmanager
def _s3_errors_explained(address: S3Address) -> Iterator[None]:
    try:
        yield
    except AdapterError as error:
        raise LaunchError(f"{address} could not be downloaded: {error}") from error
    except OSError as error:
        raise LaunchError(
            f"{address} could not be saved ({error}); make room, or give another --huggingface-hub-cache"
        ) from error


def _from_hub(model: HubModel, approve: Approval | None, pauses: int = 2) -> Path:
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
        if not pauses or (wait := web.retry_after(error.response.headers) or 1.0) > RATE_WINDOW_SECONDS:
            raise
        logger.warning("Waiting %.0f seconds, as the hub's rate limit is used up", wait)
        time.sleep(wait)
        return _from_hub(model, approve, pauses - 1)

    paths = [file.rfilename for file in info.siblings or ()]
    subfolder = checkpoints.select(paths, model.checkpoint and f"{model.checkpoint}/", is_complete)
    names, subfolder = checkpoints.under(paths, subfolder), subfolder.rstrip("/")
    fetch = partial(_fetch, repo, subfolder, info.sha)
    if is_adapter(names):
        return Path(fetch(ADAPTER_CONFIG, revision=revision)).parent
    require_model(f"{repo}/{subfolder}".rstrip("/"), names)
    folder = Path(fetch(MODEL_CONFIG, revision=info.sha)).parent
    download = partial(_download, partial(fetch, revision=info.sha), folder)
    download(metadata_files(names))
    weights = weight_files(names, folder)
    if lacking := [name for name in weights if name not in names]:
        raise LaunchError(f"{repo} lacks {lacking[0]}, which its index names; choose another --revision")
    if approve is None:
        if (older := _cached(model)) and has_all_weights(older):
            return folder  # the revision's name stays on the copy that can be served
    elif not has_all_weights(folder):
        approve(folder)
        download(weights)
    # Fetching by the revision's name records its commit in the cache, for use offline. This comes
    # last, so that an interrupted update leaves the name on the older copy, which is whole.
    named = Path(fetch(MODEL_CONFIG, revision=revision)).parent
    if named == folder or revision == info.sha:
        return folder
    # A branch can move during a long download.
    return _from_hub(replace(model, revision=(named.parent if subfolder else named).name), approve)


def _fetch(repo: str, subfolder: str, commit: str | None, name: str, **options: Any) -> str:
    """Download one file. The hub's client would wait for its lock for ever, so that is waited for here."""
    if not isinstance(try_to_load_from_cache(repo, str(Path(subfolder, name)), revision=commit), str):
        cache = _repo_cache(repo)
        for lock in (cache.parent / ".locks" / cache.name).glob("*.lock"):
            # A lock file may be another user's, and some volumes have no `flock`.
            with suppress(OSError), _locked(lock, partial(cache.glob, "blobs/*.incomplete")):
                pass
    return str(hf_hub_download(repo, name, subfolder=subfolder, **options))


def _repo_cache(repo: str) -> Path:
    return Path(constants.HF_HUB_CACHE, f"models--{repo.replace('/', '--')}")


def _download(fetch: Callable[..., object], folder: Path, names: Iterable[str]) -> None:
    for name in names:
        if not (folder / name).exists():
            if name.endswith((".safetensors", ".bin")):
                logger.info("Downloading %s", name)
            fetch(name, tqdm_class=None if sys.stderr.isatty() else _ProgressLines)


def _cached(model: HubModel) -> Path | None:
    subfolders = [model.checkpoint]
    if model.checkpoint == checkpoints.LATEST:
        snapshots = _repo_cache(model.repo) / "snapshots"
        subfolders += checkpoints.sort_newest_first(path.name for path in snapshots.glob("*/*"))
    for subfolder, name in product(subfolders, (MODEL_CONFIG, ADAPTER_CONFIG)):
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


class _ProgressLines(tqdm):  # type: ignore[type-arg]  # it is generic only in the stubs
    """Logs a download's progress. The hub client's own bar shows nothing without a terminal."""

    def __init__(self, **options: Any) -> None:
        options |= {"delay": _SECONDS_BETWEEN_LINES, "mininterval": _SECONDS_BETWEEN_LINES, "miniters": 1}
        super().__init__(file=io.StringIO(), **options)

    def display(self, msg: str | None = None, pos: int | None = None) -> None:
        if self.total:
            logger.info("%s: %d%%", self.desc.rpartition("/")[2], 100 * self.n // self.total)
