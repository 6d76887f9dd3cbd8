"""What a folder, a hub repository and an S3 prefix have in common: they list files, and deliver them."""

import hashlib
from collections.abc import AsyncGenerator, Iterable
from dataclasses import dataclass, field
from typing import Protocol

from lorikeet_router.adapters.files import CONFIG, WEIGHTS
from lorikeet_router.errors import AdapterError, AdapterNotFoundError
from lorikeet_router.request import AdapterSource


class OutageError(AdapterError):
    """The source gave no answer, or one that says nothing about the adapter. Another try may work."""

    def __init__(self, message: str, retry_after: float = 0.0) -> None:
        super().__init__(message)
        self.retry_after = retry_after  # seconds for which the source asked to be left alone


class RewrittenError(AdapterError):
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
    private: bool = False
    # The latest write, in seconds since the epoch. Zero where all files change at once, as in a commit.
    written_at: float = field(default=0.0, compare=False)

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)

    def lack(self) -> AdapterError | None:
        """Why these files are no adapter, if they aren't."""
        names = {file.name for file in self.files}
        if CONFIG not in names:
            return AdapterNotFoundError(
                f"it has no {CONFIG}, so it is not a PEFT adapter; name the folder that the trainer saved"
            )
        if names.isdisjoint(WEIGHTS):
            return AdapterError(f"it has no {' or '.join(WEIGHTS)}; put the weights beside its {CONFIG}")
        return None


class Place(Protocol):
    """Where an adapter may be. Equal places give equal answers, so a caller's token is a part of one."""

    @property
    def address(self) -> str | None:
        """Under which its last version is noted for an outage. None if that must not be served unasked."""

    @property
    def trusted_seconds(self) -> float:
        """For how long one look is enough."""

    async def look(self) -> Listing | None:
        """None if there is nothing here, and the search may go on."""

    def read(self, listing: Listing, file: File) -> AsyncGenerator[bytes, None]:
        """Raises RewrittenError rather than complete any other file than the listed one."""


def digest(parts: Iterable[object], digits: int = 16) -> str:
    return hashlib.sha256("\n".join(map(ascii, parts)).encode()).hexdigest()[:digits]


def version_of(files: Iterable[File]) -> str:
    return digest((file.name, file.size, file.stamp) for file in files)
