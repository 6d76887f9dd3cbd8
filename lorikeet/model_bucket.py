"""From a model in S3 to a folder on disk."""

import asyncio
import fcntl
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from lorikeet.errors import LaunchError
from lorikeet.model_files import (
    ADAPTER_CONFIG,
    BESIDE_THE_VOCABULARY,
    WEIGHTS,
    has_all_weights,
    is_adapter,
    refuse_other_kinds,
    small_files,
    weight_files,
)
from lorikeet.source_config import own_cache
from lorikeet_router.adapters.buckets import Buckets, endpoint
from lorikeet_router.adapters.place import File, digest, version_of
from lorikeet_router.adapters.transfer import in_time, retried, save
from lorikeet_router.errors import AdapterError
from lorikeet_router.s3_address import S3Address

logger = logging.getLogger(__name__)


def download_model(address: S3Address, approve: Callable[[Path], None] | None) -> Path:
    """The folder is named by the files' version. Without `approve`, the weights aren't wanted."""
    buckets = Buckets()
    with _explained(address):
        listed = asyncio.run(retried(lambda: in_time(buckets.list(address, BESIDE_THE_VOCABULARY))))
        files = {file.name: file for file in listed.files}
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


def _download(
    buckets: Buckets, address: S3Address, files: Mapping[str, File], folder: Path, names: Iterable[str]
) -> None:
    with folder.with_suffix(".lock").open("ab") as lock:  # servers that start together share the work
        fcntl.flock(lock, fcntl.LOCK_EX)
        for name in names:
            if name not in files:
                raise LaunchError(f"{address} lacks {name}, which its index names; upload it")
            if not (folder / name).exists():
                logger.info("Downloading %s", name)
                draft = folder.with_suffix(".partial")
                asyncio.run(save(partial(buckets.read, address, files[name]), files[name], draft))
                (folder / name).parent.mkdir(exist_ok=True)
                draft.rename(folder / name)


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
