"""What a folder, a hub repository and an S3 prefix have in common: they list files, and deliver them."""

import hashlib
from collections.abc import AsyncGenerator, Iterable
from dataclasses import dataclass, field
from typing import Protocol

from lorikeet_router.errors import AdapterError, AdapterNotFoundError
from lorikeet_router.storage import checkpoints
from lorikeet_router.storage.files import CONFIG, WEIGHTS, AdapterSource, is_gguf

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


class NoWeightsError(AdapterError):
    """The adapter's config is there without its weights."""


class RewrittenError(AdapterError):
    retry_after: float | None = 2.0

    def __init__(self, message: str = "its files are being rewritten; try again when that is done") -> None:
        super().__init__(message)


@dataclass(frozen=True, slots=True)
class File:
    name: str
    size: int
    stamp: str  # by which its place tells that what it delivers is what it listed


@dataclass(frozen=True, slots=True)
class Listing:
    """One version of an adapter, as its place describes it."""

    source: AdapterSource
    version: str
    files: tuple[File, ...]
    within: str = ""  # what the version is a version of, unless it is unique by itself
    private: bool = field(default=False, compare=False)
    # The latest write, in seconds since the epoch. Zero where all files change at once, as in a commit.
    written_at: float = field(default=0.0, compare=False)
    # The disk cache's notes don't store the fields from here on.
    target: str = field(default="", compare=False)  # where the id leads, with symbolic links resolved
    location: str = field(default="", compare=False)  # the same, or the checkpoint that `latest` stands for
    cut_short: bool = field(default=False, compare=False)  # a file is known to be half written
    instead: tuple[str, ...] = field(default=(), compare=False)  # what a folder without a config holds

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)

    def lack(self) -> AdapterError | None:
        """Return why these files are no adapter, if they aren't."""
        names = {file.name for file in self.files}
        if CONFIG in names:
            if names.isdisjoint(WEIGHTS):
                return NoWeightsError(
                    f"it has no {' or '.join(WEIGHTS)}; put the weights beside its {CONFIG}"
                )
            return None
        if found := checkpoints.among(self.instead):
            return MissingError(f"it has no {CONFIG}, as {checkpoints.advice(found)}")
        if any(map(is_gguf, self.instead)):
            return AdapterNotFoundError(
                "it is in llama.cpp's GGUF format, which can't be served; "
                f"name the PEFT folder that it was converted from, which has an {CONFIG}"
            )
        return MissingError(
            f"it has no {CONFIG}, so it is not a PEFT adapter; name the folder that the trainer saved"
        )


class Location(Protocol):
    """Where an adapter may be. Equal places give equal answers, so a caller's token is a part of one."""

    @property
    def remote(self) -> bool:
        """Whether a look goes over the network, so that requests share it and a failed one is retried."""

    @property
    def address(self) -> str | None:
        """The key under which its last version is noted for an outage. None for a folder or with a token."""

    @property
    def trusted_seconds(self) -> float:
        """For how long one look is enough."""

    async def look(self) -> Listing | None:
        """List the adapter's files. None if there is nothing here, and the search may go on."""

    def read(self, listing: Listing, file: File) -> AsyncGenerator[bytes, None]:
        """Yield a file's bytes. Raises RewrittenError rather than complete any other than the listed one."""


def digest(parts: Iterable[object], digits: int = 16) -> str:
    return hashlib.sha256("\n".join(map(ascii, parts)).encode()).hexdigest()[:digits]


def version_of(files: Iterable[File]) -> str:
    return digest((file.name, file.size, file.stamp) for file in files)
