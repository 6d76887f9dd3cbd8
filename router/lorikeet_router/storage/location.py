"""The interface of a local folder, a hub repository and an S3 prefix: list files, and read them."""

import hashlib
from collections.abc import AsyncGenerator, Iterable
from dataclasses import dataclass, field
from typing import Protocol

from lorikeet_router.errors import AdapterError, AdapterNotFoundError
from lorikeet_router.storage import checkpoints
from lorikeet_router.storage.files import ADAPTER_CONFIG, ADAPTER_WEIGHTS, AdapterSource, is_gguf

_RETRY_SECONDS = 5.0  # what callers are told when the source names no time


class OutageError(AdapterError):
    """The source gave no answer, or one that says nothing about the adapter. Another try may work."""

    def __init__(self, message: str, wait: float = 0.0) -> None:
        super().__init__(message)
        self.wait = wait  # seconds for which the source asked to be left alone
        self.retry_after = wait or _RETRY_SECONDS


class RateLimitError(OutageError):
    """The hub answered 429. Its limits are per token, so another token may still work."""


class MissingError(AdapterNotFoundError):
    """No adapter's files are there, as after a trainer has pruned a checkpoint. Nobody was refused access."""


class StoreError(AdapterError):
    """S3 refused the server's credentials or its request. No adapter is at fault."""


class NoWeightsError(AdapterError):
    """The adapter's config is there without its weights."""


class RewrittenError(AdapterError):
    """The files changed while they were being listed or read."""

    retry_after: float | None = 2.0

    def __init__(self, message: str = "its files are being rewritten; try again when that is done") -> None:
        super().__init__(message)


@dataclass(frozen=True, slots=True)
class File:
    name: str
    size: int
    stamp: str  # an ETag, checksum or inode stamp, to verify that the file read is the one listed


@dataclass(frozen=True, slots=True)
class Listing:
    """One version of an adapter, as its location describes it."""

    source: AdapterSource
    version: str
    files: tuple[File, ...]
    within: str = ""  # the repository or prefix; empty where the version alone is unique
    private: bool = field(default=False, compare=False)
    # The latest write, in seconds since the epoch. Zero where all files change at once, as in a commit.
    written_at: float = field(default=0.0, compare=False)
    # A saved listing leaves out the fields from here on.
    target: str = field(default="", compare=False)  # where the id leads, with symbolic links resolved
    location: str = field(default="", compare=False)  # the same, or the checkpoint that `latest` stands for
    truncated: bool = field(default=False, compare=False)  # a file is known to be half written
    other_names: tuple[str, ...] = field(default=(), compare=False)  # what a folder without a config holds

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)

    def validate(self) -> AdapterError | None:
        """Return the error that says why these files are not an adapter, or None if they are one."""
        names = {file.name for file in self.files}
        if ADAPTER_CONFIG in names:
            if names.isdisjoint(ADAPTER_WEIGHTS):
                return NoWeightsError(
                    f"it has no {' or '.join(ADAPTER_WEIGHTS)}; put the weights beside its {ADAPTER_CONFIG}"
                )
            return None
        if found := checkpoints.sort_newest_first(self.other_names):
            return MissingError(f"it has no {ADAPTER_CONFIG}, as {checkpoints.advice(found)}")
        if any(map(is_gguf, self.other_names)):
            return AdapterNotFoundError(
                "it is in llama.cpp's GGUF format, which can't be served; "
                f"name the PEFT folder that it was converted from, which has an {ADAPTER_CONFIG}"
            )
        return MissingError(
            f"it has no {ADAPTER_CONFIG}, so it is not a PEFT adapter; name the folder that the trainer saved"
        )


class Location(Protocol):
    """Where an adapter may be. Equal locations list equal files, so a hub location includes its token."""

    @property
    def remote(self) -> bool:
        """Whether listing uses the network. Requests then share one listing, and a failure is retried."""

    @property
    def address(self) -> str | None:
        """The key under which its listing is saved for outages. None for a folder, or with a token."""

    @property
    def ttl(self) -> float:
        """The seconds for which a listing is cached."""

    async def list_files(self) -> Listing | None:
        """List the adapter's files. None if there is nothing here, and the search may go on."""

    def read(self, listing: Listing, file: File) -> AsyncGenerator[bytes, None]:
        """Yield a file's bytes. Raises RewrittenError if the file has changed since it was listed."""


def digest(parts: Iterable[object], digits: int = 16) -> str:
    return hashlib.sha256("\n".join(map(ascii, parts)).encode()).hexdigest()[:digits]


def version_of(files: Iterable[File]) -> str:
    return digest((file.name, file.size, file.stamp) for file in files)
