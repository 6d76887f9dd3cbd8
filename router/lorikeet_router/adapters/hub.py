"""Public adapters on the Hugging Face hub."""

import asyncio
import logging
import re
import threading
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import TypeVar

from huggingface_hub import constants, errors, get_hf_file_metadata, hf_hub_download, hf_hub_url

from lorikeet_router.adapters.files import ADDED_TOKENS, CONFIG, PICKLED_WEIGHTS, WEIGHTS, AdapterFiles
from lorikeet_router.errors import AdapterError, AdapterNotFoundError
from lorikeet_router.sizes import format_size

logger = logging.getLogger(__name__)
T = TypeVar("T")

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*(@\w[\w.+-]*(/\w[\w.+-]*)*)?", re.ASCII)
_DOWNLOADS_AT_ONCE = 16
_LOOKUP_SECONDS = 30.0
_MAX_JSON_BYTES = 32 << 20  # the shard reads no more of a config
# The most that weights can shrink on the way to a pool: from float64 to 16 bits, split among 64 shards.
_MAX_SHRINKAGE = 4 * 64


def is_hub_id(adapter_id: str) -> bool:
    """Whether it has the form `org/name` or `org/name@revision`."""
    return _HUB_ID.fullmatch(adapter_id) is not None


class Hub:
    """Downloads into huggingface_hub's cache, from its endpoint (HF_HUB_CACHE and HF_ENDPOINT).

    No token is ever sent: the server's own would open its private adapters to every caller.
    """

    def __init__(self, adapter_memory: int, timeout_seconds: float = 300.0) -> None:
        self._adapter_memory = adapter_memory
        self._timeout_seconds = timeout_seconds
        self._endpoint = constants.ENDPOINT
        self._downloads = asyncio.Semaphore(_DOWNLOADS_AT_ONCE)

    async def download(self, adapter_id: str) -> AdapterFiles:
        try:
            async with asyncio.timeout(self._timeout_seconds), self._downloads:
                return await _in_daemon_thread(lambda: self._download_or_explain(adapter_id))
        except TimeoutError:
            raise AdapterError(
                f"the hub didn't deliver it within {self._timeout_seconds:g} seconds; try again"
            ) from None

    def _download_or_explain(self, adapter_id: str) -> AdapterFiles:
        try:
            return self._download(adapter_id)
        except AdapterError:
            raise
        except errors.GatedRepoError as error:
            raise AdapterError("it is gated on the hub; put a copy under an adapter root") from error
        except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
            raise AdapterNotFoundError(
                "the hub has no public repository of that name; check the spelling, "
                "or put a private adapter under an adapter root"
            ) from error
        except errors.RevisionNotFoundError as error:
            raise AdapterNotFoundError("its repository has no such branch, tag or commit") from error
        except errors.OfflineModeIsEnabled as error:
            raise AdapterNotFoundError("the server is offline; put a copy under an adapter root") from error
        except Exception as error:  # the network, the disk, or whichever HTTP client the library uses
            # The text can hold the server's paths and addresses, so only the log gets it.
            logger.warning("Downloading the adapter %r failed: %r", adapter_id, error)
            raise AdapterError(
                f"downloading it from the hub failed ({type(error).__name__}); try again"
            ) from error

    def _download(self, adapter_id: str) -> AdapterFiles:
        repo, _, revision = adapter_id.partition("@")
        # Asked even if the files are cached: the cache may hold what only the operator can see.
        commit = self._commit_with(CONFIG, repo, revision or "main")
        if commit is None:
            raise AdapterNotFoundError(f"its repository has no {CONFIG}, so it is not a PEFT adapter")
        if self._commit_with(WEIGHTS, repo, commit) is None:
            if self._commit_with(PICKLED_WEIGHTS, repo, commit) is None:
                raise AdapterError(f"its repository has no {WEIGHTS}; upload the weights")
            raise AdapterError(
                f"its repository has only {PICKLED_WEIGHTS}, which isn't supported; "
                "save it again with safe_serialization=True"
            )
        if self._commit_with(ADDED_TOKENS, repo, commit) is not None:
            self._download_file(ADDED_TOKENS, repo, commit)
        self._download_file(CONFIG, repo, commit)
        folder = self._download_file(WEIGHTS, repo, commit).parent
        logger.info("Fetched the adapter %r at commit %s", adapter_id, commit)
        return AdapterFiles("hub", folder, commit)

    def _commit_with(self, filename: str, repo: str, revision: str) -> str | None:
        """Return the revision's commit, or None if it lacks the file. Refuses a file too large to use."""
        url = hf_hub_url(repo, filename, revision=revision, endpoint=self._endpoint)
        try:
            found = get_hf_file_metadata(url, token=False, timeout=_LOOKUP_SECONDS, endpoint=self._endpoint)
        except errors.RemoteEntryNotFoundError:
            return None
        if found.commit_hash is None or found.size is None:
            raise AdapterError(
                "the hub's answer lacks a commit or a size; the operator should check HF_ENDPOINT"
            )
        self._check_size(filename, found.size)
        return found.commit_hash

    def _check_size(self, filename: str, size: int) -> None:
        if filename == WEIGHTS and size > _MAX_SHRINKAGE * self._adapter_memory:
            raise AdapterError(
                f"its {WEIGHTS} has {format_size(size)}, and the pool for adapters has "
                f"{format_size(self._adapter_memory)}; start the server with a larger --adapter-memory"
            )
        if filename in (CONFIG, ADDED_TOKENS) and size > _MAX_JSON_BYTES:
            raise AdapterError(
                f"its {filename} has {format_size(size)}, and may have at most "
                f"{format_size(_MAX_JSON_BYTES)}; save the adapter again"
            )

    def _download_file(self, filename: str, repo: str, commit: str) -> Path:
        return Path(hf_hub_download(repo, filename, revision=commit, token=False, endpoint=self._endpoint))


async def _in_daemon_thread(work: Callable[[], T]) -> T:
    """An executor's threads are joined at exit, so a stalled download there would hold the process."""
    outcome: Future[T] = Future()
    outcome.set_running_or_notify_cancel()

    def run() -> None:
        try:
            outcome.set_result(work())
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=run, name="adapter-download", daemon=True).start()
    return await asyncio.wrap_future(outcome)
