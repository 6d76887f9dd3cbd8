"""Builds and caches each adapter's tokenizer. Adapters with the same tokenizer files share one."""

import asyncio
import hashlib
import logging
from collections import Counter, OrderedDict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Generic, TypeVar

from lorikeet_router.errors import AdapterError, OverloadedError
from lorikeet_router.storage.files import ADAPTER_TEXT_FILES
from lorikeet_router.text import comparison
from lorikeet_router.text.config import Changes
from lorikeet_router.text.tokenizer import Tokenizer
from lorikeet_router.utils.fair_share import FairSemaphore, current_tenant
from lorikeet_router.utils.helper_process import HelperError, HelperLostError, HelperPool, RemoteError
from lorikeet_router.utils.single_flight import SingleFlight

logger = logging.getLogger(__name__)

T = TypeVar("T")
Digests = frozenset[tuple[str, bytes]]  # each file's name and SHA-256

_MAX_FILE_BYTES = 128 << 20  # Gemma's tokenizer.json, the largest, has a quarter of that
_COMPARISONS_AT_ONCE, _HASHES_AT_ONCE = 2, 4
_TIMEOUT_SECONDS = 120
_LINGER_SECONDS = 1.0  # a request that is retried at once finds its comparison still running
_CHANGES_BYTES, _TOKENIZERS_BYTES = 64 << 20, 128 << 20
# Generous estimates of a built tokenizer's memory, most of which is the automaton that matches added tokens.
_BYTES_PER_ENTRY, _BYTES_PER_ADDED_TOKEN, _BYTES_PER_TOKEN_BYTE = 4096, 2048, 128


@dataclass(frozen=True, slots=True)
class TextFiles:
    """Identifies an adapter's tokenizer by its files' contents, whichever folder they are in."""

    digests: Digests
    vocab_size: int
    folder: Path = field(compare=False)


class _FairCache(Generic[T]):
    """An LRU cache with a budget in bytes, which evicts from the tenant that has added the most."""

    def __init__(self, budget: int) -> None:
        self._budget = budget
        self._entries: OrderedDict[TextFiles, tuple[T, str, int]] = OrderedDict()  # value, tenant, bytes
        self._used: Counter[str] = Counter()

    def get(self, key: TextFiles) -> T | None:
        if key not in self._entries:
            return None
        self._entries.move_to_end(key)
        return self._entries[key][0]

    def add(self, key: TextFiles, value: T, size: int) -> None:
        tenant, size = current_tenant.get(), size + _BYTES_PER_ENTRY
        self._entries[key] = value, tenant, size
        self._used[tenant] += size
        while self._used.total() > self._budget:
            [(largest, _)] = self._used.most_common(1)
            oldest = next(key for key, (_, owner, _) in self._entries.items() if owner == largest)
            self._used[largest] -= self._entries.pop(oldest)[2]


class _FairThreads:
    """Threads for one kind of work, so that a stalled disk can't use up the default pool."""

    def __init__(self, count: int) -> None:
        self._threads = ThreadPoolExecutor(count, thread_name_prefix="adapter-tokenizer")
        self._slots = FairSemaphore(count)

    async def run(self, work: Callable[[], T]) -> T:
        try:
            async with asyncio.timeout(_TIMEOUT_SECONDS), self._slots.slot():
                return await asyncio.get_running_loop().run_in_executor(self._threads, work)
        except TimeoutError:
            raise OverloadedError("its disk is too slow to read a tokenizer; try again shortly") from None


class Tokenizers:
    """Compares an adapter's files with the base's once, and builds its tokenizer from the differences.

    The differences are small, and are kept longer than the built tokenizer, so a rebuild needs no disk.
    """

    def __init__(self, base: Tokenizer) -> None:
        self.base = base
        self._base_digests = _digests(base.origin.folder)
        self._changes = _FairCache[bytes](_CHANGES_BYTES)
        self._tokenizers = _FairCache[Tokenizer](_TOKENIZERS_BYTES)
        self._builds = SingleFlight(self._build, 0, _LINGER_SECONDS)
        self._hashers, self._builder = _FairThreads(_HASHES_AT_ONCE), _FairThreads(1)
        self._comparisons = HelperPool(f"{comparison.__name__}:compare_as_json", _COMPARISONS_AT_ONCE)

    async def files_in(self, folder: Path, vocab_size: int) -> TextFiles:
        return TextFiles(await self._hashers.run(lambda: _digests(folder)), vocab_size, folder)

    async def get(self, files: TextFiles) -> Tokenizer:
        if files.digests <= self._base_digests:
            return self.base
        self._changes.get(files)  # marks them as recently used
        return self._tokenizers.get(files) or await self._builds.get(files)

    def of_blend(self, members: Sequence[Tokenizer]) -> Tokenizer:
        """Choose the first tokenizer that isn't the base's. It must have the other members' added tokens."""
        chosen = next((one for one in members if one is not self.base), self.base)
        for at, token in (added for one in members for added in one.changes.tokens.items()):
            if chosen.id_of(token.content) != at:
                raise AdapterError(
                    f"one of them adds the token {token.content[:40]!r}, which the tokenizer of an earlier "
                    "one lacks; name it first, or blend adapters that have the same added tokens"
                )
        return chosen

    async def _build(self, files: TextFiles) -> Tokenizer:
        if (kept := self._changes.get(files)) is None:
            kept = await self._compare(files)
            self._changes.add(files, kept, len(kept))
        tokenizer = await self._builder.run(lambda: self.base.changed(Changes.model_validate_json(kept)))
        changes, size = tokenizer.changes, 4 * len(kept)
        if changes.tokens or changes.steps or changes.start_ids is not None:
            size += _BYTES_PER_ADDED_TOKEN * (self.base.added_token_count + len(changes.tokens))
            size += _BYTES_PER_TOKEN_BYTE * sum(len(one.content.encode()) for one in changes.tokens.values())
        self._tokenizers.add(files, tokenizer, size)
        return tokenizer

    async def _compare(self, files: TextFiles) -> bytes:
        """Return `Changes` as JSON. Cancelling this kills the helper process."""
        base = self.base.origin
        arguments = (str(files.folder), files.vocab_size, str(base.folder), str(base.config_path or ""))
        try:
            changes: bytes = await self._comparisons.call_once(
                *arguments, base.converted, timeout=_TIMEOUT_SECONDS
            )
        except HelperError as error:
            await self._require_unchanged(files)
            raise _explain(error, files.folder) from None
        await self._require_unchanged(files)
        return changes

    async def _require_unchanged(self, files: TextFiles) -> None:
        if await self.files_in(files.folder, files.vocab_size) != files:
            raise AdapterError("its files changed while they were being read; try again")


def _explain(error: HelperError, folder: Path) -> AdapterError | OverloadedError:
    """Turn a failed comparison into the request's error."""
    if isinstance(error, RemoteError) and error.kind == "TokenizerError":
        # Other requests that wait for this result may have named other folders.
        return AdapterError(
            str(error).replace(f"{folder}/", "").replace(str(folder), "its folder").rstrip(".")
        )
    if isinstance(error, HelperLostError) and error.stalled:
        return AdapterError("reading its tokenizer took too long; save it again")
    if isinstance(error, HelperLostError) and not error.over_limit:
        return OverloadedError(f"its process for reading a tokenizer {error}; try again shortly")
    logger.warning("Reading the tokenizer in %s failed: %r", folder, error)
    return AdapterError("its tokenizer's files can't be read; save them again")


def _digests(folder: Path) -> Digests:
    digests = set()
    for name in ADAPTER_TEXT_FILES:
        try:
            if not (path := folder / name).is_file():
                continue
            if path.stat().st_size > _MAX_FILE_BYTES:
                raise AdapterError(f"its {name} has over {_MAX_FILE_BYTES >> 20} MiB; save it again")
            with path.open("rb") as file:
                digests.add((name, hashlib.file_digest(file, "sha256").digest()))
        except OSError as error:
            raise AdapterError(f"the server can't read its {name} ({error.strerror})") from error
    return frozenset(digests)
