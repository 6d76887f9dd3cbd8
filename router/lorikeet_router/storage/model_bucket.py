"""From a model in S3 to a folder on disk."""

import asyncio
import fcntl
import logging
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from huggingface_hub import constants

from lorikeet_router.errors import AdapterError, LaunchError
from lorikeet_router.storage import checkpoints
from lorikeet_router.storage.buckets import Buckets, Page, endpoint
from lorikeet_router.storage.location import File, digest, version_of
from lorikeet_router.storage.model_files import (
    ADAPTER_CONFIG,
    BESIDE_THE_VOCABULARY,
    WEIGHTS,
    has_all_weights,
    is_adapter,
    is_complete,
    refuse_a_run,
    refuse_other_kinds,
    small_files,
    weight_files,
)
from lorikeet_router.storage.s3_address import S3Address
from lorikeet_router.storage.transfer import retried, save, waiting_out_rate_limits

logger = logging.getLogger(__name__)

LOCK_SECONDS = 360.0  # longer than the pause that the holder of the lock may be waiting out


def own_cache() -> Path:
    """Inside the hub's cache, which is the folder that deployments already put on a volume."""
    return Path(constants.HF_HUB_CACHE).absolute() / "lorikeet"


def download_model(address: S3Address, approve: Callable[[Path], None] | None) -> Path:
    """The folder is named by the files' version. Without `approve`, the weights aren't wanted."""
    buckets = Buckets()
    with _explained(address), waiting_out_rate_limits():
        address, page = asyncio.run(_list(buckets, address))
        files = {file.name: file for file in page.files}
        refuse_a_run(str(address), [*files, *page.folders])
        if not files:
            raise LaunchError(f"{address} has no objects; give --model-id the prefix that holds config.json")
        if is_adapter(files):
            small, approve = [ADAPTER_CONFIG], None
        else:
            refuse_other_kinds(str(address), files)
            small = small_files(files)
        # Which weights an index names is known only once it is here, so all count.
        weights = [name for name in files if name in WEIGHTS or name.endswith((".safetensors", ".bin"))]
        version = version_of(files[name] for name in sorted({*small, *weights}))
        folder = own_cache() / "models" / digest([address, endpoint()]) / version
        folder.mkdir(parents=True, exist_ok=True)
        download = partial(_download, buckets, address, files, folder)
        download(small)
        if approve is not None and not has_all_weights(folder):
            approve(folder)
            download(weight_files(files, folder))
    return folder


async def _list(buckets: Buckets, address: S3Address) -> tuple[S3Address, Page]:
    """List the prefix, or the highest complete checkpoint if it is a run's `latest`."""

    async def listed(prefix: S3Address) -> Page:
        return await retried(partial(buckets.list, prefix, BESIDE_THE_VOCABULARY))

    page = await listed(address)
    if not page.files and address.parts[-1:] == (checkpoints.LATEST,):
        for name in checkpoints.among((await listed(address.parent)).folders):
            found = await listed(address.parent / name)
            if is_complete({file.name for file in found.files}):
                return address.parent / name, found
    return address, page


def _download(
    buckets: Buckets, address: S3Address, files: Mapping[str, File], folder: Path, names: Iterable[str]
) -> None:
    if not (missing := [name for name in names if not (folder / name).exists()]):
        return
    draft = folder.with_suffix(".partial")
    with _locked(folder.with_suffix(".lock"), draft):  # servers that start together share the work
        for name in missing:
            if name not in files:
                raise LaunchError(f"{address} lacks {name}, which its index names; upload it")
            if not (folder / name).exists():
                logger.info("Downloading %s", name)
                asyncio.run(save(partial(buckets.read, address, files[name]), files[name], draft))
                (folder / name).parent.mkdir(exist_ok=True)
                draft.rename(folder / name)


@contextmanager
def _locked(path: Path, draft: Path) -> Iterator[None]:
    """Take the lock. Its holder is waited for as long as its download into `draft` goes on."""
    progress, deadline = None, time.monotonic() + LOCK_SECONDS
    with path.open("ab") as lock:
        while True:
            with suppress(BlockingIOError):
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            with suppress(FileNotFoundError):
                if (written_at := draft.stat().st_mtime_ns) != progress:
                    progress, deadline = written_at, time.monotonic() + LOCK_SECONDS
            if time.monotonic() > deadline:
                raise LaunchError(
                    f"another process has held {path} for {LOCK_SECONDS:g} seconds and downloaded nothing; "
                    "end it, or give another --huggingface-hub-cache"
                )
            time.sleep(0.1)
        yield


@contextmanager
def _explained(address: S3Address) -> Iterator[None]:
    try:
        yield
    except AdapterError as error:
        raise LaunchError(f"{address} could not be downloaded: {error}") from error
    except OSError as error:
        raise LaunchError(
            f"{address} could not be saved ({error}); make room, or give another --huggingface-hub-cache"
        ) from error
